"""A file, folder or glob. Files are known by their contents, so none is learned twice under a new name.

A file's mark says how far it has been read. Its stamp is its inode, size and modification time, which show
cheaply whether it may have changed.
"""

import logging
import os
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, cast

from ctr.errors import DamagedFileError, DataError
from ctr.readers.io.files import File, find_files
from ctr.readers.source import is_parquet
from ctr.streaming.bookmarks import FilesBookmark, Mark
from ctr.streaming.folder import RESERVED_NAMES
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, MakeParser, Records
from ctr.streaming.sources.logfile import LogFile
from ctr.streaming.sources.marks import MarkIndex
from ctr.streaming.sources.text import TextSource
from ctr.streaming.sources.textfile import TextLog

_log = logging.getLogger("ctr")

_MOST_VANISHED_FILES = 1000  # whose marks are kept, in case their contents turn up again
_FILES_SHOWN = 10
_ROTATED_SUFFIX = r"[.-]\d[\d_T-]*(\.(gz|bz2|xz|zst|lz4))?"  # what logrotate and its like add to a name


class Files(TextSource):
    """Reads each file that has changed from its mark, in the order of the files' names."""

    bookmark: FilesBookmark

    def __init__(self, pattern: str, settings: StreamSettings, make_parser: MakeParser, state: Path) -> None:
        # A followed text file is opened at each change, so its parser is cached.
        super().__init__(settings, cast(MakeParser, lru_cache(16)(make_parser)))
        self._make_batch_parser = make_parser
        self.bookmark = FilesBookmark(os.path.abspath(os.path.expanduser(pattern)))
        self._pattern = pattern
        self._state_paths = {os.path.abspath(state / name) for name in RESERVED_NAMES}
        self._stamps: dict[str, str] = {}  # of each file when this run last opened it
        self._rotated_paths: set[str] = set()  # those that this run has seen being rotated
        find_files(pattern)  # refuses a pattern that matches nothing

    def batches(self, size: int) -> Generator[Records | None]:
        self._index = MarkIndex(self._marks)
        while True:
            for file in self._list_files():
                try:
                    yield from self._read_late_writes(file, size)
                    yield from self._read_if_changed(file, size)
                except DamagedFileError as error:
                    if file.path == self.name:  # the only file of the source
                        raise
                    self._set_aside(file, error)
                except FileNotFoundError:  # moved away since it was listed
                    self._stamps.pop(file.path, None)
            if not self.settings.follow:
                return
            time.sleep(POLL_SECONDS)
            yield None

    def describe_position(self) -> dict[str, Any]:
        """Return the next line and offset in each of the last few files."""
        latest = islice(reversed(self._marks.items()), _FILES_SHOWN)
        return {
            path: {"line": mark.line, "offset": mark.offset} for path, mark in latest if path in self._stamps
        }

    @property
    def _marks(self) -> dict[str, Mark]:
        return self.bookmark.marks

    def _list_files(self) -> list[File]:
        """Return the files that match now, less the stream's own, and forget files that vanished long ago."""
        try:
            files = [
                file
                for file in find_files(self._pattern)
                if self._state_paths.isdisjoint((file.path, os.path.dirname(file.path)))
            ]
        except (DataError, FileNotFoundError):  # in the middle of a rotation
            return []
        listed = {file.path for file in files}
        vanished = [path for path in self._marks if path not in listed]
        for path in vanished[:-_MOST_VANISHED_FILES]:
            del self._marks[path]
            self._stamps.pop(path, None)
        if len(vanished) > _MOST_VANISHED_FILES:
            self._index = MarkIndex(self._marks)
        return files

    def _set_aside(self, file: File, error: DamagedFileError) -> None:
        """Pass over a damaged file until it changes, as when the rest arrives. Its mark stays."""
        _log.warning(f"{error}. It is set aside until it changes.")
        self.bookmark.damaged[file.path] = self._stamps[file.path]
        self._damaged.append({"at": file.name, "reason": str(error), "record": ""})

    def _read_late_writes(self, file: File, size: int) -> Iterator[Records]:
        """Read what has been added to a file's rotated copies, by a writer that still had one open."""
        if file.path not in self._rotated_paths and file.path != self.name:
            return
        for path in sorted(_rotated_copies(file), key=os.path.getmtime):
            (copy,) = find_files(path)
            stamp = _stamp(str(path))
            if not copy.compression and self._stamps.get(copy.path) != stamp:
                self._stamps[copy.path] = stamp
                with closing(self._open(copy, self.settings.follow)) as log:
                    if mark := self._seek_mark(log, self._index.matching(log)):
                        yield from self._read(log, mark, file.name, size)

    def _read_if_changed(self, file: File, size: int) -> Iterator[Records]:
        """Read the part of a file that has not been read under this name or any other."""
        stamp = _stamp(file.path)
        old_mark = self._marks.get(file.path)
        finished = old_mark.finished if old_mark else None
        if stamp in (self._stamps.get(file.path), finished, self.bookmark.damaged.get(file.path)):
            return
        self.bookmark.damaged.pop(file.path, None)
        self._stamps[file.path] = stamp
        if os.path.exists(file.path + ".weight"):
            raise DataError(f"{file.name}: a stream cannot take weights from the .weight file beside it")
        with closing(self._open(file, self.settings.follow)) as log:
            if isinstance(log, TextLog) and log.growing and not self._shows_format(log.head, file.name):
                return
            marks = self._index.matching(log)
            mark = self._seek_mark(log, marks)
            if not mark and not old_mark and any(map(log.ends_before, marks)):
                return  # It starts like a known file but is shorter, like a copy that is under way.
            if not mark and old_mark:
                yield from self._finish_replaced(file, old_mark, size)
            elif mark and not old_mark:
                _log.info(f"{file.name}: its first {mark.line - 1:,} lines were read under another name.")
            yield from self._read(log, mark, file.name, size)
        if not log.growing and file.path in self._marks:
            self._index.put(file.path, replace(self._marks[file.path], finished=stamp))

    def _open(self, file: File, follow: bool = False) -> LogFile:
        if not is_parquet(file):
            return TextLog(file, self.make_parser, follow)
        from ctr.streaming.sources.parquet import ParquetLog

        return ParquetLog(file, self._make_batch_parser)

    def _read(self, log: LogFile, mark: Mark | None, name: str, size: int) -> Iterator[Records]:
        """Read from the start, or from a mark that `log` has gone to, and keep the file's mark current."""
        path = log.file.path
        if mark:
            if path in self._marks and self._marks[path].head_crc != mark.head_crc:
                self._retire(path)
            self._index.put(path, mark)
        is_first_batch_of_new_file = mark is None
        for records, reached in log.records(mark, name, size):
            # The path keeps its old mark until the new file has a record, so a second rotation is noticed.
            if is_first_batch_of_new_file:
                self._retire(path)
                records = replace(records, begins_file=True)
                is_first_batch_of_new_file = False
            self._index.put(path, reached)
            yield records

    def _seek_mark(self, log: LogFile, marks: list[Mark]) -> Mark | None:
        """Move `log` to the furthest of these marks that its contents match, and return that mark."""
        for mark in sorted(marks, key=lambda mark: (mark.line, mark.offset), reverse=True):
            if log.go_to(mark):
                return replace(mark, finished=None)
        return None

    def _finish_replaced(self, file: File, mark: Mark, size: int) -> Iterator[Records]:
        """Deal with a file that no longer holds what was read from it. If it was rotated, read the rest."""
        rotated = self._rotated_since(file, mark)
        if rotated:
            self._rotated_paths.add(file.path)
            _log.info(f"{file.name} was rotated; finishing {', '.join(copy.name for copy in rotated)} first.")
        elif self.settings.new_source:
            _log.warning(f"{file.name} has been truncated or replaced; reading it from its start.")
        else:
            raise DataError(
                f"{file.name}: the file has been truncated or replaced since its first {mark.line - 1:,} "
                "lines were read, and no rotated copy is beside it. If it now holds only new events, use "
                "`new_source` to learn from its start"
            )
        for copy in rotated:
            with closing(self._open(copy)) as log:
                yield from self._read(log, self._seek_mark(log, self._index.matching(log)), file.name, size)
        self._retire(file.path)
        if rotated and (latest := self._marks.get(rotated[-1].path)):
            self._index.put(file.path, replace(latest, finished=None))

    def _rotated_since(self, file: File, mark: Mark) -> list[File]:
        """Return the rotated copy that matches a mark, and those that came after it, oldest first."""
        files = []
        for path in sorted(_rotated_copies(file), key=os.path.getmtime, reverse=True):
            files += find_files(path)
            with closing(self._open(files[-1])) as log:
                if self._seek_mark(log, MarkIndex({file.path: mark}).matching(log)):
                    return files[::-1]
        return []

    def _retire(self, path: str) -> None:
        """Free a path for a new file, and keep its mark for when the contents turn up under another name."""
        if mark := self._marks.pop(path, None):
            self._index.put(f"{path}:{mark.head_crc}:{mark.line}:{mark.tail_crc}", mark)


def _rotated_copies(file: File) -> list[Path]:
    path = Path(file.path)
    pattern = re.escape(path.name) + _ROTATED_SUFFIX
    return [sibling for sibling in path.parent.iterdir() if re.fullmatch(pattern, sibling.name)]


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"

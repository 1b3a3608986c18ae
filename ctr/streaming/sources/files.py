"""A file, folder or glob. Files are known by their contents, so none is learned twice under a new name."""

import logging
import os
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, cast

from ctr.errors import DamagedFileError, DataError
from ctr.readers.io.files import File, find_files
from ctr.readers.source import is_parquet
from ctr.streaming.folder import OWN_NAMES
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, MakeParser, Records
from ctr.streaming.sources.logfile import LogFile, Mark
from ctr.streaming.sources.text import TextSource
from ctr.streaming.sources.textfile import TextLog

_log = logging.getLogger("ctr")
_MOST_VANISHED_FILES, _FILES_SHOWN = 1000, 10
_ROTATED = r"[.-]\d[\d_T-]*(\.(gz|bz2|xz|zst|lz4))?"  # what logrotate and its like add to a name


class Files(TextSource):
    """Reads each file that has changed, in the order of their names, from its mark."""

    def __init__(self, pattern: str, settings: StreamSettings, make_parser: MakeParser, state: Path) -> None:
        # A followed text file is opened at each change, so its parser is kept.
        super().__init__(settings, cast(MakeParser, lru_cache(16)(make_parser)))
        self._make_batch_parser = make_parser
        self.name, self._pattern = os.path.abspath(os.path.expanduser(pattern)), pattern
        self._own = {os.path.abspath(state / name) for name in OWN_NAMES}
        self._stamps: dict[str, str] = {}
        self._rotating: set[str] = set()
        find_files(pattern)

    def batches(self, size: int) -> Generator[Records | None]:
        while True:
            for file in self._listing():
                try:
                    yield from self._read_rotated(file, size)
                    yield from self._read_if_changed(file, size)
                except DamagedFileError as error:
                    if file.path == self.name:
                        raise
                    self._set_aside(file, error)
                except FileNotFoundError:  # moved away since it was listed
                    self._stamps.pop(file.path, None)
            if not self.settings.follow:
                return
            time.sleep(POLL_SECONDS)
            yield None

    def place(self) -> dict[str, Any]:
        """The next line of each of the last few files."""
        marks = islice(reversed(self.position.items()), _FILES_SHOWN)
        return {
            path: {"line": mark["line"], "offset": mark["offset"]}
            for path, mark in marks
            if path in self._stamps
        }

    def _set_aside(self, file: File, error: DamagedFileError) -> None:
        """What was read of it stands. If the file changes, as when the rest arrives, it is read on from
        there."""
        _log.warning(f"{error}. It is set aside until it changes.")
        self.notes[file.path] = self._stamps[file.path]
        self._damaged.append({"at": file.name, "reason": str(error), "record": ""})

    def _read_rotated(self, file: File, size: int) -> Iterator[Records]:
        """What a writer that still had it open has added to a file since it was rotated."""
        if file.path not in self._rotating and file.path != self.name:
            return
        for path in sorted(_rotated_copies(file), key=os.path.getmtime):
            (old,), stamp = find_files(path), _stamp(str(path))
            if not old.compression and self._stamps.get(old.path) != stamp:
                self._stamps[old.path] = stamp
                with closing(self._open(old, self.settings.follow)) as log:
                    if mark := self._find_mark(log):
                        yield from self._read(log, mark, file.name, size)

    def _listing(self) -> list[File]:
        try:
            files = [
                file
                for file in find_files(self._pattern)
                if self._own.isdisjoint((file.path, os.path.dirname(file.path)))
            ]
        except (DataError, FileNotFoundError):  # in the middle of a rotation
            return []
        listed = {file.path for file in files}
        for path in [path for path in self.position if path not in listed][:-_MOST_VANISHED_FILES]:
            del self.position[path]
            self._stamps.pop(path, None)
        return files

    def _read_if_changed(self, file: File, size: int) -> Iterator[Records]:
        stamp, own = _stamp(file.path), self.position.get(file.path, {})
        if stamp in (self._stamps.get(file.path), own.get("finished"), self.notes.get(file.path)):
            return
        self.notes.pop(file.path, None)
        self._stamps[file.path] = stamp
        if os.path.exists(file.path + ".weight"):
            raise DataError(f"{file.name}: a stream cannot take weights from the .weight file beside it")
        with closing(self._open(file, self.settings.follow)) as log:
            if isinstance(log, TextLog) and log.growing and not self._shows_format(log.head, file.name):
                return
            mark = self._find_mark(log)
            if mark is None and not own and self._is_partial_copy(log):
                return
            if mark is None and own:
                yield from self._leave_behind(file, Mark(**own), size)
            elif mark and not own:
                _log.info(f"{file.name}: its first {mark.line - 1:,} lines were read under another name.")
            yield from self._read(log, mark, file.name, size)
        if not log.growing and file.path in self.position:
            self.position[file.path]["finished"] = stamp

    def _open(self, file: File, follow: bool = False) -> LogFile:
        if not is_parquet(file):
            return TextLog(file, self.make_parser, follow)
        from ctr.streaming.sources.parquet import ParquetLog

        return ParquetLog(file, self._make_batch_parser)

    def _read(self, log: LogFile, mark: Mark | None, name: str, size: int) -> Iterator[Records]:
        """Read from `mark`, where `log` is, or else from the start."""
        path, is_new = log.file.path, mark is None
        if mark:
            if self.position.get(path, {}).get("head_crc") != mark.head_crc:
                self._retire(path)
            self.position[path] = asdict(mark)
        for records, reached in log.records(mark, name, size):
            # The name keeps its old mark until the new file has a record, so a second rotation is noticed.
            if is_new:
                self._retire(path)
                is_new = False
            self.position[path] = asdict(reached)
            yield records

    def _find_mark(self, log: LogFile, among: list[Mark] | None = None) -> Mark | None:
        """The furthest mark that these contents bear out, under any name. `log` is left there."""
        for mark in sorted(self._alike(log, among), key=lambda mark: (mark.line, mark.offset), reverse=True):
            if log.go_to(mark):
                return replace(mark, finished=None)
        return None

    def _alike(self, log: LogFile, among: list[Mark] | None = None) -> list[Mark]:
        """The marks of files that start as this one does."""
        head_crc = cache(log.head_crc)
        marks = among or (Mark(**mark) for mark in self.position.values())
        return [mark for mark in marks if head_crc(mark.head_bytes) == mark.head_crc]

    def _leave_behind(self, file: File, mark: Mark, size: int) -> Iterator[Records]:
        """A file no longer holds what was read from it. If that was rotated away, read the rest of it."""
        if rotated := self._rotated_since(file, mark):
            self._rotating.add(file.path)
            _log.info(f"{file.name} was rotated; finishing {', '.join(old.name for old in rotated)} first.")
        elif self.settings.new_source:
            _log.warning(f"{file.name} has been truncated or replaced; reading it from its start.")
        else:
            raise DataError(
                f"{file.name}: the file has been truncated or replaced since its first {mark.line - 1:,} "
                "lines were read, and no rotated copy is beside it. If it now holds only new events, use "
                "`new_source` to learn from its start"
            )
        for old in rotated:
            with closing(self._open(old)) as log:
                yield from self._read(log, self._find_mark(log), file.name, size)
        self._retire(file.path)
        if rotated and (latest := self.position.get(rotated[-1].path)):
            self.position[file.path] = latest | {"finished": None}

    def _is_partial_copy(self, log: LogFile) -> bool:
        """Whether this starts like a file that was read further than its end, as a copy under way does."""
        return any(map(log.ends_before, self._alike(log)))

    def _rotated_since(self, file: File, mark: Mark) -> list[File]:
        """The rotated copy that bears out this mark and those that came after it, oldest first."""
        files = []
        for copy in sorted(_rotated_copies(file), key=os.path.getmtime, reverse=True):
            files += find_files(copy)
            with closing(self._open(files[-1])) as log:
                if self._find_mark(log, [mark]):
                    return files[::-1]
        return []

    def _retire(self, path: str) -> None:
        """Free a name, and keep its mark for when the contents turn up under another."""
        if mark := self.position.pop(path, None):
            self.position[f"{path}:{mark['head_crc']}:{mark['line']}:{mark['tail_crc']}"] = mark


def _rotated_copies(file: File) -> list[Path]:
    path = Path(file.path)
    return [
        each for each in path.parent.iterdir() if re.fullmatch(re.escape(path.name) + _ROTATED, each.name)
    ]


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"

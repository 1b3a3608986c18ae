"""A file, folder or glob. Files are known by their contents, so none is learned twice under a new name."""

import logging
import os
import re
import time
import zlib
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from ctr.errors import DataError
from ctr.readers.files import File, find_files
from ctr.streaming.folder import OWN_FILES
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, MakeParser, Records
from ctr.streaming.sources.logfile import LogFile
from ctr.streaming.sources.text import Cutter, TextSource

_log = logging.getLogger("ctr")
_MOST_VANISHED_FILES = 1000
_ROTATED = r"[.-]\d[\d_T-]*(\.(gz|bz2|xz|zst|lz4))?"  # what logrotate and its like add to a name


@dataclass
class Mark:
    """How far a file has been read, with checksums of its start and of the bytes just before `offset`."""

    head_bytes: int
    head_crc: int
    offset: int = 0
    tail_crc: int = 0
    line: int = 1
    finished: str | None = None
    """The file's stamp when it was last read to its end."""


class Files(TextSource):
    """Reads each file that has changed, in the order of their names, from its mark."""

    def __init__(self, pattern: str, settings: StreamSettings, make_parser: MakeParser, state: Path) -> None:
        super().__init__(settings, lru_cache(16)(make_parser))  # A followed file is opened at each change.
        self.name, self._pattern = os.path.abspath(os.path.expanduser(pattern)), pattern
        self._own = {os.path.abspath(state / name) for name in OWN_FILES}
        self._stamps: dict[str, str] = {}
        find_files(pattern)

    def batches(self, size: int) -> Generator[Records | None]:
        while True:
            for file in self._listing():
                try:
                    yield from self._read_if_changed(file, size)
                except FileNotFoundError:  # moved away since it was listed
                    self._stamps.pop(file.path, None)
            if not self.settings.follow:
                return
            time.sleep(POLL_SECONDS)
            yield None

    def _listing(self) -> list[File]:
        try:
            files = [file for file in find_files(self._pattern) if file.path not in self._own]
        except (DataError, FileNotFoundError):  # in the middle of a rotation
            return []
        listed = {file.path for file in files}
        for path in [path for path in self.position if path not in listed][:-_MOST_VANISHED_FILES]:
            del self.position[path]
            self._stamps.pop(path, None)
        return files

    def _read_if_changed(self, file: File, size: int) -> Iterator[Records]:
        stamp, own = _stamp(file.path), self.position.get(file.path, {})
        if stamp in (self._stamps.get(file.path), own.get("finished")):
            return
        self._stamps[file.path] = stamp
        if os.path.exists(file.path + ".weight"):
            raise DataError(f"{file.name}: a stream cannot take weights from the .weight file beside it")
        with LogFile(file) as log:
            growing = self.settings.follow and log.is_plain
            if growing and not self._shows_format(log.head, file.name):
                return
            mark = self._find_mark(log)
            if mark is None and not own and self._is_partial_copy(log):
                return
            if mark is None and own:
                yield from self._leave_behind(file, Mark(**own), size)
            elif mark and not own:
                _log.info(f"{file.name}: its first {mark.line - 1:,} lines were read under another name.")
            yield from self._read(log, mark, file.name, growing, size)
        if not growing and file.path in self.position:
            self.position[file.path]["finished"] = stamp

    def _read(
        self, log: LogFile, mark: Mark | None, name: str, growing: bool, size: int
    ) -> Iterator[Records]:
        """Read from `mark`, where `log` is, or else from the start. `growing` leaves a half-written line."""
        if not log.head.strip():
            return
        parser = self.make_parser(log.head[: mark.head_bytes] if mark else log.head, name)
        # The name keeps its old mark until the new file has a record, so the next rotation is noticed too.
        is_new = mark is None
        if mark is None:
            mark = Mark(
                len(log.head), zlib.crc32(log.head), line=1 + log.head.count(b"\n", 0, parser.header_bytes)
            )
            log.skip_to(parser.header_bytes)
        else:
            if self.position.get(log.file.path, {}).get("head_crc") != mark.head_crc:
                self._retire(log.file.path)
            self.position[log.file.path] = asdict(mark)
        cutter, text = Cutter(parser, mark.line), None
        while text != b"" and (text := log.read()) is not None:
            for records, used in cutter.batches(text, not (text or growing), size):
                if is_new:
                    self._retire(log.file.path)
                    is_new = False
                (mark.offset, mark.tail_crc), mark.line = log.used(used), cutter.line
                self.position[log.file.path] = asdict(mark)
                yield records

    def _find_mark(self, log: LogFile, among: list[Mark] | None = None) -> Mark | None:
        """The furthest mark that these contents bear out, under any name. `log` is left there."""
        head_crc = cache(lambda size: zlib.crc32(log.head[:size]))
        marks = among or (Mark(**mark) for mark in self.position.values())
        alike = (mark for mark in marks if head_crc(mark.head_bytes) == mark.head_crc)
        for mark in sorted(alike, key=lambda mark: -mark.offset):
            if log.skip_to(mark.offset) == (mark.offset, mark.tail_crc):
                return replace(mark, finished=None)
        return None

    def _leave_behind(self, file: File, mark: Mark, size: int) -> Iterator[Records]:
        """A file no longer holds what was read from it. If that was rotated away, read the rest of it."""
        if rotated := self._rotated_since(file, mark):
            _log.info(f"{file.name} was rotated; finishing {', '.join(old.name for old in rotated)} first.")
        elif self.settings.new_source:
            _log.warning(f"{file.name} has been truncated or replaced; reading it from its start.")
        else:
            raise DataError(
                f"{file.name}: the file has been truncated or replaced since its first {mark.line - 1:,} "
                "lines were read, and no rotated copy is beside it. If it now holds only new events, add "
                "--new-source to learn from its start"
            )
        for old in rotated:
            with LogFile(old) as log:
                yield from self._read(log, self._find_mark(log), file.name, False, size)
        self._retire(file.path)
        if rotated and (latest := self.position.get(rotated[-1].path)):
            self.position[file.path] = latest | {"finished": None}

    def _is_partial_copy(self, log: LogFile) -> bool:
        """Whether this starts like a file that was read further than its end, as a copy under way does."""
        marks = (Mark(**mark) for mark in self.position.values())
        alike = (mark for mark in marks if zlib.crc32(log.head[: mark.head_bytes]) == mark.head_crc)
        return any(log.skip_to(mark.offset)[0] < mark.offset for mark in alike)

    def _rotated_since(self, file: File, mark: Mark) -> list[File]:
        """The rotated copy that bears out this mark and those that came after it, oldest first."""
        path, files = Path(file.path), []
        copies = [p for p in path.parent.iterdir() if re.fullmatch(re.escape(path.name) + _ROTATED, p.name)]
        for copy in sorted(copies, key=os.path.getmtime, reverse=True):
            files += find_files(copy)
            with LogFile(files[-1]) as log:
                if self._find_mark(log, [mark]):
                    return files[::-1]
        return []

    def _retire(self, path: str) -> None:
        """Free a name, and keep its mark for when the contents turn up under another."""
        if mark := self.position.pop(path, None):
            self.position[f"{path}:{mark['head_crc']}:{mark['offset']}"] = mark


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"

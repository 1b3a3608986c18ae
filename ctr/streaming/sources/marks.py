"""Finds the marks of the files that start as a given file does, without going through all the marks."""

import zlib
from bisect import bisect_right, insort

from ctr.streaming.bookmarks import Mark
from ctr.streaming.sources.logfile import LogFile


class MarkIndex:
    """An index of a bookmark's marks by the size and checksum of their heads.

    A search takes one step for each size of head that fits in the file. It therefore never takes more steps
    than the file has bytes, however many files have been read.

    Args:
        marks: The marks by path. Add or replace one with `put`. One may be deleted directly.
    """

    def __init__(self, marks: dict[str, Mark]) -> None:
        self._marks = marks
        self._sizes: list[int] = []  # in ascending order
        self._paths: dict[int, dict[int, list[str]]] = {}  # by size, and then by checksum
        for path, mark in marks.items():
            self._add(path, mark)

    def put(self, path: str, mark: Mark) -> None:
        """Set the mark of a path."""
        self._marks[path] = mark
        self._add(path, mark)

    def matching(self, log: LogFile) -> list[Mark]:
        """Return the marks whose heads `log` starts with."""
        if not self._sizes:
            return []
        head = log.first_bytes(self._sizes[-1])
        found = []
        checksum = 0
        done = 0
        for size in self._sizes[: bisect_right(self._sizes, len(head))]:
            checksum = zlib.crc32(head[done:size], checksum)
            done = size
            for path in self._paths[size].get(checksum, ()):
                mark = self._marks.get(path)
                # The path may since have lost its mark, or been given another file's.
                if mark and (mark.head_bytes, mark.head_crc) == (size, checksum):
                    found.append(mark)
        return found

    def _add(self, path: str, mark: Mark) -> None:
        if mark.head_bytes not in self._paths:
            insort(self._sizes, mark.head_bytes)
        paths = self._paths.setdefault(mark.head_bytes, {}).setdefault(mark.head_crc, [])
        if path not in paths:
            paths.append(path)

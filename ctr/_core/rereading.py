"""Keeps the items of an iterator, so that they can be read again."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from ctr._core.output import scratch_space

Item = TypeVar("Item")
_MOST_BYTES_IN_MEMORY = 64 << 20


class Rereadable(Generic[Item]):
    """All the `items`, in memory while they are small and otherwise in a temporary file with no name."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = []
        for item in items:
            with scratch_space():
                self._starts.append(self._file.tell())
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Item]:
        for start in self._starts:
            with scratch_space():
                self._file.seek(start)
                item = pickle.load(self._file)
            yield item

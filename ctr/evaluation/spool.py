"""Parsed rows parked on disk, so that a log of any size can be read back in another order."""

import tempfile
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from ctr._core.output import scratch_space
from ctr.dataset.rows import OFFSET, Array, Rows

_OFFSETS = "items.offsets"


class Spool(ExitStack):
    """Use in a `with` block. Its files have no names, so not even a killed process leaves them behind."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, BinaryIO] = {}
        self._empty: dict[str, Array] = {}
        self._items = OFFSET(0)

    def add(self, rows: Rows) -> None:
        state = rows.state()
        if rows.items:
            state[_OFFSETS] = rows.items.offsets[bool(self._files) :] + self._items
            self._items = state[_OFFSETS][-1]
        with scratch_space():
            for name, array in state.items():
                if name not in self._files:
                    self._files[name] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    self._empty[name] = array[:0].copy()
                self._files[name].write(array.tobytes())
                self._files[name].flush()

    def rows(self, count: int) -> Rows:
        """The `count` rows that were added, mapped into memory."""
        state = {}
        for name, file in self._files.items():
            empty = self._empty[name]
            flat = np.asarray(np.memmap(file, empty.dtype, "r+")) if file.tell() else empty
            state[name] = flat.reshape(count, empty.shape[1]) if empty.ndim == 2 else flat
        return Rows.from_state(state)

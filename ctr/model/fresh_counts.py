"""The small file by which a stream hands its latest counts of impressions to a server.

It holds the entries that differ from the published model's, and so is never larger than that one table. It
holds their values rather than what was added, so reading it twice, or after a crash, counts nothing twice.
"""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from ctr._core.output import StrPath, atomic_write
from ctr._core.state import State, checked, ensure, part
from ctr.errors import ModelFileError
from ctr.features.activity import Activity, ActivityBlock
from ctr.features.counters import Counters
from ctr.model import container

FILE_NAME = "activity.ctr"
"""It lies in the same folder as the published model."""
_SHOWN = f"0/encoder/blocks/{ActivityBlock.name}/shown"
_BY_ENTRY = ("ids", "times", "sums")


def write_fresh_counts(activity: Activity, published: Path) -> None:
    """Write how `activity` differs from that of the model in the file `published`, if it is a later state."""
    with open(published, "rb") as file:
        base = part(container.mapped(file, is_verified=True).arrays, _SHOWN)
    now = activity.shown.state()
    if not base or not np.array_equal(base["starts"], now["starts"]):
        return
    differs = np.zeros(len(now["ids"]), bool)
    for name in _BY_ENTRY:
        differs |= (base[name] != now[name]).reshape(len(differs), -1).any(axis=1)
    entries = np.flatnonzero(differs)
    arrays = {name: now[name][entries] for name in _BY_ENTRY} | {"entries": entries, "clock": now["clock"]}
    with atomic_write(published.with_name(FILE_NAME)) as file:
        container.write(file, {"base": _checksum(base)}, arrays)


class FreshCounts:
    """Keeps the impressions of a served model's `activity` up to date, from the file beside `model_path`."""

    def __init__(self, activity: Activity, model_path: StrPath) -> None:
        self._activity = activity
        self._base = activity.shown
        self._base_checksum = _checksum(self._base.state())
        self._path = Path(model_path).with_name(FILE_NAME)
        self._stamp: tuple[int, ...] | None = None

    def refresh(self) -> None:
        """Take up the file if it has changed. Pass over one that is absent, damaged or another model's."""
        with suppress(OSError, ModelFileError), open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if stamp != self._stamp:
                self._stamp = stamp
                contents = container.read(file)
                if contents.header.get("base") == self._base_checksum:
                    # The table is replaced whole, so that no request reads a half-written one.
                    self._activity.shown = self._with_changes(contents.arrays)

    def _with_changes(self, changes: State) -> Counters:
        state = {name: array.copy() for name, array in self._base.state().items()}
        entries = checked(changes, "entries", np.int64, None)
        ensure(((entries >= 0) & (entries < len(state["ids"]))).all(), "an entry is out of range")
        for name in _BY_ENTRY:
            table = state[name]
            table[entries] = checked(changes, name, table.dtype, len(entries), *table.shape[1:])
        state["clock"] = checked(changes, "clock", np.int32, len(state["clock"]))
        return Counters(state, len(self._base.sizes), 1, self._base.half_lives)


def _checksum(table: State) -> int:
    checksum = 0
    for name in sorted(table):
        checksum = zlib.crc32(np.ascontiguousarray(table[name]).data, checksum)
    return checksum

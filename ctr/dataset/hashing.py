"""A hash of each row's features. Model files hold these, so a change needs a new format version."""

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array, Rows

# The constants of splitmix64.
_SEED = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF, _TILE = np.uint64(32), 32
_NAN, _INFINITY, _UNSIGNED = np.uint64(0x7FC00000), np.uint64(0x7F800000), np.uint64(0x7FFFFFFF)


def row_hashes(rows: Rows) -> Array:
    """A uniform uint64 for each row, from its keys, numbers, items and time, and not its label or weight.

    All NaNs are alike, as are 0.0 and -0.0. The order of a row's items does not count. A time counts to the
    microsecond, and a missing one is the same as none.
    """
    hashes = np.empty(len(rows), np.uint64)
    _hash_cells(rows.keys, rows.numbers.view(np.uint32), hashes)
    if items := rows.items:
        _add_items(items.offsets, items.column, items.key, items.value.view(np.uint32), hashes)
    if rows.time is not None:
        _add_times(rows.time, hashes)
    return hashes


def run_hashes(hashes: Array, length: int, least_changes: int) -> Array:
    """A hash of each run of `length` rows in which at least so many rows differ from the one before."""
    runs = np.empty(len(hashes), np.uint64)
    return runs[: _hash_runs(hashes, length, least_changes, runs)]


@inline
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _FIRST
    return state ^ (state >> _HALF)


@inline
def _finish(state: np.uint64) -> np.uint64:
    state *= _SECOND
    return state ^ (state >> _HALF)


@inline
def _canonical(bits: np.uint32) -> np.uint64:
    """The bits of a float32, with one NaN and one zero."""
    word = np.uint64(bits)
    magnitude = word & _UNSIGNED
    word = word if magnitude else magnitude
    return _NAN if magnitude > _INFINITY else word


@kernel
def _hash_cells(keys: Array, numbers: Array, hashes: Array) -> None:
    # A column of a tile at a time, so that no multiplication waits for the one before.
    for start in range(0, len(hashes), _TILE):
        tile = range(np.uint64(start), np.uint64(min(start + _TILE, len(hashes))))
        for row in tile:
            hashes[row] = _SEED
        for column in range(keys.shape[1]):
            for row in tile:
                hashes[row] = _absorb(hashes[row], np.uint64(keys[row, column]))
        for column in range(numbers.shape[1]):
            for row in tile:
                hashes[row] = _absorb(hashes[row], _canonical(numbers[row, column]))
        for row in tile:
            hashes[row] = _finish(hashes[row])


@kernel
def _hash_runs(hashes: Array, length: int, least_changes: int, runs: Array) -> int:
    # A rolling polynomial hash: `oldest` is the factor of the row that leaves the run.
    oldest, state, changes, found = np.uint64(1), np.uint64(0), 0, 0
    for _ in range(length):
        oldest *= _SEED
    for row in range(len(hashes)):
        state = state * _SEED + hashes[row]
        changes += row > 0 and hashes[row] != hashes[row - 1]
        if row >= length:
            state -= oldest * hashes[row - length]
            changes -= hashes[row - length + 1] != hashes[row - length]
        if row >= length - 1 and changes >= least_changes:
            runs[found] = _finish(state)
            found += 1
    return found


@kernel
def _add_items(offsets: Array, column: Array, key: Array, value: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        total = np.uint64(0)
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            item = _absorb(_SEED, np.uint64(column[at]) << _HALF | np.uint64(key[at]))
            total += _finish(_absorb(item, _canonical(value[at])))
        hashes[row] = _finish(_absorb(hashes[row], total))


@kernel
def _add_times(time: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        if abs(time[row]) < 9e12:  # false for NaN, and for what int64 cannot hold in microseconds
            microseconds = np.int64(np.rint(time[row] * 1e6))
            hashes[row] = _finish(_absorb(hashes[row], np.uint64(microseconds)))

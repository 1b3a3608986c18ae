"""Hashes of rows' features, and of runs of rows. Model files hold them, so a change needs a new version."""

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array, Rows

# The constants of splitmix64.
_SEED = np.uint64(0x9E3779B97F4A7C15)
_ABSORB_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_FINISH_MULTIPLIER = np.uint64(0x94D049BB133111EB)

# Bit patterns of a float32.
_NAN = np.uint64(0x7FC00000)
_INFINITY = np.uint64(0x7F800000)
_WITHOUT_SIGN = np.uint64(0x7FFFFFFF)

_HALF_WORD = np.uint64(32)


def row_hashes(rows: Rows) -> Array:
    """Return a uniform uint64 hash of each row's keys, numbers, items and time, but not its label or weight.

    All NaNs hash alike, as do 0.0 and -0.0. The order of a row's items makes no difference. Times are rounded
    to the microsecond, and a missing time hashes as if the log had no time column.
    """
    hashes = np.empty(len(rows), np.uint64)
    _hash_cells(rows.keys, rows.numbers.view(np.uint32), hashes)
    items = rows.items
    if items:
        _add_items(items.offsets, items.column, items.key, items.value.view(np.uint32), hashes)
    if rows.time is not None:
        _add_times(rows.time, hashes)
    return hashes


def run_hashes(hashes: Array, length: int, least_changes: int) -> Array:
    """Return a hash of each run of `length` consecutive rows, given the rows' `hashes`.

    Runs overlap. A run is left out unless at least `least_changes` of its rows differ from the row before.
    """
    runs = np.empty(len(hashes), np.uint64)
    return runs[: _hash_runs(hashes, length, least_changes, runs)]


@inline
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    """Mix one more word into a running hash."""
    state = (state ^ word) * _ABSORB_MULTIPLIER
    return state ^ (state >> _HALF_WORD)


@inline
def _finish(state: np.uint64) -> np.uint64:
    state *= _FINISH_MULTIPLIER
    return state ^ (state >> _HALF_WORD)


@inline
def _canonical(bits: np.uint32) -> np.uint64:
    """Return the bits of a float32, mapping every NaN to one pattern and -0.0 to 0.0."""
    word = np.uint64(bits)
    magnitude = word & _WITHOUT_SIGN
    word = word if magnitude else magnitude
    return _NAN if magnitude > _INFINITY else word


@kernel
def _hash_cells(keys: Array, numbers: Array, hashes: Array) -> None:
    # Four rows are hashed side by side, so that no multiplication waits for the one before.
    last = len(hashes) - 1
    for row in range(0, len(hashes), 4):
        a, b, c, d = row, min(row + 1, last), min(row + 2, last), min(row + 3, last)
        first = second = third = fourth = _SEED
        for column in range(keys.shape[1]):
            first = _absorb(first, np.uint64(keys[a, column]))
            second = _absorb(second, np.uint64(keys[b, column]))
            third = _absorb(third, np.uint64(keys[c, column]))
            fourth = _absorb(fourth, np.uint64(keys[d, column]))
        for column in range(numbers.shape[1]):
            first = _absorb(first, _canonical(numbers[a, column]))
            second = _absorb(second, _canonical(numbers[b, column]))
            third = _absorb(third, _canonical(numbers[c, column]))
            fourth = _absorb(fourth, _canonical(numbers[d, column]))
        hashes[a], hashes[b] = _finish(first), _finish(second)
        hashes[c], hashes[d] = _finish(third), _finish(fourth)


@kernel
def _hash_runs(hashes: Array, length: int, least_changes: int, runs: Array) -> int:
    """Fill `runs` using a rolling polynomial hash, and return how many hashes were written."""
    oldest_factor = np.uint64(1)  # becomes the coefficient of the row that leaves the run
    state = np.uint64(0)
    changes = 0
    written = 0
    for _ in range(length):
        oldest_factor *= _SEED
    for row in range(len(hashes)):
        state = state * _SEED + hashes[row]
        changes += row > 0 and hashes[row] != hashes[row - 1]
        if row >= length:
            state -= oldest_factor * hashes[row - length]
            changes -= hashes[row - length + 1] != hashes[row - length]
        if row >= length - 1 and changes >= least_changes:
            runs[written] = _finish(state)
            written += 1
    return written


@kernel
def _add_items(offsets: Array, column: Array, key: Array, value: Array, hashes: Array) -> None:
    """Mix each row's items into its hash. The items' hashes are summed, so their order does not matter."""
    for row in range(len(hashes)):
        total = np.uint64(0)
        for item in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            item_hash = _absorb(_SEED, np.uint64(column[item]) << _HALF_WORD | np.uint64(key[item]))
            total += _finish(_absorb(item_hash, _canonical(value[item])))
        hashes[row] = _finish(_absorb(hashes[row], total))


@kernel
def _add_times(time: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        if abs(time[row]) < 9e12:  # false for NaN, and for what int64 cannot hold in microseconds
            microseconds = np.int64(np.rint(time[row] * 1e6))
            hashes[row] = _finish(_absorb(hashes[row], np.uint64(microseconds)))

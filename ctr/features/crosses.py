"""Crosses: ids made of two or more columns, and a greedy search for those worth having."""

import heapq
from itertools import combinations

import numpy as np

from ctr._core.jit import fast_kernel, kernel
from ctr.dataset.rows import KEY, NUMBER, Array

MOST_PARTS = 4
_UNUSED = -1
_MOST_CHOSEN_PARTS = 3
_CELL_BITS = 18
_SHRINK = 4.0  # the precision of the prior on a cell's correction
_APPLIED = 0.5  # the share of a chosen cross's correction that is applied
_LEAST_GAIN = 0.5  # in nats, over all rows
# Rows times candidates that the first round may cost: about half a second.
_BUDGET = 150_000_000


def as_parts(crosses: list[tuple[int, ...]]) -> Array:
    """Crosses as an int64 array of shape (crosses, MOST_PARTS), padded with -1."""
    padded = [(*cross, *[_UNUSED] * (MOST_PARTS - len(cross))) for cross in crosses]
    return np.array(padded, np.int64).reshape(-1, MOST_PARTS)


def cross_keys(codes: Array, parts: Array) -> Array:
    """One key for each row and cross, from the codes of the columns that it joins."""
    keys = np.empty((len(codes), len(parts)), KEY)
    _cross(codes, parts, keys)
    return keys


def choose_crosses(
    codes: Array, label: Array, weight: Array, logits: Array, most: int
) -> list[tuple[int, ...]]:
    """Crosses that explain what `logits`, scored before each row was learned, leave unexplained.

    A candidate's gain is the loss that it saves when each of its cells corrects the next row by a
    shrunk Newton step from the rows before. The best is applied, so that near copies of it lose their
    gain, and it is then offered one more column. Gains only fall, so most need not be measured again.
    """
    columns = np.array(codes.T, order="C")
    cells, steps = np.empty((1 << _CELL_BITS, 2), NUMBER), np.empty(len(codes), NUMBER)
    logits = logits.astype(NUMBER)

    def derivatives() -> tuple[Array, Array]:
        p = 1 / (1 + np.exp(-np.clip(logits, -30, 30)))
        return weight * (label - p), weight * p * (1 - p)

    def gain(cross: tuple[int, ...]) -> float:
        return _gain(columns, np.array(cross), slope, curve, cells, steps)

    slope, curve = derivatives()
    varied = [column for column, values in enumerate(columns) if values.min() != values.max()]
    widest = int((2 * _BUDGET / len(codes)) ** 0.5)
    if len(varied) > widest:  # keep the columns that say most alone
        mean = np.average(label, weights=weight)
        alone = (weight * (label - mean)).astype(NUMBER), (weight * mean * (1 - mean)).astype(NUMBER)
        varied.sort(key=lambda column: -_gain(columns, np.array([column]), *alone, cells, steps))
        varied = sorted(varied[:widest])
    # Single columns compete too, or a cross would win by standing in for one that is underfitted.
    offered: set[tuple[int, ...]] = {*combinations(varied, 1), *combinations(varied, 2)}
    queue = [(-gain(pair), pair) for pair in sorted(offered)]
    heapq.heapify(queue)
    chosen: list[tuple[int, ...]] = []
    while queue and len(chosen) < most and -queue[0][0] > _LEAST_GAIN:
        _, cross = heapq.heappop(queue)
        now = gain(cross)
        if now <= _LEAST_GAIN or (queue and now < -queue[0][0]):
            heapq.heappush(queue, (-now, cross))
            continue
        chosen += [cross] * (len(cross) > 1)
        logits += _APPLIED * steps
        slope, curve = derivatives()
        if 1 < len(cross) < _MOST_CHOSEN_PARTS:
            longer = {tuple(sorted({*cross, column})) for column in varied} - offered
            offered |= longer
            for candidate in sorted(longer):
                heapq.heappush(queue, (-gain(candidate), candidate))
    return chosen


@kernel
def _cross(codes: Array, parts: Array, keys: Array) -> None:
    for row in range(len(codes)):
        for cross in range(len(parts)):
            mixed = np.uint64(0)
            for place in range(MOST_PARTS):
                if parts[cross, place] == _UNUSED:
                    break
                mixed = (mixed ^ codes[row, np.uint64(parts[cross, place])]) * np.uint64(0x9E3779B97F4A7C15)
                mixed ^= mixed >> np.uint64(29)
            keys[row, cross] = mixed * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)


@fast_kernel
def _gain(columns: Array, cross: Array, slope: Array, curve: Array, cells: Array, steps: Array) -> float:
    place = steps.view(np.uint32)  # each row's cell, until its step overwrites it
    for row in range(len(place)):
        place[row] = 0
    for column in cross:
        for row in range(len(place)):
            mixed = np.uint32((place[row] ^ columns[column, row]) * np.uint32(0x9E3779B1))
            place[row] = np.uint32((mixed ^ mixed >> np.uint32(15)) * np.uint32(0x85EBCA6B))
    for row in range(len(place)):
        place[row] >>= np.uint32(32 - _CELL_BITS)
        cells[place[row], 0], cells[place[row], 1] = 0, _SHRINK
    saved = 0.0
    for row in range(len(place)):
        cell = place[row]
        steps[row] = step = cells[cell, 0] / cells[cell, 1]
        saved += step * (slope[row] - NUMBER(0.5) * curve[row] * step)
        cells[cell, 0] += slope[row]
        cells[cell, 1] += curve[row]
    return saved

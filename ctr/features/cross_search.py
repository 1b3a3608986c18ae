"""A greedy search for the crosses that are worth having."""

import heapq
from itertools import combinations

import numpy as np

from ctr._core.jit import fast_kernel
from ctr.dataset.rows import NUMBER, Array
from ctr.features.dependence import is_redundant

_MOST_CHOSEN_PARTS = 3
_CELL_BITS = 18
_SHRINK = 4.0  # the precision of the prior on a cell's correction
_APPLIED = 0.5  # the share of a chosen cross's correction that is applied
_LEAST_GAIN = 0.5  # in nats, over all rows
# Rows times candidates that the first round may cost: about half a second.
_BUDGET = 150_000_000


def choose_crosses(
    codes: Array, label: Array, weight: Array, logits: Array, most: int
) -> list[tuple[int, ...]]:
    """Crosses that explain what `logits`, scored before each row was learned, leave unexplained.

    A candidate's gain is the loss that it saves when each of its cells corrects the next row by a
    shrunk Newton step from the rows before. The best is applied, so that near copies of it lose their
    gain, and it is then offered one more column. Gains only fall, so most need not be measured again.
    A cross in which one column follows from the others is applied, but not chosen.
    """
    columns = np.array(codes.T, order="C")
    cells, steps = np.empty((1 << _CELL_BITS, 2), NUMBER), np.empty(len(codes), NUMBER)
    logits = logits.astype(NUMBER)

    def derivatives() -> tuple[Array, Array]:
        p = 1 / (1 + np.exp(-np.clip(logits, -30, 30)))
        return weight * (label - p), weight * p * (1 - p)

    def gain(cross: tuple[int, ...]) -> float:
        return _gain(columns, np.array(cross), residual, hessian, cells, steps)

    residual, hessian = derivatives()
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
        is_new = len(cross) > 1 and not is_redundant(columns[list(cross)])
        if is_new:
            chosen.append(cross)
        logits += _APPLIED * steps
        residual, hessian = derivatives()
        if is_new and len(cross) < _MOST_CHOSEN_PARTS:
            longer = {tuple(sorted({*cross, column})) for column in varied} - offered
            offered |= longer
            for candidate in sorted(longer):
                heapq.heappush(queue, (-gain(candidate), candidate))
    return chosen


@fast_kernel
def _gain(columns: Array, cross: Array, residual: Array, hessian: Array, cells: Array, steps: Array) -> float:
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
        saved += step * (residual[row] - NUMBER(0.5) * hessian[row] * step)
        cells[cell, 0] += residual[row]
        cells[cell, 1] += hessian[row]
    return saved

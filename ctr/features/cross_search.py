"""A greedy search for the crosses that are worth having."""

import heapq
from itertools import combinations

import numpy as np

from ctr._core.jit import fast_kernel
from ctr.dataset.rows import NUMBER, Array
from ctr.features.crosses import MAX_PARTS
from ctr.features.dependence import is_redundant

_CELL_BITS = 18  # a cross's combinations of values are hashed into a table of 2 ** _CELL_BITS cells
_PRIOR_PRECISION = 4.0  # of the prior that shrinks a cell's correction toward 0
# The share of a chosen cross's correction that is applied, by the most crosses that may be chosen. The less
# it is, the more of the cross's variants are chosen too. With room for 48, 0.25 did better than 0.5 on folds
# of three real logs; 0.1, tried on one, filled the list with near copies.
_APPLIED_SHARES = {24: 0.5, 48: 0.25}
_MIN_GAIN = 0.5  # in nats, over all rows
# The most that the first round may cost, in rows times candidates. This takes about half a second.
_BUDGET = 150_000_000


def choose_crosses(
    codes: Array, label: Array, weight: Array, logits: Array, most: int
) -> list[tuple[int, ...]]:
    """Return up to `most` crosses that explain a linear model's errors, as tuples of column positions.

    `codes` has shape (rows, columns), and holds each cell's key or bin. `logits` are the linear model's
    scores, each made before the model learned that row.

    A *cell* of a cross is one combination of its columns' values. A candidate's gain is the loss that it
    saves when each row's logit is corrected by a shrunk Newton step, fitted to the earlier rows of the same
    cell. The best candidate's corrections are applied to the logits in part, so that near copies of it lose
    gain, and its extensions by one more column become candidates. A cross in which one column follows from
    the others is applied, but not chosen.

    The search is lazy: it takes gains only to fall, so it measures again only the candidate at the top of
    the queue.
    """
    columns = np.array(codes.T, order="C")
    logits = logits.astype(NUMBER)
    # Each call of `_gain` overwrites these two.
    cells = np.empty((1 << _CELL_BITS, 2), NUMBER)
    steps = np.empty(len(codes), NUMBER)

    def derivatives() -> tuple[Array, Array]:
        p = 1 / (1 + np.exp(-np.clip(logits, -30, 30)))
        return weight * (label - p), weight * p * (1 - p)

    def gain(cross: tuple[int, ...]) -> float:
        return _gain(columns, np.array(cross), residual, hessian, cells, steps)

    varied = [column for column, values in enumerate(columns) if values.min() != values.max()]
    max_columns = int((2 * _BUDGET / len(codes)) ** 0.5)
    if len(varied) > max_columns:
        # There are too many pairs, so keep the columns that gain most by themselves over a constant rate.
        rate = np.average(label, weights=weight)
        residual = (weight * (label - rate)).astype(NUMBER)
        hessian = (weight * rate * (1 - rate)).astype(NUMBER)
        varied.sort(key=lambda column: -gain((column,)))
        varied = sorted(varied[:max_columns])

    residual, hessian = derivatives()
    # Single columns compete too, or a cross would win by standing in for a column that is underfitted.
    offered: set[tuple[int, ...]] = {*combinations(varied, 1), *combinations(varied, 2)}
    queue = [(-gain(candidate), candidate) for candidate in sorted(offered)]
    heapq.heapify(queue)
    applied_share = float(np.interp(most, list(_APPLIED_SHARES), list(_APPLIED_SHARES.values())))
    chosen: list[tuple[int, ...]] = []
    while queue and len(chosen) < most and -queue[0][0] > _MIN_GAIN:
        _, cross = heapq.heappop(queue)
        current_gain = gain(cross)
        if current_gain <= _MIN_GAIN or (queue and current_gain < -queue[0][0]):
            heapq.heappush(queue, (-current_gain, cross))
            continue
        is_chosen = len(cross) > 1 and not is_redundant(columns[list(cross)])
        if is_chosen:
            chosen.append(cross)
        logits += applied_share * steps
        residual, hessian = derivatives()
        if is_chosen and len(cross) < MAX_PARTS:
            longer = {tuple(sorted({*cross, column})) for column in varied} - offered
            offered |= longer
            for candidate in sorted(longer):
                heapq.heappush(queue, (-gain(candidate), candidate))
    return chosen


@fast_kernel
def _gain(columns: Array, cross: Array, residual: Array, hessian: Array, cells: Array, steps: Array) -> float:
    """Return the loss that a cross saves, to second order, and leave each row's correction in `steps`.

    `cells` is working space for the sums of each cell's residuals and hessians.
    """
    row_cell = steps.view(np.uint32)  # each row's cell, until its step overwrites it
    for row in range(len(row_cell)):
        row_cell[row] = 0
    for column in cross:
        for row in range(len(row_cell)):
            mixed = np.uint32((row_cell[row] ^ columns[column, row]) * np.uint32(0x9E3779B1))
            row_cell[row] = np.uint32((mixed ^ mixed >> np.uint32(15)) * np.uint32(0x85EBCA6B))
    for row in range(len(row_cell)):
        row_cell[row] >>= np.uint32(32 - _CELL_BITS)
        cells[row_cell[row], 0] = 0
        cells[row_cell[row], 1] = _PRIOR_PRECISION
    saved = 0.0
    for row in range(len(row_cell)):
        cell = row_cell[row]
        steps[row] = step = cells[cell, 0] / cells[cell, 1]
        saved += step * (residual[row] - NUMBER(0.5) * hessian[row] * step)
        cells[cell, 0] += residual[row]
        cells[cell, 1] += hessian[row]
    return saved

"""History as numbers for the trees: each id's count and smoothed click rate."""

import math

import numpy as np

from ctr.jit import kernel
from ctr.rows import Array, Items

ID_STATISTICS = ("count", "rate")
ITEM_STATISTICS = ("items", "mean count", "lowest rate", "highest rate", "evidence")


def write_ids(
    history: Array, scale: Array, base_rate: float, prior: float, matrix: Array, start: int
) -> None:
    """Fill ID_STATISTICS for each column of a dense group, from `matrix[:, start]` on."""
    _write_ids(history, scale, base_rate, prior, matrix, start)


def write_items(
    items: Items, slots: Array, history: Array, scale: Array, base_rate: float, prior: float, columns: int,
    matrix: Array, start: int,
) -> None:  # fmt: skip
    """Fill ITEM_STATISTICS for each column, then to the matrix's end the values of the first slots."""
    matrix[:, start:] = 0
    _write_items(
        items.offsets,
        items.column,
        items.value,
        slots,
        history,
        scale,
        base_rate,
        prior,
        columns,
        matrix,
        start,
    )


@kernel
def _write_ids(
    history: Array, scale: Array, base_rate: float, prior: float, matrix: Array, start: int
) -> None:
    columns = len(history) // max(len(matrix), 1)
    clicks, rows = np.float32(prior * base_rate), np.float32(prior)
    for row in range(len(matrix)):
        for column in range(columns):
            t, at = np.uint64(row * columns + column), np.uint64(start + 2 * column)
            matrix[row, at] = history[t, 0] * scale[row]
            matrix[row, at + np.uint64(1)] = (history[t, 2] + clicks) / (history[t, 1] + rows)


@kernel
def _write_items(
    offsets: Array, column: Array, value: Array, slots: Array, history: Array, scale: Array, base_rate: float,
    prior: float, columns: int, matrix: Array, start: int,
) -> None:  # fmt: skip
    first_value = start + 5 * columns
    base_logit = math.log(base_rate / (1 - base_rate))
    for row in range(len(matrix)):
        for t in range(offsets[row], offsets[row + 1]):
            at = start + 5 * column[t]
            rate = min((history[t, 2] + prior * base_rate) / (history[t, 1] + prior), 1 - 1e-7)
            matrix[row, at] += 1
            matrix[row, at + 1] += (history[t, 0] * scale[row] - matrix[row, at + 1]) / matrix[row, at]
            matrix[row, at + 2] = rate if matrix[row, at] == 1 else min(matrix[row, at + 2], rate)
            matrix[row, at + 3] = max(matrix[row, at + 3], rate)
            matrix[row, at + 4] += min(abs(value[t]), 1.0) * (math.log(rate / (1 - rate)) - base_logit)
            if 0 <= slots[t] < matrix.shape[1] - first_value:
                matrix[row, first_value + slots[t]] = value[t]

"""History as numbers for the trees: each id's count and smoothed click rate."""

import math

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import Array, Items

ID_STATISTICS = ("count", "rate")
ITEM_STATISTICS = ("items", "mean count", "lowest rate", "highest rate", "evidence")
# Over all of a row's ids. Trees are poor at adding up many weak signals, so this does it for them.
ROW_STATISTICS = (
    "mean logit",
    "rare ids' evidence",
    "lowest rate",
    "highest rate",
    "mean log count",
    "unseen ids",
)
_RARE = 100  # rows
_SURE = 4  # standard errors


def is_rationed(keys: Array, label: Array) -> bool:
    """Whether a click on one row makes a click on others of its id less likely, as within a request.

    Such an id's click rate tells each training row about its own label, and says nothing about new rows.
    The test is on the products of residuals over pairs of rows, which honest ids make positive or 0.
    """
    rate = float(label.mean())
    _, ids, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    residual = label - rate
    products = (np.bincount(ids, residual) ** 2 - np.bincount(ids, residual**2)) / sizes
    return bool(products.sum() < -_SURE * rate * (1 - rate) * math.sqrt(2 * (1 - 1 / sizes).sum()) - 1e-3)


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
def write_ids(
    history: Array, scale: Array, base_rate: float, prior: float, matrix: Array, start: int
) -> None:
    """Fill ID_STATISTICS for each column of a dense group, from `matrix[:, start]` on."""
    columns = len(history) // max(len(matrix), 1)
    clicks, rows = np.float32(prior * base_rate), np.float32(prior)
    for row in range(len(matrix)):
        for column in range(columns):
            t, at = np.uint64(row * columns + column), np.uint64(start + 2 * column)
            matrix[row, at] = history[t, 0] * scale[row]
            matrix[row, at + np.uint64(1)] = (history[t, 2] + clicks) / (history[t, 1] + rows)


@kernel
def write_row_statistics(matrix: Array, start: int, end: int, base_rate: float) -> None:
    """Fill ROW_STATISTICS from `matrix[:, end]` on, out of the ID_STATISTICS in `matrix[:, start:end]`."""
    ids, against = (end - start) // 2, (1 - base_rate) / base_rate
    for row in range(len(matrix)):
        logit = evidence = log_count = unseen = highest = 0.0
        lowest = 1.0
        for block in range(start, end, 32):  # one logarithm for as many factors as cannot overflow
            odds = rare_odds = counts = 1.0
            for at in range(np.uint64(block), np.uint64(min(block + 32, end)), np.uint64(2)):
                count, rate = matrix[row, at], min(max(matrix[row, at + np.uint64(1)], 1e-7), 1 - 1e-7)
                lift = rate / (1 - rate) * against
                odds, counts = odds * lift, counts * (1 + count)
                rare_odds *= lift if count < _RARE else 1.0
                lowest, highest, unseen = min(lowest, rate), max(highest, rate), unseen + (count == 0)
            logit, evidence = logit + math.log(odds), evidence + math.log(rare_odds)
            log_count += math.log(counts)
        for place, value in enumerate((logit / ids, evidence, lowest, highest, log_count / ids, unseen)):
            matrix[row, end + place] = value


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

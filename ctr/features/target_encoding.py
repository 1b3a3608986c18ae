"""Kernels that write ids' target and count encodings, their smoothed click rates and counts, for the trees.

Legend: `statistics` has a row for each id, of its count, the weight of its rows and that of their clicks.
Counts are multiplied by each row's `scale`.
"""

import math

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import Array

ID_STATISTICS = ("count", "rate")
ITEM_STATISTICS = ("items", "mean count", "lowest rate", "highest rate", "evidence")
ROW_STATISTICS = (
    "mean logit",
    "rare ids' evidence",
    "lowest rate",
    "highest rate",
    "mean log count",
    "unseen ids",
)


@kernel
def write_ids(
    statistics: Array, scale: Array, base_rate: float, prior: float, matrix: Array, start: int
) -> None:
    """Fill ID_STATISTICS for each column of a block with one id a column, from `matrix[:, start]` on."""
    columns = len(statistics) // max(len(matrix), 1)
    clicks, rows = np.float32(prior * base_rate), np.float32(prior)
    for row in range(len(matrix)):
        for column in range(columns):
            t, at = np.uint64(row * columns + column), np.uint64(start + 2 * column)
            matrix[row, at] = statistics[t, 0] * scale[row]
            matrix[row, at + np.uint64(1)] = (statistics[t, 2] + clicks) / (statistics[t, 1] + rows)


@kernel
def write_row_statistics(matrix: Array, start: int, end: int, base_rate: float, rare: float) -> None:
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
                rare_odds *= lift if count < rare else 1.0
                lowest, highest, unseen = min(lowest, rate), max(highest, rate), unseen + (count == 0)
            logit, evidence = logit + math.log(odds), evidence + math.log(rare_odds)
            log_count += math.log(counts)
        for place, value in enumerate((logit / ids, evidence, lowest, highest, log_count / ids, unseen)):
            matrix[row, end + place] = value


@kernel
def write_items(
    offsets: Array, column: Array, value: Array, slots: Array, statistics: Array, scale: Array,
    base_rate: float, prior: float, columns: int, pinned: int, matrix: Array, start: int,
) -> None:  # fmt: skip
    """Add ITEM_STATISTICS for each column to zeros from `start`, then the values of the `pinned` slots."""
    first_value = start + 5 * columns
    base_logit = math.log(base_rate / (1 - base_rate))
    for row in range(len(matrix)):
        for t in range(offsets[row], offsets[row + 1]):
            at = start + 5 * column[t]
            rate = min((statistics[t, 2] + prior * base_rate) / (statistics[t, 1] + prior), 1 - 1e-7)
            matrix[row, at] += 1
            matrix[row, at + 1] += (statistics[t, 0] * scale[row] - matrix[row, at + 1]) / matrix[row, at]
            matrix[row, at + 2] = rate if matrix[row, at] == 1 else min(matrix[row, at + 2], rate)
            matrix[row, at + 3] = max(matrix[row, at + 3], rate)
            matrix[row, at + 4] += min(abs(value[t]), 1.0) * (math.log(rate / (1 - rate)) - base_logit)
            if 0 <= slots[t] < pinned:
                matrix[row, first_value + slots[t]] = value[t]

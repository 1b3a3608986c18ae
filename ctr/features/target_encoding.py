"""Kernels that write count and target encodings into the trees' matrix.

An id's target encoding is its smoothed click rate, `(clicks + prior * base_rate) / (weight + prior)`.

Legend:
    statistics: A row for each id: its count, the weight of its rows, and the weight of their clicks.
    scale: For each row of the matrix, the factor by which its ids' counts are multiplied.
    t: The position of an id in `statistics`.
    evidence: A sum over ids of the logit of the id's rate minus the logit of the base rate.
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
    """Write `ID_STATISTICS` for each column of a `DenseIdBlock`, starting at `matrix[:, start]`."""
    columns = len(statistics) // max(len(matrix), 1)
    prior_clicks = np.float32(prior * base_rate)
    prior_weight = np.float32(prior)
    for row in range(len(matrix)):
        for column in range(columns):
            t = np.uint64(row * columns + column)
            feature = np.uint64(start + 2 * column)
            matrix[row, feature] = statistics[t, 0] * scale[row]
            matrix[row, feature + np.uint64(1)] = (statistics[t, 2] + prior_clicks) / (
                statistics[t, 1] + prior_weight
            )


@kernel
def write_row_statistics(matrix: Array, start: int, end: int, base_rate: float, rare: float) -> None:
    """Summarise the `ID_STATISTICS` in `matrix[:, start:end]` as `ROW_STATISTICS`, from `matrix[:, end]` on.

    An id is rare if its count is below `rare`. Logits are relative to that of the base rate.
    """
    ids = (end - start) // 2
    inverse_base_odds = (1 - base_rate) / base_rate
    for row in range(len(matrix)):
        logit = evidence = log_count = unseen = highest = 0.0
        lowest = 1.0
        # To save logarithms, multiply the factors of 16 ids at a time, which is too few to overflow.
        for group in range(start, end, 32):
            odds = rare_odds = counts = 1.0
            for feature in range(np.uint64(group), np.uint64(min(group + 32, end)), np.uint64(2)):
                count = matrix[row, feature]
                rate = min(max(matrix[row, feature + np.uint64(1)], 1e-7), 1 - 1e-7)
                lift = rate / (1 - rate) * inverse_base_odds
                odds = odds * lift
                counts = counts * (1 + count)
                rare_odds *= lift if count < rare else 1.0
                lowest = min(lowest, rate)
                highest = max(highest, rate)
                unseen = unseen + (count == 0)
            logit = logit + math.log(odds)
            evidence = evidence + math.log(rare_odds)
            log_count += math.log(counts)
        for place, value in enumerate((logit / ids, evidence, lowest, highest, log_count / ids, unseen)):
            matrix[row, end + place] = value


@kernel
def write_items(
    offsets: Array, column: Array, value: Array, slots: Array, statistics: Array, scale: Array,
    base_rate: float, prior: float, columns: int, pinned: int, matrix: Array, start: int,
) -> None:  # fmt: skip
    """Write `ITEM_STATISTICS` for each item column from `matrix[:, start]` on, then the pinned items' values.

    The pinned items are those with the first `pinned` slots. All these cells must be zero beforehand.
    """
    first_value = start + 5 * columns
    base_logit = math.log(base_rate / (1 - base_rate))
    for row in range(len(matrix)):
        for t in range(offsets[row], offsets[row + 1]):
            # The matrix's columns for this item's five ITEM_STATISTICS begin here.
            first = start + 5 * column[t]
            rate = min((statistics[t, 2] + prior * base_rate) / (statistics[t, 1] + prior), 1 - 1e-7)
            matrix[row, first] += 1
            deviation = statistics[t, 0] * scale[row] - matrix[row, first + 1]
            matrix[row, first + 1] += deviation / matrix[row, first]  # a running mean
            matrix[row, first + 2] = rate if matrix[row, first] == 1 else min(matrix[row, first + 2], rate)
            matrix[row, first + 3] = max(matrix[row, first + 3], rate)
            matrix[row, first + 4] += min(abs(value[t]), 1.0) * (math.log(rate / (1 - rate)) - base_logit)
            if 0 <= slots[t] < pinned:
                matrix[row, first_value + slots[t]] = value[t]

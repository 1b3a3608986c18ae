"""FM and FFM kernels for ranking and explaining, which multiply tokens by precomputed `sums`.

`passes.py` has the legend. `sums` has a row for each group: FFM has a group for each field, and FM has one.
"""

import numpy as np

from ctr._core.jit import fast_kernel, inline
from ctr._core.simd import load4, load16, prefetch, splat4, splat16, store, total
from ctr.dataset.rows import NO_FIELD, Array

_AHEAD = 8  # how many tokens ahead to prefetch


@fast_kernel
def add_to_sums(field: Array, slot: Array, value: Array, factors: Array, k: int, sums: Array) -> None:
    """Add these tokens' x v to `sums`, whose row g holds all that a token of group g interacts with."""
    groups, width = sums.shape
    for t in range(len(slot)):
        if field[t] != NO_FIELD:
            x = splat4(value[t])
            group_start = field[t] % groups * k
            for g in range(groups):
                for lane in range(0, k, 4):
                    place = g * width + group_start + lane
                    store(
                        sums, place, load4(sums, place) + x * load4(factors, slot[t] * width + g * k + lane)
                    )


@fast_kernel
def add_context_pairs(
    offsets: Array, field: Array, slot: Array, value: Array, factors: Array, sums: Array, logits: Array
) -> None:
    """Add to each row's logit the interactions of its tokens with those that were summed into `sums`."""
    groups, width = sums.shape
    last = len(slot) - 1
    for row in range(len(logits)):
        pairs = splat16(0)
        for t in range(offsets[row], offsets[row + 1]):
            if field[t] != NO_FIELD:
                start = np.int64(slot[t]) * width
                sums_start = field[t] * width if groups > 1 else 0
                upcoming = np.int64(slot[min(t + _AHEAD, last)]) * width
                dot = splat16(0)
                for lane in range(0, width, 16):
                    prefetch(factors, upcoming + lane)
                    dot += load16(factors, start + lane) * load16(sums, sums_start + lane)
                pairs += splat16(value[t]) * dot
        logits[row] += total(pairs)


@fast_kernel
def add_row_pairs(
    offsets: Array,
    field: Array,
    slot: Array,
    value: Array,
    factors: Array,
    linear: Array,
    k: int,
    logits: Array,
) -> None:
    """Add to each row's FFM logit its tokens' linear weights and their interactions, one pair at a time."""
    width = factors.shape[1]
    for row in range(len(logits)):
        first = np.uint64(offsets[row])
        pairs = splat4(0)
        for t in range(first, np.uint64(offsets[row + 1])):
            logits[row] += linear[np.uint32(slot[t]), 0] * value[t]
            for u in range(first, t if field[t] != NO_FIELD else first):
                if field[u] != NO_FIELD:
                    left, right = slot[t] * width + field[u] * k, slot[u] * width + field[t] * k
                    for lane in range(0, k, 4):
                        pairs += (
                            splat4(value[t] * value[u])
                            * load4(factors, left + lane)
                            * load4(factors, right + lane)
                        )
        logits[row] += total(pairs)


@fast_kernel
def add_doubled_parts(
    offsets: Array, column: Array, field: Array, slot: Array, value: Array, factors: Array, k: int,
    means: Array, mean_fields: Array, mean_sums: Array, parts: Array,
) -> None:  # fmt: skip
    """Add to `parts`, of shape (rows, columns), twice each column's share of the row's interactions.

    That is (the column's x v - its mean embedding) . (the row's `sums` + `mean_sums`), less each token's
    product with itself. The caller corrects for each mean embedding's product with itself.
    """
    groups, width = mean_sums.shape
    sums = np.empty((groups, width), np.float32)
    for row in range(len(parts)):
        first, end = offsets[row], offsets[row + 1]
        for lane in range(0, groups * width, 16):
            store(sums, lane, load16(mean_sums, lane))
        add_to_sums(field[first:end], slot[first:end], value[first:end], factors, k, sums)
        for t in range(first, end):
            if field[t] != NO_FIELD:
                start = np.int64(slot[t]) * width
                group = field[t] % groups
                self_pair = splat4(0)
                for lane in range(start + group * k, start + group * k + k, 4):
                    self_pair += load4(factors, lane) * load4(factors, lane)
                pairs = _dot(factors, start, sums, group * width, width)
                parts[row, column[t]] += value[t] * (pairs - value[t] * total(self_pair))
        for mean_column in range(len(means)):
            if mean_fields[mean_column] != NO_FIELD:
                parts[row, mean_column] -= _dot(
                    means, mean_column * width, sums, mean_fields[mean_column] % groups * width, width
                )


@inline
def _dot(left: Array, left_start: int, right: Array, right_start: int, width: int) -> float:
    dot = splat16(0)
    for lane in range(0, width, 16):
        dot += load16(left, left_start + lane) * load16(right, right_start + lane)
    return total(dot)

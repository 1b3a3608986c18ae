"""Kernels that multiply a factorization machine's tokens by sums that were worked out beforehand.

The legend is that of `passes.py`. `sums` has a row for each field, or for FM only one.
"""

import numpy as np

from ctr._core.jit import fast_kernel, inline
from ctr._core.simd import load4, load16, prefetch, splat4, splat16, store, total
from ctr.dataset.rows import NO_FIELD, Array

_AHEAD = 8  # tokens


@fast_kernel
def add_met(field: Array, slot: Array, value: Array, factors: Array, k: int, sums: Array) -> None:
    groups, width = sums.shape
    for t in range(len(slot)):
        if field[t] != NO_FIELD:
            x, own = splat4(value[t]), field[t] % groups * k
            for g in range(groups):
                for lane in range(0, k, 4):
                    place = g * width + own + lane
                    store(
                        sums, place, load4(sums, place) + x * load4(factors, slot[t] * width + g * k + lane)
                    )


@fast_kernel
def add_meetings(
    offsets: Array, field: Array, slot: Array, value: Array, factors: Array, sums: Array, logits: Array
) -> None:
    (groups, width), last = sums.shape, len(slot) - 1
    for row in range(len(logits)):
        met = splat16(0)
        for t in range(offsets[row], offsets[row + 1]):
            if field[t] != NO_FIELD:
                start, own = np.int64(slot[t]) * width, field[t] * width if groups > 1 else 0
                upcoming, dot = np.int64(slot[min(t + _AHEAD, last)]) * width, splat16(0)
                for lane in range(0, width, 16):
                    prefetch(factors, upcoming + lane)
                    dot += load16(factors, start + lane) * load16(sums, own + lane)
                met += splat16(value[t]) * dot
        logits[row] += total(met)


@fast_kernel
def add_own(
    offsets: Array,
    field: Array,
    slot: Array,
    value: Array,
    factors: Array,
    linear: Array,
    k: int,
    logits: Array,
) -> None:
    """FFM's linear weights, and each pair of a row's tokens."""
    width = factors.shape[1]
    for row in range(len(logits)):
        first, pairs = np.uint64(offsets[row]), splat4(0)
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
    """Add (a column's tokens - its mean) times (the row's `sums` + `mean_sums`), less each token's self."""
    groups, width = mean_sums.shape
    sums = np.empty((groups, width), np.float32)
    for row in range(len(parts)):
        first, end = offsets[row], offsets[row + 1]
        for lane in range(0, groups * width, 16):
            store(sums, lane, load16(mean_sums, lane))
        add_met(field[first:end], slot[first:end], value[first:end], factors, k, sums)
        for t in range(first, end):
            if field[t] != NO_FIELD:
                start, group, itself = np.int64(slot[t]) * width, field[t] % groups, splat4(0)
                for lane in range(start + group * k, start + group * k + k, 4):
                    itself += load4(factors, lane) * load4(factors, lane)
                met = _dot(factors, start, sums, group * width, width)
                parts[row, column[t]] += value[t] * (met - value[t] * total(itself))
        for at in range(len(means)):
            if mean_fields[at] != NO_FIELD:
                parts[row, at] -= _dot(means, at * width, sums, mean_fields[at] % groups * width, width)


@inline
def _dot(left: Array, left_start: int, right: Array, right_start: int, width: int) -> float:
    dot = splat16(0)
    for lane in range(0, width, 16):
        dot += load16(left, left_start + lane) * load16(right, right_start + lane)
    return total(dot)

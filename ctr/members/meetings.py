"""Kernels that multiply a factorization machine's tokens by sums that were worked out beforehand.

The legend is that of `factors.py`. `sums` has a row for each field, or for FM only one.
"""

import numpy as np

from ctr._core.jit import fast_kernel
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

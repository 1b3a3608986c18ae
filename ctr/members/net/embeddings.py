"""Kernels between tokens and the network's input, where each field has the sum of its tokens' embeddings.

Legend: x a token's value; e the derivative of the row's loss by its logit. A slot's row of `linear` holds its
weight, the AdaGrad sums of that and of its embedding, and the clock when it was last learned from.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel
from ctr._core.simd import load16, splat16, store, total
from ctr.dataset.rows import NUMBER, Array

WEIGHT, WEIGHT_SUM, FACTOR_SUM, LAST_SEEN = range(4)
CLOCK_PERIOD = 1 << 24
"""The clock counts rows, and comes round before float32 would lose one."""


@fast_kernel
def gather(
    offsets: Array, field: Array, slot: Array, value: Array, factors: Array, linear: Array, inputs: Array,
    logits: Array,
) -> None:  # fmt: skip
    """Add each row's embeddings to `inputs`, and its linear weights to `logits`."""
    size, width = factors.shape[1], inputs.shape[1]
    for row in range(len(logits)):
        for t in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            logits[row] += linear[np.uint32(slot[t]), WEIGHT] * value[t]
            x, source, target = splat16(value[t]), slot[t] * size, row * width + field[t] * size
            for lane in range(0, size, 16):
                summed = load16(inputs, target + lane) + x * load16(factors, source + lane)
                store(inputs, target + lane, summed)


@fast_kernel
def update(
    offsets: Array, field: Array, slot: Array, value: Array, error: Array, by_inputs: Array, factors: Array,
    averaged: Array, linear: Array, rates: tuple[float, ...], clock: int,
) -> None:  # fmt: skip
    """AdaGrad for each token. Its embedding catches up on the decay and averaging of the rows without it."""
    step, linear_step, l2, horizon = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2]), NUMBER(rates[3])
    size, width, one = factors.shape[1], by_inputs.shape[1], NUMBER(1)
    for row in range(len(error)):
        for t in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            at, ex = np.uint32(slot[t]), error[row] * value[t]
            linear[at, WEIGHT_SUM] += ex * ex
            linear[at, WEIGHT] -= linear_step * ex / math.sqrt(one + linear[at, WEIGHT_SUM])
            start, source, norm = slot[t] * size, row * width + field[t] * size, splat16(0)
            for lane in range(0, size, 16):
                norm += load16(by_inputs, source + lane) * load16(by_inputs, source + lane)
            linear[at, FACTOR_SUM] += value[t] * value[t] * total(norm)
            rate = step / math.sqrt(one + linear[at, FACTOR_SUM])
            absence = NUMBER((clock - np.int64(linear[at, LAST_SEEN])) & (CLOCK_PERIOD - 1))
            linear[at, LAST_SEEN] = clock
            keep, move = splat16(max(one - rate * l2 * absence, NUMBER(0))), splat16(rate * value[t])
            share = splat16(min(absence / horizon, one))
            for lane in range(0, size, 16):
                moved = keep * load16(factors, start + lane) - move * load16(by_inputs, source + lane)
                mean = load16(averaged, start + lane)
                store(factors, start + lane, moved)
                store(averaged, start + lane, mean + share * (moved - mean))

"""Kernels that build the network's input from token embeddings, and update those embeddings.

The input holds, for each field, the sum of its tokens' embeddings (`factors`).

Legend: t a token's index; x its value; e the derivative of the row's loss with respect to its logit;
`by_inputs` the gradient of that loss with respect to the network's input.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel
from ctr._core.simd import load16, splat16, store, total
from ctr.dataset.rows import NUMBER, Array

# The columns of `linear`: a slot's weight, AdaGrad's sums of squared gradients for its weight and its
# embedding, and the clock at its last update.
WEIGHT, WEIGHT_SUM, FACTOR_SUM, LAST_SEEN = range(4)
CLOCK_PERIOD = 1 << 24
"""The clock counts rows, and wraps around here because float32 cannot hold every larger integer."""


@fast_kernel
def gather(
    offsets: Array, field: Array, slot: Array, value: Array, factors: Array, linear: Array, inputs: Array,
    logits: Array,
) -> None:  # fmt: skip
    """Add each row's embeddings to `inputs`, and its linear weights to `logits`."""
    size = factors.shape[1]
    width = inputs.shape[1]
    for row in range(len(logits)):
        for t in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            logits[row] += linear[np.uint32(slot[t]), WEIGHT] * value[t]
            x = splat16(value[t])
            source = slot[t] * size
            target = row * width + field[t] * size
            for lane in range(0, size, 16):
                summed = load16(inputs, target + lane) + x * load16(factors, source + lane)
                store(inputs, target + lane, summed)


@fast_kernel
def update(
    offsets: Array, field: Array, slot: Array, value: Array, error: Array, by_inputs: Array, factors: Array,
    averaged: Array, linear: Array, rates: tuple[float, ...], clock: int,
) -> None:  # fmt: skip
    """Take an AdaGrad step on each token's weight and embedding.

    L2 decay and the running average (`averaged`) apply at every row, even to tokens that the row lacks. That
    is done lazily: an embedding catches up on the rows since its last update. `rates` is (step, linear_step,
    l2, the number of rows that the average spans).
    """
    step, linear_step, l2, horizon = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2]), NUMBER(rates[3])
    size = factors.shape[1]
    width = by_inputs.shape[1]
    one = NUMBER(1)
    for row in range(len(error)):
        for t in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            token_slot = np.uint32(slot[t])
            ex = error[row] * value[t]
            linear[token_slot, WEIGHT_SUM] += ex * ex
            linear[token_slot, WEIGHT] -= linear_step * ex / math.sqrt(one + linear[token_slot, WEIGHT_SUM])
            start = slot[t] * size
            source = row * width + field[t] * size
            norm = splat16(0)
            for lane in range(0, size, 16):
                norm += load16(by_inputs, source + lane) * load16(by_inputs, source + lane)
            linear[token_slot, FACTOR_SUM] += value[t] * value[t] * total(norm)
            rate = step / math.sqrt(one + linear[token_slot, FACTOR_SUM])
            rows_since_update = NUMBER((clock - np.int64(linear[token_slot, LAST_SEEN])) & (CLOCK_PERIOD - 1))
            linear[token_slot, LAST_SEEN] = clock
            keep = splat16(max(one - rate * l2 * rows_since_update, NUMBER(0)))
            move = splat16(rate * value[t])
            share = splat16(min(rows_since_update / horizon, one))
            for lane in range(0, size, 16):
                moved = keep * load16(factors, start + lane) - move * load16(by_inputs, source + lane)
                mean = load16(averaged, start + lane)
                store(factors, start + lane, moved)
                store(averaged, start + lane, mean + share * (moved - mean))

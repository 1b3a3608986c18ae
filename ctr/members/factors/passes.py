"""The general FM and FFM kernels, which score rows with any number of tokens and learn from them.

Legend:
    t      a token's index in the batch
    x      a token's value
    v      a token's factors (its embedding)
    f, g   the token's field, and any field
    k      the number of factors for each field
    e      the derivative of the row's loss with respect to its logit; `ex` is e x
    keep   the share of v that is left after L2 decay
    move   the multiplier of the gradient step on v

For FM, `sums` is the sum of x v over the row. For FFM, `sums[f, g]` is the sum of x v[f] over the tokens of
field g. So `sums[f]` holds everything that a token of field f interacts with, laid out like the token's row
of `factors`, which makes scoring and updating contiguous loops.

`rates` is (step, linear_step, l2). If `label` is empty, a kernel only scores.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel, inline, kernel
from ctr._core.simd import LANES, load4, load16, prefetch, splat4, splat16, store, total
from ctr.dataset.rows import NO_FIELD, NUMBER, Array

# The columns of `linear`: a slot's weight, and AdaGrad's sums of squared gradients for the weight and
# for the slot's factors.
WEIGHT, WEIGHT_SUM, FACTOR_SUM = range(3)
_AHEAD = 24  # FM prefetches twice this many tokens ahead


@kernel
def initialise_factors(factors: Array, slots: Array, groups: int, k: int, spread: float, seed: int) -> None:
    """Fill the factors of `slots` with uniform random values of mean 0 and standard deviation `spread`.

    The generator is SplitMix64, and a slot's values depend only on the seed and the slot.
    """
    stride = (k + 3) // 4 * 4
    for slot in slots:
        state = (np.uint64(seed) << np.uint64(32) | np.uint64(slot)) * np.uint64(0xD1342543DE82EF95)
        for group in range(groups):
            for lane in range(k):
                state += np.uint64(0x9E3779B97F4A7C15)
                bits = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
                bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
                unit = np.int32(bits >> np.uint64(40)) / 2**23 - 1
                factors[slot, group * stride + lane] = unit * spread * math.sqrt(3)


@inline
def _error(logit: float, label: float, weight: float) -> float:
    """Return e, the derivative of the weighted log loss with respect to the logit."""
    return NUMBER(weight * (1 / (1 + math.exp(min(-logit, 50.0))) - label))


@inline
def _adagrad(linear: Array, slot: int, column: int, squared: float, step: float) -> float:
    """Add a squared gradient to its running sum, and return AdaGrad's learning rate."""
    linear[slot, column] += squared
    return step / math.sqrt(NUMBER(1) + linear[slot, column])


@inline
def _learn_weight(linear: Array, slot: int, gradient: float, step: float) -> None:
    linear[slot, WEIGHT] -= gradient * _adagrad(linear, slot, WEIGHT_SUM, gradient * gradient, step)


@fast_kernel
def fm(
    offsets: Array, field: Array, slot: Array, value: Array, label: Array, weight: Array, factors: Array,
    linear: Array, intercept: Array, rates: tuple[float, ...], sums: Array, logits: Array,
) -> None:  # fmt: skip
    """Write each row's FM logit to `logits`, and then learn from the row. `sums` is scratch space."""
    step, linear_step, l2 = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2])
    width = factors.shape[1]
    last = len(slot) - 1
    for row in range(len(logits)):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        logit = np.float64(intercept[0, WEIGHT])
        for t in range(first, end):
            upcoming = np.int64(slot[np.uint64(min(np.int64(t) + 2 * _AHEAD, last))])
            prefetch(factors, upcoming * width)
            prefetch(linear, upcoming * 3)
            logit += linear[np.uint32(slot[t]), WEIGHT] * value[t]
        pairs = splat16(0)
        for lane in range(0, width, LANES):
            running = splat16(0)
            for t in range(first, end):
                if field[t] != NO_FIELD:
                    xv = splat16(value[t]) * load16(factors, slot[t] * width + lane)
                    pairs += xv * running
                    running += xv
            store(sums, lane, running)
        logits[row] = logit = logit + total(pairs)
        if len(label) == 0 or weight[row] == 0:
            continue
        e = _error(logit, label[row], weight[row])
        _learn_weight(intercept, 0, e, linear_step)
        for t in range(first, end):
            token_slot = np.uint32(slot[t])
            x = splat16(value[t])
            ex = e * value[t]
            start = slot[t] * width
            _learn_weight(linear, token_slot, ex, linear_step)
            if field[t] == NO_FIELD:
                continue
            norm = splat16(0)
            for lane in range(0, width, LANES):
                others = load16(sums, lane) - x * load16(factors, start + lane)
                norm += others * others
            rate = _adagrad(linear, token_slot, FACTOR_SUM, ex * ex * total(norm), step)
            keep = splat16(max(1 - rate * l2 * weight[row], 0))
            move = splat16(rate * ex)
            for lane in range(0, width, LANES):
                v = load16(factors, start + lane)
                store(factors, start + lane, keep * v - move * (load16(sums, lane) - x * v))


@fast_kernel
def ffm(
    offsets: Array, field: Array, slot: Array, value: Array, label: Array, weight: Array, factors: Array,
    linear: Array, intercept: Array, rates: tuple[float, ...], k: int, memory: Array, filled: Array,
    logits: Array,
) -> None:  # fmt: skip
    """Write each row's FFM logit to `logits`, and then learn from the row.

    `memory` is scratch space for `sums`, and `filled` for a flag that says which fields the row has.
    """
    step, linear_step, l2 = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2])
    fields = len(filled)
    width = factors.shape[1]
    last = len(slot) - 1
    sums = memory[-np.int64(memory.ctypes.data) % 64 // 4 :]  # aligned to a cache line
    for row in range(len(logits)):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        # Build `sums`. A field's first token overwrites what the previous row left.
        for f in range(fields):
            filled[f] = False
        for t in range(first, end):
            if field[t] == NO_FIELD:
                continue
            f = np.uint32(field[t])
            x4 = splat4(value[t])
            start = slot[t] * width
            for lane in range(0, k, 4):
                source, target = start + lane, f * k + lane
                if filled[f]:
                    for g in range(fields):
                        before = load4(sums, target + g * width)
                        store(sums, target + g * width, before + x4 * load4(factors, source + g * k))
                else:
                    for g in range(fields):
                        store(sums, target + g * width, x4 * load4(factors, source + g * k))
            filled[f] = True
        for f in range(fields):
            if not filled[f]:
                for lane in range(0, k, 4):
                    for g in range(fields):
                        store(sums, g * width + f * k + lane, splat4(0))

        # Score. The dot products count every pair twice, and pair each token with itself once.
        logit = np.float64(intercept[0, WEIGHT])
        pairs = splat16(0)
        self_pairs = splat4(0)
        for t in range(first, end):
            f = np.uint32(field[t])
            start = slot[t] * width
            upcoming = np.int64(slot[np.uint64(min(np.int64(t + end - first), last))])
            prefetch(linear, upcoming * 3)
            logit += linear[np.uint32(slot[t]), WEIGHT] * value[t]
            if field[t] == NO_FIELD:
                continue
            dot = splat16(0)
            for lane in range(0, width, LANES):
                prefetch(factors, upcoming * width + lane)
                dot += load16(factors, start + lane) * load16(sums, f * width + lane)
            pairs += splat16(value[t]) * dot
            for lane in range(0, k, 4):  # `sums` includes the token itself
                self_term = splat4(value[t]) * load4(factors, start + f * k + lane)
                self_pairs += self_term * self_term
        logits[row] = logit = logit + 0.5 * (total(pairs) - total(self_pairs))
        if len(label) == 0 or weight[row] == 0:
            continue

        e = _error(logit, label[row], weight[row])
        _learn_weight(intercept, 0, e, linear_step)
        for t in range(first, end):
            token_slot = np.uint32(slot[t])
            f = np.uint32(field[t])
            ex = e * value[t]
            start = slot[t] * width
            _learn_weight(linear, token_slot, ex, linear_step)
            if field[t] == NO_FIELD:
                continue
            # The gradient's squared length is that of `sums[f]`, less the excess due to the token itself.
            norm = splat16(0)
            excess = splat4(0)
            for lane in range(0, width, LANES):
                partners = load16(sums, f * width + lane)
                norm += partners * partners
            for lane in range(f * k, f * k + k, 4):
                self_term = splat4(value[t]) * load4(factors, start + lane)
                partners4 = load4(sums, f * width + lane)
                excess += self_term * (partners4 + partners4 - self_term)
                store(sums, fields * width + lane - f * k, self_term)  # kept in a spare row for below
            squared = max(total(norm) - total(excess), NUMBER(0))
            rate = _adagrad(linear, token_slot, FACTOR_SUM, ex * ex * squared, step)
            keep = NUMBER(max(1 - rate * l2 * weight[row], 0))
            keep16 = splat16(keep)
            move = splat16(rate * ex)
            for lane in range(0, width, LANES):
                v = load16(factors, start + lane)
                store(factors, start + lane, keep16 * v - move * load16(sums, f * width + lane))
            for lane in range(0, k, 4):  # undo the part of the step that paired the token with itself
                self_term = load4(sums, fields * width + lane)
                place = start + f * k + lane
                store(factors, place, load4(factors, place) + splat4(rate * ex) * self_term)

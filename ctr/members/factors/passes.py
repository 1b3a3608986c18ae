"""The kernels that score and learn rows of any shape, for FM and FFM.

Legend: x a token's value; v its factors; f its field; g any field; k factors a field; e the
derivative of the row's loss by its logit. For FM, `sums` is the sum of x v over the row. For FFM,
`sums[f, g]` is the sum of x v[f] over the tokens of field g: all that a token of field f meets,
laid out like its own row of the table, so that scoring and updating are contiguous loops.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel, inline, kernel
from ctr._core.simd import load4, load16, prefetch, splat4, splat16, store, total
from ctr.dataset.rows import NO_FIELD, NUMBER, Array

WEIGHT, WEIGHT_SUM, FACTOR_SUM = range(3)
LANES = 16
_AHEAD = 24  # tokens


@kernel
def draw(factors: Array, slots: Array, groups: int, k: int, spread: float, seed: int) -> None:
    """Uniform factors of deviation `spread`: a function of seed and slot alone (SplitMix64)."""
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
    return NUMBER(weight * (1 / (1 + math.exp(min(-logit, 50.0))) - label))


@inline
def _adagrad(linear: Array, at: int, column: int, squared: float, step: float) -> float:
    """Add a squared gradient to its sum, and return the rate."""
    linear[at, column] += squared
    return step / math.sqrt(NUMBER(1) + linear[at, column])


@inline
def _learn_weight(linear: Array, at: int, gradient: float, step: float) -> None:
    linear[at, WEIGHT] -= gradient * _adagrad(linear, at, WEIGHT_SUM, gradient * gradient, step)


@fast_kernel
def fm(
    offsets: Array, field: Array, slot: Array, value: Array, label: Array, weight: Array, factors: Array,
    linear: Array, intercept: Array, rates: tuple[float, ...], sums: Array, logits: Array,
) -> None:  # fmt: skip
    step, linear_step, l2 = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2])
    width, last = factors.shape[1], len(slot) - 1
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
            at, x, ex, start = np.uint32(slot[t]), splat16(value[t]), e * value[t], slot[t] * width
            _learn_weight(linear, at, ex, linear_step)
            if field[t] == NO_FIELD:
                continue
            norm = splat16(0)
            for lane in range(0, width, LANES):
                others = load16(sums, lane) - x * load16(factors, start + lane)
                norm += others * others
            rate = _adagrad(linear, at, FACTOR_SUM, ex * ex * total(norm), step)
            keep, move = splat16(max(1 - rate * l2 * weight[row], 0)), splat16(rate * ex)
            for lane in range(0, width, LANES):
                v = load16(factors, start + lane)
                store(factors, start + lane, keep * v - move * (load16(sums, lane) - x * v))


@fast_kernel
def ffm(
    offsets: Array, field: Array, slot: Array, value: Array, label: Array, weight: Array, factors: Array,
    linear: Array, intercept: Array, rates: tuple[float, ...], k: int, memory: Array, filled: Array,
    logits: Array,
) -> None:  # fmt: skip
    step, linear_step, l2 = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2])
    fields, width, last = len(filled), factors.shape[1], len(slot) - 1
    sums = memory[-np.int64(memory.ctypes.data) % 64 // 4 :]  # from a cache line's start
    for row in range(len(logits)):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for f in range(fields):
            filled[f] = False
        for t in range(first, end):
            if field[t] == NO_FIELD:
                continue
            f, x4, start = np.uint32(field[t]), splat4(value[t]), slot[t] * width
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

        logit, pairs, selves = np.float64(intercept[0, WEIGHT]), splat16(0), splat4(0)
        for t in range(first, end):
            f, start = np.uint32(field[t]), slot[t] * width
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
                own = splat4(value[t]) * load4(factors, start + f * k + lane)
                selves += own * own
        logits[row] = logit = logit + 0.5 * (total(pairs) - total(selves))
        if len(label) == 0 or weight[row] == 0:
            continue

        e = _error(logit, label[row], weight[row])
        _learn_weight(intercept, 0, e, linear_step)
        for t in range(first, end):
            at, f, ex, start = np.uint32(slot[t]), np.uint32(field[t]), e * value[t], slot[t] * width
            _learn_weight(linear, at, ex, linear_step)
            if field[t] == NO_FIELD:
                continue
            norm, excess = splat16(0), splat4(0)
            for lane in range(0, width, LANES):
                met = load16(sums, f * width + lane)
                norm += met * met
            for lane in range(f * k, f * k + k, 4):
                own, met4 = splat4(value[t]) * load4(factors, start + lane), load4(sums, f * width + lane)
                excess += own * (met4 + met4 - own)
                store(sums, fields * width + lane - f * k, own)  # a spare row keeps it for below
            squared = max(total(norm) - total(excess), NUMBER(0))
            rate = _adagrad(linear, at, FACTOR_SUM, ex * ex * squared, step)
            keep = NUMBER(max(1 - rate * l2 * weight[row], 0))
            keep16, move = splat16(keep), splat16(rate * ex)
            for lane in range(0, width, LANES):
                v = load16(factors, start + lane)
                store(factors, start + lane, keep16 * v - move * load16(sums, f * width + lane))
            for lane in range(0, k, 4):  # a token does not meet itself
                own, place = load4(sums, fields * width + lane), start + f * k + lane
                store(factors, place, load4(factors, place) + splat4(rate * ex) * own)

"""A faster FFM kernel for tabular rows, which have exactly one token in each field, all of the same value.

It makes the same updates as the general kernel in `passes.py`, and shares its legend. It multiplies pairs of
tokens directly, without `sums`, which would not fit in the L1 cache beside the row's factors.

With four factors, an 8-float vector holds a token's factors for two fields, so fields are taken two at a
time. The tokens a and b (fields f, f + 1) interact with the tokens c and d (fields g, g + 1) through four
vectors, `va` to `vd`. Regrouping the halves of two of them lines up the partners of the other two.

`starts` holds the offset in `factors` of each of the row's tokens, and `upcoming` those of the next row,
which are prefetched.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel
from ctr._core.simd import first_halves, load4, load8, prefetch, second_halves, splat4, splat8, store, total
from ctr.dataset.rows import NUMBER, Array
from ctr.members.factors.passes import FACTOR_SUM, WEIGHT, WEIGHT_SUM


@fast_kernel
def run(
    slot: Array, x: float, label: Array, weight: Array, factors: Array, linear: Array, intercept: Array,
    rates: tuple[float, ...], k: int, logits: Array,
) -> None:  # fmt: skip
    """Write each row's logit to `logits` and, unless `label` is empty, learn from the row.

    `slot` has shape (rows, fields), and `x` is the value of every token. `k` is 4 or a multiple of 8.
    """
    step, linear_step, l2 = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2])
    one = NUMBER(1)
    fields = slot.shape[1]
    width = factors.shape[1]
    learns = len(label) > 0
    xx = NUMBER(x * x)
    starts, upcoming = np.empty(fields, np.int64), np.empty(fields, np.int64)
    squares = np.empty(8 * fields, NUMBER)
    weight_sums, factor_sums = np.empty(fields, NUMBER), np.empty(fields, NUMBER)
    keeps, moves, changes = np.empty(fields, NUMBER), np.empty(fields, NUMBER), np.empty(fields, NUMBER)
    for row in range(len(logits)):
        weight_total = 0.0
        for f in range(fields):
            next_slot = np.int64(slot[min(row + 1, len(logits) - 1), f])
            starts[f] = np.int64(slot[row, f]) * width
            upcoming[f] = next_slot * width
            prefetch(linear, next_slot * 3)
            weight_total += linear[np.uint32(slot[row, f]), WEIGHT]

        if k == 4:
            pairs = _pair_sum_fours(factors, starts, upcoming, learns, squares)
        else:
            pairs = _pair_sum_eights(factors, starts, upcoming, k, squares)
        logits[row] = logit = intercept[0, WEIGHT] + x * weight_total + xx * pairs
        if not learns or weight[row] == 0:
            continue

        e = NUMBER(weight[row] * (1 / (1 + math.exp(min(-logit, 50.0))) - label[row]))
        intercept[0, WEIGHT_SUM] += e * e
        intercept[0, WEIGHT] -= e * linear_step / math.sqrt(one + intercept[0, WEIGHT_SUM])
        ex = NUMBER(e * x)
        decay = NUMBER(l2 * weight[row])
        for f in range(fields):
            token_slot = np.uint32(slot[row, f])
            linear[token_slot, WEIGHT_SUM] = weight_sums[f] = linear[token_slot, WEIGHT_SUM] + ex * ex
            lanes = load4(squares, 4 * f) if k == 4 else load4(squares, 8 * f) + load4(squares, 8 * f + 4)
            added = ex * ex * xx * total(lanes)
            linear[token_slot, FACTOR_SUM] = factor_sums[f] = linear[token_slot, FACTOR_SUM] + added
        for f in range(fields):  # a separate loop, so that the square roots are taken eight at a time
            rate = step / np.sqrt(one + factor_sums[f])
            keeps[f] = max(one - rate * decay, NUMBER(0))
            moves[f] = rate * e * xx
            changes[f] = ex * linear_step / np.sqrt(one + weight_sums[f])
        for f in range(fields):
            linear[np.uint32(slot[row, f]), WEIGHT] -= changes[f]

        if k == 4:
            _step_fours(factors, starts, keeps, moves)
        else:
            _step_eights(factors, starts, k, keeps, moves)


@fast_kernel
def _pair_sum_fours(factors: Array, starts: Array, upcoming: Array, learns: bool, squares: Array) -> float:
    """Return the sum of the dot products over all pairs of a row's tokens, for k = 4.

    If `learns`, also fill four `squares` for each token. They add up to the squared length of the factors
    that the token is multiplied by, which AdaGrad needs. `for_a` names the factors that multiply token a.
    """
    fields = len(starts)
    even = len(starts) // 2 * 2
    width = factors.shape[1]
    pairs, rest = splat8(0), splat4(0)
    for f in range(0, even, 2):
        a, b = starts[np.uint64(f)], starts[np.uint64(f + 1)]
        squares_ab = splat8(0)
        for lane in range(0, width, 16):
            prefetch(factors, upcoming[np.uint64(f)] + lane)
            prefetch(factors, upcoming[np.uint64(f + 1)] + lane)
        for g in range(0, f, 2):
            va, vb = load8(factors, a + 4 * g), load8(factors, b + 4 * g)
            vc = load8(factors, starts[np.uint64(g)] + 4 * f)
            vd = load8(factors, starts[np.uint64(g + 1)] + 4 * f)
            pairs += va * first_halves(vc, vd) + vb * second_halves(vc, vd)
            if learns:
                squares_ab += vc * vc + vd * vd
                store(squares, 4 * g, load8(squares, 4 * g) + va * va + vb * vb)
        for_b, for_a = load4(factors, a + 4 * f + 4), load4(factors, b + 4 * f)
        rest += for_a * for_b
        store(squares, 4 * f, squares_ab)
        store(squares, 4 * f, load4(squares, 4 * f) + for_a * for_a)
        store(squares, 4 * f + 4, load4(squares, 4 * f + 4) + for_b * for_b)
    if even < fields:  # the last of an odd number of fields
        a = starts[even]
        squares_a = splat4(0)
        for lane in range(0, width, 16):
            prefetch(factors, upcoming[even] + lane)
        for g in range(even):
            for_c, for_a = load4(factors, a + 4 * g), load4(factors, starts[np.uint64(g)] + 4 * even)
            rest += for_a * for_c
            squares_a += for_a * for_a
            store(squares, 4 * g, load4(squares, 4 * g) + for_c * for_c)
        store(squares, 4 * even, squares_a)
    return total(pairs) + total(rest)


@fast_kernel
def _step_fours(factors: Array, starts: Array, keeps: Array, moves: Array) -> None:
    """Update the row's factors for k = 4: each v becomes keep * v - move * (the factors that multiply v)."""
    fields = len(starts)
    even = len(starts) // 2 * 2
    for f in range(0, even, 2):
        first, second = np.uint64(f), np.uint64(f + 1)
        a = starts[first]
        keep_a, move_a = splat8(keeps[first]), splat8(moves[first])
        b = starts[second]
        keep_b, move_b = splat8(keeps[second]), splat8(moves[second])
        for g in range(0, f, 2):
            third, fourth = np.uint64(g), np.uint64(g + 1)
            c, d = starts[third] + 4 * f, starts[fourth] + 4 * f
            va, vb = load8(factors, a + 4 * g), load8(factors, b + 4 * g)
            vc, vd = load8(factors, c), load8(factors, d)
            store(factors, a + 4 * g, keep_a * va - move_a * first_halves(vc, vd))
            store(factors, b + 4 * g, keep_b * vb - move_b * second_halves(vc, vd))
            store(factors, c, splat8(keeps[third]) * vc - splat8(moves[third]) * first_halves(va, vb))
            store(factors, d, splat8(keeps[fourth]) * vd - splat8(moves[fourth]) * second_halves(va, vb))
        # The pair of a and b. The zero halves keep each token from interacting with itself.
        va, vb = load8(factors, a + 4 * f), load8(factors, b + 4 * f)
        store(factors, a + 4 * f, keep_a * va - move_a * first_halves(splat8(0), vb))
        store(factors, b + 4 * f, keep_b * vb - move_b * second_halves(va, splat8(0)))
    if even < fields:
        a = starts[even]
        keep, move = splat4(keeps[even]), splat4(moves[even])
        for g in range(even):
            c = starts[g] + 4 * even
            for_c, for_a = load4(factors, a + 4 * g), load4(factors, c)
            store(factors, a + 4 * g, keep * for_c - move * for_a)
            store(factors, c, splat4(keeps[g]) * for_a - splat4(moves[g]) * for_c)
        store(factors, a + 4 * even, keep * load4(factors, a + 4 * even))


@fast_kernel
def _pair_sum_eights(factors: Array, starts: Array, upcoming: Array, k: int, squares: Array) -> float:
    """Like `_pair_sum_fours`, where k is a multiple of 8. Each token has eight `squares`."""
    pairs = splat8(0)
    for f in range(len(starts)):
        for lane in range(0, factors.shape[1], 16):
            prefetch(factors, upcoming[f] + lane)
        squares_a = splat8(0)
        for lane in range(0, k, 8):
            for g in range(f):
                va, vc = load8(factors, starts[f] + g * k + lane), load8(factors, starts[g] + f * k + lane)
                pairs += va * vc
                squares_a += vc * vc
                store(squares, 8 * g, load8(squares, 8 * g) + va * va)
        store(squares, 8 * f, squares_a)
    return total(pairs)


@fast_kernel
def _step_eights(factors: Array, starts: Array, k: int, keeps: Array, moves: Array) -> None:
    """Like `_step_fours`, where k is a multiple of 8."""
    for f in range(len(starts)):
        keep, move = splat8(keeps[f]), splat8(moves[f])
        for lane in range(0, k, 8):
            for g in range(f):
                a, c = starts[f] + g * k + lane, starts[g] + f * k + lane
                va, vc = load8(factors, a), load8(factors, c)
                store(factors, a, keep * va - move * vc)
                store(factors, c, splat8(keeps[g]) * vc - splat8(moves[g]) * va)
            store(factors, starts[f] + f * k + lane, keep * load8(factors, starts[f] + f * k + lane))

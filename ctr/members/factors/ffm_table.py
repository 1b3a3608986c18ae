"""FFM on a table's rows, which have one token of the same value in each field.

It takes the same steps as the general kernel of `passes.py`, whose legend it shares, but needs no `sums`,
which would not fit in the first cache beside the row's factors. With four factors, fields are taken two
at a time: the tokens a and b meet the tokens c and d in four vectors, and swapping halves
turns each into what another meets.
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
    """`slot` has shape (rows, fields). `k` is 4, or a multiple of 8."""
    step, linear_step, l2, one = NUMBER(rates[0]), NUMBER(rates[1]), NUMBER(rates[2]), NUMBER(1)
    fields, width, learns = slot.shape[1], factors.shape[1], len(label) > 0
    xx = NUMBER(x * x)
    starts, upcoming = np.empty(fields, np.int64), np.empty(fields, np.int64)
    squares = np.empty(8 * fields, NUMBER)
    weight_sums, factor_sums = np.empty(fields, NUMBER), np.empty(fields, NUMBER)
    keeps, moves, changes = np.empty(fields, NUMBER), np.empty(fields, NUMBER), np.empty(fields, NUMBER)
    for row in range(len(logits)):
        weights = 0.0
        for f in range(fields):
            later = np.int64(slot[min(row + 1, len(logits) - 1), f])
            starts[f], upcoming[f] = np.int64(slot[row, f]) * width, later * width
            prefetch(linear, later * 3)
            weights += linear[np.uint32(slot[row, f]), WEIGHT]

        if k == 4:
            pairs = _meet_fours(factors, starts, upcoming, learns, squares)
        else:
            pairs = _meet_eights(factors, starts, upcoming, k, squares)
        logits[row] = logit = intercept[0, WEIGHT] + x * weights + xx * pairs
        if not learns or weight[row] == 0:
            continue

        e = NUMBER(weight[row] * (1 / (1 + math.exp(min(-logit, 50.0))) - label[row]))
        intercept[0, WEIGHT_SUM] += e * e
        intercept[0, WEIGHT] -= e * linear_step / math.sqrt(one + intercept[0, WEIGHT_SUM])
        ex, decay = NUMBER(e * x), NUMBER(l2 * weight[row])
        for f in range(fields):
            at = np.uint32(slot[row, f])
            linear[at, WEIGHT_SUM] = weight_sums[f] = linear[at, WEIGHT_SUM] + ex * ex
            added = (
                ex
                * ex
                * xx
                * total(
                    load4(squares, 4 * f) if k == 4 else load4(squares, 8 * f) + load4(squares, 8 * f + 4)
                )
            )
            linear[at, FACTOR_SUM] = factor_sums[f] = linear[at, FACTOR_SUM] + added
        for f in range(fields):  # apart, so that the roots are taken eight at a time
            rate = step / np.sqrt(one + factor_sums[f])
            keeps[f], moves[f] = max(one - rate * decay, NUMBER(0)), rate * e * xx
            changes[f] = ex * linear_step / np.sqrt(one + weight_sums[f])
        for f in range(fields):
            linear[np.uint32(slot[row, f]), WEIGHT] -= changes[f]

        if k == 4:
            _step_fours(factors, starts, keeps, moves)
        else:
            _step_eights(factors, starts, k, keeps, moves)


@fast_kernel
def _meet_fours(factors: Array, starts: Array, upcoming: Array, learns: bool, squares: Array) -> float:
    """The sum over a row's pairs. Each token's four `squares` add up to the squared length of all it
    meets."""
    fields, even, width = len(starts), len(starts) // 2 * 2, factors.shape[1]
    pairs, rest = splat8(0), splat4(0)
    for f in range(0, even, 2):
        a, b, of_ab = starts[np.uint64(f)], starts[np.uint64(f + 1)], splat8(0)
        for lane in range(0, width, 16):
            prefetch(factors, upcoming[np.uint64(f)] + lane)
            prefetch(factors, upcoming[np.uint64(f + 1)] + lane)
        for g in range(0, f, 2):
            va, vb = load8(factors, a + 4 * g), load8(factors, b + 4 * g)
            vc = load8(factors, starts[np.uint64(g)] + 4 * f)
            vd = load8(factors, starts[np.uint64(g + 1)] + 4 * f)
            pairs += va * first_halves(vc, vd) + vb * second_halves(vc, vd)
            if learns:
                of_ab += vc * vc + vd * vd
                store(squares, 4 * g, load8(squares, 4 * g) + va * va + vb * vb)
        for_b, for_a = load4(factors, a + 4 * f + 4), load4(factors, b + 4 * f)
        rest += for_a * for_b
        store(squares, 4 * f, of_ab)
        store(squares, 4 * f, load4(squares, 4 * f) + for_a * for_a)
        store(squares, 4 * f + 4, load4(squares, 4 * f + 4) + for_b * for_b)
    if even < fields:
        a, of_a = starts[even], splat4(0)
        for lane in range(0, width, 16):
            prefetch(factors, upcoming[even] + lane)
        for g in range(even):
            for_c, for_a = load4(factors, a + 4 * g), load4(factors, starts[np.uint64(g)] + 4 * even)
            rest += for_a * for_c
            of_a += for_a * for_a
            store(squares, 4 * g, load4(squares, 4 * g) + for_c * for_c)
        store(squares, 4 * even, of_a)
    return total(pairs) + total(rest)


@fast_kernel
def _step_fours(factors: Array, starts: Array, keeps: Array, moves: Array) -> None:
    fields, even = len(starts), len(starts) // 2 * 2
    for f in range(0, even, 2):
        first, second = np.uint64(f), np.uint64(f + 1)
        a, keep_a, move_a = starts[first], splat8(keeps[first]), splat8(moves[first])
        b, keep_b, move_b = starts[second], splat8(keeps[second]), splat8(moves[second])
        for g in range(0, f, 2):
            third, fourth = np.uint64(g), np.uint64(g + 1)
            c, d = starts[third] + 4 * f, starts[fourth] + 4 * f
            va, vb = load8(factors, a + 4 * g), load8(factors, b + 4 * g)
            vc, vd = load8(factors, c), load8(factors, d)
            store(factors, a + 4 * g, keep_a * va - move_a * first_halves(vc, vd))
            store(factors, b + 4 * g, keep_b * vb - move_b * second_halves(vc, vd))
            store(factors, c, splat8(keeps[third]) * vc - splat8(moves[third]) * first_halves(va, vb))
            store(factors, d, splat8(keeps[fourth]) * vd - splat8(moves[fourth]) * second_halves(va, vb))
        va, vb = load8(factors, a + 4 * f), load8(factors, b + 4 * f)  # a token does not meet itself
        store(factors, a + 4 * f, keep_a * va - move_a * first_halves(splat8(0), vb))
        store(factors, b + 4 * f, keep_b * vb - move_b * second_halves(va, splat8(0)))
    if even < fields:
        a, keep, move = starts[even], splat4(keeps[even]), splat4(moves[even])
        for g in range(even):
            c = starts[g] + 4 * even
            for_c, for_a = load4(factors, a + 4 * g), load4(factors, c)
            store(factors, a + 4 * g, keep * for_c - move * for_a)
            store(factors, c, splat4(keeps[g]) * for_a - splat4(moves[g]) * for_c)
        store(factors, a + 4 * even, keep * load4(factors, a + 4 * even))


@fast_kernel
def _meet_eights(factors: Array, starts: Array, upcoming: Array, k: int, squares: Array) -> float:
    """The same, with eight `squares` a token."""
    pairs = splat8(0)
    for f in range(len(starts)):
        for lane in range(0, factors.shape[1], 16):
            prefetch(factors, upcoming[f] + lane)
        of_a = splat8(0)
        for lane in range(0, k, 8):
            for g in range(f):
                va, vc = load8(factors, starts[f] + g * k + lane), load8(factors, starts[g] + f * k + lane)
                pairs += va * vc
                of_a += vc * vc
                store(squares, 8 * g, load8(squares, 8 * g) + va * va)
        store(squares, 8 * f, of_a)
    return total(pairs)


@fast_kernel
def _step_eights(factors: Array, starts: Array, k: int, keeps: Array, moves: Array) -> None:
    for f in range(len(starts)):
        keep, move = splat8(keeps[f]), splat8(moves[f])
        for lane in range(0, k, 8):
            for g in range(f):
                a, c = starts[f] + g * k + lane, starts[g] + f * k + lane
                va, vc = load8(factors, a), load8(factors, c)
                store(factors, a, keep * va - move * vc)
                store(factors, c, splat8(keeps[g]) * vc - splat8(moves[g]) * va)
            store(factors, starts[f] + f * k + lane, keep * load8(factors, starts[f] + f * k + lane))

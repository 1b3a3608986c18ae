"""Kernels that find the leaves that rows reach, and sum those leaves' values.

There are two ways to find leaves. `walk` handles any tree. `LeafMasks` is quicker for batches of rows, but
needs small trees with plain splits: numeric ones, with no rule but MISSING_RIGHT.

Kernels cast indices to unsigned, which spares numba's test for a negative index.
"""

import numpy as np
from numba import uint64

from ctr._core.jit import inline, kernel
from ctr._core.memory import aligned
from ctr._core.simd import LANES, lowest_bit

# A split sends a value right if it is above the threshold. The bits of the split's rule modify that:
MISSING_RIGHT = 1  # NaN goes right, not left
ZERO_IS_MISSING = 2  # anything within ZERO of 0 goes the way of NaN
CATEGORICAL = 4  # the threshold is the index of a set of categories; values outside it go the way of NaN
TRUNCATED = 8  # a category's fraction is dropped first

ZERO = float(np.float32(1e-35))  # LightGBM's kZeroThreshold

# A child is the number of a split in the whole forest, or ~leaf with the leaf numbered within its tree.
SPLIT = np.dtype([("threshold", "f8"), ("feature", "u4"), ("rule", "u4"), ("children", "i4", 2)])

MASK_LEAVES = 64  # the most leaves in a tree that `LeafMasks` can handle: one for each bit of a word
# The most rows that `LeafMasks` tests together. A stream's usual step fits in one tile.
_TILE = 16 * LANES
_LOWEST, _HIGHEST = np.iinfo(np.int32).min, np.iinfo(np.int32).max


@kernel
def walk(
    X: np.ndarray,
    roots: np.ndarray,
    splits: np.ndarray,
    set_offsets: np.ndarray,
    categories: np.ndarray,
    plain: bool,
    walkers: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Fill `leaves`, of shape (rows, trees), by walking each row down all the trees at once.

    Each pass takes one step in every unfinished tree, and drops the trees that have reached a leaf. Steps in
    different trees are independent and need no branch, so the processor overlaps them.

    `plain` says that all splits are plain. `walkers`, of shape (2, trees), is scratch space for the number
    and current node of each unfinished tree.
    """
    for row in range(len(X)):
        count = len(roots)
        for tree in range(count):
            walkers[0, tree], walkers[1, tree] = tree, roots[tree]
        while count:
            previous_count = count
            count = 0
            for i in range(previous_count):
                walker, node = walkers[0, i], walkers[1, i]
                leaves[row, uint64(walker)] = ~node
                walkers[0, uint64(count)], walkers[1, uint64(count)] = walker, node
                count += node >= 0
            if plain:
                for i in range(count):
                    split = splits[uint64(walkers[1, i])]
                    value = X[row, split.feature]
                    right = (value > split.threshold) | ((value != value) & split.rule)
                    walkers[1, i] = split.children[uint64(right)]
            else:
                for i in range(count):
                    split = splits[uint64(walkers[1, i])]
                    turn = _goes_right(
                        X[row, split.feature], split.threshold, split.rule, set_offsets, categories
                    )
                    walkers[1, i] = split.children[uint64(turn)]


@inline
def _goes_right(
    value: float, threshold: float, rule: int, set_offsets: np.ndarray, categories: np.ndarray
) -> bool:
    """Return whether a value goes right at a split with any rule."""
    missing_right = (rule & MISSING_RIGHT) != 0
    if not rule & CATEGORICAL:
        missing = (value != value) | (((rule & ZERO_IS_MISSING) != 0) & (abs(value) <= ZERO))
        return (missing & missing_right) | ((not missing) & (value > threshold))
    category = np.trunc(value) if rule & TRUNCATED else value
    low, high = set_offsets[int(threshold)], set_offsets[int(threshold) + 1]
    listed = False
    while low < high:
        middle = (low + high) >> 1
        listed |= categories[middle] == category
        if categories[middle] < category:
            low = middle + 1
        else:
            high = middle
    return listed != missing_right


@kernel
def add_values(
    leaves: np.ndarray, leaf_offsets: np.ndarray, values: np.ndarray, start: np.ndarray, sums: np.ndarray
) -> None:
    """Fill `sums`, of shape (rows, outputs), with `start` plus the values of each row's leaves.

    Values are added in the order of the trees, so that a row's score does not depend on its batch.
    """
    outputs = len(start)
    in_turns = values.shape[1] < outputs  # tree i adds only to output i % outputs
    for row in range(len(leaves)):
        for output in range(outputs):
            tree, stride, column = (output, outputs, 0) if in_turns else (0, 1, output)
            total = start[output]
            while tree < leaves.shape[1]:
                leaf = leaf_offsets[uint64(tree)] + leaves[row, uint64(tree)]
                total += values[uint64(leaf), uint64(column)]
                tree += stride
            sums[row, output] = total


def round_down(thresholds: np.ndarray) -> np.ndarray:
    """Return the largest float32 at or below each threshold, which splits float32 values in the same way."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


class LeafMasks:
    """Finds leaves with bit masks, after QuickScorer (Lucchese et al. 2015).

    A row starts with one bit set for each leaf of a tree. Every split clears the bits of the leaves on the
    side that the row does not take, until one is left. This tests more splits than walking does, but each
    SIMD instruction tests many rows.

    Values are compared as integer keys that sort like the floats, with NaN lowest or highest as the split's
    rule says. If all rows of a tile have the same value of a feature, as a request's candidates do for their
    context, it is tested once, and the splits that it makes unreachable are skipped.
    """

    def __init__(self, splits: np.ndarray, split_offsets: np.ndarray) -> None:
        children = splits["children"]
        word = np.uint32 if np.diff(split_offsets).max() < 32 else np.uint64
        # `below[split, side]` has a bit for each leaf under that side. It is filled from the leaves upward.
        below = np.where(children < 0, word(1) << np.maximum(~children, 0).astype(word), word(0))
        inner = children >= 0
        subtrees = children[inner]
        for _ in range(np.diff(split_offsets).max()):
            below[inner] = below[subtrees, 0] | below[subtrees, 1]
        # The leaves that remain possible after going left, and after going right.
        self._survivors = ~np.ascontiguousarray(below[:, ::-1])
        # A column of keys is a feature together with the direction of its missing values.
        self._columns, self._column_of = np.unique(
            2 * splits["feature"].astype(np.int64) + splits["rule"], return_inverse=True
        )
        bits = (round_down(splits["threshold"]) + np.float32(0)).view(np.int32)  # adding 0 makes -0 into 0
        self._limits = np.where(bits < 0, bits ^ _HIGHEST, bits)
        self._split_offsets = split_offsets

    def find(self, X: np.ndarray, leaves: np.ndarray) -> None:
        """Fill `leaves` for the float32 rows `X`."""
        self._run(X, leaves, np.empty(0), np.empty(0))

    def add_values(self, X: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
        """Add the values of each row's leaves to `sums`, in the order of the trees."""
        self._run(X, np.empty((0, 0), np.int32), values, sums)

    def _run(self, X: np.ndarray, leaves: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
        keys = aligned((len(self._columns), _TILE), np.int32)
        varies = np.empty(len(self._columns), np.bool_)
        alive = aligned((_TILE,), self._survivors.dtype)
        _apply_masks(
            X.view(np.int32), self._columns, self._split_offsets, self._column_of, self._limits,
            self._survivors, keys, varies, alive, leaves, values, sums,
        )  # fmt: skip


@kernel
def _apply_masks(
    bits: np.ndarray,
    columns: np.ndarray,
    split_offsets: np.ndarray,
    column_of: np.ndarray,
    limits: np.ndarray,
    survivors: np.ndarray,
    keys: np.ndarray,
    varies: np.ndarray,
    alive: np.ndarray,
    leaves: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill `leaves` or, if that is empty, add the leaves' `values` to `sums`.

    `bits` is the float32 matrix viewed as int32. `keys`, `varies` and `alive` are scratch space for a tile:
    its integer keys, whether each column differs among its rows, and each row's remaining leaves.
    """
    for first in range(0, len(bits), _TILE):
        rows = min(_TILE, len(bits) - first)
        # Testing a few spare rows is quicker than testing the last rows one by one.
        whole_vectors = (rows + LANES - 1) // LANES * LANES
        for column in range(len(columns)):
            feature = uint64(columns[column] >> 1)
            missing = _HIGHEST if columns[column] & MISSING_RIGHT else _LOWEST
            differences = 0
            for row in range(rows):
                word = bits[uint64(first + row), feature]
                key = word ^ ((word >> 31) & _HIGHEST)
                keys[column, row] = missing if word & _HIGHEST > 0x7F800000 else key
                differences |= word ^ bits[uint64(first), feature]
            varies[column] = differences != 0
        for tree in range(len(split_offsets) - 1):
            for row in range(_TILE):
                alive[row] = -1
            reachable = alive[0]  # the leaves left by the splits on which all rows agree
            first_leaf = split_offsets[tree] + tree
            for split in range(split_offsets[tree], split_offsets[tree + 1]):
                tested = uint64(column_of[split])
                limit = limits[split]
                if_left, if_right = survivors[split, 0], survivors[split, 1]
                if not varies[tested]:
                    reachable &= if_right if keys[tested, 0] > limit else if_left
                elif reachable & ~(if_left & if_right):
                    for row in range(whole_vectors):
                        alive[row] &= if_right if keys[tested, row] > limit else if_left
            if len(leaves):
                for row in range(rows):
                    leaves[uint64(first + row), tree] = lowest_bit(alive[row] & reachable)
            else:
                for row in range(rows):
                    leaf = first_leaf + lowest_bit(alive[row] & reachable)
                    sums[uint64(first + row)] += values[uint64(leaf)]

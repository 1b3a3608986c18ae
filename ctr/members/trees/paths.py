"""Splits a forest's score among its features, by the change in the mean score at each split (Saabas 2014)."""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import Array
from ctr.members.trees.forest import Forest

_UNSCALED = np.empty((0, 0))


@dataclass(frozen=True)
class Paths:
    """The steps from the root to each leaf. Leaf i has those at `offsets[i]:offsets[i + 1]`."""

    forest: Forest
    offsets: Array
    feature: Array
    change: Array
    mean: float
    """The sum of the trees' mean values."""

    @staticmethod
    def of(forest: Forest, values: Array) -> "Paths":
        """For these values of its leaves."""
        splits, sizes = len(forest.feature), np.diff(forest.leaf_offsets) - 1
        tree = np.arange(len(forest)).repeat(sizes)[:, None]
        first_leaf = forest.leaf_offsets[tree]
        # Nodes are the splits, then the leaves.
        children = np.where(
            forest.children < 0, splits + first_leaf + ~forest.children, first_leaf - tree + forest.children
        )
        parent = np.full(splits + forest.n_leaves, -1)
        parent[children] = np.arange(splits)[:, None]

        leaf, node, steps = np.arange(forest.n_leaves), splits + np.arange(forest.n_leaves), []
        cover = forest.cover + 1e-9
        weight, total = np.zeros((2, len(parent)))
        while len(leaf):
            np.add.at(weight, node, cover[leaf])
            np.add.at(total, node, cover[leaf] * values[leaf])
            leaf, node = leaf[parent[node] >= 0], node[parent[node] >= 0]
            steps.append((leaf, node))
            node = parent[node]
        leaf, node = (np.concatenate(each) for each in zip(*steps, strict=True))
        node, means = node[np.argsort(leaf, kind="stable")], total / weight
        offsets = np.append(0, np.bincount(leaf, minlength=forest.n_leaves).cumsum())
        change = means[node] - means[parent[node]]
        return Paths(forest, offsets, forest.feature[parent[node]], change, float(means[parent < 0].sum()))

    def as_shares(self) -> "Paths":
        """With each step's share of its path's length in place of its change."""
        size, leaf = (
            np.abs(self.change) + 1e-12,
            np.arange(self.forest.n_leaves).repeat(np.diff(self.offsets)),
        )
        return replace(self, change=size / np.bincount(leaf, size)[leaf])

    def parts(self, leaves: Array, scale: Array = _UNSCALED) -> Array:
        """Shape (rows, features), for rows in these `leaves`. `scale`, of their shape, multiplies each
        path."""
        parts = np.zeros((len(leaves), self.forest.n_features))
        _add(leaves, scale, self.forest.leaf_offsets, self.offsets, self.feature, self.change, parts)
        return parts


@kernel
def _add(
    leaves: Array,
    scale: Array,
    leaf_offsets: Array,
    offsets: Array,
    feature: Array,
    change: Array,
    parts: Array,
) -> None:
    for row in range(len(leaves)):
        for tree in range(leaves.shape[1]):
            leaf, size = leaf_offsets[tree] + leaves[row, tree], scale[row, tree] if len(scale) else 1.0
            for step in range(np.uint64(offsets[leaf]), np.uint64(offsets[leaf + 1])):
                parts[row, np.uint32(feature[step])] += size * change[step]

"""Attributes a forest's score to its features (Saabas 2014).

Each split on a row's path from root to leaf changes the mean score of the training rows that are still on
that path. The change is credited to the split's feature.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import Array, offsets_of
from ctr.members.trees.forest import Forest

_UNSCALED = np.empty((0, 0))


@dataclass(frozen=True)
class Paths:
    """The steps from the root to each leaf of a forest.

    Attributes:
        forest: The trees.
        offsets: The steps of leaf i are at `offsets[i]:offsets[i + 1]` in `feature` and `change`.
        feature: The feature that each step splits on.
        change: How much each step changes the mean leaf value.
        mean: The sum of the trees' mean leaf values.
    """

    forest: Forest
    offsets: Array
    feature: Array
    change: Array
    mean: float

    @staticmethod
    def of(forest: Forest, values: Array) -> "Paths":
        """Return the forest's paths, given a value for each of its leaves."""
        # Number the nodes of the whole forest: first all the splits, then all the leaves.
        splits = len(forest.feature)
        tree = np.arange(len(forest)).repeat(np.diff(forest.leaf_offsets) - 1)[:, None]
        first_leaf = forest.leaf_offsets[tree]
        children = np.where(
            forest.children < 0, splits + first_leaf + ~forest.children, first_leaf - tree + forest.children
        )
        parent = np.full(splits + forest.n_leaves, -1)
        parent[children] = np.arange(splits)[:, None]

        # Climb from all leaves at once, adding each leaf's rows and value to the nodes above it.
        leaf = np.arange(forest.n_leaves)
        node = splits + leaf
        cover = forest.cover + 1e-9
        weight, total = np.zeros((2, len(parent)))
        step_leaves, step_nodes = [], []
        while len(leaf):
            np.add.at(weight, node, cover[leaf])
            np.add.at(total, node, cover[leaf] * values[leaf])
            has_parent = parent[node] >= 0
            leaf, node = leaf[has_parent], node[has_parent]
            step_leaves.append(leaf)
            step_nodes.append(node)
            node = parent[node]
        means = total / weight

        # Group the steps by leaf.
        leaf = np.concatenate(step_leaves)
        node = np.concatenate(step_nodes)[np.argsort(leaf, kind="stable")]
        offsets = offsets_of(np.bincount(leaf, minlength=forest.n_leaves))
        change = means[node] - means[parent[node]]
        return Paths(forest, offsets, forest.feature[parent[node]], change, float(means[parent < 0].sum()))

    def as_shares(self) -> "Paths":
        """Return paths in which each change is replaced by its share of the path's total absolute change."""
        size = np.abs(self.change) + 1e-12
        leaf = np.arange(self.forest.n_leaves).repeat(np.diff(self.offsets))
        return replace(self, change=size / np.bincount(leaf, size)[leaf])

    def parts(self, leaves: Array, scale: Array = _UNSCALED) -> Array:
        """Return each feature's contribution, of shape (rows, features), for rows that reach these `leaves`.

        `scale`, if given, has the shape of `leaves`, (rows, trees), and multiplies each path's changes.
        """
        parts = np.zeros((len(leaves), self.forest.n_features))
        _add_changes(leaves, scale, self.forest.leaf_offsets, self.offsets, self.feature, self.change, parts)
        return parts


@kernel
def _add_changes(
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
            leaf = leaf_offsets[tree] + leaves[row, tree]
            size = scale[row, tree] if len(scale) else 1.0
            for step in range(np.uint64(offsets[leaf]), np.uint64(offsets[leaf + 1])):
                parts[row, np.uint32(feature[step])] += size * change[step]

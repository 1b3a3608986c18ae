"""The online correction of boosted trees: a linear model on their own leaves, which starts from their logit.

A leaf's weight is simply added to its value, so scoring costs no more than before.
"""

import math

from numba import uint64

from ctr._core.jit import kernel
from ctr.dataset.rows import Array

# AdaGrad's step is this over the square root of the number of trees. On validation rows of two real logs
# the best was from 0.035 to 0.1, and the loss at 0.115 was already above that of no correction on one.
_STEP = 0.05


def step_size(trees: int) -> float:
    """Return AdaGrad's step for the leaves of this many trees."""
    return _STEP / math.sqrt(trees)


@kernel
def correct_leaves(
    leaves: Array, first_leaf: Array, start: float, label: Array, weight: Array, step: float, values: Array,
    squared_gradients: Array, logits: Array, moves: Array,
) -> None:  # fmt: skip
    """Write each row's logit, and then move the `values` of the leaves that it reached, by AdaGrad.

    `moves` is scratch space with an entry for each tree, so that the square roots can be taken with SIMD.
    """
    trees = leaves.shape[1]
    for row in range(len(leaves)):
        logit = start
        for tree in range(trees):
            logit += values[uint64(first_leaf[tree] + leaves[row, tree])]
        logits[row] = logit
        if weight[row] == 0:
            continue
        gradient = weight[row] * (1 / (1 + math.exp(min(-logit, 50.0))) - label[row])
        for tree in range(trees):
            leaf = uint64(first_leaf[tree] + leaves[row, tree])
            squared_gradients[leaf] += gradient * gradient
            moves[tree] = squared_gradients[leaf]
        for tree in range(trees):
            moves[tree] = step * gradient / math.sqrt(1 + moves[tree])
        for tree in range(trees):
            values[uint64(first_leaf[tree] + leaves[row, tree])] -= moves[tree]

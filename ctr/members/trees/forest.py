"""`Forest`: a tree ensemble from any library, stored as flat arrays, with the checks for loading one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from ctr._core.state import ensure
from ctr.errors import DataError, SettingError
from ctr.members.trees import traversal
from ctr.members.trees.traversal import CATEGORICAL, MISSING_RIGHT, SPLIT, LeafMasks

# Rows are scored in blocks, whose leaves or densified values take at most this many cells.
_BLOCK_CELLS = 1 << 20
# For fewer rows than this, walking the trees is quicker than `LeafMasks`.
_MASK_ROWS = 16
# Probabilities are kept this far from 0 and 1, so that a unanimous random forest has a finite logit.
_LEAST_SHARE = 1e-6

# Every field of `Forest` is annotated with its dtype and its number of dimensions; `_LAYOUT` collects them.
Floats = Annotated[np.ndarray, np.float64, 1]
Offsets = Annotated[np.ndarray, np.int64, 1]
Indices = Annotated[np.ndarray, np.int32, 1]


class Link(IntEnum):
    """The link function, which says what the sum of a row's leaf values means."""

    NONE = 0  # a predicted amount or a ranking score
    SIGMOID = 1  # a logit for each output
    SOFTMAX = 2  # logits of exclusive classes
    SHARES = 3  # probabilities, as in a random forest
    LOG = 4  # the logarithm of an amount, as in Poisson regression
    ROOT = 5  # the signed square root of an amount
    SOFTPLUS = 6  # an amount is log(1 + exp(sum))

    @property
    def gives_probabilities(self) -> bool:
        return self in (Link.SIGMOID, Link.SOFTMAX, Link.SHARES)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """An immutable tree ensemble, which finds each row's leaves and scores it.

    A tree of n leaves has n - 1 splits, with the root first and parents before children. Each array holds
    one tree after another. Methods that take `X` accept a dense or sparse matrix of shape (rows, features).

    Attributes:
        n_features: The number of columns that `X` must have.
        link: The `Link`, as an integer.
        start: Shape (outputs,). Each output's sum before any tree.
        leaf_offsets: Shape (trees + 1,). Tree i has the leaves `leaf_offsets[i]:leaf_offsets[i + 1]`.
        values: Shape (leaves, outputs), or (leaves, 1) if tree i adds only to output `i % outputs`.
        node_ids: Shape (leaves,). Each leaf's number in the library that grew it.
        cover: Shape (leaves,). The number, or weight, of the training rows that reached each leaf.
        feature: Shape (splits,). The column that each split tests.
        threshold: Shape (splits,). Larger values go right. For a categorical split, the index of its set.
        rule: Shape (splits,). Flags for missing values and categories; see `ctr.members.trees.traversal`.
        children: Shape (splits, 2). The left and right child: a split's number within its tree, or `~leaf`.
        set_offsets: Set i of categories is `categories[set_offsets[i]:set_offsets[i + 1]]`.
        categories: The values in all the sets, ascending within each.
    """

    n_features: Annotated[int, np.int64, 0]
    link: Annotated[int, np.int64, 0]
    start: Floats
    leaf_offsets: Offsets
    values: Annotated[np.ndarray, np.float64, 2]
    node_ids: Indices
    cover: Floats
    feature: Indices
    threshold: Floats
    rule: Annotated[np.ndarray, np.uint8, 1]
    children: Annotated[np.ndarray, np.int32, 2]
    set_offsets: Offsets
    categories: Floats

    def __post_init__(self) -> None:
        for name, (dtype, _) in _LAYOUT.items():
            array = np.array(getattr(self, name), dtype, order="C")
            object.__setattr__(self, name, array if array.ndim else int(array))

    @classmethod
    def constant(cls, n_features: int, link: Link, start: np.ndarray) -> "Forest":
        """Return a forest of a single leaf, in which every row's sum is `start`."""
        parts: dict[str, Any] = {name: [] for name in _LAYOUT}
        parts |= {"leaf_offsets": [0, 1], "values": [[0]], "node_ids": [0], "cover": [1], "set_offsets": [0]}
        parts |= {"n_features": n_features, "link": link, "start": start, "children": np.zeros((0, 2))}
        return cls(**parts)

    def __len__(self) -> int:
        return len(self.leaf_offsets) - 1

    def __repr__(self) -> str:
        return f"Forest({len(self)} trees, {self.n_leaves} leaves, {self.n_features} features)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest.from_state, (self.state(),)

    @property
    def n_leaves(self) -> int:
        return len(self.values)

    def with_own_values(self) -> "Forest":
        """Return the same trees with a copy of `values`, which its owner may then change in place."""
        forest = object.__new__(Forest)
        vars(forest).update(vars(self), values=self.values.copy())
        return forest

    def leaves(self, X: Any) -> np.ndarray:
        """Return the leaf that each row reaches, numbered within its tree, as int32 of shape (rows, trees).

        `node_ids[leaf_offsets[:-1] + leaves]` is what scikit-learn's `apply` gives.
        """
        X = self._checked(X)
        if isinstance(X, np.ndarray):
            return self._dense_leaves(X)
        return np.concatenate(list(self._leaf_blocks(X)))

    def score(self, X: Any) -> np.ndarray:
        """Return raw scores of shape (rows,), or (rows, classes). A classifier's scores are finite logits."""
        scores = self.linked(self._sums(X))
        return scores[:, 0] if len(self.start) == 1 else scores

    def linked(self, sums: Any) -> np.ndarray:
        """Convert sums of leaf values to raw scores. Only a random forest's change: they become logits."""
        if self.link != Link.SHARES:
            return sums
        shares = np.clip(sums, _LEAST_SHARE, 1 - _LEAST_SHARE)
        return np.log(shares / (1 - shares) if len(self.start) == 1 else shares)

    def staged_scores(self, X: Any, stages: np.ndarray) -> np.ndarray:
        """Return the raw scores after each number of trees in `stages`, of shape (rows, stages).

        The forest must have a single output.
        """
        values = self.values[self.leaf_offsets[:-1] + self.leaves(X), 0]
        return self.linked(self.start[0] + values.cumsum(axis=1)[:, stages - 1])

    def predictions(self, X: Any) -> np.ndarray:
        """Return what the trees' original library predicts: amounts, ranking scores or `probabilities`."""
        if Link(self.link).gives_probabilities:
            return self.probabilities(X)
        score = self.score(X)
        if self.link == Link.ROOT:
            return score * np.abs(score)
        if self.link == Link.SOFTPLUS:
            return np.logaddexp(0, score)
        return np.exp(score) if self.link == Link.LOG else score

    def probabilities(self, X: Any) -> np.ndarray:
        """Return the positive class's probability, of shape (rows,), or each class's, (rows, classes)."""
        if not Link(self.link).gives_probabilities:
            raise SettingError("these trees predict amounts or ranks, not probabilities; use their score")
        sums = self._sums(X)
        if self.link == Link.SIGMOID:
            shares = np.exp(-np.logaddexp(0, -sums))
        elif self.link == Link.SOFTMAX:
            shares = np.exp(sums - sums.max(1, keepdims=True))
        else:
            # If each class has trees of its own, they may all give 0, which could not be normalised.
            shares = sums.clip(np.finfo(np.float64).tiny, 1)
        if self.link != Link.SIGMOID and shares.shape[1] > 1:
            shares /= shares.sum(1, keepdims=True)
        return shares[:, 0] if shares.shape[1] == 1 else shares

    def state(self) -> dict[str, np.ndarray]:
        """Return every field as an array, by name."""
        return {name: np.asarray(getattr(self, name), dtype) for name, (dtype, _) in _LAYOUT.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> "Forest":
        """Rebuild a forest from its `state`, or raise `ModelFileError` if that is damaged.

        Kernels check no bounds, so everything that they rely on is checked here.
        """
        arrays: dict[str, Any] = {name: state.get(name) for name in _LAYOUT}
        for name, array in arrays.items():
            _require(
                isinstance(array, np.ndarray) and (array.dtype, array.ndim) == _LAYOUT[name],
                f"'{name}' is absent or of the wrong type",
            )
        forest = cls(**arrays)
        _check_sizes(forest)
        _check_splits(forest)
        _check_branches(forest)
        return forest

    def _checked(self, X: Any) -> Any:
        X = as_matrix(X)
        if X.shape[1] != self.n_features:
            raise DataError(f"X has {X.shape[1]} features, but the trees expect {self.n_features}")
        return X

    def _dense_leaves(self, X: np.ndarray) -> np.ndarray:
        trees = len(self._roots)
        leaves = np.empty((len(X), trees), np.int32)
        if len(X) >= _MASK_ROWS and X.dtype == np.float32 and self._masks:
            self._masks.find(X, leaves)
        else:
            walkers = np.empty((2, trees), np.int32)
            traversal.walk(
                X, self._roots, self._splits, self.set_offsets, self.categories, self._plain, walkers, leaves
            )
        return leaves

    def _leaf_blocks(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the leaves of one block of rows after another, to bound the memory in use."""
        is_dense = isinstance(X, np.ndarray)
        forest = self
        if not is_dense:
            forest = self._narrowed
            X = X[:, np.unique(self.feature)]
        rows = max(_BLOCK_CELLS // max(len(self), X.shape[1]), 1)
        for first in range(0, max(X.shape[0], 1), rows):
            block = X[first : first + rows]
            yield forest._dense_leaves(block if is_dense else block.toarray(order="C"))

    def _sums(self, X: Any) -> np.ndarray:
        """Return `start` plus the values of each row's leaves, of shape (rows, outputs)."""
        X = self._checked(X)
        if isinstance(X, np.ndarray) and len(X) < _MASK_ROWS:
            return self._add_values(self._dense_leaves(X))
        if isinstance(X, np.ndarray) and X.dtype == np.float32 and len(self.start) == 1 and self._masks:
            sums = np.full((len(X), 1), self.start[0])
            self._masks.add_values(X, self.values.ravel(), sums.ravel())
            return sums
        return np.concatenate([self._add_values(leaves) for leaves in self._leaf_blocks(X)])

    def _add_values(self, leaves: np.ndarray) -> np.ndarray:
        sums = np.empty((len(leaves), len(self.start)))
        traversal.add_values(leaves, self.leaf_offsets, self.values, self.start, sums)
        return sums

    @cached_property
    def _split_offsets(self) -> np.ndarray:
        return self.leaf_offsets - np.arange(len(self) + 1)

    @cached_property
    def _roots(self) -> np.ndarray:
        """Each tree's first split, or `~0` for a tree that is a single leaf."""
        return np.where(np.diff(self._split_offsets) > 0, self._split_offsets[:-1], ~0).astype(np.int32)

    @cached_property
    def _splits(self) -> np.ndarray:
        """The splits as `traversal.SPLIT` records, which number child splits across the whole forest."""
        splits = np.empty(len(self.feature), SPLIT)
        splits["threshold"] = self.threshold
        splits["feature"] = self.feature
        splits["rule"] = self.rule
        roots = np.repeat(self._roots, np.diff(self._split_offsets))[:, None]
        splits["children"] = np.where(self.children < 0, self.children, self.children + roots)
        return splits

    @cached_property
    def _plain(self) -> bool:
        """Whether every split is numeric and treats only NaN as missing."""
        return bool((self.rule <= MISSING_RIGHT).all())

    @cached_property
    def _masks(self) -> LeafMasks | None:
        if np.diff(self.leaf_offsets).max() > traversal.MASK_LEAVES or not self._plain:
            return None
        return LeafMasks(self._splits, self._split_offsets)

    @cached_property
    def _narrowed(self) -> "Forest":
        """The same trees over only the features that they use, so that fewer sparse columns are densified."""
        used, feature = np.unique(self.feature, return_inverse=True)
        return replace(self, n_features=len(used), feature=feature)


_LAYOUT = {name: kind.__metadata__ for name, kind in Forest.__annotations__.items()}


def as_matrix(X: Any) -> Any:
    """Return `X` as a C-ordered array or a CSR matrix. float32 is kept, and other types become float64."""
    if hasattr(X, "tocsr"):
        X = X.tocsr()
        X = X if X.dtype == np.float32 else X.astype(np.float64, copy=False)
    else:
        try:
            X = np.asarray(X)
            if not (X.dtype == np.float32 and X.flags.carray):
                X = np.require(X, np.float32 if X.dtype == np.float32 else np.float64, ("C", "A", "W"))
        except (TypeError, ValueError) as error:
            raise DataError(f"trees need a matrix of numbers: {error}") from None
    if X.ndim != 2:
        raise DataError(f"X must have the shape (rows, features), not {X.shape}")
    return X


def _require(condition: Any, fault: str) -> None:
    ensure(condition, f"the model's trees are damaged: {fault}")


def _are_offsets(offsets: np.ndarray, end: int) -> bool:
    return len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == end and all(offsets[:-1] <= offsets[1:])


def _check_sizes(forest: Forest) -> None:
    offsets = forest.leaf_offsets
    _require(
        len(offsets) > 1 and _are_offsets(offsets, forest.n_leaves) and np.diff(offsets).all(),
        "the leaf offsets do not fit the leaves",
    )
    splits = forest.n_leaves - len(forest)
    _require(
        all(len(array) == splits for array in (forest.feature, forest.threshold, forest.rule))
        and forest.children.shape == (splits, 2)
        and len(forest.node_ids) == len(forest.cover) == forest.n_leaves,
        "the arrays differ in length",
    )
    _require(
        len(forest.start) and forest.values.shape[1] in (1, len(forest.start)), "the outputs do not agree"
    )
    _require(np.isfinite(forest.values).all() and np.isfinite(forest.start).all(), "a value is not finite")
    _require(np.isfinite(forest.cover).all() and forest.cover.min() >= 0, "a leaf has an impossible count")
    _require(forest.link in list(Link), "the link is unknown")


def _check_splits(forest: Forest) -> None:
    _require(0 < forest.n_features < 2**31, "the number of features is out of range")
    _require(
        ((forest.feature >= 0) & (forest.feature < forest.n_features)).all(), "a feature is out of range"
    )
    _require((forest.rule < 2 * traversal.TRUNCATED).all(), "a rule is unknown")
    _require(not np.isnan(forest.threshold).any(), "a threshold is not a number")
    _require(_are_offsets(forest.set_offsets, len(forest.categories)), "the sets do not fit the categories")
    sets = forest.threshold[(forest.rule & CATEGORICAL) > 0]
    _require(np.isin(sets, np.arange(len(forest.set_offsets) - 1)).all(), "a set is out of range")


def _check_branches(forest: Forest) -> None:
    """Check that the children form trees, so that every walk ends at a leaf of its own tree."""
    sizes = np.diff(forest._split_offsets)
    tree = np.repeat(np.arange(len(forest)), sizes)[:, None]
    split_number = np.arange(len(tree))[:, None] - forest._split_offsets[tree]
    children = forest.children
    size = sizes[tree]
    # Children come after their parents, so there is no cycle.
    _require(
        np.where(children < 0, ~children <= size, (split_number < children) & (children < size)).all(),
        "a branch leaves its tree or turns back",
    )
    # No node has two parents. Each tree's children are shifted to a range of their own, to compare them all.
    shifted = 2 * forest.leaf_offsets[tree] + size + 1 + children
    _require(np.diff(np.sort(shifted.ravel())).all(), "branches meet")

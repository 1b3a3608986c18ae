"""A tree ensemble of any origin, as flat arrays."""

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

# Leaves and densified values are held for this many cells at a time.
_BLOCK_CELLS = 1 << 20
# Below this many rows, walking beats filling a tile.
_MASK_ROWS = 16
# A unanimous forest still gets a finite logit.
_LEAST_SHARE = 1e-6

Floats = Annotated[np.ndarray, np.float64, 1]
Offsets = Annotated[np.ndarray, np.int64, 1]
Indices = Annotated[np.ndarray, np.int32, 1]


class Link(IntEnum):
    """What the sums of leaf values mean."""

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
    """Trees that give each row its leaves and its score.

    A tree of n leaves has n - 1 splits, the root first and parents before children. The arrays
    hold one tree after another. `ctr.members.trees.traversal` explains the rules of splits.
    """

    n_features: Annotated[int, np.int64, 0]  # each field gives its dtype and its number of dimensions
    link: Annotated[int, np.int64, 0]
    start: Floats  # (outputs,) the sums before any tree
    leaf_offsets: Offsets  # (trees + 1,)
    # (leaves, outputs), or (leaves, 1) where trees serve the outputs in turns
    values: Annotated[np.ndarray, np.float64, 2]
    node_ids: Indices  # (leaves,) each leaf's number in the source library
    cover: Floats  # (leaves,) the training rows that reached each
    feature: Indices  # (splits,), like the next two
    threshold: Floats
    rule: Annotated[np.ndarray, np.uint8, 1]
    children: Annotated[np.ndarray, np.int32, 2]  # (splits, 2): a split of the same tree, or ~leaf
    # Set i of the categorical splits is categories[set_offsets[i]:set_offsets[i + 1]], ascending.
    set_offsets: Offsets
    categories: Floats

    def __post_init__(self) -> None:
        for name, (dtype, _) in _LAYOUT.items():
            array = np.array(getattr(self, name), dtype, order="C")
            object.__setattr__(self, name, array if array.ndim else int(array))

    @classmethod
    def constant(cls, n_features: int, link: Link, start: np.ndarray) -> "Forest":
        """One tree of one leaf, which scores every row `start`."""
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

    def leaves(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches, numbered within its tree: int32 (rows, trees).

        `node_ids[leaf_offsets[:-1] + leaves]` is what scikit-learn's `apply` gives.
        """
        X = self._checked(X)
        if isinstance(X, np.ndarray):
            return self._dense_leaves(X)
        return np.concatenate(list(self._leaf_blocks(X)))

    def score(self, X: Any) -> np.ndarray:
        """Raw scores: (rows,), or (rows, classes) for several classes. A classifier's are finite logits."""
        scores = self.linked(self._sums(X))
        return scores[:, 0] if len(self.start) == 1 else scores

    def linked(self, sums: Any) -> np.ndarray:
        """Raw scores from sums of leaf values."""
        if self.link != Link.SHARES:
            return sums
        shares = np.clip(sums, _LEAST_SHARE, 1 - _LEAST_SHARE)
        return np.log(shares / (1 - shares) if len(self.start) == 1 else shares)

    def staged_scores(self, X: Any, stages: np.ndarray) -> np.ndarray:
        """Shape (rows, stages): a forest of one output's raw scores after these numbers of trees."""
        values = self.values[self.leaf_offsets[:-1] + self.leaves(X), 0]
        return self.linked(self.start[0] + values.cumsum(axis=1)[:, stages - 1])

    def predictions(self, X: Any) -> np.ndarray:
        """What the trees' own library predicts: an amount, a ranking score or `probabilities`."""
        if Link(self.link).gives_probabilities:
            return self.probabilities(X)
        score = self.score(X)
        if self.link == Link.ROOT:
            return score * np.abs(score)
        if self.link == Link.SOFTPLUS:
            return np.logaddexp(0, score)
        return np.exp(score) if self.link == Link.LOG else score

    def probabilities(self, X: Any) -> np.ndarray:
        """The positive class's probability (rows,), or each class's (rows, classes) if there are several."""
        if not Link(self.link).gives_probabilities:
            raise SettingError("these trees predict amounts or ranks, not probabilities; use their score")
        sums = self._sums(X)
        if self.link == Link.SIGMOID:
            shares = np.exp(-np.logaddexp(0, -sums))
        elif self.link == Link.SOFTMAX:
            shares = np.exp(sums - sums.max(1, keepdims=True))
        else:
            shares = sums.clip(np.finfo(np.float64).tiny, 1)  # trees that serve one class each may all say 0
        if self.link != Link.SIGMOID and shares.shape[1] > 1:
            shares /= shares.sum(1, keepdims=True)
        return shares[:, 0] if shares.shape[1] == 1 else shares

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(getattr(self, name), dtype) for name, (dtype, _) in _LAYOUT.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> "Forest":
        """The inverse of `state`. Kernels check no bounds, so all that they rely on is checked here."""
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
        dense = isinstance(X, np.ndarray)
        forest, X = (self, X) if dense else (self._narrowed, X[:, np.unique(self.feature)])
        rows = max(_BLOCK_CELLS // max(len(self), X.shape[1]), 1)
        for first in range(0, max(X.shape[0], 1), rows):
            block = X[first : first + rows]
            yield forest._dense_leaves(block if dense else block.toarray(order="C"))

    def _sums(self, X: Any) -> np.ndarray:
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
        return np.where(np.diff(self._split_offsets) > 0, self._split_offsets[:-1], ~0).astype(np.int32)

    @cached_property
    def _splits(self) -> np.ndarray:
        splits = np.empty(len(self.feature), SPLIT)
        splits["threshold"], splits["feature"], splits["rule"] = self.threshold, self.feature, self.rule
        roots = np.repeat(self._roots, np.diff(self._split_offsets))[:, None]
        splits["children"] = np.where(self.children < 0, self.children, self.children + roots)
        return splits

    @cached_property
    def _plain(self) -> bool:
        return bool((self.rule <= MISSING_RIGHT).all())

    @cached_property
    def _masks(self) -> LeafMasks | None:
        if np.diff(self.leaf_offsets).max() > traversal.MASK_LEAVES or not self._plain:
            return None
        return LeafMasks(self._splits, self._split_offsets)

    @cached_property
    def _narrowed(self) -> "Forest":
        """The same trees over only the features that they use: all that a sparse matrix must spell out."""
        used, feature = np.unique(self.feature, return_inverse=True)
        return replace(self, n_features=len(used), feature=feature)


_LAYOUT = {name: kind.__metadata__ for name, kind in Forest.__annotations__.items()}


def as_matrix(X: Any) -> Any:
    """`X` as a C-ordered array or a CSR matrix, of float32 if it came so and otherwise of float64."""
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


def _require(holds: Any, fault: str) -> None:
    ensure(holds, f"the model's trees are damaged: {fault}")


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
    sizes = np.diff(forest._split_offsets)
    tree = np.repeat(np.arange(len(forest)), sizes)[:, None]
    own = np.arange(len(tree))[:, None] - forest._split_offsets[tree]
    children, size = forest.children, sizes[tree]
    # Children come after their parents, so there is no cycle.
    _require(
        np.where(children < 0, ~children <= size, (own < children) & (children < size)).all(),
        "a branch leaves its tree or turns back",
    )
    _require(
        np.diff(np.sort((2 * forest.leaf_offsets[tree] + size + 1 + children).ravel())).all(), "branches meet"
    )

"""Converts scikit-learn's fitted tree ensembles to a `Forest`."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ctr.errors import SettingError
from ctr.members.trees.forest import Forest, Link
from ctr.members.trees.traversal import CATEGORICAL, MISSING_RIGHT, round_down


@dataclass(frozen=True)
class _Tree:
    """A tree as scikit-learn numbers it: each array has an entry for every node, leaf or split."""

    is_leaf: np.ndarray
    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    rule: np.ndarray
    values: np.ndarray
    cover: np.ndarray
    sets: list[np.ndarray] = field(default_factory=list)


def from_bagging(fitted: Any) -> Forest:
    """Convert a random forest or extra trees, whose prediction is the mean of the trees'."""
    if fitted.n_outputs_ > 1:
        raise SettingError(f"a {type(fitted).__name__} with several targets cannot be flattened")
    classes = _count_classes(fitted)
    kept = slice(1, 2) if classes == 2 else slice(None)  # of two classes, only the positive one
    trees = [_decision_tree(tree.tree_) for tree in fitted.estimators_]
    trees = [replace(tree, values=tree.values[:, kept] / len(trees)) for tree in trees]
    return _join(fitted, trees, Link.SHARES if classes else Link.NONE, np.zeros(trees[0].values.shape[1]))


def from_adaboost(fitted: Any) -> Forest:
    """Convert SAMME AdaBoost. A leaf holds its tree's weighted vote, scaled as `predict_proba` scales it."""
    if not hasattr(fitted.estimators_[0], "tree_"):
        raise SettingError(f"AdaBoost over {type(fitted.estimators_[0]).__name__} has no trees to flatten")
    classes = _count_classes(fitted)
    votes = np.where(np.eye(classes), 1, -1 / (classes - 1)) / (classes - 1)
    votes = 2 * votes[:, 1:] if classes == 2 else votes
    shares = fitted.estimator_weights_ / fitted.estimator_weights_.sum()
    trees = [_decision_tree(tree.tree_) for tree in fitted.estimators_]
    trees = [
        replace(tree, values=share * votes[tree.values.argmax(1)])
        for tree, share in zip(trees, shares, strict=False)  # boosting may have stopped early
    ]
    return _join(fitted, trees, _link(fitted), np.zeros(votes.shape[1]))


def from_boosting(fitted: Any) -> Forest:
    """Convert a GradientBoostingClassifier or GradientBoostingRegressor."""
    if fitted.init not in (None, "zero"):
        raise SettingError("gradient boosting that starts from another estimator (init) cannot be flattened")
    scale = 2 if fitted.loss == "exponential" else 1  # that loss fits half the logit
    trees = [_decision_tree(tree.tree_) for tree in fitted.estimators_.ravel()]
    trees = [replace(tree, values=scale * fitted.learning_rate * tree.values) for tree in trees]
    start = fitted._raw_predict_init(np.zeros((1, fitted.n_features_in_), np.float32))[0]
    return _join(fitted, trees, _link(fitted), scale * start)


def from_histogram_boosting(fitted: Any) -> Forest:
    """Convert a HistGradientBoostingClassifier or HistGradientBoostingRegressor."""
    columns = np.arange(fitted.n_features_in_)
    categories = []
    if fitted.is_categorical_ is not None:
        # The trees see the categorical columns first, each coded by the rank of its value.
        columns = np.argsort(~fitted.is_categorical_, kind="stable")
        categories = fitted._preprocessor.named_transformers_["encoder"].categories_
        if any(known.dtype.kind not in "biuf" for known in categories):
            raise SettingError("trees that split on text categories cannot be flattened; fit them on codes")
    trees = [_histogram_tree(tree, columns, categories) for trees in fitted._predictors for tree in trees]
    return _join(fitted, trees, _link(fitted), fitted._baseline_prediction.ravel())


def _count_classes(fitted: Any) -> int:
    """Return the number of classes, which is 0 for a regressor."""
    classes = len(getattr(fitted, "classes_", ()))
    if classes == 1:
        raise SettingError(f"this {type(fitted).__name__} was fitted on one class; it needs at least two")
    return classes


def _link(fitted: Any) -> Link:
    if getattr(fitted, "loss", None) in ("poisson", "gamma"):
        return Link.LOG
    return {0: Link.NONE, 2: Link.SIGMOID}.get(_count_classes(fitted), Link.SOFTMAX)


def _decision_tree(tree: Any) -> _Tree:
    """Read the `tree_` of a scikit-learn decision tree."""
    children = np.column_stack([tree.children_left, tree.children_right])
    return _Tree(
        is_leaf=tree.children_left < 0,
        children=children,
        feature=tree.feature,
        threshold=_float64_threshold(tree.threshold),
        rule=MISSING_RIGHT * (tree.missing_go_to_left == 0),
        values=tree.value[:, 0],
        cover=tree.weighted_n_node_samples,
    )


def _float64_threshold(threshold: np.ndarray) -> np.ndarray:
    """Return the largest float64 that goes left at each threshold.

    scikit-learn's decision trees round a value to float32 before they compare it, and a `Forest` does not.
    """
    below = round_down(threshold)
    with np.errstate(over="ignore"):
        middle = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)


def _histogram_tree(tree: Any, columns: np.ndarray, categories: list[np.ndarray]) -> _Tree:
    """Read one tree of histogram boosting. `columns` maps its feature numbers to the input's columns."""
    nodes = tree.nodes
    sets = []
    for node in nodes[(nodes["is_categorical"] > 0) & (nodes["is_leaf"] == 0)]:
        known = categories[node["feature_idx"]].astype(np.float64)
        codes = np.arange(len(known))
        goes_left = tree.raw_left_cat_bitsets[node["bitset_idx"], codes // 32] >> (codes % 32) & 1
        # A set lists the categories that go the other way from a missing value.
        sets.append(np.sort(known[(goes_left != node["missing_go_to_left"]) & ~np.isnan(known)]))
    return _Tree(
        is_leaf=nodes["is_leaf"] > 0,
        children=np.column_stack([nodes["left"], nodes["right"]]),
        feature=columns[nodes["feature_idx"]],
        threshold=nodes["num_threshold"],
        rule=MISSING_RIGHT * (nodes["missing_go_to_left"] == 0) + CATEGORICAL * nodes["is_categorical"],
        values=nodes["value"][:, None],
        cover=nodes["count"],
        sets=sets,
    )


def _join(fitted: Any, trees: list[_Tree], link: Link, start: np.ndarray) -> Forest:
    """Join trees into a `Forest`, which numbers leaves and splits separately, each in node order."""

    def of_splits(name: str) -> np.ndarray:
        return np.concatenate([getattr(tree, name)[~tree.is_leaf] for tree in trees])

    def children(tree: _Tree) -> np.ndarray:
        numbers = np.where(tree.is_leaf, -tree.is_leaf.cumsum(), (~tree.is_leaf).cumsum() - 1)
        return numbers[tree.children[~tree.is_leaf]]

    threshold = of_splits("threshold")
    rule = of_splits("rule")
    sets = [listed for tree in trees for listed in tree.sets]
    threshold[(rule & CATEGORICAL) > 0] = np.arange(len(sets))
    return Forest(
        n_features=fitted.n_features_in_,
        link=link,
        start=start,
        leaf_offsets=np.cumsum([0, *(tree.is_leaf.sum() for tree in trees)]),
        values=np.concatenate([tree.values[tree.is_leaf] for tree in trees]),
        node_ids=np.concatenate([np.flatnonzero(tree.is_leaf) for tree in trees]),
        cover=np.concatenate([tree.cover[tree.is_leaf] for tree in trees]),
        feature=of_splits("feature"),
        threshold=threshold,
        rule=rule,
        children=np.concatenate([children(tree) for tree in trees]),
        set_offsets=np.cumsum([0, *map(len, sets)]),
        categories=np.concatenate([[], *sets]),
    )

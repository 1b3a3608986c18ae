"""Converts a LightGBM booster to a `Forest`.

It parses LightGBM's text model, which is several times quicker to get than the JSON dump.
"""

import re
from typing import Any

import numpy as np

from ctr.dataset.rows import offsets_of
from ctr.errors import SettingError
from ctr.members.trees.forest import Forest, Link
from ctr.members.trees.traversal import CATEGORICAL, MISSING_RIGHT, TRUNCATED, ZERO, ZERO_IS_MISSING

_LINKS = {
    "binary": Link.SIGMOID,
    "cross_entropy": Link.SIGMOID,
    "multiclassova": Link.SIGMOID,
    "multiclass": Link.SOFTMAX,
    "cross_entropy_lambda": Link.SOFTPLUS,
    "poisson": Link.LOG,
    "gamma": Link.LOG,
    "tweedie": Link.LOG,
}
# The two lowest bits of LightGBM's decision_type are flags.
_IS_CATEGORICAL = 1
_DEFAULT_LEFT = 2
# The next two bits hold a number that says which values count as missing.
_NONE_MISSING = 0
_ZERO_MISSING = 1


def from_lightgbm(booster: Any, rounds: int | None = None) -> Forest:
    """Return the trees of the first `rounds` rounds; by default, all that the booster predicts with."""
    text = booster.model_to_string(num_iteration=rounds).partition("\nend of trees")[0]
    header, _, trees = text.partition("\nTree=")
    if not trees:
        raise SettingError("this LightGBM model has no trees; train it first")
    if "\nis_linear=1" in trees:
        raise SettingError("LightGBM's linear trees cannot be flattened; train with linear_tree=False")
    outputs = int(_lines(header, "num_tree_per_iteration")[0])
    sizes = _numbers(trees, "num_leaves", np.int64)
    leaf_offsets = offsets_of(sizes)
    objective = "".join(_lines(header, "objective"))
    scale = float(objective.partition("sigmoid:")[2] or 1)
    if "\naverage_output\n" in header:
        scale /= len(sizes) // outputs
    threshold, rule = _rules(_numbers(trees, "threshold"), _numbers(trees, "decision_type", np.int64))
    sets = _category_sets(trees)
    threshold[(rule & CATEGORICAL) > 0] = np.arange(len(sets))
    return Forest(
        n_features=booster.num_feature(),
        link=_LINKS.get(objective.partition(" ")[0], Link.ROOT if " sqrt" in objective else Link.NONE),
        start=np.zeros(outputs),
        leaf_offsets=leaf_offsets,
        values=scale * _numbers(trees, "leaf_value")[:, None],
        node_ids=np.arange(leaf_offsets[-1]) - np.repeat(leaf_offsets[:-1], sizes),
        cover=np.array(" ".join(line or "1" for line in _lines(trees, "leaf_count")).split(), np.float64),
        feature=_numbers(trees, "split_feature", np.int32),
        threshold=threshold,
        rule=rule,
        children=np.column_stack([_numbers(trees, side, np.int32) for side in ("left_child", "right_child")]),
        set_offsets=np.cumsum([0, *map(len, sets)]),
        categories=np.concatenate([[], *sets]),
    )


def _lines(text: str, key: str) -> list[str]:
    """Return the value of every `key=value` line that has this key."""
    return re.findall(f"\n{key}=(.*)", text)


def _numbers(text: str, key: str, dtype: type = np.float64) -> np.ndarray:
    """Return the numbers on all lines that have this key, as one array."""
    return np.array(" ".join(_lines(text, key)).split(), dtype)


def _rules(threshold: np.ndarray, decision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Translate LightGBM's thresholds and decision types to the thresholds and rules of `traversal`."""
    missing_type = decision >> 2
    # Where nothing was missing in training, NaN is taken for 0.
    missing_right = np.where(missing_type == _NONE_MISSING, threshold < 0, (decision & _DEFAULT_LEFT) == 0)
    rule = MISSING_RIGHT * missing_right + ZERO_IS_MISSING * (missing_type == _ZERO_MISSING)
    rule[(decision & _IS_CATEGORICAL) > 0] = CATEGORICAL | TRUNCATED | MISSING_RIGHT
    # LightGBM rounds values within ZERO of 0 to 0. Moving thresholds out of that band has the same effect.
    outside_band = np.where(threshold < 0, np.nextafter(-ZERO, -1), ZERO)
    return np.where(np.abs(threshold) <= ZERO, outside_band, threshold), rule


def _category_sets(trees: str) -> list[np.ndarray]:
    """Return the categories that go left at each categorical split, in the order of the splits."""
    sets = []
    for bounds, words in zip(_lines(trees, "cat_boundaries"), _lines(trees, "cat_threshold"), strict=True):
        for bitset in np.split(np.array(words.split(), "<u4"), np.array(bounds.split()[1:-1], np.int64)):
            sets.append(np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little")))
    return sets

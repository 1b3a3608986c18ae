"""Averages several forests into one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ctr.dataset.rows import offsets_of
from ctr.members.trees.forest import Forest


def average(forests: Sequence[Forest]) -> Forest:
    """Return a forest whose raw score is the mean of these forests'. They must have only numeric splits."""
    assert not any(len(forest.categories) for forest in forests)
    names = ("values", "node_ids", "cover", "feature", "threshold", "rule", "children")
    joined: dict[str, Any] = {name: np.concatenate([getattr(f, name) for f in forests]) for name in names}
    joined["values"] /= len(forests)
    return replace(
        forests[0],
        start=np.mean([forest.start for forest in forests], axis=0),
        leaf_offsets=offsets_of(np.concatenate([np.diff(forest.leaf_offsets) for forest in forests])),
        **joined,
    )

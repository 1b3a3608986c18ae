"""Turns an ensemble that the user has fitted into a `Forest`."""

from typing import Any

from ctr.trees.forest import Forest
from ctr.trees.from_lightgbm import from_lightgbm


def flatten(fitted: Any) -> Forest:
    return from_lightgbm(getattr(fitted, "booster_", fitted))

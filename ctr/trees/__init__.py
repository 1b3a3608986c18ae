"""Tree ensembles: grown by LightGBM or brought by the user, then flattened to plain arrays."""

from ctr.trees.averaging import average
from ctr.trees.flattening import flatten
from ctr.trees.forest import Forest
from ctr.trees.growing import grow

__all__ = ["Forest", "average", "flatten", "grow"]

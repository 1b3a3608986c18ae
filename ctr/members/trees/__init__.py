"""Tree ensembles: grown by LightGBM or brought by the user, then flattened to plain arrays."""

from ctr.members.trees.averaging import average
from ctr.members.trees.flattening import flatten
from ctr.members.trees.forest import Forest
from ctr.members.trees.growing import grow

__all__ = ["Forest", "average", "flatten", "grow"]

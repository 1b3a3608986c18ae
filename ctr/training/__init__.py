"""From data and a spec to a model. `fit.py` has the order of the steps."""

from ctr.training.blending import blend
from ctr.training.folds import train_folds
from ctr.training.train import train

__all__ = ["blend", "train", "train_folds"]

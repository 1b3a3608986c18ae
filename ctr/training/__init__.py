"""From data and a spec to a model."""

from ctr.training.folds import train_folds
from ctr.training.schedule import train

__all__ = ["train", "train_folds"]

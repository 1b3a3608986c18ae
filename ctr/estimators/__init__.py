"""Every stage of the pipeline as a scikit-learn estimator."""

from ctr.estimators.blending import Blender
from ctr.estimators.learners import (
    FFMClassifier,
    FMClassifier,
    FTRLClassifier,
    NetClassifier,
    ProbitClassifier,
)
from ctr.estimators.leaves import LeafEncoder
from ctr.estimators.pipeline import CTRClassifier

__all__ = [
    "Blender",
    "CTRClassifier",
    "FFMClassifier",
    "FMClassifier",
    "FTRLClassifier",
    "LeafEncoder",
    "NetClassifier",
    "ProbitClassifier",
]

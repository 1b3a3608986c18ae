"""Every stage of the pipeline as a scikit-learn estimator."""

from ctr.estimators.pipeline import CTRClassifier

__all__ = ["CTRClassifier"]

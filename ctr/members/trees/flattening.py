"""Turns an ensemble that the user has fitted into a `Forest`."""

from typing import Any

from ctr.errors import SettingError
from ctr.members.trees import from_sklearn
from ctr.members.trees.forest import Forest
from ctr.members.trees.from_lightgbm import from_lightgbm


def flatten(fitted: Any) -> Forest:
    """Convert a fitted LightGBM model or scikit-learn tree ensemble to a `Forest`.

    The forest gives the same leaves and probabilities as the original. Of two classes, the second in
    `classes_` is the positive one. The forest takes categorical columns as numbers: for a LightGBM model
    fitted on pandas categories, pass their codes.

    Args:
        fitted: A LightGBM booster or estimator; or scikit-learn's RandomForest, ExtraTrees, GradientBoosting
            or HistGradientBoosting classifier or regressor, or its AdaBoostClassifier.

    Returns:
        The same trees as flat arrays.

    Raises:
        SettingError: If the model is of another kind, or uses something that a `Forest` cannot reproduce,
            such as linear trees or text categories.
        sklearn.exceptions.NotFittedError: If the estimator has not been fitted.
    """
    if hasattr(fitted, "model_to_string"):
        return from_lightgbm(fitted)

    from sklearn import ensemble
    from sklearn.utils.validation import check_is_fitted

    readers: dict[Any, Any] = {
        (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor): from_sklearn.from_bagging,
        (ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor): from_sklearn.from_bagging,
        (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor): from_sklearn.from_boosting,
        ensemble.HistGradientBoostingClassifier: from_sklearn.from_histogram_boosting,
        ensemble.HistGradientBoostingRegressor: from_sklearn.from_histogram_boosting,
        ensemble.AdaBoostClassifier: from_sklearn.from_adaboost,
    }
    for kinds, read in readers.items():
        if isinstance(fitted, kinds):
            check_is_fitted(fitted)
            return read(fitted)
    if hasattr(type(fitted), "booster_"):
        return from_lightgbm(fitted.booster_)
    raise SettingError(
        f"{type(fitted).__name__} cannot be flattened; give a LightGBM model, or scikit-learn's "
        "RandomForest, ExtraTrees, GradientBoosting, HistGradientBoosting or AdaBoostClassifier"
    )

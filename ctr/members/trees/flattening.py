"""Turns an ensemble that the user has fitted into a `Forest`."""

from typing import Any

from ctr.errors import SettingError
from ctr.members.trees import from_sklearn
from ctr.members.trees.forest import Forest
from ctr.members.trees.from_lightgbm import from_lightgbm


def flatten(fitted: Any) -> Forest:
    """The same leaves and probabilities as a LightGBM model or a scikit-learn tree ensemble gives.

    Of two classes, the second in `classes_` is the positive one. Categorical columns are given
    to the forest as numbers: for a LightGBM model fitted on pandas categories, their codes.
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

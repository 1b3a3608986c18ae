"""The whole pipeline as one scikit-learn classifier."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ctr._core.output import StrPath
from ctr.dataset.rows import Array
from ctr.errors import DataError, SettingError, suggest
from ctr.estimators.base import OnlineClassifier, Target
from ctr.estimators.inputs import seed_setting, threads_of
from ctr.estimators.tables import TableCore, laid_out_like, layout_of, read_table
from ctr.model import store
from ctr.model.model import CHUNK_ROWS, Model
from ctr.model.spec import Spec
from ctr.readers import labels_of
from ctr.readers.parts import column_names
from ctr.readers.values.labels import class_keys
from ctr.training.job import Job

Names = str | Sequence[str] | None


@dataclass(repr=False, eq=False)
class CTRClassifier(OnlineClassifier):
    """From raw columns to a stacked, calibrated click probability: `ctr train` as an estimator.

    The first call of `partial_fit` is a `fit`, so it needs a fair sample of both classes.

    Args:
        spec: A `Spec`, a mapping of its settings, or the path of a TOML file. The rest override it.
        members: The models to stack, such as `["gbdt", "ftrl"]`.
        epochs: Exactly this many passes for every learner, and no search.
        metric: What the search and the stacker aim at: "log_loss" or "auc".
        time: The column that orders the rows.
        group: A column whose rows are never split between training and validation.
        position: The ad's slot. Its effect is set apart, and scoring does not need it.
        positive: The class of `y` that a saved model gives the probability of.
        categorical, numeric, text, vectors, ignore: Columns whose kind is not to be inferred.
            An array's are x0, x1, ...
        random_state: The seed. `None` is the spec's, so fits repeat.
        n_jobs: Threads; all cores by default. The model does not depend on it.

    Attributes:
        classes_, n_features_in_, feature_names_in_: As in scikit-learn.
        model_: The fitted `Model`.
        feature_importances_: Each column's share of the model's explanations.

    >>> from ctr.simulate import Simulation, frame
    >>> log = frame(Simulation(rows=2000))
    >>> X, y = log.drop(columns="click"), log["click"]
    >>> classifier = CTRClassifier(members=["gbdt", "ftrl"], epochs=1).fit(X[:1500], y[:1500])
    >>> classifier.partial_fit(X[1500:], y[1500:]).predict_proba(X[:3]).shape
    (3, 2)
    """

    spec: Spec | Mapping[str, Any] | StrPath | None = None
    _: KW_ONLY
    members: Names = None
    epochs: int | None = None
    metric: str | None = None
    time: str | None = None
    group: str | None = None
    position: str | None = None
    positive: Any = None
    categorical: Names = None
    numeric: Names = None
    text: Names = None
    vectors: Names = None
    ignore: Names = None
    random_state: Any = None
    n_jobs: int | None = None

    @property
    def model_(self) -> Model:
        """The fitted `Model`, with its schema, resolved spec and validation scores."""
        check_is_fitted(self)
        return self.core_.model

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the model's explanations, in the order of `X`; 0 if it is ignored."""
        model = self.model_
        table = self.core_.table
        if table.is_sparse:
            raise AttributeError("feature_importances_ needs a table; a sparse matrix is read as one column")
        names = column_names(table.columns) if table.columns else [each.name for each in model.schema.columns]
        shares = model.explanation().importance()
        return np.array([shares.get(name, 0.0) for name in names])

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Learn afresh, and return the estimator.

        Args:
            X, y, sample_weight: As for every classifier here; see `OnlineClassifier.fit`.
            eval_set: Validation rows that steer the search and the stacker, and are not learned: `(X, y)`
                or `(X, y, sample_weight)`, alone or in a list of one.

        Raises:
            DataError: If the rows cannot be read, or lack a class. A leak gives only a `LeakWarning`.
            SettingError: If a parameter or a setting is wrong or inapplicable.
        """
        X, target = self._first_rows(X, y, None, sample_weight, streaming=False)
        valid = None if eval_set is None else self._validation(eval_set, X)
        self.core_ = TableCore.fit(X, target, self._job(), threads_of(self.n_jobs), valid)
        return self

    def set_params(self, **params: Any) -> Self:
        """Set `params`, which may be settings of the spec: `spec__gbdt.leaves` or `spec__gbdt__leaves`."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith("spec__")}
        super().set_params(**params)
        if nested:
            settings = {name.removeprefix("spec__").replace("__", "."): nested[name] for name in nested}
            self.spec = self._given_spec().updated(settings)
        return self

    def save(self, path: StrPath) -> None:
        """Write a model file to `path`, for `ctr.load` and the command line. Its label has `y`'s name."""
        store.save(self.model_, path)
        try:
            labels_of([] if self.model_.schema.positive else self.classes_)
        except DataError:
            other, click = self.classes_.tolist()
            logging.getLogger("ctr").warning(
                f"{path} gives the probability of {click!r}, and knows it as 1 and {other!r} as 0."
            )

    def _validation(self, eval_set: Any, X: Any) -> tuple[Any, Target]:
        parts = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3) or isinstance(parts[0], tuple):
            raise SettingError("eval_set must be one (X, y) or (X, y, sample_weight)")
        rows = laid_out_like(self, parts[0], *layout_of(X))
        weight = parts[2] if len(parts) == 3 else None
        return rows, self._target(parts[1], self._labels(parts[1]), weight, rows.shape[0])

    def _read(self, X: Any, reset: bool) -> Any:
        return read_table(self, X, None if reset else self.core_.table)

    def _start(self, X: Any, target: Target, streaming: bool) -> TableCore:
        return TableCore.fit(X, target, self._job(), threads_of(self.n_jobs))

    def _click_class(self) -> int:
        """As on the command line, "Yes" is the click, though it sorts before "no"."""
        if (positive := self._job().settings.columns.positive) is not None:
            names = [str(name) for name in self.classes_.tolist()]
            if not (found := class_keys(names) == class_keys([positive])).any():
                raise DataError(f"no class of y is {positive!r}; {suggest(positive, names)}")
            return int(found.argmax())
        with suppress(DataError):
            return int(labels_of(self.classes_).tolist() != [1, 0])
        return 1

    def _logits(self, X: Any) -> Array:
        return self.core_.logits(X, threads_of(self.n_jobs) if X.shape[0] > CHUNK_ROWS else 1)

    def _given_spec(self) -> Spec:
        spec = Spec.read(self.spec) if isinstance(self.spec, str | os.PathLike) else self.spec
        if not isinstance(spec, Spec | Mapping | None):
            raise SettingError(f"spec must be a Spec, a mapping or a path, not {spec!r}")
        return Spec.of(spec)

    def _job(self) -> Job:
        kinds = ("categorical", "numeric", "text", "vectors", "ignore")
        given = {f"columns.{kind}": _names(getattr(self, kind)) for kind in kinds}
        given |= {f"columns.{role}": getattr(self, role) for role in ("time", "group", "position")}
        given["columns.positive"] = None if self.positive is None else str(self.positive)
        members = self.members.replace(",", " ").split() if isinstance(self.members, str) else self.members
        given |= {"members": _names(members), "metric": self.metric} | seed_setting(self.random_state)
        spec = self._given_spec().updated({name: value for name, value in given.items() if value is not None})
        return Job.of(spec if self.epochs is None else spec.with_epochs(self.epochs))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        return tags


def _names(names: Any) -> Any:
    """One name, or any collection of them, such as a frame's columns, as a list."""
    if isinstance(names, str):
        return [names]
    return list(map(str, names)) if hasattr(names, "__iter__") else names

"""The whole pipeline as one scikit-learn classifier."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from ctr.model.spec import Spec, as_spec
from ctr.readers import labels_of
from ctr.readers.parts import column_names
from ctr.readers.values.labels import class_keys

Names = str | Sequence[str] | None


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

    >>> from ctr.simulate import Simulation, frame
    >>> log = frame(Simulation(rows=2000))
    >>> X, y = log.drop(columns="click"), log["click"]
    >>> classifier = CTRClassifier(members=["gbdt", "ftrl"], epochs=1).fit(X[:1500], y[:1500])
    >>> classifier.partial_fit(X[1500:], y[1500:]).predict_proba(X[:3]).shape
    (3, 2)
    """

    def __init__(
        self,
        spec: Spec | Mapping[str, Any] | StrPath | None = None,
        *,
        members: Names = None,
        epochs: int | None = None,
        metric: str | None = None,
        time: str | None = None,
        group: str | None = None,
        position: str | None = None,
        positive: Any = None,
        categorical: Names = None,
        numeric: Names = None,
        text: Names = None,
        vectors: Names = None,
        ignore: Names = None,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.spec = spec
        self.members = members
        self.epochs = epochs
        self.metric = metric
        self.time = time
        self.group = group
        self.categorical = categorical
        self.numeric = numeric
        self.text = text
        self.vectors = vectors
        self.position = position
        self.positive = positive
        self.ignore = ignore
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def model_(self) -> Model:
        """The fitted `Model`, with its schema, resolved spec and validation scores."""
        check_is_fitted(self)
        return self.core_.model

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the model's explanations, in the order of `X`; 0 if it is ignored."""
        model, table = self.model_, self.core_.table
        if table.is_sparse:
            raise AttributeError("feature_importances_ needs a table; a sparse matrix is read as one column")
        names = (
            column_names(table.columns) if table.columns else [column.name for column in model.schema.columns]
        )
        shares = model.explanation().importance()
        return np.array([shares.get(name, 0.0) for name in names])

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Learn afresh from `X` and the labels `y`, which may be any two values.

        `eval_set` is `(X, y)` or `(X, y, sample_weight)`, alone or in a list of one: validation rows that
        steer the search and the stacker, and are not learned.
        """
        X, target = self._first_rows(X, y, None, sample_weight, streaming=False)
        valid = None if eval_set is None else self._validation(eval_set, X)
        self.core_ = TableCore.fit(X, target, self._spec(), threads_of(self.n_jobs), valid)
        return self

    def set_params(self, **params: Any) -> Self:
        """Also takes any setting of the spec, as in `spec__gbdt.leaves` or `spec__gbdt__leaves`."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith("spec__")}
        super().set_params(**params)
        if nested:
            settings = {name.removeprefix("spec__").replace("__", "."): own for name, own in nested.items()}
            self.spec = self._given_spec().updated(settings)
        return self

    def save(self, path: StrPath) -> None:
        """Write a model file for `ctr.load` and the command line. Its label has the name that `y` had."""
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
        rows, y, weight = laid_out_like(self, parts[0], *layout_of(X)), parts[1], (*parts, None)[2]
        return rows, self._target(y, self._labels(y), weight, rows.shape[0])

    def _read(self, X: Any, reset: bool) -> Any:
        return read_table(self, X, None if reset else self.core_.table)

    def _start(self, X: Any, target: Target, streaming: bool) -> TableCore:
        return TableCore.fit(X, target, self._spec(), threads_of(self.n_jobs))

    def _click_class(self) -> int:
        """As on the command line, "Yes" is the click, though it sorts before "no"."""
        if (positive := self._spec().columns.positive) is not None:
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
        return spec if isinstance(spec, Spec) else Spec().updated(spec or {})

    def _spec(self) -> Spec:
        given = {
            f"columns.{role}": _names(getattr(self, role))
            for role in ("categorical", "numeric", "text", "vectors", "ignore")
        }
        members = self.members.replace(",", " ").split() if isinstance(self.members, str) else self.members
        given |= {"members": _names(members), "columns.time": self.time, "columns.group": self.group}
        given |= {
            "columns.position": self.position,
            "columns.positive": None if self.positive is None else str(self.positive),
        }
        given |= {"metric": self.metric} | seed_setting(self.random_state)
        spec = self._given_spec().updated({name: value for name, value in given.items() if value is not None})
        return as_spec(spec if self.epochs is None else spec.with_epochs(self.epochs))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        return tags


def _names(names: Any) -> Any:
    """One name, or any collection of them, such as a frame's columns, as a list."""
    if isinstance(names, str):
        return [names]
    return list(map(str, names)) if hasattr(names, "__iter__") else names

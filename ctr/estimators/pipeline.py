"""The whole pipeline as one scikit-learn classifier."""

import logging
import os
from collections import defaultdict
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
from ctr.estimators.tables import TableCore, format_of, in_format, read_table
from ctr.model import store
from ctr.model.ensemble import CHUNK_ROWS
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.readers import labels_of
from ctr.readers.parts import column_names
from ctr.readers.values.labels import class_keys
from ctr.readers.values.objects import outer_names
from ctr.training.job import Job

Names = str | Sequence[str] | None


@dataclass(repr=False, eq=False)
class CTRClassifier(OnlineClassifier):
    """`ctr train` as a classifier: it turns raw columns into a stacked, calibrated click probability.

    The first call of `partial_fit` is a whole `fit`, so it needs a representative sample of both classes.

    A parameter that is not `None` overrides the spec. Those that name columns of a kind take one name or a
    list, and replace the inferred kind. The columns of an array are called x0, x1 and so on.

    Args:
        spec: A `Spec`, a mapping of its settings, or the path of a TOML file.
        members: The models to stack, such as `["gbdt", "ftrl"]`.
        epochs: The exact number of passes for every online member. Giving it turns the search off.
        effort: How much training spends: "quick", "normal" or "high".
        metric: What the search and the stacker optimise: "log_loss" or "auc".
        time: The column that orders the rows.
        group: A column whose rows of one value are never split between training and validation.
        position: The column of the ad's position. Its effect is learned separately, and scoring does not
            need it.
        slate: A column whose rows of one value were shown together, and are compared. Scoring needs it too.
        converted_at: The column of the time at which each row converted, empty if it has not yet. Young rows
            then count for less. Scoring does not read it.
        as_of: When such a log was taken. By default, the latest time in the rows that are fitted.
        horizon: How long after its row a conversion still counts, such as "7d". By default, any time.
        propensity: The column of the logging policy's chance of each row. It is never a feature.
        monotone: Numbers that the score never falls with, or never rises with, as ["bid:+", "price:-"].
        positive: The class of `y` that counts as a click, and whose probability a saved model gives.
            `predict_proba` always follows the order of `classes_`.
        categorical: Columns to read as categories or ids.
        numeric: Columns to read as numbers.
        text: Columns to read as text, such as titles or queries.
        vectors: Columns to read as embeddings.
        ignore: Columns to leave out.
        random_state: An integer seed or a `RandomState`. `None` is the spec's seed, so fits are reproducible.
        n_jobs: The number of threads. `None` and -1 mean all cores. The model does not depend on it.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        model_: The fitted `Model`.
        feature_importances_: Each column's share of the model's explanations, of shape (columns,). It is not
            available if `X` was sparse.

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
    effort: str | None = None
    metric: str | None = None
    time: str | None = None
    group: str | None = None
    position: str | None = None
    slate: str | None = None
    converted_at: str | None = None
    as_of: Any = None
    horizon: Any = None
    propensity: str | None = None
    monotone: Names = None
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
        reader = self.core_.reader
        if reader.is_sparse:
            raise AttributeError("feature_importances_ needs a table; a sparse matrix is read as one column")
        if reader.columns:
            names = column_names(reader.columns)
        else:
            names = tuple(column.name for column in model.schema.columns)
        shares = model.explanation().importance()
        totals: dict[str, float] = defaultdict(float)
        for name, share in shares.items():  # A column of objects has the shares of its fields.
            totals[next((column for column in (name, *outer_names(name)) if column in names), name)] += share
        return np.array([totals[name] for name in names])

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None, unlabelled: Any = None
    ) -> Self:
        """Infer the schema, tune and train the members, and stack them, discarding any earlier fit.

        Args:
            X: A frame of raw columns, an array or a sparse matrix. NaN is a missing value.
            y: The label of each row. The labels may be any two values.
            sample_weight: The weight of each row. Only the ratios matter. By default all are equal.
            eval_set: Validation rows for the search and the stacker, which the members do not learn from:
                `(X, y)` or `(X, y, sample_weight)`, alone or in a list of one.
            unlabelled: The rows that will be scored, like `X`. Their ids are counted together with its own.

        Returns:
            The fitted classifier.

        Raises:
            DataError: If the rows cannot be read, or the labels are not of two classes.
            SettingError: If a parameter or a setting is wrong or inapplicable.

        Warns:
            LeakWarning: If a column gives the label away.
        """
        X, target = self._begin_fit(X, y, None, sample_weight, streaming=False)
        valid = None if eval_set is None else self._validation(eval_set, X)
        to_count = None if unlabelled is None else in_format(self, unlabelled, *format_of(X))
        self.core_ = TableCore.fit(X, target, self._job(), threads_of(self.n_jobs), valid, to_count)
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters of the classifier, or settings of its spec.

        Args:
            **params: New values by name. A setting is named as `spec__gbdt.leaves` or `spec__gbdt__leaves`.

        Returns:
            The classifier.

        Raises:
            SettingError: If a setting is unknown, of the wrong type or out of range.
            ValueError: If a parameter is unknown.
        """
        nested = {name: params.pop(name) for name in list(params) if name.startswith("spec__")}
        super().set_params(**params)
        if nested:
            settings = {name.removeprefix("spec__").replace("__", "."): nested[name] for name in nested}
            self.spec = self._given_spec().updated(settings)
        return self

    def save(self, path: StrPath) -> None:
        """Write the fitted model to a file that `ctr.load` and the command line can read.

        The model's label column has the name of `y`, or else "label". If the readers would not recognise
        the classes, and `positive` is not set, the file knows them as 0 and 1, and a warning is logged.

        Args:
            path: The file to write.

        Raises:
            NotFittedError: If the classifier has not been fitted.
            CTRError: If the file cannot be written.
        """
        store.save(self.model_, path)
        if self.model_.schema.positive:
            return
        try:
            labels_of(self.classes_)
        except DataError:
            other, click = self.classes_.tolist()
            logging.getLogger("ctr").warning(
                f"{path} gives the probability of {click!r}, and knows it as 1 and {other!r} as 0."
            )

    def _validation(self, eval_set: Any, X: Any) -> tuple[Any, Target]:
        """Return the rows of `eval_set` in the format of the training rows `X`, and their target."""
        parts = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3) or isinstance(parts[0], tuple):
            raise SettingError("eval_set must be one (X, y) or (X, y, sample_weight)")
        rows = in_format(self, parts[0], *format_of(X))
        y = parts[1]
        weight = parts[2] if len(parts) == 3 else None
        return rows, self._target(y, self._labels(y), weight, rows.shape[0])

    def _read(self, X: Any, reset: bool) -> Any:
        return read_table(self, X, None if reset else self.core_.reader)

    def _fit_core(self, X: Any, target: Target, streaming: bool) -> TableCore:
        return TableCore.fit(X, target, self._job(), threads_of(self.n_jobs))

    def _find_click_index(self) -> int:
        """Follow `positive`, or else the readers' rules: "Yes" is the click, though it sorts before "no"."""
        if (positive := self._job().settings.columns.positive) is not None:
            names = [str(name) for name in self.classes_.tolist()]
            matches = class_keys(names) == class_keys([positive])
            if not matches.any():
                raise DataError(f"no class of y is {positive!r}; {suggest(positive, names)}")
            return int(matches.argmax())
        with suppress(DataError):
            if labels_of(self.classes_).tolist() == [1, 0]:
                return 0
        return 1

    def _logits(self, X: Any) -> Array:
        return self.core_.logits(X, threads_of(self.n_jobs) if X.shape[0] > CHUNK_ROWS else 1)

    def _given_spec(self) -> Spec:
        spec = Spec.read(self.spec) if isinstance(self.spec, str | os.PathLike) else self.spec
        if not isinstance(spec, Spec | Mapping | None):
            raise SettingError(f"spec must be a Spec, a mapping or a path, not {spec!r}")
        return Spec.of(spec)

    def _job(self) -> Job:
        """Return the training job of the spec, with the other parameters applied on top of it."""
        kinds = ("categorical", "numeric", "text", "vectors", "ignore", "monotone")
        given = {f"columns.{kind}": _names(getattr(self, kind)) for kind in kinds}
        roles = ("time", "group", "position", "slate", "converted_at", "propensity")
        given |= {f"columns.{role}": getattr(self, role) for role in roles}
        given |= {"as_of": self.as_of, "horizon": self.horizon}
        given["columns.positive"] = None if self.positive is None else str(self.positive)
        members = self.members.replace(",", " ").split() if isinstance(self.members, str) else self.members
        given |= {"members": _names(members), "effort": self.effort, "metric": self.metric}
        given |= seed_setting(self.random_state)
        spec = self._given_spec().updated({name: value for name, value in given.items() if value is not None})
        return Job.of(spec if self.epochs is None else spec.with_epochs(self.epochs))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        return tags


def _names(names: Any) -> Any:
    """Return one name, or any collection of names, as a list. Anything else is left for the spec to check."""
    if isinstance(names, str):
        return [names]
    return list(map(str, names)) if hasattr(names, "__iter__") else names

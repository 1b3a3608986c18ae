"""The online learners as scikit-learn classifiers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from ctr.dataset.order import learning_order
from ctr.dataset.rows import Array
from ctr.errors import SettingError
from ctr.estimators.base import OnlineClassifier, Target
from ctr.estimators.inputs import as_frame, checked, may_hold_ids, seed_setting, text_columns
from ctr.estimators.matrices import MatrixCore, MatrixInputs, as_csr, fields_of
from ctr.estimators.tables import TableCore, read_table
from ctr.estimators.tuning import tuned
from ctr.members import MEMBERS
from ctr.members.learner import LearnerSettings
from ctr.training.job import Job


@dataclass(kw_only=True, repr=False, eq=False)
class LearnerClassifier(OnlineClassifier):
    """One online learner. It takes a matrix column by column, and a frame with text or ids as a log."""

    _member: ClassVar[str]
    epochs: int | None = None
    rescale: bool = True
    memory_limit: str | None = None
    random_state: Any = None

    @property
    def settings_(self) -> LearnerSettings:
        """The settings of the fitted learner, with those that were chosen on validation rows."""
        check_is_fitted(self)
        if isinstance(self.core_, TableCore):
            return self.core_.model.settings.of_member(self._member)
        return self.core_.learner.settings

    def _read(self, X: Any, reset: bool) -> Any:
        if reset and self._needs_encoder(as_frame(X)):
            return read_table(self, X, None)
        if not reset and isinstance(self.core_, TableCore):
            return read_table(self, X, self.core_.table)
        return as_csr(checked(self, X, reset))

    def _needs_encoder(self, frame: pd.DataFrame | None) -> bool:
        return frame is not None and (bool(text_columns(frame)) or may_hold_ids(frame))

    def _start(self, X: Any, target: Target, streaming: bool) -> TableCore | MatrixCore:
        job = self._job()
        if isinstance(X, pd.DataFrame):
            return TableCore.fit(X, target, job, threads=1)
        seed = job.settings.seed
        inputs = MatrixInputs.fit(X, target, self._fields(X), self.rescale)
        inputs.table_bytes(job.settings)
        values = inputs.values(X)
        rows = np.flatnonzero(target.weights)
        random = np.random.default_rng(seed)
        order = rows[learning_order(target.label[rows], seed)] if streaming else random.permutation(rows)
        if streaming:
            job = job.fixing({f"{self._member}.epochs": 1})
        settings = tuned(job, inputs, values, target, order, streaming)
        core = MatrixCore(inputs, MEMBERS[self._member](settings, inputs.layout, seed))
        for epoch in range(settings.epochs):
            core.fit_epoch(values, random.permutation(rows) if epoch else order, target)
        return core

    def _fields(self, X: Any) -> Array | None:
        return None

    def _job(self) -> Job:
        if not isinstance(self.rescale, bool | np.bool_):
            raise SettingError(f"rescale must be True or False, not {self.rescale!r}")
        given = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        table = {
            name: value for name, value in given.items() if hasattr(MEMBERS[self._member].defaults, name)
        }
        limit = {} if self.memory_limit is None else {"memory": self.memory_limit}
        return Job.of(
            {"members": [self._member], self._member: table} | limit | seed_setting(self.random_state)
        )


@dataclass(kw_only=True, repr=False, eq=False)
class FTRLClassifier(LearnerClassifier):
    """Logistic regression by FTRL-Proximal (McMahan et al. 2013).

    A parameter that is `None` has its default in `Spec`. Steps, `l2` and `epochs` are then tuned.

    Args:
        alpha, beta: A weight's rate is alpha / (beta + the root of its summed squared gradients).
        l1, l2: Penalties on the summed loss. L1 leaves weights at exactly zero.
        epochs: Shuffled passes in `fit`.
        rescale: Bring a matrix's columns to one scale. One-hot columns keep theirs.
        memory_limit: The most that the tables may take, such as "8GB".
        random_state: The seed. `None` is a fixed one.

    Attributes:
        classes_, n_features_in_, feature_names_in_: As in scikit-learn.
        settings_: The settings of the fitted learner.
        coef_, intercept_: The linear model, if `X` was a numeric matrix.

    >>> X = np.random.default_rng(0).normal([40, 50_000], [10, 20_000], (500, 2))
    >>> ftrl = FTRLClassifier().fit(X, np.where(X[:, 0] > 45, "old", "young"))
    >>> ftrl.predict([[30, 9000], [60, 9000]]).tolist()
    ['young', 'old']
    """

    _member = "ftrl"
    alpha: float | None = None
    beta: float | None = None
    l1: float | None = None
    l2: float | None = None

    @property
    def coef_(self) -> Array:
        """The weights in the units of a fitted matrix's columns, of shape (1, columns)."""
        check_is_fitted(self)
        if not isinstance(self.core_, MatrixCore):
            raise AttributeError("coef_ is for numeric matrices; this frame's columns were encoded")
        scaling = self.core_.inputs.scaling
        weights = np.array(self.core_.learner.slot_weights(), np.float64)
        return (weights * scaling.shrink / scaling.spread if scaling else weights)[None]

    @property
    def intercept_(self) -> Array:
        """The logit of a row of zeros, of shape (1,)."""
        coef = self.coef_
        inputs = self.core_.inputs
        at_centre = inputs.layout.base_logit + float(self.core_.learner.intercept[0, 0])
        return at_centre - (coef @ inputs.scaling.centre if inputs.scaling else np.zeros(1))


@dataclass(kw_only=True, repr=False, eq=False)
class _FactorClassifier(LearnerClassifier):
    factors: int | None = None
    step: float | None = None
    linear_step: float | None = None
    l2: float | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class FMClassifier(_FactorClassifier):
    """A factorization machine (Rendle 2010): each pair of columns interacts through their factors.

    Args:
        factors: The length of each column's vector.
        step, linear_step: AdaGrad's steps for the factors and for the linear weights.
        l2: The factors' decay at each update.
        spread: The deviation of the factors at the start.
        epochs, rescale, memory_limit, random_state: As for `FTRLClassifier`.

    Attributes:
        classes_, n_features_in_, feature_names_in_, settings_: As for `FTRLClassifier`.

    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> FMClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1], [1, -1], [-1, -1]]).tolist()
    [True, False, True]
    """

    _member = "fm"
    spread: float | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class FFMClassifier(_FactorClassifier):
    """A field-aware factorization machine (Juan et al. 2016): a column has factors for each field.

    Args:
        fields: For a numeric matrix, each column's field, by any names. By default a frame's columns are
            the fields, as are those of a narrow matrix; in a wide one, each run of one-hot columns is.
        factors, step, linear_step, l2, spread: As for `FMClassifier`.
        epochs, rescale, memory_limit, random_state: As for `FTRLClassifier`.

    Attributes:
        classes_, n_features_in_, feature_names_in_, settings_: As for `FTRLClassifier`.

    >>> X = np.tile([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]], (100, 1))
    >>> ffm = FFMClassifier(fields=["user", "user", "ad", "ad"]).fit(X, [1, 0, 0, 1] * 100)
    >>> ffm.predict(X[:4]).tolist()
    [1, 0, 0, 1]
    """

    _member = "ffm"
    fields: Any = None
    spread: float | None = None

    def _needs_encoder(self, frame: pd.DataFrame | None) -> bool:
        if self.fields is None:
            return super()._needs_encoder(frame)
        if frame is not None and (text := text_columns(frame)):
            raise SettingError(
                f"fields is for numeric matrices, but the column {text[0]!r} is not numeric; "
                "without it, each column of the frame is a field"
            )
        return False

    def _fields(self, X: Any) -> Array:
        return fields_of(X, self.fields)


@dataclass(kw_only=True, repr=False, eq=False)
class NetClassifier(_FactorClassifier):
    """A linear model plus a small network over the embeddings of a row's fields, in the manner of DCN.

    It needs many rows for each id. A matrix's fields are found as for `FFMClassifier`.

    Args:
        factors, hidden, blocks: The length of an embedding, and the width and number of the gated layers.
        step, linear_step: AdaGrad's steps for the embeddings and for the linear weights.
        learning_rate: Adam's step for the layers.
        l2: The decay of every embedding for each row.
        epochs, rescale, memory_limit, random_state: As for `FTRLClassifier`.

    Attributes:
        classes_, n_features_in_, feature_names_in_, settings_: As for `FTRLClassifier`.

    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> NetClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1], [1, -1], [-1, -1]]).tolist()
    [True, False, True]
    """

    _member = "net"
    hidden: int | None = None
    blocks: int | None = None
    learning_rate: float | None = None

    def _fields(self, X: Any) -> Array:
        return fields_of(X, None)


@dataclass(kw_only=True, repr=False, eq=False)
class ProbitClassifier(LearnerClassifier):
    """Bayesian probit regression (Graepel et al. 2010), which knows how sure it is of each prediction.

    Args:
        variance: The prior variance of each weight. `None` tunes it.
        epochs: Passes in `fit`. More than one counts each row again, and so understates the uncertainty.
        rescale, memory_limit, random_state: As for `FTRLClassifier`.

    Attributes:
        classes_, n_features_in_, feature_names_in_, settings_: As for `FTRLClassifier`.

    >>> probit = ProbitClassifier().fit([[1, 0]] * 99 + [[0, 1]], [0, 1] * 50)
    >>> often_seen, seen_once = probit.uncertainty([[1, 0], [0, 1]])
    >>> bool(often_seen < seen_once)
    True
    """

    _member = "probit"
    variance: float | None = None
    epochs: int | None = 1

    def uncertainty(self, X: Any) -> Array:
        """Return, for each row of `X`, half the width of the 68% credible interval of its probability."""
        X = self._fitted_input(X)
        return self.core_.uncertainty(X)

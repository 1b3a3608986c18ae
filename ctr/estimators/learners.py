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
from ctr.estimators.inputs import as_frame, checked_matrix, may_hold_ids, seed_setting, text_columns
from ctr.estimators.matrices import MatrixCore, MatrixInputs, as_csr, fields_of
from ctr.estimators.tables import TableCore, read_table
from ctr.estimators.tuning import tuned_settings
from ctr.members import MEMBERS
from ctr.members.learner import LearnerSettings
from ctr.training.job import Job


@dataclass(kw_only=True, repr=False, eq=False)
class LearnerClassifier(OnlineClassifier):
    """The base class of the classifiers that consist of one online learner.

    In a numeric matrix, each column gets its own weights. A frame with text, categories, times or integers
    above 9 goes through the pipeline's encoder instead, as in a `CTRClassifier` with this one member.
    """

    _member: ClassVar[str]  # the member's kind
    epochs: int | None = None
    rescale: bool = True
    memory_limit: str | None = None
    random_state: Any = None

    @property
    def settings_(self) -> LearnerSettings:
        """The settings of the fitted learner, including those that were chosen on held-out rows."""
        check_is_fitted(self)
        if isinstance(self.core_, TableCore):
            return self.core_.model.settings.of_member(self._member)
        return self.core_.learner.settings

    def _read(self, X: Any, reset: bool) -> Any:
        if reset and self._needs_encoder(as_frame(X)):
            return read_table(self, X, None)
        if not reset and isinstance(self.core_, TableCore):
            return read_table(self, X, self.core_.reader)
        return as_csr(checked_matrix(self, X, reset))

    def _needs_encoder(self, frame: pd.DataFrame | None) -> bool:
        """Return whether the training data is a frame of raw columns, rather than a numeric matrix."""
        return frame is not None and (bool(text_columns(frame)) or may_hold_ids(frame))

    def _fit_core(self, X: Any, target: Target, streaming: bool) -> TableCore | MatrixCore:
        job = self._job()
        if isinstance(X, pd.DataFrame):
            return TableCore.fit(X, target, job, threads=1)
        seed = job.settings.seed
        inputs = MatrixInputs.fit(X, target, self._fields(X), self.rescale)
        inputs.checked_table_bytes(job.settings)
        values = inputs.values(X)
        rows = np.flatnonzero(target.weights)
        random = np.random.default_rng(seed)
        if streaming:
            order = rows[learning_order(target.label[rows], seed)]
            job = job.fixing({f"{self._member}.epochs": 1})
        else:
            order = random.permutation(rows)
        settings = tuned_settings(job, inputs, values, target, order, streaming)
        core = MatrixCore(inputs, MEMBERS[self._member](settings, inputs.layout, seed))
        for epoch in range(settings.epochs):
            core.fit_epoch(values, random.permutation(rows) if epoch else order, target)
        return core

    def _fields(self, X: Any) -> Array | None:
        """Return the field of each column of a matrix, or `None` if the learner does not use fields."""
        return None

    def _job(self) -> Job:
        """Return the training job of this one member. Parameters that are not `None` are fixed in it."""
        if not isinstance(self.rescale, bool | np.bool_):
            raise SettingError(f"rescale must be True or False, not {self.rescale!r}")
        defaults = MEMBERS[self._member].defaults
        parameters = self.get_params(deep=False).items()
        table = {name: value for name, value in parameters if value is not None and hasattr(defaults, name)}
        limit = {} if self.memory_limit is None else {"memory": self.memory_limit}
        seed = seed_setting(self.random_state)
        return Job.of({"members": [self._member], self._member: table} | limit | seed)


@dataclass(kw_only=True, repr=False, eq=False)
class FTRLClassifier(LearnerClassifier):
    """Logistic regression by FTRL-Proximal (McMahan et al. 2013).

    `X` may be a numeric matrix, or a frame with text or ids, which is encoded as `CTRClassifier` does it.
    A setting that is `None` starts from its default in `Spec().ftrl`. `alpha`, `l2` and `epochs` are then
    tuned on held-out rows.

    Args:
        alpha: The step size. A weight's learning rate is alpha / (beta + the square root of its sum of
            squared gradients).
        beta: The smoothing term of the learning rate, which limits a weight's first steps.
        l1: The L1 penalty, relative to the summed loss. It holds weights at exactly zero.
        l2: The L2 penalty, relative to the summed loss.
        epochs: The number of shuffled passes in `fit`.
        rescale: Whether to standardise the columns of a matrix. Columns of 0 and 1 keep their values.
        memory_limit: The most memory that the weights may take, such as "8GB". `None` is 2GB.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        settings_: The `FTRLSettings` of the fitted learner, including those that were tuned.
        coef_: The weights in the units of `X`, of shape (1, columns). Only if `X` was a numeric matrix.
        intercept_: The intercept, of shape (1,). Only if `X` was a numeric matrix.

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
        """The weights in the original units of the matrix's columns, of shape (1, columns)."""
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
    """The parameters that the learners with embeddings share."""

    factors: int | None = None
    step: float | None = None
    linear_step: float | None = None
    l2: float | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class FMClassifier(_FactorClassifier):
    """A factorization machine (Rendle 2010): each pair of columns interacts through their embeddings.

    `X` may be a numeric matrix, or a frame with text or ids, which is encoded as `CTRClassifier` does it.
    A setting that is `None` starts from its default in `Spec().fm`. The step sizes, `l2` and `epochs` are
    then tuned on held-out rows.

    Args:
        factors: The length of an embedding.
        step: AdaGrad's step size for the embeddings.
        linear_step: AdaGrad's step size for the linear weights.
        l2: The L2 penalty on an embedding, applied each time that it is updated.
        spread: The standard deviation of the embeddings' random starting values.
        epochs: The number of shuffled passes in `fit`.
        rescale: Whether to standardise the columns of a matrix. Columns of 0 and 1 keep their values.
        memory_limit: The most memory that the weights may take, such as "8GB". `None` is 2GB.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        settings_: The `FactorSettings` of the fitted learner, including those that were tuned.

    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> FMClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1], [1, -1], [-1, -1]]).tolist()
    [True, False, True]
    """

    _member = "fm"
    spread: float | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class FFMClassifier(_FactorClassifier):
    """A field-aware factorization machine (Juan et al. 2016): a column has an embedding for each field.

    `X` may be a numeric matrix, or a frame with text or ids, which is encoded as `CTRClassifier` does it.
    A setting that is `None` starts from its default in `Spec().ffm`. The step sizes, `l2` and `epochs` are
    then tuned on held-out rows.

    Args:
        fields: The field of each column of a numeric matrix, as names or numbers. By default each column
            is a field, except in a matrix of more than 48 columns, where each run of one-hot columns is.
        factors: The length of an embedding.
        step: AdaGrad's step size for the embeddings.
        linear_step: AdaGrad's step size for the linear weights.
        l2: The L2 penalty on an embedding, applied each time that it is updated.
        spread: The standard deviation of the embeddings' random starting values.
        epochs: The number of shuffled passes in `fit`.
        rescale: Whether to standardise the columns of a matrix. Columns of 0 and 1 keep their values.
        memory_limit: The most memory that the weights may take, such as "8GB". `None` is 2GB.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        settings_: The `FactorSettings` of the fitted learner, including those that were tuned.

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

    It needs many rows for each id. A matrix's fields are found as `FFMClassifier` finds them by default.

    `X` may be a numeric matrix, or a frame with text or ids, which is encoded as `CTRClassifier` does it.
    A setting that is `None` starts from its default in `Spec().net`. `step`, `l2` and `epochs` are then
    tuned on held-out rows.

    Args:
        factors: The length of an embedding, which is rounded up to a multiple of 16.
        hidden: The width of the layers, which is rounded up to a multiple of 32.
        blocks: The number of gated layers.
        step: AdaGrad's step size for the embeddings.
        linear_step: AdaGrad's step size for the linear weights.
        learning_rate: Adam's step size for the layers.
        l2: The decay of every embedding for each row.
        epochs: The number of shuffled passes in `fit`.
        rescale: Whether to standardise the columns of a matrix. Columns of 0 and 1 keep their values.
        memory_limit: The most memory that the embeddings may take, such as "8GB". `None` is 2GB.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        settings_: The `NetSettings` of the fitted learner, including those that were tuned.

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
    """Bayesian probit regression (Graepel et al. 2010), which gives a credible interval for each prediction.

    `X` may be a numeric matrix, or a frame with text or ids, which is encoded as `CTRClassifier` does it.

    Args:
        variance: The variance of the prior on each weight. `None` tunes it on held-out rows.
        epochs: The number of passes in `fit`, which `None` tunes. Every pass after the first counts each
            row again, and so understates the uncertainty.
        rescale: Whether to standardise the columns of a matrix. Columns of 0 and 1 keep their values.
        memory_limit: The most memory that the weights may take, such as "8GB". `None` is 2GB.
        random_state: An integer seed or a `RandomState`. `None` is a fixed seed, so fits are reproducible.

    Attributes:
        classes_: The two labels, sorted.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a frame whose column names are all strings.
        settings_: The `ProbitSettings` of the fitted learner, including those that were tuned.

    >>> probit = ProbitClassifier().fit([[1, 0]] * 99 + [[0, 1]], [0, 1] * 50)
    >>> often_seen, seen_once = probit.uncertainty([[1, 0], [0, 1]])
    >>> bool(often_seen < seen_once)
    True
    """

    _member = "probit"
    variance: float | None = None
    epochs: int | None = 1

    def uncertainty(self, X: Any) -> Array:
        """Estimate how uncertain each predicted probability is.

        Args:
            X: The rows to score, with the columns that `fit` was given.

        Returns:
            Half the width of the 68% credible interval of each row's probability, of shape (rows,).

        Raises:
            NotFittedError: If the classifier has not been fitted.
            ValueError: If the rows cannot be read, or their columns do not match.
        """
        X = self._fitted_input(X)
        return self.core_.uncertainty(X)

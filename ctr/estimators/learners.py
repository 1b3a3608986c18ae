"""The online learners as scikit-learn classifiers."""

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
from ctr.model.spec import Spec, as_spec


class LearnerClassifier(OnlineClassifier):
    """A matrix is taken column by column; a frame with text or ids goes through the pipeline's encoder.

    A setting left at `None` starts from the default in `Spec`. Steps, `l2` and `epochs` are then
    chosen on validation rows; `settings_` has the outcome.
    """

    _member: ClassVar[str]
    rescale: bool
    memory_limit: str | None
    random_state: Any

    @property
    def settings_(self) -> LearnerSettings:
        """The settings that the fitted learner has."""
        check_is_fitted(self)
        if isinstance(self.core_, TableCore):
            return self.core_.model.spec.settings_of(self._member)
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
        spec = self._spec()
        if isinstance(X, pd.DataFrame):
            return TableCore.fit(X, target, spec, threads=1)
        name, random = self._member, np.random.default_rng(spec.seed)
        inputs, rows = (
            MatrixInputs.fit(X, target, self._fields(X), self.rescale),
            np.flatnonzero(target.weights),
        )
        inputs.table_bytes(spec)
        order = rows[learning_order(target.label[rows], spec.seed)] if streaming else random.permutation(rows)
        spec, values = spec.updated({f"{name}.epochs": 1}) if streaming else spec, inputs.values(X)
        settings = tuned(spec, inputs, values, target, order, streaming)
        core = MatrixCore(inputs, spec.kind_of(name)(settings, inputs.layout, spec.seed))
        for _ in range(settings.epochs):
            core.fit_epoch(values, order, target)
            order = random.permutation(rows)
        return core

    def _fields(self, X: Any) -> Array | None:
        return None

    def _spec(self) -> Spec:
        if not isinstance(self.rescale, bool | np.bool_):
            raise SettingError(f"rescale must be True or False, not {self.rescale!r}")
        given = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        own = {name: value for name, value in given.items() if hasattr(MEMBERS[self._member].defaults, name)}
        limit = {} if self.memory_limit is None else {"memory": self.memory_limit}
        return as_spec(
            {"members": [self._member], self._member: own, **limit, **seed_setting(self.random_state)}
        )


class FTRLClassifier(LearnerClassifier):
    """Logistic regression by FTRL-Proximal (McMahan et al. 2013).

    Args:
        alpha, beta: A weight's rate is alpha / (beta + the root of its summed squared gradients).
        l1, l2: Penalties on the summed loss. L1 leaves weights at exactly zero.
        epochs: Shuffled passes in `fit`.
        rescale: Bring a matrix's columns to one scale. One-hot columns keep theirs.
        memory_limit: The most that the tables may take, such as "8GB".
        random_state: The seed. `None` is a fixed one.

    >>> X = np.random.default_rng(0).normal([40, 50_000], [10, 20_000], (500, 2))
    >>> ftrl = FTRLClassifier().fit(X, np.where(X[:, 0] > 45, "old", "young"))
    >>> ftrl.predict([[30, 9000], [60, 9000]]).tolist()
    ['young', 'old']
    """

    _member = "ftrl"

    def __init__(
        self,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        epochs: int | None = None,
        rescale: bool = True,
        memory_limit: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.beta = beta
        self.l1 = l1
        self.l2 = l2
        self.epochs = epochs
        self.rescale = rescale
        self.memory_limit = memory_limit
        self.random_state = random_state

    @property
    def coef_(self) -> Array:
        """Shape (1, columns): the weights in the units of a fitted matrix's columns."""
        check_is_fitted(self)
        if not isinstance(self.core_, MatrixCore):
            raise AttributeError("coef_ is for numeric matrices; this frame's columns were encoded")
        scaling, weights = self.core_.inputs.scaling, np.array(self.core_.learner.slot_weights(), np.float64)
        weights = weights * scaling.shrink / scaling.spread if scaling else weights
        return weights[None]

    @property
    def intercept_(self) -> Array:
        coef, inputs = self.coef_, self.core_.inputs
        at_centre = inputs.layout.base_logit + float(self.core_.learner.intercept[0, 0])
        return at_centre - (coef @ inputs.scaling.centre if inputs.scaling else np.zeros(1))


class FMClassifier(LearnerClassifier):
    """A factorization machine (Rendle 2010): each pair of columns interacts through their factors.

    Args:
        factors: The length of each column's vector.
        step, linear_step: AdaGrad's steps for the factors and for the linear weights.
        l2: The factors' decay at each update.
        spread: The deviation of the factors at the start.
        epochs, rescale, memory_limit, random_state: As for `FTRLClassifier`.

    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> FMClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1], [1, -1], [-1, -1]]).tolist()
    [True, False, True]
    """

    _member = "fm"

    def __init__(
        self,
        *,
        factors: int | None = None,
        step: float | None = None,
        linear_step: float | None = None,
        l2: float | None = None,
        spread: float | None = None,
        epochs: int | None = None,
        rescale: bool = True,
        memory_limit: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.factors = factors
        self.step = step
        self.linear_step = linear_step
        self.l2 = l2
        self.spread = spread
        self.epochs = epochs
        self.rescale = rescale
        self.memory_limit = memory_limit
        self.random_state = random_state


class FFMClassifier(LearnerClassifier):
    """A field-aware factorization machine (Juan et al. 2016): a column has factors for each field.

    Args:
        fields: For a numeric matrix, each column's field, by any names. By default a frame's columns are
            the fields, as are those of a narrow matrix; in a wide one, each run of one-hot columns is.
        The rest: As for `FMClassifier`.

    >>> X = np.tile([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]], (100, 1))
    >>> ffm = FFMClassifier(fields=["user", "user", "ad", "ad"]).fit(X, [1, 0, 0, 1] * 100)
    >>> ffm.predict(X[:4]).tolist()
    [1, 0, 0, 1]
    """

    _member = "ffm"

    def __init__(
        self,
        *,
        fields: Any = None,
        factors: int | None = None,
        step: float | None = None,
        linear_step: float | None = None,
        l2: float | None = None,
        spread: float | None = None,
        epochs: int | None = None,
        rescale: bool = True,
        memory_limit: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.fields = fields
        self.factors = factors
        self.step = step
        self.linear_step = linear_step
        self.l2 = l2
        self.spread = spread
        self.epochs = epochs
        self.rescale = rescale
        self.memory_limit = memory_limit
        self.random_state = random_state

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


class NetClassifier(LearnerClassifier):
    """A linear model plus a small network over the embeddings of a row's fields, in the manner of DCN.

    It needs many rows for each id. A matrix's fields are found as for `FFMClassifier`.

    Args:
        factors, hidden, blocks: The length of an embedding, and the width and number of the gated layers.
        step, linear_step: AdaGrad's steps for the embeddings and for the linear weights.
        learning_rate: Adam's, for the layers.
        l2: The decay of every embedding for each row.
        epochs, rescale, memory_limit, random_state: As for `FTRLClassifier`.

    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> NetClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1], [1, -1], [-1, -1]]).tolist()
    [True, False, True]
    """

    _member = "net"

    def __init__(
        self,
        *,
        factors: int | None = None,
        hidden: int | None = None,
        blocks: int | None = None,
        step: float | None = None,
        linear_step: float | None = None,
        learning_rate: float | None = None,
        l2: float | None = None,
        epochs: int | None = None,
        rescale: bool = True,
        memory_limit: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.factors = factors
        self.hidden = hidden
        self.blocks = blocks
        self.step = step
        self.linear_step = linear_step
        self.learning_rate = learning_rate
        self.l2 = l2
        self.epochs = epochs
        self.rescale = rescale
        self.memory_limit = memory_limit
        self.random_state = random_state

    def _fields(self, X: Any) -> Array:
        return fields_of(X, None)


class ProbitClassifier(LearnerClassifier):
    """Bayesian probit regression (Graepel et al. 2010), which knows how sure it is of each prediction.

    Args:
        variance: The prior variance of each weight.
        epochs: Passes in `fit`. More than one counts each row again, and so understates the uncertainty.
        rescale, memory_limit, random_state: As for `FTRLClassifier`.

    >>> probit = ProbitClassifier().fit([[1, 0]] * 99 + [[0, 1]], [0, 1] * 50)
    >>> often_seen, seen_once = probit.uncertainty([[1, 0], [0, 1]])
    >>> bool(often_seen < seen_once)
    True
    """

    _member = "probit"

    def __init__(
        self,
        *,
        variance: float | None = None,
        epochs: int | None = 1,
        rescale: bool = True,
        memory_limit: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.variance = variance
        self.epochs = epochs
        self.rescale = rescale
        self.memory_limit = memory_limit
        self.random_state = random_state

    def uncertainty(self, X: Any) -> Array:
        """For each row, half the width of the central 68% credible interval of its probability."""
        X = self._fitted_input(X)
        return self.core_.uncertainty(X)

"""The stacker: a non-negative blend of members' logits, which also calibrates them.

    logit = base + intercept + sum of weight * (member's logit - base)

With every weight at 0 it predicts the base rate, so useless members can be left out altogether.
"""

import math

import numpy as np

from ctr._core.jit import kernel
from ctr._core.newton import minimum_above
from ctr._core.state import State, checked
from ctr.dataset.rows import Array
from ctr.metrics.entropy import logit_losses

# The precisions of the Gaussian prior on the coefficients.
_EQUAL = 30.0  # of each weight about the mean weight
_SUM = 2.0  # of the weights' sum about 1
_INTERCEPT = 2000.0  # about 0; a free intercept only learns the noise in the held-out rows' click rate
# In a stream the true coefficients are taken to drift. Each row adds this much variance per unit of
# p (1 - p), until a coefficient's variance reaches the cap.
_DRIFT_VARIANCE = 1e-7
_MOST_VARIANCE = 0.05
LOGIT_LIMIT = 30.0
"""Logits are clipped to plus or minus this."""
# The smoothed AUC replaces each pair's step function with a sigmoid of this width in logits.
_SOFTNESS = 0.1
# The number of random (click, non-click) pairs that it is measured on.
_PAIRS = 200_000
_NOTHING = np.empty(0)
_NO_KNOTS = np.empty((2, 0))


class Stacker:
    """Blends the members' logits into one.

    It is fitted on the logits of rows that no member had learned from. In a stream, a Kalman filter goes on
    adjusting it.

    Attributes:
        base: The logit of the base rate.
        coefficients: Each member's weight, then the intercept.
        covariance: The posterior covariance of the coefficients, which sets the Kalman filter's step.
    """

    def __init__(self, base: float, coefficients: Array, covariance: Array) -> None:
        self.base = base
        self.coefficients = coefficients
        self.covariance = covariance

    @staticmethod
    def equal(members: int, base: float) -> "Stacker":
        """Return a stacker that takes the mean of the members' logits."""
        return Stacker(base, np.append(np.full(members, 1 / members), 0), np.eye(members + 1) / _EQUAL)

    @staticmethod
    def fit(
        logits: Array, label: Array, weight: Array, base: float, start: "Stacker | None" = None
    ) -> "Stacker":
        """Return the maximum a posteriori blend of `logits`, which has shape (rows, members).

        The optimiser begins from the coefficients of `start`, if that is given.
        """
        members = logits.shape[1]
        inputs = np.ones((members + 1, len(logits)))
        inputs[:members] = np.clip(logits.T, -LOGIT_LIMIT, LOGIT_LIMIT) - base
        prior = np.zeros((members + 1, members + 1))
        prior[:members, :members] = _EQUAL * (np.eye(members) - 1 / members) + _SUM
        prior[-1, -1] = _INTERCEPT
        centre = Stacker.equal(members, base).coefficients

        # einsum, because BLAS may round differently for each number of threads
        def loss(coefficients: Array) -> float:
            deviation = coefficients - centre
            z = base + np.einsum("i,ij", coefficients, inputs)
            return (weight * logit_losses(label, z)).sum() + deviation @ prior @ deviation / 2

        def gradient_and_hessian(coefficients: Array) -> tuple[Array, Array]:
            p = sigmoid(base + np.einsum("i,ij", coefficients, inputs))
            gradient = np.einsum("ij,j", inputs, weight * (p - label)) + prior @ (coefficients - centre)
            return gradient, np.einsum("ik,jk", inputs * (weight * p * (1 - p)), inputs) + prior

        lowest = np.append(np.zeros(members), -np.inf)
        fitted = minimum_above(lowest, start.coefficients if start else centre, loss, gradient_and_hessian)
        return Stacker(base, fitted, np.linalg.inv(gradient_and_hessian(fitted)[1]))

    @staticmethod
    def fit_for_auc(logits: Array, label: Array, weight: Array, base: float) -> "Stacker":
        """Return the blend that maximises a smoothed AUC, rescaled so that it is calibrated."""
        from scipy.optimize import minimize

        for_log_loss = Stacker.fit(logits, label, weight, base)
        class_weights = [weight * label, weight * (1 - label)]
        if not (for_log_loss.weights.any() and all(mass.any() for mass in class_weights)):
            return for_log_loss
        random = np.random.default_rng(0)
        clicks, others = (
            random.choice(len(label), _PAIRS, p=mass / mass.sum(dtype=float)) for mass in class_weights
        )
        gaps = (logits[clicks] - logits[others]) / _SOFTNESS
        centre = for_log_loss.weights / for_log_loss.weights.sum()
        # This factor puts AUC on about the scale of a log likelihood, so that the same prior applies.
        evidence = 2 * min(map(np.count_nonzero, class_weights))

        def loss_and_gradient(weights: Array) -> tuple[float, Array]:
            shares = weights / weights.sum()
            misordered = sigmoid(-np.einsum("ij,j", gaps, shares))
            loss = evidence * misordered.mean() + _EQUAL * np.square(shares - centre).sum() / 2
            auc_gradient = evidence * np.einsum("i,ij", misordered * (1 - misordered), gaps) / _PAIRS
            by_shares = _EQUAL * (shares - centre) - auc_gradient
            return loss, (by_shares - by_shares @ shares) / weights.sum()

        fitted = minimize(
            loss_and_gradient, centre, jac=True, method="L-BFGS-B", bounds=[(1e-9, None)] * len(centre)
        ).x
        shares = fitted / fitted.sum()
        blended = np.einsum("ij,j", logits, shares)
        scale, intercept = Stacker.fit(blended[:, None], label, weight, base).coefficients
        return Stacker(base, np.append(scale * shares, intercept), for_log_loss.covariance)

    @property
    def weights(self) -> Array:
        return self.coefficients[:-1]

    def predict(self, logits: Array) -> Array:
        """Return each row's blended logit, from `logits` of shape (rows, members)."""
        return self._run(logits, _NOTHING, _NOTHING, _NO_KNOTS)

    def learn(self, logits: Array, label: Array, weight: Array, calibration: Array | None = None) -> Array:
        """Learn from each row in turn, and return the blend from before each update.

        If the knots of a `calibration` will be applied to the blend, errors are measured after them;
        otherwise the stacker would learn the same correction a second time.
        """
        knots = _NO_KNOTS if calibration is None else np.ascontiguousarray(calibration)
        return self._run(logits, label.astype(np.float64), weight.astype(np.float64), knots)

    def state(self) -> State:
        return {
            "base": np.array([self.base]),
            "coefficients": self.coefficients,
            "covariance": self.covariance,
        }

    @staticmethod
    def from_state(state: State, members: int) -> "Stacker":
        size = members + 1
        return Stacker(
            float(checked(state, "base", np.float64, 1)[0]),
            checked(state, "coefficients", np.float64, size),
            checked(state, "covariance", np.float64, size, size),
        )

    def _run(self, logits: Array, label: Array, weight: Array, knots: Array) -> Array:
        blended = np.empty(len(logits))
        scratch = np.empty((2, len(self.coefficients)))
        _blend(logits, label, weight, knots, self.base, self.coefficients, self.covariance, scratch, blended)
        return blended


def sigmoid(logits: Array) -> Array:
    """Convert logits to probabilities that lie strictly between 0 and 1."""
    return 1 / (1 + np.exp(np.minimum(np.maximum(-logits, -LOGIT_LIMIT), LOGIT_LIMIT)))


@kernel
def _interpolate(knots: Array, z: float) -> float:
    """Evaluate at `z` the piecewise linear function through `knots`, extending its end segments."""
    low, high = 0, knots.shape[1] - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[0, middle] <= z else (low, middle)
    share = (z - knots[0, low]) / (knots[0, high] - knots[0, low])
    return knots[1, low] + share * (knots[1, high] - knots[1, low])


@kernel
def _blend(
    logits: Array, label: Array, weight: Array, knots: Array, base: float, coefficients: Array,
    covariance: Array, scratch: Array, blended: Array,
) -> None:  # fmt: skip
    """Write each row's blend to `blended` and, unless `label` is empty, take a Kalman filter step.

    Legend: x the row's inputs, which are its members' logits less `base`, then 1 for the intercept;
    z its blended logit; p its probability.
    """
    size = len(coefficients)
    x = scratch[0]
    gain = scratch[1]
    for row in range(len(logits)):
        z = base
        for i in range(size):
            x[i] = min(max(logits[row, i], -LOGIT_LIMIT), LOGIT_LIMIT) - base if i < size - 1 else 1.0
            z += coefficients[i] * x[i]
        blended[row] = z
        if len(label) == 0:
            continue
        z = _interpolate(knots, z) if knots.shape[1] > 1 else z
        p = 1 / (1 + math.exp(min(-z, LOGIT_LIMIT)))
        error = weight[row] * (label[row] - p)
        hessian = weight[row] * p * (1 - p)
        logit_variance = 0.0
        for i in range(size):
            covariance[i, i] += min(_DRIFT_VARIANCE * hessian, max(_MOST_VARIANCE - covariance[i, i], 0.0))
            gain[i] = 0
            for j in range(size):
                gain[i] += covariance[i, j] * x[j]
            logit_variance += x[i] * gain[i]
        # A confident miss has little curvature, so its error also damps the step.
        damping = 1 + max(hessian, abs(error)) * logit_variance
        for i in range(size):
            coefficients[i] += gain[i] * error / damping
            for j in range(size):
                covariance[i, j] -= gain[i] * gain[j] * (hessian / (1 + hessian * logit_variance))
        # Move a negative weight back to 0 along its covariance with the others. Clipping alone would keep
        # the matching rise of correlated weights, and their sum would creep up.
        for _ in range(2):
            for i in range(size - 1):
                if coefficients[i] < 0 < covariance[i, i]:
                    pull = coefficients[i] / covariance[i, i]
                    for j in range(size):
                        coefficients[j] -= pull * covariance[i, j]
        for i in range(size - 1):
            coefficients[i] = max(coefficients[i], 0.0)

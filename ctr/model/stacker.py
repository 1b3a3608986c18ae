"""The stacker: a non-negative blend of members' logits, which also calibrates them.

    logit = base + intercept + sum of weight * (member's logit - base)

With every weight at 0 it predicts the base rate, so useless members can be left out altogether.
"""

import math

import numpy as np

from ctr._core.jit import kernel
from ctr._core.state import State, checked
from ctr.dataset.rows import Array

# Precisions of the Gaussian prior: of each weight about the mean weight, of their sum about 1, and of the
# intercept about 0. A free intercept only learns the noise in the held-out rows' click rate.
_EQUAL, _SUM, _INTERCEPT = 30.0, 2.0, 2000.0
# How fast the true coefficients are taken to wander in a stream: variance per unit of p (1 - p).
_WANDER = 1e-7
_MOST_VARIANCE = 0.05
LIMIT = 30.0
# AUC is smoothed to a sigmoid of this width in logits, over this many random pairs of rows.
_SOFTNESS, _PAIRS = 0.1, 200_000
_NOTHING, _NO_KNOTS = np.empty(0), np.empty((2, 0))


class Stacker:
    """Fitted on logits of rows that no member had learned from; in a stream, a Kalman filter."""

    def __init__(self, base: float, coefficients: Array, covariance: Array) -> None:
        self.base = base
        self.coefficients = coefficients  # the weights, then the intercept
        self.covariance = covariance

    @staticmethod
    def equal(members: int, base: float) -> "Stacker":
        """The mean of the members' logits."""
        return Stacker(base, np.append(np.full(members, 1 / members), 0), np.eye(members + 1) / _EQUAL)

    @staticmethod
    def fit(
        logits: Array, label: Array, weight: Array, base: float, start: "Stacker | None" = None
    ) -> "Stacker":
        """The most probable blend of `logits`, of shape (rows, members)."""
        from scipy.optimize import minimize

        members = logits.shape[1]
        inputs = np.column_stack((np.clip(logits, -LIMIT, LIMIT) - base, np.ones(len(logits))))
        prior = np.zeros((members + 1, members + 1))
        prior[:members, :members] = _EQUAL * (np.eye(members) - 1 / members) + _SUM
        prior[-1, -1] = _INTERCEPT
        centre = Stacker.equal(members, base).coefficients

        # einsum, because BLAS may round differently for each number of threads
        def loss_and_gradient(at: Array) -> tuple[float, Array]:
            z, pull = base + np.einsum("ij,j", inputs, at), prior @ (at - centre)
            loss = (weight * (np.logaddexp(0, z) - label * z)).sum() + (at - centre) @ pull / 2
            return loss, np.einsum("i,ij", weight * (sigmoid(z) - label), inputs) + pull

        found = minimize(
            loss_and_gradient,
            start.coefficients if start else centre,
            jac=True,
            method="L-BFGS-B",
            bounds=[(0, None)] * members + [(None, None)],
            options={"ftol": 1e-12},
        ).x
        p = sigmoid(base + np.einsum("ij,j", inputs, found))
        hessian = np.einsum("ij,ik", inputs * (weight * p * (1 - p))[:, None], inputs) + prior
        return Stacker(base, found, np.linalg.inv(hessian))

    @staticmethod
    def fit_for_auc(logits: Array, label: Array, weight: Array, base: float) -> "Stacker":
        """The blend that best orders a click above another row, scaled to be calibrated."""
        from scipy.optimize import minimize

        likely, random = Stacker.fit(logits, label, weight, base), np.random.default_rng(0)
        masses = [weight * label, weight * (1 - label)]
        if not (likely.weights.any() and all(mass.any() for mass in masses)):
            return likely
        clicks, others = (
            random.choice(len(label), _PAIRS, p=mass / mass.sum(dtype=float)) for mass in masses
        )
        gaps, centre = (logits[clicks] - logits[others]) / _SOFTNESS, likely.weights / likely.weights.sum()
        evidence = 2 * min(map(np.count_nonzero, masses))  # puts AUC on about the scale of a log likelihood

        def loss_and_gradient(at: Array) -> tuple[float, Array]:
            shares = at / at.sum()
            wrong = sigmoid(-np.einsum("ij,j", gaps, shares))
            loss = evidence * wrong.mean() + _EQUAL * np.square(shares - centre).sum() / 2
            by_shares = (
                _EQUAL * (shares - centre) - evidence * np.einsum("i,ij", wrong * (1 - wrong), gaps) / _PAIRS
            )
            return loss, (by_shares - by_shares @ shares) / at.sum()

        found = minimize(
            loss_and_gradient, centre, jac=True, method="L-BFGS-B", bounds=[(1e-9, None)] * len(centre)
        ).x
        shares = found / found.sum()
        scale, intercept = Stacker.fit(
            np.einsum("ij,j", logits, shares)[:, None], label, weight, base
        ).coefficients
        return Stacker(base, np.append(scale * shares, intercept), likely.covariance)

    @property
    def weights(self) -> Array:
        return self.coefficients[:-1]

    def predict(self, logits: Array) -> Array:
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
        blended, scratch = np.empty(len(logits)), np.empty((2, len(self.coefficients)))
        _blend(logits, label, weight, knots, self.base, self.coefficients, self.covariance, scratch, blended)
        return blended


def sigmoid(logits: Array) -> Array:
    """Probabilities strictly between 0 and 1."""
    return 1 / (1 + np.exp(np.minimum(np.maximum(-logits, -LIMIT), LIMIT)))


@kernel
def _through(knots: Array, z: float) -> float:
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
    size, x, gain = len(coefficients), scratch[0], scratch[1]
    for row in range(len(logits)):
        z = base
        for i in range(size):
            x[i] = min(max(logits[row, i], -LIMIT), LIMIT) - base if i < size - 1 else 1.0
            z += coefficients[i] * x[i]
        blended[row] = z
        if len(label) == 0:
            continue
        z = _through(knots, z) if knots.shape[1] > 1 else z
        p = 1 / (1 + math.exp(min(-z, LIMIT)))
        error, hessian = weight[row] * (label[row] - p), weight[row] * p * (1 - p)
        spread = 0.0
        for i in range(size):
            covariance[i, i] += min(_WANDER * hessian, max(_MOST_VARIANCE - covariance[i, i], 0.0))
            gain[i] = 0
            for j in range(size):
                gain[i] += covariance[i, j] * x[j]
            spread += x[i] * gain[i]
        # A confident miss has little curvature, so its error also damps the step.
        damping = 1 + max(hessian, abs(error)) * spread
        for i in range(size):
            coefficients[i] += gain[i] * error / damping
            for j in range(size):
                covariance[i, j] -= gain[i] * gain[j] * (hessian / (1 + hessian * spread))
        # Clipping at 0 alone would keep the rise of correlated weights, and their sum would creep up.
        for _ in range(2):
            for i in range(size - 1):
                if coefficients[i] < 0 < covariance[i, i]:
                    pull = coefficients[i] / covariance[i, i]
                    for j in range(size):
                        coefficients[j] -= pull * covariance[i, j]
        for i in range(size - 1):
            coefficients[i] = max(coefficients[i], 0.0)

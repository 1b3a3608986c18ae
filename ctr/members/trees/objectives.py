"""The losses that LightGBM lacks. Each maps the rows' scores to gradients and second derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctr._core.jit import kernel
from ctr.members.trees.forest import Link

# Keeps the start finite when a class has no rows.
_LEAST_SHARE = 1e-9
# Caps the weight that AdaBoost gives one row, so that it stays within float32.
_MOST_EXPONENT = 30.0


@dataclass(frozen=True)
class Loss:
    """`derivatives` takes and gives arrays of (rows, outputs). Its scores do not include `start`."""

    derivatives: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    start: np.ndarray
    link: Link


def bagging(targets: np.ndarray, weight: np.ndarray, link: Link) -> Loss:
    """Every tree fits the targets themselves by least squares, which for classes is the Gini criterion."""
    start = np.average(targets, 0, weight)
    curvature = np.broadcast_to(weight[:, None], targets.shape).astype(np.float32)
    gradient = ((start - targets) * curvature).astype(np.float32)
    return Loss(lambda scores: (gradient, curvature), start, link)


def exponential(targets: np.ndarray, weight: np.ndarray) -> Loss:
    """Gentle AdaBoost (Friedman, Hastie and Tibshirani 2000), scaled so that scores are logits.

    Several classes take the exponential loss of Zhu et al. 2009.
    """
    classes = max(targets.shape[1], 2)
    code = targets - 1 / classes
    shares = np.average(targets, 0, weight).clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    single = targets.shape[1] == 1
    start = np.log(shares / (1 - shares) if single else shares)
    # The classes' trees step at once, so each takes its whole row of the Hessian as its curvature.
    curvature = np.abs(code) * np.abs(code).sum(1, keepdims=True)

    def of_rates(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        half = np.exp(np.clip((start + scores) / 2, -_MOST_EXPONENT, _MOST_EXPONENT))
        clicks, others = weight[:, None] * targets / half, weight[:, None] * (1 - targets) * half
        return (others - clicks) / 2, (others + clicks) / 4

    if single and (targets % 1).any():
        return Loss(of_rates, start, Link.SIGMOID)

    def derivatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margin = (code * (start + scores)).sum(1)
        emphasis = (weight * np.exp(np.minimum(-margin, _MOST_EXPONENT)))[:, None]
        return -code * emphasis, curvature * emphasis

    return Loss(derivatives, start, Link.SIGMOID if single else Link.SOFTMAX)


def gbrank(grades: np.ndarray, weight: np.ndarray, sizes: np.ndarray) -> Loss:
    """The squared hinge of Zheng et al. 2007: a row should lead a worse one by their difference in grade."""
    offsets = np.append(0, sizes.cumsum())

    def derivatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, curvature = np.zeros((2, len(grades)))
        _add_pairs(grades, grades - scores[:, 0], weight, offsets, gradient, curvature)
        return gradient[:, None], curvature[:, None]

    return Loss(derivatives, np.zeros(1), Link.NONE)


@kernel
def _add_pairs(
    grades: np.ndarray,
    residuals: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
) -> None:
    for query in range(len(offsets) - 1):
        for better in range(offsets[query], offsets[query + 1]):
            for worse in range(offsets[query], offsets[query + 1]):
                shortfall = residuals[better] - residuals[worse]
                if grades[better] > grades[worse] and shortfall > 0:
                    pair = np.sqrt(weight[better] * weight[worse])
                    gradient[better] -= pair * shortfall
                    gradient[worse] += pair * shortfall
                    # Both rows move, so each closes half of the gap.
                    curvature[better] += 2 * pair
                    curvature[worse] += 2 * pair

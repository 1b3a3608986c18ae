"""The losses that we give LightGBM: log loss, and those of a random forest, AdaBoost and GBRank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import offsets_of
from ctr.members.trees.forest import Link

# Keeps the start finite when a class has no rows.
_LEAST_SHARE = 1e-9
# Caps the weight that AdaBoost gives one row, so that it stays within float32.
_MOST_EXPONENT = 30.0


@dataclass(frozen=True)
class Loss:
    """A custom objective for LightGBM.

    Attributes:
        derivatives: Maps the rows' scores, which do not include `start`, to the loss's first and second
            derivatives. All three arrays have shape (rows, outputs).
        start: Each output's score before any tree.
        link: What the scores mean.
        sums_exactly: Whether any sum of the derivatives is the same in whatever order it is taken.
    """

    derivatives: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    start: np.ndarray
    link: Link
    sums_exactly: bool = False


def logistic(label: np.ndarray, weight: np.ndarray) -> Loss:
    """Return log loss, for labels or click rates.

    LightGBM has this loss too, but does not round its derivatives so that they sum exactly. With that, the
    threads can share out the rows, which is up to three times as quick as sharing out the columns.
    """
    rate = np.clip(np.average(label, weights=weight), _LEAST_SHARE, 1 - _LEAST_SHARE)
    start = np.log([rate / (1 - rate)])
    beyond_any_sum = 4 * weight.sum()
    gradient, curvature = np.empty((2, len(label), 1), np.float32)

    def derivatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(over="ignore"):
            odds_against = np.exp(-start - scores[:, 0])
        _logistic_derivatives(odds_against, label, weight, beyond_any_sum, gradient[:, 0], curvature[:, 0])
        return gradient, curvature

    return Loss(derivatives, start, Link.SIGMOID, sums_exactly=True)


def bagging(targets: np.ndarray, weight: np.ndarray, link: Link) -> Loss:
    """Return a random forest's loss, whose derivatives ignore the scores so far.

    Every tree thus fits the targets themselves by least squares, which for classes is the Gini criterion.
    """
    start = np.average(targets, 0, weight)
    curvature = np.broadcast_to(weight[:, None], targets.shape).astype(np.float32)
    gradient = ((start - targets) * curvature).astype(np.float32)
    return Loss(lambda scores: (gradient, curvature), start, link)


def exponential(targets: np.ndarray, weight: np.ndarray) -> Loss:
    """Return the loss of Gentle AdaBoost (Friedman, Hastie and Tibshirani 2000), scaled to give logits.

    With several classes it is the exponential loss of Zhu et al. 2009.
    """
    classes = max(targets.shape[1], 2)
    centred_targets = targets - 1 / classes
    shares = np.average(targets, 0, weight).clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    is_binary = targets.shape[1] == 1
    start = np.log(shares / (1 - shares) if is_binary else shares)
    # The classes' trees step at once, so each takes its whole row of the Hessian as its curvature.
    curvature = np.abs(centred_targets) * np.abs(centred_targets).sum(1, keepdims=True)

    def derivatives_for_rates(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        root_odds = np.exp(np.clip((start + scores) / 2, -_MOST_EXPONENT, _MOST_EXPONENT))
        # A row whose label is a click rate counts partly as a click and partly as a non-click.
        clicks = weight[:, None] * targets / root_odds
        others = weight[:, None] * (1 - targets) * root_odds
        return (others - clicks) / 2, (others + clicks) / 4

    if is_binary and (targets % 1).any():
        return Loss(derivatives_for_rates, start, Link.SIGMOID)

    def derivatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margin = (centred_targets * (start + scores)).sum(1)
        row_weight = (weight * np.exp(np.minimum(-margin, _MOST_EXPONENT)))[:, None]
        return -centred_targets * row_weight, curvature * row_weight

    return Loss(derivatives, start, Link.SIGMOID if is_binary else Link.SOFTMAX)


def gbrank(grades: np.ndarray, weight: np.ndarray, sizes: np.ndarray) -> Loss:
    """Return the pairwise squared hinge loss of Zheng et al. 2007.

    Within a group, a row's score should exceed that of a worse row by their difference in grade.
    """
    offsets = offsets_of(sizes)

    def derivatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, curvature = np.zeros((2, len(grades)))
        _add_pairs(grades, grades - scores[:, 0], weight, offsets, gradient, curvature)
        return gradient[:, None], curvature[:, None]

    return Loss(derivatives, np.zeros(1), Link.NONE)


@kernel
def _logistic_derivatives(
    odds_against: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray,
    large: float,
    gradient: np.ndarray,
    curvature: np.ndarray,
) -> None:
    """Write the derivatives. Adding `large` and taking it away drops the bits that a sum could not hold."""
    for row in range(len(label)):
        probability = 1 / (1 + odds_against[row])
        gradient[row] = weight[row] * (probability - label[row]) + large - large
        curvature[row] = weight[row] * probability * (1 - probability) + large - large


@kernel
def _add_pairs(
    grades: np.ndarray,
    residuals: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
) -> None:
    """Add the derivatives of every pair whose better row does not yet lead by enough."""
    for query in range(len(offsets) - 1):
        for better in range(offsets[query], offsets[query + 1]):
            for worse in range(offsets[query], offsets[query + 1]):
                shortfall = residuals[better] - residuals[worse]
                if grades[better] > grades[worse] and shortfall > 0:
                    pair_weight = np.sqrt(weight[better] * weight[worse])
                    gradient[better] -= pair_weight * shortfall
                    gradient[worse] += pair_weight * shortfall
                    # Both rows move, so each closes half of the gap.
                    curvature[better] += 2 * pair_weight
                    curvature[worse] += 2 * pair_weight

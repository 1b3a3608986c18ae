"""The public functions for NDCG, MRR and grouped AUC, which check their input and return one number."""

from numpy.typing import ArrayLike

from ctr.evaluation import inputs
from ctr.metrics.grouped import DEFAULT_K, statistics
from ctr.metrics.outcomes import Outcomes

_MAX_GRADE = 100


def ndcg(
    relevance: ArrayLike,
    scores: ArrayLike,
    groups: ArrayLike,
    k: int = DEFAULT_K,
    weight: ArrayLike | None = None,
) -> float:
    """Return the mean normalized discounted cumulative gain of the top `k` rows of each group.

    A row's gain is `2 ** relevance - 1`. Tied scores count as the mean over all their orders.

    Args:
        relevance: Each row's grade, from 0 to 100. A row is relevant if its grade is above 0.
        scores: Finite numbers that rank the rows, highest first.
        groups: Each row's user, request or query. A row with a missing value is a group by itself.
        k: How many rows at the top of each group count.
        weight: Each row's weight. Rows of weight 0 are left out, and a group is weighted by the mean weight
            of its other rows.

    Returns:
        The mean over the groups that have a relevant row, or NaN if none has.

    Raises:
        DataError: If the arrays are empty, differ in length or hold a bad value.
        SettingError: If `k` is not a whole number of at least 1.

    >>> round(ndcg([0, 1, 2, 0], [0.9, 0.1, 0.8, 0.3], ["a", "a", "b", "b"]), 3)
    0.815
    """
    return _grouped_metric("ndcg", relevance, scores, groups, weight, k)


def mrr(relevance: ArrayLike, scores: ArrayLike, groups: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the mean reciprocal rank of each group's first relevant row.

    Tied scores count as the mean over all their orders.

    Args:
        relevance: Each row's grade, from 0 to 100. A row is relevant if its grade is above 0.
        scores: Finite numbers that rank the rows, highest first.
        groups: Each row's user, request or query. A row with a missing value is a group by itself.
        weight: Each row's weight. Rows of weight 0 are left out, and a group is weighted by the mean weight
            of its other rows.

    Returns:
        The mean over the groups that have a relevant row, or NaN if none has.

    Raises:
        DataError: If the arrays are empty, differ in length or hold a bad value.

    >>> mrr([0, 1, 2, 0], [0.9, 0.1, 0.8, 0.3], ["a", "a", "b", "b"])
    0.75
    """
    return _grouped_metric("mrr", relevance, scores, groups, weight)


def grouped_auc(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike, weight: ArrayLike | None = None
) -> float:
    """Return the mean of the AUCs within groups, with each group weighted by the total weight of its rows.

    Args:
        labels: Each row's label or grade, from 0 to 100. A row is positive if this is above 0.
        scores: Finite numbers that rank the rows, highest first.
        groups: Each row's user, request or query. A row with a missing value is a group by itself.
        weight: Each row's weight, 1 by default.

    Returns:
        The mean over the groups that have both classes, or NaN if none has.

    Raises:
        DataError: If the arrays are empty, differ in length or hold a bad value.
    """
    return _grouped_metric("grouped_auc", labels, scores, groups, weight)


def _grouped_metric(
    name: str,
    relevance: ArrayLike,
    scores: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike | None,
    k: int = DEFAULT_K,
) -> float:
    grade = inputs.numbers(relevance, "relevance", rows=None, low=0, high=_MAX_GRADE)
    score = inputs.numbers(scores, "scores", len(grade))
    group = inputs.id_codes(groups, "groups", len(grade))
    weights = inputs.weights(weight, len(grade))
    kept = slice(None) if weights is None else weights > 0
    outcomes = Outcomes(grade[kept], None if weights is None else weights[kept])
    return statistics(outcomes, score[kept], group[kept], k)[name].value

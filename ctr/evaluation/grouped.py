"""NDCG, MRR and grouped AUC of users' arrays, which are checked first."""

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
    """Mean NDCG@k, with gain 2 ** relevance - 1, over the groups that have a relevant row.

    Scores are any finite numbers. A group weighs the mean of its rows' weights.

    >>> round(ndcg([0, 1, 2, 0], [0.9, 0.1, 0.8, 0.3], ["a", "a", "b", "b"]), 3)
    0.815
    """
    return _point("ndcg", relevance, scores, groups, weight, k)


def mrr(relevance: ArrayLike, scores: ArrayLike, groups: ArrayLike, weight: ArrayLike | None = None) -> float:
    """The mean reciprocal rank of each group's first relevant row, over the groups that have one.

    >>> mrr([0, 1, 2, 0], [0.9, 0.1, 0.8, 0.3], ["a", "a", "b", "b"])
    0.75
    """
    return _point("mrr", relevance, scores, groups, weight)


def grouped_auc(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike, weight: ArrayLike | None = None
) -> float:
    """The mean AUC of the groups that have both classes, each weighted by its rows."""
    return _point("grouped_auc", labels, scores, groups, weight)


def _point(
    name: str,
    relevance: ArrayLike,
    scores: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike | None,
    k: int = DEFAULT_K,
) -> float:
    grade = inputs.numbers(relevance, "relevance", None, 0, _MAX_GRADE)
    score = inputs.numbers(scores, "scores", len(grade))
    group, weights = inputs.identities(groups, "groups", len(grade)), inputs.weights(weight, len(grade))
    kept = slice(None) if weights is None else weights > 0
    sample = Outcomes(grade[kept], None if weights is None else weights[kept])
    return statistics(sample, score[kept], group[kept], k)[name].value

"""Ranking metrics within groups, such as a user's impressions or one request's candidates.

Each metric is averaged over every possible order of tied scores, so the order of the rows never matters.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from ctr.errors import SettingError
from ctr.metrics.estimates import MIN_POSITIVES
from ctr.metrics.intervals import Statistic, mean_of
from ctr.metrics.outcomes import CHUNK, Outcomes
from ctr.metrics.ranking import run_starts

DEFAULT_K = 10


class _GroupOutcomes(Outcomes):
    """Outcomes with one row for each group, for averaging over groups. The labels are not used."""

    @property
    def too_few(self) -> bool:
        return self.units < MIN_POSITIVES


def statistics(outcomes: Outcomes, score: np.ndarray, group: np.ndarray, k: int) -> dict[str, Statistic]:
    """Return grouped AUC, NDCG@`k` and MRR by name, each as a weighted mean over groups.

    `group` holds integer codes from 0. `outcomes.label` may hold relevance grades instead of booleans.
    """
    if not isinstance(k, int | np.integer) or k < 1:
        raise SettingError(f"`k` must be a whole number of at least 1, not {k!r}")
    row_cluster = group if outcomes.cluster is None else outcomes.cluster
    chunks: dict[str, list[tuple[np.ndarray, ...]]] = {"grouped_auc": [], "ndcg": [], "mrr": []}
    for rows in _chunks_of_whole_groups(group):
        rows = rows[np.lexsort((-score[rows], group[rows]))]
        weight = np.ones(len(rows)) if outcomes.weight is None else outcomes.weight[rows].astype(np.float64)
        ranked = _RankedGroups(group[rows], score[rows], outcomes.label[rows].astype(np.float64), weight)
        # A group that spans several clusters is assigned to the one with the lowest code.
        cluster = np.minimum.reduceat(row_cluster[rows], ranked.group_start)
        total_weight = ranked.group_sums(weight)
        mean_weight = total_weight / ranked.group_size
        for name, values, weights in (
            ("grouped_auc", ranked.auc(), total_weight),
            ("ndcg", ranked.ndcg(k), mean_weight),
            ("mrr", ranked.reciprocal_rank(), mean_weight),
        ):
            defined = ~np.isnan(values)
            chunks[name].append((values[defined], weights[defined], cluster[defined]))
    return {
        name: _mean_over_groups(*map(np.concatenate, zip(*parts, strict=True)))
        for name, parts in chunks.items()
    }


class _RankedGroups:
    """Rows sorted by group, and within each group from the highest score down.

    A tie is a run of rows of one group with the same score, and may be a single row. Each metric returns
    one value for each group, which is NaN where the metric is undefined.
    """

    def __init__(self, group: np.ndarray, score: np.ndarray, grade: np.ndarray, weight: np.ndarray) -> None:
        self.grade = grade
        self.weight = weight
        starts_group = run_starts(group)
        starts_tie = starts_group | run_starts(score)
        self.group = np.cumsum(starts_group) - 1  # (rows,)
        self.group_start = np.flatnonzero(starts_group)  # (groups,)
        self.group_size = np.bincount(self.group)  # (groups,)
        self.tie = np.cumsum(starts_tie) - 1  # (rows,)
        self.tie_start = np.flatnonzero(starts_tie)  # (ties,)
        self.tie_size = np.bincount(self.tie)[self.tie]  # (rows,)
        self.rank = np.arange(len(group)) - self.group_start[self.group] + 1  # (rows,), from 1

    def group_sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values)

    def auc(self) -> np.ndarray:
        positive = self.weight * (self.grade > 0)
        negative = self.weight * (self.grade == 0)
        positives_above = self._sum_above(positive) + self._sum_in_tie(positive) / 2
        pairs = self.group_sums(positive) * self.group_sums(negative)
        return _divide_or_nan(self.group_sums(negative * positives_above), pairs)

    def ndcg(self, k: int) -> np.ndarray:
        gain = np.exp2(self.grade) - 1
        discount = (self.rank <= k) / np.log2(self.rank + 1)
        expected_gain = self._sum_in_tie(gain) / self.tie_size
        ideal_gain = gain[np.lexsort((-gain, self.group))]
        ideal_dcg = self.group_sums(ideal_gain * discount)
        return _divide_or_nan(self.group_sums(expected_gain * discount), ideal_dcg)

    def reciprocal_rank(self) -> np.ndarray:
        relevant = (self.grade > 0).astype(np.float64)
        hits = self._sum_in_tie(relevant)
        places_after = self.tie_size - 1 - (np.arange(len(hits)) - self.tie_start[self.tie])
        # The first relevant row is in the highest tie that has any. It is at a given place of that tie if
        # the tie's other relevant rows all fall in the places after it.
        rows = np.flatnonzero((hits > 0) & (self._sum_above(relevant) == 0) & (places_after >= hits - 1))
        chance = np.exp(
            _log_choose(places_after[rows], hits[rows] - 1) - _log_choose(self.tie_size[rows], hits[rows])
        )
        group = self.group[rows]
        group_count = len(self.group_start)
        return _divide_or_nan(
            np.bincount(group, chance / self.rank[rows], group_count), np.bincount(group, chance, group_count)
        )

    def _sum_in_tie(self, values: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of `values` over the rows of its tie."""
        return np.bincount(self.tie, values)[self.tie]

    def _sum_above(self, values: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of `values` over the rows of its group that score higher."""
        before = np.cumsum(values) - values
        return before[self.tie_start][self.tie] - before[self.group_start][self.group]


def _chunks_of_whole_groups(group: np.ndarray) -> Iterator[np.ndarray]:
    """Return row positions in chunks of about `CHUNK` rows, such that no group is split between chunks."""
    order = np.argsort(group)
    group_ends = np.cumsum(np.bincount(group))
    cuts = np.unique(group_ends[np.searchsorted(group_ends, np.arange(CHUNK, len(group), CHUNK))])
    return (rows for rows in np.split(order, cuts) if len(rows))


def _mean_over_groups(values: np.ndarray, weight: np.ndarray, cluster: np.ndarray) -> Statistic:
    groups = _GroupOutcomes(np.ones(len(values), bool), weight, np.unique(cluster, return_inverse=True)[1])
    if not len(values):
        return Statistic(groups)
    return mean_of(groups, lambda chunk: values[chunk], ceiling=1.0)


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)


def _log_choose(n: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Return the logarithm of the binomial coefficient, `n` choose `r`."""
    return special.gammaln(n + 1) - special.gammaln(r + 1) - special.gammaln(n - r + 1)

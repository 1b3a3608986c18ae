"""Metrics of the order within groups, such as a user's impressions or one request's candidates.

Tied scores count as the mean over every order of the tie, so the order of rows never matters.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from ctr.errors import SettingError
from ctr.metrics.estimates import MIN_POSITIVES
from ctr.metrics.intervals import Statistic, mean_of
from ctr.metrics.outcomes import CHUNK, Outcomes
from ctr.metrics.ranking import changes

DEFAULT_K = 10


class _Groups(Outcomes):
    """One row for each group. Its label is not used."""

    @property
    def too_few(self) -> bool:
        return self.units < MIN_POSITIVES


def statistics(sample: Outcomes, score: np.ndarray, group: np.ndarray, k: int) -> dict[str, Statistic]:
    """Each metric as a weighted mean over groups. `sample.label` may hold grades."""
    if not isinstance(k, int | np.integer) or k < 1:
        raise SettingError(f"`k` must be a whole number of at least 1, not {k!r}")
    found: dict[str, list[tuple[np.ndarray, ...]]] = {"grouped_auc": [], "ndcg": [], "mrr": []}
    for rows in _whole_groups(group):
        rows = rows[np.lexsort((-score[rows], group[rows]))]
        weight = np.ones(len(rows)) if sample.weight is None else sample.weight[rows].astype(np.float64)
        lists = _Lists(group[rows], score[rows], sample.label[rows].astype(np.float64), weight)
        # A group that spans clusters goes with the first of them.
        cluster = np.minimum.reduceat(
            (group if sample.cluster is None else sample.cluster)[rows], lists.first
        )
        mass = lists.sums(weight)
        for name, values, weights in (
            ("grouped_auc", lists.auc(), mass),
            ("ndcg", lists.ndcg(k), mass / lists.sizes),
            ("mrr", lists.reciprocal_rank(), mass / lists.sizes),
        ):
            defined = ~np.isnan(values)
            found[name].append((values[defined], weights[defined], cluster[defined]))
    return {name: _mean(*map(np.concatenate, zip(*parts, strict=True))) for name, parts in found.items()}


class _Lists:
    """Whole groups end to end, each from its highest score down. Methods give a value or NaN a group."""

    def __init__(self, group: np.ndarray, score: np.ndarray, grade: np.ndarray, weight: np.ndarray) -> None:
        self.grade, self.weight = grade, weight
        opens_group = changes(group)
        opens_tie = opens_group | changes(score)
        self.group, self.first = np.cumsum(opens_group) - 1, np.flatnonzero(opens_group)
        self.tie, self.tie_first = np.cumsum(opens_tie) - 1, np.flatnonzero(opens_tie)
        self.sizes, self.tied = np.bincount(self.group), np.bincount(self.tie)[self.tie]
        self.rank = np.arange(len(group)) - self.first[self.group] + 1

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values)

    def auc(self) -> np.ndarray:
        positive, negative = self.weight * (self.grade > 0), self.weight * (self.grade == 0)
        beaten_by = self._above(positive) + self._in_tie(positive) / 2
        return _share(self.sums(negative * beaten_by), self.sums(positive) * self.sums(negative))

    def ndcg(self, k: int) -> np.ndarray:
        gain = np.exp2(self.grade) - 1
        discount = (self.rank <= k) / np.log2(self.rank + 1)
        ideal = gain[np.lexsort((-gain, self.group))]
        return _share(self.sums(self._in_tie(gain) / self.tied * discount), self.sums(ideal * discount))

    def reciprocal_rank(self) -> np.ndarray:
        relevant = (self.grade > 0).astype(np.float64)
        hits = self._in_tie(relevant)
        later = self.tied - 1 - (np.arange(len(hits)) - self.tie_first[self.tie])
        rows = np.flatnonzero((hits > 0) & (self._above(relevant) == 0) & (later >= hits - 1))
        # A place in the leading tie holds the first hit when all other hits fall after it.
        chance = np.exp(_log_choose(later[rows], hits[rows] - 1) - _log_choose(self.tied[rows], hits[rows]))
        group, size = self.group[rows], len(self.first)
        return _share(np.bincount(group, chance / self.rank[rows], size), np.bincount(group, chance, size))

    def _in_tie(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.tie, values)[self.tie]

    def _above(self, values: np.ndarray) -> np.ndarray:
        """For each row, the sum over the rows of its group that score higher."""
        before = np.cumsum(values) - values
        return before[self.tie_first][self.tie] - before[self.first][self.group]


def _whole_groups(group: np.ndarray) -> Iterator[np.ndarray]:
    """Row positions in blocks of about `CHUNK` that split no group."""
    order, ends = np.argsort(group), np.cumsum(np.bincount(group))
    cuts = np.unique(ends[np.searchsorted(ends, np.arange(CHUNK, len(group), CHUNK))])
    return (rows for rows in np.split(order, cuts) if len(rows))


def _mean(values: np.ndarray, weight: np.ndarray, cluster: np.ndarray) -> Statistic:
    groups = _Groups(np.ones(len(values), bool), weight, np.unique(cluster, return_inverse=True)[1])
    return mean_of(groups, lambda part: values[part], ceiling=1.0) if len(values) else Statistic(groups)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)


def _log_choose(n: np.ndarray, r: np.ndarray) -> np.ndarray:
    return special.gammaln(n + 1) - special.gammaln(r + 1) - special.gammaln(n - r + 1)

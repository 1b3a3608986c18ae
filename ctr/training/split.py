"""The only place that decides which rows validate a model."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.order import instants, uniform
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.training.profile import Profile

_MOST_FOLDS, _MOST_TIME_FOLDS = 5, 3
_SINGLE_TIME_SHARE, _TIME_SHARE, _RANDOM_SHARE = 0.2, 0.15, 0.1
_MOST_SCORED_ROWS = 100_000
_LEAST_OF_A_CLASS = 5


@dataclass(frozen=True)
class Split:
    """With neither `held_out` nor `given` rows, a model is validated by the folds of its search."""

    train: Dataset
    held_out: Dataset | None = None
    """Rows that are learned once they have been scored."""
    given: Rows | None = None
    """The user's own validation rows, which are never learned."""

    @property
    def by_folds(self) -> bool:
        return self.held_out is None and self.given is None


@dataclass(frozen=True)
class Folds:
    """Pairs of training and validation rows, and how they were made, in words."""

    pairs: list[tuple[Rows, Rows]]
    description: str


def split(data: Dataset, profile: Profile, given: Rows | None) -> Split:
    """Rows in memory are cheap to fit again, so all are kept for folds. Of more, the last are held out."""
    if given is not None or data.in_memory:
        return Split(data, given=given)
    share = _TIME_SHARE if profile.timed else min(_RANDOM_SHARE, _most_scored(data) / data.size)
    return Split(*data.split(_cut(data.sample, profile, 1 - share)))


def scored_rows(chosen: Split, profile: Profile) -> tuple[Rows, str]:
    """The rows on which a model of `chosen.train` is scored, and how they were chosen."""
    if chosen.given is not None:
        return chosen.given, "the validation rows that were given"
    assert chosen.held_out
    rows = chosen.held_out.draw(_most_scored(chosen.train))
    if not chosen.train.rereadable:
        return rows, "the last rows of the file"
    if profile.timed and rows.group is not None:
        shared = chosen.train.map(partial(_shared_groups, groups=np.unique(rows.group)))
        rows = _of_other_groups(rows, np.concatenate(list(shared)))
    return rows, _described("the latest rows" if profile.timed else "rows held out at random", profile)


def folds(rows: Rows, profile: Profile, most: int) -> Folds:
    """Up to `most` folds. With time, validation rows are later than their training rows, the latest first."""
    if profile.timed:
        share = _TIME_SHARE if most > 1 else _SINGLE_TIME_SHARE
        ranks = (_cut(rows, profile, 1 - share * n) for n in range(1, min(most, _MOST_TIME_FOLDS) + 1))
        cuts = [len(rows), *rows.ranks.searchsorted(list(ranks))]
        spans = [(rows.span(0, cut), rows.span(cut, end)) for end, cut in pairwise(cuts) if cut < end]
        # Members that have seen no click score nonsense, and the stacker would then trust none of them.
        pairs = [
            (train, _of_other_groups(valid, train.group))
            for train, valid in spans
            if has_both_classes(train.labels)
        ]
        if pairs and all(_share_no_group(*pair) for pair in pairs):
            stretches = f"the latest {len(pairs)} stretches of time"
            return Folds(pairs, _described(stretches if len(pairs) > 1 else "the latest rows", profile))
    fold = stratified(rows.labels, _MOST_FOLDS)
    if rows.group is not None:
        groups = np.unique(rows.group[rows.group != MISSING_KEY])
        dealt = np.argsort(np.argsort(uniform(groups, 1))) % _MOST_FOLDS
        if len(groups) > 1:
            fold = np.where(rows.group == MISSING_KEY, fold, dealt[np.searchsorted(groups, rows.group)])
    chosen = [fold == n for n in np.unique(fold)[:most]]
    description = _described(f"{len(chosen)} of {_MOST_FOLDS} cross-validation folds", profile)
    return Folds([(rows.where(~valid), rows.where(valid)) for valid in chosen], description)


def has_both_classes(label: Array) -> bool:
    """Whether there are at least a few rows of each."""
    return _LEAST_OF_A_CLASS <= int(np.count_nonzero(label)) <= len(label) - _LEAST_OF_A_CLASS


def stratified(label: Array, count: int) -> Array:
    """Each row's fold: each class is dealt out in turn."""
    fold = np.empty(len(label), np.int32)
    fold[np.argsort(label, kind="stable")] = np.arange(len(label)) % count
    return fold


def _most_scored(data: Dataset) -> int:
    return min(_MOST_SCORED_ROWS, len(data.sample))


def _cut(sample: Rows, profile: Profile, share: float) -> float:
    """The rank below which about this share of the rows lie. It falls between instants where it can."""
    at = min(int(len(sample) * share), len(sample) - 1)
    if profile.start is not None:
        times = instants(sample)
        if times.searchsorted(times[at]) > at // 2:
            return float(times[at])
    return float(sample.ranks[at])


def _shared_groups(rows: Rows, groups: Array) -> Array:
    assert rows.group is not None
    return groups[np.isin(groups, rows.group)]


def _of_other_groups(valid: Rows, trained: Array | None) -> Rows:
    """The validation rows whose groups began after the training rows; all, if that leaves too few."""
    if valid.group is None or trained is None:
        return valid
    others = valid.where((valid.group == MISSING_KEY) | ~np.isin(valid.group, trained))
    return others if has_both_classes(others.labels) else valid


def _share_no_group(train: Rows, valid: Rows) -> bool:
    if train.group is None or valid.group is None:
        return True
    return not np.isin(valid.group[valid.group != MISSING_KEY], train.group).any()


def _described(rows: str, profile: Profile) -> str:
    return f"{rows}, keeping each {profile.schema.group!r} whole" if profile.schema.group else rows

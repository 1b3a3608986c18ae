"""The only place that decides which rows validate a model.

With time, they are the latest, less those whose group began earlier. If groups last so long that this leaves
too few, whole groups are held out from all times instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.order import instants, uniform
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.model.spec import Spec
from ctr.training.profile import Profile

_MOST_FOLDS, _MOST_TIME_FOLDS = 5, 3
_SINGLE_TIME_SHARE, _TIME_SHARE, _RANDOM_SHARE = 0.2, 0.15, 0.1
_MOST_SCORED_ROWS = 100_000
# Below this many rows times epochs, a second fit is quick, and it lowers the loss by about 0.06%.
_LEAST_FITTED_ONCE = 200_000
_LEAST_OF_A_CLASS = 5
_LEAST_IN_NEW_GROUPS = 0.25  # of the latest rows


@dataclass(frozen=True)
class Split:
    train: Dataset
    held_out: Dataset | None = None
    """Rows that are learned once the model has been scored."""
    scored: Callable[[], Rows] | None = None
    """Gives the rows to score a model of `train` on. Without any, the folds of its search validate it."""
    description: str = ""


@dataclass(frozen=True)
class Folds:
    """Pairs of training and validation rows, and how they were made, in words."""

    pairs: list[tuple[Rows, Rows]]
    description: str = ""


def split(data: Dataset, profile: Profile, given: Rows | None, spec: Spec) -> Split:
    """Rows in memory are all kept for the folds of a search. Of more, the last are held out.

    So they are with no search and no trees, where a fold would only double the passes that were asked for.
    """
    if given is not None:
        return Split(data, None, lambda: given, "the validation rows that were given")
    if data.in_memory and not _is_fitted_once(data, spec):
        return Split(data)
    most = min(_MOST_SCORED_ROWS, len(data.sample))
    share = _TIME_SHARE if profile.timed else min(_RANDOM_SHARE, most / data.size)
    train, held_out = data.split(_cut(data.sample, profile, 1 - share))
    drawn = cache(partial(held_out.draw, most))
    if not profile.timed:
        how = "rows held out at random" if data.rereadable else "the last rows of the file"
        return Split(train, held_out, drawn, _described(how, profile))
    if (groups := drawn().group) is None:
        return Split(train, held_out, drawn, "the latest rows")
    begun = np.concatenate(list(train.map(partial(_groups_among, groups=np.unique(groups)))))
    if (latest := _in_new_groups(drawn(), begun)) is not None:
        return Split(train, held_out, lambda: latest, _described("the latest rows", profile))
    chosen = np.unique(data.sample.where(_group_folds(data.sample) == 0).group)  # type: ignore[arg-type]
    limit = uniform(chosen[chosen != MISSING_KEY], 1).max()
    train, held_out = (data.reordered(partial(_of_groups, limit=limit, low=low)) for low in (False, True))
    return Split(
        train, held_out, cache(partial(held_out.draw, most)), _described("rows of all times", profile)
    )


def folds(rows: Rows, profile: Profile, most: int) -> Folds:
    """Up to `most` folds. With time, validation rows are later than their training rows, the latest first."""
    if profile.timed and (pairs := _time_folds(rows, profile, most)):
        how = f"the latest {len(pairs)} stretches of time" if len(pairs) > 1 else "the latest rows"
        return Folds(pairs, _described(how, profile))
    fold = stratified(rows.labels, _MOST_FOLDS) if rows.group is None else _group_folds(rows)
    chosen = [fold == n for n in np.unique(fold)[:most]]
    description = _described(f"{len(chosen)} of {_MOST_FOLDS} cross-validation folds", profile)
    return Folds([(rows.where(~valid), rows.where(valid)) for valid in chosen], description)


def has_both_classes(label: Array) -> bool:
    """Whether there are at least a few rows of each."""
    return bool(min(np.count_nonzero(label > 0), np.count_nonzero(label < 1)) >= _LEAST_OF_A_CLASS)


def stratified(label: Array, count: int) -> Array:
    """Each row's fold: each class is dealt out in turn."""
    fold = np.empty(len(label), np.int32)
    fold[np.argsort(label, kind="stable")] = np.arange(len(label)) % count
    return fold


def _is_fitted_once(data: Dataset, spec: Spec) -> bool:
    if spec.search or spec.uses_matrix:
        return False
    return data.size * max(spec.settings_of(name).epochs for name in spec.members) >= _LEAST_FITTED_ONCE


def _time_folds(rows: Rows, profile: Profile, most: int) -> list[tuple[Rows, Rows]]:
    share = _TIME_SHARE if most > 1 else _SINGLE_TIME_SHARE
    ranks = [_cut(rows, profile, 1 - share * n) for n in range(1, min(most, _MOST_TIME_FOLDS) + 1)]
    pairs = []
    for end, cut in pairwise([len(rows), *rows.ranks.searchsorted(ranks)]):
        train = rows.span(0, cut)
        # Members that have seen no click score nonsense, and the stacker would then trust none of them.
        if cut < end and has_both_classes(train.labels):
            if (valid := _in_new_groups(rows.span(cut, end), train.group)) is None:
                break
            pairs.append((train, valid))
    return pairs


def _group_folds(rows: Rows) -> Array:
    """Each row's fold. Groups are dealt out in a random order, so that the folds have about as many rows."""
    assert rows.group is not None
    luck = np.where(rows.group == MISSING_KEY, uniform(rows.ranks, 1), uniform(rows.group, 1))
    _, group, sizes = np.unique(luck, return_inverse=True, return_counts=True)
    return ((np.cumsum(sizes) - sizes) * _MOST_FOLDS // len(rows))[group]


def _of_groups(rows: Rows, limit: float, low: bool) -> Rows:
    assert rows.group is not None
    return rows.where(((rows.group != MISSING_KEY) & (uniform(rows.group, 1) <= limit)) == low)


def _cut(sample: Rows, profile: Profile, share: float) -> float:
    """The rank below which about this share of the rows lie. It falls between instants where it can."""
    at = min(int(len(sample) * share), len(sample) - 1)
    if profile.timed:
        times = instants(sample)
        if times.searchsorted(times[at]) > at // 2:
            return float(times[at])
    return float(sample.ranks[at])


def _groups_among(rows: Rows, groups: Array) -> Array:
    assert rows.group is not None
    return groups[np.isin(groups, rows.group)]


def _in_new_groups(valid: Rows, begun: Array | None) -> Rows | None:
    """The validation rows whose groups have not `begun` in training, unless they are too few."""
    if valid.group is None or begun is None:
        return valid
    new = valid.where((valid.group == MISSING_KEY) | ~np.isin(valid.group, begun))
    return new if len(new) >= _LEAST_IN_NEW_GROUPS * len(valid) else None


def _described(rows: str, profile: Profile) -> str:
    return f"{rows}, keeping each {profile.schema.group!r} whole" if profile.schema.group else rows

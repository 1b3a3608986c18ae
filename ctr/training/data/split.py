"""The only place that decides which rows validate a model.

In a timed log they are the latest, less those whose group began earlier. If groups last so long that this
leaves too few, whole groups are held out from all times instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.label_times import in_order_of_labels
from ctr.dataset.order import event_times, uniform
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.model.plan import Plan
from ctr.training.data.loading import Loaded
from ctr.training.data.profile import Profile
from ctr.training.plan import FOLDS

_MOST_TIME_FOLDS = 3
_LEAST_IN_NEW_GROUPS = 0.25  # of the latest rows


@dataclass(frozen=True)
class Split:
    """The rows that the members learn before they are validated, and the rest."""

    train: Dataset
    held_out: Dataset | None
    """The rows that are learned after validation."""
    validation_rows: Callable[[], Rows]
    """Returns the rows to score, unless folds validate. A file that is read once has them only at its end."""
    description: str
    arriving: tuple[Dataset, Dataset] | tuple[None, None] = (None, None)
    """If labels come late: those that arrive before the held-out rows begin, and the rest."""

    @property
    def growth(self) -> float:
        """How many times as many rows the model will learn in the end."""
        return 1 + self.held_out.size / self.train.size if self.held_out else 1.0


def split_rows(loaded: Loaded, plan: Plan) -> Split:
    """Set aside the validation rows of the plan."""
    data = loaded.data
    profile = loaded.profile
    if plan.validation != "held out":
        given = data.sample.span(0, 0) if loaded.valid is None else loaded.valid
        return Split(data, None, lambda: given, "the validation rows that were given")
    train, held_out = data.split(_rank_at(data.sample, profile, 1 - plan.held_out_share))
    drawn = _drawn(held_out, loaded, plan)
    if not profile.timed:
        how = "rows held out at random" if data.rereadable else "the last rows of the file"
        return Split(train, held_out, drawn, _described(how, profile))
    by_time = partial(Split, train, held_out)
    if data.sample.label_time is not None:
        by_time = partial(by_time, arriving=in_order_of_labels(data).split_like(train))
    groups = drawn().group
    if groups is None:
        return by_time(drawn, "the latest rows")
    begun = np.concatenate(list(train.map(partial(_groups_among, groups=np.unique(groups)))))
    latest = _in_new_groups(drawn(), begun)
    if latest is not None:
        return by_time(lambda: latest, _described("the latest rows", profile))

    # Hold out the groups of the sample's first fold, and all others whose random key is as low.
    first_fold = np.unique(np.asarray(data.sample.group)[_group_folds(data.sample) == 0])
    limit = uniform(first_fold[first_fold != MISSING_KEY], 1).max()
    train = data.reordered(partial(_of_groups, limit=limit, below=False))
    held_out = data.reordered(partial(_of_groups, limit=limit, below=True))
    return Split(train, held_out, _drawn(held_out, loaded, plan), _described("rows of all times", profile))


def _drawn(held_out: Dataset, loaded: Loaded, plan: Plan) -> Callable[[], Rows]:
    """Return a function that draws the rows to score, once."""
    return cache(partial(held_out.draw_slates if loaded.schema.slate else held_out.draw, plan.scored_rows))


def split_folds(
    rows: Rows, profile: Profile, most: int, latest_share: float
) -> tuple[list[tuple[Rows, Rows]], str]:
    """Return up to `most` pairs of training and validation rows, and how they were made, in words.

    In a timed log, each pair validates on a stretch of `latest_share` of the rows, the latest first.
    """
    pairs = _time_folds(rows, profile, most, latest_share) if profile.timed else []
    if pairs:
        how = f"the latest {len(pairs)} stretches of time" if len(pairs) > 1 else "the latest rows"
        return pairs, _described(how, profile)
    fold = stratified(rows.labels, FOLDS) if rows.group is None else _group_folds(rows)
    pairs = [(rows.where(fold != number), rows.where(fold == number)) for number in np.unique(fold)[:most]]
    return pairs, _described(f"{len(pairs)} of {FOLDS} cross-validation folds", profile)


def has_both_classes(label: Array, least: int = 5) -> bool:
    """Return whether there are at least `least` rows of each class."""
    return bool(min(np.count_nonzero(label > 0), np.count_nonzero(label < 1)) >= least)


def stratified(label: Array, folds: int) -> Array:
    """Return each row's fold, by dealing the rows out in order of their labels.

    Unlike scikit-learn's splitter, this takes click rates as labels, and spares a quick run a slow import.
    """
    fold = np.empty(len(label), np.int32)
    fold[np.argsort(label, kind="stable")] = np.arange(len(label)) % folds
    return fold


def _time_folds(rows: Rows, profile: Profile, most: int, latest_share: float) -> list[tuple[Rows, Rows]]:
    share = latest_share if most > 1 else 1 / FOLDS
    ranks = [
        _rank_at(rows, profile, 1 - share * number) for number in range(1, min(most, _MOST_TIME_FOLDS) + 1)
    ]
    pairs = []
    for end, cut in pairwise([len(rows), *rows.ranks.searchsorted(ranks)]):
        train = rows.span(0, cut)
        # Members that have seen no click score nonsense, and the stacker would then trust none of them.
        if cut < end and has_both_classes(train.labels):
            valid = _in_new_groups(rows.span(cut, end), train.group)
            if valid is None:
                break
            pairs.append((train, valid))
    return pairs


def _group_folds(rows: Rows) -> Array:
    """Return each row's fold. Groups are dealt out by a random key, into folds of about equal size."""
    assert rows.group is not None
    random_key = np.where(rows.group == MISSING_KEY, uniform(rows.ranks, 1), uniform(rows.group, 1))
    _, group, sizes = np.unique(random_key, return_inverse=True, return_counts=True)
    return ((np.cumsum(sizes) - sizes) * FOLDS // len(rows))[group]


def _of_groups(rows: Rows, limit: float, below: bool) -> Rows:
    assert rows.group is not None
    return rows.where(((rows.group != MISSING_KEY) & (uniform(rows.group, 1) <= limit)) == below)


def _rank_at(sample: Rows, profile: Profile, share: float) -> float:
    """Return the rank below which about this share of the rows lie: between two instants, if possible.

    Young rows say little of conversions, so in a log of those it is this share of the rows' weight.
    """
    row = int(len(sample) * share)
    if sample.label_time is not None:
        weight_so_far = np.cumsum(sample.weights, dtype=np.float64)
        row = int(weight_so_far.searchsorted(share * weight_so_far[-1]))
    row = min(row, len(sample) - 1)
    if profile.timed:
        times = event_times(sample)
        if times.searchsorted(times[row]) > row // 2:
            return float(times[row])
    return float(sample.ranks[row])


def _groups_among(rows: Rows, groups: Array) -> Array:
    assert rows.group is not None
    return groups[np.isin(groups, rows.group)]


def _in_new_groups(valid: Rows, begun: Array | None) -> Rows | None:
    """Return the validation rows whose groups have not `begun` in training, unless they are too few."""
    if valid.group is None or begun is None:
        return valid
    new = valid.where((valid.group == MISSING_KEY) | ~np.isin(valid.group, begun))
    return new if len(new) >= _LEAST_IN_NEW_GROUPS * len(valid) else None


def _described(rows: str, profile: Profile) -> str:
    return f"{rows}, keeping each {profile.schema.group!r} whole" if profile.schema.group else rows

"""Gives a log's rows the features that depend on other rows: recent activity, and comparisons in slates.

They are computed once, from the whole log. After that a row carries its own into any sample, fold or shard.

One model must serve in three ways, so the requests are dealt into thirds. One has fresh impressions and
nearly fresh labels, as in a stream. One has fresh impressions and stale labels, as with `live`. In the last
both are stale, as for a frozen model.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr.dataset.base import Cursor, Dataset
from ctr.dataset.label_times import labels_known_until, with_labels_apart
from ctr.dataset.order import NO_TIME, event_times, spread_like, uniform
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.errors import SettingError, suggest
from ctr.features import Encoder
from ctr.features.activity import BYTES_PER_ID, Activity, Keys, key_name, shown_width
from ctr.features.id_block import expected_distinct
from ctr.features.slates import Comparisons
from ctr.training.data.loading import Loaded
from ctr.training.data.profile import Profile
from ctr.training.data.requests import columns_that_vary
from ctr.training.encoding import fair_cap, linear_logits
from ctr.training.job import Job
from ctr.training.schedule import FRESH_SHARE, LONGEST_LAG_SHARE, lag_draw
from ctr.training.tuning.activity_keys import MOST_KEYS, choose_keys
from ctr.training.tuning.residuals import Residuals

_MEMORY_SHARE = 0.05  # of the budget, for the counters
_ENTRIES_PER_ID = 1.5
_SPARE_ENTRIES = 4096
_LEAST_ROWS = 2000  # fewer cannot show that a key pays
_EVIDENCE_ROWS = 60_000
# A stream's labels are late by between these multiples of the shortest half-life, and mostly by little.
_LEAST_DELAY = 1 / 60
_MOST_DELAY = 6
_log = logging.getLogger("ctr")


@dataclass(frozen=True)
class RowContext:
    """How the rows of a log got their activity and comparisons, so that validation rows can get theirs."""

    new_counters: Callable[[], Activity] | None = None
    comparisons: Comparisons | None = None

    @staticmethod
    def of(encoder: Encoder) -> "RowContext":
        """Return the way in which the training rows of a fitted encoder got their features."""
        return RowContext(encoder.activity.emptied if encoder.activity else None, encoder.comparisons)

    def applied(self, data: Dataset, profile: Profile, seed: int) -> tuple[Dataset, Activity | None]:
        """Return a whole log with its features, and any counters as they stand after it."""
        activity = None
        if self.new_counters:
            with progress.step("Counting recent activity"):
                data, activity = _with_activity(data, self.new_counters, profile.period or (0.0, 0.0), seed)
        if self.comparisons:
            with progress.step("Comparing slates"):
                data = _with_comparisons(data, self.comparisons)
        return data, activity

    def validation_rows(self, valid: Rows, train: Dataset) -> Rows:
        """Return the rows that validate a model of `train`. They must hold whole slates.

        With recent activity, each row comes twice: first as the frozen model would meet it, and then live.
        """
        if not self.new_counters:
            return self._compared(valid)
        until = labels_known_until(train.sample, valid)
        counters = with_labels_apart(train).accumulated(partial(_add, until=until), self.new_counters())
        frozen = self._compared(replace(valid.as_read(), activity=counters.features(valid)))
        if valid.activity is None:
            live = counters.features(valid, counting=True, learning=valid.label_time is None)
            valid = self._compared(replace(valid, activity=live))
        return Rows.concat([frozen, valid]).take(np.arange(2 * len(valid)).reshape(2, -1).T.ravel())

    def _compared(self, rows: Rows) -> Rows:
        if self.comparisons and rows.comparisons is None:
            return replace(rows, comparisons=self.comparisons.of(rows))
        return rows


def with_context(loaded: Loaded, job: Job) -> tuple[Loaded, Job, RowContext]:
    """Return the rows with their features, the job with what was chosen for those, and how they were made."""
    schema = loaded.schema
    settings = job.settings.features
    compared = settings.compared
    if schema.slate and compared is None:
        compared = columns_that_vary(schema, loaded.data.sample)
    for name in compared or ():
        if name not in schema.feature_names:
            raise SettingError(f"{name!r} cannot be compared; {suggest(name, schema.feature_names)}")
    keys = _chosen_keys(loaded, job, compared or ())
    job = replace(
        job, settings=job.settings.changed({"features.activity": keys, "features.compared": compared})
    )
    if keys:
        _log.info(f"Recent activity is counted for {', '.join(map(key_name, keys))}.")
    context = RowContext(
        _counters_for(keys, loaded, job.settings.memory_bytes) if keys else None,
        Comparisons(schema, compared or (), keys) if schema.slate else None,
    )
    data, activity = context.applied(loaded.data, loaded.profile, job.settings.seed)
    return replace(loaded, data=data, activity=activity), job, context


def _chosen_keys(loaded: Loaded, job: Job, compared: tuple[str, ...]) -> Keys:
    """Return the user's keys, or else those that pay and the first id that slates compare."""
    profile = loaded.profile
    schema = loaded.schema
    given = job.settings.features.activity
    has_clock = profile.period is not None and schema.time in schema.names("time")
    if given and not has_clock:
        raise SettingError(
            "features.activity is set, but needs a time column with more than a few times; see `columns.time`"
        )
    if given is not None:
        return given
    if not (has_clock and job.may_choose("features.activity")) or loaded.data.size < _LEAST_ROWS:
        return ()
    keys: list[tuple[str, ...]] = []
    if job.settings.search:
        with progress.step("Choosing recent activity"):
            for rows in _evidence(loaded.data):
                logits = linear_logits(profile, job.settings, rows, counts_first=False)
                keys += choose_keys(profile, Residuals(rows, logits))
    ids = [name for name in compared if name in schema.key_names and name not in profile.unused]
    if ids:  # The first differs the most often within slates.
        keys.append((ids[0],))
    return tuple(dict.fromkeys(keys))[:MOST_KEYS]


def _evidence(data: Dataset) -> Iterator[Rows]:
    """Yield the latest rows, none missing. In a large log they span little time, so yield a sample too."""
    sample = data.sample
    share = _EVIDENCE_ROWS / data.size
    if share >= 1:
        yield sample if data.in_memory else Rows.in_rank_order([data.draw(data.size)])
        return
    latest = data.split(float(sample.ranks[min(int((1 - share) * len(sample)), len(sample) - 1)]))[1]
    yield Rows.in_rank_order([latest.draw(2 * _EVIDENCE_ROWS)])
    if share < 0.1:
        yield sample.take(np.unique(np.linspace(0, len(sample) - 1, _EVIDENCE_ROWS).astype(int)))


def _counters_for(keys: Keys, loaded: Loaded, memory_bytes: int) -> Callable[[], Activity]:
    """Return a function that makes empty counters, with room for the log's ids as far as memory allows."""
    assert loaded.profile.period
    new = partial(
        Activity.empty, loaded.schema, keys, period=loaded.profile.period, base_rate=loaded.base_rate
    )
    sample = loaded.data.sample
    ids = new([0] * len(keys)).ids(sample)[:, :-1]
    distinct = np.array([expected_distinct(column, loaded.data.size / len(sample)) for column in ids.T])
    wanted = _ENTRIES_PER_ID * distinct + _SPARE_ENTRIES
    sizes = np.minimum(wanted, fair_cap(wanted, _MEMORY_SHARE * memory_bytes / BYTES_PER_ID))
    return partial(new, sizes.astype(int).tolist())


def _with_activity(
    data: Dataset, new_counters: Callable[[], Activity], period: tuple[float, float], seed: int
) -> tuple[Dataset, Activity]:
    """Return the rows with their activity, and counters that hold all of them.

    The first pass reads fresh impressions, and ranks each row at the time up to which it may see labels. The
    second reads both tables as they stood at that time, and gives the row its own rank back.
    """
    lagged, _ = data.scanned(partial(_with_fresh_impressions, period=period, seed=seed), new_counters(), data)
    return lagged.scanned(partial(_with_labels, seed=seed), new_counters(), with_labels_apart(data))


def _with_fresh_impressions(
    counters: Activity, chunks: Iterator[Rows], _: Iterator[Rows], period: tuple[float, float], seed: int
) -> Iterator[Rows]:
    start, end = period
    for rows in chunks:
        rows = replace(rows, activity=counters.features(rows, counting=counters.is_plausible(rows)))
        time = event_times(rows)
        draw = lag_draw(rows, seed)  # below `FRESH_SHARE` it sets a stream's delay; above, a further lag
        delay_share = np.minimum(draw / FRESH_SHARE, 1) ** 3
        delay = counters.shown.half_lives[0] * (_LEAST_DELAY + _MOST_DELAY * delay_share)
        longest = np.clip((time - start) / 2, 0, LONGEST_LAG_SHARE * (end - start))
        lag = delay + longest * np.maximum(draw - FRESH_SHARE, 0) / (1 - FRESH_SHARE)
        yield replace(rows, place=rows.ranks, rank=np.maximum(np.floor(time) - lag, NO_TIME))


def _with_labels(
    counters: Activity, chunks: Iterator[Rows], log: Iterator[Rows], seed: int
) -> Iterator[Rows]:
    cursor = Cursor(log)
    shown = slice(shown_width(len(counters.keys)))
    for rows in chunks:
        # Between two rows there may be any number of the log's, so those come a chunk at a time.
        parts = []
        done = 0
        for earlier in cursor.before(rows.ranks[-1]):
            stop = int(rows.ranks.searchsorted(earlier.ranks[-1], "right"))
            piece = rows.span(done, stop)
            earlier = earlier.where(counters.is_plausible(earlier))
            parts.append(counters.features_as_of(piece, earlier, earlier.ranks.searchsorted(piece.ranks)))
            done = stop
        activity = np.concatenate([*parts, counters.features(rows.span(done, len(rows)))])
        rows = _at_own_rank(rows)
        is_streamed = lag_draw(rows, seed) < FRESH_SHARE
        is_live = lag_draw(rows, seed + 2**32) < 0.5  # an independent draw halves the other requests
        is_fresh = is_streamed | is_live
        activity[is_fresh, shown] = np.asarray(rows.activity)[is_fresh, shown]
        yield replace(rows, activity=activity)
    for rest in cursor.before(np.inf):
        _add(counters, rest)


def _add(counters: Activity, rows: Rows, until: float = np.inf) -> None:
    rows = rows.where(counters.is_plausible(rows) & (rows.ranks < until))
    counters.add_impressions(rows)
    counters.add_labels(rows)


def _with_comparisons(data: Dataset, comparisons: Comparisons) -> Dataset:
    """Return the rows with their comparisons. Equal ranks are kept together, so each slate gets one."""
    ranks = np.quantile(data.sample.ranks, np.linspace(0, 1, 101))
    return data.reordered(partial(_ranked_by_slate, ranks=ranks)).reordered(
        partial(_with_slates_compared, comparisons=comparisons)
    )


def _ranked_by_slate(rows: Rows, ranks: Array) -> Rows:
    """Rank each slate at random, but spread as the rows were, which keeps a cluster's rounds even."""
    assert rows.request is not None
    rank = spread_like(ranks, uniform(rows.request))
    return replace(rows, place=rows.ranks, rank=np.where(rows.request == MISSING_KEY, rows.ranks, rank))


def _with_slates_compared(rows: Rows, comparisons: Comparisons) -> Rows:
    return _at_own_rank(replace(rows, comparisons=comparisons.of(rows)))


def _at_own_rank(rows: Rows) -> Rows:
    return replace(rows, rank=rows.place, place=None)

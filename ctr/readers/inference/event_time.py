"""Finds the column with the time of the event, among times such as a signup or a campaign's end.

No single sign is reliable: a request id determines the event's time just as an article's id determines its
publication. So the signs in the values are weighed together, and the columns' names and the file's order only
break a tie. The weights were set on the synthetic logs of tests/readers/test_event_time.py.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.groups import clicks_exclude_each_other, rows_by_key
from ctr.readers.inference.names import Hint
from ctr.schema import Decision

_DAY = 86400
_LARGEST_ZONE_OFFSET = 14 * 3600
_LEAST_FILLED = 0.9  # A time that is often empty tells of an outcome, such as a click.
_LEAST_REPEATS = 20  # the fewest repeated ids, or distinct dates, that count as evidence
_NEARLY_ALL = 0.9  # the share of an id column's repeats that must keep their time, for it to determine that
_LASTING_ID_ROWS = 30  # more rows than a request usually has
_LONGEST_LOG = 10 * 365 * _DAY
_CLEAR_LEAD = 1.0  # Columns whose points differ by less than this are tied.
_OVERRIDE = "`columns.time`"


def find_event_time(
    times: dict[str, Array], id_keys: Callable[[], list[Array]], labels: Array, is_whole: bool
) -> tuple[str | None, list[Decision]]:
    """Return the name of the column that should order the rows, or None; and the decision, if there was one.

    Args:
        times: Each time column's epoch seconds in the sample, NaN where empty.
        id_keys: Returns the keys of each column that may hold ids, for the same rows.
        labels: The labels of those rows.
        is_whole: Whether those are all the rows.
    """
    filled_columns = [
        _TimeColumn(name, seconds, id_keys, labels)
        for name, seconds in times.items()
        if np.isfinite(seconds).mean() >= _LEAST_FILLED
    ]
    columns = [column for column in filled_columns if not column.is_attribute]
    if not columns:
        evidence = "each time belongs to an id or is often empty, as the event's own would not"
        return None, [Decision("order by", "no column", evidence, _OVERRIDE)] if times else []
    if is_whole:
        columns = [column for column in columns if len(column.distinct) > 1] or columns
    rivals = [column for column in columns if not any(column.is_rounding_of(other) for other in columns)]
    # Each column is judged by its lead over its strongest rival.
    leads = {
        column: min((column.lead_over(other) for other in rivals if other is not column), default=np.inf)
        for column in rivals
    }
    tied = [column for column in rivals if leads[column] > min(max(leads.values()), 0) - _CLEAR_LEAD]
    least_rows_per_id = min(column.rows_per_id for column in tied)
    # A sort by an id would put that id's times in order too.
    hints = {
        each: each.name_hint + (each.is_in_order and each.rows_per_id == least_rows_per_id) for each in tied
    }
    # If nothing else decides, the earlier time wins, since a later one may depend on the outcome.
    best = max(
        tied, key=lambda each: (hints[each], round(leads[each], 6), -np.median(each.filled), each.name)
    )
    others = [column for column in tied if column is not best]
    if len(rivals) == 1:
        evidence = "the only time that may be the event's"
    elif not others:
        evidence = "its values are the most like those of an event's time"
    elif all(hints[best] > hints[other] for other in others):
        evidence = "the values fit several times, so the name and the file's order decided"
    else:
        evidence = "a close call"
        logging.getLogger("ctr").warning(
            f"The rows are ordered by {best.name!r}, though it is not clear that this, and not "
            f"{', '.join(repr(other.name) for other in others)}, is the time of the event. "
            "Name that column with `columns.time`."
        )
    return best.name, [Decision("order by", best.name, evidence, _OVERRIDE)]


@dataclass(eq=False)
class _TimeColumn:
    """A column of times in the sample, and the signs of whether it is the time of the event."""

    name: str
    seconds: Array
    id_keys: Callable[[], list[Array]]
    labels: Array

    def __post_init__(self) -> None:
        self.filled = self.seconds[np.isfinite(self.seconds)]

    def lead_over(self, other: "_TimeColumn") -> float:
        """Return how many points more this looks like the event's time than `other`; negative if less."""
        lead = other.id_penalty - self.id_penalty
        if min(len(self.distinct), len(other.distinct)) == 1:
            return lead  # The first rows of a large log may share one day or hour. So may its date of export.
        # There are more events than users or items, so the event's time has more distinct values.
        lead += _vote(len(self.distinct) / len(other.distinct), 10)
        # Another time is the event's plus or minus an age, which makes it more spread out.
        lead += _vote(other.spread / self.spread, 2)
        return lead + 2 * (other.is_offset_from(self) - self.is_offset_from(other))

    def is_offset_from(self, other: "_TimeColumn") -> bool:
        """Return whether this is `other` give or take a lag that does not depend on `other`."""
        both = np.isfinite(self.seconds + other.seconds)
        times = self.seconds[both]
        other_times = other.seconds[both]
        lags = times - other_times
        if not (times.std() and other_times.std() and lags.std()):
            return False
        correlations = np.corrcoef([times, other_times, lags])
        lag_with_self, lag_with_other, _ = correlations[2]
        return bool(correlations[0, 1] > 0.3 and abs(lag_with_other) < 0.1 and abs(lag_with_self) > 0.2)

    def is_rounding_of(self, other: "_TimeColumn") -> bool:
        """Return whether this is the day or hour of `other`, perhaps in another zone."""
        if len(self.distinct) >= len(other.distinct):
            return False
        differences = (self.seconds - other.seconds)[np.isfinite(self.seconds + other.seconds)]
        low, high = np.quantile(differences, [0.025, 0.975])
        if self.is_regular:
            step = self.step
        elif len(self.distinct) == 1:
            step = _DAY
        else:
            step = 0
        return bool(high - low <= 1.1 * step and max(-low, high) <= step + _LARGEST_ZONE_OFFSET)

    @cached_property
    def name_hint(self) -> int:
        """1 if the name suggests the event's time, -1 if it suggests another, and otherwise 0."""
        return -1 if Hint.OTHER_TIME.is_in(self.name) else int(Hint.EVENT_TIME.is_in(self.name))

    @cached_property
    def is_attribute(self) -> bool:
        """Whether this is the time of a user or an item, whatever other times there are."""
        low, high = np.quantile(self.filled, [0.05, 0.95])
        spans_decades = high - low > _LONGEST_LOG
        # The dates of a log follow one another, and do not span decades.
        are_dates = len(self.distinct) >= _LEAST_REPEATS and not (self.filled % _DAY).any()
        if are_dates and (spans_decades or not self.is_regular) and self.rows_per_id:
            return True
        return bool(self.name_hint < 0 and not self.is_in_order and (spans_decades or self.rows_per_id))

    @cached_property
    def id_penalty(self) -> float:
        """The points lost if some id determines this time, which suggests that it is that id's attribute."""
        if not self.rows_per_id:
            return 0
        return 2.5 if self.rows_per_id >= _LASTING_ID_ROWS and not self.is_regular else 1

    @cached_property
    def rows_per_id(self) -> float:
        """The mean number of rows for each id, in an id column that determines this time; 0 if none does.

        If several do, it is the largest such mean. Ids whose clicks show them to be requests do not count.
        """
        counts = np.bincount(self.ranks)
        if ((counts / counts.sum()) ** 2).sum() > 0.5:  # Most rows would agree by chance.
            return 0
        most = 0.0
        for keys in self.id_keys():
            rows, starts = rows_by_key(
                keys, np.flatnonzero((keys != MISSING_KEY) & np.isfinite(self.seconds))
            )
            repeats = np.diff(starts, append=len(rows)) - 1
            if repeats.sum() < _LEAST_REPEATS:
                continue
            seconds = self.seconds[rows]
            is_fixed = np.maximum.reduceat(seconds, starts) == np.minimum.reduceat(seconds, starts)
            is_determined = repeats[is_fixed].sum() >= _NEARLY_ALL * repeats.sum()
            if is_determined and not clicks_exclude_each_other(self.labels[rows] > 0, starts):
                most = max(most, len(rows) / len(starts))
        return most

    @cached_property
    def distinct(self) -> Array:
        return np.unique(self.filled)

    @cached_property
    def ranks(self) -> Array:
        """Each filled row's index in `distinct`."""
        return np.searchsorted(self.distinct, self.filled)

    @cached_property
    def step(self) -> float:
        """The median number of seconds between one distinct value and the next."""
        return float(np.median(np.diff(self.distinct)))

    @cached_property
    def is_regular(self) -> bool:
        """Whether the values follow each other evenly, as a log's hours, working days or months do."""
        if len(self.distinct) == 1:
            return False
        return bool((np.abs(np.diff(self.distinct) / self.step - 1) < 0.15).mean() >= 0.7)

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the rows are sorted either way, but for jitter or a few files that cover the same times."""
        # The file runs through the values once if it is sorted, and once for every three rows if shuffled.
        sweeps = np.abs(np.diff(self.ranks)).sum() / max(len(self.distinct) - 1, 1)
        return bool(0 < sweeps <= 1 + len(self.filled) / 200)

    @cached_property
    def spread(self) -> float:
        """The standard deviation, with stray values such as 1970 pulled in."""
        return float(np.clip(self.filled, *np.quantile(self.filled, [0.02, 0.98])).std()) + 1


def _vote(ratio: float, unit: float) -> float:
    """Return one point for each factor of `unit` in `ratio`, up to two points either way."""
    return float(np.clip(np.log(ratio) / np.log(unit), -2, 2))

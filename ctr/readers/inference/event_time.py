"""Finds the column with the time of the event, among times such as a signup or a campaign's end.

No single sign is reliable. A file may be shuffled or sorted by user; a request id determines the event's time
just as an article's id determines its publication; and names may say nothing. So the signs are weighed
together. The weights were set on the synthetic logs of tests/readers/test_event_time.py.
"""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.first_rows import IdColumns
from ctr.readers.inference.names import mentions, words

# Words in column names. An *attribute* is a time that belongs to a user, an item or a campaign.
_BIRTH_WORDS = r"birth.*|born|dob"
_ATTRIBUTE_WORDS = (
    _BIRTH_WORDS
    + r"|sign(ed)?up|sign|regist.*|reg|joined|join|publi[sc].*|pub|releas.*|launch.*|expir.*|deadline"
    r"|install.*|first|last|prev.*|next|since|until|campaign|account|flight"
)
_DOUBTFUL_WORDS = r"start.*|begin|end|ends|ended|updated?|modified|load.*|ingest.*|export.*|etl"
_EVENT_WORDS = r"imp|impr.*|event|req|request.*|shown|served?|log|logged|view|viewed|bid|auction|exposure"
_PLAIN_TIME_WORDS = r"time|timestamp|datetime|ts|date|dt|day|hour|utc|ms|t"
_REQUEST_WORDS = (
    r"(imp|impression|event|req|request|bid|auction|session|query|search|srch|page|visit|display)(id)?"
)

_DAY = 86400
_LARGEST_ZONE_OFFSET = 14 * 3600
_LEAST_FILLED = 0.9  # A time that is often empty tells of an outcome, such as a click.
_LEAST_REPEATS = 20  # the fewest repeated ids, or distinct dates, that count as evidence
_LASTING_ID_ROWS = 30  # more rows than a request usually has
_LONGEST_LOG = 10 * 365 * _DAY
_CLEAR_LEAD = 1.0  # A choice that wins by fewer points than this gets a warning.

_log = logging.getLogger("ctr")


def find_event_time(times: dict[str, Array], id_columns: IdColumns, is_whole: bool) -> str | None:
    """Return the name of the column that should order the rows, or None.

    `times` has each time column's epoch seconds in the first rows, NaN where empty. `is_whole` says that
    those are all the rows.
    """
    filled_columns = [
        _TimeColumn(name, seconds, id_columns)
        for name, seconds in times.items()
        if np.isfinite(seconds).mean() >= _LEAST_FILLED
    ]
    columns = [column for column in filled_columns if not column.is_attribute]
    if not columns:
        if filled_columns:
            _log.info(
                f"Column {filled_columns[-1].name!r} looks like an attribute, not the time of the event, "
                "so it does not order the rows. If it should, name it with `columns.time`."
            )
        return None
    if is_whole:
        columns = [column for column in columns if len(column.distinct) > 1] or columns
    rivals = [column for column in columns if not any(column.is_rounding_of(other) for other in columns)]
    # Each column is judged by its lead over its strongest rival.
    leads = {
        column.name: min((column.lead_over(other) for other in rivals if other is not column), default=np.inf)
        for column in rivals
    }
    # In a tie the earlier time wins, since a later one may depend on the outcome.
    best = max(rivals, key=lambda rival: (round(leads[rival.name], 6), -np.median(rival.filled), rival.name))
    if leads[best.name] < _CLEAR_LEAD:
        others = ", ".join(repr(rival.name) for rival in rivals if rival is not best)
        _log.warning(
            f"The rows are ordered by {best.name!r}, though it is not clear that this, and not {others}, is "
            "the time of the event. Name that column with `columns.time`."
        )
    return best.name


@dataclass(eq=False)
class _TimeColumn:
    """A column of times in the sample, and the signs of whether it is the time of the event."""

    name: str
    seconds: Array
    id_columns: IdColumns

    def __post_init__(self) -> None:
        self.filled = self.seconds[np.isfinite(self.seconds)]

    def lead_over(self, other: "_TimeColumn") -> float:
        """Return how many points more this looks like the event's time than `other`; negative if less."""
        lead = self.name_score - other.name_score - self.id_penalty + other.id_penalty
        if min(len(self.distinct), len(other.distinct)) == 1:
            # The first rows of a large log may share one day or hour. So may its date of export.
            return lead + (self.is_in_order - other.is_in_order) * 2
        # Logs are mostly written in time order. A sort by an id would also order that id's dates.
        if self.is_in_order or other.is_in_order:
            more_sorted, less_sorted = (self, other) if self.sweeps < other.sweeps else (other, self)
            if more_sorted.rows_per_id > less_sorted.rows_per_id > 0:
                trust = 0.0
            elif more_sorted.rows_per_id:
                trust = 0.5
            else:
                trust = 1.0
            lead += trust * _vote(other.sweeps / self.sweeps, 3)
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
    def is_attribute(self) -> bool:
        """Whether this is clearly not the event's time, whatever other times there are."""
        if mentions(self.name, _BIRTH_WORDS):
            return True
        if mentions(self.name, _ATTRIBUTE_WORDS):
            return not self.is_in_order and self.rows_per_id > 0
        # Otherwise only whole dates are suspect. Those of a log follow one another and do not span decades.
        if (self.filled % _DAY).any() or self.is_in_order or len(self.distinct) < _LEAST_REPEATS:
            return False
        low, high = np.quantile(self.filled, [0.05, 0.95])
        return (high - low > _LONGEST_LOG or not self.is_regular) and self.rows_per_id > 0

    @cached_property
    def name_score(self) -> float:
        """The points that the column's name earns."""
        if mentions(self.name, _ATTRIBUTE_WORDS):
            return -4
        if mentions(self.name, _EVENT_WORDS):
            return 2
        if mentions(self.name, _DOUBTFUL_WORDS):
            return -1
        name_words = words(self.name)
        return 1 if name_words and all(mentions(word, _PLAIN_TIME_WORDS) for word in name_words) else 0

    @cached_property
    def id_penalty(self) -> float:
        """The points lost if some id determines this time, which suggests that it is that id's attribute."""
        if not self.rows_per_id:
            return 0
        return 2.5 if self.rows_per_id >= _LASTING_ID_ROWS and not self.is_regular else 1

    @cached_property
    def rows_per_id(self) -> float:
        """The mean number of rows for each id, in an id column that determines this time; 0 if none does.

        If several do, it is the largest such mean. Ids that are named as requests do not count.
        """
        counts = np.bincount(self.ranks)
        if ((counts / counts.sum()) ** 2).sum() > 0.5:  # Most rows would agree by chance.
            return 0
        most = 0.0
        for name, keys in self.id_columns():
            if mentions(name, _REQUEST_WORDS):
                continue
            rows = np.flatnonzero((keys != MISSING_KEY) & np.isfinite(self.seconds))
            rows = rows[np.argsort(keys[rows], kind="stable")]
            repeats = np.diff(keys[rows]) == 0
            if repeats.sum() >= _LEAST_REPEATS and (np.diff(self.seconds[rows])[repeats] == 0).mean() >= 0.98:
                most = max(most, len(rows) / (len(rows) - repeats.sum()))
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
    def sweeps(self) -> float:
        """How often the file runs through the values: once if sorted, a third of the rows if shuffled."""
        return max(float(np.abs(np.diff(self.ranks)).sum()) / max(len(self.distinct) - 1, 1), 1)

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the rows are sorted either way, but for jitter or a few files that cover the same times."""
        return len(self.distinct) > 1 and self.sweeps <= 1 + len(self.filled) / 200

    @cached_property
    def spread(self) -> float:
        """The standard deviation, with stray values such as 1970 pulled in."""
        return float(np.clip(self.filled, *np.quantile(self.filled, [0.02, 0.98])).std()) + 1


def _vote(ratio: float, unit: float) -> float:
    """Return one point for each factor of `unit` in `ratio`, up to two points either way."""
    return float(np.clip(np.log(ratio) / np.log(unit), -2, 2))

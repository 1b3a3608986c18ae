"""Telling the time of a row's own event from other times: a signup, a publication, a campaign's end.

No one sign is safe. A file may be shuffled or sorted by user, a request id fixes the event's time just as
an article's id fixes its publication, and names may say nothing. So the signs are weighed together. The
weights were set on the synthetic logs of tests/readers/test_event_time.py.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.inference.names import mentions, words

_BIRTH = r"birth.*|born|dob"
_ATTRIBUTE = (
    _BIRTH + r"|sign(ed)?up|sign|regist.*|reg|joined|join|publi[sc].*|pub|releas.*|launch.*|expir.*|deadline"
    r"|install.*|first|last|prev.*|next|since|until|campaign|account|flight"
)
_EITHER = r"start.*|begin|end|ends|ended|updated?|modified|load.*|ingest.*|export.*|etl"
_EVENT = r"imp|impr.*|event|req|request.*|shown|served?|log|logged|view|viewed|bid|auction|exposure"
_BARE = r"time|timestamp|datetime|ts|date|dt|day|hour|utc|ms|t"
_REQUEST = r"(imp|impression|event|req|request|bid|auction|session|query|search|srch|page|visit|display)(id)?"

_DAY = 86400
_WIDEST_ZONE = 14 * 3600
_LEAST_FILLED = 0.9  # A time that is often empty tells of an outcome, such as a click.
_LEAST_REPEATS = 20
_LASTING_ID_ROWS = 30  # more rows than a request usually has
_LONGEST_LOG = 10 * 365 * _DAY
_CLEAR_LEAD = 1.0
_log = logging.getLogger("ctr")

Ids = Callable[[], Iterable[tuple[str, Array]]]  # the name and keys of each column that may hold ids


def find_event_time(times: dict[str, Array], ids: Ids, is_whole: bool) -> str | None:
    """The column that should order the rows, if any.

    `times` has each time column's epoch seconds in the first rows, NaN where empty. `is_whole` says that
    those are all the rows.
    """
    columns = [_Time(name, at, ids) for name, at in times.items() if np.isfinite(at).mean() >= _LEAST_FILLED]
    for column in [column for column in columns if column.is_attribute]:
        columns.remove(column)
        if not columns:
            _log.info(
                f"Column {column.name!r} looks like an attribute, not the time of the event, so it does not "
                "order the rows. If it should, name it with `columns.time`."
            )
    if is_whole:
        columns = [column for column in columns if len(column.distinct) > 1] or columns
    if not columns:
        return None
    rivals = [one for one in columns if not any(one.is_rounding_of(other) for other in columns)]
    leads = {
        one.name: min((one.lead_over(other) for other in rivals if other is not one), default=np.inf)
        for one in rivals
    }
    # In a tie the earlier time wins, since a later one may depend on the outcome.
    best = max(rivals, key=lambda one: (round(leads[one.name], 6), -np.median(one.filled), one.name))
    if leads[best.name] < _CLEAR_LEAD:
        others = ", ".join(repr(one.name) for one in rivals if one is not best)
        _log.warning(
            f"The rows are ordered by {best.name!r}, though it is not clear that this, and not {others}, is "
            "the time of the event. Name that column with `columns.time`."
        )
    return best.name


@dataclass(eq=False)
class _Time:
    name: str
    seconds: Array
    ids: Ids

    def __post_init__(self) -> None:
        self.filled = self.seconds[np.isfinite(self.seconds)]

    def lead_over(self, other: "_Time") -> float:
        """How much more this looks like the event's time than `other` does; negative if less."""
        lead = self.name_score - other.name_score - self.id_penalty + other.id_penalty
        if min(len(self.distinct), len(other.distinct)) == 1:
            # The first rows of a large log may share one day or hour. So may its date of export.
            return lead + (self.is_in_order - other.is_in_order) * 2
        # Logs are mostly written in time order. A sort by an id would also order that id's dates.
        if self.is_in_order or other.is_in_order:
            ahead, behind = (self, other) if self.sweeps < other.sweeps else (other, self)
            trust = 0 if ahead.rows_per_id > behind.rows_per_id > 0 else 0.5 if ahead.rows_per_id else 1
            lead += trust * _vote(other.sweeps / self.sweeps, 3)
        # There are more events than things that they are about.
        lead += _vote(len(self.distinct) / len(other.distinct), 10)
        # An age or a time left to run adds its own spread to the event's.
        lead += _vote(other.spread / self.spread, 2)
        return lead + 2 * (other.is_offset_from(self) - self.is_offset_from(other))

    def is_offset_from(self, other: "_Time") -> bool:
        """Whether this is `other` give or take a lag that does not depend on `other`."""
        both = np.isfinite(self.seconds + other.seconds)
        own, base = self.seconds[both], other.seconds[both]
        if not (own.std() and base.std() and (own - base).std()):
            return False
        related = np.corrcoef([own, base, own - base])
        return bool(related[0, 1] > 0.3 and abs(related[2, 1]) < 0.1 and abs(related[2, 0]) > 0.2)

    def is_rounding_of(self, other: "_Time") -> bool:
        """Whether this is the day or hour of `other`, perhaps in another zone."""
        if len(self.distinct) >= len(other.distinct):
            return False
        apart = (self.seconds - other.seconds)[np.isfinite(self.seconds + other.seconds)]
        low, high = np.quantile(apart, [0.025, 0.975])
        step = self.step if self.is_regular else _DAY if len(self.distinct) == 1 else 0
        return bool(high - low <= 1.1 * step and max(-low, high) <= step + _WIDEST_ZONE)

    @cached_property
    def is_attribute(self) -> bool:
        """Whether this is clearly not the event's time, whatever other times there are."""
        if mentions(self.name, _BIRTH):
            return True
        if mentions(self.name, _ATTRIBUTE):
            return not self.is_in_order and self.rows_per_id > 0
        # The days of a log follow one another, and do not span decades.
        if (self.filled % _DAY).any() or self.is_in_order or len(self.distinct) < _LEAST_REPEATS:
            return False
        low, high = np.quantile(self.filled, [0.05, 0.95])
        return (high - low > _LONGEST_LOG or not self.is_regular) and self.rows_per_id > 0

    @cached_property
    def name_score(self) -> float:
        if mentions(self.name, _ATTRIBUTE):
            return -4
        if mentions(self.name, _EVENT):
            return 2
        if mentions(self.name, _EITHER):
            return -1
        return 1 if words(self.name) and all(mentions(word, _BARE) for word in words(self.name)) else 0

    @cached_property
    def id_penalty(self) -> float:
        """A time that is fixed for each id belongs to that id, unless the ids are requests."""
        if not self.rows_per_id:
            return 0
        return 2.5 if self.rows_per_id >= _LASTING_ID_ROWS and not self.is_regular else 1

    @cached_property
    def rows_per_id(self) -> float:
        """The mean rows for each value of a column that fixes this time: the most of any, or 0."""
        counts = np.bincount(self.codes)
        if ((counts / counts.sum()) ** 2).sum() > 0.5:  # Most rows would agree by chance.
            return 0
        most = 0.0
        for name, keys in self.ids():
            if mentions(name, _REQUEST):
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
    def codes(self) -> Array:
        return np.searchsorted(self.distinct, self.filled)

    @cached_property
    def step(self) -> float:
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
        return max(float(np.abs(np.diff(self.codes)).sum()) / max(len(self.distinct) - 1, 1), 1)

    @cached_property
    def is_in_order(self) -> bool:
        """Sorted either way, but for some jitter or a few files that cover the same times."""
        return len(self.distinct) > 1 and self.sweeps <= 1 + len(self.filled) / 200

    @cached_property
    def spread(self) -> float:
        """The standard deviation, with stray values such as 1970 pulled in."""
        return float(np.clip(self.filled, *np.quantile(self.filled, [0.02, 0.98])).std()) + 1


def _vote(ratio: float, unit: float) -> float:
    """A point for each factor of `unit`, up to two either way."""
    return float(np.clip(np.log(ratio) / np.log(unit), -2, 2))

"""Times in their many spellings, as epoch seconds. A time with no zone is UTC.

Times in digits are read by a kernel, at about 150 ns a row. `strptime` takes over 20 times as long. pyarrow
is quicker on a long column in one known spelling, but not on one row, and importing it would add 0.07 s
to every `ctr predict`: what it saves on half a million ISO times. `python -m benchmarks text_readers`
measures these. Dates with a month's name are rarer, and go to the libraries.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array
from ctr.readers.values.cells import EMPTY, TEXT, Cells
from ctr.schema import Clock

DateOrder = Literal["dmy", "mdy"]

# What a bare number may be. auto: a date in digits or an epoch time. calendar: those or a spreadsheet's
# day number, but no small count. yymmddhh and epoch settle 8 and 10 digits. elapsed: never a date in digits.
_CLOCKS: tuple[Clock, ...] = get_args(Clock)
_AUTO, _CALENDAR, _YYMMDDHH, _EPOCH, _ELAPSED = range(5)
_SHEET_EPOCH, _SHEET_2000, _SHEET_2050 = 25569, 36526, 54789  # as spreadsheets number those New Year's Days
_MONTH_NAME = re.compile(r"(?<![a-z])(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)", re.IGNORECASE)
# `strptime` reads these in a fraction of dateutil's time. It keeps only five layouts compiled.
_LAYOUTS = ("%a, %d %b %Y %H:%M:%S GMT", "%a, %d %b %Y %H:%M:%S %z", "%d %b %Y %H:%M:%S", "%d %b %Y %H:%M")
# The calendar repeats every 400 years. Each of their months starts on this day, counted from 1970.
_MONTH_STARTS = np.arange("0000-01", "0400-02", dtype="datetime64[M]").astype("datetime64[D]").view(np.int64)
_CYCLE_DAYS = _MONTH_STARTS[-1] - _MONTH_STARTS[0]
_LAST_SECOND = 253402300800.0


class Readings(NamedTuple):
    """Each cell's instant if its day comes first and if its month does. NaN where that gives none."""

    dmy: Array
    mdy: Array
    filled: Array

    def order(self) -> DateOrder | None:
        """The order that these cells prove, if any."""
        day_first, month_first = np.isfinite(self.dmy).sum(), np.isfinite(self.mdy).sum()
        return None if day_first == month_first else "dmy" if day_first > month_first else "mdy"

    def seconds(self, order: str | None, usual: str | None = None) -> Array:
        """NaN where a cell is empty or no time. With no `order`, a cell that could be either of two is
        read in the `usual` order, and without that is NaN too.
        """
        if order or self.dmy is self.mdy:
            return self.dmy if order == "dmy" else self.mdy
        earlier = np.fmin(self.dmy, self.mdy)
        either = self.seconds(usual) if usual else np.nan
        return np.where(earlier == np.fmax(self.dmy, self.mdy), earlier, either)


def read_times(cells: Cells, clock: Clock = "auto") -> Readings:
    numbers = cells.numbers()
    dmy, mdy = np.empty(len(cells)), np.empty(len(cells))
    clock_number = _CLOCKS.index(clock)
    unread, twofold = _read_times(cells.text, cells.start, cells.end, numbers.double, clock_number, dmy, mdy)
    if unread:
        rest = np.flatnonzero((numbers.form[:, 0] == TEXT) & np.isnan(dmy) & np.isnan(mdy))
        dmy[rest] = mdy[rest] = [_spelt_out(text) for text in cells.take(rest).texts()]
    return Readings(dmy, mdy if twofold else dmy, numbers.form[:, 0] != EMPTY)


def with_time_parts(keys: Array, numbers: Array, seconds: Array) -> tuple[Array, Array]:
    """Keys with two more columns, the hour and the weekday from 1, and numbers with one, the hour."""
    more_keys = np.empty((len(keys), keys.shape[1] + 2), keys.dtype)
    more_numbers = np.empty((len(keys), numbers.shape[1] + 1), numbers.dtype)
    more_keys[:, :-2], more_numbers[:, :-1] = keys, numbers
    _fill_time_parts(seconds, more_keys, more_numbers)
    return more_keys, more_numbers


def find_clock(name: str, values: Array) -> tuple[Clock, bool]:
    """How a column's bare numbers tell the time, and whether they are plausible as dates at all."""
    values = values[np.isfinite(values)]
    if not len(values):
        return "auto", False
    dates, hours = np.empty(len(values)), np.empty(len(values))
    _read_calendars(values, dates, hours)
    # A stray value must not change how all the others are read.
    as_dates, as_hours = np.isfinite(dates).mean(), np.isfinite(hours).mean()
    if as_hours >= 0.99 and (as_hours > as_dates or "hour" in name.lower()):
        return "yymmddhh", True
    if as_dates >= 0.99:
        return "auto", True
    if (
        re.search("date|day|when", name, re.IGNORECASE)
        and _SHEET_2000 <= values.min() <= values.max() < _SHEET_2050
    ):
        return "calendar", True
    typical = float(np.median(values))
    if typical < 1e8:
        return "elapsed", False
    return "epoch", any(6e8 < typical / unit < 4.2e9 for unit in (1, 1e3, 1e6, 1e9))


@lru_cache(maxsize=1 << 14)
def _spelt_out(text: str) -> float:
    """A date with a month's name. It must give year, month and day, which dateutil would invent."""
    if len(text) > 64 or (text.isalnum() and text.islower()) or not _MONTH_NAME.search(text):
        return np.nan
    for layout in _LAYOUTS:
        with suppress(ValueError):
            moment = datetime.strptime(text, layout)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    from dateutil import parser

    try:
        one, other = (
            parser.parse(text, default=datetime(2000 + n, n, n), tzinfos=_named_zone) for n in (1, 3)
        )
        return one.replace(tzinfo=one.tzinfo or UTC).timestamp() if one == other else np.nan
    except (ValueError, ArithmeticError):
        return np.nan


def _named_zone(name: str | None, offset: int | None) -> int | None:
    """Refuse names such as CST, which mean several zones and which dateutil reads by the machine's."""
    if name and offset is None:
        raise ValueError(name)
    return offset


@kernel
def _fill_time_parts(seconds: Array, keys: Array, numbers: Array) -> None:
    for row in range(len(seconds)):
        if np.isnan(seconds[row]):
            keys[row, -2], keys[row, -1], numbers[row, -1] = 0, 0, np.nan
        else:
            hours = int(np.floor(seconds[row] / 3600))
            # The epoch fell on a Thursday, and Monday is 1.
            keys[row, -2], keys[row, -1], numbers[row, -1] = (
                hours % 24 + 1,
                (hours // 24 + 3) % 7 + 1,
                hours % 24,
            )


@kernel
def _midnight(year: int, month: int, day: int) -> float:
    """The start of a Gregorian date, or NaN if there is no such date."""
    if not (1 <= year <= 9999 and 1 <= month <= 12 and day >= 1):
        return np.nan
    at = year % 400 * 12 + month - 1
    days = _MONTH_STARTS[at] + day - 1
    return (days + year // 400 * _CYCLE_DAYS) * 86400.0 if days < _MONTH_STARTS[at + 1] else np.nan


@kernel
def _yymmddhh(value: float) -> float:
    if not (1e6 <= value < 1e8 and value == np.floor(value) and value % 100 < 24):
        return np.nan
    digits = int(value)
    return _midnight(2000 + digits // 10**6, digits // 10**4 % 100, digits // 100 % 100) + digits % 100 * 3600


@kernel
def _yyyymmdd(value: float) -> float:
    """A date that hours, minutes and seconds may follow, two digits each."""
    if not (1.9e7 <= value < 2.1e13 and value == np.floor(value)) or 1e9 <= value < 2e9:
        return np.nan
    digits = int(value)
    while digits < 10**12:
        digits *= 100
    year, hour, minute, second = digits // 10**10, digits // 10**4 % 100, digits // 100 % 100, digits % 100
    if not (1900 <= year < 2100 and hour < 24 and minute < 60 and second < 60):
        return np.nan
    return _midnight(year, digits // 10**8 % 100, digits // 10**6 % 100) + hour * 3600 + minute * 60 + second


@kernel
def _read_calendars(values: Array, dates: Array, hours: Array) -> None:
    for row in range(len(values)):
        dates[row], hours[row] = _yyyymmdd(values[row]), _yymmddhh(values[row])


@kernel
def _bare_time(value: float, clock: int) -> float:
    size = abs(value)
    if clock == _YYMMDDHH and size < 1e8:
        return _yymmddhh(value)
    if clock != _ELAPSED and not (clock == _EPOCH and 1e9 <= size < 1e10):
        for seconds in (_yyyymmdd(value), _yymmddhh(value)):
            if not np.isnan(seconds):
                return seconds
    if clock == _CALENDAR and size < 1e8:
        return np.rint((value - _SHEET_EPOCH) * 86400) if _SHEET_2000 <= value < _SHEET_2050 else np.nan
    micros = (
        value * 1e6 if size < 1e11 else value * 1e3 if size < 1e14 else value if size < 1e17 else value / 1e3
    )
    return np.rint(micros) / 1e6 if abs(micros) < _LAST_SECOND * 1e6 else np.nan


@kernel
def _digits(text: Array, at: int, last: int, most: Any) -> tuple[int, int]:
    """The number of up to `most` digits at `at`, or -1, and where it ends."""
    value, first = 0, at
    while at < min(last, first + most) and 48 <= text[at] <= 57:
        value = value * 10 + text[at] - 48
        at += 1
    return (value if at > first else -1), at


@kernel
def _time_of_day(text: Array, at: int, last: int) -> float:
    """Microseconds after UTC midnight of `hh[:mm[:ss[.fff]]] [am|pm] [Z|UTC|GMT] [+hh[:mm]]`."""
    two, minute, second, micros = np.int64(2), 0, 0, 0.0
    hour, at = _digits(text, at, last, two)
    if at < last and 48 <= text[at] <= 58:
        minute, at = _digits(text, at + (text[at] == 58), last, two)
    if at < last and 48 <= text[at] <= 58:
        second, at = _digits(text, at + (text[at] == 58), last, two)
        if at < last and (text[at] == 46 or text[at] == 44):
            fraction, stop = _digits(text, at + 1, last, np.int64(12))
            micros, at = np.rint(max(fraction, 0) * 1e6 / 10.0 ** (stop - at - 1)), stop
    at += at < last and text[at] == 32
    if at + 1 < last and text[at + 1] | 32 == 109 and (text[at] | 32 == 97 or text[at] | 32 == 112):
        hour = hour % 12 + 12 * (text[at] | 32 == 112) if 1 <= hour <= 12 else -1
        at += 2 + (at + 2 < last and text[at + 2] == 32)
    if not (0 <= hour <= 23 and 0 <= minute <= 59 and 0 <= second <= 60):
        return np.nan
    if at < last and text[at] | 32 == 122:
        at += 1
    elif at + 2 < last and (text[at] * 256 + text[at + 1]) * 256 + text[at + 2] in (0x555443, 0x474D54):
        at += 3
    if at + 1 < last and (text[at] == 43 or text[at] == 45):
        sign = 1 if text[at] == 43 else -1
        hours, at = _digits(text, at + 1, last, two)
        minutes, at = _digits(text, at + (at < last and text[at] == 58), last, two)
        if not 0 <= hours <= 23:
            return np.nan
        minute -= sign * (hours * 60 + max(minutes, 0))
    return (hour * 3600 + minute * 60 + second) * 1e6 + micros if at == last else np.nan


@inline
def _written_time(text: Array, first: Any, last: Any) -> tuple[float, float]:
    while first < last and text[first] <= 32:
        first += 1
    while first < last and text[last - 1] <= 32:
        last -= 1
    a, at = _digits(text, first, last, np.int64(8))
    width, mark, dmy, mdy = at - first, text[at], np.nan, np.nan
    if width == 8:
        dmy = mdy = _midnight(a // 10**4, a // 100 % 100, a % 100)
    elif at < last and 45 <= mark <= 47:
        b, middle = _digits(text, at + 1, last, np.int64(2))
        c, at = _digits(text, middle + 1, last, np.int64(4))
        if text[middle] == mark and width == 4:
            dmy = mdy = _midnight(a, b, c)
        elif text[middle] == mark and (at - middle == 5 or at - middle == 3):
            year = c if at - middle == 5 else c + (2000 if c < 69 else 1900)
            dmy, mdy = _midnight(year, b, a), _midnight(year, a, b)
    micros = 0.0
    if at < last:
        stop = at
        while stop < last and (text[stop] == 32 or text[stop] == 44 or text[stop] | 32 == 116):
            stop += 1
        micros = _time_of_day(text, stop, last) if stop > at else np.nan
    return (dmy * 1e6 + micros) / 1e6, (mdy * 1e6 + micros) / 1e6


@kernel
def _read_times(
    text: Array, start: Array, end: Array, bare: Array, clock: int, dmy: Array, mdy: Array
) -> tuple[int, int]:
    unread = twofold = 0
    for row in range(len(start)):
        if np.isnan(bare[row, 0]) or text[start[row, 0]] > 57:
            dmy[row], mdy[row] = _written_time(text, np.int64(start[row, 0]), np.int64(end[row, 0]))
        else:
            dmy[row] = mdy[row] = _bare_time(bare[row, 0], clock)
        unread += np.isnan(dmy[row]) and np.isnan(mdy[row])
        twofold += dmy[row] != mdy[row] and not (np.isnan(dmy[row]) and np.isnan(mdy[row]))
    return unread, twofold

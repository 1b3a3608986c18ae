"""Parses times, in their many spellings, as epoch seconds. A time with no zone is UTC.

Times in digits are read by a kernel, at about 150 ns a row. `strptime` takes over 20 times as long. pyarrow
is quicker on a long column in one known spelling, but not on one row, and importing it would add 0.07 s
to every `ctr predict`, which is what it would save on half a million ISO times. `python -m benchmarks
text_readers` measures these. The kernel also reads the times of access logs. Other dates with a month's name
are rarer, and go to `strptime` or dateutil.

In the kernels, `at` is the position of the next byte to read, and `last` is the end of the cell. The bytes
are 32 space, 43 `+`, 44 `,`, 45 `-`, 46 `.`, 47 `/`, 48 to 57 the digits, 58 `:`, 91 `[` and 93 `]`.
`byte | 32` puts a letter in lower case: 97 `a`, 109 `m`, 112 `p`, 116 `t` and 122 `z`.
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

# A column's clock says how to read a bare number:
#   auto      as a date in digits if it is one, such as 20141023, and otherwise as an epoch time
#   calendar  as auto, but a small number is a spreadsheet's day number or else no time
#   yymmddhh  as auto, but up to 8 digits are always YYMMDDHH
#   epoch     as auto, but 10 digits, or more than 14, are always an epoch time
#   elapsed   never as a date in digits
_CLOCKS: tuple[Clock, ...] = get_args(Clock)
_AUTO, _CALENDAR, _YYMMDDHH, _EPOCH, _ELAPSED = range(5)
# The numbers that spreadsheets give to 1 January of 1970, 2000 and 2050.
_SHEET_EPOCH = 25569
_SHEET_2000 = 36526
_SHEET_2050 = 54789
_MONTH_NAME = re.compile(r"(?<![a-z])(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)", re.IGNORECASE)
_MONTHS = np.array([list(name) for name in b"jan feb mar apr may jun jul aug sep oct nov dec".split()])
# `strptime` reads these in a fraction of dateutil's time. It keeps only five layouts compiled.
_LAYOUTS = ("%a, %d %b %Y %H:%M:%S GMT", "%a, %d %b %Y %H:%M:%S %z", "%d %b %Y %H:%M:%S", "%d %b %Y %H:%M")
# The calendar repeats every 400 years. This is the first day of each month of one cycle, counted from 1970.
_MONTH_STARTS = np.arange("0000-01", "0400-02", dtype="datetime64[M]").astype("datetime64[D]").view(np.int64)
_CYCLE_DAYS = _MONTH_STARTS[-1] - _MONTH_STARTS[0]
_LEAST_WITH_FRACTION = 1.9e16  # the year 1900 as YYYYMMDDhhmmssfff
_LAST_SECOND = 253402300800.0  # the end of the year 9999


class ParsedTimes(NamedTuple):
    """A column's epoch seconds under both orders of day and month. NaN where an order gives no valid time."""

    dmy: Array
    mdy: Array
    """This is the same array as `dmy` if the order matters for no cell."""
    filled: Array
    """Marks the cells that are not missing."""

    def order(self) -> DateOrder | None:
        """Return the order under which more cells are valid times, or None in a tie."""
        day_first = np.isfinite(self.dmy).sum()
        month_first = np.isfinite(self.mdy).sum()
        if day_first == month_first:
            return None
        return "dmy" if day_first > month_first else "mdy"

    def seconds(self, order: str | None, usual: str | None = None) -> Array:
        """Return each cell's epoch seconds in this `order`, or NaN if it is empty or not a time.

        If `order` is None, each cell is read in the order that makes it valid. A cell that has two different
        valid readings takes the `usual` order, or is NaN if that is None too.
        """
        if order or self.dmy is self.mdy:
            return self.dmy if order == "dmy" else self.mdy
        earlier = np.fmin(self.dmy, self.mdy)
        later = np.fmax(self.dmy, self.mdy)
        return np.where(earlier == later, earlier, self.seconds(usual) if usual else np.nan)


def read_times(cells: Cells, clock: Clock = "auto") -> ParsedTimes:
    """Parse one column as times. `clock` says how to read bare numbers."""
    numbers = cells.numbers()
    dmy, mdy = np.empty(len(cells)), np.empty(len(cells))
    clock_number = _CLOCKS.index(clock)
    unread, differing = _read_times(
        cells.text, cells.start, cells.end, numbers.double, clock_number, dmy, mdy
    )
    if unread:
        rest = np.flatnonzero((numbers.form[:, 0] == TEXT) & np.isnan(dmy) & np.isnan(mdy))
        dmy[rest] = mdy[rest] = [_time_with_month_name(text) for text in cells.take(rest).texts()]
    return ParsedTimes(dmy, mdy if differing else dmy, numbers.form[:, 0] != EMPTY)


def with_time_parts(keys: Array, numbers: Array, seconds: Array) -> tuple[Array, Array]:
    """Append the hour and the weekday, both counted from 1, to `keys`, and the hour to `numbers`."""
    more_keys = np.empty((len(keys), keys.shape[1] + 2), keys.dtype)
    more_numbers = np.empty((len(keys), numbers.shape[1] + 1), numbers.dtype)
    more_keys[:, :-2] = keys
    more_numbers[:, :-1] = numbers
    _fill_time_parts(seconds, more_keys, more_numbers)
    return more_keys, more_numbers


def shares_of_calendar_times(values: Array) -> tuple[float, float]:
    """Return the shares of some bare numbers that are dates in digits, such as 20141023, and YYMMDDHH."""
    dates = np.empty(len(values))
    hours = np.empty(len(values))
    _read_calendars(values, dates, hours)
    return float(np.isfinite(dates).mean()), float(np.isfinite(hours).mean())


def are_spreadsheet_days(values: Array) -> bool:
    """Return whether all these numbers are a spreadsheet's days between the years 2000 and 2050."""
    return bool(_SHEET_2000 <= values.min() <= values.max() < _SHEET_2050)


@lru_cache(maxsize=1 << 14)
def _time_with_month_name(text: str) -> float:
    """Parse a time such as 23 Oct 2014. Return NaN unless it gives the year, the month and the day."""
    if len(text) > 64 or (text.isalnum() and text.islower()) or not _MONTH_NAME.search(text):
        return np.nan
    for layout in _LAYOUTS:
        with suppress(ValueError):
            moment = datetime.strptime(text, layout)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    from dateutil import parser

    try:
        # dateutil fills in what the text lacks from a default, so two defaults show if it lacks anything.
        one, other = (
            parser.parse(text, default=datetime(2000 + n, n, n), tzinfos=_named_zone) for n in (1, 3)
        )
        return one.replace(tzinfo=one.tzinfo or UTC).timestamp() if one == other else np.nan
    except (ValueError, ArithmeticError):
        return np.nan


def _named_zone(name: str | None, offset: int | None) -> int | None:
    """Refuse a name such as CST, which means several zones. dateutil would go by the machine's own zone."""
    if name and offset is None:
        raise ValueError(name)
    return offset


@kernel
def _fill_time_parts(seconds: Array, keys: Array, numbers: Array) -> None:
    for row in range(len(seconds)):
        if np.isnan(seconds[row]):
            keys[row, -2] = 0
            keys[row, -1] = 0
            numbers[row, -1] = np.nan
        else:
            hours = int(np.floor(seconds[row] / 3600))
            keys[row, -2] = hours % 24 + 1
            keys[row, -1] = (hours // 24 + 3) % 7 + 1  # The epoch fell on a Thursday, and Monday is 1.
            numbers[row, -1] = hours % 24


@kernel
def _midnight(year: int, month: int, day: int) -> float:
    """Return the epoch seconds at the start of a Gregorian date, or NaN if there is no such date."""
    if not (1 <= year <= 9999 and 1 <= month <= 12 and day >= 1):
        return np.nan
    index = year % 400 * 12 + month - 1
    days = _MONTH_STARTS[index] + day - 1
    return (days + year // 400 * _CYCLE_DAYS) * 86400.0 if days < _MONTH_STARTS[index + 1] else np.nan


@kernel
def _yymmddhh(value: float) -> float:
    """Read a number as YYMMDDHH, in the years from 2000. Return NaN if it is not valid."""
    if not (1e6 <= value < 1e8 and value == np.floor(value) and value % 100 < 24):
        return np.nan
    digits = int(value)
    return _midnight(2000 + digits // 10**6, digits // 10**4 % 100, digits // 100 % 100) + digits % 100 * 3600


@kernel
def _yyyymmdd(value: float) -> float:
    """Read a number as YYYYMMDD[hh[mm[ss]]]. Return NaN if it is not valid."""
    if not (1.9e7 <= value < 2.1e13 and value == np.floor(value)) or 1e9 <= value < 2e9:
        return np.nan
    digits = int(value)
    while digits < 10**12:
        digits *= 100
    year = digits // 10**10
    hour = digits // 10**4 % 100
    minute = digits // 100 % 100
    second = digits % 100
    if not (1900 <= year < 2100 and hour < 24 and minute < 60 and second < 60):
        return np.nan
    return _midnight(year, digits // 10**8 % 100, digits // 10**6 % 100) + hour * 3600 + minute * 60 + second


@kernel
def _with_fraction(value: float) -> float:
    """Read a number as YYYYMMDDhhmmss and 3, 6 or 9 digits more, to the second. Return NaN if it is not."""
    for unit in (1e3, 1e6, 1e9):
        if 1.9e13 <= value / unit < 2.1e13:
            # A float is a few milliseconds off, which may take it out of its minute in either direction.
            seconds = _yyyymmdd(np.floor(value / unit + 0.02))
            return _yyyymmdd(np.floor(value / unit - 0.02)) if np.isnan(seconds) else seconds
    return np.nan


@kernel
def _read_calendars(values: Array, dates: Array, hours: Array) -> None:
    for row in range(len(values)):
        dates[row] = (
            _yyyymmdd(values[row]) if values[row] < _LEAST_WITH_FRACTION else _with_fraction(values[row])
        )
        hours[row] = _yymmddhh(values[row])


@kernel
def _bare_time(value: float, clock: int) -> float:
    """Return the epoch seconds of a bare number, or NaN."""
    size = abs(value)
    if clock == _YYMMDDHH and size < 1e8:
        return _yymmddhh(value)
    if clock != _ELAPSED and not (clock == _EPOCH and 1e9 <= size < 1e10):
        for seconds in (_yyyymmdd(value), _yymmddhh(value)):
            if not np.isnan(seconds):
                return seconds
    if clock == _CALENDAR and size < 1e8:
        return np.rint((value - _SHEET_EPOCH) * 86400) if _SHEET_2000 <= value < _SHEET_2050 else np.nan
    # The size of an epoch time tells its unit: seconds, milliseconds, microseconds or nanoseconds.
    micros = (
        value * 1e6 if size < 1e11 else value * 1e3 if size < 1e14 else value if size < 1e17 else value / 1e3
    )
    return np.rint(micros) / 1e6 if abs(micros) < _LAST_SECOND * 1e6 else np.nan


@kernel
def _digits(text: Array, at: int, last: int, most: Any) -> tuple[int, int]:
    """Read up to `most` digits. Return their value, or -1 if there are none, and where they end."""
    value = 0
    first = at
    while at < min(last, first + most) and 48 <= text[at] <= 57:
        value = value * 10 + text[at] - 48
        at += 1
    return (value if at > first else -1), at


@kernel
def _time_of_day(text: Array, at: int, last: int) -> float:
    """Read `hh[:mm[:ss[.fff]]] [am|pm] [Z|UTC|GMT] [+hh[:mm]]` as microseconds after UTC midnight, or NaN."""
    two = np.int64(2)
    minute = 0
    second = 0
    micros = 0.0
    hour, at = _digits(text, at, last, two)
    if at < last and 48 <= text[at] <= 58:
        minute, at = _digits(text, at + (text[at] == 58), last, two)
    if at < last and 48 <= text[at] <= 58:
        second, at = _digits(text, at + (text[at] == 58), last, two)
        if at < last and (text[at] == 46 or text[at] == 44):
            fraction, stop = _digits(text, at + 1, last, np.int64(12))
            micros = np.rint(max(fraction, 0) * 1e6 / 10.0 ** (stop - at - 1))
            at = stop
    at += at < last and text[at] == 32
    if at + 1 < last and text[at + 1] | 32 == 109 and (text[at] | 32 == 97 or text[at] | 32 == 112):
        hour = hour % 12 + 12 * (text[at] | 32 == 112) if 1 <= hour <= 12 else -1
        at += 2 + (at + 2 < last and text[at + 2] == 32)
    if not (0 <= hour <= 23 and 0 <= minute <= 59 and 0 <= second <= 60):
        return np.nan
    if at < last and text[at] | 32 == 122:
        at += 1
    elif at + 2 < last and (text[at] * 256 + text[at + 1]) * 256 + text[at + 2] in (0x555443, 0x474D54):
        at += 3  # UTC or GMT
    if at + 1 < last and (text[at] == 43 or text[at] == 45):
        sign = 1 if text[at] == 43 else -1
        hours, at = _digits(text, at + 1, last, two)
        minutes, at = _digits(text, at + (at < last and text[at] == 58), last, two)
        if not 0 <= hours <= 23:
            return np.nan
        minute -= sign * (hours * 60 + max(minutes, 0))
    return (hour * 3600 + minute * 60 + second) * 1e6 + micros if at == last else np.nan


@kernel
def _long_time(text: Array, first: Any, last: Any, value: float) -> float:
    """Read YYYYMMDDhhmmssfff from its text, since its `value` has lost digits. Return NaN if it is not."""
    seconds = _with_fraction(value)
    whole, at = _digits(text, first, last, np.int64(14))
    fraction, stop = _digits(text, at, last, np.int64(9))
    if np.isnan(seconds) or fraction < 0:  # The text may be a float's, such as 2.0141023e+16.
        return seconds
    return (_yyyymmdd(float(whole)) * 1e6 + np.rint(fraction * 1e6 / 10.0 ** (stop - at))) / 1e6


@kernel
def _month_number(text: Array, at: int) -> int:
    """Return the number of the month whose first three letters are at `at`, or 0."""
    for month in range(12):
        name = _MONTHS[month]
        if text[at] | 32 == name[0] and text[at + 1] | 32 == name[1] and text[at + 2] | 32 == name[2]:
            return month + 1
    return 0


@inline
def _written_time(text: Array, first: Any, last: Any) -> tuple[float, float]:
    """Read a date in digits and an optional time. Return its epoch seconds with the day and the month first.

    The date is YYYYMMDD, or three numbers `a`, `b` and `c` with the same mark between them, or as in an
    access log's [23/Oct/2014:15:00:00 +0000].
    """
    while first < last and text[first] <= 32:
        first += 1
    while first < last and text[last - 1] <= 32:
        last -= 1
    if first < last and text[first] == 91 and text[last - 1] == 93:
        first += 1
        last -= 1
    a, at = _digits(text, first, last, np.int64(8))
    width = at - first
    mark = text[at]
    dmy, mdy = np.nan, np.nan
    if width == 8:
        dmy = mdy = _midnight(a // 10**4, a // 100 % 100, a % 100)
    elif at + 8 < last and mark == 47 and text[at + 1] > 57 and text[at + 4] == 47:
        month = _month_number(text, at + 1)
        year, stop = _digits(text, at + 5, last, np.int64(4))
        if stop == at + 9:
            dmy = mdy = _midnight(year, month, a)
            at = stop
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
        stop = at + (text[at] == 58)
        while stop < last and (text[stop] == 32 or text[stop] == 44 or text[stop] | 32 == 116):
            stop += 1
        micros = _time_of_day(text, stop, last) if stop > at else np.nan
    return (dmy * 1e6 + micros) / 1e6, (mdy * 1e6 + micros) / 1e6


@kernel
def _read_times(
    text: Array, start: Array, end: Array, bare: Array, clock: int, dmy: Array, mdy: Array
) -> tuple[int, int]:
    """Fill `dmy` and `mdy`. Return how many cells are valid in neither order, and in how many the two differ.

    `bare` has each cell's value as a number, or NaN.
    """
    unread = differing = 0
    for row in range(len(start)):
        if np.isnan(bare[row, 0]) or text[start[row, 0]] > 57:
            dmy[row], mdy[row] = _written_time(text, np.int64(start[row, 0]), np.int64(end[row, 0]))
        else:
            seconds = np.nan
            if bare[row, 0] >= _LEAST_WITH_FRACTION and clock in (_AUTO, _CALENDAR):
                seconds = _long_time(text, np.int64(start[row, 0]), np.int64(end[row, 0]), bare[row, 0])
            dmy[row] = mdy[row] = _bare_time(bare[row, 0], clock) if np.isnan(seconds) else seconds
        unread += np.isnan(dmy[row]) and np.isnan(mdy[row])
        differing += dmy[row] != mdy[row] and not (np.isnan(dmy[row]) and np.isnan(mdy[row]))
    return unread, differing

"""Numbers as people write them: amounts with a unit, durations, times of day, versions and intervals.

Each parser in `PARSERS` takes the text of a cell and its `Column`. It returns the number, or None if the text
is not written in that way.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from ctr.schema import Column, Spelling

_CURRENCY = r"[A-Z]{0,3}[$¢£¥֏؋৳฿៛\u20a0-\u20c0＄￡￥]"  # noqa: RUF001
_AMOUNT = re.compile(
    rf"[<>~]? ?(?P<sign>[-+(]?) ?(?P<before>{_CURRENCY}|[A-Z]{{3}} |(?:kr|Rs|Rp)\.? )? ?(?P<inner_sign>[-(]?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?) ?"
    rf"(?P<after>{_CURRENCY}|%|°?[^\W\d_]{{1,4}}(?:/[a-z]{{1,3}})?\.?)?\)?"
)
_SYMBOL = re.compile(rf"{_CURRENCY}|%")
_MONEY = re.compile(rf"{_CURRENCY}|[A-Z]{{3}}")
# No-break spaces, the minus sign and the curly apostrophe, as their ASCII forms.
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "\u202f": " ", "\u2212": "-", "\u2019": "'"})
_SECONDS = {
    name: seconds
    for names, seconds in {
        "w week weeks": 604_800,
        "d day days": 86_400,
        "h hr hrs hour hours": 3600,
        "m min mins minute minutes": 60,
        "s sec secs second seconds": 1,
        "ms millisecond milliseconds": 1e-3,
        "us µs microsecond microseconds": 1e-6,
        "ns nanosecond nanoseconds": 1e-9,
    }.items()
    for name in names.split()
}
_TERM = re.compile(r"([-+]?\d+(?:\.\d+)?) ?([a-zµ]+),? ?")
_CLOCK = re.compile(r"([-+]?)(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")
_ISO_DURATION = re.compile(r"(-?)p((?:[\d.]+[wd])*)(?:t((?:-?[\d.]+[hms])+))?")
_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:z|utc|(?P<zone_sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_VERSION = re.compile(r"v?(\d{1,6})(?:\.(\d{1,6}))?(?:\.(\d{1,6}))?(?:[-+._ (a-z].*)?", re.IGNORECASE)
_BOUND = r"([-+]?(?:inf|\d+(?:\.\d*)?(?:e[-+]?\d+)?))"
_INTERVAL = re.compile(rf"[(\[]{_BOUND}, ?{_BOUND}[)\]]", re.IGNORECASE)
_LONGEST = 64  # the most characters of a cell that the patterns are tried on


class Amount(NamedTuple):
    """The parts of a text such as -$1,200.50."""

    digits: str
    """The number as it is written, with its decimal and thousands marks."""
    unit: str
    is_negative: bool

    @property
    def decimal(self) -> str | None:
        """The decimal mark that the digits prove, or None: 1,234 could have either."""
        marks = re.findall("[.,]", self.digits)
        if not marks or re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", self.digits):
            return None
        if marks.count(marks[-1]) == 1:
            return marks[-1]
        return "," if marks[-1] == "." else "."  # A mark that is repeated separates thousands.


def split_amount(text: str) -> Amount | None:
    """Split a number with an optional sign and unit into its parts. Return None for any other text."""
    match = _AMOUNT.fullmatch(text.translate(_TYPOGRAPHY)) if len(text) <= _LONGEST else None
    if not match or (match["before"] and match["after"]) or text.count("(") != text.count(")"):
        return None
    unit = (match["before"] or match["after"] or "").strip()
    signs = match["sign"] + match["inner_sign"]
    return Amount(match["digits"], unit, is_negative=signs not in ("", "+"))


def is_symbol(unit: str) -> bool:
    """Return whether a unit is a currency sign or %. A letter may instead be part of a name, as in 4G."""
    return bool(_SYMBOL.fullmatch(unit))


def is_currency(unit: str) -> bool:
    """Return whether a unit is a currency sign or a code of three capitals, such as USD."""
    return bool(_MONEY.fullmatch(unit))


def amount(text: str, column: Column) -> float | None:
    """Parse a number that has one of the column's units, or no unit.

    A percentage becomes a fraction, as in a spreadsheet. Brackets make a number negative, as in accounts.

    >>> [amount(text, Column("", "number", units=("$", "€", "%"))) for text in ("($1,200)", "3,5 €", "12%")]
    [-1200.0, 3.5, 0.12]
    """
    parts = split_amount(text)
    if not parts or parts.unit not in (*column.units, ""):
        return None
    whole, _, fraction = parts.digits.partition(parts.decimal or column.decimal)
    if not re.fullmatch(r"\d*|\d{1,3}([.,' ]\d{2,3})*[.,' ]\d{3}", whole) or not f"0{fraction}".isdecimal():
        return None
    whole_digits = re.sub("[^0-9]", "", whole)
    exponent = -2 if parts.unit == "%" else 0
    number = float(f"0{whole_digits}.{fraction}0e{exponent}")
    return -number if parts.is_negative else number


def duration(text: str, column: Column | None = None) -> float | None:
    """Parse a duration as seconds, rounded to the microsecond.

    >>> [duration(text) for text in ("1 days 02:00:00", "-1 day, 23:59:00", "PT1H30M", "1h 5s", "3:45")]
    [93600.0, -60.0, 5400.0, 3605.0, 225.0]
    """
    text = text.lower()
    sign = 1
    if iso := _ISO_DURATION.fullmatch(text[:_LONGEST]):
        text = iso[2] + (iso[3] or "")
        sign = -1 if iso[1] else 1
    elif re.fullmatch(r"-[^-:]+", text):  # -1h30m is all negative, whereas -1 days +23:00:00 is a sum
        text = text[1:]
        sign = -1
    if not 0 < len(text) <= _LONGEST:
        return None
    # Any number of terms such as 2h may be followed by a clock such as 03:45.
    total = 0.0
    position = 0
    while (term := _TERM.match(text, position)) and term[2] in _SECONDS:
        total += float(term[1]) * _SECONDS[term[2]]
        position = term.end()
    if clock := _CLOCK.fullmatch(text, position):
        seconds = int(clock[2] or 0) * 3600 + int(clock[3]) * 60 + float(clock[4])
        total += -seconds if clock[1] == "-" else seconds
    elif position < len(text):
        return None
    return round(sign * total, 6)


def time_of_day(text: str, column: Column | None = None) -> float | None:
    """Parse a time of day as seconds after midnight. A time with a zone is converted to UTC.

    >>> [time_of_day(text) for text in ("13:45", "1:45:00 PM", "15:45+02:00", "25:00")]
    [49500.0, 49500.0, 49500.0, None]
    """
    match = _TIME_OF_DAY.fullmatch(text.translate(_TYPOGRAPHY).lower())
    if not match or not (match["minute"] or match["half"]):
        # It may be written as the duration since midnight.
        seconds = None if ":" in text and "day" not in text else duration(text)
        return seconds if seconds is not None and 0 <= seconds < 86_400 else None
    hour = int(match["hour"])
    if hour > 23 or (match["half"] and not 1 <= hour <= 12):
        return None
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "p" else 0)
    zone = int(match["zone_hours"] or 0) * 3600 + int(match["zone_minutes"] or 0) * 60
    if match["zone_sign"] == "-":
        zone = -zone
    local = hour * 3600 + int(match["minute"] or 0) * 60 + float(match["second"] or 0)
    return round((local - zone) % 86_400, 6)


def version(text: str, column: Column | None = None) -> float | None:
    """Parse a version as a number that keeps versions in order, so that 4.10 comes after 4.9."""
    match = _VERSION.fullmatch(text[:_LONGEST])
    if not match:
        return None
    major, minor, patch = (int(part or 0) for part in match.groups())
    return major + min(minor, 999) / 1e3 + min(patch, 99) / 1e5


def interval(text: str, column: Column | None = None) -> float | None:
    """Parse an interval such as (0, 5] as its middle. If one end is infinite, go 1 inside the other end."""
    match = _INTERVAL.fullmatch(text) if len(text) <= _LONGEST else None
    if not match:
        return None
    low, high = float(match[1]), float(match[2])
    if math.isinf(low):
        return 0.0 if math.isinf(high) else high - 1
    return low + 1 if math.isinf(high) else (low + high) / 2


PARSERS: dict[Spelling, Callable[[str, Column], float | None]] = {
    "plain": lambda text, column: None,
    "amount": amount,
    "duration": duration,
    "time of day": time_of_day,
    "version": version,
    "interval": interval,
}

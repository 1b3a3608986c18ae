"""Numbers as people write them: amounts with a unit, durations, times of day, versions and intervals.

Each reader takes the text of a cell, and gives its number, or None if it is no such thing.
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
    r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)? ?(?:([ap])\.?m\.?)? ?(?:z|utc|([-+])(\d\d):?(\d\d)?)?"
)
_VERSION = re.compile(r"v?(\d{1,6})(?:\.(\d{1,6}))?(?:\.(\d{1,6}))?(?:[-+._ (a-z].*)?", re.IGNORECASE)
_BOUND = r"([-+]?(?:inf|\d+(?:\.\d*)?(?:e[-+]?\d+)?))"
_INTERVAL = re.compile(rf"[(\[]{_BOUND}, ?{_BOUND}[)\]]", re.IGNORECASE)
_LONGEST = 64


class Amount(NamedTuple):
    digits: str
    unit: str
    is_negative: bool

    @property
    def decimal(self) -> str | None:
        """The decimal mark that the digits prove, if any: 1,234 proves none."""
        marks = re.findall("[.,]", self.digits)
        if not marks or re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", self.digits):
            return None
        return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")


def split_amount(text: str) -> Amount | None:
    found = _AMOUNT.fullmatch(text.translate(_TYPOGRAPHY)) if len(text) <= _LONGEST else None
    if not found or (found["before"] and found["after"]) or text.count("(") != text.count(")"):
        return None
    signs = found["sign"] + found["inner_sign"]
    return Amount(found["digits"], (found["before"] or found["after"] or "").strip(), signs not in ("", "+"))


def is_symbol(unit: str) -> bool:
    """Whether a unit cannot be part of a name, as the G of 4G is."""
    return bool(_SYMBOL.fullmatch(unit))


def is_currency(unit: str) -> bool:
    return bool(_MONEY.fullmatch(unit))


def amount(text: str, column: Column) -> float | None:
    """A percentage is a fraction, as in a spreadsheet. Brackets make a loss, as in accounts.

    >>> [amount(text, Column("", "number", units=("$", "€", "%"))) for text in ("($1,200)", "3,5 €", "12%")]
    [-1200.0, 3.5, 0.12]
    """
    found = split_amount(text)
    if not found or found.unit not in (*column.units, ""):
        return None
    whole, _, fraction = found.digits.partition(found.decimal or column.decimal)
    if not re.fullmatch(r"\d*|\d{1,3}([.,' ]\d{2,3})*[.,' ]\d{3}", whole) or not f"0{fraction}".isdecimal():
        return None
    number = float(f"0{re.sub('[^0-9]', '', whole)}.{fraction}0e{-2 if found.unit == '%' else 0}")
    return -number if found.is_negative else number


def duration(text: str, column: Column | None = None) -> float | None:
    """In seconds, to the microsecond.

    >>> [duration(text) for text in ("1 days 02:00:00", "-1 day, 23:59:00", "PT1H30M", "1h 5s", "3:45")]
    [93600.0, -60.0, 5400.0, 3605.0, 225.0]
    """
    text, sign, total, at = text.lower(), 1, 0.0, 0
    if iso := _ISO_DURATION.fullmatch(text[:_LONGEST]):
        text, sign = iso[2] + (iso[3] or ""), -1 if iso[1] else 1
    elif re.fullmatch(r"-[^-:]+", text):  # -1h30m is all negative, whereas -1 days +23:00:00 is a sum
        text, sign = text[1:], -1
    if not 0 < len(text) <= _LONGEST:
        return None
    while (term := _TERM.match(text, at)) and term[2] in _SECONDS:
        total, at = total + float(term[1]) * _SECONDS[term[2]], term.end()
    if clock := _CLOCK.fullmatch(text, at):
        seconds = int(clock[2] or 0) * 3600 + int(clock[3]) * 60 + float(clock[4])
        total += -seconds if clock[1] == "-" else seconds
    elif at < len(text):
        return None
    return round(sign * total, 6)


def time_of_day(text: str, column: Column | None = None) -> float | None:
    """Seconds after midnight; in UTC if it has a zone.

    >>> [time_of_day(text) for text in ("13:45", "1:45:00 PM", "15:45+02:00", "25:00")]
    [49500.0, 49500.0, 49500.0, None]
    """
    found = _TIME_OF_DAY.fullmatch(text.translate(_TYPOGRAPHY).lower())
    if not found or not (found[2] or found[4]):
        seconds = None if ":" in text and "day" not in text else duration(text)
        return seconds if seconds is not None and 0 <= seconds < 86_400 else None
    hour = int(found[1])
    if hour > 23 or (found[4] and not 1 <= hour <= 12):
        return None
    hour = hour % 12 + 12 * (found[4] == "p") if found[4] else hour
    zone = int(f"{found[5]}1") * (int(found[6]) * 3600 + int(found[7] or 0) * 60) if found[5] else 0
    return round((hour * 3600 + int(found[2] or 0) * 60 + float(found[3] or 0) - zone) % 86_400, 6)


def version(text: str, column: Column | None = None) -> float | None:
    """A number that puts versions in order, so that 4.10 comes after 4.9."""
    if not (found := _VERSION.fullmatch(text[:_LONGEST])):
        return None
    major, minor, patch = (int(part or 0) for part in found.groups())
    return major + min(minor, 999) / 1e3 + min(patch, 99) / 1e5


def interval(text: str, column: Column | None = None) -> float | None:
    """The middle of an interval such as (0, 5], or one beyond the end of one that has only one."""
    if len(text) > _LONGEST or not (found := _INTERVAL.fullmatch(text)):
        return None
    low, high = float(found[1]), float(found[2])
    if math.isinf(low):
        return 0.0 if math.isinf(high) else high - 1
    return low + 1 if math.isinf(high) else (low + high) / 2


READERS: dict[Spelling, Callable[[str, Column], float | None]] = {
    "plain": lambda text, column: None,
    "amount": amount,
    "duration": duration,
    "time of day": time_of_day,
    "version": version,
    "interval": interval,
}

"""Lengths of time as users type them."""

import math
from datetime import timedelta

from ctr.errors import SettingError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def seconds(text: str | float | timedelta) -> float:
    """The length of '90s', '30m', '1.5h', '1d' or '2w'. A bare number is seconds; zero is allowed."""
    try:
        if isinstance(text, str):
            typed = text.strip().lower()
            length = float(typed[:-1]) * _UNITS[typed[-1]] if typed[-1:] in _UNITS else float(typed)
        else:
            length = text.total_seconds() if isinstance(text, timedelta) else float(text)
    except (TypeError, ValueError):
        length = math.nan
    if not 0 <= length < math.inf:
        raise SettingError(f"{text!r} is not a length of time; write it like 90s, 30m, 6h, 1d or 2w")
    return length

"""Durations as users type them, such as 30m or 2w, and durations and times as they read them."""

import math
from datetime import timedelta

from ctr.errors import SettingError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def seconds(text: str | float | timedelta) -> float:
    """Return a duration such as '90s', '30m', '1.5h' or '2w' in seconds.

    A number is taken as seconds already. Text other than '0' needs a unit.
    """
    try:
        if isinstance(text, str):
            typed = text.strip().lower()
            length = 0.0 if typed == "0" else float(typed[:-1]) * _SECONDS_PER_UNIT[typed[-1]]
        elif isinstance(text, timedelta):
            length = text.total_seconds()
        else:
            length = float(text)
    except (KeyError, TypeError, ValueError):
        length = math.nan
    if not 0 <= length < math.inf:
        raise SettingError(f"{text!r} is not a length of time; write it like 90s, 30m, 6h, 1d or 2w")
    return length


def in_words(length: float) -> str:
    """Return a number of seconds as a person would say it, such as '90 minutes' or '1 day'."""
    units = {"day": 86400, "hour": 3600, "minute": 60}
    unit = next((name for name, size in units.items() if length == size or length >= 2 * size), "second")
    count = round(length / units.get(unit, 1), 1)
    return f"{count:,g} {unit}{'' if count == 1 else 's'}"


def moment(epoch_seconds: float) -> str:
    """Return a time as users would type it, such as '2025-01-31 12:00:00'. It is in UTC."""
    import numpy as np  # here, so that `ctr --help` does not wait for it

    return str(np.datetime64(math.floor(epoch_seconds), "s")).replace("T", " ")

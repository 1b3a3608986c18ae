"""Infers how a column of bare numbers would be read as times."""

import numpy as np

from ctr.dataset.rows import Array
from ctr.readers.inference.names import Hint
from ctr.readers.values.times import are_spreadsheet_days, shares_of_calendar_times
from ctr.schema import Clock

_LEAST_DATE = 10_000  # No spelling of a date gives a smaller number.
_PLAUSIBLE_SECONDS = (6e8, 2.6e9)  # from 1989 to 2052


def find_clock(name: str, values: Array) -> tuple[Clock, bool]:
    """Return the clock that fits a column of bare numbers, and whether they are plausible as dates at all."""
    values = values[np.isfinite(values)]
    if not len(values):
        return "auto", False
    if values.max() < _LEAST_DATE:
        return "elapsed", False
    # A stray value must not change how all the others are read.
    date_share, hour_share = shares_of_calendar_times(values)
    if hour_share >= 0.99 and (hour_share > date_share or Hint.HOUR.is_in(name)):
        return "yymmddhh", True
    if date_share >= 0.99:
        return "auto", True
    if Hint.DATE.is_in(name) and are_spreadsheet_days(values):
        return "calendar", True
    if np.median(values) < 1e8:
        return "elapsed", False
    low, high = np.quantile(values[values > 0], (0.1, 0.9))
    earliest, latest = _PLAUSIBLE_SECONDS
    return "epoch", any(earliest < low / unit <= high / unit < latest for unit in (1, 1e3, 1e6, 1e9))

"""The settings of a simulated log."""

from dataclasses import dataclass
from typing import Literal

from ctr._core.checking import Checked, between
from ctr.errors import SettingError

DRIFT_ROWS = 100_000
"""The number of rows over which `Simulation.drift` is measured."""


@dataclass(frozen=True)
class Simulation(Checked):
    """The settings of a synthetic click log.

    A simulation is a stretch of an endless log. Each row depends only on its number and the other settings,
    not on `rows` or `start`, so a log is the same however it is cut up.

    Attributes:
        rows: The number of rows, from 1 to 10 billion.
        seed: The seed that draws the rows. Logs that differ only in seed have the same true effects, so
            they make a matching training and test set.
        shape: The kind of log. "ads" has readable ids, timestamps, numbers and a list column. "criteo" has
            13 counts and 26 hashed categories, distributed like those of Criteo's 2014 log.
        click_rate: The mean true probability at the start of the endless log, from 0.0001 to 0.99. Under
            drift, the mean wanders from there.
        drift: How many times the true effects and the ids are replaced in every 100,000 rows, from 0 to 100.
            The change is gradual.
        truth: Whether to add the column `true_probability`, which gives the best possible loss.
        world: The seed that draws the true effects.
        start: The number of the first row. Set it to continue where another log ended.
        rows_per_day: How many rows fall in each day of the "ads" shape's timestamps, from 10,000 to 100
            million.
        click_delay: The mean delay from an impression to its click in `write_events`, in seconds, up to a
            day. Delays are exponentially distributed.
        conversion_rate: About what share of the clicks convert, up to 0.99. Above 0, the "ads" shape gains
            the column `converted_at`, and with `truth` also `true_conversion_probability`, which is the
            chance that a click on the row converts.
        conversion_delay: About the mean delay from a click to its conversion, in seconds. Delays are spread
            over many orders of magnitude, and are longest on a television and shortest on a phone.
        longest_conversion_delay: No delay is longer than this many seconds, which must exceed the mean.
        censored: Whether to leave out the conversions that come after the last row, as a real log does.
            This alone depends on `rows`.

    Raises:
        SettingError: If a value has the wrong type or is out of range.
    """

    rows: int = between(10_000, 1, 10**10)
    seed: int = between(0, 0, 2**31 - 1)
    shape: Literal["ads", "criteo"] = "ads"
    click_rate: float = between(0.2, 1e-4, 0.99)
    drift: float = between(0.0, 0, 100)
    truth: bool = False
    world: int = between(0, 0, 2**31 - 1)
    start: int = between(0, 0, 10**10)
    rows_per_day: int = between(20_000, 10_000, 10**8)
    click_delay: float = between(300.0, 0, 86_400)
    conversion_rate: float = between(0.0, 0, 0.99)
    conversion_delay: float = between(86_400.0, 1)
    longest_conversion_delay: float = between(7 * 86_400.0, 1, 365 * 86_400)
    censored: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conversion_rate and self.shape != "ads":
            raise SettingError(f"conversions need times, which the {self.shape!r} shape lacks; use 'ads'")
        if self.conversion_delay >= self.longest_conversion_delay:
            raise SettingError("`conversion_delay` is a mean, so it must be below `longest_conversion_delay`")
        if self.censored and not self.conversion_rate:
            raise SettingError("`censored` leaves out conversions; give `conversion_rate` too")

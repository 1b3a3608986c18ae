"""What to simulate."""

from dataclasses import dataclass
from typing import Literal

from ctr._core.checking import Checked, between

DRIFT_ROWS = 100_000


@dataclass(frozen=True)
class Simulation(Checked):
    """A stretch of an endless log. A row depends on its number and these settings, never on `rows`."""

    rows: int = between(10_000, 1, 10**10)
    seed: int = between(0, 0, 2**31 - 1)
    """Picks the rows. Logs that differ in seed alone make a matching training and test set."""
    shape: Literal["ads", "criteo"] = "ads"
    click_rate: float = between(0.2, 1e-4, 0.99)
    """The mean true probability at row 0. Under drift it wanders from there."""
    drift: float = between(0.0, 0, 100)
    """How many times the world turns over, in effects and ids, every 100,000 rows."""
    truth: bool = False
    """Add the column `true_probability`, which gives the best possible loss."""
    world: int = between(0, 0, 2**31 - 1)
    """Picks the true effects."""
    start: int = between(0, 0, 10**10)
    """The number of the first row, to go on where another log ended."""
    rows_per_day: int = between(20_000, 10_000, 10**8)
    """The pace of the "ads" shape's timestamps."""
    click_delay: float = between(300.0, 0, 86_400)
    """The mean of the exponential delay, in seconds, from impression to click in `write_events`."""

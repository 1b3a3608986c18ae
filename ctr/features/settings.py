"""The `[features]` table of a spec."""

from dataclasses import dataclass

from ctr._core.checking import Checked, between


@dataclass(frozen=True)
class FeatureSettings(Checked):
    """How columns become tokens for the learners and numbers for the trees."""

    min_count: int = between(2, 1)
    bins: int = between(16, 2, 1024)
    prior: float = between(3.0, 1e-6)
    crosses: tuple[tuple[str, ...], ...] = ()
    auto_crosses: int = between(24, 0, 1024)
    item_columns: int = between(256, 0, 100_000)
    headroom: float = between(0.25, 0, 1000)
    lag: float | None = between(None, 0)
    """In a timed log, the most seconds by which a training row's counts and rates are out of date."""
    blocks: tuple[str, ...] = ()
    """Registered feature blocks to add to the built-in ones."""

"""How a member says which of its settings may be tuned."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Dimension:
    """A setting that `tune` draws from `low` to `high` on a log scale; whole numbers where those are."""

    name: str
    low: float = 0
    high: float = 0
    factor: float | None = None
    """If given, training's own search multiplies or divides the setting by this while that pays."""
    choices: tuple[str, ...] = ()
    """Instead of a range."""


@dataclass(frozen=True)
class EarlyStopping:
    """The setting that counts a member's rounds, and how far a trial may take it."""

    setting: str
    most: int


@dataclass(frozen=True)
class Density:
    """What is known of a dense log, whose ids recur often enough for long embeddings."""

    ids: tuple[str, ...]
    """Its columns of such ids, less those that another determines; none if a member has been given them."""
    has_numbers: bool


class Search(Protocol):
    """What `Member.search` steers. Each trial is fitted on training rows and scored on validation rows."""

    fields: int
    """Of the member's tokens."""
    density: Density | None

    @property
    def best(self) -> Any:
        """The best settings so far."""

    def is_tunable(self, name: str) -> bool:
        """Whether this setting has an effect, and the user has left it alone."""

    def improves(self, changes: dict[str, Any], errors: float = 1) -> bool:
        """Try the tunable ones of these changes. Keep them if they gain this many standard errors."""

    def climbs(self, name: str, *factors: float) -> bool:
        """Multiply a tunable setting while that pays, by the first of these factors that does."""

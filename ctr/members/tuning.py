"""All that training's search and `ctr tune` ask of a kind of member: one `Tuning` object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ctr.members.member import Layout

Changes = dict[str, Any]
"""New values for some of a member's settings. Training applies only those that the user has not given."""


@dataclass(frozen=True)
class Dimension:
    """A setting that may be tuned.

    Attributes:
        name: The setting's name in the member's table.
        low, high: The range from which `ctr tune` draws it, on a log scale. Integers give integers.
        factor: If given, training's own search multiplies or divides the setting by this while that helps.
        choices: The values to choose from, in place of a range.
    """

    name: str
    low: float = 0
    high: float = 0
    factor: float | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class EarlyStopping:
    """How a member stops early.

    Attributes:
        setting: The setting that counts its rounds, such as `epochs` or `trees`.
        most: The most rounds of a trial.
    """

    setting: str
    most: int


@dataclass(frozen=True)
class Density:
    """What members are told of a dense log, whose ids recur often enough for long embeddings."""

    ids: tuple[str, ...]
    """The columns of such ids. Empty if training has added a member for just those columns."""
    has_numbers: bool


class Search(Protocol):
    """A search for one member's settings, which `Tuning.search` steers."""

    density: Density | None

    @property
    def fields(self) -> int:
        """The number of fields among the member's tokens."""

    @property
    def best(self) -> Any:
        """The best settings so far."""

    def is_tunable(self, name: str) -> bool:
        """Return whether this setting has an effect, and the user has not given it."""

    def try_changes(self, changes: Mapping[str, Any], errors: float = 1) -> bool:
        """Try the tunable ones of these changes, and keep them if they gain `errors` standard errors."""

    def climb(self, name: str, *factors: float) -> bool:
        """Multiply a setting while that helps, by the first factor that does. Return whether one did."""


class Tuning:
    """How a kind of member is tuned. Subclass it to set the attributes or to override a method.

    Attributes:
        search_space: The settings that may be tuned.
        second_start: Settings to try first, too far from the defaults for small steps to reach.
        early_stopping: How the member stops early, if it can.
        regulariser: The setting that matters most on a large log, which a race tunes on all the rows.
        leaf_settings: The settings that have an effect only if the member takes leaves.
        unused_settings: The fields of its settings class that this kind ignores.
        takes_bags: Whether the member averages `bags` fits.
        suits_one_pass: Whether it loses nothing by learning a file in the file's order, with ids uncounted.
    """

    search_space: tuple[Dimension, ...] = ()
    second_start: Mapping[str, Any] = {}
    early_stopping: EarlyStopping | None = None
    regulariser: str | None = None
    leaf_settings: tuple[str, ...] = ()
    unused_settings: tuple[str, ...] = ()
    takes_bags = False
    suits_one_pass = False

    def search(self, search: Search) -> None:
        """Steer `search`: try the other starting points, then each dimension in turn."""
        search.try_changes(self.second_start)
        for start in self.dense_starts(search.density) if search.density else ():
            search.try_changes(start)
        for dimension in self.search_space:
            if dimension.factor:
                first = dimension.factor if self._tries_larger_first(search.best) else 1 / dimension.factor
                search.climb(dimension.name, first, 1 / first)

    def dense_starts(self, density: Density) -> list[Changes]:
        """Return starting points for a log of this `density`, whose best settings lie far from the usual."""
        return []

    def for_size(self, rows: int, mean_weight: float) -> Changes:
        """Return changes to the defaults for this many `rows`, each of `mean_weight` impressions."""
        return {}

    def for_more_rows(self, settings: Any, growth: float) -> Changes:
        """Return changes to `settings` that were tuned on a sample, for `growth` times as many rows."""
        return {}

    def for_narrow_rows(self, settings: Any, narrowing: float) -> Changes:
        """Return changes to `settings` for a matrix with `narrowing` times fewer tokens a row than a log."""
        return {}

    def without_leaves(self, settings: Any, searched: bool) -> Changes:
        """Return changes to `settings` for a stack with no trees. `searched` says if a search follows."""
        return {}

    def most_rounds(self, settings: Any) -> int:
        """Return how far early stopping may take a member with these `settings`."""
        return self.early_stopping.most if self.early_stopping else 0

    def token_cost(self, settings: Any, layout: "Layout") -> float:
        """Return the time to learn a token with these `settings` and `layout`, if a linear model takes 1."""
        return 1

    def _tries_larger_first(self, settings: Any) -> bool:
        return True


class OnlineTuning(Tuning):
    """The tuning of a member that learns in passes, and whose settings have `epochs`."""

    early_stopping = EarlyStopping("epochs", 24)

    def for_more_rows(self, settings: Any, growth: float) -> Changes:
        return {"epochs": max(round(settings.epochs / growth**0.5), 1)}

    def _tries_larger_first(self, settings: Any) -> bool:
        """Needing many epochs suggests that the steps are too small."""
        return settings.epochs > 3

"""The `[features]` table of a spec."""

from dataclasses import dataclass

from ctr._core.checking import Checked, between
from ctr.errors import SettingError


@dataclass(frozen=True)
class FeatureSettings(Checked):
    """Settings for how columns become tokens for the learners and numbers for the trees.

    Training may adjust a default to suit the log or the memory budget.

    Attributes:
        min_count: How many times an id must be seen to get its own slot in the learners. Rarer ids share
            their column's rare token. At least 1.
        bins: The most quantile bins for each number, from 2 to 1,024. Missing values have a further bin.
        prior: The smoothing of a target encoding, as a weight of rows at the base rate. An id's rate is
            `(clicks + prior * base rate) / (weight + prior)`. At least 1e-6.
        crosses: The crosses to add, each a tuple of two to four names of categories or numbers.
        auto_crosses: The most crosses that training may choose in addition, from 0 to 1,024.
        item_columns: How many of the commonest list items or sparse features get their own column in the
            trees' matrix, from 0 to 100,000.
        headroom: The spare slots for ids that arrive after training, as a share of the slots in use, from 0
            to 1,000.
        lag: In a timed log, the most seconds by which a training row's counts and rates are out of date.
            None lets training choose it.
        activity: In a timed log, the keys whose recent impressions and clicks are counted. Each is a tuple
            of one to three columns of ids. None lets training choose them.
        compared: With `columns.slate`, the columns whose numbers and recent activity are compared within
            each slate. None lets training take those that vary within slates.
        co_occurrence: Two columns of ids, each of which is described by the ids that it meets in the other;
            or none. None lets training choose them.
        blocks: The names of registered feature blocks to add after the built-in ones.

    Raises:
        SettingError: If a value has the wrong type or is out of range.
    """

    min_count: int = between(2, 1)
    bins: int = between(16, 2, 1024)
    prior: float = between(3.0, 1e-6)
    crosses: tuple[tuple[str, ...], ...] = ()
    auto_crosses: int = between(24, 0, 1024)
    item_columns: int = between(256, 0, 100_000)
    headroom: float = between(0.25, 0, 1000)
    lag: float | None = between(None, 0)
    activity: tuple[tuple[str, ...], ...] | None = None
    compared: tuple[str, ...] | None = None
    co_occurrence: tuple[str, ...] | None = None
    blocks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.co_occurrence and not len(self.co_occurrence) == len(set(self.co_occurrence)) == 2:
            raise SettingError(f"co_occurrence must name two columns or none, not {list(self.co_occurrence)}")

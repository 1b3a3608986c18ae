"""Decides how a log is trained. Every threshold that chooses a regime, or budgets a search, is here."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ctr.model.plan import Plan, Regime, ValidationKind
from ctr.model.settings import Effort

if TYPE_CHECKING:
    from ctr.training.data.loading import Log
    from ctr.training.job import Job

FOLDS = 5
"""Rows without times are cut into this many folds, of which a search may use only some."""


@dataclass(frozen=True)
class Thresholds:
    """The sizes at which training changes its plan. A cell is one key, number or list item of one row.

    Budgets count cells and tokens, never seconds, so that a busy machine trains the same model.
    """

    most_rows_in_memory: int = 200_000
    least_rows_in_memory: int = 2_000
    memory_per_cell: int = 256
    """Between those two, memory holds one cell for this many bytes of the budget, but `least_cells`."""
    least_cells: int = 1 << 19
    stored_share: float = 0.2
    """The share of the budget for a larger log's parsed rows. The rest of them go to disk."""
    sample_rows: int = 100_000
    """The most rows of a large log that the search starts on, and the most that are scored."""
    least_rows_to_validate: int = 10
    latest_share: float = 0.15
    """The share of a timed log that is held out, and the share of each of its folds."""
    random_share: float = 0.1
    """The share of an untimed log that is held out, up to `sample_rows`."""
    fold_cells: int = 4_000_000
    """The cells that all of the search's folds may have together."""
    enough_validation_rows: int = 14_000
    """The search takes no further fold once its folds score this many rows."""
    bag_cells: int = 4_000_000
    most_bags: int = 4
    cross_cells: int = 2_500_000
    """A small log may have more crosses than usual, up to `most_crosses`, within this many cells."""
    most_crosses: int = 48
    """On folds of Amazon's access log, 48 crosses gained 0.3% over 24."""
    tries_settings: bool = True
    """If not, the learners keep their settings, and validation rows only stop them early."""
    least_cells_to_hold_out: float = math.inf
    """From this many cells on, a log is trained as a large one even if it is in memory, to fit trees once."""
    tree_step_share: float = 1.0
    """In memory, boosted trees take this share of their usual step. Half gained up to 0.2% on real logs."""
    further_members: tuple[str, ...] = ()
    """Those that join the default members. `ctr.training.further_members` has their settings."""
    dense_members: tuple[str, ...] = ("fm_ids", "net")
    """Those that join in place of `further_members` on a dense log."""
    search_tokens: int = 60_000_000
    """What one member's trials may cost. On splits of eight real logs, 150 million gained at most 0.06%."""
    dense_search_tokens: int = 400_000_000
    """Beside `dense_members`, this longer search gained nothing on parts of MovieLens-1M."""
    most_raced_cells: int = 17_000_000
    """Beyond this, one pass over a sparse log is about the best, and a race would be slow."""
    race_heats: int = 4
    race_tokens: int = 500_000_000
    least_rows_for_dense_members: int = 50_000
    """On real logs of 25,000 to 42,000 rows, a network added at most 0.15% to the stack, and often hurt."""
    least_dense_ids: int = 100
    rows_per_dense_id: int = 8
    """A column is dense if it has `least_dense_ids` ids, with this many rows each on average."""
    least_dense_recurrence: float = 0.6
    """Ids that pass with their session or their day are of no use to later rows, however common."""
    co_occurrence_factors: int = 16
    """On a split of MovieLens-1M, 8 numbers for each id gained 1.9%, 16 gained 2.1% and 32 gained 2.4%."""
    few_columns: int = 16
    """In a log with more columns, all the ids together must have `rows_per_dense_id` rows each."""
    rows_of_usual_bins: int = 40_000
    most_bins: int = 64
    least_rows_for_one_pass: int = 500_000
    least_bytes_for_one_pass: int = 8 << 20
    held_out_of_one_pass: int = 50_000
    least_row_epochs_to_fit_once: int = 200_000
    least_rows_to_shard: int = 30_000
    """On fewer, mixing the copies of a cluster costs accuracy and saves no time."""


_MORE_TREES = ("shallow_trees", "deep_trees")
# With a hold-out, quick lost 1.4% on splits of 20,000 narrow rows, and under 0.3% on larger sparse logs.
THRESHOLDS: dict[Effort, Thresholds] = {
    "quick": Thresholds(
        enough_validation_rows=4_000,
        bag_cells=1_000_000,
        most_bags=2,
        tries_settings=False,
        least_cells_to_hold_out=800_000,
    ),
    "normal": Thresholds(),
    "high": Thresholds(
        fold_cells=25_000_000,
        enough_validation_rows=200_000,
        bag_cells=40_000_000,
        most_bags=8,
        cross_cells=10_000_000,
        most_crosses=96,
        search_tokens=1_000_000_000,
        dense_search_tokens=1_000_000_000,
        most_raced_cells=150_000_000,
        race_tokens=5_000_000_000,
        co_occurrence_factors=32,
        tree_step_share=0.5,
        further_members=(*_MORE_TREES, "probit", "net_encodings", "net_short_steps"),
        dense_members=(
            *_MORE_TREES, "fm_ids", "net", "ffm_long", "net_wide", "net_long_steps", "net_ids",
        ),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class LogFacts:
    """All that a plan depends on in the data."""

    rows: int
    sample_rows: int
    """How many of the rows are in memory."""
    sample_cells: int
    is_timed: bool = False
    is_read_once: bool = False
    has_validation_rows: bool = False
    dense_ids: tuple[str, ...] = ()

    @property
    def is_in_memory(self) -> bool:
        return self.sample_rows == self.rows and not self.is_read_once

    @property
    def width(self) -> float:
        """The mean number of cells in a row."""
        return self.sample_cells / self.sample_rows


def make_plan(facts: LogFacts, job: "Job") -> Plan:
    """Return the plan for a log with these facts. It depends on its arguments alone."""
    limits = job.thresholds
    may_search = job.settings.search and facts.rows >= limits.least_rows_to_validate
    tunes_learners = may_search and bool(job.settings.online_members)
    validation = _validation(facts, job)

    regime: Regime = "hold-out"
    is_worth_racing = facts.dense_ids or facts.rows * facts.width <= limits.most_raced_cells
    if facts.is_read_once:
        regime = "one pass"
    elif facts.is_in_memory and validation != "held out":
        regime = "in memory"
    elif tunes_learners and limits.tries_settings and is_worth_racing:
        regime = "race"
    in_memory = regime == "in memory"
    held_out_share = _held_out_share(facts, regime, limits) if validation == "held out" else 0.0

    dense_ids = facts.dense_ids if tunes_learners else ()
    is_large_and_dense = bool(dense_ids) and facts.rows >= limits.least_rows_for_dense_members
    added_members = limits.dense_members if is_large_and_dense else limits.further_members
    if not (tunes_learners and job.is_tunable("members")):
        added_members = ()
    adds_dense_members = is_large_and_dense and bool(added_members)

    # Ids and their co-occurrence do the work in an untimed dense log, and a sample says little about either.
    is_sample_useful = not adds_dense_members or facts.is_timed
    searches = may_search and (in_memory or (limits.tries_settings and is_sample_useful))
    sample_rows = min(facts.sample_rows, limits.sample_rows)
    search_rows = facts.rows if in_memory else sample_rows
    search_cells = min(round((1 - held_out_share) * facts.sample_rows), search_rows) * facts.width
    must_find_embeddings = in_memory and bool(facts.dense_ids) and not adds_dense_members
    search_tokens = limits.dense_search_tokens if must_find_embeddings else limits.search_tokens
    enough_folds = math.ceil(FOLDS * limits.enough_validation_rows / search_rows)
    return Plan(
        regime,
        facts.rows,
        validation,
        held_out_share=held_out_share,
        scored_rows=sample_rows if validation == "held out" else 0,
        search_rows=search_rows if searches else 0,
        folds=_clipped(min(limits.fold_cells // search_cells, enough_folds), FOLDS) if searches else 1,
        search_tokens=search_tokens if searches and limits.tries_settings else 0,
        race_heats=limits.race_heats if regime == "race" else 0,
        race_tokens=limits.race_tokens if regime == "race" else 0,
        dense_ids=dense_ids,
        added_members=added_members,
        bags=_bags(facts, job),
        bins=job.settings.features.bins if in_memory else _bins((1 - held_out_share) * facts.rows, job),
        crosses=_crosses(facts, job),
    )


def rows_in_memory(cells_per_row: float, job: "Job") -> int:
    """Return how many rows of this width are held in memory: a whole log, or the sample of a larger one."""
    limits = job.thresholds
    cells = max(job.settings.memory_bytes / limits.memory_per_cell, limits.least_cells)
    return int(min(max(cells / cells_per_row, limits.least_rows_in_memory), limits.most_rows_in_memory))


def may_read_once(log: "Log", job: "Job") -> bool:
    """Return whether one pass in the file's order would do, and the file could be read again if not."""
    settings = job.settings
    schema = log.schema
    if settings.search or "features.auto_crosses" in job.overrides:
        return False
    if schema.time or schema.group or schema.monotone or len(schema.outcome_names) > 1:
        return False
    return (log.source.size or 0) > job.thresholds.least_bytes_for_one_pass and all(
        settings.kind_of(name).tuning.suits_one_pass and settings.of_member(name).epochs == 1
        for name in settings.members
    )


def _validation(facts: LogFacts, job: "Job") -> ValidationKind:
    if facts.has_validation_rows:
        return "given"
    if not facts.is_in_memory or _is_fitted_once(facts, job):
        return "held out"
    return "folds" if facts.rows >= job.thresholds.least_rows_to_validate else "none"


def _held_out_share(facts: LogFacts, regime: Regime, limits: Thresholds) -> float:
    if facts.is_read_once:
        return limits.held_out_of_one_pass / facts.rows
    if facts.is_timed:
        return limits.latest_share
    share = limits.random_share
    if regime == "race":  # nothing is lost by holding out as many rows as a fold would, since all is refitted
        share = min(max(limits.enough_validation_rows / facts.rows, share), 1 / FOLDS)
    return min(share, min(limits.sample_rows, facts.sample_rows) / facts.rows)


def _bags(facts: LogFacts, job: "Job") -> int:
    settings = job.settings
    takes_bags = any(settings.kind_of(name).tuning.takes_bags for name in settings.members)
    if not (takes_bags and job.is_tunable("bags")):
        return settings.bags
    return _clipped(job.thresholds.bag_cells // (facts.rows * facts.width), job.thresholds.most_bags)


def _crosses(facts: LogFacts, job: "Job") -> int:
    usual = job.settings.features.auto_crosses
    if not job.is_tunable("features.auto_crosses"):
        return usual
    room = job.thresholds.cross_cells / facts.rows - facts.width
    return max(_clipped(room, job.thresholds.most_crosses), usual)


def _bins(rows: float, job: "Job") -> int:
    """As in any histogram, the best number of bins grows as the cube root of the rows."""
    bins = job.settings.features.bins
    if not job.is_tunable("features.bins"):
        return bins
    growth = max(rows / job.thresholds.rows_of_usual_bins, 1) ** (1 / 3)
    return _clipped(round(bins * growth), job.thresholds.most_bins)


def _is_fitted_once(facts: LogFacts, job: "Job") -> bool:
    """A quick run, and a long one with no search and no trees, use a hold-out so that they train only once.

    A short run is quick to fit a second time on all the rows, which lowers the loss by about 0.06%.
    """
    settings = job.settings
    if facts.sample_cells >= job.thresholds.least_cells_to_hold_out:
        return True
    if settings.search or settings.uses_matrix:
        return False
    epochs = max(settings.of_member(name).epochs for name in settings.members)
    return facts.rows * epochs >= job.thresholds.least_row_epochs_to_fit_once


def _clipped(count: float, most: int) -> int:
    return int(min(max(count, 1), most))

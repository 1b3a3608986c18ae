"""Decides how a log is trained. Every threshold that chooses a regime, or budgets its work, is here."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ctr.model.plan import Plan

if TYPE_CHECKING:
    from ctr.training.data.loading import Log
    from ctr.training.job import Job

FOLDS = 5
"""Rows without times are cut into this many folds, of which a search may use only some."""
DENSE_MEMBERS = ("fm_ids", "net")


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
    fold_cells: int = 2_500_000
    """The cells that all of the search's folds may have together."""
    bag_cells: int = 4_000_000
    most_bags: int = 4
    search_tokens: int = 150_000_000
    dense_search_tokens: int = 400_000_000
    most_raced_cells: int = 15_000_000
    """Beyond this, one pass over a sparse log is about the best, and a race would be slow."""
    race_heats: int = 4
    least_rows_for_dense_members: int = 50_000
    """On real logs of 25,000 to 42,000 rows, a network added at most 0.15% to the stack, and often hurt."""
    least_dense_ids: int = 100
    rows_per_dense_id: int = 8
    """A column is dense if it has `least_dense_ids` ids, with this many rows each on average."""
    least_dense_recurrence: float = 0.6
    """Ids that pass with their session or their day are of no use to later rows, however common."""
    few_columns: int = 16
    """In a log with more columns, all the ids together must have `rows_per_dense_id` rows each."""
    rows_of_usual_bins: int = 40_000
    most_bins: int = 64
    least_rows_for_one_pass: int = 500_000
    least_bytes_for_one_pass: int = 8 << 20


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


def make_plan(facts: LogFacts, job: "Job") -> Plan:
    """Return the plan for a log with these facts. It depends on its arguments alone."""
    settings = job.settings
    limits = job.thresholds
    searches = settings.search and facts.rows >= limits.least_rows_to_validate
    plan = Plan("in memory", facts.rows, "given", bags=settings.bags, bins=settings.features.bins)
    if searches:
        plan = replace(plan, search_rows=facts.sample_rows, search_tokens=limits.search_tokens)
    in_memory = facts.sample_rows == facts.rows and not facts.is_read_once

    if not facts.has_validation_rows and (not in_memory or _is_fitted_once(facts, job)):
        scored = min(limits.sample_rows, facts.sample_rows)
        share = limits.latest_share if facts.is_timed else min(limits.random_share, scored / facts.rows)
        plan = replace(plan, validation="held out", held_out_share=share, scored_rows=scored)
    elif not facts.has_validation_rows:
        plan = replace(plan, validation="folds" if facts.rows >= limits.least_rows_to_validate else "none")

    cells_per_row = facts.sample_cells / facts.sample_rows
    if facts.is_read_once:
        plan = replace(plan, regime="one pass")
    elif in_memory and plan.validation != "held out":
        if job.is_tunable("bags") and any(
            settings.kind_of(name).tuning.takes_bags for name in settings.members
        ):
            plan = replace(plan, bags=_clipped(limits.bag_cells // facts.sample_cells, limits.most_bags))
        if facts.dense_ids:
            plan = replace(plan, search_tokens=limits.dense_search_tokens)
    else:
        kept = 1 - plan.held_out_share
        search_rows = min(round(kept * plan.search_rows), limits.sample_rows)
        plan = replace(plan, regime="hold-out", search_rows=search_rows)
        if job.is_tunable("features.bins"):
            # As in any histogram, the best number of bins grows as the cube root of the rows.
            growth = max(kept * facts.rows / limits.rows_of_usual_bins, 1) ** (1 / 3)
            plan = replace(plan, bins=_clipped(round(plan.bins * growth), limits.most_bins))
        is_quick = kept * facts.rows * cells_per_row <= limits.most_raced_cells
        if searches and settings.online_members and (facts.dense_ids or is_quick):
            plan = replace(plan, regime="race", race_heats=limits.race_heats)

    if searches:
        plan = replace(plan, folds=_clipped(limits.fold_cells // (plan.search_rows * cells_per_row), FOLDS))
    if searches and facts.dense_ids and settings.online_members:
        adds = job.is_tunable("members") and facts.rows >= limits.least_rows_for_dense_members
        plan = replace(plan, dense_ids=facts.dense_ids, added_members=DENSE_MEMBERS if adds else ())
    return plan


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
    if schema.time or schema.group or len(schema.outcome_names) > 1:
        return False
    return (log.source.size or 0) > job.thresholds.least_bytes_for_one_pass and all(
        settings.kind_of(name).tuning.suits_one_pass and settings.of_member(name).epochs == 1
        for name in settings.members
    )


def _is_fitted_once(facts: LogFacts, job: "Job") -> bool:
    """With no search and no trees, a long run uses a hold-out, so that it trains only once.

    A short run is quick to fit a second time on all the rows, which lowers the loss by about 0.06%.
    """
    settings = job.settings
    if settings.search or settings.uses_matrix:
        return False
    epochs = max(settings.of_member(name).epochs for name in settings.members)
    return facts.rows * epochs >= job.thresholds.most_rows_in_memory


def _clipped(count: float, most: int) -> int:
    return int(min(max(count, 1), most))

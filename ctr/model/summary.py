"""What training saw and measured, as it is kept in a model."""

from collections.abc import Callable
from dataclasses import dataclass

from ctr._core.notebook import html_summary
from ctr.metrics.estimates import HARDLY_RANKS
from ctr.model.plan import Plan


@dataclass(frozen=True)
class Score:
    """How one member, or the stack, did on the validation rows. A figure is `None` where it is undefined.

    Attributes:
        name: The member's name, or "stack".
        log_loss: The mean log loss.
        normalized_entropy: The log loss, divided by that of always predicting these rows' click rate.
        auc: The area under the ROC curve.
        calibration: Predicted clicks, divided by actual clicks.
        weight: The member's weight in the stack.
        log_loss_interval: A 95% confidence interval of the log loss.
        grouped_auc: The mean AUC within each of the log's requests, if it has any.
    """

    name: str
    log_loss: float
    normalized_entropy: float | None
    auc: float | None
    calibration: float | None
    weight: float | None = None
    log_loss_interval: tuple[float, float] | None = None
    grouped_auc: float | None = None


@dataclass(frozen=True)
class Coverage:
    """The share of a column's values that were new to the model, and the share that were missing."""

    column: str
    unseen: float
    missing: float


@dataclass(frozen=True)
class LearningCurve:
    """A member's own log loss on validation rows as it was tuned, after each of `steps` epochs or trees."""

    member: str
    unit: str
    steps: tuple[int, ...]
    losses: tuple[float, ...]


@dataclass(frozen=True)
class Conversions:
    """What training found in a log whose labels are times of conversions.

    Attributes:
        as_of: The epoch seconds at which the log was taken.
        horizon: The seconds within which a conversion counted. If none was given, the oldest row's age.
        share_to_come: The estimated share of the rows' conversions that had not come yet.
        delay_columns: The columns that change the delay.
    """

    as_of: float
    horizon: float
    share_to_come: float
    delay_columns: tuple[str, ...]


@dataclass(frozen=True)
class ClosingTable:
    """The validation scores as they are shown, in a terminal or a notebook.

    Attributes:
        title: What the model was trained on.
        caption: Which rows the scores are from.
        header: The columns' names.
        rows: One for each member, and last the stack's. It is empty if nothing was held out.
        warning: A sentence to show after the table, if there is cause.
    """

    title: str
    caption: str
    header: list[str]
    rows: list[list[str | float | None]]
    warning: str = ""

    def html(self, title: str, *sentences: str) -> str:
        """Return the table for a notebook, under this title and these further sentences."""
        cells = [
            [f"{cell:.4f}" if isinstance(cell, float) else cell or "" for cell in row] for row in self.rows
        ]
        return html_summary(title, filter(None, [*sentences, self.warning, self.caption]), self.header, cells)


@dataclass(frozen=True, repr=False)
class Summary:
    """What training saw and measured: `Model.summary`. Further learning does not change it.

    Attributes:
        rows: The rows of the training log.
        positives: The clicks among them.
        held_out_rows: The validation rows on which `scores` were measured.
        scores: A `Score` for each member, and last the stack's. Empty if the rows were too few to validate.
        coverage: Each column's unseen and missing values among the validation rows.
        validation: How the validation rows were chosen, in words.
        beats_base_rate: Whether the stack's loss is below that of the training click rate, beyond chance.
        copies: How many of `rows` were copies of others, and were left out.
        impressions: If each row counts many impressions, their total; otherwise 0.
        curves: The members' learning curves from the search.
        plan: How the model was trained, if that was recorded. After K-fold training, the first fold's plan.
        request: The column within whose values `Score.grouped_auc` was measured.
        is_half_life_given: Whether the user chose `half_life`, so that a stream does not tune it. None if
            that was not recorded.
        conversions: What was found of late conversions, if training was given their times.
    """

    rows: int
    positives: int
    held_out_rows: int = 0
    scores: tuple[Score, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    validation: str = "not recorded"
    beats_base_rate: bool | None = None
    copies: int = 0
    impressions: int = 0
    curves: tuple[LearningCurve, ...] = ()
    plan: Plan | None = None
    request: str | None = None
    is_half_life_given: bool | None = None
    conversions: Conversions | None = None

    def __repr__(self) -> str:
        text = f"{self.rows:,} rows, {self.positives:,} positives"
        if self.scores:
            text += f"; log loss {self.scores[-1].log_loss:.5f} on {self.held_out_rows:,} held-out rows"
        return f"Summary({text})"

    def _repr_html_(self) -> str:
        table = self.closing_table()
        return table.html(table.title, f"Plan: {self.plan}" if self.plan else "")

    def closing_table(self) -> ClosingTable:
        """Return the table with which training ends."""
        title = f"Trained on {self.rows:,} rows with {self.positives:,} positives"
        if self.impressions:
            title += f" in {self.impressions:,} impressions"
        if self.copies:
            title += f", less {self.copies:,} copies"
        if not self.scores:
            return ClosingTable(title, "They are too few to hold any out.", [], [])
        verdict = "No better than the base rate, within chance, on" if self.beats_base_rate is False else "On"
        caption = f"{verdict} {self.held_out_rows:,} held-out rows ({self.validation}):"
        columns: dict[str, Callable[[Score], str | float | None]] = {
            "member": lambda score: score.name,
            "log loss": lambda score: score.log_loss,
            "normalized entropy": lambda score: score.normalized_entropy,
            "AUC": lambda score: score.auc,
            "AUC in requests": lambda score: score.grouped_auc,
            "calibration": lambda score: score.calibration,
            "stack weight": lambda score: score.weight,
            "log loss, 95%": lambda score: _interval_text(score.log_loss_interval),
        }
        warning = ""
        grouped_auc = self.scores[-1].grouped_auc
        if grouped_auc is None:
            del columns["AUC in requests"]
        elif grouped_auc < HARDLY_RANKS:
            warning = (
                f"The frozen model hardly ranks: within each {self.request!r} its AUC is {grouped_auc:.2f}, "
                "where chance gives 0.5."
            )
        rows = [[cell(score) for cell in columns.values()] for score in self.scores]
        return ClosingTable(title, caption, list(columns), rows, warning)


def _interval_text(interval: tuple[float, float] | None) -> str | None:
    return None if interval is None else f"{interval[0]:.5f} to {interval[1]:.5f}"

"""What a stream tells its user: rolling metrics, and the decisions that it takes."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.metrics.entropy import entropy, row_losses

QUALITY_FIGURES = ("log_loss", "normalized_entropy", "calibration")


@dataclass(frozen=True)
class Report:
    """One thing that a stream has to say: a line of `ctr stream`'s output.

    Attributes:
        event: The kind of report. `metrics` scores the latest rows. `hold` and `resume` say that the guard
            has begun or ceased to withhold rows, and `change` that it took a change as real. `skip` says that
            rows were recognised as already learned. `refresh` gives the result of a challenger's trial.
            `adopt` and `rollback` say that the model was replaced. `summary` ends a run.
        message: The report in words, for people.
        figures: Its values by name, for programs. docs/streaming.md lists them for each event.
    """

    event: Literal["metrics", "hold", "resume", "change", "skip", "refresh", "adopt", "rollback", "summary"]
    message: str
    figures: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `metrics.jsonl` holds it.

        Returns:
            One flat dict of `event`, each of the figures, and `message`.
        """
        return {"event": self.event, **self.figures, "message": self.message}


@dataclass
class Meter:
    """Running sums that score predictions, each of which was made before its row was learned."""

    rows: int = 0
    positives: int = 0
    weight: float = 0.0
    """The sum of the rows' weights. The sums below are weighted by them."""
    clicks: float = 0.0
    predicted: float = 0.0
    loss: float = 0.0
    corrections: int = 0
    """How many times a row was learned again as it ripened. These count in the sums, but not as `rows`."""

    def add(self, rows: Rows, probability: Array) -> None:
        """Count labelled rows, and the probability that was predicted for each."""
        sums = (self.weight, self.clicks, self.predicted, self.loss)
        terms = np.stack([np.ones(len(rows)), rows.labels, probability, row_losses(rows.labels, probability)])
        # Adding one row at a time rounds alike however the rows are split, which np.sum does not.
        running = np.cumsum(np.column_stack([sums, terms * rows.weights]), axis=1)
        self.weight, self.clicks, self.predicted, self.loss = running[:, -1].tolist()
        impressions = int(np.count_nonzero(rows.are_impressions))
        self.rows += impressions
        self.corrections += len(rows) - impressions
        self.positives += int(np.count_nonzero(rows.labels))

    def figures(self) -> dict[str, Any]:
        """Return the metrics under the names that `ctr evaluate` uses, with None where one is undefined."""
        normalized_entropy = None
        if 0 < self.clicks < self.weight:
            normalized_entropy = float(self.loss / self.weight / entropy(self.clicks / self.weight))
        return {
            "rows": self.rows,
            "positives": self.positives,
            "log_loss": self.loss / self.weight if self.weight else None,
            "normalized_entropy": normalized_entropy,
            "calibration": self.predicted / self.clicks if self.clicks else None,
        }

    def __str__(self) -> str:
        figures = self.figures()
        return ", ".join(
            f"{name.replace('_', ' ')} " + ("-" if figures[name] is None else f"{figures[name]:.4f}")
            for name in QUALITY_FIGURES
        )

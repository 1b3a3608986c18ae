"""What a stream tells its user: rolling metrics, and the decisions that it takes."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.metrics.entropy import entropy, row_losses


@dataclass(frozen=True)
class Report:
    """One line of output: `message` for people, and `figures` for programs."""

    event: Literal["metrics", "hold", "resume", "change", "skip", "refresh", "adopt", "rollback", "summary"]
    message: str
    figures: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"event": self.event, **self.figures, "message": self.message}


@dataclass
class Meter:
    """Scores predictions that were made before their rows were learned."""

    rows: int = 0
    positives: int = 0
    sums: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    """Of the weights, and weighted of the labels, probabilities and losses."""

    def add(self, rows: Rows, probability: Array) -> None:
        terms = np.stack([np.ones(len(rows)), rows.labels, probability, row_losses(rows.labels, probability)])
        # Adding one row at a time rounds alike however the rows are split, which np.sum does not.
        running = np.cumsum(np.column_stack([self.sums, terms * rows.weights]), axis=1)
        self.sums = tuple(running[:, -1].tolist())
        self.rows += len(rows)
        self.positives += int(np.count_nonzero(rows.labels))

    @property
    def log_loss(self) -> float:
        return self.sums[3] / self.sums[0] if self.sums[0] else math.inf

    def figures(self) -> dict[str, Any]:
        """As `ctr evaluate` names them. A figure is `None` where it is undefined."""
        weight, clicks, predicted, _ = self.sums
        return {
            "rows": self.rows,
            "positives": self.positives,
            "log_loss": self.log_loss if weight else None,
            "normalized_entropy": self.log_loss / entropy(clicks / weight) if 0 < clicks < weight else None,
            "calibration": predicted / clicks if clicks else None,
        }

    def __str__(self) -> str:
        figures = self.figures()
        return ", ".join(
            f"{name.replace('_', ' ')} " + ("-" if figures[name] is None else f"{figures[name]:.4f}")
            for name in ("log_loss", "normalized_entropy", "calibration")
        )

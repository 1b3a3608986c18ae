"""Scores and compares settings by their logits on validation rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Batch, Rows
from ctr.members import Validation
from ctr.metrics.entropy import logit_losses
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.model.settings import Metric

# A change must lower the loss by this share, and by this much, or it is noise that costs time.
_WORTHWHILE = 1e-4
_NEGLIGIBLE = 1e-6
_BLEND_WEIGHTS = (0.1, 0.3, 0.7)
CLEAR_WIN = 2
"""The standard errors by which a change must win if it has a cost that validation does not show."""


@dataclass(frozen=True)
class Trial:
    """Settings, with their validation logits and each row's term of the loss, which is the terms' mean."""

    settings: Any
    logits: Array
    losses: Array
    curve: tuple[tuple[int, float], ...] = ()
    """The member's own log loss after each number of epochs or trees that was scored."""
    cost: float = 0
    """The tokens that the trial learned from, at a linear model's cost."""

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def beats(self, other: "Trial", errors: float) -> bool:
        """Return whether the loss is lower by this many standard errors, and by enough to matter."""
        saved = other.losses - self.losses
        noise = errors * saved.std() / math.sqrt(len(saved))
        return bool(saved.mean() > max(noise, _WORTHWHILE * other.loss, _NEGLIGIBLE))


@dataclass(frozen=True)
class Scorer:
    """Scores a member's validation logits. Given a partner's logits, it scores the two together.

    Scored alone, a learner with leaves is tuned into a copy of the trees, which adds nothing to the stack.
    """

    label: Array
    weight: Array
    metric: Metric = "log_loss"
    partner: Array | None = None

    @staticmethod
    def of(rows: Rows, metric: Metric, partner: Array | None = None) -> "Scorer":
        return Scorer(rows.labels, rows.weights, metric, partner)

    def trial(self, settings: Any, logits: Array) -> Trial:
        """Score the logits of some settings; with a partner, the mean of the two members' logits."""
        return Trial(
            settings, logits, self._losses(logits if self.partner is None else (logits + self.partner) / 2)
        )

    def log_loss(self, logits: Array) -> float:
        """Return the log loss of the logits alone, whatever the metric and the partner."""
        return float(np.average(logit_losses(self.label, logits), weights=self.weight))

    def validation(self, batch: Batch) -> Validation:
        """Return these rows, as a batch member stops early on them."""
        is_plain_log_loss = self.partner is None and self.metric == "log_loss"
        return Validation(batch, None if is_plain_log_loss else self._blend_loss)

    def _blend_loss(self, logits: Array) -> float:
        """Return the loss of about the best blend with the partner, which weak logits hardly move."""
        if self.partner is None:
            return float(self._losses(logits).mean())
        blends = (self.partner + weight * (logits - self.partner) for weight in _BLEND_WEIGHTS)
        return min(float(self._losses(blend).mean()) for blend in blends)

    def _losses(self, logits: Array) -> Array:
        if self.metric == "auc":
            outcomes, source = Outcomes.of_rates(self.label, self.weight)
            auc = Ranking(outcomes, logits[source]).auc()
            if auc.influence:  # with these terms, a difference of two trials has DeLong's standard error
                influence = np.bincount(source, outcomes.weighted(auc.influence, slice(None)), len(logits))
                return 1 - auc.value - len(logits) * influence
        return self.weight * logit_losses(self.label, logits)

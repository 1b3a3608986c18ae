"""Scores and compares settings by their logits on validation rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.model.spec import Metric

# A change must lower the loss by this share, and by this much, or it is noise that costs time.
_WORTHWHILE, _NEGLIGIBLE = 1e-4, 1e-6
_SHARES = (0.1, 0.3, 0.7)


@dataclass(frozen=True)
class Trial:
    """Settings, with their validation logits and each row's part in the loss, which is the mean of those."""

    settings: Any
    logits: Array
    losses: Array
    curve: tuple[tuple[int, float], ...] = ()
    """The member's own log loss after each number of epochs or trees that was tried."""

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def beats(self, other: "Trial", errors: float) -> bool:
        """Whether the loss is lower by this many standard errors, and by enough to matter."""
        saved = other.losses - self.losses
        noise = errors * saved.std() / math.sqrt(len(saved))
        return bool(saved.mean() > max(noise, _WORTHWHILE * other.loss, _NEGLIGIBLE))


@dataclass(frozen=True)
class Scorer:
    """Scores a member's validation logits; given a partner's, by how well the two do together.

    Scored alone, a learner with leaves is tuned into a copy of the trees, which adds nothing to the stack.
    """

    label: Array
    weight: Array
    metric: Metric = "log_loss"
    partner: Array | None = None

    @staticmethod
    def of(rows: Rows, metric: Metric, partner: Array | None = None) -> "Scorer":
        return Scorer(rows.labels, rows.weights, metric, partner)

    def trial(self, settings: Any, logits: list[Array]) -> Trial:
        """With a partner, the mean of the two is scored."""
        own = np.concatenate(logits)
        return Trial(settings, own, self._losses(own if self.partner is None else (own + self.partner) / 2))

    def log_loss(self, logits: Array) -> float:
        return float(np.average(np.logaddexp(0, logits) - self.label * logits, weights=self.weight))

    def blend_loss(self, logits: Array) -> float:
        """The loss of about the best blend with the partner. The weaker `logits` are, the less it moves."""
        if self.partner is None:
            return float(self._losses(logits).mean())
        return min(
            float(self._losses(self.partner + share * (logits - self.partner)).mean()) for share in _SHARES
        )

    def _losses(self, logits: Array) -> Array:
        if self.metric == "auc":
            sample, rows = Outcomes.of_rates(self.label, self.weight)
            auc = Ranking(sample, logits[rows]).auc()
            if auc.influence:  # with it, a difference has DeLong's standard error
                influence = np.bincount(rows, sample.weighted(auc.influence, slice(None)), len(logits))
                return 1 - auc.value - len(logits) * influence
        return self.weight * (np.logaddexp(0, logits) - self.label * logits)

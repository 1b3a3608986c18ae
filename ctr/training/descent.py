"""A coordinate search over one learner's settings, judged on held-out rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Batch
from ctr.members import Learner
from ctr.members.base import DivergedError
from ctr.model.spec import Spec
from ctr.training.fitting import epochs

_MOST_EPOCHS, _MOST_MOVES = 24, 4
# A change must lower the loss by this share, and by this much, or it is noise that costs time.
_WORTHWHILE, _NEGLIGIBLE = 1e-4, 1e-6


@dataclass(frozen=True)
class Trial:
    """Settings, with their held-out logits and each row's loss."""

    settings: Any
    logits: Array
    losses: Array

    def beats(self, other: "Trial", errors: float) -> bool:
        """Whether the loss is lower by this many standard errors, and by enough to matter."""
        saved = other.losses - self.losses
        noise = errors * saved.std() / math.sqrt(len(saved))
        return bool(saved.mean() > max(noise, _WORTHWHILE * other.losses.mean(), _NEGLIGIBLE))


@dataclass(frozen=True)
class Judge:
    """Scores a member's held-out logits; given a partner's, by how well the mean of the two does.

    Judged alone, a learner with leaves is tuned into a copy of the trees, which adds nothing to the stack.
    """

    label: Array
    weight: Array
    partner: Array | None = None

    def trial(self, settings: Any, logits: list[Array]) -> Trial:
        own = np.concatenate(logits)
        z = own if self.partner is None else (own + self.partner) / 2
        return Trial(settings, own, self.weight * (np.logaddexp(0, z) - self.label * z))


class Descent(ABC):
    """Keeps the best trial so far. If the number of epochs is open, each trial stops early."""

    def __init__(self, name: str, spec: Spec, judge: Judge, budget: float) -> None:
        self.name, self.spec, self.judge, self.budget = name, spec, judge, budget

    @abstractmethod
    def lessons(self, settings: Any) -> tuple[list[tuple[Learner, Batch, Batch]], float]:
        """For each fold an untrained learner, its rows and its held-out rows; and the cost of one epoch."""

    def start(self, settings: Any) -> None:
        self.best = self._attempt(settings)

    def improves(self, changes: dict[str, Any]) -> bool:
        """Try these changes, budget allowing, and keep them if they gain more than a standard error."""
        if self.budget <= 0:
            return False
        try:
            trial = self._attempt(replace(self.best.settings, **changes))
        except DivergedError:
            return False
        if trial.beats(self.best, errors=1):
            self.best = trial
        return self.best is trial

    def climbs(self, knob: str, *factors: float) -> bool:
        """Multiply a setting while that pays, by the first of these factors that does."""
        start = self.best
        for factor in factors:
            for _ in range(_MOST_MOVES):
                if not self.improves({knob: getattr(self.best.settings, knob) * factor}):
                    break
            if self.best is not start:
                return True
        return False

    def _attempt(self, settings: Any) -> Trial:
        lessons, cost = self.lessons(settings)
        passes = [epochs(learner, head, self.spec) for learner, head, _ in lessons]
        stops_early = self.spec.is_open(f"{self.name}.epochs")
        best = None
        for epoch in range(1, (_MOST_EPOCHS if stops_early else settings.epochs) + 1):
            list(map(next, passes))
            self.budget -= cost
            if stops_early or epoch == settings.epochs:
                logits = [learner.predict(tail) for learner, _, tail in lessons]
                trial = self.judge.trial(replace(settings, epochs=epoch), logits)
                if best and not trial.beats(best, errors=0):
                    break
                best = trial
        assert best
        return best

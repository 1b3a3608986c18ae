"""A coordinate search over one member's settings, scored on validation rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr.dataset.rows import Array, Batch
from ctr.members import Member
from ctr.members.member import DivergedError
from ctr.model.spec import Spec
from ctr.training.epochs import epoch_orders, fit_epoch, in_order

_MOST_MOVES = 4
# A change must lower the loss by this share, and by this much, or it is noise that costs time.
_WORTHWHILE, _NEGLIGIBLE = 1e-4, 1e-6


@dataclass(frozen=True)
class Trial:
    """Settings, with their validation logits and each row's loss."""

    settings: Any
    logits: Array
    losses: Array

    def beats(self, other: "Trial", errors: float) -> bool:
        """Whether the loss is lower by this many standard errors, and by enough to matter."""
        saved = other.losses - self.losses
        noise = errors * saved.std() / math.sqrt(len(saved))
        return bool(saved.mean() > max(noise, _WORTHWHILE * other.losses.mean(), _NEGLIGIBLE))


@dataclass(frozen=True)
class Scorer:
    """Scores a member's validation logits; given a partner's, by how well the mean of the two does.

    Scored alone, a learner with leaves is tuned into a copy of the trees, which adds nothing to the stack.
    """

    label: Array
    weight: Array
    partner: Array | None = None

    def trial(self, settings: Any, logits: list[Array]) -> Trial:
        own = np.concatenate(logits)
        z = own if self.partner is None else (own + self.partner) / 2
        return Trial(settings, own, self.weight * (np.logaddexp(0, z) - self.label * z))


class CoordinateSearch(ABC):
    """A `ctr.members.search_space.Search` for the member `name` of a spec. It keeps the best trial so far."""

    fields = 0

    def __init__(self, name: str, spec: Spec, scorer: Scorer, budget: float) -> None:
        self.name, self.spec, self.scorer, self.budget = name, spec, scorer, budget
        self.kind = spec.kind_of(name)
        stopping = self.kind.early_stopping
        self.stopping = stopping if stopping and spec.is_tunable(f"{name}.{stopping.setting}") else None

    @abstractmethod
    def attempt(self, settings: Any) -> Trial: ...

    def start(self, settings: Any) -> None:
        self.best_trial = self.attempt(settings)

    @property
    def best(self) -> Any:
        return self.best_trial.settings

    def is_tunable(self, name: str) -> bool:
        has_effect = name not in self.kind.leaf_settings or self.kind.inputs(self.best).leaves
        return has_effect and self.spec.is_tunable(f"{self.name}.{name}")

    def improves(self, changes: dict[str, Any], errors: float = 1) -> bool:
        settings = replace(self.best, **{name: changes[name] for name in filter(self.is_tunable, changes)})
        has_inputs = self.spec.uses_leaves or not self.kind.inputs(settings).leaves
        if self.budget <= 0 or settings == self.best or not has_inputs:
            return False
        try:
            trial = self.attempt(settings)
        except DivergedError:
            return False
        if trial.beats(self.best_trial, errors):
            self.best_trial = trial
        return self.best_trial is trial

    def climbs(self, name: str, *factors: float) -> bool:
        start = self.best_trial
        for factor in factors:
            for _ in range(_MOST_MOVES):
                value = getattr(self.best, name)
                if not self.improves({name: type(value)(value * factor)}):
                    break
            if self.best_trial is not start:
                return True
        return False


class EpochSearch(CoordinateSearch):
    """For an online member. If the number of epochs is tunable, each trial stops early."""

    @abstractmethod
    def folds(self, settings: Any) -> tuple[list[tuple[Member, Batch, Batch]], float]:
        """For each fold an untrained member, its training and its validation rows; and an epoch's cost."""

    def attempt(self, settings: Any) -> Trial:
        best = None
        for epoch, logits in self._epochs(settings, self.stopping.most if self.stopping else settings.epochs):
            trial = self.scorer.trial(replace(settings, epochs=epoch), logits)
            if best and not trial.beats(best, errors=0):
                break
            best = trial
        assert best
        return best

    def _epochs(self, settings: Any, most: int) -> Iterator[tuple[int, list[Array]]]:
        """Each epoch after which a trial may stop, with the validation logits of each fold."""
        folds, cost = self.folds(settings)
        orders = [epoch_orders(len(train), self.spec.seed) for _, train, _ in folds]
        for epoch in range(1, most + 1):
            for (member, train, _), order in zip(folds, orders, strict=True):
                fit_epoch({self.name: member}, [{self.name: in_order(train, next(order))}])
            self.budget -= cost
            if self.stopping or epoch == most:
                yield epoch, [member.predict(valid) for member, _, valid in folds]

"""A coordinate search over one member's settings, scored on validation rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ctr.dataset.rows import Array, Batch
from ctr.members import Member
from ctr.members.member import DivergedError
from ctr.members.search_space import Density
from ctr.model.spec import Spec
from ctr.training.epochs import epoch_orders, fit_epoch, in_order
from ctr.training.scoring import Scorer, Trial

_MOST_MOVES = 4
DENSE_PATIENCE = 2
"""On a dense log, no trial stops within this many passes of its start."""
DENSE_LENGTH = 2
"""And a trial may make this many times as many as usual."""


class CoordinateSearch(ABC):
    """A `ctr.members.search_space.Search` for the member `name` of a spec. It keeps the best trial so far.

    It changes only the settings that `asked`, the user's own spec, leaves open.
    """

    fields = 0
    density: Density | None = None

    def __init__(self, name: str, spec: Spec, asked: Spec, scorer: Scorer, budget: float) -> None:
        self.name, self.spec, self.asked, self.scorer, self.budget = name, spec, asked, scorer, budget
        self.kind = spec.kind_of(name)
        stopping = self.kind.early_stopping
        self.stopping = stopping if stopping and asked.is_tunable(f"{name}.{stopping.setting}") else None

    @abstractmethod
    def attempt(self, settings: Any) -> Trial: ...

    def start(self, settings: Any) -> None:
        self.best_trial = self.attempt(settings)

    @property
    def best(self) -> Any:
        return self.best_trial.settings

    def is_tunable(self, name: str) -> bool:
        has_effect = name not in self.kind.leaf_settings or self.kind.inputs(self.best).leaves
        return has_effect and self.asked.is_tunable(f"{self.name}.{name}")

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
        best, curve = None, []
        most = (
            self.stopping.most * (DENSE_LENGTH if self.density else 1) if self.stopping else settings.epochs
        )
        for epoch, logits in self._epochs(settings, most):
            trial = self.scorer.trial(replace(settings, epochs=epoch), logits)
            curve.append((epoch, self.scorer.log_loss(trial.logits)))
            if not best or trial.beats(best, errors=0):
                best = trial
            elif not self.density or epoch > DENSE_PATIENCE:
                break
        assert best
        return replace(best, curve=tuple(curve))

    def _epochs(self, settings: Any, most: int) -> Iterator[tuple[int, list[Array]]]:
        """Each epoch after which a trial may stop, with the validation logits of each fold."""
        folds, cost = self.folds(settings)
        orders = [epoch_orders(len(train), self.spec.seed) for _, train, _ in folds]
        for epoch in range(1, most + 1):
            for (member, train, _), order in zip(folds, orders, strict=True):
                fit_epoch({self.name: member}, in_order({self.name: train}, next(order)))
            self.budget -= cost
            if self.stopping or epoch == most:
                yield epoch, [member.predict(valid) for member, _, valid in folds]

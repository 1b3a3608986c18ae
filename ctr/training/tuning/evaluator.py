"""Runs trials. `EpochEvaluator.run` is the only loop that stops an online member early.

A step of a search is a call with one candidate, and a heat of a race is a call with several.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any, Protocol

import numpy as np

from ctr.dataset.rows import Array, Batch
from ctr.members import MEMBERS, Inputs, Layout
from ctr.training.epochs import epoch_orders, fit_epoch, in_order
from ctr.training.tuning.trials import Scorer, Trial

CLOSE = 0.03
"""A loss within this share of the leader's is still in the running."""
# A candidate drops out if this many more passes at its present pace would not bring it that close.
_HORIZON = 12
# Long embeddings take a few passes to grow. On a dense log, candidates get these before they must gain.
_DENSE_PATIENCE = 2


@dataclass(frozen=True)
class Candidate:
    """Settings of one member to try, and whether early stopping chooses its epochs or trees."""

    settings: Any
    stops_early: bool


class Evaluator(Protocol):
    """Fits candidates on training rows, and scores them on validation rows."""

    def run(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """Return each candidate's trial, whose settings have the epochs or trees that did best."""


class EpochEvaluator(ABC):
    """An `Evaluator` of online members. A subclass says where the rows and the members are kept."""

    def __init__(self, scorer: Scorer, is_dense: bool) -> None:
        self.scorer = scorer
        self.is_dense = is_dense

    def run(self, candidates: Sequence[Candidate], rivals: Sequence[Trial] = ()) -> list[Trial]:
        """Each candidate learns until it stops gaining, or falls too far behind the others or `rivals`."""
        runs = {
            f"candidate {number}": _Progress(each, self.is_dense) for number, each in enumerate(candidates)
        }
        costs = self._start({name: run.candidate.settings for name, run in runs.items()})
        running = list(runs)
        for epoch in count(1):
            self._learn(running, epoch)
            due = [name for name in running if runs[name].is_scored_after(epoch)]
            for name, logits in self._logits(due).items():
                runs[name].record(epoch, logits, self.scorer)
            scored = [run.best for run in runs.values() if run.best]
            leading_loss = min((trial.loss for trial in (*scored, *rivals)), default=np.inf)
            running = [name for name in running if runs[name].goes_on(epoch, leading_loss)]
            if not running:
                break
        return [run.result(costs[name]) for name, run in runs.items()]

    @abstractmethod
    def _start(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """Make an untrained member of each name, and return what a pass costs each."""

    @abstractmethod
    def _learn(self, names: Sequence[str], epoch: int) -> None:
        """Make one pass with these members."""

    @abstractmethod
    def _logits(self, names: Sequence[str]) -> dict[str, Array]:
        """Return these members' logits for the validation rows."""


class _Progress:
    """The progress of one candidate."""

    def __init__(self, candidate: Candidate, is_dense: bool) -> None:
        self.candidate = candidate
        self.patience = _DENSE_PATIENCE if is_dense else 0
        self.most_epochs: int = candidate.settings.epochs
        if candidate.stops_early:
            usual = MEMBERS[candidate.settings.kind].tuning.most_rounds(candidate.settings)
            self.most_epochs = 2 * usual if is_dense else usual
        self.best: Trial | None = None
        self.curve: list[tuple[int, float]] = []
        self.pace = np.inf
        """By how much the last pass lowered the best loss."""

    def is_scored_after(self, epoch: int) -> bool:
        return self.candidate.stops_early or epoch == self.most_epochs

    def record(self, epoch: int, logits: Array, scorer: Scorer) -> None:
        trial = scorer.trial(replace(self.candidate.settings, epochs=epoch), logits)
        self.curve.append((epoch, scorer.log_loss(logits)))
        if self.best:
            self.pace = self.best.loss - trial.loss
        if not self.best or trial.beats(self.best, errors=0):
            self.best = trial

    def goes_on(self, epoch: int, leading_loss: float) -> bool:
        if epoch == self.most_epochs or not self.best:
            return epoch < self.most_epochs
        if epoch <= self.patience:
            return self.pace > -CLOSE * leading_loss
        is_gaining = self.best.settings.epochs == epoch
        return is_gaining and self.best.loss - _HORIZON * self.pace <= (1 + CLOSE) * leading_loss

    def result(self, pass_cost: float) -> Trial:
        assert self.best
        return replace(self.best, curve=tuple(self.curve), cost=self.curve[-1][0] * pass_cost)


@dataclass(frozen=True)
class FoldBatches:
    """One fold's rows as a member takes them."""

    layout: Layout
    train: Batch
    valid: Batch


class FoldEvaluator(EpochEvaluator):
    """Evaluates on folds in memory. `batches` returns the folds for a member with some inputs."""

    def __init__(
        self,
        batches: Callable[[Inputs], list[FoldBatches]],
        scorer: Scorer,
        seed: int,
        is_dense: bool = False,
    ) -> None:
        super().__init__(scorer, is_dense)
        self.batches = lru_cache(maxsize=1)(batches)
        self.seed = seed

    def _start(self, settings: Mapping[str, Any]) -> dict[str, float]:
        self.learners: dict[str, list[Any]] = {}
        """For each name and fold: the member, the fold, and the orders of its passes."""
        costs = {}
        for name, table in settings.items():
            kind = MEMBERS[table.kind]
            folds = self.batches(kind.inputs(table))
            self.learners[name] = [
                (kind(table, fold.layout, self.seed), fold, epoch_orders(len(fold.train), self.seed))
                for fold in folds
            ]
            tokens = sum(max(len(fold.train.slot), len(fold.train), fold.layout.slots) for fold in folds)
            costs[name] = tokens * kind.tuning.token_cost(table, folds[0].layout)
        return costs

    def _learn(self, names: Sequence[str], epoch: int) -> None:
        for name in names:
            for member, fold, orders in self.learners[name]:
                fit_epoch({name: member}, in_order({name: fold.train}, next(orders)))

    def _logits(self, names: Sequence[str]) -> dict[str, Array]:
        return {
            name: np.concatenate([member.predict(fold.valid) for member, fold, _ in self.learners[name]])
            for name in names
        }

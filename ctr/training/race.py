"""Tunes the online members of a large log on all its training rows, where a sample would mislead.

In a sample every id is rarer, so long embeddings seem useless. Here several settings of each member, the
*entrants* of a heat, learn from the same passes over the real rows. After each pass they are scored on
validation rows, and those that have stopped gaining or cannot catch up drop out. Later heats try more or
less regularisation for the members that are winning. Budgets count tokens, never seconds.
"""

import logging
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from ctr.dataset.base import Dataset
from ctr.dataset.rows import Rows
from ctr.members.inputs import MemberInputs
from ctr.members.search_space import Density
from ctr.model.ensemble import Ensemble, untrained
from ctr.model.spec import Spec
from ctr.training.backend import Backend, Handle, Passes
from ctr.training.coordinate_search import DENSE_LENGTH, DENSE_PATIENCE
from ctr.training.encoding import LEARNER_SHARE, VOCABULARY_SHARE
from ctr.training.loading import cells
from ctr.training.scoring import Scorer, Trial
from ctr.training.validation import validation_logits

# An entrant drops out if this many more passes at its present pace would leave it this far behind the best.
_HORIZON, _MARGIN = 12, 0.03
_FACTOR, _MOST_HEATS = 2.5, 4
# Later heats may cost this share of the first, or this many tokens at a linear model's cost if that is more.
_LATER_SHARE, _LEAST_BUDGET = 0.5, 500_000_000
# A sparse log is raced up to this size. Beyond it, one pass is about the best, and more would be slow.
_MOST_SPARSE_CELLS = 15_000_000


def pays(rows: Dataset, density: Density | None, spec: Spec) -> bool:
    """Whether to race on these training rows. Those in memory have had a whole search."""
    if rows.in_memory or not (spec.search and spec.online_members):
        return False
    return bool(density) or cells(spec, rows.sample) * rows.size / len(rows.sample) <= _MOST_SPARSE_CELLS


@dataclass
class _Entrant:
    member: str
    settings: Any
    stops_early: bool
    pass_cost: float
    best: Trial | None = None
    passes: int = 0
    pace: float = 0.0
    """By how much its last pass lowered its loss."""

    @property
    def trial(self) -> Trial:
        assert self.best
        return self.best

    @property
    def cost(self) -> float:
        return self.passes * self.pass_cost

    def record(self, trial: Trial, log_loss: float) -> None:
        self.pace = self.best.loss - trial.loss if self.best else trial.loss
        curve = (*(self.best.curve if self.best else ()), (self.passes, log_loss))
        if not (self.best and self.stops_early) or trial.beats(self.best, errors=0):
            self.best = trial
        self.best = replace(self.trial, curve=curve)

    def goes_on(self, leading_loss: float, patience: int) -> bool:
        if self.passes >= self.settings.epochs or not self.stops_early:
            return self.passes < self.settings.epochs
        if self.passes <= patience:  # factors take a few passes to grow
            return self.pace > -_MARGIN * leading_loss
        is_gaining = self.trial.settings.epochs == self.passes
        return is_gaining and self.trial.loss - _HORIZON * self.pace < (1 + _MARGIN) * leading_loss


class Race:
    """`ensemble` has an encoder and leaves. `asked` says which of the settings in `spec` are tunable."""

    def __init__(
        self, backend: Backend, passes: Passes, ensemble: Handle, spec: Spec, asked: Spec, valid: Rows
    ) -> None:
        self.backend, self.passes, self.ensemble, self.spec, self.asked = (
            backend,
            passes,
            ensemble,
            spec,
            asked,
        )
        self.valid, self.scorer = backend.share(valid), Scorer.of(valid, spec.metric)
        self.winners: dict[str, _Entrant] = {}

    def run(self, density: Density | None, rows: int) -> dict[str, Trial]:
        """The best trial of each online member, on `rows` training rows."""
        self.rows, self.patience = rows, DENSE_PATIENCE if density else 0
        first = self._starts(density)
        self._heat(first)
        budget = max(_LATER_SHARE * sum(each.cost for each in first), _LEAST_BUDGET)
        # Less regularisation is tried first, and more only if that did not pay.
        factors = {name: [1 / _FACTOR, _FACTOR] for name in self.winners if self._regulariser(name)}
        for _ in range(_MOST_HEATS - 1):
            entrants = []
            for winner in sorted(self.winners.values(), key=lambda each: each.cost):
                is_winning = winner.trial.loss < (1 + _MARGIN) * self._leading_loss([])
                if factors.get(winner.member) and is_winning and winner.cost <= budget:
                    budget -= winner.cost
                    entrants.append(self._neighbour(winner, factors[winner.member][0]))
            self._heat(entrants)
            for each in entrants:
                left = factors[each.member]
                factors[each.member] = left[:1] if self.winners[each.member] is each else left[1:]
        return {name: winner.trial for name, winner in self.winners.items()}

    def _starts(self, density: Density | None) -> list[_Entrant]:
        """Each member as it stands, and its dense starts as far as the memory goes."""
        standing = {name: self.spec.settings_of(name) for name in self.spec.online_members}
        entrants, taken = [], list(standing.values())
        room = (VOCABULARY_SHARE + LEARNER_SHARE) * self.spec.memory_bytes
        room -= self.backend.result(self.backend.call(_vocabulary_bytes, self.ensemble), "Making tables")
        for name, settings in standing.items():
            entrants.append(self._entrant(name, settings))
            room -= self._size(settings)[0]
        for name, settings in standing.items():
            for start in self.spec.kind_of(name).dense_starts(density) if density else ():
                own = {key: value for key, value in start.items() if self.asked.is_tunable(f"{name}.{key}")}
                changed = replace(settings, **own)
                is_new = all(replace(changed, epochs=other.epochs) != other for other in taken)
                if is_new and (size := self._size(changed)[0]) <= room:
                    room -= size
                    taken.append(changed)
                    entrants.append(self._entrant(name, changed))
        return entrants

    def _regulariser(self, name: str) -> str | None:
        setting = self.spec.kind_of(name).regulariser
        return setting if setting and self.asked.is_tunable(f"{name}.{setting}") else None

    def _neighbour(self, winner: _Entrant, factor: float) -> _Entrant:
        setting = self._regulariser(winner.member)
        assert setting
        value = factor * getattr(winner.settings, setting)
        return self._entrant(winner.member, replace(winner.settings, **{setting: value}))

    def _entrant(self, name: str, settings: Any) -> _Entrant:
        stopping = self.spec.kind_of(name).early_stopping
        stops_early = bool(stopping) and self.asked.is_tunable(f"{name}.epochs")
        settings = (
            replace(settings, epochs=DENSE_LENGTH * stopping.most) if stopping and stops_early else settings
        )
        return _Entrant(name, settings, stops_early, self.rows * self._size(settings)[1])

    def _size(self, settings: Any) -> tuple[int, float]:
        sizing = self.backend.call(_size, self.ensemble, self.spec.of_members({"entrant": settings}))
        return self.backend.result(sizing, "Making tables")

    def _heat(self, entrants: list[_Entrant]) -> None:
        if not entrants:
            return
        backend, running = self.backend, {f"entrant{at}": each for at, each in enumerate(entrants)}
        spec = self.spec.of_members({name: each.settings for name, each in running.items()})
        self.ensemble = backend.call(untrained, self.ensemble, spec)
        for epoch in count(1):
            self.ensemble = self.passes(self.ensemble, tuple(running), f"Racing settings, pass {epoch}")
            scoring = backend.call(validation_logits, self.ensemble, self.valid, tuple(running))
            for name, logits in backend.result(scoring, "Scoring validation rows").items():
                running[name].passes = epoch
                running[name].record(
                    self.scorer.trial(replace(running[name].settings, epochs=epoch), [logits]),
                    self.scorer.log_loss(logits),
                )
            leading = self._leading_loss(entrants)
            running = {name: each for name, each in running.items() if each.goes_on(leading, self.patience)}
            if not running:
                break
        self.ensemble = backend.call(untrained, self.ensemble, self.spec, ())
        for each in entrants:
            logging.getLogger("ctr").debug(f"{each.member}: {each.trial.loss:.5f} with {each.trial.settings}")
            if each.member not in self.winners or each.trial.beats(self.winners[each.member].trial, errors=1):
                self.winners[each.member] = each

    def _leading_loss(self, entrants: list[_Entrant]) -> float:
        return min(each.trial.loss for each in (*entrants, *self.winners.values()))


def _vocabulary_bytes(ensemble: Ensemble) -> int:
    return ensemble.encoder.vocabulary_bytes


def _size(ensemble: Ensemble, spec: Spec) -> tuple[int, float]:
    """For the one member of `spec`: the bytes of its tables, and about what a row costs it."""
    (name,) = spec.members
    kind, settings = spec.kind_of(name), spec.settings_of(name)
    inputs = MemberInputs(kind.inputs(settings), ensemble.encoder, spec.leaves, ensemble.rules)
    layout, tokens = inputs.layout, sum(len(place.fields) for place in inputs.placements.values())
    return layout.slots * kind.slot_bytes(settings, layout), tokens * kind.token_cost(settings, layout)

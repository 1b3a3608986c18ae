"""Chooses a learner's steps and epochs for a matrix, on held-out rows.

The pipeline's defaults suit rows of some forty rare tokens. A matrix may hold anything, and a few dense
columns want steps that are many times larger.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ctr.estimators.base import Target
from ctr.estimators.matrices import Tokens
from ctr.learners import LEARNERS
from ctr.learners.base import DivergedError
from ctr.rows import Array
from ctr.spec import Spec
from ctr.training.fitting import epochs
from ctr.training.holdout import stratified

# Tried in this order, each multiplied or divided by its factor while that pays.
_KNOBS = {
    "ftrl": {"alpha": 3, "l2": 8},
    "fm": {"linear_step": 3, "step": 3, "l2": 10},
    "ffm": {"linear_step": 3, "step": 2, "l2": 5},
    "probit": {"variance": 4},
}
# Rows that are n times narrower than usual start with these settings times n to this power.
_NARROWING = {"fm": {"linear_step": 0.5, "step": 1, "l2": -2}, "ffm": {"linear_step": 0.5}}
_USUAL_TOKENS, _FEWEST_TOKENS = 40, 4
_FOLDS, _MOST_EPOCHS, _MOST_MOVES, _ROUNDS = 5, 20, 4, 2
_LEAST_OF_A_CLASS, _ENOUGH_HELD_OUT, _MOST_TOKENS = 10, 2000, 4_000_000
# Table cells that all trials together may visit, a few seconds' worth; a token costs some more to fetch.
_BUDGET, _FETCH = 5e9, 30
_WORTHWHILE, _NEGLIGIBLE = 2e-4, 1e-6


def tuned(
    spec: Spec, tokens: Tokens, values: sparse.csr_array, target: Target, order: Array, streaming: bool
) -> Any:
    """The settings of the spec's one learner, for the rows of `order`, which is that of the first pass."""
    ((name, settings),) = spec.learners.items()
    free = {setting for setting in vars(settings) if spec.is_open(f"{name}.{setting}")}
    width = max(values.nnz / values.shape[0], _FEWEST_TOKENS)
    for knob, power in _NARROWING.get(name, {}).items():
        settings = _times(settings, knob, max(_USUAL_TOKENS / width, 1) ** power if knob in free else 1)
    # The start of a stream may be too short to show any signal, so it can only make learning bolder.
    knobs = {
        knob: by for knob, by in _KNOBS[name].items() if knob in free and not (streaming and knob == "l2")
    }
    sample = order[: int(_MOST_TOKENS / width)]
    rarer = np.bincount(target.label[sample] > 0, minlength=2).min()
    if rarer < _LEAST_OF_A_CLASS or not (knobs or "epochs" in free):
        return settings
    settings = _Search(spec, tokens, values, target, sample).run(settings, knobs, only_up=streaming)
    if "epochs" in free:  # more rows need fewer passes
        settings = replace(settings, epochs=math.ceil(settings.epochs * math.sqrt(len(sample) / len(order))))
    return settings


def _times(settings: Any, knob: str, factor: float) -> Any:
    return replace(settings, **{knob: getattr(settings, knob) * factor})


@dataclass(frozen=True)
class _Trial:
    settings: Any
    losses: Array

    def beats(self, other: "_Trial", errors: float) -> bool:
        saved = other.losses - self.losses
        noise = errors * saved.std() / math.sqrt(len(saved))
        return bool(saved.mean() > max(noise, _WORTHWHILE * other.losses.mean(), _NEGLIGIBLE))


class _Search:
    """A coordinate search, with the number of epochs found by early stopping."""

    def __init__(
        self, spec: Spec, tokens: Tokens, values: sparse.csr_array, target: Target, rows: Array
    ) -> None:
        self.spec, self.name, self.layout = spec, spec.members[0], tokens.layout
        size, fold = tokens.table_bytes(spec), stratified(target.label[rows], _FOLDS)
        count = min(math.ceil(_ENOUGH_HELD_OUT * _FOLDS / len(rows)), _FOLDS, spec.memory_bytes // size)
        self.heads = [tokens.batch(values, rows[fold != n], target) for n in range(count)]
        self.tails = [tokens.batch(values, rows[fold == n]) for n in range(count)]
        held_out = np.concatenate([rows[fold == n] for n in range(count)])
        self.label, self.weight = target.label[held_out], target.weights[held_out] / tokens.weight_unit
        self.stops_early = spec.is_open(f"{self.name}.epochs")
        cells = size / 4
        self.cost = sum(len(head.slot) * (cells / self.layout.slots + _FETCH) + cells for head in self.heads)
        self.budget = _BUDGET

    def run(self, settings: Any, knobs: dict[str, int], only_up: bool) -> Any:
        best = self._attempt(settings)
        for _ in range(_ROUNDS):
            before = best
            for knob, factor in knobs.items():
                found = self._climb(best, knob, factor)
                best = found if only_up or found is not best else self._climb(best, knob, 1 / factor)
            if best is before:
                break
        return best.settings

    def _climb(self, best: _Trial, knob: str, factor: float) -> _Trial:
        for _ in range(_MOST_MOVES):
            if self.budget <= 0:
                break
            try:
                trial = self._attempt(_times(best.settings, knob, factor))
            except DivergedError:
                break
            if not trial.beats(best, errors=1):
                break
            best = trial
        return best

    def _attempt(self, settings: Any) -> _Trial:
        learners = [LEARNERS[self.name](settings, self.layout, self.spec.seed) for _ in self.heads]
        passes = [
            epochs(learner, head, self.spec) for learner, head in zip(learners, self.heads, strict=True)
        ]
        best = None
        for epoch, *_ in zip(
            range(1, (_MOST_EPOCHS if self.stops_early else settings.epochs) + 1), *passes, strict=False
        ):
            self.budget -= self.cost
            z = np.concatenate([each.predict(tail) for each, tail in zip(learners, self.tails, strict=True)])
            trial = _Trial(
                replace(settings, epochs=epoch), self.weight * (np.logaddexp(0, z) - self.label * z)
            )
            if self.stops_early and best and not trial.beats(best, errors=0):
                break
            best = trial
        assert best
        return best

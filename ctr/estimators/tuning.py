"""Chooses a learner's steps and epochs for a matrix, on held-out rows.

The pipeline's defaults suit rows of some forty rare tokens. A matrix may hold anything, and a few dense
columns want steps that are many times larger.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ctr.dataset.rows import Array, Batch
from ctr.estimators.base import Target
from ctr.estimators.matrices import Tokens
from ctr.members import LEARNERS, Learner
from ctr.model.spec import Spec
from ctr.training.descent import Descent, Judge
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
_FOLDS, _ROUNDS = 5, 2
_LEAST_OF_A_CLASS, _ENOUGH_HELD_OUT, _MOST_TOKENS = 10, 2000, 4_000_000
# Table cells that all trials together may visit, a few seconds' worth; a token costs some more to fetch.
_BUDGET, _FETCH = 5e9, 30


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


class _Search(Descent):
    def __init__(
        self, spec: Spec, tokens: Tokens, values: sparse.csr_array, target: Target, rows: Array
    ) -> None:
        size, fold = tokens.table_bytes(spec), stratified(target.label[rows], _FOLDS)
        count = min(math.ceil(_ENOUGH_HELD_OUT * _FOLDS / len(rows)), _FOLDS, spec.memory_bytes // size)
        held_out = np.concatenate([rows[fold == n] for n in range(count)])
        judge = Judge(target.label[held_out], target.weights[held_out] / tokens.weight_unit)
        super().__init__(spec.members[0], spec, judge, _BUDGET)
        self.layout, cells = tokens.layout, size / 4
        self.batches = [
            (tokens.batch(values, rows[fold != n], target), tokens.batch(values, rows[fold == n]))
            for n in range(count)
        ]
        self.cost = sum(
            len(head.slot) * (cells / self.layout.slots + _FETCH) + cells for head, _ in self.batches
        )

    def run(self, settings: Any, knobs: dict[str, int], only_up: bool) -> Any:
        self.start(settings)
        for _ in range(_ROUNDS):
            moved = [self.climbs(knob, by, *([] if only_up else [1 / by])) for knob, by in knobs.items()]
            if not any(moved):
                break
        return self.best.settings

    def lessons(self, settings: Any) -> tuple[list[tuple[Learner, Batch, Batch]], float]:
        kind = LEARNERS[self.name]
        return [(kind(settings, self.layout, self.spec.seed), *pair) for pair in self.batches], self.cost

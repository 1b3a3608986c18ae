"""Chooses a learner's steps and epochs for a matrix, on validation rows.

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
from ctr.estimators.matrices import MatrixInputs
from ctr.members import Member
from ctr.members.learner import Learner
from ctr.model.spec import Spec
from ctr.training.coordinate_search import EpochSearch
from ctr.training.scoring import Scorer
from ctr.training.split import stratified

_USUAL_TOKENS, _FEWEST_TOKENS = 40, 4
_FOLDS, _ROUNDS = 5, 2
# A matrix's best settings may lie far from the defaults, so moves are this much longer than a log's.
_STRIDE = 1.5
_LEAST_OF_A_CLASS, _ENOUGH_VALIDATION_ROWS, _MOST_TOKENS = 10, 2000, 4_000_000
# Table cells that all trials together may visit, a few seconds' worth; a token costs some more to fetch.
_BUDGET, _FETCH = 5e9, 30


def tuned(
    spec: Spec, inputs: MatrixInputs, values: sparse.csr_array, target: Target, order: Array, streaming: bool
) -> Any:
    """The settings of the spec's one learner, for the rows of `order`, which is that of the first pass."""
    (name,) = spec.members
    kind, settings = spec.kind_of(name), spec.settings_of(name)
    assert issubclass(kind, Learner)
    width = max(values.nnz / values.shape[0], _FEWEST_TOKENS)
    changes = kind.for_narrow_rows(settings, max(_USUAL_TOKENS / width, 1))
    settings = replace(settings, **{key: changes[key] for key in changes if spec.is_tunable(f"{name}.{key}")})
    # The start of a stream may be too short to show any signal, so it can only make learning bolder.
    left_out = (*kind.leaf_settings, "l1", *(["l2"] if streaming else []))
    factors = {
        each.name: _STRIDE * each.factor
        for each in kind.search_space
        if each.factor and each.name not in left_out and spec.is_tunable(f"{name}.{each.name}")
    }
    sample, stops_early = order[: int(_MOST_TOKENS / width)], spec.is_tunable(f"{name}.epochs")
    rarer = np.bincount(target.label[sample] > 0, minlength=2).min()
    if rarer < _LEAST_OF_A_CLASS or not (factors or stops_early):
        return settings
    search = _MatrixSearch(spec, inputs, values, target, sample)
    search.start(settings)
    for _ in range(_ROUNDS):
        moved = [search.climbs(key, by, *([] if streaming else [1 / by])) for key, by in factors.items()]
        if not any(moved):
            break
    if not stops_early:
        return search.best
    # More rows need fewer passes.
    return replace(search.best, epochs=math.ceil(search.best.epochs * math.sqrt(len(sample) / len(order))))


class _MatrixSearch(EpochSearch):
    def __init__(
        self, spec: Spec, inputs: MatrixInputs, values: sparse.csr_array, target: Target, rows: Array
    ) -> None:
        size, fold = inputs.table_bytes(spec), stratified(target.label[rows], _FOLDS)
        count = min(
            math.ceil(_ENOUGH_VALIDATION_ROWS * _FOLDS / len(rows)), _FOLDS, spec.memory_bytes // size
        )
        valid = np.concatenate([rows[fold == n] for n in range(count)])
        scorer = Scorer(target.label[valid], target.weights[valid] / inputs.weight_unit)
        super().__init__(spec.members[0], spec, spec, scorer, _BUDGET)
        self.layout, cells = inputs.layout, size / 4
        self.batches = [
            (inputs.batch(values, rows[fold != n], target), inputs.batch(values, rows[fold == n]))
            for n in range(count)
        ]
        self.cost = sum(
            len(train.slot) * (cells / self.layout.slots + _FETCH) + cells for train, _ in self.batches
        )

    def folds(self, settings: Any) -> tuple[list[tuple[Member, Batch, Batch]], float]:
        return [(self.kind(settings, self.layout, self.spec.seed), *pair) for pair in self.batches], self.cost

"""Chooses a learner's step sizes and epochs for a matrix, with the search that training uses.

The pipeline's defaults suit rows of some forty rare tokens. A matrix may hold anything, and a few dense
columns want steps that are many times larger.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ctr.dataset.rows import Array
from ctr.estimators.base import Target
from ctr.estimators.matrices import MatrixInputs
from ctr.training.data.split import has_both_classes, stratified
from ctr.training.job import Job
from ctr.training.plan import FOLDS
from ctr.training.tuning.evaluator import FoldBatches, FoldEvaluator
from ctr.training.tuning.member_search import MemberSearch
from ctr.training.tuning.trials import Scorer

# The tokens of a row that the defaults suit, and the fewest that a matrix's rows are taken to have.
_USUAL_TOKENS = 40
_FEWEST_TOKENS = 4
# A matrix's best settings may lie far from the defaults, so the search's factors are this many times those
# that it uses on a click log.
_STRIDE = 1.5
# Only as many folds are validated on as it takes to reach this many rows.
_ENOUGH_VALIDATION_ROWS = 2000


def tuned_settings(
    job: Job, inputs: MatrixInputs, values: sparse.csr_array, target: Target, order: Array, streaming: bool
) -> Any:
    """Return the settings of the job's only learner. `order` is the order of rows in the first pass."""
    (name,) = job.settings.members
    tuning = job.settings.kind_of(name).tuning
    width = max(values.nnz / values.shape[0], _FEWEST_TOKENS)
    start = tuning.for_narrow_rows(job.settings.of_member(name), max(_USUAL_TOKENS / width, 1))
    settings = job.settings.changed(job.tunable({name: start}))
    # The start of a stream may be too short to show any signal, which would favour learning nothing. So the
    # search may then only raise the step sizes, and leaves `l2` alone.
    left_out = (*tuning.leaf_settings, "l1", *(["l2"] if streaming else []))
    factors = {
        dimension.name: _STRIDE * dimension.factor
        for dimension in tuning.search_space
        if dimension.factor and dimension.name not in left_out and job.is_tunable(f"{name}.{dimension.name}")
    }
    rows = order[: int(job.thresholds.sample_rows * _USUAL_TOKENS / width)]
    has_choices = factors or job.stops_early(name, settings)
    # With 7 clicks in 400 synthetic rows, a search gave losses up to 2% above those of the defaults.
    if not (has_choices and has_both_classes(target.label[rows], least=10)):
        return settings.of_member(name)

    folds_in_memory = settings.memory_bytes // inputs.checked_table_bytes(settings)
    fold_count = min(math.ceil(_ENOUGH_VALIDATION_ROWS * FOLDS / len(rows)), FOLDS, folds_in_memory)
    fold_of_row = stratified(target.label[rows], FOLDS)
    splits = [(rows[fold_of_row != fold], rows[fold_of_row == fold]) for fold in range(fold_count)]
    folds = [
        FoldBatches(inputs.layout, inputs.batch(values, train, target), inputs.batch(values, held_out))
        for train, held_out in splits
    ]
    valid = np.concatenate([held_out for _, held_out in splits])
    scorer = Scorer(target.label[valid], target.weights[valid] / inputs.weight_unit)
    evaluator = FoldEvaluator(lambda _: folds, scorer, settings.seed)
    search = MemberSearch(name, settings, job, evaluator, job.thresholds.search_tokens)
    for _ in range(2):
        moved = [
            search.climb(setting, factor) if streaming else search.climb(setting, factor, 1 / factor)
            for setting, factor in factors.items()
        ]
        if not any(moved):
            break
    if not search.stops_early:
        return search.best
    # The search may have used a sample, and more rows need fewer passes.
    return replace(search.best, epochs=math.ceil(search.best.epochs * math.sqrt(len(rows) / len(order))))

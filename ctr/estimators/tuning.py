"""Chooses a learner's steps and epochs for a matrix, with training's own evaluator and search.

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

_USUAL_TOKENS = 40
_FEWEST_TOKENS = 4
# A matrix's best settings may lie far from the defaults, so each factor is this much larger than on a log.
_STRIDE = 1.5
_ENOUGH_VALIDATION_ROWS = 2000


def tuned(
    job: Job, inputs: MatrixInputs, values: sparse.csr_array, target: Target, order: Array, streaming: bool
) -> Any:
    """Return the settings of the job's one learner, for the rows of `order`, which is the first pass's."""
    (name,) = job.settings.members
    tuning = job.settings.kind_of(name).tuning
    width = max(values.nnz / values.shape[0], _FEWEST_TOKENS)
    start = tuning.for_narrow_rows(job.settings.of_member(name), max(_USUAL_TOKENS / width, 1))
    settings = job.settings.changed(job.tunable({name: start}))
    # The start of a stream may be too short to show any signal, so it can only make learning bolder.
    left_out = (*tuning.leaf_settings, "l1", *(["l2"] if streaming else []))
    factors = {
        dimension.name: _STRIDE * dimension.factor
        for dimension in tuning.search_space
        if dimension.factor and dimension.name not in left_out and job.is_tunable(f"{name}.{dimension.name}")
    }
    rows = order[: int(job.thresholds.sample_rows * _USUAL_TOKENS / width)]
    if not (has_both_classes(target.label[rows]) and (factors or job.stops_early(name, settings))):
        return settings.of_member(name)

    affordable = settings.memory_bytes // inputs.table_bytes(settings)
    count = min(math.ceil(_ENOUGH_VALIDATION_ROWS * FOLDS / len(rows)), FOLDS, affordable)
    in_fold = stratified(target.label[rows], FOLDS) == np.arange(count)[:, None]
    folds = [
        FoldBatches(inputs.layout, inputs.batch(values, rows[~out], target), inputs.batch(values, rows[out]))
        for out in in_fold
    ]
    valid = np.concatenate([rows[out] for out in in_fold])
    scorer = Scorer(target.label[valid], target.weights[valid] / inputs.weight_unit)
    evaluator = FoldEvaluator(lambda _: folds, scorer, settings.seed)
    search = MemberSearch(name, settings, job, evaluator, job.thresholds.search_tokens)
    for _ in range(2):
        moved = [
            search.climb(key, by) if streaming else search.climb(key, by, 1 / by)
            for key, by in factors.items()
        ]
        if not any(moved):
            break
    if not search.stops_early:
        return search.best
    # More rows need fewer passes.
    return replace(search.best, epochs=math.ceil(search.best.epochs * math.sqrt(len(rows) / len(order))))

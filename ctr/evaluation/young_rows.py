"""Weights an evaluation's rows whose conversions may be yet to come. See `ctr.model.conversions.delay`."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from ctr._core.durations import moment
from ctr.dataset.rows import Array
from ctr.evaluation.scoring import Scores
from ctr.metrics.entropy import EPSILON
from ctr.metrics.reliability import logits
from ctr.model.conversions.delay import label_weights, time_taken
from ctr.model.model import Model

_LEVEL_STEPS = 3  # each leaves about a tenth of the error in the rough rates' level


def allowing_for_age(scores: Scores, model: Model, as_of: float | None) -> tuple[Scores, list[str]]:
    """Return the scores with weights for the rows' ages at the time `as_of`, and a note of what was done."""
    if model.delay is None:
        return scores, []
    if scores.shown_at is None or scores.converted_at is None or scores.delay_curve is None:
        return scores, [f"The labels do not come from {model.schema.converted_at!r}, so they count as final."]
    if as_of is None:
        as_of = time_taken(np.append(scores.shown_at, scores.converted_at))
    ripeness = model.delay.ripeness(scores.delay_curve, as_of - scores.shown_at)
    weight = np.ones(len(ripeness)) if scores.weight is None else scores.weight
    probability = _rough_rates(scores, weight, ripeness)
    to_come = np.average(1 - ripeness, weights=weight * probability)
    note = (
        f"As of {moment(as_of)}, about {to_come:.1%} of the positives are yet to come. The figures allow for "
        "that: a young row that has not converted counts for less."
    )
    return replace(scores, weight=weight * label_weights(scores.label, ripeness, probability)), [note]


def _rough_rates(scores: Scores, weight: Array, ripeness: Array) -> Array:
    """Return rates that favour no model: their mean logit, moved until it foresees the positives so far."""
    logit_of_row = np.mean([logits(probability) for probability in scores.probabilities], axis=0)
    ripe_weight = weight * ripeness + EPSILON
    observed = np.clip((weight * scores.label).sum() / ripe_weight.sum(), EPSILON, 1 - EPSILON)
    for _ in range(_LEVEL_STEPS):
        logit_of_row += logit(observed) - logit(np.average(expit(logit_of_row), weights=ripe_weight))
    return np.clip(expit(logit_of_row), EPSILON, 1 - EPSILON)

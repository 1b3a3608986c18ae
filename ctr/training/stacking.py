"""From the members' scores on validation rows to the stacker and the closing table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.members.inputs import batches_of
from ctr.metrics import grouped, losses
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.model.ensemble import Ensemble
from ctr.model.offsets import Offset, with_effect
from ctr.model.settings import Metric, Settings
from ctr.model.stacker import Stacker, sigmoid
from ctr.model.summary import Coverage, Score, Summary
from ctr.training.data.age_weights import AgeWeights
from ctr.training.data.split import stratified
from ctr.training.plan import FOLDS
from ctr.training.schedule import in_pieces

REPORTED_ROWS = 10_000
"""Figures that are only reported, such as coverage and learning curves, rest on about this many rows."""
_REFINEMENTS = 2  # each leaves a share of the error that is about as large as the probabilities


@dataclass(frozen=True)
class Predictions:
    """The members' logits for rows that none of them had learned, before any correction for sampling."""

    logits: dict[str, Array]
    rows: Rows
    coverage: tuple[Coverage, ...]
    description: str
    has_live_copies: bool = False
    """Whether each row comes twice: as the frozen model meets it, and then with fresher activity."""


def validation_logits(ensemble: Ensemble, rows: Rows, members: Sequence[str]) -> dict[str, Array]:
    """Return these members' logits for the rows, as `Model.predict` would compute them."""
    inputs = {name: ensemble.inputs[name] for name in members}
    parts: dict[str, list[Array]] = {name: [] for name in members}
    for piece in in_pieces(rows) if members else ():
        for name, batch in batches_of(inputs, ensemble.transform(piece)).items():
            parts[name].append(ensemble.members[name].predict(batch))
    return {name: np.concatenate(parts[name]) for name in members}


def blended(logits: dict[str, Array], rows: Rows, base_logit: float) -> Array | None:
    """Return the logits of a stack of these members, or `None` if there are none."""
    if not logits:
        return None
    columns = np.column_stack(list(logits.values()))
    return Stacker.fit(columns, rows.labels, rows.weights, base_logit).predict(columns)


def coverage(ensemble: Ensemble, rows: Rows) -> tuple[Coverage, ...]:
    """Return each column's shares of unseen and missing values among the rows."""
    rows = evenly_spaced_sample(rows, REPORTED_ROWS / len(rows))
    counts = ensemble.encoder.coverage(rows).items()
    return tuple(
        Coverage(name, unseen / len(rows), missing / len(rows)) for name, (unseen, missing) in counts
    )


def stack(
    predictions: Predictions,
    settings: Settings,
    base_logit: float,
    summary: Summary,
    curves: Sequence[Offset] = (),
) -> tuple[Stacker, Summary]:
    """Return the stacker, and `summary` with the scores of each member and of the stack.

    The stack's own score comes from stackers that were fitted without the rows that they score. All the
    scores are those of the real rows, with the `curves` that had been taken out of them.
    """
    stacker = fit_stacker(predictions, settings, base_logit)
    logits, label, weight = _before_sampling(predictions, settings)
    stacked = cross_fitted(stacker, logits, label, weight, settings.metric)
    summary = replace(summary, coverage=predictions.coverage, validation=predictions.description)
    weights = dict(zip(settings.members, stacker.weights.tolist(), strict=True))
    frozen = np.arange(0, len(label), 2 if predictions.has_live_copies else 1)
    rows = replace(predictions.rows, weight=weight).take(frozen)
    logits = np.column_stack((logits, stacked))[frozen]
    for curve in curves:
        effect = curve.of(rows)
        logits = logits + effect[:, None]
        rows = with_effect(rows, effect, curve.base_rate)
    return stacker, with_scores(summary, weights, sigmoid(logits), rows)


def cross_fitted(stacker: Stacker, logits: Array, label: Array, weight: Array, metric: Metric) -> Array:
    """Return each row's blended logit, from a stacker like this one that was fitted without the row."""
    fit = Stacker.fit_for_auc if metric == "auc" else partial(Stacker.fit, start=stacker)
    stacked = np.empty(len(label))
    for out in stratified(label, FOLDS) == np.arange(FOLDS)[:, None]:
        stacked[out] = fit(logits[~out], label[~out], weight[~out], stacker.base).predict(logits[out])
    return stacked


def fit_stacker(predictions: Predictions, settings: Settings, base_logit: float) -> Stacker:
    """Fit the stacker of these settings' members, for their metric."""
    fit = Stacker.fit_for_auc if settings.metric == "auc" else Stacker.fit
    return fit(*_before_sampling(predictions, settings), base_logit + math.log(settings.negative_rate))


def with_refined_weights(
    predictions: Predictions, settings: Settings, base_logit: float, age_weights: AgeWeights
) -> Predictions:
    """Weight young rows by the stack's own probabilities, as the likelihood of late conversions does.

    The members learned from rough ones, which draws their scores together, and lowers their mean.
    """
    reweighted = age_weights.reweighting(predictions.rows)
    logits, _, _ = _before_sampling(predictions, settings)
    for _ in range(_REFINEMENTS):
        probability = sigmoid(fit_stacker(predictions, settings, base_logit).predict(logits))
        predictions = replace(predictions, rows=reweighted(probability))
    return predictions


def with_scores(
    summary: Summary, stack_weights: dict[str, float], probabilities: Array, rows: Rows
) -> Summary:
    """Add the closing table. `probabilities` has a column for each member, and then one for the stack."""
    groups = None if rows.group is None else group_codes(rows.group)
    outcomes, source = Outcomes.of_rates(
        rows.labels, rows.weights, groups, are_counts=bool(summary.impressions)
    )
    columns = np.ascontiguousarray(probabilities[source].T)
    named = zip([*stack_weights.items(), ("stack", None)], columns, strict=True)
    requests = None if rows.request is None or summary.impressions else group_codes(rows.request)[source]
    scores = tuple(_score(name, weight, column, outcomes, requests) for (name, weight), column in named)
    base_loss = losses.log_loss(outcomes, np.full(len(outcomes), outcomes.click_rate))
    gain = base_loss.minus(losses.log_loss(outcomes, columns[-1]))
    beats = gain.low > 0 if gain.has_interval else None
    return replace(summary, held_out_rows=outcomes.impressions, scores=scores, beats_base_rate=beats)


def group_codes(group: Array) -> Array:
    """Number the groups from 0. A row with no group is a group of its own."""
    codes = np.where(group == MISSING_KEY, -1 - np.arange(len(group)), group)
    return np.unique(codes, return_inverse=True)[1]


def _before_sampling(predictions: Predictions, settings: Settings) -> tuple[Array, Array, Array]:
    """Return the members' logits, the labels and the weights, as if no negative had been left out."""
    rows = predictions.rows
    logits = np.column_stack([predictions.logits[name] for name in settings.members])
    weight = np.where(rows.labels > 0, 1, 1 / settings.negative_rate) * rows.weights
    return logits + math.log(settings.negative_rate), rows.labels, weight


def _score(
    name: str, stack_weight: float | None, probability: Array, outcomes: Outcomes, requests: Array | None
) -> Score:
    loss = losses.log_loss(outcomes, probability)
    estimate = loss.estimate()
    return Score(
        name,
        loss.value,
        _defined(losses.normalized_entropy(loss)),
        _defined(Ranking(outcomes, probability).auc()),
        _defined(losses.calibration(outcomes, probability)),
        stack_weight,
        (estimate.low, estimate.high) if estimate.has_interval else None,
        None
        if requests is None
        else _defined(grouped.statistics(outcomes, probability, requests, 1)["grouped_auc"]),
    )


def _defined(statistic: Statistic) -> float | None:
    return statistic.value if math.isfinite(statistic.value) else None

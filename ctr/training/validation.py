"""What the stacker and the model's summary make of the members' scores on validation rows."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr.dataset.base import thinned
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.members.inputs import batches_of
from ctr.metrics import losses
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.model.stacker import Stacker, sigmoid
from ctr.model.summary import Coverage, Score, Summary
from ctr.training.rehearsal import in_pieces
from ctr.training.split import stratified

_STACKER_FOLDS = 5
_COVERAGE_ROWS = 10_000


@dataclass(frozen=True)
class Predictions:
    """The members' logits for rows that none of them had learned from, on the scale that they learn on."""

    logits: dict[str, Array]
    rows: Rows
    coverage: tuple[Coverage, ...]
    description: str


def validation_logits(ensemble: Ensemble, rows: Rows, members: tuple[str, ...]) -> dict[str, Array]:
    """These members' scores of rows, as `Model.predict` would find them."""
    inputs, parts = (
        {name: ensemble.inputs[name] for name in members},
        {name: list[Array]() for name in members},
    )
    for piece in in_pieces(rows) if members else ():
        for name, batch in batches_of(inputs, ensemble.transform(piece)).items():
            parts[name].append(ensemble.members[name].predict(batch))
    return {name: np.concatenate(own) for name, own in parts.items()}


def blended(logits: dict[str, Array], rows: Rows, base_logit: float) -> Array | None:
    """The stack of some members' logits, if there are any, on the scale that they learn on."""
    if not logits:
        return None
    columns = np.column_stack(list(logits.values()))
    return Stacker.fit(columns, rows.labels, rows.weights, base_logit).predict(columns)


def coverage(ensemble: Ensemble, rows: Rows) -> tuple[Coverage, ...]:
    rows = thinned(rows, _COVERAGE_ROWS / len(rows))
    found = ensemble.encoder.coverage(rows).items()
    return tuple(Coverage(name, unseen / len(rows), missing / len(rows)) for name, (unseen, missing) in found)


def stack(
    predictions: Predictions, spec: Spec, base_logit: float, summary: Summary
) -> tuple[Stacker, Summary]:
    """The stacker, and `summary` with the scores of each member and the stack, all on the true scale.

    The stack's own score comes from stackers that were fitted without the rows that they score.
    """
    stacker, (logits, label, weight) = (
        fit_stacker(predictions, spec, base_logit),
        _on_true_scale(predictions, spec),
    )
    fit = Stacker.fit_for_auc if spec.metric == "auc" else partial(Stacker.fit, start=stacker)
    stacked, fold = np.empty(len(label)), stratified(label, _STACKER_FOLDS)
    for out in (fold == n for n in range(_STACKER_FOLDS)):
        stacked[out] = fit(logits[~out], label[~out], weight[~out], stacker.base).predict(logits[out])
    summary = replace(summary, coverage=predictions.coverage, validation=predictions.description)
    shares = dict(zip(spec.members, stacker.weights.tolist(), strict=True))
    probabilities = sigmoid(np.column_stack((logits, stacked)))
    return stacker, with_scores(summary, shares, probabilities, replace(predictions.rows, weight=weight))


def fit_stacker(predictions: Predictions, spec: Spec, base_logit: float) -> Stacker:
    """The stacker of the spec's members, for the spec's metric."""
    fit = Stacker.fit_for_auc if spec.metric == "auc" else Stacker.fit
    return fit(*_on_true_scale(predictions, spec), base_logit + math.log(spec.negative_rate))


def _on_true_scale(predictions: Predictions, spec: Spec) -> tuple[Array, Array, Array]:
    """The members' logits, and the rows' labels and weights, as they were before down-sampling."""
    rows, logits = predictions.rows, np.column_stack([predictions.logits[name] for name in spec.members])
    weight = np.where(rows.labels > 0, 1, 1 / spec.negative_rate) * rows.weights
    return logits + math.log(spec.negative_rate), rows.labels, weight


def with_scores(summary: Summary, shares: dict[str, float], probabilities: Array, rows: Rows) -> Summary:
    """`probabilities` has a column for each member in `shares`, their weights, and one for the stack."""
    groups = None if rows.group is None else group_codes(rows.group)
    sample, counted = Outcomes.of_rates(
        rows.labels, rows.weights, groups, are_counts=bool(summary.impressions)
    )
    probabilities = probabilities[counted]
    named = zip([*shares.items(), ("stack", None)], np.ascontiguousarray(probabilities.T), strict=True)
    scores = tuple(_score(name, share, own, sample) for (name, share), own in named)
    base_loss = losses.log_loss(sample, np.full(len(sample), sample.click_rate))
    gain = base_loss.minus(losses.log_loss(sample, probabilities[:, -1]))
    beats = gain.low > 0 if gain.has_interval else None
    return replace(summary, held_out_rows=sample.impressions, scores=scores, beats_base_rate=beats)


def _score(name: str, share: float | None, probability: Array, sample: Outcomes) -> Score:
    loss = losses.log_loss(sample, probability)
    estimate = loss.estimate()
    return Score(
        name,
        loss.value,
        _defined(losses.normalized_entropy(loss)),
        _defined(Ranking(sample, probability).auc()),
        _defined(losses.calibration(sample, probability)),
        share,
        (estimate.low, estimate.high) if estimate.has_interval else None,
    )


def _defined(statistic: Statistic) -> float | None:
    return statistic.value if math.isfinite(statistic.value) else None


def group_codes(group: Array) -> Array:
    """Codes from 0. A row with no group is one of its own."""
    codes = np.where(group == MISSING_KEY, -1 - np.arange(len(group)), group)
    return np.unique(codes, return_inverse=True)[1]

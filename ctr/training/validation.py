"""What the stacker and the model's summary make of the members' scores on validation rows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ctr.dataset.base import thinned
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.features import Encoder
from ctr.metrics import losses
from ctr.metrics.intervals import Statistic
from ctr.metrics.ranking import Ranking
from ctr.metrics.sample import Sample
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

    logits: Array  # (rows, members)
    rows: Rows
    coverage: tuple[Coverage, ...]
    description: str


def predict_validation(ensemble: Ensemble, rows: Rows, description: str) -> Predictions:
    """Score rows as `Model.predict` would, up to the stacker."""
    logits = np.concatenate([ensemble.member_logits(ensemble.transform(piece)) for piece in in_pieces(rows)])
    return Predictions(logits - ensemble.shift, rows, coverage(ensemble.encoder, rows), description)


def coverage(encoder: Encoder, rows: Rows) -> tuple[Coverage, ...]:
    rows = thinned(rows, _COVERAGE_ROWS / len(rows))
    found = encoder.coverage(rows).items()
    return tuple(Coverage(name, unseen / len(rows), missing / len(rows)) for name, (unseen, missing) in found)


def stack(
    predictions: Predictions, spec: Spec, base_logit: float, summary: Summary
) -> tuple[Stacker, Summary]:
    """The stacker, and `summary` with the scores of each member and the stack, all on the true scale.

    The stack's own score comes from stackers that were fitted without the rows that they score.
    """
    shift, rows = math.log(spec.negative_rate), predictions.rows
    logits, label, base = predictions.logits + shift, rows.labels, base_logit + shift
    weight = np.where(label > 0, 1, 1 / spec.negative_rate) * rows.weights
    stacker = Stacker.fit(logits, label, weight, base)
    stacked, fold = np.empty(len(label)), stratified(label, _STACKER_FOLDS)
    for out in (fold == n for n in range(_STACKER_FOLDS)):
        others = Stacker.fit(logits[~out], label[~out], weight[~out], base, start=stacker)
        stacked[out] = others.predict(logits[out])
    summary = replace(summary, coverage=predictions.coverage, validation=predictions.description)
    shares = dict(zip(spec.members, stacker.weights.tolist(), strict=True))
    probabilities = sigmoid(np.column_stack((logits, stacked)))
    return stacker, with_scores(summary, shares, probabilities, replace(rows, weight=weight))


def with_scores(summary: Summary, shares: dict[str, float], probabilities: Array, rows: Rows) -> Summary:
    """`probabilities` has a column for each member in `shares`, their weights, and one for the stack."""
    counted = rows.weights > 0
    rows, probabilities = rows.where(counted), probabilities[counted]
    sample = Sample(rows.labels > 0, rows.weights, None if rows.group is None else group_codes(rows.group))
    named = zip([*shares.items(), ("stack", None)], np.ascontiguousarray(probabilities.T), strict=True)
    scores = tuple(_score(name, share, own, sample) for (name, share), own in named)
    base_loss = losses.log_loss(sample, np.full(len(rows), np.average(rows.labels, weights=rows.weights)))
    gain = base_loss.minus(losses.log_loss(sample, probabilities[:, -1]))
    beats = gain.low > 0 if gain.has_interval else None
    return replace(summary, held_out_rows=len(rows), scores=scores, beats_base_rate=beats)


def _score(name: str, share: float | None, probability: Array, sample: Sample) -> Score:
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

"""Notices when a model is scored on the rows that it was trained on."""

import math

from ctr.evaluation import metrics
from ctr.evaluation.scoring import Scores
from ctr.model import Model

_LEAST_EXPECTED = 20  # unseen ids
_FLATTERED = 0.98  # of the held-out normalized entropy


def look_learned(model: Model, scores: Scores) -> bool:
    """Whether far fewer ids are unseen than new rows would bring, and the loss is too good as well."""
    ensemble, summary = model.ensembles[0], model.summary
    usual = summary.scores[-1].normalized_entropy if summary.scores else None
    # After long learning, counts have faded and the held-out figures are another model's.
    if not usual or ensemble.rows_learned > summary.rows:
        return False
    tables, schema = ensemble.encoder.tables, model.schema
    chances = [
        (name, float(chance))
        for group, names in (("columns", schema.key_names), ("items", schema.item_names))
        for name, chance in zip(names, tables[group].novelty(), strict=True)
        if not math.isnan(chance)
    ]
    expected = len(scores.label) * sum(chance for _, chance in chances)
    if expected < _LEAST_EXPECTED or sum(scores.coverage[name][0] for name, _ in chances) >= expected / 2:
        return False
    return (
        metrics.normalized_entropy(scores.label, scores.probabilities[0], scores.weight) < _FLATTERED * usual
    )

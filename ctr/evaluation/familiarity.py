"""Notices when a model is scored on the rows that it was trained on."""

import math

from ctr.evaluation import metrics
from ctr.evaluation.scoring import Scores
from ctr.features.ids import too_few_unseen
from ctr.model.model import Model

_FLATTERED = 0.98  # of the held-out normalized entropy


def look_learned(model: Model, scores: Scores) -> bool:
    """Whether the loss is too good, and far fewer ids are unseen than new rows would bring."""
    summary = model.summary
    usual = summary.scores[-1].normalized_entropy if summary.scores else None
    # After long learning, counts have faded and the held-out figures are another model's.
    if not usual or model.ensembles[0].rows_learned > summary.rows:
        return False
    entropy = metrics.normalized_entropy(scores.label, scores.probabilities[0], scores.weight)
    return entropy < _FLATTERED * usual and _has_few_unseen(model, scores)


def _has_few_unseen(model: Model, scores: Scores) -> bool:
    tables, schema = model.ensembles[0].encoder.tables, model.schema
    chances = {
        name: float(chance)
        for group, names in (("columns", schema.key_names), ("items", schema.item_names))
        for name, chance in zip(names, tables[group].novelty(), strict=True)
        if not math.isnan(chance)
    }
    unseen = sum(int(scores.coverage[name][0]) for name in chances)
    return too_few_unseen(unseen, len(scores.label) * sum(chances.values()))

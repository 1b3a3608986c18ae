"""What a model has learned, as plain data."""

from collections import Counter
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np

from ctr.dataset.rows import Array
from ctr.features.encoder import WHOLE_ROW
from ctr.members import FFM, FM, FTRL
from ctr.members.inputs import LEAF_FIELDS, MOST_FIELDS
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model

# A column's ids beyond its commonest few add little to a mean weighted by count.
_IDS_A_COLUMN = 2000


def describe(model: Model, top: int = 20) -> dict[str, Any]:
    """Schema, settings, held-out scores, stack weights, importance, strongest pairs and FTRL's sparsity.

    After K-fold training, the settings and pairs are those of the first fold.
    """
    return {
        "schema": asdict(model.schema),
        "settings": model.spec.to_dict(),
        "folds": len(model.ensembles),
        "summary": asdict(model.summary),
        "rows_learned_since": model.ensembles[0].rows_learned,
        "recalibrated": model.calibration is not None,
        "stack_weights": model.stack_weights,
        "importance": dict(list(importance(model).items())[:top]),
        "field_pairs": [{"columns": pair, "strength": size} for pair, size in field_pairs(model)[:top]],
        "ftrl": sparsity(model),
    }


def importance(model: Model) -> dict[str, float]:
    """Each column's share of the trees' gain, largest first; without trees, of the linear effects' variance.

    A cross's share is split evenly among its columns.
    """
    shares: Counter[str] = Counter()
    for ensemble in model.ensembles:
        encoder = ensemble.encoder
        columns = encoder.names["columns"]
        crosses = zip(encoder.names["crosses"], encoder.crosses, strict=True)
        parts = {name: [columns[at] for at in cross if at >= 0] for name, cross in crosses}
        for name, gain in _tree_gains(ensemble) if ensemble.spec.tree_members else _linear_gains(ensemble):
            for column in parts.get(name, [name]):
                shares[column] += gain / len(parts.get(name, [name]))  # type: ignore[assignment]
    total = sum(shares.values())
    return {name: share / total for name, share in shares.most_common() if share > 0}


def field_pairs(model: Model) -> list[tuple[tuple[str, str], float]]:
    """Column pairs by the standard deviation of their interaction, in logits, in FFM or else FM.

    The two columns are taken to be independent, and what either explains alone is left out.
    """
    ensemble = model.ensembles[0]
    names = [name for name in ("ffm", "fm") if name in ensemble.learners]
    name = next((name for name in names if ensemble.feeds[name].settings.inputs != "leaves"), None)
    if name is None:
        return []
    learner = ensemble.learners[name]
    assert isinstance(learner, FM | FFM)
    spreads = []
    for column, field, slots, share in _tokens(ensemble, name, ("columns", "items"))[
        : MOST_FIELDS + LEAF_FIELDS
    ]:
        factors = learner.factors[slots].astype(np.float64)
        factors -= np.einsum("s,sgk->gk", share, factors)
        covariance = np.einsum("s,sgk,sgl->gkl", share, factors, factors, optimize=True)
        spreads.append((column, field if name == "ffm" else 0, covariance))
    pairs = [
        ((left, right), float(np.sqrt(max((of_left[g] * of_right[f]).sum(), 0))))
        for (left, f, of_left), (right, g, of_right) in combinations(spreads, 2)
    ]
    return sorted(pairs, key=lambda pair: -pair[1])


def sparsity(model: Model) -> dict[str, int] | None:
    """How many of FTRL's weights have had a gradient, and how many of those L1 holds at exactly zero."""
    learners = [each for e in model.ensembles if isinstance(each := e.learners.get("ftrl"), FTRL)]
    if not learners:
        return None
    return {
        "weights": sum(int(each.touched.sum()) for each in learners),
        "zeros": sum(int((each.touched & (each.weights == 0)).sum()) for each in learners),
    }


def _tree_gains(ensemble: Ensemble) -> list[tuple[str, float]]:
    gains = ensemble.forests[ensemble.spec.tree_members[0]].importance()
    names, rates = [name for name, _ in ensemble.encoder.features], list(ensemble.encoder.rising)
    shared = np.array(names) == WHOLE_ROW  # credited to the ids, in proportion to their own rates' gain
    gains[rates] += gains[shared].sum() * (gains[rates] + 1e-9) / (gains[rates] + 1e-9).sum()
    return [(name, gain) for name, gain in zip(names, gains.tolist(), strict=True) if name != WHOLE_ROW]


def _linear_gains(ensemble: Ensemble) -> list[tuple[str, float]]:
    name, learner = next(iter(ensemble.learners.items()))
    gains = []
    for column, _, slots, share in _tokens(ensemble, name, ("columns", "crosses", "items")):
        weights = learner.weights[slots]
        gains.append((column, float(share @ (weights - share @ weights) ** 2)))
    return gains


def _tokens(ensemble: Ensemble, member: str, groups: tuple[str, ...]) -> list[tuple[str, int, Array, Array]]:
    """For each column that a learner takes: its field, its commonest slots, and their shares of the rows."""
    tokens = []
    for group, place in ensemble.feeds[member].placements.items():
        if group in groups:
            for at, (slots, counts) in enumerate(ensemble.encoder.slot_counts(group)):
                common = np.argsort(-counts)[:_IDS_A_COLUMN]
                share = counts[common] / max(counts[common].sum(), 1e-9)
                name = ensemble.encoder.names[group][at]
                tokens.append((name, int(place.fields[at]), place.first_slot + slots[common], share))
    return tokens

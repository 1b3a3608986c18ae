"""What a model has learned, as plain data."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations, islice
from typing import Any

import numpy as np

from ctr.dataset.rows import NO_FIELD, Array
from ctr.members.protocols import HasEmbeddings, HasSparsity
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model
from ctr.model.token_shares import token_shares

# A column's ids beyond its commonest few add little to a mean weighted by count.
_IDS_A_COLUMN = 2000
_MOST_PAIRED_COLUMNS = 50


def describe(model: Model, top: int = 20, importance: dict[str, float] | None = None) -> dict[str, Any]:
    """Schema, settings, validation scores, stack weights, importance, strongest pairs and FTRL's sparsity.

    After K-fold training, the settings and pairs are those of the first fold.
    """
    return {
        "schema": asdict(model.schema),
        "settings": model.settings.to_dict(),
        "folds": len(model.ensembles),
        "summary": asdict(model.summary),
        "rows_learned_since": model.ensembles[0].rows_learned,
        "recalibrated": model.calibration is not None,
        "stack_weights": model.stack_weights,
        "importance": dict(list((importance or model.explanation().importance()).items())[:top]),
        "field_pairs": [{"columns": pair, "strength": size} for pair, size in field_pairs(model)[:top]],
        "ftrl": sparsity(model),
    }


def field_pairs(model: Model) -> list[tuple[tuple[str, str], float]]:
    """Column pairs by the standard deviation of their interaction, in logits, in FFM or else FM.

    The two columns are taken to be independent, and what either explains alone is left out.
    """
    ensemble = model.ensembles[0]
    found = {
        name: each.embeddings() for name, each in ensemble.members.items() if isinstance(each, HasEmbeddings)
    }
    tables = {
        name: own for name, own in found.items() if own is not None and ensemble.inputs[name].inputs.tokens
    }
    if not tables:
        return []
    name = max(tables, key=lambda name: tables[name].shape[1])
    spreads = []
    interacting = (each for each in _tokens(ensemble, name) if each[1] != NO_FIELD)
    for columns, field, slots, share in islice(interacting, _MOST_PAIRED_COLUMNS):
        factors = tables[name][slots].astype(np.float64)
        factors -= np.einsum("s,sgk->gk", share, factors)
        covariance = np.einsum("s,sgk,sgl->gkl", share, factors, factors, optimize=True)
        spreads.append((" x ".join(columns), field % len(covariance), covariance))
    pairs = [
        ((left, right), float(np.sqrt(max((of_left[g] * of_right[f]).sum(), 0))))
        for (left, f, of_left), (right, g, of_right) in combinations(spreads, 2)
    ]
    return sorted(pairs, key=lambda pair: -pair[1])


def sparsity(model: Model) -> dict[str, int] | None:
    """How many of FTRL's weights have had a gradient, and how many of those L1 holds at exactly zero."""
    members = (member for ensemble in model.ensembles for member in ensemble.members.values())
    counts = [member.sparsity() for member in members if isinstance(member, HasSparsity)]
    if not counts:
        return None
    return {"weights": sum(own[0] for own in counts), "zeros": sum(own[1] for own in counts)}


def _tokens(ensemble: Ensemble, member: str) -> Iterator[tuple[tuple[str, ...], int, Array, Array]]:
    """For each field of a member's: its columns, its number, its commonest slots and their shares of rows."""
    for column in token_shares(ensemble, member):
        if block := ensemble.encoder.blocks.get(column.block):
            common = np.argsort(-column.shares)[:_IDS_A_COLUMN]
            share = column.shares[common] / column.shares[common].sum()
            yield block.sources(block.token_columns[column.at]), column.field, column.slots[common], share

"""What a model has learned, as plain data."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations, islice
from typing import Any

import numpy as np

from ctr.dataset.rows import NO_FIELD, Array
from ctr.members.protocols import HasEmbeddings, HasSparsity
from ctr.model.ensemble import Ensemble
from ctr.model.migration import schema_to_header
from ctr.model.model import Model
from ctr.model.token_shares import token_shares

# A column's ids beyond its commonest few add little to a mean weighted by count.
_IDS_A_COLUMN = 2000
_MOST_PAIRED_COLUMNS = 50


def describe(model: Model, top: int = 20, importance: dict[str, float] | None = None) -> dict[str, Any]:
    """Describe a model, as `ctr inspect` does.

    Args:
        model: The model. After K-fold training, the settings and pairs are those of its first fold.
        top: How many of the most important columns, and of the strongest pairs, to list.
        importance: Each column's importance, most important first. By default it is estimated from the model.

    Returns:
        The version, schema, settings, summary, stack weights, importance, strongest pairs and sparsity.
    """
    return {
        "version": model.version,
        "schema": schema_to_header(model.schema),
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
    """Return pairs of columns, ranked by the standard deviation of their logit in the FFM, or else the FM.

    The two columns are taken to be independent, and what either explains alone is left out.
    """
    ensemble = model.ensembles[0]
    tables = {
        name: table
        for name, member in ensemble.members.items()
        if isinstance(member, HasEmbeddings)
        and ensemble.inputs[name].inputs.tokens
        and (table := member.embeddings()) is not None
    }
    if not tables:
        return []
    name = max(tables, key=lambda name: tables[name].shape[1])  # a field-aware member, if there is one
    # For each field: its name, its group, and the covariance of its vectors towards each group of fields.
    fields = []
    interacting = (tokens for tokens in _tokens(ensemble, name) if tokens[1] != NO_FIELD)
    for columns, field, slots, share in islice(interacting, _MOST_PAIRED_COLUMNS):
        factors = tables[name][slots].astype(np.float64)
        factors -= np.einsum("s,sgk->gk", share, factors)
        covariance = np.einsum("s,sgk,sgl->gkl", share, factors, factors, optimize=True)
        fields.append((" x ".join(columns), field % len(covariance), covariance))
    pairs = []
    for (left, left_group, of_left), (right, right_group, of_right) in combinations(fields, 2):
        variance = (of_left[right_group] * of_right[left_group]).sum()
        pairs.append(((left, right), float(np.sqrt(max(variance, 0)))))
    return sorted(pairs, key=lambda pair: -pair[1])


def sparsity(model: Model) -> dict[str, int] | None:
    """Count how many of FTRL's weights have had a gradient, and how many of those L1 holds at zero."""
    members = (member for ensemble in model.ensembles for member in ensemble.members.values())
    counts = [member.sparsity() for member in members if isinstance(member, HasSparsity)]
    if not counts:
        return None
    weights, zeros = zip(*counts, strict=True)
    return {"weights": sum(weights), "zeros": sum(zeros)}


def _tokens(ensemble: Ensemble, member: str) -> Iterator[tuple[tuple[str, ...], int, Array, Array]]:
    """Yield each field's columns, its number, its commonest slots, and their shares of the rows."""
    for column in token_shares(ensemble, member):
        if block := ensemble.encoder.blocks.get(column.block):
            common = np.argsort(-column.shares)[:_IDS_A_COLUMN]
            share = column.shares[common] / column.shares[common].sum()
            yield block.sources(block.token_columns[column.at]), column.field, column.slots[common], share

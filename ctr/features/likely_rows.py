"""Made-up rows like those that an encoder has counted, for when there are no real ones at hand."""

import numpy as np

from ctr.dataset.rows import FIELD, KEY, NUMBER, Array, Items, Rows, offsets_of
from ctr.features.columns import ColumnsBlock
from ctr.features.encoder import Encoder
from ctr.features.id_block import IdBlock
from ctr.features.items import ItemsBlock

_MOST_ITEMS = 200


def likely_rows(encoder: Encoder, count: int) -> Rows:
    """Each column is drawn on its own, by its counts and bins."""
    schema, random = encoder.context.schema, np.random.default_rng(0)
    keys = np.empty((count, len(schema.key_names)), KEY)
    numbers = np.full((count, len(schema.number_names)), np.nan, NUMBER)
    if isinstance(columns := encoder.blocks.get(ColumnsBlock.name), ColumnsBlock):
        for at in range(keys.shape[1]):
            keys[:, at] = _drawn_keys(columns, at, count, random)
        for at, name in enumerate(schema.number_names):
            place, edges = (
                columns.token_columns.index(name),
                columns.edges[at][np.isfinite(columns.edges[at])],
            )
            rows = columns.bin_rows[slice(*columns.pooled_starts[place : place + 2])] + 1e-9
            numbers[:, at] = random.choice([np.nan, *edges, _beyond(edges)], count, p=rows / rows.sum())
    block = encoder.blocks.get(ItemsBlock.name)
    return Rows(keys, numbers, _drawn_items(block, count, random) if isinstance(block, IdBlock) else None)


def _beyond(edges: Array) -> float:
    """A number in the last bin."""
    return float(edges[-1] + (edges[-1] - edges[-2] if len(edges) > 1 else 1)) if len(edges) else 0.0


def _drawn_keys(block: IdBlock, column: int, count: int, random: np.random.Generator) -> Array:
    """As many rows are new as had an id of their own in training (Good and Turing)."""
    keys, counts = block.vocabulary.key_counts(column)
    new = random.integers(1, 2**32, count, KEY)
    if not counts.any():
        return new
    chosen = random.choice(len(keys), count, p=_shares(counts))
    return np.where(counts[chosen] > 1, keys[chosen], new)


def _shares(counts: Array) -> Array:
    return counts.astype(np.float64) / counts.sum(dtype=np.float64)


def _drawn_items(block: IdBlock, count: int, random: np.random.Generator) -> Items:
    columns, rows = range(len(block.id_columns)), max(block.rows_counted[1:].sum(), 1)
    means = np.array([block.vocabulary.key_counts(at)[1].sum() / rows for at in columns])
    lengths = random.poisson(means * min(_MOST_ITEMS / max(means.sum(), 1), 1), (count, len(columns)))
    column = np.tile(np.array(columns, FIELD), count).repeat(lengths.ravel())
    key = np.empty(len(column), KEY)
    for at in columns:
        key[column == at] = _drawn_keys(block, at, lengths[:, at].sum(), random)
    return Items(offsets_of(lengths.sum(axis=1)), column, key, np.ones(len(key), NUMBER))

"""Synthetic rows that resemble the ones an encoder has counted, for use when no real rows are at hand."""

import numpy as np

from ctr.dataset.rows import FIELD, KEY, NUMBER, Array, Items, Rows, offsets_of
from ctr.features.columns import ColumnsBlock
from ctr.features.encoder import Encoder
from ctr.features.id_block import IdBlock
from ctr.features.items import ItemsBlock

_MAX_MEAN_ITEMS = 200  # a cap on the mean number of items in a drawn row


def synthetic_rows(encoder: Encoder, count: int) -> Rows:
    """Return `count` synthetic rows. Each column is drawn independently, from its counts of ids or bins."""
    schema = encoder.context.schema
    random = np.random.default_rng(0)
    keys = np.empty((count, len(schema.key_names)), KEY)
    numbers = np.full((count, len(schema.number_names)), np.nan, NUMBER)
    columns_block = encoder.blocks.get(ColumnsBlock.name)
    if isinstance(columns_block, ColumnsBlock):
        for column in range(keys.shape[1]):
            keys[:, column] = _drawn_keys(columns_block, column, count, random)
        for column in range(numbers.shape[1]):
            numbers[:, column] = _drawn_numbers(columns_block, column, count, random)
    items_block = encoder.blocks.get(ItemsBlock.name)
    items = _drawn_items(items_block, count, random) if isinstance(items_block, IdBlock) else None
    return Rows(keys, numbers, items)


def _drawn_numbers(block: ColumnsBlock, column: int, count: int, random: np.random.Generator) -> Array:
    """Draw a number column's bins as often as they occurred, and represent each by its upper edge."""
    edges = block.edges[column][np.isfinite(block.edges[column])]
    token_column = block.token_columns.index(block.context.schema.number_names[column])
    start, end = block.pooled_starts[token_column : token_column + 2]
    values = [np.nan, *edges, _value_in_last_bin(edges)]
    return random.choice(values, count, p=block.pooled_shares(start, end))


def _value_in_last_bin(edges: Array) -> float:
    """Return a number above the last edge, because the last bin has no upper edge."""
    if not len(edges):
        return 0.0
    width = edges[-1] - edges[-2] if len(edges) > 1 else 1
    return float(edges[-1] + width)


def _drawn_keys(block: IdBlock, column: int, count: int, random: np.random.Generator) -> Array:
    """Draw a column's ids as often as they occurred.

    Each id that occurred only once is replaced by a new one, so that unseen ids come at the Good-Turing rate.
    """
    keys, counts = block.vocabulary.key_counts(column)
    new = random.integers(1, 2**32, count, KEY)
    if not counts.any():
        return new
    shares = counts.astype(np.float64) / counts.sum(dtype=np.float64)
    chosen = random.choice(len(keys), count, p=shares)
    return np.where(counts[chosen] > 1, keys[chosen], new)


def _drawn_items(block: IdBlock, count: int, random: np.random.Generator) -> Items:
    """Draw items for `count` rows. The number in each column is Poisson, with that column's usual mean."""
    columns = range(len(block.id_columns))
    totals = np.array([block.vocabulary.key_counts(column)[1].sum() for column in columns])
    means = totals / block.rows_behind_counts
    lengths = random.poisson(means * min(_MAX_MEAN_ITEMS / max(means.sum(), 1), 1), (count, len(columns)))
    item_column = np.tile(np.array(columns, FIELD), count).repeat(lengths.ravel())
    key = np.empty(len(item_column), KEY)
    for column in columns:
        key[item_column == column] = _drawn_keys(block, column, lengths[:, column].sum(), random)
    return Items(offsets_of(lengths.sum(axis=1)), item_column, key, np.ones(len(key), NUMBER))

"""How often each token occurred in the rows that a model has learned from, by the model's own counts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.features.items import ItemsBlock
from ctr.members.inputs import LEAVES
from ctr.model.ensemble import Ensemble


@dataclass(frozen=True)
class TokenColumn:
    """The token frequencies of one tree's leaves, or of one column of an encoder block.

    Attributes:
        block: The block's name, or `LEAVES`.
        at: The index of the column within its block, or of the tree.
        field: The field of the column's tokens.
        value: The value of the column's tokens.
        slots: The column's slots in the member's tables.
        shares: The mean number of tokens of each slot in a row. They add up to 1, unless it is a list column.
    """

    block: str
    at: int
    field: int
    value: float
    slots: Array
    shares: Array

    @property
    def mean_values(self) -> Array:
        """Each slot's mean value over all rows. A list's values shrink as the square root of its length."""
        return self.shares * self.value / max(self.shares.sum(), 1) ** 0.5


def token_shares(ensemble: Ensemble, member: str) -> Iterator[TokenColumn]:
    """Yield the frequencies of each token column that a member takes, in the order of its batches."""
    for name, place in ensemble.inputs[member].placements.items():
        block = ensemble.encoder.blocks.get(name)
        for index, (slots, counts) in enumerate(_counts(ensemble, name)):
            counts = np.maximum(counts, 1e-9)
            rows = block.rows_behind_counts if isinstance(block, ItemsBlock) else counts.sum()
            yield TokenColumn(
                name, index, int(place.fields[index]), place.value, place.first_slot + slots, counts / rows
            )


def _counts(ensemble: Ensemble, name: str) -> list[tuple[Array, Array]]:
    """Return the slots and their counts for each column of a block, or for each tree that gives leaves."""
    if name == LEAVES:
        assert ensemble.leaves
        covers = np.split(ensemble.leaves.cover, ensemble.leaves.leaf_offsets[1:-1])
        slots_per_tree = ensemble.settings.leaves.leaves
        return [(tree * slots_per_tree + np.arange(len(cover)), cover) for tree, cover in enumerate(covers)]
    block = ensemble.encoder.blocks[name]
    uniform = np.arange(block.slots), np.ones(block.slots)  # for a block that keeps no counts
    return list(block.slot_counts()) or [uniform] * len(block.token_columns)

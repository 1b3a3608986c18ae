"""How often the rows that a model has learned from had each token, by the model's own counts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.features.items import ItemsBlock
from ctr.members.inputs import LEAVES
from ctr.model.ensemble import Ensemble


@dataclass(frozen=True)
class TokenColumn:
    """One tree's leaves, or the tokens of one of a block's columns."""

    block: str
    at: int
    field: int
    value: float
    slots: Array
    shares: Array
    """The tokens of each slot in a mean row. They add up to 1, unless the column is a list."""

    @property
    def mean_values(self) -> Array:
        """Of each slot, over all rows. A list's tokens shrink as the root of their number."""
        return self.shares * self.value / max(self.shares.sum(), 1) ** 0.5


def token_shares(ensemble: Ensemble, member: str) -> Iterator[TokenColumn]:
    for name, place in ensemble.inputs[member].placements.items():
        block = ensemble.encoder.blocks.get(name)
        for at, (slots, counts) in enumerate(_counts(ensemble, name)):
            counts = np.maximum(counts, 1e-9)
            rows = max(block.rows_counted[1:].sum(), 1) if isinstance(block, ItemsBlock) else counts.sum()
            yield TokenColumn(
                name, at, int(place.fields[at]), place.value, place.first_slot + slots, counts / rows
            )


def _counts(ensemble: Ensemble, name: str) -> list[tuple[Array, Array]]:
    if name == LEAVES:
        assert ensemble.leaves
        covers = np.split(ensemble.leaves.cover, ensemble.leaves.leaf_offsets[1:-1])
        return [
            (at * ensemble.settings.leaves.leaves + np.arange(len(own)), own) for at, own in enumerate(covers)
        ]
    block = ensemble.encoder.blocks[name]
    alike = np.arange(block.slots), np.ones(block.slots)
    return list(block.slot_counts()) or [alike] * len(block.token_columns)

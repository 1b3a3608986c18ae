"""The protocol of a feature block, and the registry of blocks. CONTRIBUTING.md has an example."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import numpy as np

from ctr._core.registry import Registry
from ctr._core.state import State, restore
from ctr.dataset.rows import SLOT, Array, Rows
from ctr.features.settings import FeatureSettings
from ctr.features.tokens import Tokens
from ctr.schema import Schema

Feature = tuple[str, str]
"""The input column, and the statistic of it, behind one column of the matrix."""


@dataclass(frozen=True)
class Context:
    """What every block of an encoder is built with."""

    schema: Schema
    settings: FeatureSettings
    has_matrix: bool
    """Whether any member takes numbers. If not, blocks give only tokens."""
    base_rate: float
    scoring_only: bool = False
    """Whether the blocks will never be updated."""


class Block(ABC):
    """Makes some of a row's features: columns of the matrix, tokens, or both.

    A block that keeps statistics of rows also defines `update`, `reset`, `merge` and `decay`. Training
    decides which rows it has been updated with when a row is transformed, so those leak no label.

    `counted` means that the rows were among those of a first pass, so label-free statistics have them
    already: `transform` should leave each row out of its own, and `update` should add only labels.
    """

    name: ClassVar[str]
    is_cross: ClassVar[bool] = False
    """Whether the tokens join columns, which factor models do for themselves."""
    features: tuple[Feature, ...] = ()
    token_columns: tuple[str, ...] = ()
    """The names of the block's fields."""

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        """`earlier` are the features of the blocks before this one, which `transform` may read."""
        self.context = context

    @property
    def slots(self) -> int:
        """Tokens are numbered from 0 up to this."""
        return 0

    def fit(self, sample: Rows, size: int) -> None:  # noqa: B027
        """Settle what stays fixed, such as bin edges, from a sample of `size` rows. Use no labels."""

    def settle(self, least_count: int) -> None:  # noqa: B027
        """After a first pass of `update`, settle features that depend on ids seen this often."""

    @abstractmethod
    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens | None:
        """Write `features` into `matrix` from column `start`, and return the tokens. Changes nothing."""

    def update(self, rows: Rows, counted: bool) -> None:  # noqa: B027
        """Add labelled rows to the statistics."""

    def transform_then_update(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens | None:
        """Both, for one row after another. A block may override this with something quicker."""
        if type(self).update is Block.update or not len(rows):
            return self.transform(rows, matrix, start, counted)
        tokens = []
        for at, row in enumerate(rows.chunks(1)):
            tokens.append(self.transform(row, matrix[at : at + 1], start, counted))
            self.update(row, counted)
        return Tokens.concat([each for each in tokens if each]) if self.token_columns else None

    def reset(self, counted: bool) -> None:  # noqa: B027
        """Forget the labels, and unless `counted` the label-free statistics too."""

    def blank(self) -> Self:
        """A copy that has no statistics. On a cluster, each shard updates one."""
        blank = copy.deepcopy(self)
        blank.reset(counted=False)
        return blank

    def merge(self, change: State, counted: bool) -> None:  # noqa: B027
        """`update` with the rows of a `blank` copy, whose `state` is `change`."""

    def decay(self, keep: float) -> None:  # noqa: B027
        """Keep this share of every statistic."""

    def reclaim(self) -> Array:
        """Make room for new ids, and return the slots that have lost their owner."""
        return np.empty(0, SLOT)

    def state(self) -> State:
        """Every array that the features depend on, besides the context."""
        return {}

    def load(self, state: State) -> None:
        """The inverse of `state`. Kernels check no bounds, so this must refuse what they could not run on."""
        restore(self.state(), state)

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        """For each input column: how many of these rows have a value that is new, and how many have none."""
        return {}

    def slot_counts(self) -> Iterator[tuple[Array, Array]]:
        """For each of `token_columns`, its slots and about how many rows had each, if that is known."""
        return iter(())

    def sources(self, name: str) -> tuple[str, ...]:
        """The input columns behind one of this block's features or fields."""
        return (name,)


BLOCKS: Registry[type[Block]] = Registry("feature block")
BlockClass = TypeVar("BlockClass", bound=type[Block])


def register_block(block: BlockClass) -> BlockClass:
    """A class decorator, after which `features.blocks` may name the block."""
    BLOCKS.add(block.name, block)
    return block

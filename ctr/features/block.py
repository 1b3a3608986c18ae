"""The protocol of a feature block, and the registry of blocks. CONTRIBUTING.md has an example."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import numpy as np

from ctr._core.registry import Registry
from ctr._core.state import State, restore
from ctr.dataset.rows import SLOT, Array, Rows
from ctr.features.settings import FeatureSettings
from ctr.features.tokens import Tokens
from ctr.schema import Schema

if TYPE_CHECKING:
    from ctr.features.id_tables import IdTable

Feature = tuple[str, str]
"""The name of one column of the matrix, as (input column, statistic), such as ("user_id", "rate")."""


@dataclass(frozen=True)
class Context:
    """The facts about a model that every block of its encoder is built with.

    Attributes:
        schema: The model's input columns, which fix the layout of `Rows`.
        settings: The `[features]` settings.
        has_matrix: Whether any member takes the matrix. If not, blocks need give only tokens.
        base_rate: The click rate of the training rows, strictly between 0 and 1.
        scoring_only: Whether the blocks will never be updated, so that they may load in a smaller form.
        id_tables: While an encoder is fitted, what training has worked out about ids from the whole log.
    """

    schema: Schema
    settings: FeatureSettings
    has_matrix: bool
    base_rate: float
    scoring_only: bool = False
    id_tables: tuple["IdTable", ...] = ()


class Block(ABC):
    """The base class of feature blocks. A block makes columns of the trees' matrix, tokens, or both.

    The simplest block sets `name` and `features`, defines `transform`, and is decorated with
    `register_block`. A block that gives tokens also sets `token_columns` and `slots`. An encoder leaves out
    a block that has neither features nor token columns.

    A block that keeps statistics of rows also defines `update`, `reset`, `merge`, `decay` and `state`. It
    need not guard against label leakage: training chooses which rows the block has been updated with at the
    time that each row is transformed.

    Several methods take a flag named `counted`. Training may begin with a counting pass, which calls
    `update` on every row, and then call `reset(counted=True)` to forget the labels alone. When the same rows
    come again with `counted=True`, they are already in the label-free statistics, such as counts of ids. So
    `transform` should subtract each row from those statistics, and `update` should add only its label. A
    block with no label-free statistics can ignore the flag.

    Args:
        context: The schema, settings and base rate of the model.
        earlier: The features of the blocks before this one. They are the matrix's first columns, and
            `transform` may read them.

    Attributes:
        name: The name by which `features.blocks` selects the block, and under which its state is saved.
        is_cross: Whether the tokens are crosses of columns. Factor models learn such interactions
            themselves, so these tokens go only to the members that ask for crosses.
        features: An (input column, statistic) pair for each column that the block adds to the matrix.
        token_columns: The name of each column of the block's tokens. Each becomes a field in the learners.
        context: The `context` that the block was built with.
    """

    name: ClassVar[str]
    is_cross: ClassVar[bool] = False
    features: tuple[Feature, ...] = ()
    token_columns: tuple[str, ...] = ()

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        self.context = context

    @property
    def slots(self) -> int:
        """The number of distinct tokens. Each token's slot is at least 0 and less than this."""
        return 0

    def fit(self, sample: Rows, size: int) -> None:  # noqa: B027
        """Choose whatever stays fixed from now on, such as bin edges.

        This is called once, before any `update`. It is not called when a model is loaded, so whatever it
        chooses belongs in `state`.

        Args:
            sample: A sample of the training rows. Their labels must not be used.
            size: The number of training rows, which may be an estimate.
        """

    def settle(self, least_count: int) -> None:  # noqa: B027
        """Choose the features that depend on which ids are common. This is called after the counting pass.

        Args:
            least_count: How many times an id must have been seen to get a feature of its own.
        """

    @abstractmethod
    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens | None:
        """Write the block's features into `matrix`, and return its tokens. This must not change the block.

        Args:
            rows: The rows to encode. They need not have labels.
            matrix: The encoder's float32 matrix, of shape (rows, features of all blocks). The block must
                fill every cell of `matrix[:, start : start + len(self.features)]`, and change no other.
            start: The block's first column in `matrix`.
            counted: Whether the rows are already in the label-free statistics.

        Returns:
            The rows' tokens, or None if the block has no `token_columns`.
        """

    def update(self, rows: Rows, counted: bool) -> None:  # noqa: B027
        """Add rows to the block's statistics.

        Args:
            rows: Labelled rows.
            counted: Whether the rows are already in the label-free statistics, so that only their labels
                should be added.
        """

    def transform_then_update(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens | None:
        """Call `transform` and then `update` on each row in turn, so that a row sees only earlier labels.

        A block may override this loop with faster code that gives the same result.

        Args:
            rows: Labelled rows, in the order in which to learn them.
            matrix: The encoder's matrix, to be filled as in `transform`.
            start: The block's first column in `matrix`.
            counted: Whether the rows are already in the label-free statistics.

        Returns:
            The rows' tokens, or None if the block has no `token_columns`.
        """
        keeps_no_statistics = type(self).update is Block.update
        if keeps_no_statistics or not len(rows):
            return self.transform(rows, matrix, start, counted)
        parts = []
        for index, row in enumerate(rows.chunks(1)):
            parts.append(self.transform(row, matrix[index : index + 1], start, counted))
            self.update(row, counted)
        return Tokens.concat([tokens for tokens in parts if tokens]) if self.token_columns else None

    def reset(self, counted: bool) -> None:  # noqa: B027
        """Forget the statistics that `update` has added, but not what `fit` and `settle` chose.

        Args:
            counted: If true, keep the label-free statistics, and forget only those that depend on labels.
        """

    def blank(self) -> Self:
        """Return a copy with no statistics. On a cluster, each shard updates one, and `merge` adds them up.

        Returns:
            A block with the same features. By default it is a deep copy that has been `reset`.
        """
        blank = copy.deepcopy(self)
        blank.reset(counted=False)
        return blank

    def merge(self, change: State, counted: bool) -> None:  # noqa: B027
        """Add the statistics of a `blank` copy, as if this block had been updated with that copy's rows.

        Args:
            change: The `state` of the copy, after its updates.
            counted: Whether the copy's rows are already in this block's label-free statistics.
        """

    def decay(self, keep: float) -> None:  # noqa: B027
        """Scale the statistics down, so that old rows count for less as a model goes on learning.

        Args:
            keep: The share of every statistic to keep, from 0 to 1.
        """

    def reclaim(self) -> Array:
        """Free some slots for new ids. This is called at intervals as a model goes on learning.

        Returns:
            The slots that were taken from their ids, as an int32 array. The learners reset these slots.
        """
        return np.empty(0, SLOT)

    def state(self) -> State:
        """Return every array that the features depend on, apart from the context.

        Returns:
            The arrays by name. Their values must be finite. The default `load` writes into them, so they
            should be the block's live arrays, not copies.
        """
        return {}

    def load(self, state: State) -> None:
        """Restore a newly built block from a saved `state`.

        The default copies each saved array into the live one of the same name, type and shape. Override it
        if shapes depend on the training rows. Kernels check no bounds, so an override must refuse any
        state that the block's kernels could not safely run on.

        Args:
            state: The arrays that `state` returned, as read from a model file.

        Raises:
            ModelFileError: If an array is missing, has the wrong type or shape, or is not finite.
        """
        restore(self.state(), state)

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        """Count the unseen and missing values in some rows, for reports and warnings about drift.

        Args:
            rows: The rows to examine. They need not have labels.

        Returns:
            For each input column that the block reports on: the number of rows with a value that the block
            has not seen, and the number of rows with no value.
        """
        return {}

    def slot_counts(self) -> Iterator[tuple[Array, Array]]:
        """Yield how often each slot has been used. By default nothing is yielded: all count as equal.

        Yields:
            For each of `token_columns`: an array of its slots, and an array of about how many rows had each.
        """
        return iter(())

    def sources(self, name: str) -> tuple[str, ...]:
        """Return the input columns behind a feature or a token column, so that explanations can credit them.

        Args:
            name: The first part of one of `features`, or one of `token_columns`.

        Returns:
            The names of the columns. By default this is `name` alone.
        """
        return (name,)


BLOCKS: Registry[type[Block]] = Registry("feature block")
BlockClass = TypeVar("BlockClass", bound=type[Block])


def register_block(block: BlockClass) -> BlockClass:
    """Register a feature block, so that `features.blocks` may name it. Use this as a class decorator.

    Args:
        block: A subclass of `Block`, which is registered under its `name`.

    Returns:
        The same class.

    Raises:
        SettingError: If a different block already has that name.
    """
    BLOCKS.add(block.name, block)
    return block

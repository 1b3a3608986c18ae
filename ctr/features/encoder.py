"""The encoder: the fitted step that turns `Rows` into tokens and the trees' matrix."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.candidates import Candidates
from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import SettingError
from ctr.features.activity import Activity, ActivityBlock
from ctr.features.block import BLOCKS, Block, Context, Feature
from ctr.features.columns import ColumnsBlock, NumbersBlock, RowStatistics
from ctr.features.crosses import Crosses
from ctr.features.id_block import IdBlock
from ctr.features.id_tables import IdTables
from ctr.features.items import ItemsBlock
from ctr.features.settings import FeatureSettings
from ctr.features.slates import Comparisons, SlateBlock
from ctr.features.staleness import Staleness
from ctr.features.tokens import Tokens
from ctr.schema import Schema

# In the order of their columns in the matrix. `RowStatistics` reads those of the two blocks before it.
_BUILT_IN: tuple[type[Block], ...] = (
    NumbersBlock,
    ColumnsBlock,
    Crosses,
    RowStatistics,
    ItemsBlock,
    Staleness,
    ActivityBlock,
    SlateBlock,
    IdTables,
)


@dataclass(slots=True)
class Encoded:
    """The features of some rows, from which each member's batches are made.

    Attributes:
        tokens: The tokens of each block that gives any, by the block's name.
        matrix: Shape (rows, features), float32: the trees' input. The built-in blocks give it no columns
            if no member takes it.
        label: Shape (rows,), or None if the rows are unlabelled.
        weight: Shape (rows,), or None if the rows are unlabelled.
        numbers: The rows' `Rows.numbers`, for the members that take them directly.
    """

    tokens: dict[str, Tokens]
    matrix: Array
    label: Array | None = None
    weight: Array | None = None
    numbers: Array | None = None

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def nbytes(self) -> int:
        """The size in bytes of all the arrays."""
        arrays = [self.matrix, self.label, self.weight, self.numbers]
        for tokens in self.tokens.values():
            arrays.append(tokens.slot)
            if tokens.items:
                arrays.extend(vars(tokens.items).values())
        return sum(array.nbytes for array in arrays if array is not None)

    def without_tokens(self, index: Array) -> "Encoded":
        """Return only what trees need of some rows.

        Args:
            index: The positions of the rows to keep.

        Returns:
            A copy of those rows' matrix, labels and weights, with no tokens or numbers.
        """
        label = None if self.label is None else self.label[index]
        weight = None if self.weight is None else self.weight[index]
        return Encoded({}, self.matrix[index], label, weight)

    @staticmethod
    def concat(parts: Sequence["Encoded"]) -> "Encoded":
        """Join encoded rows end to end.

        Args:
            parts: One or more sets of rows from the same encoder, with the same arrays present.

        Returns:
            The rows of all the parts. A single part is returned as it is, not copied.
        """
        first = parts[0]
        if len(parts) == 1:
            return first
        present = [
            name for name in ("matrix", "label", "weight", "numbers") if getattr(first, name) is not None
        ]
        return Encoded(
            {name: Tokens.concat([piece.tokens[name] for piece in parts]) for name in first.tokens},
            **{name: np.concatenate([getattr(piece, name) for piece in parts]) for name in present},
        )


class Encoder:
    """A list of feature blocks, whose features stand side by side in the matrix.

    Most methods call the `Block` method of the same name on every block. `Block` also explains the `counted`
    flag. Make an encoder with `fit` or `from_state`.

    Args:
        context: The schema, settings and base rate that the blocks were built with.
        blocks: The blocks, in the order of their columns in the matrix.
        unused_keys: The positions of the columns of `Rows.keys` to treat as empty.
        unused_numbers: The positions of the columns of `Rows.numbers` to treat as empty.

    Attributes:
        context: As given.
        blocks: The blocks, by name.
        unused_keys: As given.
        unused_numbers: As given.
        features: An (input column, statistic) pair for each column of the matrix.
    """

    def __init__(
        self, context: Context, blocks: Sequence[Block], unused_keys: Array, unused_numbers: Array
    ) -> None:
        self.context = context
        self.blocks = {block.name: block for block in blocks}
        self.unused_keys = unused_keys
        self.unused_numbers = unused_numbers
        self._lay_out()

    @staticmethod
    def fit(context: Context, sample: Rows, size: int, unused: Sequence[str] = ()) -> "Encoder":
        """Build the built-in blocks and those that the settings name, and fit each to a sample.

        Args:
            context: The schema, settings and base rate of the model.
            sample: A sample of the training rows.
            size: The number of training rows, which may be an estimate.
            unused: The names of the keys and numbers to treat as empty.

        Returns:
            An encoder of the blocks that give any features or tokens. It cannot encode rows until the
            caller has given each of its `id_blocks` a vocabulary.

        Raises:
            SettingError: If the settings name an unknown or repeated block, or an impossible cross.
        """
        unused_keys, unused_numbers = unused_positions(context.schema, unused)
        sample = with_columns_emptied(sample, unused_keys, unused_numbers)
        blocks: list[Block] = []
        for block_class in _block_classes(context.settings):
            block = block_class(context, _features(blocks))
            block.fit(sample, size)
            if _gives_anything(block):
                blocks.append(block)
        return Encoder(context, blocks, unused_keys, unused_numbers)

    @property
    def base_logit(self) -> float:
        """The log-odds of the base rate."""
        return math.log(self.context.base_rate / (1 - self.context.base_rate))

    @property
    def id_blocks(self) -> list[IdBlock]:
        """The blocks that have a vocabulary."""
        return [block for block in self.blocks.values() if isinstance(block, IdBlock)]

    @property
    def activity(self) -> Activity | None:
        """The counters of recent activity, if the encoder has any. `update` does not add to them."""
        block = self.blocks.get(ActivityBlock.name)
        return block.activity if isinstance(block, ActivityBlock) else None

    @activity.setter
    def activity(self, activity: Activity | None) -> None:
        block = self.blocks.get(ActivityBlock.name)
        if activity and isinstance(block, ActivityBlock):
            block.activity = activity

    @property
    def comparisons(self) -> Comparisons | None:
        """What compares the rows of each slate, if the encoder does that."""
        block = self.blocks.get(SlateBlock.name)
        return block.comparisons if isinstance(block, SlateBlock) else None

    @property
    def vocabulary_bytes(self) -> int:
        """The total size in bytes of the vocabularies' tables."""
        return sum(block.vocabulary.entries.nbytes for block in self.id_blocks)

    def settle(self, least_count: int) -> None:
        """After the counting pass, choose the features that depend on which ids are common.

        This may add columns to the matrix.

        Args:
            least_count: How many times an id must have been seen to get a feature of its own.
        """
        for block in self.blocks.values():
            block.settle(least_count)
        self._lay_out()

    def with_context(self, rows: Rows, counting: bool | Array = False, learning: bool = False) -> Rows:
        """Give rows the features that depend on other rows, unless they have them already.

        These are their recent activity and their comparisons. The rows can then be split and kept freely.

        Args:
            rows: Any rows. For a model that compares, they must hold whole slates.
            counting: Whether to count each row as an impression, after it has read its activity.
            learning: Whether to add each row's label to the activity too.

        Returns:
            The rows, with `Rows.activity` and `Rows.comparisons` if the encoder has a use for them.
        """
        if rows.activity is None and (activity := self.activity):
            rows = replace(rows, activity=activity.features(rows, counting, learning))
        if rows.comparisons is None and (comparisons := self.comparisons):
            rows = replace(rows, comparisons=comparisons.of(rows))
        return rows

    def transform(self, rows: Rows, counted: bool = False) -> Encoded:
        """Encode rows without changing the encoder.

        Args:
            rows: The rows to encode. They need not have labels.
            counted: Whether the rows are already in the counts, so that each must be left out of its own.

        Returns:
            The rows' tokens and matrix.
        """
        return self._encode(rows, counted, updating=False)

    def transform_candidates(self, candidates: Candidates) -> tuple[Encoded, dict[str, Tokens]]:
        """Encode candidates that share a context, looking up the context's items only once.

        Args:
            candidates: The candidates and their context.

        Returns:
            The encoded candidates, and one row of tokens for the context's items, by the block's name. The
            first has the whole matrix, but lacks the tokens that are in the second. The second is empty if
            the context has no items, or if the encoder has plug-in blocks.
        """
        if candidates.shared is None or self.context.settings.blocks:  # a plug-in may read any item
            return self.transform(candidates.whole()), {}
        encoded = self.transform(candidates.rows)
        block, start = next((block, start) for block, start in self._starts if block.name == ItemsBlock.name)
        context_row = replace(candidates.rows.span(0, 1), items=candidates.shared)
        context_matrix = np.empty((1, len(self.features)), NUMBER)
        tokens = block.transform(context_row, context_matrix, start, False)
        assert tokens
        in_context = {
            self.context.schema.item_names[column] for column in np.unique(candidates.shared.column)
        }
        columns = [start + index for index, (name, _) in enumerate(block.features) if name in in_context]
        encoded.matrix[:, columns] = context_matrix[:, columns]
        return encoded, {block.name: tokens}

    def update(self, rows: Rows, counted: bool = False) -> None:
        """Add rows to every block's statistics.

        Args:
            rows: Labelled rows.
            counted: Whether the rows are already in the counts, so that only their labels are added.
        """
        rows = self.without_unused(rows)
        for block in self.blocks.values():
            block.update(rows, counted)

    def transform_then_update(self, rows: Rows, counted: bool = False) -> Encoded:
        """Encode each row and then add it to the statistics, so that a row sees only earlier labels.

        Args:
            rows: Labelled rows, in the order in which to learn them.
            counted: Whether the rows are already in the counts.

        Returns:
            The rows' tokens and matrix.
        """
        return self._encode(rows, counted, updating=True)

    def reset(self, counted: bool) -> None:
        """Forget every block's statistics.

        Args:
            counted: If true, keep the counts, and forget only the statistics that depend on labels.
        """
        for block in self.blocks.values():
            block.reset(counted)

    def blank(self) -> "Encoder":
        """Return a copy with no statistics, for one shard of a cluster to update.

        Returns:
            An encoder whose `state` can be passed to this encoder's `merge`.
        """
        blocks = [block.blank() for block in self.blocks.values()]
        return Encoder(self.context, blocks, self.unused_keys, self.unused_numbers)

    def merge(self, change: State, counted: bool = False) -> None:
        """Add the statistics of a `blank` copy, as if this encoder had been updated with that copy's rows.

        Args:
            change: The `state` of the copy, after its updates.
            counted: Whether the copy's rows are already in this encoder's counts.
        """
        for name, block in self.blocks.items():
            block.merge(part(change, f"blocks/{name}"), counted)

    def decay(self, keep: float) -> None:
        """Scale every block's statistics down, so that old rows count for less.

        Args:
            keep: The share of every statistic to keep, from 0 to 1.
        """
        for block in self.blocks.values():
            block.decay(keep)

    def reclaim(self) -> dict[str, Array]:
        """Free the slots of the rarest ids, in each block that is running short of slots.

        Returns:
            The freed slots, by the block's name. The learners must reset their weights for them.
        """
        return {name: block.reclaim() for name, block in self.blocks.items()}

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        """Count the unseen and missing values in some rows.

        Args:
            rows: The rows to examine. They need not have labels.

        Returns:
            For each column in use: the number of rows with a value that the encoder has not seen, and the
            number of rows with no value.
        """
        unused = {self.context.schema.key_names[position] for position in self.unused_keys}
        coverage: dict[str, tuple[int, int]] = {}
        for block in self.blocks.values():
            coverage |= block.coverage(rows)
        return {name: counts for name, counts in coverage.items() if name not in unused}

    def without_unused(self, rows: Rows) -> Rows:
        """Return rows as the blocks receive them, with the unused columns emptied.

        Args:
            rows: Any rows of the encoder's schema. They are not changed.

        Returns:
            Rows with missing values in the unused columns, or `rows` itself if every column is used.
        """
        return with_columns_emptied(rows, self.unused_keys, self.unused_numbers)

    def with_lag(self, lag: float) -> "Encoder":
        """Return a copy whose staleness feature is capped at a shorter `lag`, to compare lags in training."""
        twin = self.copy()
        if isinstance(staleness := twin.blocks.get(Staleness.name), Staleness):
            staleness.lag = lag
        return twin

    def copy(self) -> "Encoder":
        """Return a deep copy.

        Returns:
            An encoder that can be updated without affecting this one.
        """
        return copy.deepcopy(self)

    def state(self) -> State:
        """Return everything that `from_state` needs, apart from the schema and the settings.

        Returns:
            The arrays by name. Those of each block are under `blocks/NAME/`.
        """
        return nest({f"blocks/{name}": block.state() for name, block in self.blocks.items()}) | {
            "base_rate": np.array([self.context.base_rate]),
            "unused_keys": self.unused_keys,
            "unused_numbers": self.unused_numbers,
        }

    @staticmethod
    def from_state(
        schema: Schema, settings: FeatureSettings, has_matrix: bool, state: State, scoring_only: bool = False
    ) -> "Encoder":
        """Rebuild an encoder from its saved arrays.

        Args:
            schema: The model's input columns.
            settings: The `[features]` settings that the encoder was fitted with.
            has_matrix: Whether any member takes the matrix.
            state: The arrays that `state` returned.
            scoring_only: Whether to keep the vocabularies in their smaller stored form, which cannot learn.

        Returns:
            An encoder that gives the same features as the one that was saved.

        Raises:
            ModelFileError: If an array is missing or invalid.
            SettingError: If the settings name a block twice, or one whose plug-in is not installed.
        """
        base_rate = checked(state, "base_rate", np.float64, 1).item()
        ensure(0 < base_rate < 1, "the base rate is impossible")
        context = Context(schema, settings, has_matrix, base_rate, scoring_only)
        blocks: list[Block] = []
        for block_class in _block_classes(settings):
            block = block_class(context, _features(blocks))
            stored = part(state, f"blocks/{block_class.name}")
            # Some blocks, such as the crosses, know their features only once they are loaded.
            if stored or _gives_anything(block):
                block.load(stored)
            if _gives_anything(block):
                blocks.append(block)
        unused_keys = _checked_unused(state, "unused_keys", len(schema.key_names))
        unused_numbers = _checked_unused(state, "unused_numbers", len(schema.number_names))
        return Encoder(context, blocks, unused_keys, unused_numbers)

    def _lay_out(self) -> None:
        """List the matrix's features, and find the column at which each block starts."""
        self.features = _features(self.blocks.values())
        self._starts: list[tuple[Block, int]] = []
        start = 0
        for block in self.blocks.values():
            self._starts.append((block, start))
            start += len(block.features)

    def _encode(self, rows: Rows, counted: bool, updating: bool) -> Encoded:
        rows = self.without_unused(self.with_context(rows))
        matrix = np.empty((len(rows), len(self.features)), NUMBER)
        tokens = {}
        for block, start in self._starts:
            encode = block.transform_then_update if updating else block.transform
            block_tokens = encode(rows, matrix, start, counted)
            if block_tokens is not None:
                tokens[block.name] = block_tokens
        return Encoded(tokens, matrix, rows.label, None if rows.label is None else rows.weights, rows.numbers)


def _block_classes(settings: FeatureSettings) -> list[type[Block]]:
    """Return the classes of the built-in blocks, then those of the blocks that the settings name."""
    classes = [*_BUILT_IN, *(BLOCKS[name] for name in settings.blocks)]
    if len(set(classes)) < len(classes):
        raise SettingError("features.blocks names a block twice, or one that is built in")
    return classes


def _features(blocks: Iterable[Block]) -> tuple[Feature, ...]:
    return tuple(feature for block in blocks for feature in block.features)


def _gives_anything(block: Block) -> bool:
    return bool(block.token_columns or block.features)


def _checked_unused(state: State, name: str, columns: int) -> Array:
    """Return a stored array of the positions of unused columns, after checking that the columns exist."""
    positions = checked(state, name, np.int64, None)
    ensure(np.isin(positions, np.arange(columns)).all(), "an unused column does not exist")
    return positions


def unused_positions(schema: Schema, unused: Sequence[str]) -> tuple[Array, Array]:
    """Return the positions of the columns of these names in `Rows.keys`, and in `Rows.numbers`."""
    keys = np.flatnonzero(np.isin(schema.key_names, unused))
    numbers = np.flatnonzero(np.isin(schema.number_names, unused))
    return keys, numbers


def with_columns_emptied(rows: Rows, unused_keys: Array, unused_numbers: Array) -> Rows:
    """Return the rows with missing values at these positions, or `rows` itself if there are none."""
    if not (len(unused_keys) or len(unused_numbers)):
        return rows
    keys = rows.keys.copy()
    keys[:, unused_keys] = MISSING_KEY
    numbers = rows.numbers.copy()
    numbers[:, unused_numbers] = np.nan
    return replace(rows, keys=keys, numbers=numbers)

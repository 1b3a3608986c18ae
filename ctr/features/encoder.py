"""The fitted step from `Rows` to tokens and the trees' matrix."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.candidates import Candidates
from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import SettingError
from ctr.features.block import BLOCKS, Block, Context, Feature
from ctr.features.columns import ColumnsBlock, NumbersBlock, RowStatistics
from ctr.features.crosses import Crosses
from ctr.features.id_block import IdBlock
from ctr.features.items import ItemsBlock
from ctr.features.settings import FeatureSettings
from ctr.features.staleness import Staleness
from ctr.features.tokens import Tokens
from ctr.schema import Schema

_BUILT_IN: tuple[type[Block], ...] = (
    NumbersBlock,
    ColumnsBlock,
    Crosses,
    RowStatistics,
    ItemsBlock,
    Staleness,
)


@dataclass(slots=True)
class Encoded:
    """Rows as the members see them."""

    tokens: dict[str, Tokens]
    """By the name of the block."""
    matrix: Array  # (rows, features) NUMBER; no features when no member takes them
    label: Array | None = None
    weight: Array | None = None
    numbers: Array | None = None  # as `Rows.numbers`

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def nbytes(self) -> int:
        ragged = (vars(own.items).values() for own in self.tokens.values() if own.items)
        arrays = [own.slot for own in self.tokens.values()] + [array for own in ragged for array in own]
        dense = (self.matrix, self.label, self.weight, self.numbers)
        return sum(array.nbytes for array in (*arrays, *dense) if array is not None)

    def without_tokens(self, index: Array) -> "Encoded":
        """What trees need of the rows at these positions."""
        label, weight = (None if array is None else array[index] for array in (self.label, self.weight))
        return Encoded({}, self.matrix[index], label, weight)

    @staticmethod
    def concat(parts: Sequence["Encoded"]) -> "Encoded":
        first = parts[0]
        if len(parts) == 1:
            return first
        present = [
            name for name in ("matrix", "label", "weight", "numbers") if getattr(first, name) is not None
        ]
        return Encoded(
            {name: Tokens.concat([each.tokens[name] for each in parts]) for name in first.tokens},
            **{name: np.concatenate([getattr(each, name) for each in parts]) for name in present},
        )


class Encoder:
    """A list of blocks, whose features stand side by side in the matrix. Its methods are those of `Block`.

    The key and number columns at the positions `unused_keys` and `unused_numbers` are read as empty.
    """

    def __init__(
        self, context: Context, blocks: Sequence[Block], unused_keys: Array, unused_numbers: Array
    ) -> None:
        self.context, self.unused_keys, self.unused_numbers = context, unused_keys, unused_numbers
        self.blocks = {block.name: block for block in blocks}
        self._lay_out()

    @staticmethod
    def fit(context: Context, sample: Rows, size: int, unused: Sequence[str] = ()) -> "Encoder":
        """An encoder for `size` rows like `sample`, whose vocabularies are yet to be allocated."""
        schema, blocks = context.schema, list[Block]()
        positions = (
            np.flatnonzero(np.isin(names, unused)) for names in (schema.key_names, schema.number_names)
        )
        unused_keys, unused_numbers = positions
        sample = _blanked(sample, unused_keys, unused_numbers)
        for kind in _kinds(context.settings):
            block = kind(context, _features(blocks))
            block.fit(sample, size)
            if _gives_anything(block):
                blocks.append(block)
        return Encoder(context, blocks, unused_keys, unused_numbers)

    @property
    def base_logit(self) -> float:
        return math.log(self.context.base_rate / (1 - self.context.base_rate))

    @property
    def id_blocks(self) -> list[IdBlock]:
        """The blocks that have a vocabulary."""
        return [block for block in self.blocks.values() if isinstance(block, IdBlock)]

    @property
    def vocabulary_bytes(self) -> int:
        return sum(block.vocabulary.entries.nbytes for block in self.id_blocks)

    def settle(self, least_count: int) -> None:
        for block in self.blocks.values():
            block.settle(least_count)
        self._lay_out()

    def transform(self, rows: Rows, counted: bool = False) -> Encoded:
        """The features of rows. Changes nothing."""
        return self._encode(rows, counted, updating=False)

    def transform_candidates(self, candidates: Candidates) -> tuple[Encoded, dict[str, Tokens]]:
        """The candidates' features, and apart from them the tokens of the context's items, by block."""
        if candidates.shared is None or self.context.settings.blocks:  # a plug-in may read any item
            return self.transform(candidates.whole()), {}
        encoded = self.transform(candidates.rows)
        block, start = next(each for each in self._starts if each[0].name == ItemsBlock.name)
        once = np.empty((1, len(self.features)), NUMBER)
        tokens = block.transform(
            replace(candidates.rows.span(0, 1), items=candidates.shared), once, start, False
        )
        assert tokens
        in_context = {self.context.schema.item_names[at] for at in np.unique(candidates.shared.column)}
        own = [start + at for at, (name, _) in enumerate(block.features) if name in in_context]
        encoded.matrix[:, own] = once[:, own]
        return encoded, {block.name: tokens}

    def update(self, rows: Rows, counted: bool = False) -> None:
        rows = self.usable(rows)
        for block in self.blocks.values():
            block.update(rows, counted)

    def transform_then_update(self, rows: Rows, counted: bool = False) -> Encoded:
        """Both, for one row after another, so that each has the features that the rows before it left."""
        return self._encode(rows, counted, updating=True)

    def reset(self, counted: bool) -> None:
        for block in self.blocks.values():
            block.reset(counted)

    def blank(self) -> "Encoder":
        blocks = [block.blank() for block in self.blocks.values()]
        return Encoder(self.context, blocks, self.unused_keys, self.unused_numbers)

    def merge(self, change: State, counted: bool = False) -> None:
        for name, block in self.blocks.items():
            block.merge(part(change, f"blocks/{name}"), counted)

    def decay(self, keep: float) -> None:
        for block in self.blocks.values():
            block.decay(keep)

    def reclaim(self) -> dict[str, Array]:
        return {name: block.reclaim() for name, block in self.blocks.items()}

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        schema = self.context.schema
        unused = {schema.key_names[at] for at in self.unused_keys}
        found = (each for block in self.blocks.values() for each in block.coverage(rows).items())
        return {name: counts for name, counts in found if name not in unused}

    def usable(self, rows: Rows) -> Rows:
        """Rows with their unused columns emptied."""
        return _blanked(rows, self.unused_keys, self.unused_numbers)

    def copy(self) -> "Encoder":
        return copy.deepcopy(self)

    def with_lag(self, lag: float) -> "Encoder":
        """A copy whose staleness feature is capped at a shorter `lag`, for comparing lags on one encoder."""
        twin = self.copy()
        if isinstance(staleness := twin.blocks.get(Staleness.name), Staleness):
            staleness.lag = lag
        return twin

    def state(self) -> State:
        return nest({f"blocks/{name}": block.state() for name, block in self.blocks.items()}) | {
            "base_rate": np.array([self.context.base_rate]),
            "unused_keys": self.unused_keys,
            "unused_numbers": self.unused_numbers,
        }

    @staticmethod
    def from_state(
        schema: Schema, settings: FeatureSettings, has_matrix: bool, state: State, scoring_only: bool = False
    ) -> "Encoder":
        base_rate = checked(state, "base_rate", np.float64, 1).item()
        ensure(0 < base_rate < 1, "the base rate is impossible")
        context, blocks = Context(schema, settings, has_matrix, base_rate, scoring_only), list[Block]()
        for kind in _kinds(settings):
            block, stored = kind(context, _features(blocks)), part(state, f"blocks/{kind.name}")
            if stored or _gives_anything(block):
                block.load(stored)
                blocks += [block] if _gives_anything(block) else []
        unused: list[Any] = []
        for name, columns in (("unused_keys", schema.key_names), ("unused_numbers", schema.number_names)):
            unused.append(checked(state, name, np.int64, None))
            ensure(np.isin(unused[-1], np.arange(len(columns))).all(), "an unused column does not exist")
        return Encoder(context, blocks, *unused)

    def _lay_out(self) -> None:
        self.features = _features(self.blocks.values())
        widths = [len(block.features) for block in self.blocks.values()]
        self._starts = [(block, sum(widths[:at])) for at, block in enumerate(self.blocks.values())]

    def _encode(self, rows: Rows, counted: bool, updating: bool) -> Encoded:
        rows, matrix, tokens = self.usable(rows), np.empty((len(rows), len(self.features)), NUMBER), {}
        for block, start in self._starts:
            encode = block.transform_then_update if updating else block.transform
            if (own := encode(rows, matrix, start, counted)) is not None:
                tokens[block.name] = own
        return Encoded(tokens, matrix, rows.label, None if rows.label is None else rows.weights, rows.numbers)


def _kinds(settings: FeatureSettings) -> list[type[Block]]:
    kinds = [*_BUILT_IN, *(BLOCKS[name] for name in settings.blocks)]
    if len(set(kinds)) < len(kinds):
        raise SettingError("features.blocks names a block twice, or one that is built in")
    return kinds


def _features(blocks: Iterable[Block]) -> tuple[Feature, ...]:
    return tuple(feature for block in blocks for feature in block.features)


def _gives_anything(block: Block) -> bool:
    return bool(block.token_columns or block.features)


def _blanked(rows: Rows, unused_keys: Array, unused_numbers: Array) -> Rows:
    if not len(unused_keys):  # every unused number, an integer or a time's hour, is a key too
        return rows
    keys, numbers = rows.keys.copy(), rows.numbers.copy()
    keys[:, unused_keys], numbers[:, unused_numbers] = MISSING_KEY, np.nan
    return replace(rows, keys=keys, numbers=numbers)

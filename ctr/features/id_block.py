"""What the blocks of ids share: a vocabulary, which gives tokens and target and count encodings."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Self

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import NUMBER, SLOT, Array, Rows
from ctr.features import target_encoding
from ctr.features.block import Block
from ctr.features.packed import PackedVocabulary
from ctr.features.tokens import Tokens
from ctr.features.vocabulary import Ids, Vocabulary

_TRAINED, _DECAYED, _FRESH = range(3)


class IdBlock(Block):
    """Pooled slots come first, which ids without one of their own share; then those of the vocabulary."""

    id_columns: tuple[str, ...] = ()
    pooled_starts: Array
    """Shape (token columns + 1,): where each column's pooled slots begin."""
    vocabulary: Vocabulary
    """Training allocates it, once it knows what every block would like."""
    expected_ids: Array
    """After `fit`: about how many distinct ids each of `id_columns` has."""
    rows_counted: Array
    """The rows that the trees' counts were of; those counted since, as of the last decay; and after it."""

    @abstractmethod
    def ids(self, rows: Rows) -> Ids: ...

    @abstractmethod
    def _encode(
        self, rows: Rows, slots: Array, statistics: Array, scale: Array, matrix: Array, start: int
    ) -> Tokens:
        """Write the features and make the tokens, from what the vocabulary knows of each id."""

    @property
    def slots(self) -> int:
        return int(self.pooled_starts[-1]) + self.vocabulary.slots

    def fit(self, sample: Rows, size: int) -> None:
        columns = self.ids(sample).by_column(len(self.id_columns))
        self.expected_ids = np.array([expected_distinct(keys, size / len(sample)) for keys in columns])
        self.rows_counted = np.array([size, 0, 0], np.float64)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens:
        slots, statistics = self.vocabulary.look_up(self.ids(rows), counted)
        return self._encode(rows, slots, statistics, self._count_scale(len(rows), False), matrix, start)

    def update(self, rows: Rows, counted: bool) -> None:
        self.vocabulary.update(self.ids(rows), rows.labels, rows.weights, counted)
        self.rows_counted[_FRESH] += 0 if counted else len(rows)

    def transform_then_update(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens:
        found = self.vocabulary.look_up_then_update(self.ids(rows), rows.labels, rows.weights, counted)
        scale = self._count_scale(len(rows), not counted)
        self.rows_counted[_FRESH] += 0 if counted else len(rows)
        return self._encode(rows, *found, scale, matrix, start)

    def reset(self, counted: bool) -> None:
        self.vocabulary.reset(counted)
        if not counted:
            self.rows_counted[_DECAYED:] = 0

    def merge(self, change: State, counted: bool) -> None:
        self.vocabulary.merge(part(change, "vocabulary"), counted)
        self.rows_counted[_FRESH] += 0 if counted else change["rows_counted"][_FRESH]

    def decay(self, keep: float) -> None:
        self.rows_counted[_DECAYED:] = self.rows_counted[_DECAYED:].sum() * keep, 0
        self.vocabulary.decay(keep)

    def reclaim(self) -> Array:
        return int(self.pooled_starts[-1]) + self.vocabulary.reclaim()

    def slot_counts(self) -> Iterator[tuple[Array, Array]]:
        for column, (start, end) in enumerate(pairwise(self.pooled_starts)):
            slots, counts, rest = np.empty(0, SLOT), np.empty(0), 1.0
            if column < len(self.id_columns):
                slots, counts, rest = self.vocabulary.slot_counts(column)
            pooled = rest * self._pooled_shares(start, end)
            yield np.append(np.arange(start, end), slots + self.pooled_starts[-1]), np.append(pooled, counts)

    def state(self) -> State:
        return nest({"vocabulary": self.vocabulary.state()}) | {"rows_counted": self.rows_counted}

    def load(self, state: State) -> None:
        stored = part(state, "vocabulary")
        read = PackedVocabulary if self.context.scoring_only else Vocabulary.from_state
        self.vocabulary = read(stored, len(self.id_columns), self.context.has_matrix)
        self.rows_counted = checked(state, "rows_counted", np.float64, 3)
        ensure(self.rows_counted.min() >= 0, "a block has counted fewer than no rows")

    def blank(self) -> Self:
        blank = copy.copy(self)
        blank.vocabulary, blank.rows_counted = self.vocabulary.blank(), np.zeros(3)
        return blank

    def _pooled_shares(self, start: int, end: int) -> Array:
        """How a column's rows that have no slot of their own fall among its pooled ones."""
        return np.ones(1)

    def _count_scale(self, rows: int, advancing: bool) -> Array:
        """What keeps each row's counts in the range that the trees saw, however long a stream runs."""
        trained, decayed, fresh = self.rows_counted.tolist()
        if not (advancing and self.context.has_matrix):
            return _constant(trained / max(decayed + fresh, 1), rows)
        return (trained / np.maximum(decayed + (fresh + np.arange(rows)), 1)).astype(NUMBER)


class DenseIdBlock(IdBlock):
    """A block in which every row has one id for each column."""

    excluded: Array = np.empty(0, np.int64)
    """Columns that show the trees an unseen id in every row. Only models of format version 1 have any."""

    @abstractmethod
    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        """From each id's slot in the vocabulary, of shape (rows, id columns)."""

    def _name_ids(self, columns: tuple[str, ...]) -> None:
        self.id_columns = columns
        if self.context.has_matrix:
            self.features = tuple((name, each) for name in columns for each in target_encoding.ID_STATISTICS)

    def state(self) -> State:
        return super().state() | {"excluded": self.excluded}

    def load(self, state: State) -> None:
        super().load(state)
        self.excluded = checked(state, "excluded", np.int64, None)
        ensure(np.isin(self.excluded, np.arange(len(self.id_columns))).all(), "no such column is excluded")

    def _encode(
        self, rows: Rows, slots: Array, statistics: Array, scale: Array, matrix: Array, start: int
    ) -> Tokens:
        if self.features:
            context = self.context
            if len(self.excluded):
                statistics.reshape(len(rows), len(self.id_columns), 3)[:, self.excluded] = 0
            target_encoding.write_ids(
                statistics, scale, context.base_rate, context.settings.prior, matrix, start
            )
        return self._tokens(rows, slots.reshape(len(rows), len(self.id_columns)))


@lru_cache(maxsize=8)
def _constant(value: float, rows: int) -> Array:
    """Kept, since each block of each served row asks for the same."""
    return np.full(rows, value, NUMBER)


def expected_distinct(keys: Array, growth: float) -> float:
    """Distinct ids among `growth` times as many rows, by Heaps' law with the Good-Turing slope."""
    if not len(keys):
        return 0
    _, counts = np.unique(keys, return_counts=True)
    return len(counts) * growth ** float(np.mean(counts == 1))

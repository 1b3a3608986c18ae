"""The base classes of the blocks that look ids up in a vocabulary, for tokens, counts and click rates."""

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

# Positions in `IdBlock.rows_counted`.
_TRAINED, _DECAYED, _FRESH = range(3)


class IdBlock(Block):
    """A block whose tokens and features come from a vocabulary of ids.

    The block's first slots are *pooled*: they are the bins and rare tokens, which the ids without a slot of
    their own share. The vocabulary's slots follow them.

    Attributes:
        id_columns: The names of the vocabulary's columns.
        pooled_starts: Shape (token columns + 1,): where each column's pooled slots begin, and then where the
            vocabulary's slots begin.
        vocabulary: The ids' counts, clicks and slots. Training allocates it after `fit`, when it can divide
            the memory budget among all the blocks.
        expected_ids: An estimate, made by `fit`, of the number of distinct ids in each of `id_columns`.
        rows_counted: Three numbers of rows: the training rows; the rows counted up to the last decay,
            themselves decayed; and the rows counted since. The vocabulary's counts are out of the sum of the
            last two, and are rescaled to the first for the trees.
    """

    id_columns: tuple[str, ...] = ()
    pooled_starts: Array
    vocabulary: Vocabulary
    expected_ids: Array
    rows_counted: Array

    @property
    def rows_behind_counts(self) -> float:
        """The rows that the vocabulary's counts are out of. It is at least 1, so that it can divide them."""
        return max(self.rows_counted[_DECAYED:].sum(), 1)

    @abstractmethod
    def ids(self, rows: Rows) -> Ids:
        """Return the ids that this block looks up for `rows`."""

    @abstractmethod
    def _encode(
        self, rows: Rows, slots: Array, statistics: Array, scale: Array, matrix: Array, start: int
    ) -> Tokens:
        """Write the features into `matrix` and return the tokens.

        `slots` and `statistics` are the result of `Vocabulary.look_up`, and `scale` that of `_count_scale`.
        """

    @property
    def slots(self) -> int:
        return int(self.pooled_starts[-1]) + self.vocabulary.slots

    def fit(self, sample: Rows, size: int) -> None:
        columns = self.ids(sample).by_column(len(self.id_columns))
        self.expected_ids = np.array([expected_distinct(keys, size / len(sample)) for keys in columns])
        self.rows_counted = np.array([size, 0, 0], np.float64)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens:
        slots, statistics = self.vocabulary.look_up(self.ids(rows), counted)
        scale = self._count_scale(len(rows), advancing=False)
        return self._encode(rows, slots, statistics, scale, matrix, start)

    def update(self, rows: Rows, counted: bool) -> None:
        self.vocabulary.update(self.ids(rows), rows.labels, rows.weights, counted)
        if not counted:
            self.rows_counted[_FRESH] += len(rows)

    def transform_then_update(self, rows: Rows, matrix: Array, start: int, counted: bool) -> Tokens:
        ids = self.ids(rows)
        slots, statistics = self.vocabulary.look_up_then_update(ids, rows.labels, rows.weights, counted)
        scale = self._count_scale(len(rows), advancing=not counted)
        if not counted:
            self.rows_counted[_FRESH] += len(rows)
        return self._encode(rows, slots, statistics, scale, matrix, start)

    def reset(self, counted: bool) -> None:
        self.vocabulary.reset(counted)
        if not counted:
            self.rows_counted[_DECAYED:] = 0

    def merge(self, change: State, counted: bool) -> None:
        self.vocabulary.merge(part(change, "vocabulary"), counted)
        if not counted:
            self.rows_counted[_FRESH] += change["rows_counted"][_FRESH]

    def decay(self, keep: float) -> None:
        self.rows_counted[_DECAYED] = self.rows_counted[_DECAYED:].sum() * keep
        self.rows_counted[_FRESH] = 0
        self.vocabulary.decay(keep)

    def reclaim(self) -> Array:
        return int(self.pooled_starts[-1]) + self.vocabulary.reclaim()

    def slot_counts(self) -> Iterator[tuple[Array, Array]]:
        for column, (start, end) in enumerate(pairwise(self.pooled_starts)):
            if column < len(self.id_columns):
                slots, counts, pooled_total = self.vocabulary.slot_counts(column)
            else:  # a number column has only bins, whose counts are given as shares
                slots = np.empty(0, SLOT)
                counts = np.empty(0)
                pooled_total = 1.0
            pooled = pooled_total * self.pooled_shares(start, end)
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
        blank.vocabulary = self.vocabulary.blank()
        blank.rows_counted = np.zeros(3)
        return blank

    def pooled_shares(self, start: int, end: int) -> Array:
        """Return how a column's pooled rows are shared among its pooled slots, from `start` up to `end`."""
        return np.ones(1)

    def _count_scale(self, rows: int, advancing: bool) -> Array:
        """Return a factor for each row that rescales its ids' counts to the number of training rows.

        This keeps counts in the range that the trees saw, however long a stream runs. `advancing` says that
        each row is counted before the next is looked up, so that the factor falls from row to row.
        """
        trained, decayed, fresh = self.rows_counted.tolist()
        if not (advancing and self.context.has_matrix):
            return _constant(trained / max(decayed + fresh, 1), rows)
        return (trained / np.maximum(decayed + (fresh + np.arange(rows)), 1)).astype(NUMBER)


class DenseIdBlock(IdBlock):
    """An `IdBlock` in which every row has exactly one id in each column.

    Attributes:
        excluded: The positions in `id_columns` of the columns whose ids the trees always see as unseen.
            Training excludes none, but a loaded model may.
    """

    excluded: Array = np.empty(0, np.int64)

    @abstractmethod
    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        """Return the rows' tokens, given each id's slot in the vocabulary, of shape (rows, id columns)."""

    def _name_ids(self, columns: tuple[str, ...]) -> None:
        """Set `id_columns`, and name each column's features if there is a matrix."""
        self.id_columns = columns
        if self.context.has_matrix:
            self.features = tuple(
                (name, statistic) for name in columns for statistic in target_encoding.ID_STATISTICS
            )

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
    """Return `rows` copies of `value`. It is cached, because every block of every served row asks for it."""
    return np.full(rows, value, NUMBER)


def expected_distinct(keys: Array, growth: float) -> float:
    """Estimate the number of distinct ids in `growth` times as many rows as `keys` came from.

    This uses Heaps' law. Its exponent is the Good-Turing estimate: the share of distinct ids seen only once.
    """
    if not len(keys):
        return 0
    _, counts = np.unique(keys, return_counts=True)
    return len(counts) * growth ** float(np.mean(counts == 1))

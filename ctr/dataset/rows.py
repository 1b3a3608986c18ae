"""The two shapes that data takes: `Rows` as parsed, and `Batch` as a member sees it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctr._core.jit import kernel
from ctr._core.simd import prefetch

Array = NDArray[Any]

KEY = np.uint32
NUMBER = np.float32
OFFSET = np.int64
FIELD = np.int32
SLOT = np.int32
MISSING_KEY = 0
NO_FIELD = -1


@dataclass(frozen=True)
class Items:
    """The ragged part of rows: list items and sparse features. Row i owns `offsets[i]:offsets[i + 1]`."""

    offsets: Array  # (rows + 1,) OFFSET, from 0
    column: Array  # (items,) FIELD, a position in Schema.item_names
    key: Array  # (items,) KEY, never MISSING_KEY
    value: Array  # (items,) NUMBER, never NaN; 1 for a list item

    def take(self, index: Array) -> "Items":
        return Items(*_take_ragged(index, self.offsets, self.column, self.key, self.value))

    def span(self, start: int, stop: int) -> "Items":
        return Items(*_span_ragged(start, stop, self.offsets, self.column, self.key, self.value))

    @staticmethod
    def concat(parts: Sequence["Items"]) -> "Items":
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return Items(
            offsets_of(lengths),
            np.concatenate([part.column for part in parts]),
            np.concatenate([part.key for part in parts]),
            np.concatenate([part.value for part in parts]),
        )


@dataclass(frozen=True)
class Rows:
    """Parsed rows, laid out by a `Schema`. They hold no fitted state. All arrays are C-contiguous."""

    keys: Array  # (rows, len(Schema.key_names)) KEY: stable hashes; MISSING_KEY where empty
    numbers: Array  # (rows, len(Schema.number_names)) NUMBER: NaN where empty; may be infinite
    items: Items | None = None  # present exactly when the schema has item_names
    label: Array | None = None  # (rows,) NUMBER, 0 or 1; of counted impressions, their click rate
    weight: Array | None = None  # (rows,) NUMBER, finite and not negative; None means all 1
    time: Array | None = None  # (rows,) float64 epoch seconds of Schema.time; NaN where empty
    text: dict[str, Array] = field(default_factory=dict)  # columns kept as written: object arrays of str
    group: Array | None = None  # (rows,) KEY of Schema.group, in training
    rank: Array | None = None  # (rows,) float64: the row's place in a `Dataset`
    position: Array | None = None  # (rows,) KEY of Schema.position, if the input has it

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def labels(self) -> Array:
        """The labels of rows that are known to have them."""
        assert self.label is not None
        return self.label

    @property
    def ranks(self) -> Array:
        """The ranks of rows that come from a `Dataset`."""
        assert self.rank is not None
        return self.rank

    @property
    def weights(self) -> Array:
        """A weight for every row."""
        return np.ones(len(self), NUMBER) if self.weight is None else self.weight

    @property
    def nbytes(self) -> int:
        ragged = vars(self.items).values() if self.items else ()
        return sum(array.nbytes for array in (*self._dense().values(), *ragged))

    def take(self, index: Array) -> "Rows":
        """A copy of the rows at these integer positions."""
        return Rows(
            items=self.items and self.items.take(index),
            text={name: values[index] for name, values in self.text.items()},
            **{name: array.take(index, axis=0) for name, array in self._dense().items()},
        )

    def where(self, chosen: Array) -> "Rows":
        """The rows for which this boolean array is true."""
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def span(self, start: int, stop: int) -> "Rows":
        """A view of consecutive rows."""
        return Rows(
            items=self.items and self.items.span(start, stop),
            text={name: values[start:stop] for name, values in self.text.items()},
            **{name: array[start:stop] for name, array in self._dense().items()},
        )

    def chunks(self, size: int) -> Iterator["Rows"]:
        """Views of at most `size` rows each."""
        return (self.span(start, start + size) for start in range(0, len(self), size))

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        """One or more parts, laid out alike, end to end."""
        if len(parts) == 1:
            return parts[0]
        if any(part.weight is not None for part in parts):
            parts = [replace(part, weight=part.weights) for part in parts]
        # Rows from a checkpoint of format version 1 have no time, and rows to score need no position.
        for name in ("time", "position"):
            if len({getattr(part, name) is None for part in parts}) > 1:
                parts = [replace(part, **{name: None}) for part in parts]  # type: ignore[arg-type]
        first = parts[0]
        return Rows(
            items=first.items and Items.concat([part.items for part in parts if part.items]),
            text={name: np.concatenate([part.text[name] for part in parts]) for name in first.text},
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in first._dense()},
        )

    @staticmethod
    def in_rank_order(parts: Sequence["Rows"]) -> "Rows":
        """`concat`, then a stable sort by rank, in one copy instead of two."""
        rank = np.concatenate([part.ranks for part in parts])
        order = np.argsort(rank)
        if not np.diff(rank[order]).all():  # the quick sort's order of ties depends on the processor
            order = np.argsort(rank, kind="stable")
        first = parts[0]
        if first.items or first.text or len({part.weight is None for part in parts}) > 1:
            return Rows.concat(parts).take(order)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        merged: dict[str, Any] = {}
        for name, like in first._dense().items():
            merged[name], done = np.empty((len(order), *like.shape[1:]), like.dtype), 0
            for part in filter(len, parts):
                _scatter(_words(getattr(part, name)), places[done : done + len(part)], _words(merged[name]))
                done += len(part)
        return Rows(**merged)

    def state(self) -> dict[str, Array]:
        """Everything but `text` as named arrays, for caches and checkpoints."""
        ragged = vars(self.items).items() if self.items else ()
        return self._dense() | {f"items.{name}": array for name, array in ragged}

    @staticmethod
    def from_state(state: dict[str, Array]) -> "Rows":
        ragged = {name.removeprefix("items."): a for name, a in state.items() if name.startswith("items.")}
        dense: dict[str, Any] = {name: a for name, a in state.items() if not name.startswith("items.")}
        return Rows(items=Items(**ragged) if ragged else None, **dense)

    def _dense(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


@dataclass(slots=True)
class Batch:
    """Rows as one member takes them: (field, slot, value) tokens. Row i owns `offsets[i]:offsets[i + 1]`."""

    offsets: Array  # (rows + 1,) OFFSET, from 0
    field: Array  # (tokens,) FIELD; NO_FIELD for a token that interacts with no other
    slot: Array  # (tokens,) SLOT, a row of the learner's table
    value: Array  # (tokens,) NUMBER, finite
    label: Array | None = None  # (rows,) NUMBER, from 0 to 1
    weight: Array | None = None  # (rows,) NUMBER; None means all 1
    matrix: Array | None = None  # (rows, features) NUMBER, for a member that takes the encoder's matrix
    numbers: Array | None = None  # as `Rows.numbers`, for a member that takes them
    width: int = 0  # if not 0, every row has this many tokens, and the same fields and values

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def weights(self) -> Array:
        """A weight for every row."""
        return np.ones(len(self), NUMBER) if self.weight is None else self.weight

    @staticmethod
    def concat(parts: Sequence["Batch"]) -> "Batch":
        """A copy of batches that are laid out alike, end to end."""
        names = ("field", "slot", "value", "label", "weight", "matrix", "numbers")
        present = [name for name in names if getattr(parts[0], name) is not None]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in present
        }
        return Batch(offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])), **joined)

    def take(self, index: Array) -> "Batch":
        """A copy of the rows at these integer positions."""
        if not self.width or len(index) > len(self):
            return self._select(_take_ragged(index, self.offsets, self.field, self.slot, self.value), index)
        offsets, size = self.offsets[: len(index) + 1], len(index) * self.width
        slot = np.empty(size, SLOT)
        _copy_runs(self.slot.view(np.uint32), self.offsets[:-1][index], offsets, slot.view(np.uint32))
        return self._select([offsets, self.field[:size], slot, self.value[:size]], index)

    def span(self, start: int, stop: int) -> "Batch":
        """A view of consecutive rows."""
        tokens = _span_ragged(start, stop, self.offsets, self.field, self.slot, self.value)
        return self._select(tokens, slice(start, stop))

    def after(self, first: "Batch") -> "Batch":
        """A copy in which each row begins with the tokens of the one row `first`."""
        if not len(first.slot):
            return self
        places, names = self.offsets[:-1].repeat(len(first.slot)), ("field", "slot", "value")
        tokens = [
            np.insert(getattr(self, name), places, np.tile(getattr(first, name), len(self))) for name in names
        ]
        offsets = self.offsets + len(first.slot) * np.arange(len(self) + 1)
        return replace(self._select([offsets, *tokens], slice(None)), width=0)

    def _select(self, tokens: list[Array], rows: Array | slice) -> "Batch":
        label, weight, matrix, numbers = (
            None if array is None else array[rows]
            for array in (self.label, self.weight, self.matrix, self.numbers)
        )
        return Batch(tokens[0], tokens[1], tokens[2], tokens[3], label, weight, matrix, numbers, self.width)


def offsets_of(lengths: Array) -> Array:
    """Where each of these consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, OFFSET)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def regrouped(chunks: Iterable[Rows], size: int, measure: Callable[[Rows], int] = len) -> Iterator[Rows]:
    """The same rows, with consecutive chunks joined until each but the last measures at least `size`."""
    parts, total = [], 0
    for rows in chunks:
        parts.append(rows)
        total += measure(rows)
        if total >= size:
            yield Rows.concat(parts)
            parts, total = [], 0
    if parts:
        yield Rows.concat(parts)


def _span_ragged(start: int, stop: int, offsets: Array, *arrays: Array) -> list[Array]:
    part = offsets[start : stop + 1]
    return [part - part[0], *(array[part[0] : part[-1]] for array in arrays)]


def _take_ragged(index: Array, offsets: Array, *arrays: Array) -> list[Array]:
    """New offsets, then these rows' part of each array. The arrays have elements of four bytes."""
    assert all(array.itemsize == 4 for array in arrays)
    starts = offsets[:-1][index]
    taken = offsets_of(offsets[1:][index] - starts)
    copies = [np.empty(taken[-1], array.dtype) for array in arrays]
    for array, copy in zip(arrays, copies, strict=True):
        _copy_runs(array.view(np.uint32), starts, taken, copy.view(np.uint32))
    return [taken, *copies]


def _words(array: Array) -> Array:
    return array.reshape(len(array), array.size // len(array)).view(np.uint32)


@kernel
def _scatter(source: Array, places: Array, target: Array) -> None:
    width, last = source.shape[1], len(places) - 1
    for row in range(len(places)):
        for word in range(0, width + 15, 16):
            prefetch(target, places[np.uint64(min(row + 12, last))] * width + word)
        place = np.uint64(places[row])
        for word in range(width):
            target[place, word] = source[row, word]


@kernel
def _copy_runs(source: Array, starts: Array, offsets: Array, target: Array) -> None:
    last = len(starts) - 1
    for row in range(len(starts)):
        for word in range(0, 80, 16):
            prefetch(source, starts[np.uint64(min(row + 8, last))] + word)
        first, place = np.uint64(starts[row]), np.uint64(offsets[row])
        for at in range(np.uint64(offsets[row + 1] - offsets[row])):
            target[place + at] = source[first + at]

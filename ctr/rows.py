"""The two shapes that data takes: `Rows` as parsed, and `Batch` as a learner sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctr.jit import kernel

Array = NDArray[Any]

KEY = np.uint32
NUMBER = np.float32
OFFSET = np.int64
FIELD = np.int32
SLOT = np.int32
MISSING_KEY = 0


@dataclass(frozen=True)
class Items:
    """The ragged part of rows: list items and sparse features. Row i owns `offsets[i]:offsets[i + 1]`."""

    offsets: Array  # (rows + 1,) OFFSET, from 0
    column: Array  # (items,) FIELD, a position in Schema.item_names
    key: Array  # (items,) KEY, never MISSING_KEY
    value: Array  # (items,) NUMBER, never NaN; 1 for a list item

    def take(self, index: Array) -> "Items":
        offsets, chosen = _take_ragged(self.offsets, index)
        return Items(offsets, self.column[chosen], self.key[chosen], self.value[chosen])

    def span(self, start: int, stop: int) -> "Items":
        offsets, part = _span_ragged(self.offsets, start, stop)
        return Items(offsets, self.column[part], self.key[part], self.value[part])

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
    label: Array | None = None  # (rows,) NUMBER, 0 or 1
    weight: Array | None = None  # (rows,) NUMBER, finite and not negative; None means all 1
    time: Array | None = None  # (rows,) float64 epoch seconds of Schema.time; NaN where empty
    text: dict[str, Array] = field(default_factory=dict)  # columns kept as written: object arrays of str

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def labels(self) -> Array:
        """The labels of rows that are known to have them."""
        assert self.label is not None
        return self.label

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
        first = parts[0]
        return Rows(
            items=first.items and Items.concat([part.items for part in parts if part.items]),
            text={name: np.concatenate([part.text[name] for part in parts]) for name in first.text},
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in first._dense()},
        )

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


@dataclass(frozen=True)
class Batch:
    """Encoded rows: ragged (field, slot, value) tokens. Row i owns `offsets[i]:offsets[i + 1]`."""

    offsets: Array  # (rows + 1,) OFFSET, from 0
    field: Array  # (tokens,) FIELD
    slot: Array  # (tokens,) SLOT, a row of the learner's table
    value: Array  # (tokens,) NUMBER, finite
    label: Array | None = None  # (rows,) NUMBER, 0 or 1
    weight: Array | None = None  # (rows,) NUMBER; None means all 1

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, index: Array) -> "Batch":
        """A copy of the rows at these integer positions."""
        return self._select(*_take_ragged(self.offsets, index), index)

    def span(self, start: int, stop: int) -> "Batch":
        """A view of consecutive rows."""
        return self._select(*_span_ragged(self.offsets, start, stop), slice(start, stop))

    def _select(self, offsets: Array, tokens: Array | slice, rows: Array | slice) -> "Batch":
        label, weight = (None if array is None else array[rows] for array in (self.label, self.weight))
        return Batch(offsets, self.field[tokens], self.slot[tokens], self.value[tokens], label, weight)


def offsets_of(lengths: Array) -> Array:
    """Where each of these consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, OFFSET)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _span_ragged(offsets: Array, start: int, stop: int) -> tuple[Array, slice]:
    part = offsets[start : stop + 1]
    return part - part[0], slice(part[0], part[-1])


def _take_ragged(offsets: Array, index: Array) -> tuple[Array, Array]:
    starts = offsets[:-1][index]
    taken = offsets_of(offsets[1:][index] - starts)
    positions = np.empty(taken[-1], OFFSET)
    _fill_runs(starts, taken, positions)
    return taken, positions


@kernel
def _fill_runs(starts: Array, offsets: Array, positions: Array) -> None:
    for row in range(len(starts)):
        for at in range(offsets[row], offsets[row + 1]):
            positions[at] = starts[row] + at - offsets[row]

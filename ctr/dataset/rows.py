"""The two forms that data takes: `Rows` as the readers parse it, and `Batch` as a member receives it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctr._core.jit import kernel
from ctr._core.simd import prefetch
from ctr.errors import DataError

Array = NDArray[Any]

KEY = np.uint32  # the hash of a category's or an item's text
NUMBER = np.float32
OFFSET = np.int64  # a position in a ragged array
FIELD = np.int32  # the number of a column, or of a factor model's field
SLOT = np.int32  # a row of a learner's table of weights
MISSING_KEY = 0
NO_FIELD = -1
# The fields of `Rows` that are filled in when rows without them join rows with them: name, type and value.
_FILLED_FIELDS = (
    ("request", KEY, MISSING_KEY),
    ("served", np.float64, np.nan),
    ("is_label_only", KEY, 0),
    ("label_time", np.float64, np.nan),
    ("join_id", np.uint64, 0),
)


@dataclass(frozen=True)
class Items:
    """The ragged part of rows: their list items and sparse features.

    The items of row i are at `offsets[i]:offsets[i + 1]` in the other arrays.

    Attributes:
        offsets: Shape (rows + 1,), `OFFSET`, starting at 0.
        column: Shape (items,), `FIELD`: the position of each item's column in `Schema.item_names`.
        key: Shape (items,), `KEY`: each item's hash, which is never `MISSING_KEY`.
        value: Shape (items,), `NUMBER`: each item's value, which is never NaN, and is 1 for a list item.
    """

    offsets: Array
    column: Array
    key: Array
    value: Array

    @staticmethod
    def empty(rows: int) -> "Items":
        """Return the items of this many rows that have none."""
        return Items(np.zeros(rows + 1, OFFSET), np.empty(0, FIELD), np.empty(0, KEY), np.empty(0, NUMBER))

    def take(self, index: Array) -> "Items":
        """Return a copy of the items of the rows at the integer positions `index`."""
        return Items(*_take_ragged(index, self.offsets, self.column, self.key, self.value))

    def span(self, start: int, stop: int) -> "Items":
        """Return a view of the items of the rows from `start` up to `stop`."""
        return Items(*_span_ragged(start, stop, self.offsets, self.column, self.key, self.value))

    @staticmethod
    def concat(parts: Sequence["Items"]) -> "Items":
        """Return the items of the rows of all `parts`, end to end."""
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return Items(
            offsets_of(lengths),
            np.concatenate([part.column for part in parts]),
            np.concatenate([part.key for part in parts]),
            np.concatenate([part.value for part in parts]),
        )


@dataclass(frozen=True)
class Rows:
    """Parsed rows, with their columns laid out by a `Schema`.

    Rows hold no fitted state. All arrays are C-contiguous.

    Attributes:
        keys: Shape (rows, len(Schema.key_names)), `KEY`: a stable hash of each category, or `MISSING_KEY`
            where the cell is empty.
        numbers: Shape (rows, len(Schema.number_names)), `NUMBER`: NaN where the cell is empty. Numbers may
            be infinite.
        items: The list items and sparse features. Present exactly when the schema has `item_names`.
        label: Shape (rows,), `NUMBER`: 0 or 1, or the click rate if a row stands for several impressions.
            None if the rows are unlabelled.
        weight: Shape (rows,), `NUMBER`, finite and not negative. None means that every weight is 1.
        time: Shape (rows,), float64: the `Schema.time` column in epoch seconds, NaN where it is empty.
        text: Columns that are kept as they were written, by name, as object arrays of `str`.
        group: Shape (rows,), `KEY`: the `Schema.group` column. Only training reads it.
        rank: Shape (rows,), float64: the key by which a `Dataset` orders its rows.
        position: Shape (rows,), `KEY`: the `Schema.position` column, if the input has it.
        request: Shape (rows,), `KEY`: the `Schema.request` column, if the input has it.
        activity: Shape (rows, features), `NUMBER`: each row's recent activity at the time it was served.
        comparisons: Shape (rows, features), `NUMBER`: how each row compares with the others of its slate.
        served: Shape (rows,), float64: the probability that `Model.serve` gave each row, or else NaN.
        member_logits: Shape (rows, members), float64: what the members gave rows that wait in a model.
        place: Shape (rows,), float64: the rank to return to, while the rows are in another order.
        label_time: Shape (rows,), float64: the epoch seconds of each row's conversion, or NaN if it has none
            yet. Present if the input has `Schema.converted_at`. Training gives the negatives a time too.
        is_label_only: Shape (rows,), `KEY`: 1 if the row only brings a label to an impression that has been
            counted before. Its time is then the label's.
        join_id: Shape (rows,), uint64: in a stream, the id by which a late conversion finds the row; or 0
            if its label is final.
    """

    keys: Array
    numbers: Array
    items: Items | None = None
    label: Array | None = None
    weight: Array | None = None
    time: Array | None = None
    text: dict[str, Array] = field(default_factory=dict)
    group: Array | None = None
    rank: Array | None = None
    position: Array | None = None
    request: Array | None = None
    activity: Array | None = None
    comparisons: Array | None = None
    served: Array | None = None
    member_logits: Array | None = None
    place: Array | None = None
    label_time: Array | None = None
    is_label_only: Array | None = None
    join_id: Array | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def labels(self) -> Array:
        """The `label` array, for use where the rows are known to be labelled."""
        assert self.label is not None
        return self.label

    @property
    def ranks(self) -> Array:
        """The `rank` array, for use where the rows are known to be ranked, as those of a `Dataset` are."""
        assert self.rank is not None
        return self.rank

    @property
    def weights(self) -> Array:
        """The `weight` array, or ones if the rows have no weights."""
        return np.ones(len(self), NUMBER) if self.weight is None else self.weight

    @property
    def has_requests(self) -> bool:
        """Whether times or request ids say which of the rows were served together."""
        return self.time is not None or self.request is not None

    @property
    def are_impressions(self) -> Array:
        """Whether each row stands for an impression, and is not `is_label_only`."""
        return np.ones(len(self), bool) if self.is_label_only is None else self.is_label_only == 0

    def later_than(self, time: float) -> Array:
        """Return whether each row has a time in a later whole second than this one."""
        return np.zeros(len(self), bool) if self.time is None else np.floor(self.time) > time

    @property
    def nbytes(self) -> int:
        """The size in bytes of all the arrays, apart from `text`."""
        ragged = vars(self.items).values() if self.items else ()
        return sum(array.nbytes for array in (*self._dense().values(), *ragged))

    def take(self, index: Array) -> "Rows":
        """Return a copy of the rows at the integer positions `index`."""
        return Rows(
            items=self.items and self.items.take(index),
            text={name: values[index] for name, values in self.text.items()},
            **{name: array.take(index, axis=0) for name, array in self._dense().items()},
        )

    def reordered(self, order: Array) -> "Rows":
        """Return the rows in the `order` of a permutation; `self` if that moves none of them."""
        return self if (order[1:] > order[:-1]).all() else self.take(order)

    def where(self, chosen: Array) -> "Rows":
        """Return the rows for which the boolean array `chosen` is true; `self` if it is true for all."""
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def span(self, start: int, stop: int) -> "Rows":
        """Return a view of the rows from `start` up to `stop`."""
        return Rows(
            items=self.items and self.items.span(start, stop),
            text={name: values[start:stop] for name, values in self.text.items()},
            **{name: array[start:stop] for name, array in self._dense().items()},
        )

    def chunks(self, size: int) -> Iterator["Rows"]:
        """Yield consecutive views of at most `size` rows each."""
        return (self.span(start, start + size) for start in range(0, len(self), size))

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        """Return the rows of one or more `parts` with the same layout, end to end."""
        if len(parts) == 1:
            return parts[0]
        if any(part.weight is not None for part in parts):
            parts = [replace(part, weight=part.weights) for part in parts]
        # Times and positions are optional, so each is kept only if every part has it.
        for name in ("time", "position"):
            if len({getattr(part, name) is None for part in parts}) > 1:
                parts = [replace(part, **{name: None}) for part in parts]  # type: ignore[arg-type]
        for name, dtype, missing in _FILLED_FIELDS:
            if len({getattr(part, name) is None for part in parts}) > 1:
                parts = [part._filled(name, dtype, missing) for part in parts]
        first = parts[0]
        return Rows(
            items=first.items and Items.concat([part.items for part in parts if part.items]),
            text={name: np.concatenate([part.text[name] for part in parts]) for name in first.text},
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in first._dense()},
        )

    @staticmethod
    def in_rank_order(parts: Sequence["Rows"]) -> "Rows":
        """Return the rows of all `parts`, stably sorted by rank.

        This equals `concat` followed by a sort, but copies rows of plain columns once instead of twice.
        """
        rank = np.concatenate([part.ranks for part in parts])
        order = np.argsort(rank)
        if not np.diff(rank[order]).all():  # the faster sort orders ties differently on different processors
            order = np.argsort(rank, kind="stable")
        first = parts[0]
        if first.items or first.text or len({tuple(part._dense()) for part in parts}) > 1:
            return Rows.concat(parts).take(order)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        merged: dict[str, Any] = {}
        for name, template in first._dense().items():
            merged[name] = np.empty((len(order), *template.shape[1:]), template.dtype)
            start = 0
            for part in filter(len, parts):
                _scatter(_words(getattr(part, name)), places[start : start + len(part)], _words(merged[name]))
                start += len(part)
        return Rows(**merged)

    def state(self) -> dict[str, Array]:
        """Return everything but `text` as named arrays, for caches and checkpoints."""
        ragged = vars(self.items).items() if self.items else ()
        return self._dense() | {f"items.{name}": array for name, array in ragged}

    @staticmethod
    def from_state(state: dict[str, Array]) -> "Rows":
        """Return the rows whose `state` this is."""
        ragged = {}
        dense: dict[str, Any] = {}
        for name, array in state.items():
            if name.startswith("items."):
                ragged[name.removeprefix("items.")] = array
            else:
                dense[name] = array
        return Rows(items=Items(**ragged) if ragged else None, **dense)

    def as_read(self) -> "Rows":
        """Return the rows without what a model has added to them."""
        return replace(self, activity=None, comparisons=None, served=None)

    def _filled(self, name: str, dtype: Any, value: float) -> "Rows":
        """Return the rows with `value` throughout the field of this name, if they lack that field."""
        if getattr(self, name) is not None:
            return self
        field_values: Any = np.full(len(self), value, dtype)
        return replace(self, **{name: field_values})

    def _dense(self) -> dict[str, Any]:
        """Return the fields that are arrays with one entry for each row, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


@dataclass(slots=True)
class Batch:
    """Rows as one member receives them. Each row is a list of (field, slot, value) tokens.

    The tokens of row i are at `offsets[i]:offsets[i + 1]` in `field`, `slot` and `value`.

    Attributes:
        offsets: Shape (rows + 1,), `OFFSET`, starting at 0.
        field: Shape (tokens,), `FIELD`: each token's field, or `NO_FIELD` if it interacts with no other.
        slot: Shape (tokens,), `SLOT`: each token's row in the learner's table.
        value: Shape (tokens,), `NUMBER`: each token's value, which is finite.
        label: Shape (rows,), `NUMBER`, from 0 to 1. None if the rows are unlabelled.
        weight: Shape (rows,), `NUMBER`. None means that every weight is 1.
        matrix: Shape (rows, features), `NUMBER`: the encoder's matrix, if the member takes it.
        numbers: The rows' `Rows.numbers`, if the member takes them.
        width: If not 0, every row has this many tokens, and rows differ only in their tokens' slots.
    """

    offsets: Array
    field: Array
    slot: Array
    value: Array
    label: Array | None = None
    weight: Array | None = None
    matrix: Array | None = None
    numbers: Array | None = None
    width: int = 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def weights(self) -> Array:
        """The `weight` array, or ones if the rows have no weights."""
        return np.ones(len(self), NUMBER) if self.weight is None else self.weight

    @staticmethod
    def concat(parts: Sequence["Batch"]) -> "Batch":
        """Return a copy of the rows of `parts`, which have the same layout, end to end."""
        names = ("field", "slot", "value", "label", "weight", "matrix", "numbers")
        present = [name for name in names if getattr(parts[0], name) is not None]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in present
        }
        return Batch(offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])), **joined)

    def take(self, index: Array) -> "Batch":
        """Return the rows at the integer positions `index`."""
        if not self.width or len(index) > len(self):
            return self._select(_take_ragged(index, self.offsets, self.field, self.slot, self.value), index)
        # Rows differ only in their slots, so the offsets, fields and values can be views of the first rows.
        offsets = self.offsets[: len(index) + 1]
        size = len(index) * self.width
        slot = np.empty(size, SLOT)
        _copy_runs(self.slot.view(np.uint32), self.offsets[:-1][index], offsets, slot.view(np.uint32))
        return self._select([offsets, self.field[:size], slot, self.value[:size]], index)

    def span(self, start: int, stop: int) -> "Batch":
        """Return a view of the rows from `start` up to `stop`."""
        tokens = _span_ragged(start, stop, self.offsets, self.field, self.slot, self.value)
        return self._select(tokens, slice(start, stop))

    def with_prefix(self, first: "Batch") -> "Batch":
        """Return these rows with the tokens of the one-row batch `first` put at the start of each."""
        if not len(first.slot):
            return self
        places = self.offsets[:-1].repeat(len(first.slot))
        tokens = [
            np.insert(getattr(self, name), places, np.tile(getattr(first, name), len(self)))
            for name in ("field", "slot", "value")
        ]
        offsets = self.offsets + len(first.slot) * np.arange(len(self) + 1)
        return replace(self._select([offsets, *tokens], slice(None)), width=0)

    def _select(self, tokens: list[Array], rows: Array | slice) -> "Batch":
        """Return a batch of `tokens` (offsets, fields, slots, values), with the other arrays of `rows`."""
        label, weight, matrix, numbers = (
            None if array is None else array[rows]
            for array in (self.label, self.weight, self.matrix, self.numbers)
        )
        return Batch(tokens[0], tokens[1], tokens[2], tokens[3], label, weight, matrix, numbers, self.width)


def offsets_of(lengths: Array) -> Array:
    """Return where each of consecutive runs of these `lengths` starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, OFFSET)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def regrouped(chunks: Iterable[Rows], size: int, measure: Callable[[Rows], int] = len) -> Iterator[Rows]:
    """Yield the same rows in larger chunks: every chunk but the last has a `measure` of at least `size`."""
    parts = []
    total = 0
    for rows in chunks:
        parts.append(rows)
        total += measure(rows)
        if total >= size:
            yield Rows.concat(parts)
            parts = []
            total = 0
    if parts:
        yield Rows.concat(parts)


def chosen_rows(chunks: Iterable[Rows], is_chosen: Array) -> Iterator[Rows]:
    """Yield the rows that `is_chosen` marks, which has an entry for each row of all the chunks."""
    done = 0
    for rows in chunks:
        if chosen := rows.where(is_chosen[done : done + len(rows)]):
            yield chosen
        done += len(rows)
    if done != len(is_chosen):
        raise DataError("the data changed while it was read")


def _span_ragged(start: int, stop: int, offsets: Array, *arrays: Array) -> list[Array]:
    """Return new offsets for the rows from `start` up to `stop`, then a view of their part of each array."""
    bounds = offsets[start : stop + 1]
    return [bounds - bounds[0], *(array[bounds[0] : bounds[-1]] for array in arrays)]


def _take_ragged(index: Array, offsets: Array, *arrays: Array) -> list[Array]:
    """Return new offsets for the rows at `index`, then a copy of their part of each array.

    The arrays must have four-byte elements, so that one compiled kernel serves them all.
    """
    assert all(array.itemsize == 4 for array in arrays)
    starts = offsets[:-1][index]
    new_offsets = offsets_of(offsets[1:][index] - starts)
    copies = [np.empty(new_offsets[-1], array.dtype) for array in arrays]
    for array, copy in zip(arrays, copies, strict=True):
        _copy_runs(array.view(np.uint32), starts, new_offsets, copy.view(np.uint32))
    return [new_offsets, *copies]


def _words(array: Array) -> Array:
    """View an array of any type as uint32 words, with shape (rows, words in a row)."""
    return array.reshape(len(array), array.size // len(array)).view(np.uint32)


@kernel
def _scatter(source: Array, places: Array, target: Array) -> None:
    """Set `target[places] = source`, prefetching the rows that are about to be written."""
    width = source.shape[1]
    last = len(places) - 1
    for row in range(len(places)):
        for word in range(0, width + 15, 16):
            prefetch(target, places[np.uint64(min(row + 12, last))] * width + word)
        place = np.uint64(places[row])
        for word in range(width):
            target[place, word] = source[row, word]


@kernel
def _copy_runs(source: Array, starts: Array, offsets: Array, target: Array) -> None:
    """Fill each `target[offsets[i]:offsets[i + 1]]` with the run of `source` that begins at `starts[i]`."""
    last = len(starts) - 1
    for row in range(len(starts)):
        for word in range(0, 80, 16):
            prefetch(source, starts[np.uint64(min(row + 8, last))] + word)
        first = np.uint64(starts[row])
        place = np.uint64(offsets[row])
        for step in range(np.uint64(offsets[row + 1] - offsets[row])):
            target[place + step] = source[first + step]

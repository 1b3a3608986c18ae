"""The fitted step from `Rows` to tokens and the trees' matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import MISSING_KEY, NUMBER, SLOT, Array, Rows
from ctr.features import history
from ctr.features.bins import bin_counts, find_bins
from ctr.features.crosses import MOST_PARTS, cross_keys
from ctr.features.ids import NO_SLOT, Ids, IdTable
from ctr.features.probing import Mode
from ctr.features.tokens import Block, column_slots, item_values
from ctr.model.spec import FeatureSettings
from ctr.schema import Schema

GROUPS = ("columns", "crosses", "items")
WHOLE_ROW = ""
"""The column of a feature that sums up all of a row's ids."""
_BASE_RATE, _TRAINED_ROWS, _FADED_ROWS, _FRESH_ROWS, _PINNED = range(5)


@dataclass(frozen=True)
class Encoded:
    """Rows as the members see them."""

    blocks: dict[str, Block]
    matrix: Array  # (rows, features) NUMBER; no features when no trees need them
    label: Array | None
    weight: Array | None
    rising: tuple[int, ...] = ()  # as Encoder.rising

    def __len__(self) -> int:
        return len(self.matrix)


class Encoder:
    """Bin edges, crosses, and an id table for each of GROUPS."""

    def __init__(
        self,
        schema: Schema,
        settings: FeatureSettings,
        edges: Array,
        crosses: Array,
        tables: dict[str, IdTable],
        totals: Array,
    ) -> None:
        self.schema = schema
        self.settings = settings
        self.edges = edges
        self.crosses = crosses  # (crosses, MOST_PARTS) positions in column_names
        self.tables = tables
        self.totals = totals
        self.muted = np.empty(0, np.int64)
        """The key columns, then crosses, whose history the trees must not see; see `history.is_rationed`."""

    @staticmethod
    def totals_for(base_rate: float, rows: int) -> Array:
        """The running totals of an encoder whose tables will count this many rows."""
        return np.array([base_rate, rows, rows, 0, 0], np.float64)

    @property
    def base_rate(self) -> float:
        return float(self.totals[_BASE_RATE])

    @property
    def base_logit(self) -> float:
        return math.log(self.base_rate / (1 - self.base_rate))

    @property
    def has_history(self) -> bool:
        return self.tables["columns"].has_history

    @cached_property
    def names(self) -> dict[str, tuple[str, ...]]:
        """The columns of each group."""
        columns = column_names(self.schema)
        crosses = tuple(" x ".join(columns[at] for at in cross if at >= 0) for cross in self.crosses)
        return {"columns": columns, "crosses": crosses, "items": self.schema.item_names}

    @cached_property
    def features(self) -> tuple[tuple[str, str], ...]:
        """The (column, statistic) behind each feature of the trees' matrix."""
        if not self.has_history:
            return ()
        ids = (*self.schema.key_names, *self.names["crosses"])
        return (
            *((name, "value") for name in self.schema.number_names),
            *((name, statistic) for name in ids for statistic in history.ID_STATISTICS),
            *((WHOLE_ROW, statistic) for statistic in (history.ROW_STATISTICS if ids else ())),
            *((name, statistic) for name in self.schema.item_names for statistic in history.ITEM_STATISTICS),
            *((self.schema.item_names[at], "item") for at in self.tables["items"].columns_of(self._pinned)),
        )

    @cached_property
    def rising(self) -> tuple[int, ...]:
        """The features that can only raise the chance of a click: the click rates of ids."""
        return tuple(at for at, (_, statistic) in enumerate(self.features) if statistic == "rate")

    def slots(self, group: str) -> int:
        """How many slots the tokens of a group use: pooled ones first, then one for each frequent id."""
        return self._pooled[group] + self.tables[group].slots

    def slot_counts(self, group: str) -> Iterator[tuple[Array, Array]]:
        """For each column of a group: its slots, and about how many rows had each. Bins count as equal."""
        table, columns = self.tables[group], len(self.names[group])
        starts = np.arange(columns) if group == "items" else self._sources[group][:, 2]
        for column, (start, end) in enumerate(pairwise([*starts, self._pooled[group]])):
            no_ids = (np.empty(0, SLOT), np.empty(0), 1.0)
            slots, counts, rest = table.slot_counts(column) if column < table.columns else no_ids
            pooled = np.full(end - start, rest / (end - start))
            yield np.append(np.arange(start, end), slots + self._pooled[group]), np.append(pooled, counts)

    def pin_items(self) -> None:
        """Make the commonest items features of the trees, for good."""
        table = self.tables["items"]
        self.totals[_PINNED] = min(self.settings.item_columns, table.slots - table.free[0])

    def codes(self, rows: Rows, bins: Array) -> Array:
        """A key or a bin for each of the "columns" group."""
        return np.concatenate((rows.keys, bins.take(self._plain_numbers, axis=1)), axis=1)

    def ids(self, rows: Rows, bins: Array | None = None) -> dict[str, Ids]:
        """The ids of each group that has any."""
        ids = {"columns": Ids.dense(rows.keys)}
        if len(self.crosses):
            bins = find_bins(rows.numbers, self.edges) if bins is None else bins
            ids["crosses"] = Ids.dense(cross_keys(self.codes(rows, bins), self.crosses))
        if rows.items:
            ids["items"] = Ids(rows.items.offsets, rows.items.key, rows.items.column)
        return ids

    def encode(self, rows: Rows, mode: Mode = Mode.FROZEN) -> Encoded:
        """No row's own label reaches its features, in any mode."""
        bins = find_bins(rows.numbers, self.edges)
        weight = None if mode == Mode.FROZEN else rows.weights
        found = {
            group: self.tables[group].look_up(ids, mode, rows.label, weight, self.settings.min_count)
            for group, ids in self.ids(rows, bins).items()
        }
        blocks = {group: self._block(group, slots, rows, bins) for group, (slots, _) in found.items()}
        matrix = np.empty((len(rows), len(self.features)), NUMBER)
        scale = self._count_scale(len(rows), mode)
        if self.has_history:
            self._fill(matrix, rows, found, scale)
        return Encoded(blocks, matrix, rows.label, weight, self.rising)

    def coverage(self, rows: Rows, counted: bool = False) -> dict[str, tuple[int, int]]:
        """For each column: how many of these rows have a value that is new, and how many have none."""
        schema, size = self.schema, len(rows)
        absent = np.isnan(rows.numbers).sum(axis=0)
        found = {name: (0, int(n)) for name, n in zip(schema.number_names, absent, strict=True)}
        ids = self.ids(rows)
        missing = rows.keys == MISSING_KEY
        unseen = ~self.tables["columns"].knows(ids["columns"], counted).reshape(missing.shape) & ~missing
        for name, new, empty in zip(schema.key_names, unseen.sum(axis=0), missing.sum(axis=0), strict=True):
            found[name] = (int(new), int(empty))
        if rows.items:  # a row counts once: as unseen if any of its items is
            cell = np.repeat(np.arange(size), np.diff(rows.items.offsets)) * len(schema.item_names)
            cell += rows.items.column
            filled, novel = (
                np.bincount(np.unique(cells) % len(schema.item_names), minlength=len(schema.item_names))
                for cells in (cell, cell[~self.tables["items"].knows(ids["items"], counted)])
            )
            for name, new, present in zip(schema.item_names, novel, filled, strict=True):
                found[name] = (int(new), size - int(present))
        return found

    def forget_labels(self) -> None:
        for table in self.tables.values():
            table.forget_labels()

    def fade(self, keep: float) -> None:
        """Keep this share of every count and click."""
        self.totals[_FADED_ROWS] = (self.totals[_FADED_ROWS] + self.totals[_FRESH_ROWS]) * keep
        self.totals[_FRESH_ROWS] = 0
        for table in self.tables.values():
            table.fade(keep)

    def reclaim(self) -> dict[str, Array]:
        """Make room for new ids, and return the slots of each group that have lost their owner."""
        return {
            group: self._pooled[group] + table.reclaim(self._pinned if group == "items" else 0)
            for group, table in self.tables.items()
        }

    def state(self) -> State:
        tables = nest({group: table.state() for group, table in self.tables.items()})
        return {
            "edges": np.minimum(self.edges, _PADDING),
            "parts": self.crosses,
            "totals": self.totals,
            "muted": self.muted,
            **tables,
        }

    @staticmethod
    def from_state(schema: Schema, settings: FeatureSettings, has_history: bool, state: State) -> "Encoder":
        edges = checked(state, "edges", NUMBER, len(schema.number_names), None)
        edges = np.where(edges == _PADDING, NUMBER(np.inf), edges)
        ensure((edges[:, 1:] >= edges[:, :-1]).all(), "bin edges are out of order")
        crosses = checked(state, "parts", np.int64, None, MOST_PARTS)
        ensure(((crosses >= -1) & (crosses < len(column_names(schema)))).all(), "a cross names no column")
        widths = (len(schema.key_names), len(crosses), len(schema.item_names))
        tables = {
            group: IdTable.from_state(part(state, group), width, has_history)
            for group, width in zip(GROUPS, widths, strict=True)
        }
        totals = checked(state, "totals", np.float64, 5)
        possible = 0 < totals[_BASE_RATE] < 1 and totals.min() >= 0 and totals[_FADED_ROWS] > 0
        ensure(
            possible and totals[_PINNED] <= tables["items"].slots * bool(widths[2]),
            "the encoder's totals are impossible",
        )
        encoder = Encoder(schema, settings, edges, crosses, tables, totals)
        muted = encoder.muted = checked(state, "muted", np.int64, None)
        ensure(((muted >= 0) & (muted < widths[0] + widths[1])).all(), "a muted column does not exist")
        return encoder

    @property
    def _pinned(self) -> int:
        return int(self.totals[_PINNED])

    @cached_property
    def _sources(self) -> dict[str, Array]:
        """For each column of the dense groups: its key column, its number column, its first pooled slot."""
        numbers = {name: at for at, name in enumerate(self.schema.number_names)}
        sizes, columns, first = bin_counts(self.edges), [], 0
        for at, name in enumerate(self.names["columns"]):
            columns.append((at if at < len(self.schema.key_names) else -1, numbers.get(name, -1), first))
            first += sizes[numbers[name]] if name in numbers else 1
        crosses = [(at, -1, at) for at in range(len(self.crosses))]
        sources = {"columns": columns, "crosses": crosses}
        return {group: np.array(rows, np.int64).reshape(-1, 3) for group, rows in sources.items()}

    @cached_property
    def _plain_numbers(self) -> Array:
        return self._sources["columns"][len(self.schema.key_names) :, 1].copy()

    @cached_property
    def _pooled(self) -> dict[str, int]:
        rare = len(self.names["columns"]) - len(self.schema.number_names)
        pooled = (rare + int(bin_counts(self.edges).sum()), len(self.crosses), len(self.schema.item_names))
        return dict(zip(GROUPS, pooled, strict=True))

    def _block(self, group: str, slots: Array, rows: Rows, bins: Array) -> Block:
        columns = self.tables[group].columns
        if rows.items and group == "items":
            slots = np.where(slots == NO_SLOT, rows.items.column, slots + SLOT(columns))
            return Block(slots, replace(rows.items, value=item_values(rows.items, columns)))
        slots = slots.reshape(len(rows), columns)
        return Block(column_slots(slots, bins, self._sources[group], self._pooled[group]))

    def _fill(self, matrix: Array, rows: Rows, found: dict[str, tuple[Array, Array]], scale: Array) -> None:
        """Write `features`, given each group's slots and history."""
        smoothing = (scale, self.base_rate, self.settings.prior)
        start = end = rows.numbers.shape[1]
        matrix[:, :start] = rows.numbers
        for group in ("columns", "crosses"):
            if columns := self.tables[group].columns:
                history.write_ids(found[group][1], *smoothing, matrix, end)
                end += len(history.ID_STATISTICS) * columns
        if len(self.muted):
            matrix[:, start + 2 * self.muted], matrix[:, start + 2 * self.muted + 1] = 0, self.base_rate
        if end > start:
            history.write_row_statistics(matrix, start, end, self.base_rate)
            end += len(history.ROW_STATISTICS)
        if rows.items:
            slots, past = found["items"]
            history.write_items(
                rows.items, slots, past, *smoothing, self.tables["items"].columns, matrix, end
            )

    def _count_scale(self, rows: int, mode: Mode) -> Array:
        """What keeps each row's counts in the range that the trees saw, however long a stream runs."""
        _, trained, faded, fresh, _ = self.totals.tolist()
        if mode != Mode.LIVE:
            return np.array([trained / (faded + fresh)], NUMBER).repeat(rows)
        self.totals[_FRESH_ROWS] += rows
        return (trained / (faded + (fresh + np.arange(rows)))).astype(NUMBER)


_PADDING = np.finfo(NUMBER).max  # stands for infinity in stored edges


def column_names(schema: Schema) -> tuple[str, ...]:
    """The columns that give one token a row: those with keys, then the plain numbers."""
    return tuple(dict.fromkeys((*schema.key_names, *schema.number_names)))

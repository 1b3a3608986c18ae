"""Fits the encoder: sizes its tables to the data and the memory budget, counts ids and gives them slots."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ctr._core.threads import ordered_map
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.errors import SettingError, suggest
from ctr.features import Encoded, Encoder, Mode
from ctr.features.bins import fit_edges
from ctr.features.crosses import MOST_PARTS, as_parts
from ctr.features.encoder import GROUPS, column_names
from ctr.features.history import ITEM_STATISTICS, is_rationed
from ctr.features.ids import LOAD, Ids, IdTable
from ctr.members import LEARNERS
from ctr.members.inputs import Feed
from ctr.model.spec import Spec
from ctr.schema import Schema

# Shares of the memory budget. The rest is for the row cache, the samples and chunks in flight.
ID_SHARE, LEARNER_SHARE = 0.3, 0.25
_CHUNK_ROWS = 8192
_LARGE_TABLE = 1 << 21
_HISTORY_FOLDS = 10
_SALT = 0x5EED
# Room for a stream to learn new ids, even after training on a few rows.
_SPARE_ENTRIES = 1 << 16
_SPARE_SLOT_BYTES, _MOST_SPARE_SLOTS = 2 << 20, 1 << 14


def plan_encoder(schema: Schema, spec: Spec, sample: Rows, rows: int, base_rate: float) -> Encoder:
    """An encoder with empty tables, large enough for `rows` rows that are like `sample`."""
    history = bool(spec.tree_members)
    edges = fit_edges(sample.numbers, spec.features.bins)
    crosses = as_parts([_cross_columns(cross, schema) for cross in spec.features.crosses])
    widths = dict(zip(GROUPS, (len(schema.key_names), len(crosses), len(schema.item_names)), strict=True))
    encoder = Encoder(schema, spec.features, edges, crosses, {}, Encoder.totals_for(base_rate, rows))
    sizes = {group: np.zeros(0) for group in GROUPS}
    rationed: list[bool] = []
    for group, ids in encoder.ids(sample).items():
        distinct = np.array([_distinct(keys, rows / len(sample)) for keys in _by_column(ids, widths[group])])
        sizes[group] = (distinct / LOAD + _SPARE_ENTRIES / max(widths[group], 1)) * _roominess(spec)
        if history and group != "items":
            rationed += [is_rationed(keys, sample.labels) for keys in _by_column(ids, widths[group])]
    encoder.muted = np.flatnonzero(rationed)
    budget = ID_SHARE * spec.memory_bytes / IdTable.entry_bytes(history)
    cap = _water_level(np.concatenate(list(sizes.values())), budget)
    encoder.tables = {group: IdTable.empty(np.minimum(size, cap), history) for group, size in sizes.items()}
    return encoder


def count_ids(encoder: Encoder, chunks: Iterable[Rows], threads: int) -> None:
    for rows in chunks:

        def count(share: int, rows: Rows = rows) -> None:
            for piece in rows.chunks(_CHUNK_ROWS):
                for group, ids in encoder.ids(piece).items():
                    encoder.tables[group].count(ids, share, threads)

        list(ordered_map(count, range(threads), threads))


def assign_slots(encoder: Encoder, spec: Spec) -> None:
    """Give slots to the ids that are frequent enough; under a tight budget, to the commonest of them."""
    _make_slots(encoder, spec, lambda table: table.frequent(spec.features.min_count))
    drop_rare(encoder)


def open_slots(encoder: Encoder, spec: Spec) -> None:
    """Make unused slots for ids to earn as they come. In a long-tailed log, most ids come only once."""
    _make_slots(encoder, spec, lambda table: int(len(table.entries) * LOAD / 2), counted=False)


def drop_rare(encoder: Encoder) -> None:
    """Shrink each large table without history, where ids with no slot serve nothing."""
    for group, table in encoder.tables.items():
        if not table.has_history and len(table.entries) > _LARGE_TABLE:
            encoder.tables[group] = table.without_rare(_SPARE_ENTRIES + int(table.free[0] / LOAD))


def _make_slots(
    encoder: Encoder, spec: Spec, deserving: Callable[[IdTable], int], counted: bool = True
) -> None:
    costs, fixed = _slot_costs(encoder, spec)
    budget = LEARNER_SHARE * spec.memory_bytes
    settings = spec.features
    groups = [group for group in GROUPS if encoder.tables[group].columns]
    frequent = np.array([deserving(encoder.tables[group]) for group in groups])
    cost = np.array([max(costs[group], 1) for group in groups])
    spare = np.minimum(_SPARE_SLOT_BYTES // cost, _MOST_SPARE_SLOTS)
    least = fixed + (np.minimum(frequent, 1024) * (1 + settings.headroom) + spare) @ cost
    if least > budget:
        raise SettingError(
            f"the learners' tables need at least {least / 2**20:,.0f} MB, and get {LEARNER_SHARE:.0%} of "
            f"--memory {spec.memory}; raise it, or lower the members' factors or features.headroom"
        )
    cap = _water_level(frequent * (1 + settings.headroom) * cost, budget - fixed - spare @ cost)
    used = np.minimum(frequent, cap / (1 + settings.headroom) / cost).astype(int)
    for group, count, room in zip(groups, used, used * (1 + settings.headroom) + spare, strict=True):
        encoder.tables[group].assign_slots(settings.min_count, int(count) * counted, int(room))
    encoder.pin_items()


def fit_encoder(schema: Schema, spec: Spec, rows: Rows, threads: int = 1) -> Encoder:
    """All three steps, for rows that are in memory."""
    encoder = plan_encoder(schema, spec, rows, len(rows), click_rate(rows))
    count_ids(encoder, [rows], threads)
    assign_slots(encoder, spec)
    return encoder


def encode_out_of_fold(encoder: Encoder, rows: Rows, seed: int) -> Encoded:
    """Encode counted rows, each with the history of all folds but its own, and leave the history whole.

    Against history that builds up row by row, this looks more like what new rows will meet.
    """
    encoder.forget_labels()
    encoded = encoder.encode(rows, Mode.COUNTED)
    whole = {group: table.entries.copy() for group, table in encoder.tables.items()}
    # Salted, or ids that a user drew with the same seed would each fall into a single fold.
    folds = np.random.default_rng((seed, _SALT)).integers(_HISTORY_FOLDS, size=len(rows))
    for fold in range(_HISTORY_FOLDS):
        chosen = np.flatnonzero(folds == fold)
        own = rows.take(chosen)
        encoder.encode(replace(own, weight=-own.weights), Mode.COUNTED)
        encoded.matrix[chosen] = encoder.encode(replace(own, weight=0 * own.weights), Mode.COUNTED).matrix
        for group, table in encoder.tables.items():
            table.entries[...] = whole[group]
    return encoded


def click_rate(rows: Rows) -> float:
    """The weighted share of clicks, kept off 0 and 1 by half a row."""
    weights = rows.weights.astype(np.float64)
    return float(((weights * rows.labels).sum() + 0.5) / (weights.sum() + 1))


def cells(spec: Spec, rows: Rows) -> int:
    """The size of some rows, which budgets go by: keys, numbers and items, and what items cost the trees."""
    count = rows.keys.size + rows.numbers.size
    if rows.items and len(rows.items.key):
        count += len(rows.items.key)
        if spec.tree_members:  # their matrix has about two features for each cell
            single = min(spec.features.item_columns, len(np.unique(rows.items.key[:100_000])))
            count += len(rows) * (single + len(ITEM_STATISTICS) * (int(rows.items.column.max()) + 1)) // 2
    return max(count, len(rows))


def _roominess(spec: Spec) -> float:
    """The usual load leaves room for the default headroom; more than that enlarges the id tables too."""
    return max((1 + spec.features.headroom) / 1.25, 1)


def _cross_columns(cross: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    names = column_names(schema)
    if not 2 <= len(set(cross)) == len(cross) <= MOST_PARTS:
        raise SettingError(f"a cross joins 2 to {MOST_PARTS} different columns, not {list(cross)}")
    for name in cross:
        if name not in names:
            raise SettingError(f"{name!r} is not a category or number to cross; {suggest(name, names)}")
    return tuple(names.index(name) for name in cross)


def _by_column(ids: Ids, columns: int) -> Iterable[Array]:
    if ids.column is None:
        return ids.key.reshape(len(ids.offsets) - 1, columns).T
    ends = np.cumsum(np.bincount(ids.column, minlength=columns))
    return np.split(ids.key[np.argsort(ids.column)], ends[:-1])


def _distinct(keys: Array, growth: float) -> float:
    """Distinct ids among `growth` times as many rows, by Heaps' law with the Good-Turing slope."""
    if not len(keys):
        return 0
    _, counts = np.unique(keys, return_counts=True)
    return len(counts) * growth ** float(np.mean(counts == 1))


def _water_level(wants: Array, budget: float) -> float:
    """The highest cap under which the wants fit the budget: small ones are met, large ones share the rest."""
    for met, want in enumerate(np.sort(wants)):
        if want * (len(wants) - met) > budget:
            return budget / (len(wants) - met)
        budget -= want
    return np.inf


def _slot_costs(encoder: Encoder, spec: Spec) -> tuple[dict[str, int], int]:
    """The bytes that one slot of each group costs over all learners, and the bytes of the fixed slots."""
    costs, fixed = dict.fromkeys(GROUPS, 0), 0
    for name, settings in spec.learners.items():
        # Whether a learner takes leaves may be open, and must not change which ids have slots.
        feed = Feed(name, replace(settings, inputs="both"), spec, encoder)
        cost = sum(LEARNERS[name].widths(settings, feed.layout).values()) * NUMBER().itemsize
        fixed += cost * feed.layout.slots
        for group in feed.placements.keys() & costs.keys():
            costs[group] += cost
    return costs, fixed

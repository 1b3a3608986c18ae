"""Chooses the features that come from the times and lists of a row: `Schema.gaps`, `dates` and `matches`."""

from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import SettingError, suggest
from ctr.readers.inference.sample import CellSample
from ctr.schema import Decision, Schema

_MOST_GAPS = 10
_MOST_MATCHES = 8
_LEAST_MATCHING_ROWS = 10
_BEYOND_CHANCE = 3  # how many times as often as by chance rows must match, to prove that the ids are alike
# Otherwise a match must save this share of the log loss, and be this many standard errors from no effect.
_LEAST_GAIN = 0.001
_SIGNIFICANT = 4
_PRIOR_ROWS = 20  # that shrink the click rate of an id, or of an item, toward that of all rows


def with_derived_features(
    schema: Schema, sample: CellSample, labels: Array, seconds: dict[str, Array]
) -> Schema:
    """Return the schema with the derived features that the sample supports. `seconds` has its times."""
    # A time that never changes, such as that of the export, is left out: a gap to it only tells the date.
    times = [name for name in schema.names("time") if varies(seconds[name])]
    times.sort(key=lambda name: name != schema.time)
    pairs = combinations(times[:_MOST_GAPS], 2)
    gaps = [(first, second) for first, second in pairs if varies(seconds[first] - seconds[second])]
    matches = _proved_matches(schema, sample, labels)
    schema = replace(
        schema,
        gaps=tuple(gaps[:_MOST_GAPS]),
        dates=() if schema.time else tuple(times),
        matches=tuple(matches),
    )
    evidence = [
        *["two times whose difference varies"] * len(schema.gaps),
        *["a time that does not order the rows"] * len(schema.dates),
        *matches.values(),
    ]
    return schema.with_decisions(
        Decision("derived", name, why, "`columns.derived`")
        for name, why in zip(schema.derived_names, evidence, strict=True)
    )


def with_declared_features(schema: Schema, names: tuple[str, ...]) -> Schema:
    """Return the schema with just these derived features, which are named as `Schema.derived_names` does."""
    gaps = {" - ".join(pair): pair for pair in permutations(schema.names("time"), 2)}
    dates = {f"{name}:date": name for name in schema.names("time")}
    pairs = product(_whole_ids(schema), schema.names("list"))
    matches = {" in ".join(pair): pair for pair in pairs}
    possible = [*gaps, *dates, *matches]
    for name in names:
        if name not in possible:
            raise SettingError(
                f"`columns.derived` takes 'TIME - TIME', 'TIME:date' and 'ID in LIST', not {name!r}"
                + (f"; {suggest(name, possible)}" if possible else "")
            )
    return replace(
        schema,
        gaps=tuple(gaps[name] for name in gaps if name in names),
        dates=tuple(dates[name] for name in dates if name in names),
        matches=tuple(matches[name] for name in matches if name in names),
    )


def _whole_ids(schema: Schema) -> list[str]:
    """Return the columns whose keys are those of their whole cells, as the keys of a list's items are."""
    return [
        each.name for each in schema.columns if each.kind in ("category", "integer") and not each.reduced_to
    ]


def _proved_matches(schema: Schema, sample: CellSample, labels: Array) -> dict[tuple[str, str], str]:
    """Return the pairs of an id column and a list column of the same ids, with the evidence for each.

    Any small numbers overlap. So a row's id must be in its list far more often than by chance, or else such
    rows must have another click rate than their id and that item explain.
    """
    proved = []
    for column in schema.columns:
        if column.kind != "list":
            continue
        item_rows, item_keys = sample.items(sample.header.position(column.name), column)
        # Each row counts once for an item, however often it lists it.
        packed = np.unique(item_keys.astype(np.uint64) << np.uint64(32) | item_rows.astype(np.uint64))
        item_rows, item_keys = packed.astype(np.uint32), (packed >> np.uint64(32)).astype(np.uint32)
        label = labels[: int(item_rows.max(initial=0)) + 1]
        items = _RatesByKey(item_keys, label[item_rows], label.mean())
        for name in _whole_ids(schema):
            keys = sample.keys(sample.header.position(name))[: len(label)]
            matching = item_rows[(keys[item_rows] == item_keys) & (item_keys != MISSING_KEY)]
            if len(matching) < _LEAST_MATCHING_ROWS:
                continue
            by_chance = items.rows_of(keys).sum() / len(keys)
            if len(matching) >= _BEYOND_CHANCE * (by_chance + 1):
                proved.append((len(matching), (name, column.name), "the id is in the list beyond chance"))
            elif _match_changes_rate(keys, label, matching, items):
                proved.append((len(matching), (name, column.name), "a match changes the click rate"))
    return {pair: evidence for _, pair, evidence in sorted(proved, key=lambda each: -each[0])[:_MOST_MATCHES]}


def _match_changes_rate(keys: Array, label: Array, matching: Array, items: "_RatesByKey") -> bool:
    """Return whether the matching rows' click rate differs from that of a model of ids and items alone."""
    rate = float(label.mean())
    if not 0 < rate < 1:  # as for counts, whose rates are not known here
        return False
    ids = keys[matching]
    odds = _RatesByKey(keys, label, rate).odds_of(ids) * items.odds_of(ids) * (1 - rate) / rate
    expected = odds / (1 + odds)
    chi_squared = (label[matching] - expected).sum() ** 2 / (expected * (1 - expected)).sum()
    loss = -len(label) * (rate * np.log(rate) + (1 - rate) * np.log1p(-rate))
    return bool(chi_squared > _SIGNIFICANT**2 and chi_squared / 2 > _LEAST_GAIN * loss)


class _RatesByKey:
    """The rows and the smoothed click rate of each of some keys."""

    def __init__(self, keys: Array, label: Array, usual_rate: float) -> None:
        self._keys, place, self._rows = np.unique(keys, return_inverse=True, return_counts=True)
        self._rates = (np.bincount(place, label) + _PRIOR_ROWS * usual_rate) / (self._rows + _PRIOR_ROWS)

    def rows_of(self, keys: Array) -> Array:
        place = self._keys[:-1].searchsorted(keys)
        return self._rows[place] * (self._keys[place] == keys)

    def odds_of(self, known_keys: Array) -> Array:
        rates = self._rates[self._keys.searchsorted(known_keys)]
        return rates / (1 - rates)


def varies(values: Array) -> bool:
    """Return whether the filled values are not all equal."""
    filled = values[np.isfinite(values)]
    return len(filled) > 0 and bool(filled.min() < filled.max())

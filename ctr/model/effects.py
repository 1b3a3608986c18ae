"""Summarises how the values of a model's most important columns move its score, on real rows.

A column's "part" in a row is its contribution to that row's logit, as `Model.explanation` gives it.
"""

from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.errors import DataError
from ctr.model.model import Model
from ctr.readers import Source
from ctr.readers.inference.names import Hint
from ctr.readers.values.addresses import part_cells
from ctr.readers.values.cells import Cells

# Limits on the rows that are explained.
MOST_ROWS = 50_000
_MOST_CELLS = 5_000_000
# At most this many numeric columns, and as many categorical ones, are described.
_MOST_COLUMNS = 6
# A column needs this share of the total importance to be described.
_LEAST_SHARE = 0.005
# The most points on a numeric column's curve. One of `_FEW_POINTS` or fewer is never judged smooth.
_MOST_POINTS = 24
_FEW_POINTS = 4
# A categorical column shows this many values from each end, preferring those with `_LEAST_ROWS` rows.
_VALUES_EACH_WAY = 6
_LEAST_ROWS = 20


@dataclass(frozen=True)
class NumberEffect:
    """A numeric column's curve: at each `value`, the mean part and its 10th and 90th percentiles."""

    value: Array
    mean: Array
    low: Array
    high: Array
    missing: float | None
    """The mean part of rows with no value."""


@dataclass(frozen=True)
class ValueEffect:
    """One value of a categorical column, the number of rows that have it, and their mean part."""

    value: str
    rows: int
    mean: float


@dataclass(frozen=True)
class Effects:
    """The effects of a model's most important columns, and the number of rows they were measured on."""

    rows: int
    importance: dict[str, float]
    numbers: dict[str, NumberEffect]
    categories: dict[str, list[ValueEffect]]
    """Each list runs from the value that raises the score most to the one that lowers it most."""


def effects(model: Model, source: Source) -> Effects:
    """Measure the effects of the model's most important columns on the first rows of `source`."""
    schema = model.schema
    explanation = model.explanation()
    rows = _first_rows(model, source)
    parts = explanation.of(rows)[:, 2:]  # without the probability and the base
    importance = explanation.importance(parts)
    numbers: dict[str, NumberEffect] = {}
    categories: dict[str, list[ValueEffect]] = {}
    for name in [name for name, share in importance.items() if share >= _LEAST_SHARE]:
        column_parts = parts[:, explanation.columns.index(name)]
        is_time = name in schema.names("time")
        number_name = f"{name}:hour" if is_time else name
        curve = None
        if number_name in schema.number_names:
            curve = _number_effect(rows.numbers[:, schema.number_names.index(number_name)], column_parts)
        # An integer column has both a number and an id, so it may be shown either way.
        has_ids = name in rows.text
        if curve and (not has_ids or Hint.QUANTITY.is_in(name) or _is_smooth(curve)):
            if len(numbers) < _MOST_COLUMNS:
                numbers[f"{name}, hour in UTC" if is_time else name] = curve
        elif has_ids and len(categories) < _MOST_COLUMNS:
            keys = rows.keys[:, schema.key_names.index(name)]
            texts = rows.text[name].tolist()
            if reduced_to := next(column.reduced_to for column in schema.columns if column.name == name):
                texts = part_cells(Cells.of(texts), reduced_to).texts()
            categories[name] = _value_effects(keys, texts, column_parts)
    return Effects(len(rows), importance, numbers, categories)


def _first_rows(model: Model, source: Source) -> Rows:
    schema = model.schema
    chunks: list[Rows] = []
    most = min(MOST_ROWS, max(_MOST_CELLS // len(schema.feature_names), 1000))
    kept = schema.names("category", "integer")
    for rows in model.with_context(model.watched(source.rows(schema, labelled=False, keep=kept))):
        chunks.append(rows)
        if sum(map(len, chunks)) >= most:
            break
    if not chunks:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return Rows.concat(chunks).span(0, most)


def _number_effect(values: Array, parts: Array) -> NumberEffect | None:
    """Return the curve of parts against values, over quantile bins; or None if every value is missing."""
    is_filled = np.isfinite(values)
    filled = values[is_filled].astype(np.float64)
    filled_parts = parts[is_filled]
    if not len(filled):
        return None
    bin_ends = np.unique(filled)
    if len(bin_ends) > _MOST_POINTS:
        bin_ends = np.unique(np.quantile(filled, np.linspace(0, 1, _MOST_POINTS + 1)[1:], method="higher"))
    bins = bin_ends.searchsorted(filled)
    points = []
    for number in np.unique(bins):
        in_bin = bins == number
        bin_parts = filled_parts[in_bin]
        points.append((np.median(filled[in_bin]), bin_parts.mean(), *np.percentile(bin_parts, (10, 90))))
    value, mean, low, high = np.array(points).T
    missing = None if is_filled.all() else float(parts[~is_filled].mean())
    return NumberEffect(value, mean, low, high, missing)


def _is_smooth(curve: NumberEffect) -> bool:
    """Return whether neighbouring values have similar effects, as those of a quantity do and ids do not."""
    return len(curve.mean) > _FEW_POINTS and np.diff(curve.mean).var() < curve.mean.var()


def _value_effects(keys: Array, texts: list[str], parts: Array) -> list[ValueEffect]:
    """Return the values with the highest and the lowest mean parts, in descending order."""
    distinct, first_row, codes, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    means = np.bincount(codes, parts) / counts
    least_rows = min(_LEAST_ROWS, np.sort(counts)[-2 * _VALUES_EACH_WAY :][0])
    order = [code for code in np.argsort(-means).tolist() if counts[code] >= least_rows]
    return [
        ValueEffect(
            "(missing)" if distinct[code] == MISSING_KEY else texts[first_row[code]].strip(),
            int(counts[code]),
            float(means[code]),
        )
        for code in dict.fromkeys(order[:_VALUES_EACH_WAY] + order[-_VALUES_EACH_WAY:])
    ]

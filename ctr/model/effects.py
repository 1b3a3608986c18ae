"""What a model's explanations of some real rows say about each leading column."""

from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.errors import DataError
from ctr.model.model import Model
from ctr.readers import Source
from ctr.readers.inference.names import named_as_quantity

MOST_ROWS, _MOST_CELLS = 50_000, 5_000_000
_LEADING, _LEAST_SHARE = 6, 0.005
_POINTS, _FEW_NUMBERS = 24, 4
_VALUES_EACH_WAY, _LEAST_ROWS = 6, 20


@dataclass(frozen=True)
class NumberEffect:
    """At each of some values: the mean part, and its 10th and 90th percentiles."""

    value: Array
    mean: Array
    low: Array
    high: Array
    missing: float | None
    """The mean part of rows with no value."""


@dataclass(frozen=True)
class ValueEffect:
    value: str
    rows: int
    mean: float


@dataclass(frozen=True)
class Effects:
    rows: int
    importance: dict[str, float]
    numbers: dict[str, NumberEffect]
    categories: dict[str, list[ValueEffect]]
    """From the value that raises the score most to that which lowers it most."""


def effects(model: Model, source: Source) -> Effects:
    """From the first rows of a source."""
    schema, explanation = model.schema, model.explanation()
    rows = _first_rows(model, source)
    parts = explanation.of(rows)[:, 2:]
    found = Effects(len(rows), explanation.importance(parts), {}, {})
    for name in (name for name, share in found.importance.items() if share >= _LEAST_SHARE):
        own, number = (
            parts[:, explanation.columns.index(name)],
            f"{name}:hour" if name in schema.names("time") else name,
        )
        values = rows.numbers[:, schema.number_names.index(number)] if number in schema.number_names else None
        curve = None if values is None else _number_effect(values, own)
        if curve and (name not in rows.text or named_as_quantity(name) or _is_smooth(curve)):
            if len(found.numbers) < _LEADING:
                found.numbers[name if number == name else f"{name}, hour in UTC"] = curve
        elif name in rows.text and len(found.categories) < _LEADING:
            found.categories[name] = _value_effects(
                rows.keys[:, schema.key_names.index(name)], rows.text[name], own
            )
    return found


def _first_rows(model: Model, source: Source) -> Rows:
    schema, parts = model.schema, list[Rows]()
    most = min(MOST_ROWS, max(_MOST_CELLS // len(schema.feature_names), 1000))
    for rows in model.watched(source.rows(schema, labelled=False, keep=schema.names("category", "integer"))):
        parts.append(rows)
        if sum(map(len, parts)) >= most:
            break
    if not parts:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return Rows.concat(parts).span(0, most)


def _number_effect(values: Array, parts: Array) -> NumberEffect | None:
    is_filled = np.isfinite(values)
    filled, own = values[is_filled].astype(np.float64), parts[is_filled]
    if not len(filled):
        return None
    distinct = np.unique(filled)
    ends = (
        distinct
        if len(distinct) <= _POINTS
        else np.quantile(filled, np.linspace(0, 1, _POINTS + 1)[1:], method="higher")
    )
    bins = np.unique(ends).searchsorted(filled)
    points = [
        (np.median(filled[bins == at]), own[bins == at].mean(), *np.percentile(own[bins == at], (10, 90)))
        for at in np.unique(bins)
    ]
    value, mean, low, high = np.array(points).T
    return NumberEffect(value, mean, low, high, None if is_filled.all() else float(parts[~is_filled].mean()))


def _is_smooth(curve: NumberEffect) -> bool:
    """Whether whole numbers act as a quantity, whose neighbouring values are alike."""
    return len(curve.mean) > _FEW_NUMBERS and np.diff(curve.mean).var() < curve.mean.var()


def _value_effects(keys: Array, texts: Array, parts: Array) -> list[ValueEffect]:
    distinct, first, codes, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    means = np.bincount(codes, parts) / counts
    least = min(_LEAST_ROWS, np.sort(counts)[-2 * _VALUES_EACH_WAY :][0])
    order = [at for at in np.argsort(-means).tolist() if counts[at] >= least]
    return [
        ValueEffect(
            "(missing)" if distinct[at] == MISSING_KEY else texts[first[at]].strip(),
            int(counts[at]),
            float(means[at]),
        )
        for at in dict.fromkeys(order[:_VALUES_EACH_WAY] + order[-_VALUES_EACH_WAY:])
    ]

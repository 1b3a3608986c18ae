"""Checks the columns given to an evaluation. Arrays that are already fit for use are not copied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.errors import DataError, suggest

MISSING = "(missing)"
NOT_PROBABILITIES = (
    "; scores must be probabilities, not logits or percentages, "
    "unless `metric` names only such as auc, which need just an order"
)


@dataclass(frozen=True)
class Coded:
    """A column as one small integer a row: a position in `names`, or -1 where the value is missing."""

    codes: np.ndarray
    names: Sequence[Any]


def column(data: Any, given: Any, role: str) -> tuple[Any, str]:
    """The values that `given` holds or names, and what to call them."""
    if not isinstance(given, str):
        name = getattr(given, "name", None)
        return given, name if isinstance(name, str) and name else role
    if data is None:
        raise DataError(f"{role}: {given!r} names a column, so pass the frame as data=")
    known = list(getattr(data, "column_names", None) or getattr(data, "columns", data))
    if given not in known:
        raise DataError(f"{role}: no column {given!r}; {suggest(given, map(str, known))}")
    return data[given], given


def labels(values: Any, name: str = "labels") -> np.ndarray:
    array = _vector(values, name, None)
    if array.dtype == bool:
        return array
    meant = array
    if array.dtype.kind not in "iuf":
        from ctr.readers.values.cells import Cells

        words = coded(array, name, len(array))
        meant = Cells.of([*map(str, words.names), ""]).numbers().single[:, 0][words.codes]
    positive, zero, minus = meant == 1, meant == 0, meant == -1
    _refuse(~(positive | zero | minus), array, name, "is not a label; use 0/1, -1/1, true/false or yes/no")
    if zero.any():
        _refuse(minus, array, name, "stands among labels of 0; use 0/1 or -1/1, and drop unlabelled rows")
    return positive


def numbers(
    values: Any, name: str, rows: int | None, low: float = -math.inf, high: float = math.inf, hint: str = ""
) -> np.ndarray:
    """Finite float32 or float64 numbers from `low` to `high`."""
    given = array = _vector(values, name, rows)
    if array.dtype.kind not in "biuf":
        import pandas as pd

        array = pd.to_numeric(pd.Series(array, dtype=object), errors="coerce").to_numpy(float)
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float64)
    _refuse(~np.isfinite(array), given, name, "is not a finite number; fix or drop these rows")
    _refuse(array < low, given, name, f"is below {low:g}{hint}")
    _refuse(array > high, given, name, f"is above {high:g}{hint}")
    return array


def probabilities(values: Any, name: str, rows: int | None = None) -> np.ndarray:
    return numbers(values, name, rows, 0, 1, NOT_PROBABILITIES)


def weights(values: Any, rows: int, name: str = "weight") -> np.ndarray | None:
    if values is None:
        return None
    array = numbers(values, name, rows, 0, 1e30)
    if not array.any():
        raise DataError(f"{name}: every weight is 0, so there is nothing to evaluate")
    return array


def coded(values: Any, name: str, rows: int) -> Coded:
    if isinstance(values, Coded):
        codes = _vector(values.codes, name, rows)
        if codes.dtype.kind not in "iu":
            raise DataError(f"{name}: codes must be integers, not {codes.dtype}")
        _refuse((codes < -1) | (codes >= len(values.names)), codes, name, "is a code that has no name")
        return Coded(codes if np.can_cast(codes.dtype, np.int64) else codes.astype(np.int64), values.names)
    import pandas as pd

    # Through pandas or Arrow, a column of long integers with gaps keeps its digits.
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if hasattr(values, "null_count"):
        values = pd.Series(pd.arrays.ArrowExtensionArray(values))
    elif isinstance(values, list | tuple):
        values = pd.Series(values, dtype=object)
    elif not isinstance(values, pd.Series):
        values = _vector(values, name, rows)
    try:
        codes, names = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"{name}: each row must hold one value, not a list") from error
    return Coded(_vector(codes, name, rows).astype(np.min_scalar_type(-len(names) - 1)), names)


def identities(values: Any, name: str, rows: int) -> np.ndarray:
    """Codes from 0 for groups or clusters. A row with no value shares its code with no other."""
    found = coded(values, name, rows)
    missing = np.flatnonzero(found.codes < 0)
    if not len(missing):
        return found.codes
    codes = found.codes.astype(np.int64)
    codes[missing] = len(found.names) + np.arange(len(missing))
    return codes


def without_gaps(codes: np.ndarray) -> np.ndarray:
    used = np.bincount(codes) > 0
    return codes if used.all() else (np.cumsum(used) - 1).astype(codes.dtype)[codes]


def seconds(values: Any, name: str, rows: int) -> np.ndarray:
    """Epoch seconds, NaN where missing, from datetimes or any spelling that a file may use."""
    if getattr(getattr(values, "dtype", None), "tz", None):
        values = np.asarray(values, "datetime64[us]")  # in UTC, rather than as an object a row
    array = _vector(values, name, rows)
    if array.dtype.kind == "M":
        return (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    from ctr.readers.values.cells import Cells
    from ctr.readers.values.times import find_clock, read_times

    if array.dtype.kind in "iuf":
        clock, _ = find_clock(name, array[:: rows // 10_000 + 1].astype(np.float64))
        if clock in ("epoch", "elapsed") and not (np.abs(array) >= 1e10).any():
            return array.astype(np.float64, copy=False)
    distinct = coded(array, name, rows)
    cells = Cells.of([*map(str, distinct.names), ""])
    readings = read_times(cells, find_clock(name, cells.numbers().double[:, 0])[0])
    times = readings.seconds(readings.order())
    fault = "is no time, or could have its day or month first; write it as 2024-01-31 12:00"
    _refuse((readings.filled & np.isnan(times))[distinct.codes], array, name, fault)
    return times[distinct.codes]


def _vector(values: Any, name: str, rows: int | None) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        hint = "; from predict_proba, pass [:, 1]" if array.shape[1:] == (2,) else ""
        raise DataError(f"{name}: expected one value a row, but the shape is {array.shape}{hint}")
    if rows is not None and len(array) != rows:
        raise DataError(f"{name}: {len(array):,} values for {rows:,} labels")
    if not len(array):
        raise DataError("there are no rows to evaluate")
    return array


def _refuse(bad: np.ndarray, values: np.ndarray, name: str, fault: str) -> None:
    if count := np.count_nonzero(bad):
        row = int(np.argmax(bad))
        value = repr(str(values[row])[:40]) if isinstance(values[row], str) else str(values[row])[:40]
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        raise DataError(f"{name}, row {row + 1:,}{others}: {value} {fault}")

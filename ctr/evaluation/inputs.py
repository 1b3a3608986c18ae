"""Checks the columns given to an evaluation, and converts them to numpy arrays.

In these functions, `name` is what an error calls the column, and `rows` is the length that it must have, or
None for any length. A bad value raises `DataError`. Arrays that need no conversion are not copied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.errors import DataError, suggest

MISSING = "(missing)"
"""The name of the slice of rows that have no value."""
NOT_PROBABILITIES = (
    "; scores must be probabilities, not logits or percentages, "
    "unless `metric` names only such as auc, which need just an order"
)
# These options are checked for arrays, and also before a file is read.
EVERY_NEEDS_TIME = "`every` needs a time column: give `time`"
K_NEEDS_GROUP = "`k` is the depth of NDCG, which needs a group: give `group`"
NOT_WITH_IMPRESSIONS = "`weight` and `group` need a row for each impression, not counts of `impressions`"


@dataclass(frozen=True)
class Coded:
    """A categorical column stored as integer codes, which `evaluate` takes for `by`, `group` and `unit`.

    Attributes:
        codes: For each row, a position in `names`, or -1 if the value is missing.
        names: The distinct values of the column.
    """

    codes: np.ndarray
    names: Sequence[Any]


def table(data: Any) -> Any:
    """Return data in which columns can be looked up. A lazy frame or an Arrow stream is read to its end."""
    if hasattr(data, "collect_schema"):  # polars
        return data.lazy().collect()
    if hasattr(data, "iloc") or not hasattr(data, "__arrow_c_stream__"):
        return data
    import pyarrow as pa

    from ctr.readers.formats.columnar import without_views

    try:
        rows = pa.RecordBatchReader.from_stream(data).read_all()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"data: its rows cannot be read: {error}") from error
    return rows.cast(pa.schema([field.with_type(without_views(field.type)) for field in rows.schema]))


def column(data: Any, given: Any, role: str) -> tuple[Any, str]:
    """Return a column's values and name. `given` is either the values, or a name to look up in `data`.

    Values that have no name are called `role`.
    """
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
    """Return labels of 0/1, -1/1, true/false or yes/no as booleans."""
    array = _vector(values, name, None)
    if array.dtype == bool:
        return array
    numeric = array
    if array.dtype.kind not in "iuf":
        from ctr.readers.values.cells import Cells

        words = coded(array, name, len(array))
        # The code of a missing value, -1, selects the empty cell at the end.
        numeric = Cells.of([*map(str, words.names), ""]).numbers().single[:, 0][words.codes]
    is_one = numeric == 1
    is_zero = numeric == 0
    is_minus_one = numeric == -1
    fault = "is not a label; use 0/1, -1/1, true/false or yes/no"
    _refuse(~(is_one | is_zero | is_minus_one), array, name, fault)
    if is_zero.any():
        fault = "stands among labels of 0; use 0/1 or -1/1, and drop unlabelled rows"
        _refuse(is_minus_one, array, name, fault)
    return is_one


def numbers(
    values: Any, name: str, rows: int | None, low: float = -math.inf, high: float = math.inf, hint: str = ""
) -> np.ndarray:
    """Return finite numbers from `low` to `high`, as float32 or float64.

    `hint` is appended to the message about a number that is out of range.
    """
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
    """Return numbers from 0 to 1."""
    return numbers(values, name, rows, low=0, high=1, hint=NOT_PROBABILITIES)


def weights(values: Any, rows: int, name: str = "weight") -> np.ndarray | None:
    """Return non-negative weights that are not all 0, or None if `values` is None."""
    if values is None:
        return None
    array = numbers(values, name, rows, low=0, high=1e30)
    if not array.any():
        raise DataError(f"{name}: every weight is 0, so there is nothing to evaluate")
    return array


def coded(values: Any, name: str, rows: int) -> Coded:
    """Return a categorical column as integer codes. A column that is already `Coded` is only checked."""
    if isinstance(values, Coded):
        codes = _vector(values.codes, name, rows)
        if codes.dtype.kind not in "iu":
            raise DataError(f"{name}: codes must be integers, not {codes.dtype}")
        _refuse((codes < -1) | (codes >= len(values.names)), codes, name, "is a code that has no name")
        return Coded(codes if np.can_cast(codes.dtype, np.int64) else codes.astype(np.int64), values.names)
    import pandas as pd

    # Avoid numpy here: it would turn long integers with missing values into floats, and lose digits.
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
    return Coded(narrowed(_vector(codes, name, rows), len(names)), names)


def narrowed(codes: np.ndarray, count: int) -> np.ndarray:
    """Return the codes of `count` distinct values in the smallest signed integer type that holds them."""
    return codes.astype(np.min_scalar_type(-count - 1))


def id_codes(values: Any, name: str, rows: int) -> np.ndarray:
    """Return group or cluster ids as codes from 0. Each row with a missing id gets a new code."""
    ids = coded(values, name, rows)
    missing = np.flatnonzero(ids.codes < 0)
    if not len(missing):
        return ids.codes
    codes = ids.codes.astype(np.int64)
    codes[missing] = len(ids.names) + np.arange(len(missing))
    return codes


def without_gaps(codes: np.ndarray) -> np.ndarray:
    """Return codes renumbered, in the same order, so that every code up to the highest is used."""
    used = np.bincount(codes) > 0
    return codes if used.all() else (np.cumsum(used) - 1).astype(codes.dtype)[codes]


def seconds(values: Any, name: str, rows: int) -> np.ndarray:
    """Return times as epoch seconds, NaN where missing, from datetimes or any format that a file may use."""
    if getattr(getattr(values, "dtype", None), "tz", None):
        values = np.asarray(values, "datetime64[us]")  # converts to UTC, and avoids one object for each row
    array = _vector(values, name, rows)
    if array.dtype.kind == "M":
        return (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    from ctr.readers.inference.clocks import find_clock
    from ctr.readers.values.cells import Cells
    from ctr.readers.values.times import read_times

    if array.dtype.kind in "iuf":
        clock, _ = find_clock(name, array[:: rows // 10_000 + 1].astype(np.float64))
        if clock in ("epoch", "elapsed") and not (np.abs(array) >= 1e10).any():  # already in seconds
            return array.astype(np.float64, copy=False)
    # Each distinct value is parsed once. The code of a missing value, -1, selects the empty cell at the end.
    distinct = coded(array, name, rows)
    cells = Cells.of([*map(str, distinct.names), ""])
    clock, _ = find_clock(name, cells.numbers().double[:, 0])
    readings = read_times(cells, clock)
    times = readings.seconds(readings.order())
    fault = "is no time, or could have its day or month first; write it as 2024-01-31 12:00"
    _refuse((readings.filled & np.isnan(times))[distinct.codes], array, name, fault)
    return times[distinct.codes]


def _vector(values: Any, name: str, rows: int | None) -> np.ndarray:
    """Return the values as a one-dimensional array that is not empty."""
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


def _refuse(is_bad: np.ndarray, values: np.ndarray, name: str, fault: str) -> None:
    """Raise an error that quotes the first bad value, if there is one."""
    if count := np.count_nonzero(is_bad):
        row = int(np.argmax(is_bad))
        value = str(values[row])[:40]
        if isinstance(values[row], str):
            value = repr(value)
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        raise DataError(f"{name}, row {row + 1:,}{others}: {value} {fault}")

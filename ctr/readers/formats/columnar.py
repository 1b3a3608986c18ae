"""Reads Parquet files, frames and arrays column by column, through Arrow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ctr.dataset.rows import KEY, NUMBER, Array, offsets_of
from ctr.errors import DamagedFileError, DataError
from ctr.readers.io.files import File
from ctr.readers.parts import Header, InputPart, ParsedBlock, Piece, block_rows, column_names, even_slices
from ctr.readers.values.cells import (
    CODE,
    EMPTY,
    FRACTION,
    POSITION,
    WHOLE,
    Cells,
    CellTable,
    ParsedNumbers,
    padded,
)
from ctr.readers.values.lists import ITEM, LIST
from ctr.readers.values.python_values import cell_text, cell_texts
from ctr.schema import Schema

_TEXT = pa.large_string()
# Arrow reads Parquet's INTERVAL as bare bytes: the months, days and milliseconds, in 32 bits each.
_PARQUET_INTERVAL = pa.opaque(pa.binary(12), "INTERVAL", "Parquet")
# Up to this many rows, the calls for each column cost more than the work on its cells.
_FEW_ROWS = 256
# The ids of the common types that have no parameters, so that two columns of one id can be joined.
_SIMPLE_TYPES = frozenset(
    kind.id for kind in (_TEXT, pa.string(), pa.int64(), pa.int32(), pa.float64(), pa.float32(), pa.bool_())
)
# Roughly what an item of a list costs once it has been written as text.
_BYTES_PER_ITEM = 8


class ArrowTable(CellTable):
    """A table of Arrow columns. `fetch` is called with a column's position when that is first read."""

    def __init__(self, rows: int, fetch: Callable[[int], Any], raw_durations: bool = False) -> None:
        self.rows = rows
        stored = cache(lambda position: plain(fetch(int(position))))
        self._stored = stored
        self.array = stored if raw_durations else cache(lambda position: _durations_as_text(stored(position)))

    def __len__(self) -> int:
        return self.rows

    def take(self, rows: Array) -> "ArrowTable":
        return ArrowTable(len(rows), lambda position: self.array(position).take(rows))

    def with_raw_durations(self) -> "ArrowTable":
        return ArrowTable(self.rows, self._stored, raw_durations=True)

    def number_lists(self, position: int) -> tuple[Array, Array] | None:
        array = self.array(position)
        if not (_is_list(array.type) and types.is_floating(array.type.value_type)):
            return None
        return _list_offsets(array), array.flatten().to_numpy(zero_copy_only=False)

    def column(self, position: int) -> Cells:
        return _as_cells(self.array(position))

    def keys(self, columns: Array) -> Array:
        keys = np.empty((len(columns), self.rows), KEY)
        for indices, array in self._joined_by_type(columns):
            keys[indices] = _as_cells(array).keys().reshape(len(indices), self.rows)
        return np.ascontiguousarray(keys.T)

    def numbers(self, columns: Array) -> ParsedNumbers:
        double = np.empty((len(columns), self.rows))
        form = np.empty(double.shape, np.uint8)
        for indices, array in self._joined_by_type(columns):
            shape = len(indices), self.rows
            if types.is_integer(array.type) or types.is_floating(array.type):
                values = array.to_numpy(zero_copy_only=False).reshape(shape) + 0.0  # also turns -0 into 0
                double[indices] = values
                whole = np.isfinite(values) & (values == np.floor(values))
                form[indices] = np.where(whole, WHOLE, np.where(np.isnan(values), EMPTY, FRACTION))
            else:
                parsed = _as_cells(array).numbers()
                double[indices] = parsed.double.reshape(shape)
                form[indices] = parsed.form.reshape(shape)
        with np.errstate(over="ignore"):
            single = np.ascontiguousarray(double.T, NUMBER)
        return ParsedNumbers(single, double.T, form.T, bool((form > CODE).any()))

    def _joined_by_type(self, columns: Array) -> Iterator[tuple[list[int], Any]]:
        """Yield indices into `columns`, and those columns end to end in one array.

        Short columns of one type are joined, because each call of Arrow costs as much as hundreds of cells.
        """
        arrays = [self.array(position) for position in columns.tolist()]
        groups: dict[object, list[int]] = {}
        for index, array in enumerate(arrays):
            groups.setdefault(array.type.id if self._is_worth_joining(array) else (index,), []).append(index)
        for indices in groups.values():
            is_alone = len(indices) == 1
            yield indices, arrays[indices[0]] if is_alone else pa.concat_arrays([arrays[i] for i in indices])

    def _is_worth_joining(self, array: Any) -> bool:
        return self.rows <= _FEW_ROWS and array.type.id in _SIMPLE_TYPES


def _as_cells(array: Any) -> Cells:
    """Return an Arrow array as a column of text."""
    array = as_text(array).fill_null("")
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    if bounds[-1] - bounds[0] > np.iinfo(POSITION).max:
        raise DataError(f"{len(array):,} cells hold over 2 GB of text")
    text = padded(memoryview(data or b"")[bounds[0] : bounds[-1]])
    bounds = (bounds - bounds[0]).astype(POSITION)[:, None]
    return Cells(text, bounds[:-1], bounds[1:])


def plain(array: Any) -> Any:
    """Return an Arrow array in one chunk, with no dictionary encoding and no views."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if array.type.id in _SIMPLE_TYPES:
        return array
    if types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    kind = without_views(array.type)
    return array if kind == array.type else array.cast(kind)


def without_views(kind: Any) -> Any:
    """Return an Arrow type with ordinary strings in place of views, which many of Arrow's kernels refuse."""
    if types.is_string_view(kind):
        return _TEXT
    if types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(without_views(kind.key_type), without_views(kind.item_type))
    if _is_list(kind) and (items := without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(items)
    return kind


def _durations_as_text(array: Any) -> Any:
    """Convert an array of durations, or of pandas' periods or intervals, to text. Return others unchanged.

    The numbers that Arrow stores for these mean nothing without the unit in the array's type.
    """
    if array.type.id in _SIMPLE_TYPES:
        return array
    if array.type in (pa.month_day_nano_interval(), _PARQUET_INTERVAL):
        array = _intervals_as_durations(array)
    kind = array.type
    if types.is_duration(kind):
        ticks = array.cast(pa.int64()).cast(_TEXT)
        return pc.binary_join_element_wise(ticks, pa.scalar(kind.unit, _TEXT), pa.scalar("", _TEXT))
    if getattr(kind, "extension_name", "").startswith("pandas."):
        missing = array.is_null().to_numpy(zero_copy_only=False)
        return pa.array(list(map(str, array.to_pandas())), _TEXT, mask=missing)
    return array


def _intervals_as_durations(array: Any) -> Any:
    """Convert SQL's intervals to durations. A month is 30 days, as it is when DuckDB compares intervals."""
    is_parquet = array.type == _PARQUET_INTERVAL
    layout = np.dtype("<u4,<u4,<u4" if is_parquet else "i4,i4,i8")
    values = np.frombuffer(array.buffers()[1] or b"", layout, len(array), array.offset * layout.itemsize)
    months, days, ticks = (values[name].astype(np.int64) for name in ("f0", "f1", "f2"))
    microseconds = (30 * months + days) * 86_400_000_000 + (ticks * 1000 if is_parquet else ticks // 1000)
    return pa.array(microseconds, pa.duration("us"), mask=array.is_null().to_numpy(zero_copy_only=False))


def _is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _list_offsets(array: Any) -> Array:
    return offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())


def as_text(array: Any) -> Any:
    """Convert an array to text as Python would write it, so that a frame and its CSV give the same keys."""
    kind = array.type
    if types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)
        wide = values.astype(np.float64)
        whole = (np.abs(wide) < 1e16) & (wide == np.floor(wide))
        text = pa.array(np.where(whole, wide, 0).astype(np.int64), mask=~whole).cast(_TEXT)
        others = ~whole & ~np.isnan(wide)
        distinct, inverse = np.unique(values[others], return_inverse=True)
        return pc.replace_with_mask(text, others, pa.array(map(str, distinct), _TEXT).take(inverse))
    if types.is_decimal(kind) and kind.scale > 6:
        # Arrow writes a decimal below a millionth with an exponent, even zero: 0E-9.
        text = array.cast(_TEXT)
        tiny = pc.match_substring(text, "E").fill_null(False)
        distinct = text.filter(tiny).dictionary_encode()
        in_full = pa.array([f"{Decimal(value):f}" for value in distinct.dictionary.to_pylist()], _TEXT)
        return pc.replace_with_mask(text, tiny, in_full.take(distinct.indices))
    if _is_list(kind):
        if not types.is_nested(kind.value_type):
            texts = as_text(plain(array.flatten())).fill_null("")
            items = pa.LargeListArray.from_arrays(_list_offsets(array), texts)
            joined = pc.binary_join(items, pa.scalar(ITEM, _TEXT))
            return pc.binary_join_element_wise(pa.scalar(LIST, _TEXT), joined, pa.scalar("", _TEXT))
    elif types.is_map(kind):
        return pa.array([cell_text(pairs and dict(pairs)) for pairs in array.to_pylist()], _TEXT)
    try:
        return array.cast(_TEXT)
    except pa.ArrowException:
        return pa.array(map(cell_text, array.to_pylist()), _TEXT)


def _to_arrow(values: Any) -> Any:
    """Convert a pandas column or a numpy vector. Python objects other than text are written out singly."""
    try:
        return pa.array(values, _TEXT if values.dtype == object else None, from_pandas=True)
    except (pa.ArrowException, UnicodeError, TypeError):
        return pa.array([text.encode(errors="replace") for text in cell_texts(values)], _TEXT)


def _lazy_block(rows: int, fetch: Callable[[int], Any], nbytes: int) -> ParsedBlock:
    return ParsedBlock(ArrowTable(rows, fetch), np.arange(rows), table_bytes=nbytes)


def parse_batch(batch: pa.RecordBatch) -> ParsedBlock:
    """Wrap an Arrow batch as a block."""
    return _lazy_block(len(batch), batch.column, batch.nbytes)


def cells_per_row(data: Any) -> float:
    """Estimate the cells and list items in a row of a frame, an Arrow table or batch, or an array."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        lists = (column for column in data.columns if _is_list(column.type))
        items = sum(pc.sum(pc.list_value_length(column)).as_py() or 0 for column in lists)
        return data.num_columns + items / max(len(data), 1)
    # Only Python objects can be lists, and a few rows of them are enough.
    few_rows = slice(None, None, len(data) // 16 + 1)
    if _is_pandas(data):
        may_be_lists = [dtype.kind == "O" and dtype.type is not str for dtype in data.dtypes]
        objects = data.iloc[few_rows, may_be_lists].to_numpy() if any(may_be_lists) else np.empty(0)
    else:
        objects = data[few_rows] if data.dtype == object else data[:0]
    items = sum(len(cell) for cell in objects.ravel() if isinstance(cell, list | tuple | np.ndarray))
    return data.shape[1] + items / max(len(objects), 1)


@dataclass
class InMemoryTable(InputPart):
    """A pandas frame, an Arrow table or a 2-D array."""

    data: Any
    first_row: int = 1
    name = "the data"

    def header(self, schema: Schema | None = None) -> Header:
        if isinstance(self.data, np.ndarray):
            return Header(tuple(f"x{position}" for position in range(self.data.shape[1])))
        names = self.data.schema.names if isinstance(self.data, pa.Table) else self.data.columns
        return Header(column_names(list(names)))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        step = block_rows(self._cells_per_row)
        items_per_row = self._cells_per_row - self.data.shape[1]
        for start in range(0, len(self.data), step):
            rows = self._slice(start, start + step) if step < len(self.data) else self.data
            is_short_frame = rows is self.data and _is_pandas(rows) and len(rows) <= _FEW_ROWS
            fetch = self._column_of_short_frame if is_short_frame else partial(_column_of, rows)
            nbytes = round(_BYTES_PER_ITEM * items_per_row * len(rows))
            yield Piece(partial(_lazy_block, len(rows), fetch, nbytes), self.first_row + start)

    def cut(self, count: int) -> list[InputPart]:
        return [
            InMemoryTable(self._slice(rows.start, rows.stop), self.first_row + rows.start)
            for rows in even_slices(len(self.data), count)
        ]

    @cached_property
    def _cells_per_row(self) -> float:
        return cells_per_row(self.data) if len(self.data) > 4 else self.data.shape[1]

    @cached_property
    def _simple_columns(self) -> dict[int, Array]:
        """A short frame's columns of numbers, text or objects, by position.

        Pandas gives all of these at once in the time that it takes to give a few columns singly.
        """
        dtypes = {
            position: object if dtype.type is str else dtype
            for position, dtype in enumerate(self.data.dtypes)
            if dtype.type is str or (isinstance(dtype, np.dtype) and dtype.kind in "biufO")
        }
        simple = self.data if len(dtypes) == self.data.shape[1] else self.data.iloc[:, list(dtypes)]
        columns = zip(dtypes.items(), simple.to_numpy(object).T, strict=True)
        return {position: cells.astype(dtype) for (position, dtype), cells in columns}

    def _column_of_short_frame(self, position: int) -> Any:
        values = self._simple_columns.get(position)
        return _column_of(self.data, position) if values is None else _to_arrow(values)

    def _slice(self, start: int, stop: int) -> Any:
        return (self.data.iloc if _is_pandas(self.data) else self.data)[start:stop]


def _is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc")


def _column_of(data: Any, position: int) -> Any:
    if isinstance(data, pa.Table):
        return data.column(position)
    return _to_arrow((data.iloc if _is_pandas(data) else data)[:, position])


@dataclass
class ParquetFile(InputPart):
    """A Parquet file. If `groups` is given, only those of its row groups."""

    file: File
    groups: range | None = None
    size: int | None = None
    first_row: int = 1

    def __post_init__(self) -> None:
        self.name = self.file.name
        if self.groups is None:
            self.size = self.file.size

    def header(self, schema: Schema | None = None) -> Header:
        with self._open() as parquet:
            return Header(column_names(parquet.schema_arrow.names))

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        with self._open() as parquet:
            groups = range(parquet.num_row_groups) if peek or self.groups is None else self.groups
            total = sum(parquet.metadata.row_group(group).num_rows for group in groups)
            size = self.size or 0
            done = 0
            for batch in _batches(parquet, groups):
                share = size * (done + len(batch)) // total - size * done // total
                yield Piece(partial(parse_batch, batch), self.first_row + done, share)
                done += len(batch)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows of the whole file, in order."""
        with self._open() as parquet:
            yield from _batches(parquet, range(parquet.num_row_groups))

    def cut(self, count: int) -> list[InputPart]:
        with self._open() as parquet:
            rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        if self.groups is not None or not sum(rows):
            return [self]
        bytes_per_row = (self.size or 0) / sum(rows)
        return [
            replace(
                self,
                groups=range(groups.start, groups.stop),
                first_row=1 + sum(rows[: groups.start]),
                size=round(bytes_per_row * sum(rows[groups])),
            )
            for groups in even_slices(len(rows), count)
        ]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow import parquet

        try:
            with self.file.open() as stream:
                opened = parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")
                if _has_unknown_pandas_types(opened.schema_arrow):
                    import pandas as pd

                    pa.array(pd.period_range("2000", periods=1))  # This registers pandas' types with Arrow.
                    opened = parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")
                yield opened
        except (OSError, pa.ArrowException) as error:
            raise DamagedFileError(f"it cannot be read as Parquet: {error}") from error


def _has_unknown_pandas_types(schema: pa.Schema) -> bool:
    return any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.") for field in schema
    )


def _batches(parquet: Any, groups: range) -> Iterator[pa.RecordBatch]:
    intervals = {column.path for column in parquet.schema if column.converted_type == "INTERVAL"}
    # Ask for one row group at a time, because Arrow reads ahead through all the groups that it is given.
    for group in groups:
        metadata = parquet.metadata.row_group(group)
        cells = sum(metadata.column(column).num_values for column in range(metadata.num_columns))
        batch_rows = block_rows(cells / max(metadata.num_rows, 1))
        for batch in parquet.iter_batches(batch_rows, [group], use_threads=False):
            yield _with_interval_types(batch, intervals) if intervals else batch


def _with_interval_types(batch: pa.RecordBatch, intervals: set[str]) -> pa.RecordBatch:
    columns = [
        _PARQUET_INTERVAL.wrap_array(column) if name in intervals else column
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    ]
    return pa.record_batch(columns, batch.schema.names)

"""Writes predictions as CSV."""

import csv
import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

import msgspec
import numpy as np

from ctr._core.output import StrPath, atomic_write
from ctr.dataset.rows import Array
from ctr.errors import SettingError

# Text that a spreadsheet would run as a formula. It does not match ids that merely begin with a sign or @,
# as base64 ones may, so that those are echoed exactly.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def write_predictions(path: StrPath | None, header: Sequence[str], chunks: Iterable[Sequence[Array]]) -> None:
    """Write chunks of columns as CSV, atomically to `path` or else to stdout. Numbers keep every digit."""
    if len(set(header)) < len(header):
        raise SettingError(f"the output's columns would share a name: {', '.join(header)}")
    escaped = 0

    def escape_formulas(values: Sequence[object]) -> Sequence[object]:
        nonlocal escaped
        formulas = {value for value in values if isinstance(value, str) and _FORMULA.match(value)}
        escaped += len(formulas)
        return [f"'{value}" if value in formulas else value for value in values] if formulas else values

    def cells(column: Array) -> Sequence[object]:
        return escape_formulas(column.tolist()) if column.dtype == object else column.tolist()

    with atomic_write(path) if path else nullcontext(sys.stdout.buffer) as file:
        # The header waits for the first chunk, so that input that fails at once prints nothing.
        pending: list[Sequence[object]] = [escape_formulas(header)]
        for columns in chunks:
            if len(columns[0]) and all(map(_is_finite_float64, columns)):
                file.write(_as_csv(pending) + _numbers_as_csv(np.column_stack(columns)))
            else:
                file.write(_as_csv([*pending, *zip(*map(cells, columns), strict=True)]))
            pending = []
        file.write(_as_csv(pending))
        file.flush()
    if escaped:
        logging.getLogger("ctr").warning(
            "Text that a spreadsheet would run as a formula was written after a '."
        )


def numbered(chunks: Iterable[Sequence[Array]], first: int) -> Iterator[Sequence[Array]]:
    """Yield the chunks with a column of row numbers in front, counting from `first`."""
    for columns in chunks:
        yield [np.arange(first, first + len(columns[0])), *columns]
        first += len(columns[0])


def _is_finite_float64(column: Array) -> bool:
    return column.dtype == np.float64 and bool(np.isfinite(column).all())


def _numbers_as_csv(table: Array) -> bytes:
    """Format a table of finite floats as CSV, by way of JSON: msgspec is ten times as fast as `csv`."""
    width = table.shape[1]
    # Encode one flat list and drop its "[". Then each row's last comma, and the "]", become newlines.
    text = np.frombuffer(bytearray(msgspec.json.encode(table.ravel().tolist())), np.uint8)[1:]
    commas = np.flatnonzero(text == ord(","))
    text[commas[width - 1 :: width]] = ord("\n")
    text[-1] = ord("\n")
    return text.tobytes()


def _as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")

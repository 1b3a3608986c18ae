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

# What a spreadsheet would run. Ids that merely begin with a sign or @, as base64 ones do, stay exact.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def write_predictions(path: StrPath | None, header: Sequence[str], chunks: Iterable[Sequence[Array]]) -> None:
    """Write chunks of columns to a file, whole or not at all, or to stdout. Numbers keep every digit."""
    if len(set(header)) < len(header):
        raise SettingError(f"the output's columns would share a name: {', '.join(header)}")
    defused = 0

    def cells(values: Sequence[object]) -> Sequence[object]:
        nonlocal defused
        formulas = {value for value in values if isinstance(value, str) and _FORMULA.match(value)}
        defused += len(formulas)
        return [f"'{value}" if value in formulas else value for value in values] if formulas else values

    with atomic_write(path) if path else nullcontext(sys.stdout.buffer) as file:
        # The header waits for the first chunk, so that input that fails at once prints nothing.
        pending: list[Sequence[object]] = [cells(header)]
        for columns in chunks:
            if len(columns[0]) and all(
                each.dtype == np.float64 and np.isfinite(each).all() for each in columns
            ):
                file.write(_as_csv(pending) + _numbers_as_csv(np.column_stack(columns)))
            else:
                listed = (cells(each.tolist()) if each.dtype == object else each.tolist() for each in columns)
                file.write(_as_csv([*pending, *zip(*listed, strict=True)]))
            pending = []
        file.write(_as_csv(pending))
        file.flush()
    if defused:
        logging.getLogger("ctr").warning(
            "Text that a spreadsheet would run as a formula was written after a '."
        )


def numbered(chunks: Iterable[Sequence[Array]], first: int) -> Iterator[Sequence[Array]]:
    """The same chunks, after a column of row numbers."""
    for columns in chunks:
        yield [np.arange(first, first + len(columns[0])), *columns]
        first += len(columns[0])


def _numbers_as_csv(table: Array) -> bytes:
    """JSON's numbers are CSV's too, and msgspec writes them ten times as fast as `csv` does."""
    text = np.frombuffer(bytearray(msgspec.json.encode(table.ravel().tolist())), np.uint8)[1:]
    text[np.flatnonzero(text == ord(","))[table.shape[1] - 1 :: table.shape[1]]] = text[-1] = ord("\n")
    return text.tobytes()


def _as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")

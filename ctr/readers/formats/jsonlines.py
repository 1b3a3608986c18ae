"""Reads JSON Lines.

A kernel splits the lines that are *flat*: objects with known keys, no escapes and no nested values. Any
other line is decoded by the `json` module.

In the kernels, `at` is the position of the next byte to read, and `U(i)` is an unsigned index. The bytes are
9 tab, 13 carriage return, 32 space, 43 `+`, 45 `-`, 46 `.`, 48 to 57 the digits, 101 `e` and 110 `n`.
`byte | 32` puts a letter in lower case.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import load_word, lowest_bit, match64
from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import count_lines
from ctr.readers.parts import BadRow, Header, ParsedBlock
from ctr.readers.values.cells import PADDING, POSITION, Cells, padded
from ctr.readers.values.python_values import cell_text
from ctr.schema import Schema

U = np.uint64
_NEWLINE, _QUOTE, _COMMA, _COLON, _BACKSLASH, _OPEN, _CLOSE = b'\n",:\\{}'
_NULL, _TRUE, _FALSE = (U(int.from_bytes(word, "little")) for word in (b"null", b"true", b"false"))


@Number.register
class _Numeral(str):
    """A JSON number, kept as it was written so that no digit of a long id is lost."""


def _dict_of_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = {name.strip(): value for name, value in pairs}
    if len(record) < len(pairs):
        raise DataError("a key is repeated")
    return record


DECODER = json.JSONDecoder(parse_float=_Numeral, parse_int=_Numeral, object_pairs_hook=_dict_of_unique_keys)


def _decode(line: bytes) -> dict[str, object]:
    try:
        record = DECODER.decode(line.decode(errors="replace"))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise DataError(f"it is not JSON: {reason} at character {error.pos + 1}") from None
    except RecursionError:
        raise DataError(f"a value is nested deeper than the limit of {limits.NESTING}") from None
    if not isinstance(record, dict):
        raise DataError("it is not a JSON object")
    return record


@dataclass(frozen=True)
class JsonLinesFormat:
    """One JSON object on each line. See `TextFormat` for the members that all formats share."""

    names: tuple[str, ...]
    """The keys of the first lines."""
    header_bytes: int = 0
    separator = -1

    @staticmethod
    def detect(lines: list[bytes]) -> "JsonLinesFormat":
        """Collect the keys of the first lines, passing over those that are not valid."""
        names: dict[str, object] = {}
        for line in lines:
            with suppress(DataError):
                names |= _decode(line)
        return JsonLinesFormat(tuple(names))

    def header(self, schema: Schema | None) -> Header:
        return Header(self.names, open=True)

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        cells, spans, flat = _split(text, header.names)
        block = ParsedBlock(cells, spans[:, 0], text=text)
        width = len(header.names)
        texts: list[str] = []
        known = set(header.names)
        for first, last in spans[~flat].tolist():
            try:
                record = _decode(text[first:last].tobytes())
                texts += [cell_text(record.get(name)) for name in header.names]
            except DataError as error:
                block.bad_rows.append(BadRow(first, str(error)))
                texts += [""] * width
            else:
                if not known.issuperset(record):
                    block.unknown_columns |= {name: None for name in record if name not in known}
        if texts:
            block.table = cells.with_rows(np.flatnonzero(~flat), Cells.of(texts, width))
        return block


class SplitObjects(NamedTuple):
    """JSON objects as a table, whose columns are the keys of the first object."""

    keys: tuple[str, ...]
    cells: Cells
    is_complete: Array
    """Marks the objects that are flat and have exactly these keys. The cells of the others mean nothing."""


class JsonObjects(Sequence[Any]):
    """A sequence of valid JSON values that are held as text, and decoded only when they are indexed.

    Flat objects that have the same keys as the first can be read through `table` with no decoding.
    """

    def __init__(self, texts: Sequence[Any]) -> None:
        self._texts = texts
        self._decoded: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._decoded:
            self._decoded[index] = DECODER.decode(str(self._texts[index], "utf-8"))
        return self._decoded[index]

    @cached_property
    def table(self) -> SplitObjects:
        """The objects split into cells, one row for each."""
        names = tuple(self[0]) if isinstance(self[0], dict) else ()
        if not names:
            return SplitObjects((), Cells.of([""] * len(self)), np.zeros(len(self), bool))
        # Put each value on a line of its own. Valid JSON holds no NUL.
        lines = b"\0".join(self._texts).replace(b"\n", b" ").replace(b"\0", b"\n")
        cells, _, flat = _split(padded(lines + b"\n"), names)
        return SplitObjects(names, cells, flat & cells.end.all(axis=1))


def _split(text: Array, keys: tuple[str, ...]) -> tuple[Cells, Array, Array]:
    """Return the cells of each line that is not blank, the line's start and end, and whether it is flat.

    The cells of a line that is not flat mean nothing. The cell of an absent key starts and ends at 0.
    """
    size = len(text) - PADDING
    names = Cells.of(list(keys))
    lines = count_lines(text, size)
    start, end = np.zeros((2, lines, len(keys)), POSITION)
    spans = np.empty((lines, 2), np.int64)
    flat = np.empty(lines, np.bool_)
    rows = _split_objects(text, size, names.text, names.start, names.end, start, end, spans, flat)
    return Cells(text, start[:rows], end[:rows]), spans[:rows], flat[:rows]


@inline
def _after_spaces(text: Array, at: int) -> int:
    while text[U(at)] == 32 or text[U(at)] == 9 or text[U(at)] == 13:
        at += 1
    return at


@inline
def _string_end(text: Array, at: int) -> int:
    """Return the position of a string's closing quote, or of an escape or control character before it."""
    while text[U(at)] >= 32 and text[U(at)] != _QUOTE and text[U(at)] != _BACKSLASH:
        at += 1
    return at


@inline
def _digits_end(text: Array, at: int) -> int:
    while 48 <= text[U(at)] <= 57:
        at += 1
    return at


@inline
def _scalar_end(text: Array, first: int) -> int:
    """Return the end of the number, true, false or null that starts at `first`; `first` if none does."""
    word = load_word(text, first)
    digits = first + (text[U(first)] == 45)
    at = digits + 1 if text[U(digits)] == 48 else _digits_end(text, digits)
    if at == digits:
        short = word & U(0xFFFFFFFF)
        at = first + (4 if short in (_NULL, _TRUE) else 5 if word & U(0xFFFFFFFFFF) == _FALSE else 0)
    else:
        if text[U(at)] == 46 and 48 <= text[U(at + 1)] <= 57:
            at = _digits_end(text, at + 1)
        if text[U(at)] | 32 == 101:
            digits = at + 1 + (text[U(at + 1)] == 43 or text[U(at + 1)] == 45)
            at = _digits_end(text, digits) if 48 <= text[U(digits)] <= 57 else at
    return at


@kernel
def _split_objects(
    text: Array,
    size: int,
    names: Array,
    name_start: Array,
    name_end: Array,
    start: Array,
    end: Array,
    spans: Array,
    flat: Array,
) -> int:
    """Fill the arrays that `_split` returns, and return the number of rows."""
    at = row = 0
    width = len(name_start)
    while at < size:
        first = at
        while text[U(at)] <= 32 and text[U(at)] != _NEWLINE:
            at += 1
        if text[U(at)] == _NEWLINE:
            at += 1
            continue
        # Keys mostly come in one order, so the search for each starts after the last one found.
        column = 0
        misses_left = 8 * width + 2000  # After this many wrong guesses, the line is left to `json`.
        is_flat = False
        before_key = _OPEN
        while width and text[U(at)] == before_key:
            key = _after_spaces(text, at + 1) + 1
            if text[U(key - 1)] != _QUOTE:
                break
            at = _string_end(text, key)
            found = False
            tries = min(width, misses_left)
            while tries and not found:
                found = name_end[column, 0] - name_start[column, 0] == at - key
                offset = 0
                while found and offset < at - key:
                    found = text[U(key + offset)] == names[U(name_start[column, 0] + offset)]
                    offset += 1
                if not found:
                    column = (column + 1) % width
                    tries -= 1
                    misses_left -= 1
            if not found or text[U(at)] != _QUOTE or end[row, column]:
                break  # The key is unknown, has an escape, or is repeated.
            at = _after_spaces(text, at + 1)
            if text[U(at)] != _COLON:
                break
            value = _after_spaces(text, at + 1)
            quoted = text[U(value)] == _QUOTE
            at = _string_end(text, value + 1) if quoted else _scalar_end(text, value)
            if at == value or (quoted and text[U(at)] != _QUOTE):
                break
            start[row, column] = at if text[U(value)] == 110 else value + quoted  # null is an empty cell
            end[row, column] = at
            at = _after_spaces(text, at + quoted)
            before_key = _COMMA
            column = column + 1 if column + 1 < width else 0
            if text[U(at)] == _CLOSE:
                at = _after_spaces(text, at + 1)
                is_flat = text[U(at)] == _NEWLINE
                break
        while text[U(at)] != _NEWLINE:
            at += lowest_bit(match64(text, at, _NEWLINE))
        spans[row, 0], spans[row, 1] = first, at
        flat[row] = is_flat
        at += 1
        row += 1
    return row

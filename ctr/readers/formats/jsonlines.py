"""JSON Lines. A kernel splits flat objects; `json` takes any line with an escape, nesting or a surprise."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import load_word, lowest_bit, match64
from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import count_lines
from ctr.readers.parts import BadRow, Header, ParsedBlock
from ctr.readers.values.cells import PADDING, POSITION, Cells, padded
from ctr.readers.values.python_values import spell
from ctr.schema import Schema

U = np.uint64
_NEWLINE, _QUOTE, _COMMA, _COLON, _BACKSLASH, _OPEN, _CLOSE = b'\n",:\\{}'
_NULL, _TRUE, _FALSE = (U(int.from_bytes(word, "little")) for word in (b"null", b"true", b"false"))


@Number.register
class _Numeral(str):
    """A number as it was written, so that no digit of an id is lost."""


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = {name.strip(): value for name, value in pairs}
    if len(record) < len(pairs):
        raise DataError("a key is repeated")
    return record


DECODER = json.JSONDecoder(parse_float=_Numeral, parse_int=_Numeral, object_pairs_hook=_without_repeats)


def _decode(line: bytes) -> dict[str, object]:
    try:
        record = DECODER.decode(line.decode(errors="replace"))
    except json.JSONDecodeError as error:
        raise DataError(
            f"it is not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        ) from None
    except RecursionError:
        raise DataError(f"a value is nested deeper than the limit of {limits.NESTING}") from None
    if not isinstance(record, dict):
        raise DataError("it is not a JSON object")
    return record


@dataclass(frozen=True)
class JsonLines:
    names: tuple[str, ...]
    """The keys of the first lines."""
    skip: int = 0
    separator = -1

    @staticmethod
    def sniff(lines: list[bytes]) -> "JsonLines":
        names: dict[str, object] = {}
        for line in lines:
            with suppress(DataError):
                names |= _decode(line)
        return JsonLines(tuple(names))

    def header(self, schema: Schema | None) -> Header:
        return Header(self.names, open=True)

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        cells, spans, flat = _split(text, header.names)
        block, width = ParsedBlock(cells, spans[:, 0], text=text), len(header.names)
        texts: list[str] = []
        known = set(header.names)
        for first, last in spans[~flat].tolist():
            try:
                record = _decode(text[first:last].tobytes())
                texts += [spell(record.get(name)) for name in header.names]
            except DataError as error:
                block.faults.append(BadRow(first, str(error)))
                texts += [""] * width
            else:
                if not known.issuperset(record):
                    block.unknown |= {name: None for name in record if name not in known}
        if texts:
            block.table = cells.with_rows(np.flatnonzero(~flat), Cells.of(texts, width))
        return block


class JsonObjects(Sequence[Any]):
    """Valid JSON values, as text. Flat objects with the keys of the first need no decoding to be read."""

    def __init__(self, texts: Sequence[Any]) -> None:
        self._texts, self._decoded = texts, dict[int, Any]()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, at: Any) -> Any:
        if at not in self._decoded:
            self._decoded[at] = DECODER.decode(str(self._texts[at], "utf-8"))
        return self._decoded[at]

    @cached_property
    def table(self) -> tuple[tuple[str, ...], Cells, Array]:
        """The keys of the first; a row of cells for each; and whether that row is the whole of it."""
        names = tuple(self[0]) if isinstance(self[0], dict) else ()
        if not names:
            return (), Cells.of([""] * len(self)), np.zeros(len(self), bool)
        lines = b"\0".join(self._texts).replace(b"\n", b" ").replace(b"\0", b"\n")
        cells, _, flat = _split(padded(lines + b"\n"), names)
        return names, cells, flat & cells.end.all(axis=1)


def _split(text: Array, keys: tuple[str, ...]) -> tuple[Cells, Array, Array]:
    """The cells of each line, its span, and whether it is flat; if not, its cells mean nothing."""
    size, names = len(text) - PADDING, Cells.of(list(keys))
    lines = count_lines(text, size)
    start, end = np.zeros((2, lines, len(keys)), POSITION)
    spans, flat = np.empty((lines, 2), np.int64), np.empty(lines, np.bool_)
    rows = _split_objects(text, size, names.text, names.start, names.end, start, end, spans, flat)
    return Cells(text, start[:rows], end[:rows]), spans[:rows], flat[:rows]


@inline
def _after_spaces(text: Array, at: int) -> int:
    while text[U(at)] == 32 or text[U(at)] == 9 or text[U(at)] == 13:
        at += 1
    return at


@inline
def _string_end(text: Array, at: int) -> int:
    """The closing quote of a plain string, or whatever else cuts it short."""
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
    """The end of the longest number, true, false or null at `first`."""
    word, digits = load_word(text, first), first + (text[U(first)] == 45)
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
        column, patience, done, mark = 0, 8 * width + 2000, False, _OPEN
        while width and text[U(at)] == mark:
            key = _after_spaces(text, at + 1) + 1
            if text[U(key - 1)] != _QUOTE:
                break
            at = _string_end(text, key)
            found, tries = False, min(width, patience)
            while tries and not found:
                found = name_end[column, 0] - name_start[column, 0] == at - key
                offset = 0
                while found and offset < at - key:
                    found = text[U(key + offset)] == names[U(name_start[column, 0] + offset)]
                    offset += 1
                if not found:
                    column, tries, patience = (column + 1) % width, tries - 1, patience - 1
            if not found or text[U(at)] != _QUOTE or end[row, column]:
                break
            at = _after_spaces(text, at + 1)
            if text[U(at)] != _COLON:
                break
            value = _after_spaces(text, at + 1)
            quoted = text[U(value)] == _QUOTE
            at = _string_end(text, value + 1) if quoted else _scalar_end(text, value)
            if at == value or (quoted and text[U(at)] != _QUOTE):
                break
            start[row, column], end[row, column] = (at if text[U(value)] == 110 else value + quoted), at
            at, mark = _after_spaces(text, at + quoted), _COMMA
            column = column + 1 if column + 1 < width else 0
            if text[U(at)] == _CLOSE:
                at = _after_spaces(text, at + 1)
                done = text[U(at)] == _NEWLINE
                break
        while text[U(at)] != _NEWLINE:
            at += lowest_bit(match64(text, at, _NEWLINE))
        spans[row, 0], spans[row, 1], flat[row] = first, at, done
        at, row = at + 1, row + 1
    return row

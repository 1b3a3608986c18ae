"""Tables as delimited text: finding a file's separator, header and decimal mark, and parsing it."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import split
from ctr.readers.parts import POSITIONAL, BadRow, Header, ParsedBlock, check_width, column_names
from ctr.readers.values.cells import (
    AMBIGUOUS,
    COMMA,
    EMPTY,
    FRACTION,
    POINT,
    TEXT,
    UNKNOWN_MARK,
    Cells,
    padded,
)
from ctr.schema import ReadOptions, Schema

_DOUBLE_COLON, _STAND_IN = "::", "\x02"
_SEPARATORS = (*"\t,;|\x01", _DOUBLE_COLON, " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_TOP_RECORDS = 100
_DECIMAL_BYTES = 1 << 18
_MOST_TITLE_ROWS = 20
_SURE_DECIMAL_COMMA = re.compile(r"-?0,\d+|-\d+,\d+|\d+,0\d*")

Record = tuple[int, list[str]]  # where it ends, and its cells


@dataclass(frozen=True)
class Delimited:
    """The dialect of one file."""

    separator: int
    names: tuple[str, ...]
    positional: bool
    width: int
    decimal: int
    skip: int
    """The bytes that come before the first row."""
    is_doubled: bool = False
    """Whether two colons separate."""

    @staticmethod
    def sniff(head: bytes, options: ReadOptions, schema: Schema | None) -> "Delimited":
        separator = _chosen_separator(options.separator) or max(
            _SEPARATORS, key=lambda candidate: _fitness(head, candidate)
        )
        records = _top_records(head, separator)
        if not records:
            raise DataError("it is empty")
        check_width(max(_usual_width(records)[0], len(records[0][1])))
        known = {name.casefold() for name in (*options.names, *(schema.all_names if schema else ()))}
        top = _header_row(records, known)
        expected = options.names or (schema and schema.positions)
        if top is not None and expected and not _is_header(records[top:], known, doubt=False):
            top = None
        if top is None:
            width, skip = _usual_width(records)[0], 0
            names = tuple(POSITIONAL.format(number + 1) for number in range(width))
        else:
            names, below = column_names(records[top][1]), records[top + 1 :]
            width, skip = len(names), records[top][0]
            if len(below) > 1 and all(
                len(cells) == width + 1 and not cells[-1].strip() for _, cells in below
            ):
                width += 1  # Every row ends with a separator.
        if options.names:
            names = _given_names(options.names, len(names), schema)
        body, single = _with_one_byte(head[skip:], separator)
        mark = ord(options.decimal) if options.decimal else _decimal_mark(body, single, width)
        positional = top is None and not options.names
        return Delimited(ord(separator[0]), names, positional, width, mark, skip, separator == _DOUBLE_COLON)

    def header(self, schema: Schema | None) -> Header:
        if not schema:
            return Header(self.names, self.positional)
        names = self._by_position(schema) if self.positional else self.names
        features = set(map(str.casefold, schema.feature_names))
        return Header(names, self.positional, features_only=features.issuperset(map(str.casefold, names)))

    def _by_position(self, schema: Schema) -> tuple[str, ...]:
        """A model trained with no header also reads a table that lacks only the label."""
        trained = list(schema.positions)
        if not trained:
            return self.names
        if self.width == len(trained) - 1 and schema.label in trained:
            trained.remove(schema.label)
        if self.width != len(trained):
            raise DataError(f"it has no header and {self.width} columns, where the model has {len(trained)}")
        return tuple(trained)

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        start, end, origin, bad = self._split(text, header.features_only)
        faults = [
            BadRow(at, f"expected {self.width} cells, found {cells}" if cells else "a quote is not closed")
            for at, cells in bad.tolist()
        ]
        return ParsedBlock(Cells(text, start, end, self.decimal), origin, faults, text)

    def _split(self, text: Array, keep_empty: bool) -> tuple[Array, Array, Array, Array]:
        if not self.is_doubled:
            return split(text, self.separator, self.width, keep_empty)
        # Each colon of a pair separates, so that no byte moves, and every other cell is empty.
        stand_in = _STAND_IN.encode()
        text[:] = np.frombuffer(text.tobytes().replace(b"::", 2 * stand_in), np.uint8)
        start, end, origin, bad = split(text, ord(stand_in), 2 * self.width - 1, keep_empty)
        text[text == ord(stand_in)] = self.separator
        bad[:, 1] = (bad[:, 1] + 1) // 2
        return start[:, ::2].copy(), end[:, ::2].copy(), origin, bad


def _with_one_byte(text: bytes, separator: str) -> tuple[bytes, str]:
    """Text and its separator, which is made one byte long."""
    return (
        (text.replace(b"::", _STAND_IN.encode()), _STAND_IN)
        if separator == _DOUBLE_COLON
        else (text, separator)
    )


def _chosen_separator(given: str | None) -> str | None:
    separator = given and _SEPARATOR_NAMES.get(given.lower(), given)
    if separator and separator != _DOUBLE_COLON and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
        raise SettingError(f"`reading.separator` must be one ASCII character, '::' or 'tab', not {given!r}")
    return separator


def _top_records(head: bytes, separator: str) -> list[Record]:
    """The first records that are not blank, each as wide as it happens to be."""
    lines = list(islice(re.finditer(rb".*\n|.+", head), 10 * _TOP_RECORDS))
    texts = (
        _with_one_byte(line[0], separator)[0].decode(errors="replace").replace("\r", "") for line in lines
    )
    reader = csv.reader(texts, delimiter=_with_one_byte(b"", separator)[1], skipinitialspace=separator != " ")
    records: list[Record] = []
    while len(records) < _TOP_RECORDS and reader.line_num < len(lines):
        with suppress(csv.Error):  # A cell too long for this module says nothing about the dialect.
            if "".join(cells := next(reader)).strip():
                records.append((lines[reader.line_num - 1].end(), cells))
    return records


def _usual_width(records: list[Record]) -> tuple[int, float]:
    """The commonest number of cells, the larger in a tie, and the share of records that have it."""
    widths = Counter(len(cells) for _, cells in records)
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / len(records)


def _fitness(head: bytes, separator: str) -> tuple[bool, bool, bool, float, int]:
    records = _top_records(head, separator) if separator.encode() in head else []
    width, share = _usual_width(records) if records else (1, 0.0)
    if width == 1:
        # With nothing better, the comma stands, and the table has one column.
        return separator == ",", False, False, 0.0, 0
    top = _header_row(records, set()) if max(width, len(records[0][1])) <= limits.COLUMNS else None
    headed = top is not None and len(records[top][1]) == width
    if separator == " ":
        return share == 1, False, False, share / 2, 0
    # Commas are also found inside cells, so another separator that fits as well is the true one.
    # So is one pair of colons, in an IPv6 address.
    is_doubtful = separator == "," or (separator == _DOUBLE_COLON and width == 2)
    return True, headed, top == 0 and share == 1, round(share, 1), 0 if is_doubtful else width


def _header_row(records: list[Record], known: set[str]) -> int | None:
    """Which record names the columns, passing over titles."""
    width = _usual_width(records)[0]
    for top, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
        if len(cells) == width and (2 * sum(bool(cell.strip()) for cell in cells) > width or not cells[0]):
            if _is_header(records[top:], known):
                return top
            break
    return 0 if _is_header(records, known) else None


def _is_header(records: list[Record], known: set[str], doubt: bool = True) -> bool:
    """Whether the first record is a header; `doubt` is the answer if nothing speaks either way."""
    top = [cell.strip() for cell in records[0][1]]
    if 2 * sum(cell.casefold() in known for cell in top) > len(top):
        return True
    rows = [cells for _, cells in records if len(cells) == len(top)]
    cells, columns = (
        Cells.of([cell for row in rows for cell in row], len(top), UNKNOWN_MARK),
        np.arange(len(top)),
    )
    form, keys = cells.numbers(columns).form, cells.keys(columns)
    numeric = (form != EMPTY) & (form != TEXT)
    named = (form[0] == TEXT) & numeric[1:].any(axis=0) & (form[1:] != TEXT).all(axis=0)
    like_data = numeric[0] | ((form[0] == TEXT) & (keys[1:] == keys[0]).any(axis=0))
    counted = [cell for cell, number in zip(top, numeric[0], strict=True) if number]
    if len(counted) > 2 and counted == [str(number) for number in range(len(counted))]:
        return True  # pandas numbers the columns that have no name.
    if named.any() and len(rows) > 10 and len(set(top)) == len(top) and 2 * len(counted) > len(top):
        return True
    # A header that is repeated further down is still a header.
    return (
        (doubt and not like_data.any())
        or named.sum() > like_data.sum()
        or (not counted and rows.count(rows[0]) > 1)
    )


def _given_names(given: tuple[str, ...], width: int, schema: Schema | None) -> tuple[str, ...]:
    names = column_names(given)
    if schema and len(names) == width + 1:
        names = tuple(name for name in names if name != schema.label)
    if len(names) != width:
        raise DataError(f"it has {width} columns, but `reading.names` gives {len(given)}")
    return names


def _are_decimals(texts: list[str]) -> bool:
    """Whether cells such as 12,5 are numbers rather than pairs, whose two sides would look alike."""
    if any(_SURE_DECIMAL_COMMA.fullmatch(text.strip()) for text in texts):
        return True
    pairs = [text.strip().split(",") for text in texts if "," in text]
    before, after = ({len(pair[side]) for pair in pairs} for side in (0, -1))
    return len(pairs) > 10 and max(before) != max(after)


def _decimal_mark(body: bytes, separator: str, width: int) -> int:
    """The mark that the columns of numbers use, or UNKNOWN_MARK if they leave it open."""
    body = body[: body.find(b"\n", _DECIMAL_BYTES) + 1 or len(body)]
    if separator != ";" and (b'"' if separator == "," else b",") not in body:
        return POINT
    text = padded(body + b"\n")
    start, end, _, _ = split(text, ord(separator), width)
    columns = np.arange(width)
    point, comma, either = (
        Cells(text, start, end, mark).numbers(columns).form for mark in (POINT, COMMA, UNKNOWN_MARK)
    )
    # A column votes for a mark if that reads all of it and the other mark does not.
    by_point, by_comma = (point == TEXT).sum(axis=0), (comma == TEXT).sum(axis=0)
    few = 0.1 * (point != EMPTY).sum(axis=0)
    for_point, for_comma = (
        (by_point <= few) & (by_comma > by_point),
        (by_comma <= few) & (by_point > by_comma),
    )
    if separator in ",\t|":  # Here "3,4" is as likely to be a list.
        for column in np.flatnonzero(for_comma).tolist():
            for_comma[column] = _are_decimals(Cells(text, start, end).column(column).texts())
    if for_point.any() or for_comma.any():
        return COMMA if for_comma.sum() > for_point.sum() else POINT
    doubtful = (either == AMBIGUOUS) & (comma == FRACTION)
    return UNKNOWN_MARK if separator == ";" or (separator != "," and doubtful.any()) else POINT

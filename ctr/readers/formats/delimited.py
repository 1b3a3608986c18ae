"""CSV and other delimited text: detects a file's separator, header and decimal mark, and parses it."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import split
from ctr.readers.parts import BadRow, Header, ParsedBlock, check_width, column_names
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

_DOUBLE_COLON = "::"
_STAND_IN = "\x02"  # replaces `::` for the parsers, which need a separator of one byte
_SEPARATORS = ("\t", ",", ";", "|", "\x01", _DOUBLE_COLON, " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_TOP_RECORDS = 100  # how many records are looked at for the separator and the header
_DECIMAL_BYTES = 1 << 18  # how much text is looked at for the decimal mark
_MOST_TITLE_ROWS = 20
_LEAST_COMPARED = 10  # the fewest cells from which a name above them can stand out
_MOST_NEW_SHARE = 0.02
_DIGIT = re.compile(r"\d")
# Numbers that are unlikely to be a list of two ids, such as 0,5 or -3,2 or 4,05.
_SURE_DECIMAL_COMMA = re.compile(r"-?0,\d+|-\d+,\d+|\d+,0\d*")


class _TopRecord(NamedTuple):
    """One of the first records of a file."""

    end: int
    """The byte at which the next record starts."""
    cells: list[str]


class _SeparatorFit(NamedTuple):
    """How well a separator splits the first records. These compare as tuples, and the greatest is best."""

    is_plausible: bool
    has_header: bool = False
    is_rectangular: bool = False
    """Whether the header is the first record, and all records are as wide as it."""
    regular_share: float = 0.0
    """The share of the records that have the usual width."""
    width: int = 0


@dataclass(frozen=True)
class DelimitedFormat:
    """The dialect of one delimited file. See `TextFormat` for the members that all formats share."""

    separator: int
    names: tuple[str, ...]
    positional: bool
    """Whether the file has no header and the user gave no names, so that `names` are made up."""
    width: int
    """The cells in a row. It is one more than there are names if every row ends with a separator."""
    decimal: int
    header_bytes: int
    is_doubled: bool = False
    """Whether the separator is two colons."""

    @staticmethod
    def detect(head: bytes, options: ReadOptions, schema: Schema | None) -> "DelimitedFormat":
        """Work out whatever `options` leaves open from the first lines of a file."""
        separator = _given_separator(options.separator)
        if not separator:
            separator = max(_SEPARATORS, key=lambda candidate: _separator_fit(head, candidate))
        records = _top_records(head, separator)
        if not records:
            raise DataError("it is empty")
        usual_width, _ = _usual_width(records)
        check_width(max(usual_width, len(records[0].cells)))

        known = {name.casefold() for name in (*options.names, *(schema.all_names if schema else ()))}
        header_row = _find_header_row(records, known)
        expects_no_header = options.names or (schema and schema.positions)
        if (
            header_row is not None
            and expects_no_header
            and not _starts_with_header(records[header_row:], known, default=False)
        ):
            header_row = None
        if header_row is None:
            names = tuple(f"column_{position + 1}" for position in range(usual_width))
            width = usual_width
            header_bytes = 0
        else:
            names = column_names(records[header_row].cells)
            width = len(names)
            header_bytes = records[header_row].end
            rows = [record.cells for record in records[header_row + 1 :]]
            if len(rows) > 1 and all(len(row) == width + 1 and not row[-1].strip() for row in rows):
                width += 1  # Every row ends with a separator.
        if options.names:
            names = _given_names(options.names, len(names), schema)

        body, one_byte = _with_one_byte_separator(head[header_bytes:], separator)
        return DelimitedFormat(
            separator=ord(separator[0]),
            names=names,
            positional=header_row is None and not options.names,
            width=width,
            decimal=ord(options.decimal) if options.decimal else _decimal_mark(body, one_byte, width),
            header_bytes=header_bytes,
            is_doubled=separator == _DOUBLE_COLON,
        )

    def header(self, schema: Schema | None) -> Header:
        if not schema:
            return Header(self.names, self.positional)
        names = self._names_from_training(schema) if self.positional else self.names
        features = set(map(str.casefold, schema.feature_names))
        return Header(names, self.positional, features_only=features.issuperset(map(str.casefold, names)))

    def _names_from_training(self, schema: Schema) -> tuple[str, ...]:
        """Name the columns as in a training table that had no header either. The label may be absent."""
        trained = schema.positions
        if not trained:
            return self.names
        trained = _without_absent_labels(trained, self.width, schema)
        if self.width != len(trained):
            raise DataError(f"it has no header and {self.width} columns, where the model has {len(trained)}")
        return trained

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        start, end, origin, bad = self._split(text, header.features_only)
        bad_rows = []
        for position, cells in bad.tolist():
            reason = f"expected {self.width} cells, found {cells}" if cells else "a quote is not closed"
            bad_rows.append(BadRow(position, reason))
        return ParsedBlock(Cells(text, start, end, self.decimal), origin, bad_rows, text)

    def _split(self, text: Array, keep_empty: bool) -> tuple[Array, Array, Array, Array]:
        if not self.is_doubled:
            return split(text, self.separator, self.width, keep_empty)
        # Each colon of a pair is treated as a separator, so that no byte has to move. That makes every
        # second cell empty, and those are dropped.
        stand_in = _STAND_IN.encode()
        text[:] = np.frombuffer(text.tobytes().replace(b"::", 2 * stand_in), np.uint8)
        start, end, origin, bad = split(text, ord(stand_in), 2 * self.width - 1, keep_empty)
        text[text == ord(stand_in)] = self.separator
        bad[:, 1] = (bad[:, 1] + 1) // 2
        return start[:, ::2].copy(), end[:, ::2].copy(), origin, bad


def _with_one_byte_separator(text: bytes, separator: str) -> tuple[bytes, str]:
    """Return the text and its separator, with `::` replaced by a single byte in both."""
    if separator == _DOUBLE_COLON:
        return text.replace(b"::", _STAND_IN.encode()), _STAND_IN
    return text, separator


def _given_separator(given: str | None) -> str | None:
    """Return the separator that the user's setting stands for, after checking it."""
    if not given:
        return None
    separator = _SEPARATOR_NAMES.get(given.lower(), given)
    if separator != _DOUBLE_COLON and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
        raise SettingError(f"`reading.separator` must be one ASCII character, '::' or 'tab', not {given!r}")
    return separator


def _top_records(head: bytes, separator: str) -> list[_TopRecord]:
    """Return the first records that are not blank. They may differ in width."""
    lines = list(islice(re.finditer(rb".*\n|.+", head), 10 * _TOP_RECORDS))
    texts = (
        _with_one_byte_separator(line[0], separator)[0].decode(errors="replace").replace("\r", "")
        for line in lines
    )
    _, delimiter = _with_one_byte_separator(b"", separator)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=separator != " ")
    records: list[_TopRecord] = []
    while len(records) < _TOP_RECORDS and reader.line_num < len(lines):
        with suppress(csv.Error):  # A cell that is too long for `csv` says nothing about the dialect.
            cells = next(reader)
            if "".join(cells).strip():
                records.append(_TopRecord(lines[reader.line_num - 1].end(), cells))
    return records


def _usual_width(records: list[_TopRecord]) -> tuple[int, float]:
    """Return the commonest number of cells, the larger in a tie, and the share of records that have it."""
    widths = Counter(len(record.cells) for record in records)
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / len(records)


def _separator_fit(head: bytes, separator: str) -> _SeparatorFit:
    records = _top_records(head, separator) if separator.encode() in head else []
    width, share = _usual_width(records) if records else (1, 0.0)
    if width == 1:
        # If no separator does better, the comma wins, and the table has one column.
        return _SeparatorFit(is_plausible=separator == ",")
    if separator == " ":
        return _SeparatorFit(is_plausible=share == 1, regular_share=share / 2)
    is_too_wide = max(width, len(records[0].cells)) > limits.COLUMNS
    header_row = None if is_too_wide else _find_header_row(records, set())
    # Commas also occur inside cells, and so does a single `::`, in an IPv6 address. So these lose a tie.
    may_be_inside_cells = separator == "," or (separator == _DOUBLE_COLON and width == 2)
    return _SeparatorFit(
        is_plausible=True,
        has_header=header_row is not None and len(records[header_row].cells) == width,
        is_rectangular=header_row == 0 and share == 1,
        regular_share=round(share, 1),
        width=0 if may_be_inside_cells else width,
    )


def _find_header_row(records: list[_TopRecord], known: set[str]) -> int | None:
    """Return the index of the record that names the columns, which may be below some titles, or None."""
    width, _ = _usual_width(records)
    for index, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
        is_mostly_filled = 2 * sum(bool(cell.strip()) for cell in cells) > width
        if len(cells) == width and (is_mostly_filled or not cells[0]):
            if _starts_with_header(records[index:], known):
                return index
            break
    return 0 if _starts_with_header(records, known) else None


def _starts_with_header(records: list[_TopRecord], known: set[str], default: bool = True) -> bool:
    """Return whether the first record is a header, or `default` if there is no evidence either way.

    `known` has the column names that are expected, in lower case.
    """
    first = [cell.strip() for cell in records[0].cells]
    width = len(first)
    if 2 * sum(cell.casefold() in known for cell in first) > width:
        return True
    rows = [record.cells for record in records if len(record.cells) == width]
    cells = Cells.of([cell for row in rows for cell in row], width, UNKNOWN_MARK)
    form = cells.numbers(np.arange(width)).form
    keys = cells.keys(np.arange(width))
    is_number = (form != EMPTY) & (form != TEXT)
    # A first cell is like a name if it is text above numbers, and like data if it is a number or recurs.
    like_name = (form[0] == TEXT) & is_number[1:].any(axis=0) & (form[1:] != TEXT).all(axis=0)
    like_data = is_number[0] | ((form[0] == TEXT) & (keys[1:] == keys[0]).any(axis=0))
    numbers = [cell for cell, is_numeric in zip(first, is_number[0], strict=True) if is_numeric]
    if len(numbers) > 2 and numbers == [str(number) for number in range(len(numbers))]:
        return True  # pandas numbers the columns that have no name.
    if like_name.any() and len(rows) > 10 and len(set(first)) == width and 2 * len(numbers) > width:
        return True  # Most columns are named by numbers.
    if not numbers and rows.count(rows[0]) > 1:
        # A header that is repeated further down is still a header. Data has its cells in other rows too.
        others = [row for row in rows if row != rows[0]]
        if not all(any(row[at] == cell for row in others) for at, cell in enumerate(rows[0])):
            return True
    if default and not numbers and like_data.any():
        # A name may be a value too, as in a column `click` of the words click and view.
        stands_out = [_stands_out(column) for column in zip(*rows, strict=True)]
        if (like_name | stands_out).sum() >= like_data.sum():
            return True
    return bool((default and not like_data.any()) or like_name.sum() > like_data.sum())


def _stands_out(column: tuple[str, ...]) -> bool:
    """Return whether a column's first cell is unlike the rest: they all have digits, or they all recur."""
    first, *rest = (cell.strip() for cell in column)
    counts = Counter(filter(None, rest))
    if not first or first in counts or counts.total() < _LEAST_COMPARED:
        return False
    if not _DIGIT.search(first) and all(map(_DIGIT.search, counts)):
        return True
    # The share of cells that occur once is the chance that one more cell of data would be new.
    return list(counts.values()).count(1) <= _MOST_NEW_SHARE * counts.total()


def _given_names(given: tuple[str, ...], width: int, schema: Schema | None) -> tuple[str, ...]:
    """Fit the user's column names to a file of this width. A file to be scored may lack the label."""
    names = column_names(given)
    if schema:
        names = _without_absent_labels(names, width, schema)
    if len(names) != width:
        raise DataError(f"it has {width} columns, but `reading.names` gives {len(given)}")
    return names


def _without_absent_labels(names: tuple[str, ...], width: int, schema: Schema) -> tuple[str, ...]:
    """Leave out the label and any time of conversion, if a file of this width has all but those columns."""
    features = tuple(name for name in names if name not in (schema.label, schema.converted_at))
    return features if len(features) == width else names


def _are_decimals(texts: list[str]) -> bool:
    """Return whether cells such as 12,5 are numbers. In pairs of ids, both sides would be equally long."""
    if any(_SURE_DECIMAL_COMMA.fullmatch(text.strip()) for text in texts):
        return True
    pairs = [text.strip().split(",") for text in texts if "," in text]
    return len(pairs) > 10 and max(len(pair[0]) for pair in pairs) != max(len(pair[-1]) for pair in pairs)


def _decimal_mark(body: bytes, separator: str, width: int) -> int:
    """Return the decimal mark that the columns of numbers use, or UNKNOWN_MARK if they leave it open."""
    body = body[: body.find(b"\n", _DECIMAL_BYTES) + 1 or len(body)]
    # A decimal comma needs a comma in some cell, which in a comma-separated file has to be quoted.
    needed_for_comma = b'"' if separator == "," else b","
    if separator != ";" and needed_for_comma not in body:
        return POINT
    text = padded(body + b"\n")
    start, end, _, _ = split(text, ord(separator), width)

    def forms_with(mark: int) -> Array:
        return Cells(text, start, end, mark).numbers(np.arange(width)).form

    point_forms = forms_with(POINT)
    comma_forms = forms_with(COMMA)
    # A column votes for a mark if that reads nearly all of its cells, and more than the other mark does.
    point_failures = (point_forms == TEXT).sum(axis=0)
    comma_failures = (comma_forms == TEXT).sum(axis=0)
    allowed_failures = 0.1 * (point_forms != EMPTY).sum(axis=0)
    votes_point = (point_failures <= allowed_failures) & (comma_failures > point_failures)
    votes_comma = (comma_failures <= allowed_failures) & (point_failures > comma_failures)
    if separator in ",\t|":  # With these separators, "3,4" is as likely to be a list.
        for column in np.flatnonzero(votes_comma).tolist():
            votes_comma[column] = _are_decimals(Cells(text, start, end).column(column).texts())
    if votes_point.any() or votes_comma.any():
        return COMMA if votes_comma.sum() > votes_point.sum() else POINT
    is_ambiguous = (forms_with(UNKNOWN_MARK) == AMBIGUOUS) & (comma_forms == FRACTION)
    return UNKNOWN_MARK if separator == ";" or (separator != "," and is_ambiguous.any()) else POINT

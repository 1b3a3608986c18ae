"""Parses the text records of a stream. A bad record is reported, and does not affect the others."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ctr.dataset.rows import Array, Rows, offsets_of
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import record_ends
from ctr.readers.formats.detection import detect_format, encoding_of, parse_text
from ctr.readers.formats.jsonlines import JsonLinesFormat
from ctr.readers.io.files import File
from ctr.readers.io.partitions import with_constants, with_folder_columns, without_folder_columns
from ctr.readers.parts import Header, ParsedBlock, blaming
from ctr.readers.rows.fields import block_with_fields, including_fields, names_with_fields, with_fields
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import CellTable, padded
from ctr.schema import ReadOptions, Schema

# Records are joined with this to be parsed together. A quote never reaches past a NUL, so an unclosed one
# spoils only its own record, and the parsers pass over the NUL's line as blank.
_RECORD_BREAK = b"\n\0\n"


class LineParser:
    """Parses text records that arrive a few at a time, such as messages or the lines of a growing file.

    Args:
        schema: The columns to read. No others are looked at, so a schema with few columns can read events
            that have few fields.
        options: How to parse the text. `skip_bad_rows` is not used, since `parse` returns the bad records.
        head: The first message, or the first lines of a file. The format, header, decimal mark and date
            order are detected from it once.
        name: What errors call the input. If it is a path, its extension and its `key=value` folders count.

    Attributes:
        schema: The columns that are read.
        options: How the text is parsed.
        name: What errors call the input.
        header_bytes: How many bytes of `head` come before the first record.

    Raises:
        DataError: If `head` is in no supported format, or in one that does not fit `schema`.
        SettingError: If the encoding is unknown, or does not write a line break as ASCII does.
    """

    def __init__(self, schema: Schema, options: ReadOptions, head: bytes, name: str) -> None:
        self.schema = schema
        self.options = options
        self.name = name
        self._encoding = encoding_of(options)
        if "\n".encode(self._encoding) != b"\n":
            raise SettingError(f"a stream cannot be read as {self._encoding}: convert it to UTF-8")
        # The last line may be half written, so drop it. A JSON message need not end with a line break.
        if b"\n" in head and not head.lstrip().startswith(b"{"):
            head = head[: head.rfind(b"\n") + 1]
        if self._encoding != "utf-8":
            head = head.decode(self._encoding, "replace").encode()
        with blaming(name):
            self._format = detect_format(head, File(name, name, None).suffix, options, schema)
            self._header = with_folder_columns(self._format.header(schema), name, schema)
        header_text = head[: self._format.header_bytes]
        self.header_bytes = len(header_text.decode(errors="replace").encode(self._encoding, "replace"))
        self._first_records = head[len(header_text) :]
        self._readers: dict[tuple[bool, tuple[str, ...]], RowReader] = {}

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns in `head`, and of the fields inside its objects."""
        if self._header.sparse or b"{" not in self._first_records:
            return self._header.names
        # A first message may be printed over several lines, which make one record.
        records = self._first_records
        if self._header.open and records.split(b"\n", 1)[0].strip() == b"{":
            records = records.replace(b"\n", b"\r")
        return names_with_fields(self._header, self._parse_block(records, self._header).table)

    def cut(self, buffer: bytes, final: bool = False) -> list[bytes]:
        """Split the complete records off the start of a buffer.

        Args:
            buffer: Bytes that start where a record does.
            final: Whether no more bytes will come, so that a last record with no line break is complete.

        Returns:
            The records, with their line breaks. Blank lines are part of the record after them, so the lengths
            add up to the number of bytes that were used.
        """
        text = buffer + _RECORD_BREAK if final else buffer
        ends = np.zeros(buffer.count(b"\n") + 2, np.int64)
        record_ends(padded(text), len(text), self._format.separator, ends)
        records = []
        used = 0
        for start, end in pairwise([0, *ends[ends > 0].tolist()]):
            line = buffer[start:end]
            if line and not line.isspace():
                records.append(line if used == start else buffer[used:end])
                used = end
        if len(buffer) - used > limits.RECORD_BYTES:
            # Give up on a line past the limit, which `parse` will report, so that no buffer grows for ever.
            records.append(buffer[used:])
        return records

    def parse(
        self, records: Sequence[bytes], *, labelled: bool, keep: Sequence[str] = ()
    ) -> tuple[Rows, list[tuple[int, str]]]:
        """Parse records, each of which must hold exactly one row.

        Args:
            records: Messages, or the result of `cut`.
            labelled: Whether to read the labels and weights too.
            keep: Columns to return as they are written, in `Rows.text`.

        Returns:
            One row for each good record, and a sorted list with the index and the reason of each bad one.

        Raises:
            DataError: If the header lacks a column that is needed.
        """
        reader = self.layout(labelled, tuple(keep))
        lines, reasons = self._as_utf8_lines(records)
        starts = offsets_of(np.fromiter(map(len, lines), np.int64, len(lines)) + len(_RECORD_BREAK))
        block = self._parse_block(_RECORD_BREAK.join(lines), reader.header)
        rows, bad_rows = reader.convert(block.table)

        def records_at(byte_positions: Array | list[int]) -> Array:
            return np.searchsorted(starts, byte_positions, side="right") - 1

        # A record keeps its first reason: from splitting it, from reading its cells, or from counting rows.
        unsplit_records = records_at([row.position for row in block.bad_rows]).tolist()
        for index, row in zip(unsplit_records, block.bad_rows, strict=True):
            reasons.setdefault(index, row.reason)
        record_of_row = records_at(block.origin)
        for row in bad_rows:
            reasons.setdefault(int(record_of_row[row.position]), row.reason)
        row_counts = np.bincount(record_of_row, minlength=len(lines))
        for index in np.flatnonzero(row_counts != 1).tolist():
            reasons.setdefault(index, f"expected one row, found {row_counts[index]}")
        if reasons:
            rows = rows.take(np.flatnonzero(~np.isin(record_of_row, list(reasons))))
        return rows, sorted(reasons.items())

    def layout(self, labelled: bool, keep: tuple[str, ...] = ()) -> RowReader:
        """Match the schema's columns to the header. Call this to check the header before any record comes.

        Args:
            labelled: Whether the labels and weights are needed too.
            keep: Further columns that are needed.

        Returns:
            The reader that `parse` uses for these arguments.

        Raises:
            DataError: If the header lacks a column that is needed. JSON has no header, so it never does.
        """
        if (labelled, keep) not in self._readers:
            with blaming(self.name):
                header = self._header
                if header.open:
                    header = including_fields(header, self.schema, keep)
                else:
                    header = with_fields(header, keep, [self.schema], lambda: self._top_rows(self._header))
                reader = RowReader(self.schema, header, labelled, keep)
                reader.settle_date_order(self.options.date_order, lambda: self._top_rows(header))
            self._readers[labelled, keep] = reader
        return self._readers[labelled, keep]

    def _as_utf8_lines(self, records: Sequence[bytes]) -> tuple[list[bytes], dict[int, str]]:
        """Return the records in UTF-8, and by index the reason for each that had to be emptied instead."""
        lines = list(records)
        reasons = {}
        if max(map(len, lines), default=0) > limits.RECORD_BYTES or self._encoding != "utf-8":
            for index, record in enumerate(records):
                try:
                    if len(record) > limits.RECORD_BYTES:
                        raise DataError(f"it is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
                    lines[index] = codecs.decode(record, self._encoding).encode()
                except (DataError, UnicodeError) as error:
                    lines[index] = b""
                    reasons[index] = str(error)
        if isinstance(self._format, JsonLinesFormat):  # A message may be printed over several lines.
            lines = [line.replace(b"\n", b"\r") for line in lines]
        return lines, reasons

    def _top_rows(self, header: Header) -> CellTable:
        return self._parse_block(self._first_records, header).table

    def _parse_block(self, data: bytes, header: Header) -> ParsedBlock:
        block = parse_text(self._format, padded(data + b"\n"), without_folder_columns(header.stored))
        return block_with_fields(replace(block, table=with_constants(block.table, header.stored)), header)

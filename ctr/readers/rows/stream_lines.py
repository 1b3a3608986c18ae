"""Parsing the records of a stream, each on its own merits."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ctr.dataset.rows import Array, Rows, offsets_of
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited_kernels import record_ends
from ctr.readers.formats.detection import encoding_of, parse_text, sniff
from ctr.readers.formats.jsonlines import JsonLines
from ctr.readers.io.files import File
from ctr.readers.io.partitions import own_columns, with_constants, with_folder_columns
from ctr.readers.parts import Header, ParsedBlock, blaming
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import padded
from ctr.schema import ReadOptions, Schema

# No quote reaches past the NUL, and a line that holds nothing else is blank.
_BETWEEN = b"\n\0\n"


class LineParser:
    """Parses text whose format, header, decimal mark and date order are those of `head`.

    `head` is the first message, or the first lines of a file; `name` gives an extension and is used in
    errors. Only the schema's columns are looked at, so a small schema reads events that hold little.
    """

    def __init__(self, schema: Schema, options: ReadOptions, head: bytes, name: str) -> None:
        self.schema, self.options, self.name = schema, options, name
        self._encoding = encoding_of(options)
        if "\n".encode(self._encoding) != b"\n":
            raise SettingError(f"a stream cannot be read as {self._encoding}: convert it to UTF-8")
        with blaming(name):
            whole = head if head.lstrip().startswith(b"{") else head[: head.rfind(b"\n") + 1] or head
            top = whole if self._encoding == "utf-8" else whole.decode(self._encoding, "replace").encode()
            self._format = sniff(top, File(name, name, None).suffix, options, schema)
            self._header = with_folder_columns(self._format.header(schema), name, schema)
        skipped = top[: self._format.skip]
        self.header_bytes = len(skipped.decode(errors="replace").encode(self._encoding, "replace"))
        """How many bytes of `head` come before the first record."""
        self._top = top[len(skipped) :]
        self._layouts: dict[tuple[bool, tuple[str, ...]], RowReader] = {}

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that `head` shows."""
        return self._header.names

    def cut(self, buffer: bytes, final: bool = False) -> list[bytes]:
        """The complete records that `buffer` starts with, line breaks and all; `final` takes the rest too.

        Blank lines go with the record after them. The lengths add up to the bytes that were used.
        """
        text = padded(buffer + _BETWEEN if final else buffer)
        ends = np.zeros(buffer.count(b"\n") + 2, np.int64)
        record_ends(text, len(buffer) + (len(_BETWEEN) if final else 0), self._format.separator, ends)
        records, start = [], 0
        for first, last in pairwise([0, *ends[ends > 0].tolist()]):
            if (line := buffer[first:last]) and not line.isspace():
                records.append(line if start == first else buffer[start:last])
                start = last
        # A line past the limit is given up as a bad record, so that no buffer grows without end.
        return [*records, buffer[start:]] if len(buffer) - start > limits.RECORD_BYTES else records

    def parse(
        self, records: Sequence[bytes], *, labelled: bool, keep: Sequence[str] = ()
    ) -> tuple[Rows, list[tuple[int, str]]]:
        """One row for each good record, and the index and reason of each of the others."""
        layout = self.layout(labelled, tuple(keep))
        bad: dict[int, str] = {}
        lines = self._as_lines(records, bad)
        starts = offsets_of(np.fromiter(map(len, lines), np.int64, len(lines)) + len(_BETWEEN))
        block = self._block(_BETWEEN.join(lines), layout.header)
        rows, faults = layout.convert(block.table)

        def owner(positions: Array | list[int]) -> Array:
            return np.searchsorted(starts, positions, side="right") - 1

        owners = owner(block.origin)
        for index, fault in zip(
            owner([fault.at for fault in block.faults]).tolist(), block.faults, strict=True
        ):
            bad.setdefault(index, fault.reason)
        for row, reason, _ in faults:
            bad.setdefault(int(owners[row]), reason)
        counts = np.bincount(owners, minlength=len(lines))
        for index in np.flatnonzero(counts != 1).tolist():
            bad.setdefault(index, f"expected one row, found {counts[index]}")
        return rows.take(np.flatnonzero(~np.isin(owners, list(bad)))) if bad else rows, sorted(bad.items())

    def _as_lines(self, records: Sequence[bytes], bad: dict[int, str]) -> list[bytes]:
        lines = list(records)
        if max(map(len, lines), default=0) > limits.RECORD_BYTES or self._encoding != "utf-8":
            for index, record in enumerate(records):
                try:
                    if len(record) > limits.RECORD_BYTES:
                        raise DataError(f"it is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
                    lines[index] = codecs.decode(record, self._encoding).encode()
                except (DataError, UnicodeError) as error:
                    lines[index], bad[index] = b"", str(error)
        if isinstance(self._format, JsonLines):  # A message may be printed over several lines.
            return [line.replace(b"\n", b"\r") for line in lines]
        return lines

    def _block(self, data: bytes, header: Header) -> ParsedBlock:
        block = parse_text(self._format, padded(data + b"\n"), own_columns(header))
        return replace(block, table=with_constants(block.table, header))

    def layout(self, labelled: bool, keep: tuple[str, ...] = ()) -> RowReader:
        if (labelled, keep) not in self._layouts:
            with blaming(self.name):
                header = self._header
                if header.open:
                    header = header.including([*self.schema.all_names, *keep])
                layout = RowReader(self.schema, header, labelled, keep)
                layout.settle_date_order(
                    self.options.date_order, lambda: self._block(self._top, header).table
                )
            self._layouts[labelled, keep] = layout
        return self._layouts[labelled, keep]

"""Detects the format of a text input, and checks its encoding while it is parsed."""

import codecs
import re
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited import DelimitedFormat
from ctr.readers.formats.jsonlines import JsonLinesFormat
from ctr.readers.formats.sparse import SparseFormat, commas_as_spaces, sparse_format_name
from ctr.readers.formats.workbook import WORKBOOK_SIGNATURES
from ctr.readers.parts import BadRow, Header, ParsedBlock
from ctr.readers.values.cells import PADDING
from ctr.schema import ReadOptions, Schema

TextFormat = DelimitedFormat | JsonLinesFormat | SparseFormat
"""Every text format has these members:

- `header(schema)` returns the columns;
- `parse(text, header)` splits padded text that ends with a line break into a `ParsedBlock`;
- `header_bytes` is the number of bytes before the first record;
- `separator` is the byte between cells, or -1 if the format has no quoting and each record is one line.
"""

_TOP_LINES = 200  # how many lines detection looks at
_NOT_UTF8 = "the text is not UTF-8: give its encoding with `reading.encoding`, such as cp1252 or utf-16"
# The first bytes of common binary files, and what to tell a user who passes one as text.
_BINARY_SIGNATURES = {
    **dict.fromkeys(WORKBOOK_SIGNATURES, "a workbook or a zip archive cannot be streamed: save it as CSV"),
    b"\x1f\x8b": "it is compressed: unpack it, or end its name with .gz",
    b"PAR1\x15": "it is Parquet, which must be a file whose name ends with .parquet",
    b"ARROW1": "it is an Arrow file: save it as Parquet",
}


def detect_format(head: bytes, suffix: str, options: ReadOptions, schema: Schema | None) -> TextFormat:
    """Return the format of a text, given its first whole lines and its file's extension."""
    for signature, advice in _BINARY_SIGNATURES.items():
        if head.startswith(signature):
            raise DataError(advice)
    if len(head) > limits.RECORD_BYTES and head.count(b"\n", 0, limits.RECORD_BYTES) == 0:
        raise DataError(f"line 1 is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
    if b"\0" in head[:6]:  # as in UTF-16 and UTF-32
        raise DataError(_NOT_UTF8)
    body = head.removeprefix(codecs.BOM_UTF8)
    lines = [line for line in body.split(b"\n", _TOP_LINES)[:_TOP_LINES] if line.strip()]
    spaced_lines = commas_as_spaces(lines)
    name = options.format or _format_name(lines, spaced_lines, suffix, options)
    text_format: TextFormat
    if name == "jsonl":
        if body.lstrip().startswith(b"["):
            raise DataError("it is a JSON array: save it as JSON Lines, one object a line")
        is_pretty_printed = lines and lines[0].strip() == b"{"
        text_format = JsonLinesFormat.detect([*lines, body] if is_pretty_printed else lines)
    elif name == "csv":
        text_format = DelimitedFormat.detect(body, options, schema)
        # Decoding puts U+FFFD in place of bytes that are not UTF-8.
        if "\ufffd" in "".join(text_format.names) and "\ufffd".encode() not in body:
            raise DataError(_NOT_UTF8)
    elif name == "parquet":
        raise DataError("it is not a Parquet file, and Parquet cannot come through a pipe or in messages")
    else:
        has_queries = any(b"qid:" in line for line in lines)
        text_format = SparseFormat(name, has_queries, has_commas=spaced_lines is not None)
    bom_bytes = len(head) - len(body)
    return replace(text_format, header_bytes=text_format.header_bytes + bom_bytes)


def _format_name(
    lines: list[bytes], spaced_lines: list[bytes] | None, suffix: str, options: ReadOptions
) -> str:
    objects = sum(bool(re.match(rb'\s*(\[\s*)?\{\s*("|$)', line)) for line in lines)
    if suffix in (".json", ".jsonl", ".ndjson") or 2 * objects > len(lines) or lines[:1] == [b"{"]:
        return "jsonl"
    if suffix in (".csv", ".tsv") or options.separator or options.names:
        return "csv"
    return sparse_format_name(spaced_lines or lines, suffix) or "csv"


def encoding_of(options: ReadOptions) -> str:
    """Return the canonical name of the chosen encoding, or raise `SettingError` if it is unknown."""
    encoding = options.encoding or "utf-8"
    try:
        "".encode(encoding)  # Unlike `lookup`, this also refuses codecs that are not for text.
    except LookupError:
        raise SettingError(f"`reading.encoding` {options.encoding!r} is not a known encoding") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def parse_text(text_format: TextFormat, text: Array, header: Header) -> ParsedBlock:
    """Parse padded text that ends with a line break. A record that is not UTF-8 becomes a bad row."""
    undecodable = _undecodable_lines(text)
    block = text_format.parse(text, header)
    if text_format.separator < 0 and undecodable:
        # Each record is one line here. The other lines are comments, whose encoding does not matter.
        undecodable = np.intersect1d(undecodable, block.origin).tolist()
    if undecodable:
        starts = np.sort(np.append(block.origin, [row.position for row in block.bad_rows])).astype(int)
        records = np.searchsorted(starts, undecodable, side="right") - 1
        # These go first, because only the first reason for each row is reported.
        block.bad_rows[:0] = [BadRow(int(start), _NOT_UTF8) for start in starts[records[records >= 0]]]
    return block


def _undecodable_lines(text: Array) -> list[int]:
    """Return the first byte of each line that is not UTF-8."""
    if text.max() < 128 or _is_utf8(text.data):
        return []
    starts = []
    start = 0
    for line in text[:-PADDING].tobytes().split(b"\n"):
        if not _is_utf8(line):
            starts.append(start)
        start += len(line) + 1
    return starts


def _is_utf8(data: bytes | memoryview) -> bool:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True

"""Telling the text formats apart."""

import codecs
import re
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError, SettingError
from ctr.readers import limits
from ctr.readers.formats.delimited import Delimited
from ctr.readers.formats.jsonlines import JsonLines
from ctr.readers.formats.sparse import SparseText, sparse_format, with_spaces
from ctr.readers.parts import BadRow, Header, ParsedBlock
from ctr.readers.values.cells import PADDING
from ctr.schema import ReadOptions, Schema

Format = Delimited | JsonLines | SparseText
_TOP_LINES = 200
NOT_UTF8 = "the text is not UTF-8: give its encoding with `reading.encoding`, such as cp1252 or utf-16"
_NOT_TEXT = {
    b"PK\x03\x04": "it is an Excel workbook or a zip archive: save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "it is an Excel workbook: save the sheet as CSV",
    b"\x1f\x8b": "it is compressed: unpack it, or end its name with .gz",
    b"PAR1\x15": "it is Parquet, which must be a file whose name ends with .parquet",
    b"ARROW1": "it is an Arrow file: save it as Parquet",
}


def sniff(head: bytes, suffix: str, options: ReadOptions, schema: Schema | None) -> Format:
    """The format of the text that begins with the whole lines of `head`."""
    for magic, advice in _NOT_TEXT.items():
        if head.startswith(magic):
            raise DataError(advice)
    if len(head) > limits.RECORD_BYTES and head.count(b"\n", 0, limits.RECORD_BYTES) == 0:
        raise DataError(f"line 1 is longer than the limit of {limits.RECORD_BYTES >> 20} MB")
    if b"\0" in head[:6]:
        raise DataError(NOT_UTF8)
    body = head.removeprefix(codecs.BOM_UTF8)
    lines = [line for line in body.split(b"\n", _TOP_LINES)[:_TOP_LINES] if line.strip()]
    spaced = with_spaces(lines)
    name = options.format or _format_name(lines, spaced, suffix, options)
    found: Format
    if name == "jsonl":
        if body.lstrip().startswith(b"["):
            raise DataError("it is a JSON array: save it as JSON Lines, one object a line")
        found = JsonLines.sniff([*lines, body] if lines and lines[0].strip() == b"{" else lines)
    elif name == "csv":
        found = Delimited.sniff(body, options, schema)
        if "\ufffd" in "".join(found.names) and "\ufffd".encode() not in body:
            raise DataError(NOT_UTF8)
    elif name == "parquet":
        raise DataError("it is not a Parquet file, and Parquet cannot come through a pipe or in messages")
    else:
        found = SparseText(name, any(b"qid:" in line for line in lines), spaced is not None)
    return replace(found, skip=found.skip + len(head) - len(body))


def _format_name(lines: list[bytes], spaced: list[bytes] | None, suffix: str, options: ReadOptions) -> str:
    objects = sum(bool(re.match(rb'\s*(\[\s*)?\{\s*("|$)', line)) for line in lines)
    if suffix in (".json", ".jsonl", ".ndjson") or 2 * objects > len(lines) or lines[:1] == [b"{"]:
        return "jsonl"
    if suffix in (".csv", ".tsv") or options.separator or options.names:
        return "csv"
    return sparse_format(spaced or lines, suffix) or "csv"


def encoding_of(options: ReadOptions) -> str:
    """The codec's own name."""
    try:
        "".encode(options.encoding or "utf-8")  # Also refuses codecs that are not for text.
    except LookupError:
        raise SettingError(f"`reading.encoding` {options.encoding!r} is not a known encoding") from None
    return codecs.lookup(options.encoding or "utf-8").name.removesuffix("-sig")


def parse_text(spelling: Format, text: Array, header: Header) -> ParsedBlock:
    """Parse padded text that ends with a line break."""
    undecodable = _undecodable(text)
    block = spelling.parse(text, header)
    if spelling.separator < 0 and undecodable:  # Each record is one line, and the other lines are comments.
        undecodable = np.intersect1d(undecodable, block.origin).tolist()
    if undecodable:
        starts = np.sort(np.append(block.origin, [fault.at for fault in block.faults])).astype(int)
        records = np.searchsorted(starts, undecodable, side="right") - 1
        block.faults[:0] = [BadRow(int(at), NOT_UTF8) for at in starts[records[records >= 0]]]
    return block


def _undecodable(text: Array) -> list[int]:
    """Where the lines that are not UTF-8 start."""
    if text.max() < 128 or _is_utf8(text.data):
        return []
    at, starts = 0, []
    for line in text[:-PADDING].tobytes().split(b"\n"):
        if not _is_utf8(line):
            starts.append(at)
        at += len(line) + 1
    return starts


def _is_utf8(data: bytes | memoryview) -> bool:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True

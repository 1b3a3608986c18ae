"""Kernels that cut delimited text into records and cells.

A quote opens a cell only at its start, and never reaches past a NUL, which both pads a block and
stands between the messages of a stream.
"""

import numpy as np

from ctr._core.jit import kernel
from ctr._core.simd import count_bits, lowest_bit, match64
from ctr.dataset.rows import Array
from ctr.readers.values.cells import PADDING, POSITION

U = np.uint64
NEWLINE, QUOTE = 10, 34
# What an opening quote comes to when it has no proper closing one.
LITERAL, BROKEN, UNFINISHED = -1, -2, -3
# Bounds how long an unclosed quote can hold up a stream.
MULTILINE_BYTES = 1 << 20


def split(
    text: Array, separator: int, width: int, keep_empty: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Split padded text that ends with a line break, undoing doubled quotes in place.

    Returns the cells' starts and ends, each row's position, and for each bad record its position
    and its number of cells, which is 0 for an unclosed quote. A row of empty cells counts as a blank line
    unless `keep_empty`.
    """
    size = len(text) - PADDING
    lines = count_lines(text, size)
    start = np.empty((min(lines, size // width) + 1, width), POSITION)
    end, origin, bad = (
        np.empty(start.shape, POSITION),
        np.empty(len(start), np.int64),
        np.empty((lines, 2), int),
    )
    rows, faults = _split(text, size, separator, width, keep_empty, start.ravel(), end.ravel(), origin, bad)
    return start[:rows], end[:rows], origin[:rows], bad[:faults]


@kernel
def count_lines(text: Array, size: int) -> int:
    """The line breaks among the first `size` bytes of padded text."""
    count = 0
    for at in range(0, size, 64):
        count += count_bits(match64(text, at, NEWLINE) << U(max(at + 64 - size, 0)))
    return count


@kernel
def _closing_quote(text: Array, opening: int, size: int, separator: int) -> int:
    """Where the cell that this quote opens is closed; LITERAL if it opens none."""
    at = opening - 1
    while at >= 0 and text[at] == 32 and separator != 32:
        at -= 1
    if at >= 0 and text[at] != separator and text[at] != NEWLINE:
        return LITERAL
    at, plain = opening + 1, True
    while at < size and text[at] != 0:
        if text[at] == NEWLINE and at - opening > MULTILINE_BYTES:
            return BROKEN
        if text[at] != QUOTE:
            plain &= text[at] != separator and text[at] != NEWLINE
            at += 1
        elif text[at + 1] == QUOTE:
            at += 2
        else:
            after = at + 1
            while text[after] != separator and (text[after] == 32 or text[after] == 13):
                after += 1
            if after >= size:
                return UNFINISHED
            if text[after] == separator or text[after] == NEWLINE:
                return at
            return LITERAL if plain else BROKEN
    return BROKEN if at < size else UNFINISHED


@kernel
def record_ends(text: Array, size: int, separator: int, ends: Array) -> int:
    """Note the ends of the complete records, as many as fit, and return the last one's.

    Quotes mean nothing if the separator is negative.
    """
    at = last = count = 0
    broken = False
    while at < size:
        base, at = at, at + 64
        bits = match64(text, base, NEWLINE) | (match64(text, base, QUOTE) if separator >= 0 else U(0))
        while bits:
            found = base + lowest_bit(bits)
            bits &= bits - U(1)
            if found >= size:
                break
            if text[found] == NEWLINE:
                last, broken = found + 1, False
                if count < len(ends):
                    ends[count] = last
                    count += 1
            elif not broken:
                closing = _closing_quote(text, found, size, separator)
                if closing == UNFINISHED:
                    return last
                broken = closing == BROKEN
                if closing >= 0:
                    at = closing + 1
                    break
    return last


@kernel
def _unquote(text: Array, first: int, closing: int) -> int:
    at = last = first
    while at < closing:
        text[last] = text[at]
        at += 2 if text[at] == QUOTE else 1
        last += 1
    for spare in range(last, closing):
        text[spare] = 32  # or a moved line break would be counted twice
    return last


@kernel
def _split(
    text: Array,
    size: int,
    separator: int,
    width: int,
    keep_empty: bool,
    start: Array,
    end: Array,
    origin: Array,
    bad: Array,
) -> tuple[int, int]:
    at = rows = faults = record = first = cell = 0
    limit = width  # `cell` counts through the flat arrays, in which this row ends at `limit`
    while at < size:
        base, at = at, at + 64
        separators = match64(text, base, separator)
        bits = separators | match64(text, base, NEWLINE) | match64(text, base, QUOTE)
        while bits:
            found = last = base + lowest_bit(bits)
            lowest = bits & (U(0) - bits)
            bits ^= lowest
            if lowest & separators:
                if cell < limit:
                    start[U(cell)], end[U(cell)] = first, found
                cell, first = cell + 1, found + 1
                continue
            broken = False
            if text[U(found)] == QUOTE:
                closing = _closing_quote(text, found, size, separator)
                if closing == LITERAL:
                    continue
                broken = closing < 0
                if not broken:
                    first, found = found + 1, closing
                    last = _unquote(text, first, closing)
                while text[found] != NEWLINE and (broken or text[found] != separator):
                    found += 1
                at, bits = found + 1, U(0)
            elif last > first and text[U(last - 1)] == 13:
                last -= 1
            if cell < limit:
                start[U(cell)], end[U(cell)] = first, last
            cell, first = cell + 1, found + 1
            if text[U(found)] != NEWLINE:
                continue
            filled = record
            while filled < found and (
                text[U(filled)] <= 32 or np.int64(text[U(filled)]) in (separator, QUOTE)
            ):
                filled += 1
            if broken or (filled < found and cell != limit):
                bad[faults, 0], bad[faults, 1] = record, 0 if broken else cell - limit + width
                faults += 1
            elif filled < found or (keep_empty and cell == limit and (width > 1 or text[record] == QUOTE)):
                origin[rows] = record
                rows, limit = rows + 1, limit + width
            cell, record = limit - width, first
    return rows, faults

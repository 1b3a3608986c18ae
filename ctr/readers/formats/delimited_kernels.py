"""Kernels that split delimited text into records and cells.

A quote is special only at the start of a cell. A quoted cell never reaches past a NUL, which both pads a
block and stands between the messages of a stream.

The kernels scan 64 bytes at a time: `match64` gives a mask with one bit for each byte that matches.

    text    the bytes, followed by PADDING more
    size    the number of bytes before the padding
    at      the position of the next byte to read
    U(i)    an unsigned index, which numba does not test for being negative
    13, 32  carriage return and space
"""

import numpy as np

from ctr._core.jit import kernel
from ctr._core.simd import count_bits, lowest_bit, match64
from ctr.dataset.rows import Array
from ctr.readers.values.cells import PADDING, POSITION

U = np.uint64
NEWLINE = 10
QUOTE = 34
# What `_closing_quote` returns if it finds no closing quote.
LITERAL = -1  # The quote is an ordinary character of an unquoted cell.
BROKEN = -2  # The quote is never closed properly, so its line is a bad row.
UNFINISHED = -3  # The text ends before that can be told.
# Bounds how long an unclosed quote can hold up a stream.
MULTILINE_BYTES = 1 << 20


def split(
    text: Array, separator: int, width: int, keep_empty: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Split padded text that ends with a line break, undoing doubled quotes in place.

    A row of empty cells is passed over as a blank line, unless `keep_empty` is set.

    Returns:
        start, end: The bounds of the cells, each of shape (rows, width).
        origin: The first byte of each row.
        bad: For each bad record, its first byte and its number of cells, which is 0 for an unclosed quote.
    """
    size = len(text) - PADDING
    lines = count_lines(text, size)
    start = np.empty((min(lines, size // width) + 1, width), POSITION)
    end = np.empty(start.shape, POSITION)
    origin = np.empty(len(start), np.int64)
    bad = np.empty((lines, 2), int)
    rows, bad_count = _split(
        text, size, separator, width, keep_empty, start.ravel(), end.ravel(), origin, bad
    )
    return start[:rows], end[:rows], origin[:rows], bad[:bad_count]


@kernel
def count_lines(text: Array, size: int) -> int:
    """Count the line breaks among the first `size` bytes of padded text."""
    count = 0
    for at in range(0, size, 64):
        count += count_bits(match64(text, at, NEWLINE) << U(max(at + 64 - size, 0)))
    return count


@kernel
def _closing_quote(text: Array, opening: int, size: int, separator: int) -> int:
    """Return the position of the quote that closes the one at `opening`, or LITERAL, BROKEN or UNFINISHED."""
    at = opening - 1
    while at >= 0 and text[at] == 32 and separator != 32:
        at -= 1
    if at >= 0 and text[at] != separator and text[at] != NEWLINE:
        return LITERAL
    at = opening + 1
    plain = True  # whether the quoted text has had no separator or line break so far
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
    """Return where the last complete record ends, or 0. Write as many records' ends as fit into `ends`.

    Quotes are ordinary characters if `separator` is negative.
    """
    at = last = count = 0
    broken = False
    while at < size:
        base = at
        at += 64
        bits = match64(text, base, NEWLINE) | (match64(text, base, QUOTE) if separator >= 0 else U(0))
        while bits:
            found = base + lowest_bit(bits)
            bits &= bits - U(1)
            if found >= size:
                break
            if text[found] == NEWLINE:
                last = found + 1
                broken = False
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
    """Replace each doubled quote in `text[first:closing]` by a single one, and return the new end."""
    at = last = first
    while at < closing:
        text[last] = text[at]
        at += 2 if text[at] == QUOTE else 1
        last += 1
    for spare in range(last, closing):
        text[spare] = 32  # Otherwise a line break that has moved would be counted twice.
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
    """Fill the arrays that `split` returns, and return the numbers of good and of bad rows."""
    at = rows = bad_count = 0
    record = 0  # the first byte of the current record
    first = 0  # the first byte of the current cell
    cell = 0  # the current cell's index in `start` and `end`, which are flat
    limit = width  # the index at which the current row's cells end
    while at < size:
        base = at
        at += 64
        separators = match64(text, base, separator)
        bits = separators | match64(text, base, NEWLINE) | match64(text, base, QUOTE)
        while bits:
            found = last = base + lowest_bit(bits)
            lowest = bits & (U(0) - bits)
            bits ^= lowest
            if lowest & separators:
                if cell < limit:
                    start[U(cell)], end[U(cell)] = first, found
                cell += 1
                first = found + 1
                continue
            broken = False
            if text[U(found)] == QUOTE:
                closing = _closing_quote(text, found, size, separator)
                if closing == LITERAL:
                    continue
                broken = closing < 0
                if not broken:
                    first = found + 1
                    found = closing
                    last = _unquote(text, first, closing)
                while text[found] != NEWLINE and (broken or text[found] != separator):
                    found += 1
                # Start a new scan after the quoted cell.
                at = found + 1
                bits = U(0)
            elif last > first and text[U(last - 1)] == 13:
                last -= 1
            if cell < limit:
                start[U(cell)], end[U(cell)] = first, last
            cell += 1
            first = found + 1
            if text[U(found)] != NEWLINE:
                continue
            # The record ends here. `filled` reaches its end only if all its cells are empty.
            filled = record
            while filled < found and (
                text[U(filled)] <= 32 or np.int64(text[U(filled)]) in (separator, QUOTE)
            ):
                filled += 1
            if broken or (filled < found and cell != limit):
                bad[bad_count, 0] = record
                bad[bad_count, 1] = 0 if broken else cell - limit + width
                bad_count += 1
            elif filled < found or (keep_empty and cell == limit and (width > 1 or text[record] == QUOTE)):
                origin[rows] = record
                rows += 1
                limit += width
            cell = limit - width
            record = first
    return rows, bad_count

"""Cells of text, the form that every input takes, and the kernels that read keys and numbers from them.

Saved models depend on the hash and on the rules for missing values here: neither may change.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import load_word
from ctr.dataset.rows import KEY, NUMBER, Array

PADDING = 64
POSITION = np.int32
FIRST = np.zeros(1, np.int64)

# What a cell holds. A CODE is a number spelt as ids are (007); GROUPED has thousands marks;
# AMBIGUOUS is 1,234 or 1.234 in a file whose decimal mark is unknown.
EMPTY, WHOLE, FRACTION, CODE, GROUPED, TRUTH, AMBIGUOUS, TEXT = range(8)
POINT, COMMA, UNKNOWN_MARK = ord("."), ord(","), 0


class ParsedNumbers(NamedTuple):
    """Cells as numbers, NaN where they are none. Each array is (rows, columns)."""

    single: Array
    double: Array
    form: Array
    irregular: bool
    """Whether any form is beyond CODE."""


class CellTable(ABC):
    """Consecutive rows, with columns addressed by position."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, columns: Array) -> Array: ...

    @abstractmethod
    def numbers(self, columns: Array) -> ParsedNumbers: ...

    @abstractmethod
    def column(self, position: int) -> "Cells": ...

    def take(self, rows: Array) -> "CellTable":
        raise NotImplementedError

    def number_lists(self, position: int) -> tuple[Array, Array] | None:
        """The offsets and values of a column that is stored as lists of fractions, and needs no parsing."""
        return None

    def with_raw_durations(self) -> "CellTable":
        """Return the same rows, with any durations, periods and intervals left as Arrow stores them."""
        return self


@dataclass(slots=True)
class Cells(CellTable):
    """A table whose cell (i, j) is `text[start[i, j]:end[i, j]]`."""

    text: Array  # UTF-8, with PADDING bytes after the last cell
    start: Array  # (rows, columns) POSITION
    end: Array
    decimal: int = POINT

    @staticmethod
    def of(texts: list[str], width: int = 1, decimal: int = POINT) -> "Cells":
        """The cells of a table `width` wide, given row by row."""
        # No UTF-8 holds the byte FF, so it can stand between cells whatever they contain.
        joined = "\0".join(texts)
        if joined.count("\0") == len(texts) - 1:
            text = padded(joined.encode(errors="replace").replace(b"\0", b"\xff") + b"\xff")
        else:
            text = padded(b"\xff".join([cell.encode(errors="replace") for cell in texts]) + b"\xff")
        start = np.empty((len(texts) // width, width), POSITION)
        end = np.empty(start.shape, POSITION)
        _find_cells(text, start, end)
        return Cells(text, start, end, decimal)

    def __len__(self) -> int:
        return len(self.start)

    def keys(self, columns: Array = FIRST) -> Array:
        """The hash of each cell's trimmed text; MISSING_KEY for a missing value."""
        keys = np.empty((len(self.start), len(columns)), KEY)
        if len(columns):
            _hash_cells(self.text, self.start, self.end, columns, self.decimal, keys.ravel())
        return keys

    def numbers(self, columns: Array = FIRST) -> ParsedNumbers:
        """Doubles are exact up to 15 digits, and within a few units in the last place beyond."""
        shape = len(self.start), len(columns)
        single, double, form = np.empty(shape, NUMBER), np.empty(shape), np.empty(shape, np.uint8)
        irregular = len(columns) > 0 and _read_numbers(
            self.text,
            self.start,
            self.end,
            columns,
            self.decimal,
            single.ravel(),
            double.ravel(),
            form.ravel(),
        )
        return ParsedNumbers(single, double, form, irregular)

    def column(self, position: int) -> "Cells":
        part = slice(position, position + 1)
        return Cells(self.text, self.start[:, part].copy(), self.end[:, part].copy(), self.decimal)

    def take(self, rows: Array) -> "Cells":
        return Cells(self.text, self.start[rows], self.end[rows], self.decimal)

    def with_rows(self, rows: Array, other: "Cells") -> "Cells":
        """With these rows replaced by those of `other`."""
        start, end = self.start.copy(), self.end.copy()
        start[rows], end[rows] = other.start + len(self.text), other.end + len(self.text)
        return Cells(np.concatenate([self.text, other.text]), start, end, self.decimal)

    def texts(self) -> list[str]:
        """Every cell as written, row by row."""
        start, end = self.start.ravel(), self.end.ravel()
        joined = np.empty(int((end - start).sum()) + len(start), np.uint8)
        _join_cells(self.text, start, end, joined)
        texts = str(joined.data, "utf-8", "replace").split("\0")[:-1]
        if len(texts) == len(start):
            return texts
        return [str(self.text[a:b].data, "utf-8", "replace") for a, b in zip(start, end, strict=True)]


def padded(data: bytes | memoryview) -> Array:
    """A copy of some bytes that kernels may read a little past."""
    text = bytearray(data)
    text += bytes(PADDING)
    return np.frombuffer(text, np.uint8)


def _word(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(text.encode(), "little"))


U = np.uint64
_ONES = U(0x0101010101010101)
_ZEROS, _HIGH, _LOWER = _ONES * U(0x30), _ONES * U(0x80), _ONES * U(0x20)
_POWERS = np.array([float(f"1e{power}") for power in range(309)])
_MISSING_IN_ANY_CASE = tuple(map(_word, ("na", "n/a", "nan", "null", "<na>", "#n/a")))
_MISSING_AS_WRITTEN = tuple(map(_word, ("None", "NaT", "\\N")))
_TRUE, _FALSE, _YES, _NO, _INF, _INFINITY = map(_word, ("true", "false", "yes", "no", "inf", "infinity"))


@kernel
def _find_cells(text: Array, start: Array, end: Array) -> None:
    at = 0
    for row in range(start.shape[0]):
        for column in range(start.shape[1]):
            start[row, column] = at
            while text[U(at)] != 0xFF:
                at += 1
            end[row, column] = at
            at += 1


@kernel
def _join_cells(text: Array, start: Array, end: Array, joined: Array) -> None:
    size = 0
    for cell in range(len(start)):
        for at in range(start[cell], end[cell]):
            joined[size] = text[at]
            size += 1
        joined[size] = 0
        size += 1


@kernel
def _mix(state: np.uint64) -> np.uint64:
    state *= U(0xFF51AFD7ED558CCD)
    state = (state ^ (state >> U(32))) * U(0xC4CEB9FE1A85EC53)
    return state ^ (state >> U(32))


@kernel
def _seed(length: np.uint64) -> np.uint64:
    return length * U(0x9E3779B97F4A7C15)


@kernel
def _lower(word: np.uint64) -> np.uint64:
    """Exact for letters; of the other bytes with bit 6 set, none is in a word that we look for."""
    return word | ((word >> U(1)) & _LOWER)


@kernel
def _is_missing(word: np.uint64) -> bool:
    return word == 0 or _lower(word) in _MISSING_IN_ANY_CASE or word in _MISSING_AS_WRITTEN


# Nearly all cells are at most eight plain bytes. A tile of cells is gathered into words, which a loop
# with no branches converts with vector instructions. It marks the rest for a general routine.
_TILE = 1024
_UNHASHED, _UNREAD = U(0xFFFFFFFF), 255


@kernel
def _gather(
    text: Array, start: Array, end: Array, columns: Array, top: int, rows: int, words: Array, lengths: Array
) -> int:
    count = 0
    for row in range(top, min(top + rows, len(start))):
        for column in columns:
            first = start[U(row), U(column)]
            words[U(count)], lengths[U(count)] = load_word(text, first), end[U(row), U(column)] - first
            count += 1
    return count


@kernel
def _mask(length: np.uint64) -> Any:
    """Ones over the first bytes of a word. Two shifts, as one by 64 is undefined."""
    half = min(length, U(8)) * U(4)
    return ~((~U(0) << half) << half)


@kernel
def _hash_words(words: Array, lengths: Array, count: int, keys: Array, base: int) -> int:
    left = 0
    for cell in range(count):
        length, mask = U(lengths[cell]), _mask(lengths[cell])
        word = words[cell] & mask
        filled = word | (_ZEROS & ~mask)
        punctuated = (filled - _ZEROS) & ~filled & _HIGH != 0
        odd = (length > U(8)) | punctuated | ((length <= U(5)) & (word & U(0xFF) > U(57)))
        key = max(_mix(_seed(length) ^ word) >> U(32), min(length, U(1)))
        keys[U(base + cell)] = _UNHASHED if odd else key
        left += odd
    return left


@kernel
def _hash_cells(text: Array, start: Array, end: Array, columns: Array, decimal: int, keys: Array) -> None:
    width = len(columns)
    rows = min(_TILE // width, len(start)) + 1
    words, lengths = np.empty(rows * width, U), np.empty(rows * width, U)
    for top in range(0, len(start), rows):
        count = _gather(text, start, end, columns, top, rows, words, lengths)
        if not _hash_words(words, lengths, count, keys, top * width):
            continue
        for row in range(top, min(top + rows, len(start))):
            for out in range(width):
                if keys[U(row * width + out)] == _UNHASHED:
                    first, last = np.int64(start[row, columns[out]]), np.int64(end[row, columns[out]])
                    keys[U(row * width + out)] = _hash_cell(text, first, last, decimal)


@inline
def _hash_cell(text: Array, first: Any, last: Any, decimal: int) -> Any:
    while first < last and text[U(first)] <= 32:
        first += 1
    while first < last and text[U(last - 1)] <= 32:
        last -= 1
    point = last - 1
    while point > first and text[U(point)] == 48:
        point -= 1
    if first < point < last - 1 and (text[point] == POINT or (text[point] == COMMA and decimal != POINT)):
        at = first + (text[first] == 45)
        while at < point and 48 <= text[at] <= 57:
            at += 1
        if at == point:
            last = point
    state, word = _seed(U(last - first)), load_word(text, first) & _mask(U(last - first))
    short = last - first <= 5
    if short and (_lower(word) == _TRUE or _lower(word) == _FALSE):
        word = _lower(word)
    state = _mix(state ^ word)
    for at in range(first + 8, last, 8):
        state = _mix(state ^ (load_word(text, at) & _mask(U(last - at))))
    return U(0) if short and _is_missing(word) else max(state >> U(32), U(1))


@kernel
def _read_words(
    words: Array, lengths: Array, count: int, single: Array, double: Array, form: Array, base: int
) -> int:
    left = 0
    for cell in range(count):
        negative = U((words[cell] & U(0xFF) == U(45)) & (lengths[cell] > U(1)))
        word, length = words[cell] >> (negative * U(8)), lengths[cell] - negative
        digits = ((word ^ _ZEROS) & _mask(length)) << ((U(64) - U(8) * length) & U(63))
        other = (digits | (digits + _ONES * U(0x76))) & _HIGH != 0
        odd = (lengths[cell] > U(8)) | other | ((word & U(0xFF) == U(48)) & (length > U(1)))
        # Neighbouring digits are summed into pairs, then fours, then the eight.
        digits = (digits * U(2561) >> U(8)) & U(0x00FF00FF00FF00FF)
        digits = (digits * U(6553601) >> U(16)) & U(0x0000FFFF0000FFFF)
        whole = np.int32(digits * U(42949672960001) >> U(32))
        value = np.float64(np.int32(-whole if negative else whole)) if length else np.nan
        single[U(base + cell)], double[U(base + cell)] = value, value
        form[U(base + cell)] = _UNREAD if odd else WHOLE if length else EMPTY
        left += odd
    return left


@kernel
def _read_numbers(
    text: Array,
    start: Array,
    end: Array,
    columns: Array,
    mark: int,
    single: Array,
    double: Array,
    form: Array,
) -> bool:
    width, irregular = len(columns), False
    rows = min(_TILE // width, len(start)) + 1
    words, lengths = np.empty(rows * width, U), np.empty(rows * width, U)
    for top in range(0, len(start), rows):
        count = _gather(text, start, end, columns, top, rows, words, lengths)
        if not _read_words(words, lengths, count, single, double, form, top * width):
            continue
        for row in range(top, min(top + rows, len(start))):
            for out in range(width):
                cell = U(row * width + out)
                if form[cell] == _UNREAD:
                    first, last = np.int64(start[row, columns[out]]), np.int64(end[row, columns[out]])
                    value, kind = _read_number(text, first, last, mark)
                    single[cell], double[cell], form[cell] = value, value, kind
                    irregular |= kind > CODE
    return irregular


@kernel
def _read_word(word: np.uint64) -> tuple[float, int]:
    if _is_missing(word):
        return np.nan, EMPTY
    word = _lower(word)
    if word in (_TRUE, _YES, _FALSE, _NO):
        return (1.0 if word in (_TRUE, _YES) else 0.0), TRUTH
    if word in (_INF, _INFINITY):
        return np.inf, FRACTION
    return np.nan, TEXT


@kernel
def _no_break_space(word: np.uint64) -> int:
    """The length of the no-break space that a word starts with, as between thousands; 0 if none."""
    return 2 if word & U(0xFFFF) == U(0xA0C2) else 3 if word & U(0xFFFFFF) == U(0xAF80E2) else 0


@kernel
def _scaled(mantissa: np.uint64, exponent: int) -> float:
    if exponent >= 0:
        return mantissa * _POWERS[min(exponent, 308)] * (1.0 if exponent <= 308 else 10.0)
    return mantissa / _POWERS[min(-exponent, 308)] / _POWERS[min(max(-exponent - 308, 0), 308)]


@inline
def _read_number(text: Array, first: Any, last: Any, mark: int) -> tuple[float, int]:
    while first < last and text[U(first)] <= 32:
        first += 1
    while first < last and text[U(last - 1)] <= 32:
        last -= 1
    sign = -1.0 if text[U(first)] == 45 else 1.0
    if last - first > 1 and (text[U(first)] == 45 or text[U(first)] == 43):
        first += 1
    mantissa, exponent, digits, run, groups = U(0), 0, 0, 0, 0
    pointed, valid, at = False, True, first
    while at < last:
        byte = text[U(at)]
        if 48 <= byte <= 57:
            if mantissa < U(10**18):
                mantissa = mantissa * U(10) + U(byte - 48)
                exponent -= pointed
            else:
                exponent += not pointed
            digits += 1
            run += 1
        elif byte > 127 and not pointed:
            space = _no_break_space(load_word(text, at))
            if not 0 < space < last - at:
                break
            valid &= run == 3 if groups else 1 <= run <= 3
            groups, run, at = groups + 1, 0, at + space - 1
        elif pointed or (byte != POINT and byte != COMMA):
            break
        elif mark == UNKNOWN_MARK or byte == mark:
            valid &= groups == 0 or run == 3
            pointed, run = True, 0
        else:
            valid &= run == 3 if groups else 1 <= run <= 3 and text[U(first)] != 48
            groups, run = groups + 1, 0
        at += 1
    valid &= digits > 0 and (pointed or groups == 0 or run == 3)
    unsure = mark == UNKNOWN_MARK and pointed and not groups and run == 3 and 4 <= digits <= 6 and at == last
    if valid and at + 1 < last and text[U(at)] | 32 == 101:
        down = text[U(at + 1)] == 45
        at += 2 if at + 2 < last and (down or text[U(at + 1)] == 43) else 1
        power = 0
        while at < last and 48 <= text[U(at)] <= 57:
            power = min(power * 10 + text[U(at)] - 48, 9999)
            at += 1
        exponent += -power if down else power
    value, kind = np.nan, TEXT
    if valid and at == last:
        value = _scaled(mantissa, exponent)
        kind = GROUPED if groups else WHOLE if value == np.floor(value) else FRACTION
        if text[U(first)] == 48:
            kind = CODE if last - first > 1 and 48 <= text[U(first + 1)] <= 57 else kind
        elif unsure:
            value, kind = np.nan, AMBIGUOUS
    elif last - first <= 8 and digits == 0:
        value, kind = _read_word(load_word(text, first) & _mask(U(last - first)))
    return sign * value + 0.0, kind

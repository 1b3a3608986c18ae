"""Tables of text cells, which every input is turned into, and the kernels that parse keys and numbers.

Saved models depend on the hash and on the rules for missing values here: neither may change.

In the kernels:

    word         eight bytes of text as one integer, with the first byte lowest
    first, last  the start of a cell, and the position just after its end
    at           the position of the next byte to read
    U(x)         x as an unsigned 64-bit integer; as an index, numba does not test it for being negative
    bytes        up to 32 blanks, 43 `+`, 45 `-`, 48 to 57 the digits, 101 `e`; `| 32` gives lower case
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.simd import load_word
from ctr.dataset.rows import KEY, NUMBER, Array

PADDING = 64  # the spare bytes after a text, because kernels load up to this many at a time
POSITION = np.int32  # the type of a byte's position in a text
FIRST_COLUMN = np.zeros(1, np.int64)

# The form of a cell: what it looks like when it is parsed as a number. Code relies on this order.
EMPTY = 0  # a missing value
WHOLE = 1
FRACTION = 2  # also infinity
CODE = 3  # a number with leading zeros, as ids have: 007
GROUPED = 4  # a number with thousands marks
TRUTH = 5  # true, false, yes or no, read as 1 or 0
AMBIGUOUS = 6  # 1,234 or 1.234 in a file whose decimal mark is unknown
TEXT = 7

# Decimal marks.
POINT = ord(".")
COMMA = ord(",")
UNKNOWN_MARK = 0


class ParsedNumbers(NamedTuple):
    """Cells parsed as numbers, with NaN where a cell is not one. Each array has the shape (rows, columns)."""

    single: Array
    """The values as float32."""
    double: Array
    """The values as float64."""
    form: Array
    """Each cell's form, from EMPTY to TEXT."""
    irregular: bool
    """Whether any cell is neither empty nor a plain number, which means that its form is above CODE."""


class CellTable(ABC):
    """Consecutive rows of an input, whose columns can be read by position as keys, numbers or text."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, columns: Array) -> Array:
        """Return the hash of each cell's trimmed text, or MISSING_KEY, with the shape (rows, columns)."""

    @abstractmethod
    def numbers(self, columns: Array) -> ParsedNumbers:
        """Parse these columns as numbers."""

    @abstractmethod
    def column(self, position: int) -> "Cells":
        """Return one column as text."""

    def take(self, rows: Array) -> "CellTable":
        """Return the rows at these indices."""
        raise NotImplementedError

    def number_lists(self, position: int) -> tuple[Array, Array] | None:
        """Return the offsets and values of a column that is stored as lists of floats; None for any other."""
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
        """Build a table of `width` columns from the texts of its cells, given row by row."""
        start = np.empty((len(texts) // width, width), POSITION)
        end = np.empty(start.shape, POSITION)
        # Joining with NUL lets all the cells be encoded at once. The padding ends the last.
        text = padded("\0".join(texts).encode(errors="replace"))
        if _find_cells(text, 0, start, end) < len(text) - PADDING:
            # A cell has a NUL of its own. UTF-8 never has the byte FF, so that can end any cell.
            text = padded(b"".join([cell.encode(errors="replace") + b"\xff" for cell in texts]))
            _find_cells(text, 0xFF, start, end)
        return Cells(text, start, end, decimal)

    def __len__(self) -> int:
        return len(self.start)

    def keys(self, columns: Array = FIRST_COLUMN) -> Array:
        keys = np.empty((len(self.start), len(columns)), KEY)
        if len(columns):
            _hash_cells(self.text, self.start, self.end, columns, self.decimal, keys.ravel())
        return keys

    def numbers(self, columns: Array = FIRST_COLUMN) -> ParsedNumbers:
        """Parse these columns as numbers. Beyond 15 digits, a double may be a few units off at the end."""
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
        """Return a copy in which the rows at these indices are replaced by the rows of `other`."""
        start, end = self.start.copy(), self.end.copy()
        start[rows], end[rows] = other.start + len(self.text), other.end + len(self.text)
        return Cells(np.concatenate([self.text, other.text]), start, end, self.decimal)

    def texts(self) -> list[str]:
        """Return every cell as it is written, row by row."""
        start, end = self.start.ravel(), self.end.ravel()
        joined = np.empty(int((end - start).sum()) + len(start), np.uint8)
        _join_cells(self.text, start, end, joined)
        texts = str(joined.data, "utf-8", "replace").split("\0")[:-1]
        if len(texts) == len(start):
            return texts
        # Some cell has a NUL in it, so decode the cells one by one.
        bounds = zip(start, end, strict=True)
        return [str(self.text[first:last].data, "utf-8", "replace") for first, last in bounds]


def padded(data: bytes | memoryview) -> Array:
    """Copy bytes into an array with PADDING zeros after them, so that kernels may read past their end."""
    text = bytearray(data)
    text += bytes(PADDING)
    return np.frombuffer(text, np.uint8)


def _word(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(text.encode(), "little"))


U = np.uint64
# Words with the same value in each byte.
_ONES = U(0x0101010101010101)
_ZEROS = _ONES * U(0x30)  # the digit 0
_HIGH = _ONES * U(0x80)  # the top bit
_LOWER = _ONES * U(0x20)  # the bit that makes a letter lower case
_POWERS = np.array([float(f"1e{power}") for power in range(309)])
_MISSING_IN_ANY_CASE = tuple(map(_word, ("na", "n/a", "nan", "null", "<na>", "#n/a")))
_MISSING_AS_WRITTEN = tuple(map(_word, ("None", "NaT", "\\N")))
_TRUE, _FALSE, _YES, _NO, _INF, _INFINITY = map(_word, ("true", "false", "yes", "no", "inf", "infinity"))


@kernel
def _find_cells(text: Array, terminator: int, start: Array, end: Array) -> int:
    """Fill in the bounds of cells that each end with the byte `terminator`, and return the last one's end."""
    at = 0
    for row in range(start.shape[0]):
        for column in range(start.shape[1]):
            start[row, column] = at
            while text[U(at)] != terminator:
                at += 1
            end[row, column] = at
            at += 1
    return at - 1


@kernel
def _join_cells(text: Array, start: Array, end: Array, joined: Array) -> None:
    """Copy the cells into `joined`, with a NUL after each."""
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
    """Put a word's letters in lower case.

    This also changes the other bytes that have bit 6 set, but no word that we look for has any of them.
    """
    return word | ((word >> U(1)) & _LOWER)


@kernel
def _is_missing(word: np.uint64) -> bool:
    return word == 0 or _lower(word) in _MISSING_IN_ANY_CASE or word in _MISSING_AS_WRITTEN


# Nearly all cells are at most eight plain bytes, so they fit in a word. The cells are gathered into words a
# tile at a time, and a loop with no branches converts these with vector instructions. That loop marks the
# other cells as _UNHASHED or _UNREAD, and a general routine then handles them one by one.
_TILE = 1024  # cells
_UNHASHED = U(0xFFFFFFFF)
_UNREAD = 255


@kernel
def _gather(
    text: Array, start: Array, end: Array, columns: Array, top: int, rows: int, words: Array, lengths: Array
) -> int:
    """Load the first word and the length of each cell in `rows` rows from `top`. Return how many."""
    count = 0
    for row in range(top, min(top + rows, len(start))):
        for column in columns:
            first = start[U(row), U(column)]
            words[U(count)] = load_word(text, first)
            lengths[U(count)] = end[U(row), U(column)] - first
            count += 1
    return count


@kernel
def _mask(length: np.uint64) -> Any:
    """Return a mask of a word's first `length` bytes. It shifts twice, because a shift by 64 is undefined."""
    half = min(length, U(8)) * U(4)
    return ~((~U(0) << half) << half)


@kernel
def _hash_words(words: Array, lengths: Array, count: int, keys: Array, base: int) -> int:
    """Hash the cells that fit a word into `keys`, from index `base`. Return how many are left _UNHASHED."""
    left = 0
    for cell in range(count):
        length = U(lengths[cell])
        mask = _mask(lengths[cell])
        word = words[cell] & mask
        filled = word | (_ZEROS & ~mask)
        punctuated = (filled - _ZEROS) & ~filled & _HIGH != 0
        # Blanks and points may have to be trimmed, and a short word may be a missing value, true or false.
        is_special = (length > U(8)) | punctuated | ((length <= U(5)) & (word & U(0xFF) > U(57)))
        key = max(_mix(_seed(length) ^ word) >> U(32), min(length, U(1)))
        keys[U(base + cell)] = _UNHASHED if is_special else key
        left += is_special
    return left


@kernel
def _hash_cells(text: Array, start: Array, end: Array, columns: Array, decimal: int, keys: Array) -> None:
    width = len(columns)
    rows = min(_TILE // width, len(start)) + 1
    words = np.empty(rows * width, U)
    lengths = np.empty(rows * width, U)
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
    """Hash any cell, after trimming it and reading 7.0 as 7 and True as true. A missing value gives 0."""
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
    state = _seed(U(last - first))
    word = load_word(text, first) & _mask(U(last - first))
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
    """Parse the whole numbers that fit a word, from index `base`. Return how many cells are left _UNREAD."""
    left = 0
    for cell in range(count):
        negative = U((words[cell] & U(0xFF) == U(45)) & (lengths[cell] > U(1)))
        word = words[cell] >> (negative * U(8))
        length = lengths[cell] - negative
        digits = ((word ^ _ZEROS) & _mask(length)) << ((U(64) - U(8) * length) & U(63))
        has_non_digit = (digits | (digits + _ONES * U(0x76))) & _HIGH != 0
        is_special = (lengths[cell] > U(8)) | has_non_digit | ((word & U(0xFF) == U(48)) & (length > U(1)))
        # Neighbouring digits are summed into pairs, then fours, then the eight.
        digits = (digits * U(2561) >> U(8)) & U(0x00FF00FF00FF00FF)
        digits = (digits * U(6553601) >> U(16)) & U(0x0000FFFF0000FFFF)
        whole = np.int32(digits * U(42949672960001) >> U(32))
        value = np.float64(np.int32(-whole if negative else whole)) if length else np.nan
        single[U(base + cell)] = value
        double[U(base + cell)] = value
        form[U(base + cell)] = _UNREAD if is_special else WHOLE if length else EMPTY
        left += is_special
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
    """Fill the flat arrays of `ParsedNumbers`, and return its `irregular`. `mark` is the decimal mark."""
    width = len(columns)
    irregular = False
    rows = min(_TILE // width, len(start)) + 1
    words = np.empty(rows * width, U)
    lengths = np.empty(rows * width, U)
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
                    single[cell] = value
                    double[cell] = value
                    form[cell] = kind
                    irregular |= kind > CODE
    return irregular


@kernel
def _read_keyword(word: np.uint64) -> tuple[float, int]:
    """Return the value and the form of a short cell that does not start with digits, such as yes or inf."""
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
    """Return the length of the no-break space, a thousands mark, that a word starts with; 0 if none."""
    return 2 if word & U(0xFFFF) == U(0xA0C2) else 3 if word & U(0xFFFFFF) == U(0xAF80E2) else 0


@kernel
def _scaled(mantissa: np.uint64, exponent: int) -> float:
    """Return `mantissa * 10**exponent`."""
    if exponent >= 0:
        return mantissa * _POWERS[min(exponent, 308)] * (1.0 if exponent <= 308 else 10.0)
    return mantissa / _POWERS[min(-exponent, 308)] / _POWERS[min(max(-exponent - 308, 0), 308)]


@inline
def _read_number(text: Array, first: Any, last: Any, mark: int) -> tuple[float, int]:
    """Return the value and the form of any cell."""
    while first < last and text[U(first)] <= 32:
        first += 1
    while first < last and text[U(last - 1)] <= 32:
        last -= 1
    sign = -1.0 if text[U(first)] == 45 else 1.0
    if last - first > 1 and (text[U(first)] == 45 or text[U(first)] == 43):
        first += 1
    mantissa = U(0)
    exponent = 0
    digits = 0
    run = 0  # the digits since the last mark
    groups = 0  # the thousands marks so far
    pointed = False  # whether the decimal mark has been passed
    valid = True
    at = first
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
            groups += 1
            run = 0
            at += space - 1
        elif pointed or (byte != POINT and byte != COMMA):
            break
        elif mark == UNKNOWN_MARK or byte == mark:
            valid &= groups == 0 or run == 3
            pointed = True
            run = 0
        else:
            valid &= run == 3 if groups else 1 <= run <= 3 and text[U(first)] != 48
            groups += 1
            run = 0
        at += 1
    valid &= digits > 0 and (pointed or groups == 0 or run == 3)
    unsure = mark == UNKNOWN_MARK and pointed and not groups and run == 3 and 4 <= digits <= 6 and at == last
    if valid and at + 1 < last and text[U(at)] | 32 == 101:
        is_negative = text[U(at + 1)] == 45
        at += 2 if at + 2 < last and (is_negative or text[U(at + 1)] == 43) else 1
        power = 0
        while at < last and 48 <= text[U(at)] <= 57:
            power = min(power * 10 + text[U(at)] - 48, 9999)
            at += 1
        exponent += -power if is_negative else power
    value = np.nan
    kind = TEXT
    if valid and at == last:
        value = _scaled(mantissa, exponent)
        kind = GROUPED if groups else WHOLE if value == np.floor(value) else FRACTION
        if text[U(first)] == 48:
            kind = CODE if last - first > 1 and 48 <= text[U(first + 1)] <= 57 else kind
        elif unsure:
            value = np.nan
            kind = AMBIGUOUS
    elif last - first <= 8 and digits == 0:
        value, kind = _read_keyword(load_word(text, first) & _mask(U(last - first)))
    return sign * value + 0.0, kind

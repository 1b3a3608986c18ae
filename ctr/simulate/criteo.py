"""The "criteo" shape: 13 counts and 26 hashed categories, distributed like those of Criteo's 2014 log.

`ctr.simulate.log` has the legend for `world`, `row_draws`, `row` and `turns`.
"""

from functools import cache

import numpy as np
import pyarrow as pa

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array
from ctr.simulate.draws import Draws, power_law

_QUANTILE_LEVELS = (0, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
# For each count column: the share of missing values, then its quantiles at `_QUANTILE_LEVELS`.
# `_write_lines` writes at most seven digits, so no value may have more.
_COUNTS = (
    (0.45, (0, 0, 1, 3, 9, 42, 500)),
    (0.00, (0, 0, 3, 38, 194, 2_300, 20_000)),
    (0.21, (0, 2, 7, 20, 53, 290, 10_000)),
    (0.21, (0, 2, 4, 10, 20, 43, 300)),
    (0.04, (0, 280, 2_700, 10_000, 33_000, 350_000, 2_000_000)),
    (0.23, (0, 9, 35, 114, 313, 1_500, 20_000)),
    (0.05, (0, 1, 3, 11, 33, 220, 3_000)),
    (0.00, (0, 2, 7, 20, 34, 48, 500)),
    (0.05, (0, 10, 40, 117, 291, 1_150, 8_000)),
    (0.45, (0, 0, 1, 1, 1, 3, 8)),
    (0.05, (0, 0, 1, 3, 6, 24, 120)),
    (0.77, (0, 0, 0, 1, 2, 17, 200)),
    (0.21, (0, 2, 5, 12, 25, 68, 1_000)),
)
# For each category: the share of missing values, the number of distinct values, and the commonest's share.
_CATEGORIES = (
    (0.00, 1_460, 0.50), (0.00, 583, 0.12), (0.04, 10_000_000, 0.035), (0.04, 2_200_000, 0.05),
    (0.00, 305, 0.67), (0.13, 23, 0.50), (0.00, 12_500, 0.011), (0.00, 633, 0.59),
    (0.00, 3, 0.89), (0.00, 93_000, 0.25), (0.00, 5_700, 0.018), (0.04, 8_400_000, 0.035),
    (0.00, 3_200, 0.018), (0.00, 27, 0.36), (0.00, 15_000, 0.016), (0.04, 5_500_000, 0.035),
    (0.00, 10, 0.44), (0.00, 5_700, 0.041), (0.43, 2_200, 0.59), (0.43, 3, 0.35),
    (0.04, 7_000_000, 0.035), (0.79, 17, 0.54), (0.00, 15, 0.44), (0.04, 290_000, 0.063),
    (0.43, 104, 0.27), (0.43, 140_000, 0.084),
)  # fmt: skip
# The pairs of categories, and of counts, that interact. Columns are numbered from 1, as in their names.
_CATEGORY_PAIRS = ((1, 2), (2, 14), (6, 17), (14, 23), (8, 18), (10, 17), (13, 23), (20, 25))
_COUNT_PAIRS = ((2, 8), (5, 9), (7, 11))
_RENEWED_ABOVE = 100  # drift replaces a column's ids only if it has more distinct values than this
# Values are interpolated between quantiles, the knots. A power function for each would take most of the time.
_KNOT_BITS = 12
_KNOTS = np.linspace(0, 1, (1 << _KNOT_BITS) + 1)
# The ASCII digits of each number from 0000 to 9999, as one word.
_FOUR_DIGITS = np.frombuffer(b"".join(b"%04d" % number for number in range(10_000)), "<u4")


def draw(world: Draws, row_draws: Draws, row: Array, turns: Array) -> tuple[dict[str, pa.Array], Array]:
    """Return the feature columns of these consecutive rows, and their true logits without the intercept."""
    counts, count_logit = _counts(world, row_draws, row, turns)
    categories, category_logit = _categories(world, row_draws, row, turns)
    return counts | categories, (count_logit + category_logit).astype(np.float64)


def delimited(table: pa.Table, separator: str) -> pa.Buffer:
    """Return the label and features as lines of text. This is several times as fast as Arrow's CSV writer."""
    columns = [column.chunk(0) for column in table.columns]
    number_columns = columns[: -len(_CATEGORIES)]
    id_columns = columns[-len(_CATEGORIES) :]
    # Pad the rows, because rows of a power-of-two length would compete for the same sets of the CPU's cache.
    numbers = np.empty((len(number_columns), len(table) + 16), np.int32)
    ids = np.empty((len(id_columns), len(table) + 8), np.uint64)
    for index, column in enumerate(number_columns):
        numbers[index, : len(table)] = column.fill_null(-1)
    for index, column in enumerate(id_columns):
        # Every id has eight characters, so a column's text can be read as one uint64 for each row.
        validity, _, digits = column.buffers()
        words = pa.Array.from_buffers(pa.uint64(), len(table), [validity, digits])
        ids[index, : len(table)] = words.fill_null(0)
    text = np.empty(len(table) * (8 * len(number_columns) + 9 * len(id_columns)), np.uint8)
    length = _write_lines(numbers, ids, len(table), ord(separator), text)
    return pa.py_buffer(text[:length])


def _counts(world: Draws, row_draws: Draws, row: Array, turns: Array) -> tuple[dict[str, pa.Array], Array]:
    """Return the count columns and their logits: a wave for each, and a chequerboard for some pairs."""
    columns = {}
    waves = {}
    gaps = row_draws.uniform("count gaps", row)  # one draw for all columns, so they go missing together
    turns = turns.astype(np.float32)
    for number, (missing, quantiles) in enumerate(_COUNTS, 1):
        name = f"I{number}"
        present = gaps >= missing
        value = _sample(row_draws, name, row, _count_knots(quantiles))
        columns[name] = pa.Array.from_buffers(pa.int32(), len(row), [_validity(present), pa.py_buffer(value)])
        offset, speed = world.uniform(f"{name} phase", np.arange(2)).tolist()
        height = np.log(value.astype(np.float32) + 1) / float(np.log1p(quantiles[-2]))
        waves[number] = np.sin(2 * np.pi * (height + offset + (0.2 + 0.2 * speed) * turns)) * present
    steps = sum(np.sign(waves[left] * waves[right]) for left, right in _COUNT_PAIRS)
    return columns, 0.2 * np.sum(list(waves.values()), axis=0) + 0.2 * steps


def _categories(
    world: Draws, row_draws: Draws, row: Array, turns: Array
) -> tuple[dict[str, pa.Array], Array]:
    """Return the category columns and their logits: an effect for each id, and low-rank pairs."""
    columns = {}
    traits = {}  # for each column, shape (4, rows): each row's effect, and then its three factors
    gaps = row_draws.uniform("category gaps", row)
    offsets = np.arange(0, 8 * len(row) + 1, 8, dtype=np.int32)
    logit = np.zeros(len(row), np.float32)
    for number, (missing, count, commonest) in enumerate(_CATEGORIES, 1):
        name = f"C{number}"
        present = gaps >= missing
        rank = _sample(row_draws, name, row, _category_knots(count, commonest))
        text = np.empty(len(row), np.uint64)
        traits[number] = np.empty((4, len(row)), np.float32)
        pace = float(count > _RENEWED_ABOVE)
        _describe_ids(rank, present, turns, pace, world.salt(name), text, traits[number])
        buffers = [_validity(present), pa.py_buffer(offsets), pa.py_buffer(text)]
        columns[name] = pa.Array.from_buffers(pa.string(), len(row), buffers)
        logit += 0.3 * traits[number][0]
    for left, right in _CATEGORY_PAIRS:
        logit += 0.35 * (traits[left][1:] * traits[right][1:]).sum(axis=0)
    return columns, logit


def _validity(present: Array) -> pa.Buffer:
    """Return a boolean array as the bitmap with which Arrow marks the values that are not null."""
    return pa.py_buffer(np.packbits(present, bitorder="little"))


def _sample(row_draws: Draws, name: str, row: Array, knots: Array) -> Array:
    """Draw a whole number for each row from the distribution that has the quantiles `knots`."""
    value = np.empty(len(row), np.int32)
    _interpolate(row, row_draws.salt(name), knots, value)
    return value


@cache
def _count_knots(quantiles: tuple[int, ...]) -> Array:
    """Return a count's quantiles at `_KNOTS`, interpolated on a log scale, plus 0.5 for rounding."""
    return np.expm1(np.interp(_KNOTS, _QUANTILE_LEVELS, np.log1p(quantiles))) + 0.5


@cache
def _category_knots(count: int, commonest: float) -> Array:
    """Return the quantiles of the power law over `count` ranks that gives rank 0 the share `commonest`."""
    skews = np.arange(0.005, 5, 0.01)
    shares = (2 ** (1 - skews) - 1) / ((count + 1) ** (1 - skews) - 1)
    return np.minimum(power_law(_KNOTS, count, skews[np.abs(shares - commonest).argmin()]), count - 1e-6)


@inline
def _mix(index: np.uint64, salt: np.uint64) -> np.uint64:
    """Return SplitMix64's output at `index`, as `Draws.bits` does outside kernels."""
    bits = index * np.uint64(0x9E3779B97F4A7C15) + salt
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inline
def _hex(bits: np.uint64) -> np.uint64:
    """Return eight ASCII hex digits in one word, made from the low four bits of each byte of `bits`."""
    digits = bits & np.uint64(0x0F0F0F0F0F0F0F0F)
    letters = (digits + np.uint64(0x0606060606060606)) >> np.uint64(4) & np.uint64(0x0101010101010101)
    return digits + np.uint64(0x3030303030303030) + letters * np.uint64(39)


@inline
def _put_word(text: Array, start: int, word: np.uint64) -> None:
    """Write the eight bytes of `word`, lowest first, at `text[start:]`."""
    for byte in range(8):
        text[np.uint64(start + byte)] = word >> np.uint64(8 * byte)


@kernel
def _interpolate(row: Array, salt: np.uint64, knots: Array, value: Array) -> None:
    for index in range(len(row)):
        bits = _mix(np.uint64(row[index]), salt)
        knot = bits >> np.uint64(64 - _KNOT_BITS)
        low, high = knots[knot], knots[knot + np.uint64(1)]
        value[index] = low + (high - low) * (np.uint32(bits) / 2.0**32)


@kernel
def _describe_ids(
    rank: Array, present: Array, turns: Array, pace: float, salt: np.uint64, text: Array, traits: Array
) -> None:
    """Fill `text` with each row's id, and `traits` with that id's effect and three factors.

    Traits are uniform from -1 to 1, and 0 where the id is missing. `pace` is 1 if drift replaces the column's
    ids, and otherwise 0.
    """
    for row in range(len(rank)):
        # Under drift, each popularity rank passes to a new id once a turn, each at a different moment.
        renewal = np.uint32(_mix(np.uint64(rank[row]), ~salt)) / 2.0**32
        identity = _mix(np.uint64(rank[row] + (np.int64(pace * turns[row] + renewal) << 32)), salt)
        text[row] = _hex(identity)
        bits = _mix(identity, salt)
        scale = np.float32(present[row]) / np.float32(2**15)
        for trait in range(4):
            traits[trait, row] = np.float32(np.int16(bits >> np.uint64(16 * trait))) * scale


@kernel
def _write_lines(numbers: Array, ids: Array, rows: int, separator: int, text: Array) -> int:
    """Write the rows into `text`, and return its length. A negative number or an id of 0 is an empty cell."""
    length = 0
    for row in range(rows):
        for column in range(len(numbers)):
            value = numbers[column, row]
            width = (value >= 0) + (value > 9) + (value > 99) + (value > 999)
            width += (value > 9_999) + (value > 99_999) + (value > 999_999)
            # Make eight digits and shift out the leading zeros. A loop over the width would be mispredicted.
            high, low = divmod(np.uint32(max(value, 0)), np.uint32(10_000))
            digits = np.uint64(_FOUR_DIGITS[high]) | np.uint64(_FOUR_DIGITS[low]) << np.uint64(32)
            _put_word(text, length, digits >> np.uint64(-8 * width & 63))
            text[np.uint64(length + width)] = separator
            length += width + 1
        for column in range(len(ids)):
            spelling = ids[column, row]
            _put_word(text, length, spelling)
            length += 8 * (spelling != 0) + 1
            text[np.uint64(length - 1)] = separator
        text[length - 1] = ord("\n")
    return length

"""The "criteo" shape: 13 counts and 26 hashed categories, spread like those of Criteo's 2014 log."""

from functools import cache

import numpy as np
import pyarrow as pa

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array
from ctr.simulate.draws import Draws, power_law

_LEVELS = (0, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
# The missing share, then the value at each of _LEVELS. `_spell` writes at most seven digits.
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
# The missing share, the number of distinct values, and the share of the commonest.
_CATEGORIES = (
    (0.00, 1_460, 0.50), (0.00, 583, 0.12), (0.04, 10_000_000, 0.035), (0.04, 2_200_000, 0.05),
    (0.00, 305, 0.67), (0.13, 23, 0.50), (0.00, 12_500, 0.011), (0.00, 633, 0.59),
    (0.00, 3, 0.89), (0.00, 93_000, 0.25), (0.00, 5_700, 0.018), (0.04, 8_400_000, 0.035),
    (0.00, 3_200, 0.018), (0.00, 27, 0.36), (0.00, 15_000, 0.016), (0.04, 5_500_000, 0.035),
    (0.00, 10, 0.44), (0.00, 5_700, 0.041), (0.43, 2_200, 0.59), (0.43, 3, 0.35),
    (0.04, 7_000_000, 0.035), (0.79, 17, 0.54), (0.00, 15, 0.44), (0.04, 290_000, 0.063),
    (0.43, 104, 0.27), (0.43, 140_000, 0.084),
)  # fmt: skip
_PAIRS = ((1, 2), (2, 14), (6, 17), (14, 23), (8, 18), (10, 17), (13, 23), (20, 25))
_COUNT_PAIRS = ((2, 8), (5, 9), (7, 11))
_RENEWED_ABOVE = 100  # a column with fewer values keeps them under drift
# Values are read off a table of quantiles, as a power function for each would take most of the time.
_KNOT_BITS = 12
_KNOTS = np.linspace(0, 1, (1 << _KNOT_BITS) + 1)
_FOUR_DIGITS = np.frombuffer(b"".join(b"%04d" % number for number in range(10_000)), "<u4")


def draw(world: Draws, dice: Draws, row: Array, turns: Array) -> tuple[dict[str, pa.Array], Array]:
    """The feature columns of these consecutive rows, and their logits before the intercept."""
    counts, count_logit = _counts(world, dice, row, turns)
    categories, category_logit = _categories(world, dice, row, turns)
    return counts | categories, (count_logit + category_logit).astype(np.float64)


def delimited(table: pa.Table, separator: str) -> pa.Buffer:
    """The label and features as lines of text, several times as fast as Arrow's general CSV writer."""
    columns = [column.chunk(0) for column in table.columns]
    whole, hashed = columns[: -len(_CATEGORIES)], columns[-len(_CATEGORIES) :]
    # Rows of a power-of-two length would all compete for the same sets of the CPU's cache.
    numbers = np.empty((len(whole), len(table) + 16), np.int32)
    ids = np.empty((len(hashed), len(table) + 8), np.uint64)
    for at, column in enumerate(whole):
        numbers[at, : len(table)] = column.fill_null(-1)
    for at, column in enumerate(hashed):
        validity, _, digits = column.buffers()
        words = pa.Array.from_buffers(pa.uint64(), len(table), [validity, digits])
        ids[at, : len(table)] = words.fill_null(0)
    text = np.empty(len(table) * (8 * len(whole) + 9 * len(hashed)), np.uint8)
    return pa.py_buffer(text[: _spell(numbers, ids, len(table), ord(separator), text)])


def _counts(world: Draws, dice: Draws, row: Array, turns: Array) -> tuple[dict[str, pa.Array], Array]:
    columns, waves = {}, {}
    gaps, age = dice.uniform("count gaps", row), turns.astype(np.float32)
    for number, (missing, quantiles) in enumerate(_COUNTS, 1):
        name, present = f"I{number}", gaps >= missing
        value = _sample(dice, name, row, _count_knots(quantiles))
        columns[name] = pa.Array.from_buffers(pa.int32(), len(row), [_validity(present), pa.py_buffer(value)])
        offset, speed = world.uniform(f"{name} phase", np.arange(2)).tolist()
        height = np.log(value.astype(np.float32) + 1) / float(np.log1p(quantiles[-2]))
        waves[number] = np.sin(2 * np.pi * (height + offset + (0.2 + 0.2 * speed) * age)) * present
    steps = sum(np.sign(waves[left] * waves[right]) for left, right in _COUNT_PAIRS)
    return columns, 0.2 * np.sum(list(waves.values()), axis=0) + 0.2 * steps


def _categories(world: Draws, dice: Draws, row: Array, turns: Array) -> tuple[dict[str, pa.Array], Array]:
    columns, traits = {}, {}
    gaps, offsets = dice.uniform("category gaps", row), np.arange(0, 8 * len(row) + 1, 8, dtype=np.int32)
    logit = np.zeros(len(row), np.float32)
    for number, (missing, count, commonest) in enumerate(_CATEGORIES, 1):
        name, present = f"C{number}", gaps >= missing
        rank = _sample(dice, name, row, _category_knots(count, commonest))
        text, traits[number] = np.empty(len(row), np.uint64), np.empty((4, len(row)), np.float32)
        pace = float(count > _RENEWED_ABOVE)
        _describe(rank, present, turns, pace, world.salt(name), text, traits[number])
        buffers = [_validity(present), pa.py_buffer(offsets), pa.py_buffer(text)]
        columns[name] = pa.Array.from_buffers(pa.string(), len(row), buffers)
        logit += 0.3 * traits[number][0]
    for left, right in _PAIRS:
        logit += 0.35 * (traits[left][1:] * traits[right][1:]).sum(axis=0)
    return columns, logit


def _validity(present: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(present, bitorder="little"))


def _sample(dice: Draws, name: str, row: Array, knots: Array) -> Array:
    value = np.empty(len(row), np.int32)
    _interpolate(row, dice.salt(name), knots, value)
    return value


@cache
def _count_knots(quantiles: tuple[int, ...]) -> Array:
    return np.expm1(np.interp(_KNOTS, _LEVELS, np.log1p(quantiles))) + 0.5


@cache
def _category_knots(count: int, commonest: float) -> Array:
    """The quantiles of the power law that gives rank 0 this share."""
    skews = np.arange(0.005, 5, 0.01)
    shares = (2 ** (1 - skews) - 1) / ((count + 1) ** (1 - skews) - 1)
    return np.minimum(power_law(_KNOTS, count, skews[np.abs(shares - commonest).argmin()]), count - 1e-6)


@inline
def _mix(index: np.uint64, salt: np.uint64) -> np.uint64:
    bits = index * np.uint64(0x9E3779B97F4A7C15) + salt
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inline
def _hex(bits: np.uint64) -> np.uint64:
    """Eight ASCII hex digits, from the low half of each byte."""
    digits = bits & np.uint64(0x0F0F0F0F0F0F0F0F)
    letters = (digits + np.uint64(0x0606060606060606)) >> np.uint64(4) & np.uint64(0x0101010101010101)
    return digits + np.uint64(0x3030303030303030) + letters * np.uint64(39)


@inline
def _put(text: Array, at: int, word: np.uint64) -> None:
    for byte in range(8):
        text[np.uint64(at + byte)] = word >> np.uint64(8 * byte)


@kernel
def _interpolate(row: Array, salt: np.uint64, knots: Array, value: Array) -> None:
    for at in range(len(row)):
        bits = _mix(np.uint64(row[at]), salt)
        knot = bits >> np.uint64(64 - _KNOT_BITS)
        low, high = knots[knot], knots[knot + np.uint64(1)]
        value[at] = low + (high - low) * (np.uint32(bits) / 2.0**32)


@kernel
def _describe(
    rank: Array, present: Array, turns: Array, pace: float, salt: np.uint64, text: Array, traits: Array
) -> None:
    """Each id's spelling, and its effect and three factors, which are uniform on (-1, 1)."""
    for at in range(len(rank)):
        # Each rank passes to a new id once a turn, at a moment of its own.
        renewal = np.uint32(_mix(np.uint64(rank[at]), ~salt)) / 2.0**32
        identity = _mix(np.uint64(rank[at] + (np.int64(pace * turns[at] + renewal) << 32)), salt)
        text[at] = _hex(identity)
        bits = _mix(identity, salt)
        scale = np.float32(present[at]) / np.float32(2**15)
        for trait in range(4):
            traits[trait, at] = np.float32(np.int16(bits >> np.uint64(16 * trait))) * scale


@kernel
def _spell(numbers: Array, ids: Array, rows: int, separator: int, text: Array) -> int:
    """Fill `text` and return its length. A negative number or an id of 0 is an empty cell."""
    at = 0
    for row in range(rows):
        for column in range(len(numbers)):
            value = numbers[column, row]
            width = (value >= 0) + (value > 9) + (value > 99) + (value > 999)
            width += (value > 9_999) + (value > 99_999) + (value > 999_999)
            # Eight digits always, less the leading zeros: a loop over the width would be mispredicted.
            high, low = divmod(np.uint32(max(value, 0)), np.uint32(10_000))
            digits = np.uint64(_FOUR_DIGITS[high]) | np.uint64(_FOUR_DIGITS[low]) << np.uint64(32)
            _put(text, at, digits >> np.uint64(-8 * width & 63))
            text[np.uint64(at + width)] = separator
            at += width + 1
        for column in range(len(ids)):
            spelling = ids[column, row]
            _put(text, at, spelling)
            at += 8 * (spelling != 0) + 1
            text[np.uint64(at - 1)] = separator
        text[at - 1] = ord("\n")
    return at

"""Infers whether a column of text holds numbers in some spelling, and which texts mark a missing number."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ctr.readers.inference.names import Hint
from ctr.readers.parts import quoted
from ctr.readers.values.amounts import PARSERS, duration, is_currency, is_symbol, split_amount
from ctr.schema import Column

MOST_MARKERS = 3
# A column with at most this many distinct values is also a category, and any other text is one more value.
FEW_VALUES = 20
_MOST_TRIED = 200  # the distinct values on which a spelling is tried before it is checked on all

_log = logging.getLogger("ctr")


def is_marker(text: str) -> bool:
    """Return whether a text may stand for a missing number, as ? and unknown may, and $3 and 12x may not."""
    return len(text) <= 30 and not re.search(r"\d", text)


def are_markers(texts: set[str]) -> bool:
    """Return whether a column's distinct non-numbers are few, and may all stand for a missing number."""
    return len(texts) <= MOST_MARKERS and all(map(is_marker, texts))


def are_versions(name: str, texts: set[str]) -> bool:
    """Return whether these distinct values are versions, which 4.1 beside 4.10 proves."""
    dotted = {text for text in texts if "." in text and re.match(r"[vV]?\d+\.\d", text)}
    if 2 * len(dotted) < len(texts):
        return False
    # Prices may also be written with and without their last zero, but they are many and reach .50 and beyond.
    unlike_prices = len(texts) <= 100 and all(re.match(r"\d+\.([1-3]\d|\d)(\.|$)", text) for text in dotted)
    has_twins = any(f"{text}0" in dotted and not text.endswith(".0") for text in dotted)
    if any(text.count(".") > 1 or not text[0].isdigit() for text in dotted):  # no number is written so
        return (unlike_prices and has_twins) or Hint.VERSION.is_in(name)
    return unlike_prices and (has_twins or Hint.VERSION.is_in(name))


def may_be_quantities(name: str, texts: set[str]) -> bool:
    """Return whether `quantity_column` is worth trying. This quick test rules out most columns of ids."""
    tried = [text for text in _spread_sample(sorted(texts)) if not is_marker(text)]
    if Hint.ID.ends(name) and all(map(str.isalnum, tried)):  # 12B may be an id as well as an amount
        return False
    return 3 * sum(map(_looks_like_quantity, tried)) > len(tried)


def _looks_like_quantity(text: str) -> bool:
    is_clock_or_interval = re.search(r"[:(\[]|[ap]m$", text, re.IGNORECASE)
    return bool(is_clock_or_interval or split_amount(text) or duration(text) is not None)


def _spread_sample(values: list[str]) -> list[str]:
    return values[:: len(values) // _MOST_TRIED + 1]


def quantity_column(name: str, texts: set[str], decimal: Literal[".", ","] | None) -> Column | None:
    """Return a column with the spelling that all these texts fit, apart from a few markers; or None.

    `texts` are the column's distinct cells other than plain numbers.
    """
    markers = {text for text in texts if is_marker(text)}
    values = sorted(texts - markers)
    if not values or len(markers) > MOST_MARKERS:
        return None
    tried = _spread_sample(values)
    for column in _plausible_spellings(name, values, tried, decimal):
        parse = PARSERS[column.spelling]
        fitting = [text for text in tried if parse(text, column) is not None]
        if 2 * len(fitting) <= len(tried):
            continue
        misfit = next((text for text in values if parse(text, column) is None), None)
        if misfit is not None:
            if len(values) > FEW_VALUES and column.spelling != "time of day":
                _log.warning(
                    f"Column {name!r} holds numbers such as {quoted(fitting[0])}, but also {quoted(misfit)}, "
                    "so it is not read as numbers. Write them all alike."
                )
            continue
        if len(column.units) > 1:
            _log.warning(
                f"Column {name!r} mixes {' and '.join(column.units)}. The amounts are not converted."
            )
        if column.kind == "number" and len(values) > FEW_VALUES:
            return replace(column, markers=tuple(sorted(markers)))
        return replace(column, kind="integer")
    return None


def _plausible_spellings(
    name: str, values: list[str], tried: list[str], decimal: Literal[".", ","] | None
) -> Iterator[Column]:
    """Yield a column for each spelling that is worth trying, in order of preference."""
    # Only a half-open interval counts, because a pair such as [0, 1] is a list or a vector.
    if any(re.fullmatch(r"\(.*\]|\[.*\)", text) for text in tried):
        yield Column(name, "integer", spelling="interval")
    if _look_like_times_of_day(tried) and not Hint.DURATION.is_in(name):
        yield Column(name, "integer", spelling="time of day")
    yield Column(name, "number", spelling="duration")
    are_mostly_amounts = 2 * sum(split_amount(text) is not None for text in tried) > len(tried)
    if are_mostly_amounts and (column := _amount_column(name, values, decimal)):
        yield column


def _look_like_times_of_day(texts: list[str]) -> bool:
    return (
        all(":" in text or text.lower().endswith("m") for text in texts)
        and any(":" in text or text.lower().endswith(("am", "pm")) for text in texts)
        and "day" not in "".join(texts)
        # If the colons vary, as with 59:10 beside 1:02:03, the shorter cells are minutes and seconds.
        and len({text.count(":") for text in texts}) == 1
    )


def _amount_column(name: str, values: list[str], decimal: Literal[".", ","] | None) -> Column | None:
    """Return a column of amounts with the units and the decimal mark of these values, if they have a unit."""
    amounts = [amount for amount in map(split_amount, values) if amount]
    unit_counts = Counter(amount.unit for amount in amounts if amount.unit)
    # Currencies may be mixed. Of other units, only the commonest is allowed.
    units = sorted(unit_counts) if all(map(is_currency, unit_counts)) else [unit_counts.most_common(1)[0][0]]
    # Letters make a unit only if most values have it, because hexadecimal ids end in letters too.
    is_usual = len(values) > FEW_VALUES and 2 * sum(unit_counts[unit] for unit in units) > len(amounts)
    if not units or not (all(map(is_symbol, units)) or is_usual):
        return None
    proved_marks = Counter(amount.decimal for amount in amounts)
    if proved_marks[","] > proved_marks["."]:
        decimal = ","
    elif proved_marks["."]:
        decimal = "."
    return Column(name, "number", spelling="amount", units=tuple(units), decimal=decimal or ".")

"""Tells whether a column of text holds numbers in some spelling, and which text marks a missing one."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ctr.readers.inference.names import mentions, named_as_id
from ctr.readers.parts import shown
from ctr.readers.values.amounts import READERS, is_currency, is_symbol, split_amount
from ctr.schema import Column

MOST_MARKERS = 3
FEW_VALUES = 20
"""So few numbers are categories too, and then other text is one more."""
_DURATION_NAMES = r"duration|length|elapsed|dwell|watch(ed)?|spent|away|since|runtime|delay|wait|age"
_VERSION_NAMES = r"version|ver|build|release|sdk|firmware|osv"
_TRIED = 200

_log = logging.getLogger("ctr")


def is_marker(text: str) -> bool:
    """Whether text may stand for a missing number, as ? and unknown do, and $3 and 12x do not."""
    return len(text) <= 30 and not re.search(r"\d", text)


def are_versions(name: str, texts: set[str]) -> bool:
    """Whether these distinct values are named as versions, or include both 4.1 and 4.10."""
    dotted = {text for text in texts if "." in text and re.match(r"[vV]?\d+\.\d", text)}
    if 2 * len(dotted) < len(texts):
        return False
    # Prices that are written with and without their last zero are many, and soon reach .50 and beyond.
    is_short = len(texts) <= 100 and all(re.match(r"\d+\.([1-3]\d|\d)(\.|$)", text) for text in dotted)
    twins = any(f"{text}0" in dotted and not text.endswith(".0") for text in dotted)
    return mentions(name, _VERSION_NAMES) or (is_short and twins)


def may_be_quantities(name: str, texts: set[str]) -> bool:
    """A quick test, on a few distinct cells, that spares most ids the reading of their whole column."""
    some, lasting = (
        [text for text in sorted(texts)[:: len(texts) // _TRIED + 1] if not is_marker(text)],
        Column(name, "number"),
    )
    spelt = (
        re.search(r"[:(\[]|[ap]m$", text, re.IGNORECASE)
        or split_amount(text)
        or READERS["duration"](text, lasting) is not None
        for text in some
    )
    return not named_as_id(name) and 3 * sum(map(bool, spelt)) > len(some)


def quantity_column(name: str, texts: set[str], decimal: Literal[".", ","] | None) -> Column | None:
    """From a column's distinct cells other than plain numbers. All must fit one spelling, or be markers."""
    markers = {text for text in texts if is_marker(text)}
    values = sorted(texts - markers)
    if not values or len(markers) > MOST_MARKERS:
        return None
    some = values[:: len(values) // _TRIED + 1]
    for column in _candidates(name, values, some, decimal):
        read = READERS[column.spelling]
        if 2 * sum(read(text, column) is not None for text in some) <= len(some):
            continue
        if (stray := next((text for text in values if read(text, column) is None), None)) is not None:
            if len(values) > FEW_VALUES and column.spelling != "time of day":
                example = next(text for text in some if read(text, column) is not None)
                _log.warning(
                    f"Column {name!r} holds numbers such as {shown(example)}, but also {shown(stray)}, so it "
                    "is not read as numbers. Write them all alike."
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


def _candidates(
    name: str, values: list[str], some: list[str], decimal: Literal[".", ","] | None
) -> Iterator[Column]:
    # Pairs such as [0, 1] are lists or vectors.
    if any(re.fullmatch(r"\(.*\]|\[.*\)", text) for text in some):
        yield Column(name, "integer", spelling="interval")
    is_clock = all(":" in text or text.lower().endswith("m") for text in some) and "day" not in "".join(some)
    is_clock &= any(":" in text or text.lower().endswith(("am", "pm")) for text in some)
    # 59:10 beside 1:02:03 is minutes and seconds.
    is_even = len({text.count(":") for text in some}) == 1
    if is_clock and is_even and not mentions(name, _DURATION_NAMES):
        yield Column(name, "integer", spelling="time of day")
    yield Column(name, "number", spelling="duration")
    if 2 * sum(split_amount(text) is not None for text in some) > len(some):
        amounts = [found for found in map(split_amount, values) if found]
        counts = Counter(found.unit for found in amounts if found.unit)
        units = sorted(counts) if all(map(is_currency, counts)) else [counts.most_common(1)[0][0]]
        # Letters make a unit only if nearly all values have it: ids in hexadecimal end in letters too.
        is_usual = len(values) > FEW_VALUES and 2 * sum(counts[unit] for unit in units) > len(amounts)
        if units and (all(map(is_symbol, units)) or is_usual):
            marks = Counter(found.decimal for found in amounts)
            proved: Literal[".", ","] | None = "," if marks[","] > marks["."] else "." if marks["."] else None
            yield Column(
                name, "number", spelling="amount", units=tuple(units), decimal=proved or decimal or "."
            )

"""Converts Python values to the text of cells."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from numbers import Number

import numpy as np

from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.values.lists import ITEM, LIST, MAPPING

_SEQUENCES = (list, tuple, np.ndarray)
# `str` writes these types as a file would.
PLAIN_TYPES = frozenset({str, int, float, bool, np.int64, np.float64, np.float32, np.str_})


def cell_texts(values: Iterable[object]) -> list[str]:
    """Return the `cell_text` of each value, with no call of it for the plain ones."""
    return [f"{value!s}" if type(value) in PLAIN_TYPES else cell_text(value) for value in values]


def cell_text(value: object) -> str:
    """Return a value as a file would hold it. A list or mapping gets the native form of `lists.py`."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return MAPPING + ITEM.join(_features(value, "", 1))
    if isinstance(value, set | frozenset):
        return LIST + ITEM.join(sorted(_items(list(value), 1)))
    if isinstance(value, _SEQUENCES) and getattr(value, "shape", None) != ():
        return LIST + ITEM.join(_items(value, 1))
    # Python writes a decimal below a millionth with an exponent, even zero: 0E-9. Arrow's have 76 digits.
    if isinstance(value, Decimal) and -76 <= value.adjusted() < 0:
        return f"{value:f}"
    return str(value)


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise DataError(f"a value is nested deeper than the limit of {limits.NESTING}")


def _items(value: object, depth: int) -> Iterator[str]:
    """Yield the scalars in nested lists. A scalar inside a mapping becomes `key=scalar`."""
    _check_depth(depth)
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from (f"{name}={item}" for item in _items(inner, depth + 1))
    elif isinstance(value, _SEQUENCES):
        for inner in value:
            if type(inner) in PLAIN_TYPES:
                yield str(inner).replace(ITEM, " ")
            else:
                yield from _items(inner, depth + 1)
    elif value is not None:
        yield cell_text(value).replace(ITEM, " ")


def _features(mapping: Mapping[object, object], prefix: str, depth: int) -> Iterator[str]:
    """Yield feature names and values in turn. Anything but a number is `name=text`, with the value 1."""
    _check_depth(depth)
    for key, value in mapping.items():
        name = f"{prefix}{key}".replace(ITEM, " ")
        if type(value) is str:  # the commonest case, which needs none of the slower tests
            yield from (f"{name}={value.replace(ITEM, ' ')}", "1")
        elif isinstance(value, Number):
            yield from (name, str(value))
        elif isinstance(value, Mapping):
            yield from _features(value, f"{name}.", depth + 1)
        else:
            for item in _items(value, depth):
                yield from (f"{name}={item}", "1")

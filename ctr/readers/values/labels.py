"""Parses labels: either in one of their usual spellings, or as classes of which one is positive."""

from typing import Any

import numpy as np

from ctr.dataset.rows import MISSING_KEY, NUMBER, Array
from ctr.errors import DataError
from ctr.readers.parts import quoted
from ctr.readers.values.cells import Cells
from ctr.readers.values.python_values import cell_text

USUAL_LABELS = "0/1, -1/1, true/false or yes/no"


def not_labels(values: Array) -> Array:
    """Mark the numbers other than 0, 1 and -1. NaN is marked too."""
    return (values != 0) & (np.abs(values) != 1)


def class_keys(texts: list[str]) -> Array:
    """Return a key for each label that is the same in any letter case, or MISSING_KEY if it is missing."""
    filled = Cells.of(texts).keys()[:, 0] != MISSING_KEY
    return Cells.of([text.casefold() for text in texts]).keys()[:, 0] * filled


def labels_of(values: Any) -> Array:
    """Convert labels to 0 and 1.

    Args:
        values: An array or sequence of 0/1, -1/1, true/false or yes/no, as numbers, booleans or text in any
            letter case. It is flattened.

    Returns:
        A float32 array with 1 for a click and 0 otherwise.

    Raises:
        DataError: If a value is missing or is none of these.

    Examples:
        >>> labels_of(["yes", "FALSE", -1, 1.0])
        array([1., 0., 0., 1.], dtype=float32)
    """
    given = np.asarray(values).ravel()
    if given.dtype.kind in "biuf":
        numbers = given.astype(float)
    else:
        numbers = Cells.of([cell_text(value) for value in given]).numbers().double[:, 0]
    wrong = np.flatnonzero(not_labels(numbers))
    if len(wrong):
        label = quoted(cell_text(given[wrong[0]]))
        raise DataError(f"row {wrong[0] + 1}: the label {label} is not one of {USUAL_LABELS}")
    return (numbers > 0).astype(NUMBER)

"""Labels in their usual spellings, or as classes of which one is named positive."""

from typing import Any

import numpy as np

from ctr.dataset.rows import MISSING_KEY, NUMBER, Array
from ctr.errors import DataError
from ctr.readers.parts import shown
from ctr.readers.values.cells import Cells
from ctr.readers.values.python_values import spell

USUAL_LABELS = "0/1, -1/1, true/false or yes/no"


def not_labels(values: Array) -> Array:
    return (values != 0) & (np.abs(values) != 1)


def class_keys(texts: list[str]) -> Array:
    """A key for each label, the same in any letter case; MISSING_KEY for a missing one."""
    filled = Cells.of(texts).keys()[:, 0] != MISSING_KEY
    return Cells.of([text.casefold() for text in texts]).keys()[:, 0] * filled


def labels_of(values: Any) -> Array:
    """Labels in any of their spellings as float32 0 and 1.

    >>> labels_of(["yes", "FALSE", -1, 1.0])
    array([1., 0., 0., 1.], dtype=float32)
    """
    given = np.asarray(values).ravel()
    numeric = given.dtype.kind in "biuf"
    numbers = given.astype(float) if numeric else Cells.of([*map(spell, given)]).numbers().double[:, 0]
    if len(wrong := np.flatnonzero(not_labels(numbers))):
        raise DataError(
            f"row {wrong[0] + 1}: the label {shown(spell(given[wrong[0]]))} is not one of {USUAL_LABELS}"
        )
    return (numbers > 0).astype(NUMBER)

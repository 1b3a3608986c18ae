"""Infers whether a column holds URLs, IP addresses or emails, and which of their parts are worth a key."""

import re

import numpy as np

from ctr.readers.inference.amount_kinds import FEW_VALUES
from ctr.readers.inference.compound_kinds import MOSTLY
from ctr.readers.inference.sample import CellSample
from ctr.readers.values.addresses import EXTRACTORS, part_keys
from ctr.schema import Part

_LIST_SEPARATOR = re.compile(r"[,|;^\s]+")


def address_parts(sample: CellSample, position: int, examples: list[str]) -> tuple[Part, ...]:
    """Return the parts that group a column's addresses, the finest first. Other columns have none.

    A part is left out if all the rows share it, or if it has nearly as many values as the finer one.
    """
    distinct = set(map(str.strip, examples))
    possible = [part for part in EXTRACTORS if _have_part(distinct, part)]
    if not possible:
        return ()
    finer_count = len(np.unique(sample.keys(position)))
    if finer_count <= FEW_VALUES:
        return ()
    parts = []
    for part in possible:
        count = len(np.unique(np.concatenate([part_keys(cells, part) for cells in sample.cells(position)])))
        if 1 < count <= MOSTLY * finer_count:
            parts.append(part)
            finer_count = count
    return tuple(parts)


def _have_part(texts: set[str], part: Part) -> bool:
    """Return whether nearly all these texts are single addresses with this part, and not lists of them."""
    extract = EXTRACTORS[part]
    addresses = [text for text in texts if extract(text)]
    single = [text for text in addresses if sum(map(bool, map(extract, _LIST_SEPARATOR.split(text)))) < 2]
    return len(single) >= MOSTLY * len(texts)

"""Infers whether a column holds URLs, IP addresses or emails, and which of their parts are worth a key."""

import re
from collections.abc import Callable

import numpy as np

from ctr.readers.inference.amount_kinds import FEW_VALUES
from ctr.readers.inference.compound_kinds import MOSTLY
from ctr.readers.inference.sample import CellSample
from ctr.readers.values.addresses import ipv6_bytes, part_keys
from ctr.schema import Part

_LIST_SEPARATOR = re.compile(r"[,|;^\s]+")
_DOMAIN = r"(?:[\w-]+\.)+[^\W\d_][\w-]+"
_URL_START = re.compile(rf"(?:[a-zA-Z][\w+.-]*:)?//[^/?#\s]|{_DOMAIN}(?::\d+)?[/?]")
_EMAIL = re.compile(rf"(?:[^<>@]*<)?[^@\s/<>]+@{_DOMAIN}>?")
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# Logs often mask the last octet, or add a port or the length of a prefix.
_IPV4 = re.compile(rf"(?:::ffff:)?(?:{_OCTET}\.){{3}}(?:{_OCTET}|[*x]+)(?:[:/]\d+)?", re.IGNORECASE)
# The parts of each kind of address, the finest first, and a test for that kind.
_KINDS: dict[tuple[Part, ...], Callable[[str], object]] = {
    ("host",): _URL_START.match,
    ("domain",): _EMAIL.fullmatch,
    ("subnet", "network"): lambda text: _IPV4.fullmatch(text) or ipv6_bytes(text),
}


def address_parts(sample: CellSample, position: int, examples: list[str]) -> tuple[Part, ...]:
    """Return the parts that group a column's addresses, the finest first. Other columns have none.

    A part is left out if all the rows share it, or if it has nearly as many values as the finer one.
    """
    distinct = set(map(str.strip, examples))
    possible = next((parts for parts, fits in _KINDS.items() if _are_addresses(distinct, fits)), ())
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


def _are_addresses(texts: set[str], fits: Callable[[str], object]) -> bool:
    """Return whether nearly all these texts are single addresses of one kind, and not lists of them."""
    addresses = [text for text in texts if fits(text)]
    single = [text for text in addresses if sum(map(bool, map(fits, _LIST_SEPARATOR.split(text)))) < 2]
    return len(single) >= MOSTLY * len(texts)

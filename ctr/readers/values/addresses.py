"""Extracts the part of an address that many rows share: a URL's host, an IP's network or an email's domain.

Saved models depend on the text that each part has here, so it may not change.

In the kernels, `first` is the start of a cell or of its part, and `last` is the position just after its end.
"""

import re
import socket

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.values.cells import PADDING, Cells
from ctr.schema import Part

_HOST, _DOMAIN = 0, 1
# The kernel's rule for each part. For an IP address, it is the number of octets to keep.
_RULES: dict[Part, int] = {"host": _HOST, "domain": _DOMAIN, "network": 2, "subnet": 3}
_IPV6 = re.compile(r"\[?([\da-f:]+)(?:%\w+)?(?:/\d+|\](?::\d+)?)?", re.IGNORECASE)
_SLASH, _QUESTION, _HASH, _AT, _COLON, _DOT, _BRACKET, _ANGLE, _W = b"/?#@:.]>w"


def part_cells(cells: Cells, part: Part) -> Cells:
    """Return this part of each cell of a column, in lower case. Other text, such as "direct", is kept.

    >>> part_cells(Cells.of(["https://www.Example.org:8080/a?b=1", "direct"]), "host").texts()
    ['example.org', 'direct']
    """
    end = np.where(cells.keys() == MISSING_KEY, cells.start, cells.end)
    text = np.zeros(int((end - cells.start).sum()) + PADDING, np.uint8)
    parts = Cells(text, np.empty_like(end), np.empty_like(end))
    has_colon = np.zeros(len(cells), np.bool_)
    _copy_parts(cells.text, cells.start, end, _RULES[part], text, parts.start, parts.end, has_colon)
    if part in ("host", "domain") or not has_colon.any():
        return parts
    # An IPv6 address has many spellings, so it is parsed. Twice as many of its bytes are kept as of IPv4.
    rows = np.flatnonzero(has_colon)
    addresses = parts.take(rows).texts()
    prefixes = {each: ipv6_bytes(each)[: 2 * _RULES[part]].hex(":", 2) or each for each in set(addresses)}
    return parts.with_rows(rows, Cells.of([prefixes[each] for each in addresses]))


def part_keys(cells: Cells, part: Part) -> Array:
    """Return the key of this part of each cell of a column."""
    return part_cells(cells, part).keys()[:, 0]


def ipv6_bytes(text: str) -> bytes:
    """Return the 16 bytes of an IPv6 address, which may have a zone, prefix length or port; or no bytes."""
    address = _IPV6.fullmatch(text)
    try:
        return socket.inet_pton(socket.AF_INET6, address[1]) if address else b""
    except OSError:
        return b""


@inline
def _after_last(text: Array, first: int, last: int, byte: int) -> int:
    """Return the position after the last such byte, or `first` if there is none."""
    while last > first and text[last - 1] != byte:
        last -= 1
    return last


@inline
def _path_start(text: Array, at: int, last: int) -> int:
    while at < last and text[at] != _SLASH and text[at] != _QUESTION and text[at] != _HASH:
        at += 1
    return at


@kernel
def _host(text: Array, first: int, last: int) -> tuple[int, int]:
    end = _path_start(text, first, last)
    has_slashes = end + 1 < last and text[end] == _SLASH and text[end + 1] == _SLASH
    if has_slashes and (end == first or text[end - 1] == _COLON):
        first = end + 2
        end = _path_start(text, first, last)
    first = _after_last(text, first, end, _AT)
    port = _after_last(text, first, end, _COLON)
    if port > first and text[end - 1] != _BRACKET:
        end = port - 1
    is_www = end - first > 4 and text[first + 3] == _DOT
    for at in range(first, first + 3):
        is_www = is_www and text[at] | 32 == _W
    return first + 4 * is_www, end - (end > first and text[end - 1] == _DOT)


@kernel
def _octets(text: Array, first: int, last: int, count: int) -> tuple[int, int]:
    """Return the bounds of the first octets and their dots, or of the whole cell if it has no three dots."""
    dots = 0
    end = last
    for at in range(first, last):
        if text[at] == _DOT:
            dots += 1
            end = at + 1 if dots == count else end
    if dots < 3:
        return first, last
    return _after_last(text, first, end, _COLON), end  # IPv6 holds an IPv4 address as ::ffff:10.1.2.3


@kernel
def _copy_parts(
    text: Array,
    start: Array,
    end: Array,
    rule: int,
    parts: Array,
    part_start: Array,
    part_end: Array,
    has_colon: Array,
) -> None:
    """Copy each cell's part to `parts`, with the letters A to Z (65 to 90) in lower case."""
    size = 0
    for row in range(len(start)):
        first, last = int(np.int64(start[row, 0])), int(np.int64(end[row, 0]))
        while first < last and text[first] <= 32:
            first += 1
        while first < last and text[last - 1] <= 32:
            last -= 1
        if rule == _HOST:
            first, last = _host(text, first, last)
        elif rule == _DOMAIN:
            first = _after_last(text, first, last, _AT)
            last -= last > first and text[last - 1] == _ANGLE  # as in Ann <ann@example.org>
        else:
            first, last = _octets(text, first, last, rule)
        part_start[row, 0] = size
        for at in range(first, last):
            parts[size] = text[at] + 32 * (65 <= text[at] <= 90)
            has_colon[row] |= text[at] == _COLON
            size += 1
        part_end[row, 0] = size

"""Extracts the part of an address that many rows share: a URL's host, an IP's network or an email's domain.

Saved models depend on the text that each part has here, so it may not change.
"""

import re
import socket
from collections.abc import Callable
from functools import partial

from ctr.dataset.rows import Array
from ctr.readers.values.cells import Cells
from ctr.schema import Part

_DOMAIN = r"(?:[\w-]+\.)+[^\W\d_][\w-]+"
_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*:)?//(?:[^/?#@\s]*@)?(\[[^\]]*\]|[^/?#:\s]+)")
_URL_WITHOUT_SCHEME = re.compile(rf"({_DOMAIN})(?::\d+)?[/?]")
_EMAIL = re.compile(rf"(?:[^<>@]*<)?[^@\s/<>]+@({_DOMAIN})>?")
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# Logs often mask the last octet, or add a port or the length of a prefix. ::ffff: is how IPv6 holds IPv4.
_IPV4 = re.compile(rf"(?:::ffff:)?{_OCTET}\.{_OCTET}\.{_OCTET}\.(?:{_OCTET}|[*x]+)(?:[:/]\d+)?", re.I)
_IPV6 = re.compile(r"\[?([\da-f:]+)(?:%\w+)?(?:/\d+|\](?::\d+)?)?", re.I)


def _host(text: str) -> str | None:
    url = _URL.match(text) or _URL_WITHOUT_SCHEME.match(text)
    return url[1].lower().removeprefix("www.").removesuffix(".") if url else None


def _domain(text: str) -> str | None:
    email = _EMAIL.fullmatch(text)
    return email[1].lower() if email else None


def _network(ipv4_bytes: int, ipv6_bytes: int, text: str) -> str | None:
    if address := _IPV4.fullmatch(text):
        return ".".join(address.groups()[:ipv4_bytes]) + ".*"
    if address := _IPV6.fullmatch(text):
        try:
            return socket.inet_pton(socket.AF_INET6, address[1])[:ipv6_bytes].hex(":", 2) + ":*"
        except OSError:
            return None
    return None


EXTRACTORS: dict[Part, Callable[[str], str | None]] = {
    "host": _host,
    "domain": _domain,
    "subnet": partial(_network, 3, 6),
    "network": partial(_network, 2, 4),
}
"""For each part, a function of a trimmed cell. It returns None if the cell is not that kind of address."""


def part_texts(texts: list[str], part: Part) -> list[str]:
    """Return this part of each text. A text that is no address, such as "direct", stays as it is.

    >>> part_texts(["https://www.Example.org:8080/a?b=1", "direct"], "host")
    ['example.org', 'direct']
    """
    extract = EXTRACTORS[part]
    parts = {text: extract(text.strip()) or text for text in set(texts)}
    return [parts[text] for text in texts]


def part_keys(cells: Cells, part: Part) -> Array:
    """Return the key of this part of each cell of a column."""
    return Cells.of(part_texts(cells.texts(), part)).keys()[:, 0]

"""The words in a column's name."""

import re

_ID_WORDS = {
    "id", "ids", "uid", "uuid", "guid", "idx", "index", "key", "code", "hash", "zip", "userid", "itemid",
    "token", "ip", "cat", "category", "categorical",
}  # fmt: skip
_TIME_WORD = re.compile(
    r"(time|timestamp|date|stamp)$|^(ts|dt|at|hour|day|epoch|created|updated|when|utc|t)$"
)


def words(name: str) -> list[str]:
    """In lower case, without digits.

    >>> words("userID_hash2")
    ['user', 'id', 'hash']
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def mentions(name: str, pattern: str) -> bool:
    """Whether the pattern matches one of a name's words in full."""
    return any(re.fullmatch(pattern, word) for word in words(name))


def named_as_id(name: str) -> bool:
    parts = words(name)
    return bool(parts) and (parts[-1] in _ID_WORDS or parts[0] in ("id", "categorical"))


def named_as_time(name: str) -> bool:
    return not named_as_id(name) and any(_TIME_WORD.search(word) for word in words(name))


def named_as_quantity(name: str) -> bool:
    return mentions(name, r"age|price|bid|cost|amount|count|total|days|seconds|length|size|depth|score|n|num")

"""Reads hints about a column from the words in its name."""

import re

_ID_WORDS = {
    "id", "ids", "uid", "uuid", "guid", "idx", "index", "key", "code", "hash", "zip", "userid", "itemid",
    "token", "ip", "cat", "category", "categorical",
}  # fmt: skip
_TIME_WORD = re.compile(
    r"(time|timestamp|date|stamp)$|^(ts|dt|at|hour|day|epoch|created|updated|when|utc|t)$"
)


def words(name: str) -> list[str]:
    """Split a name in snake or camel case into lower-case words, leaving out digits.

    >>> words("userID_hash2")
    ['user', 'id', 'hash']
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def mentions(name: str, pattern: str) -> bool:
    """Return whether the regular expression matches one of a name's words in full."""
    return any(re.fullmatch(pattern, word) for word in words(name))


def named_as_id(name: str) -> bool:
    """Return whether a name is like `user_id`, `zip` or `id_3`."""
    parts = words(name)
    return bool(parts) and (parts[-1] in _ID_WORDS or parts[0] in ("id", "categorical"))


def named_as_time(name: str) -> bool:
    """Return whether a name is like `ts`, `hour` or `created_at`, and not that of an id."""
    return not named_as_id(name) and any(_TIME_WORD.search(word) for word in words(name))


def named_as_quantity(name: str) -> bool:
    """Return whether a name is like `age`, `bid_price` or `num_views`."""
    return mentions(name, r"age|price|bid|cost|amount|count|total|days|seconds|length|size|depth|score|n|num")

"""The words in a column's name."""

import re


def words(name: str) -> list[str]:
    """In lower case, without digits.

    >>> words("userID_hash2")
    ['user', 'id', 'hash']
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def mentions(name: str, pattern: str) -> bool:
    """Whether the pattern matches one of a name's words in full."""
    return any(re.fullmatch(pattern, word) for word in words(name))

"""Finds the fields inside cells that hold objects. A field is named by its path, such as `request.geo.city`.

Every input gives an object in the native form of `lists.py` or as JSON text, so a field has the same cell
whichever input it came from.
"""

from collections.abc import Iterator

from ctr.errors import DataError
from ctr.readers.values.compound import parsed_json
from ctr.readers.values.lists import ITEM, LIST, MAPPING
from ctr.readers.values.python_values import cell_text


class ObjectCell:
    """The fields of a cell that is an object or is empty. Any other `text` raises `DataError`."""

    __slots__ = ("_text", "values")

    def __init__(self, text: str) -> None:
        self._text = text if text.startswith(MAPPING) else _as_mapping(text)
        values: dict[str, str] = {}
        lists: dict[str, list[str]] = {}
        for key, number in self._entries():
            path, equals, value = key.partition("=")
            if not equals or number != "1":
                path, value = key, number
            path = path.strip()
            if path in values:
                lists.setdefault(path, [values[path]]).append(value)
            values[path] = value
        for path, items in lists.items():
            values[path] = LIST + ITEM.join(items)
        self.values = values
        """The cell at each path that holds a scalar or a list. A list of one item is held as that item."""

    def field(self, path: str) -> str:
        """Return the cell of a field, which may itself be a list or an object. An absent field is empty."""
        if path in self.values:
            return self.values[path]
        prefix = f"{path}."
        if prefix not in self._text:
            return ""
        inner = [
            key[len(prefix) :] + ITEM + value for key, value in self._entries() if key.startswith(prefix)
        ]
        return MAPPING + ITEM.join(inner) if inner else ""

    def _entries(self) -> Iterator[tuple[str, str]]:
        parts = iter(self._text[1:].split(ITEM))
        return zip(parts, parts, strict=False)


def _as_mapping(text: str) -> str:
    text = text.strip(" \t\r\n")
    if text in ("", "[]", LIST):  # PHP writes an empty object as an empty list.
        return MAPPING
    value = parsed_json(text) if text.startswith("{") else None
    if value is None:
        raise DataError("is not a mapping of fields to values")
    return cell_text(value)


def outer_names(name: str) -> Iterator[str]:
    """Yield the names of the objects that a field of this name would be inside, the innermost first.

    >>> list(outer_names("request.geo.city"))
    ['request.geo', 'request']
    """
    while name := name.rpartition(".")[0]:
        yield name

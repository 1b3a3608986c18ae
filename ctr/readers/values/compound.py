"""Cells that hold several things as text: words, id:weight pairs, JSON, and Spark's sparse vectors.

Each is respelt as a native list or mapping would be, or raises `DataError`.
"""

import ast
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

from ctr.errors import DataError
from ctr.readers.formats.jsonlines import DECODER
from ctr.readers.values.lists import ITEM, LIST, MAPPING
from ctr.readers.values.python_values import spell
from ctr.schema import Column

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
PAIR = re.compile(rf"(\S(?:.*\S)?) ?: ?({_NUMBER})")
_SPARK_TEXT = re.compile(r"\((\d+), ?\[([\d, ]*)\], ?\[([^\]]*)\]\)")
_SPARK_FIELDS = {"type", "size", "indices", "values"}


def words_of(text: str) -> list[str]:
    """Words in lower case, and emoji. Scripts without spaces give each pair of neighbouring characters.

    >>> words_of("Cheap FLIGHTS, 東京都!")
    ['cheap', 'flights', '東京', '京都']
    """
    found = []
    for run, word in _word_pattern().findall(unicodedata.normalize("NFKC", text).casefold()):
        found += [run[at : at + 2] for at in range(max(len(run) - 1, 1))] if run else [word]
    return found


@cache
def _word_pattern() -> Any:
    import regex  # unlike `re`, it knows scripts, and the marks that belong to a word

    scripts = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
    unspaced = "[" + "".join(rf"\p{{{name}}}" for name in scripts) + "ー]"
    letters = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]"
    return regex.compile(rf"({unspaced}+)|({letters}+|\p{{Extended_Pictographic}})", regex.VERSION1)


def parsed_json(text: str) -> Any:
    """An object or a list, in JSON or as Python prints it, which is how pandas writes them to CSV."""
    for parse in (DECODER.decode, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict | list):
            return value
    return None


def spark_vector(text: str) -> tuple[int, list[int] | None, list[str]] | None:
    """The size, the indices if it is sparse, and the values of a vector as Spark prints or stores it."""
    if found := _SPARK_TEXT.fullmatch(text):
        indices, values = (part.replace(",", " ").split() for part in found.groups()[1:])
        size, is_sparse = found[1], True
    else:
        text = spell(parsed_json(text)) if text.startswith("{") else text
        parts = text[1:].split(ITEM)
        fields = dict(zip(parts[::2], parts[1::2], strict=False))
        named = [name.partition("=") for name in parts[::2]]
        if not (
            text.startswith(MAPPING) and "type" in fields and {each[0] for each in named} <= _SPARK_FIELDS
        ):
            return None
        indices, values = (
            [value for name, _, value in named if name == own] for own in ("indices", "values")
        )
        is_sparse = fields["type"] in ("0", "0.0")
        size = fields.get("size", "").removesuffix(".0") if is_sparse else str(len(values))
    if not all(each.isdecimal() and len(each) < 12 for each in (size, *indices)):
        return None
    places = list(map(int, indices))
    if is_sparse and (len(places) != len(values) or max(places, default=-1) >= int(size)):
        return None
    return int(size), places if is_sparse else None, values


def respeller(column: Column) -> Callable[[str, Column], str] | None:
    """What turns a filled cell of this column into a native list or mapping, unless it needs nothing."""
    if column.kind == "text" or column.has_words:
        return _words
    if column.kind == "sparse":
        return _indices if column.spelling == "indices" else _object
    return {"pairs": _pairs, "json": _json_list}.get(column.spelling)


def _words(text: str, column: Column) -> str:
    return LIST + ITEM.join(words_of(text))


def _pairs(text: str, column: Column) -> str:
    if text.startswith(MAPPING):
        return text
    if text.startswith(LIST):
        items = text[1:].split(ITEM)
    else:
        items = text.strip("[]{}").split(None if column.separator == " " else column.separator)
    parts: list[str] = []
    for item in filter(None, (item.strip(" '\"") for item in items)):
        if ":" in item and not PAIR.fullmatch(item):
            raise DataError("has a weight that is not a number")
        name, _, weight = item.rpartition(":") if ":" in item else (item, "", "1")
        parts += [name.strip(" '\""), weight]
    return MAPPING + ITEM.join(parts)


def _json_list(text: str, column: Column) -> str:
    if text.startswith((LIST, MAPPING)):
        return text
    value = parsed_json(text) if text.startswith(("[", "{")) else text.split(column.separator)
    if value is None:
        raise DataError("is not a JSON list")
    return spell(value)


def _object(text: str, column: Column) -> str:
    if not text.startswith((LIST, MAPPING)):
        if (value := parsed_json(text)) is None:
            raise DataError("is not a mapping of features to values")
        text = spell(value)
    if not (column.id_fields and text.startswith(MAPPING)):
        return text
    parts = text[1:].split(ITEM)
    for at in range(0, len(parts) - 1, 2):
        if parts[at] in column.id_fields:
            parts[at : at + 2] = f"{parts[at]}={parts[at + 1].removesuffix('.0')}", "1"
    return MAPPING + ITEM.join(parts)


def _indices(text: str, column: Column) -> str:
    if not (vector := spark_vector(text)):
        raise DataError("is not one of Spark's vectors")
    size, indices, values = vector
    pairs = zip(range(size) if indices is None else indices, values, strict=True)
    return MAPPING + ITEM.join(f"{index}{ITEM}{value}" for index, value in pairs)

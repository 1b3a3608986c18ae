"""Parses cells that hold several things as text: words, id:weight pairs, JSON, and Spark's vectors.

Each kind has a converter, which rewrites a cell as a native list or mapping (see `lists.py`), so that
`split_items` can read them all. A converter raises `DataError` for a cell that it cannot read.
"""

import ast
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ctr.errors import DataError
from ctr.readers.formats.jsonlines import DECODER
from ctr.readers.values.lists import ITEM, LIST, MAPPING
from ctr.readers.values.python_values import cell_text
from ctr.schema import Column

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
PAIR = re.compile(rf"(\S(?:.*\S)?) ?: ?({_NUMBER})")
# A point in well-known text, as PostGIS, BigQuery and shapely write it. The group has its coordinates.
POINT_TEXT = re.compile(r"(?:SRID=\d+;)?POINT ?(?:Z|M|ZM)? ?(?:\(([^()]*)\)|EMPTY)", re.IGNORECASE)
_SPARK_TEXT = re.compile(r"\((\d+), ?\[([\d, ]*)\], ?\[([^\]]*)\]\)")
SPARK_FIELDS = {"type", "size", "indices", "values"}


def words_of(text: str) -> list[str]:
    """Split text into lower-case words and emoji.

    In a script that is written without spaces, each pair of neighbouring characters counts as a word.

    >>> words_of("Cheap FLIGHTS, 東京都!")
    ['cheap', 'flights', '東京', '京都']
    """
    words = []
    for unspaced, word in _word_pattern().findall(unicodedata.normalize("NFKC", text).casefold()):
        if unspaced:
            words += [unspaced[start : start + 2] for start in range(max(len(unspaced) - 1, 1))]
        else:
            words.append(word)
    return words


@cache
def _word_pattern() -> Any:
    import regex  # Unlike `re`, it knows Unicode's scripts and the combining marks that belong to a word.

    scripts = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
    unspaced = "[" + "".join(rf"\p{{{name}}}" for name in scripts) + "ー]"
    letters = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]"
    return regex.compile(rf"({unspaced}+)|({letters}+|\p{{Extended_Pictographic}})", regex.VERSION1)


def parsed_json(text: str) -> Any:
    """Parse an object or a list, or return None.

    It may be in JSON or as Python prints it, which is how pandas writes such values to CSV.
    """
    for parse in (DECODER.decode, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict | list):
            return value
    return None


class SparkVector(NamedTuple):
    """A dense or sparse vector of Spark's."""

    size: int
    entries: list[tuple[int, str]]
    """The index and the value, still as text, of each element that is stored."""


def spark_vector(text: str) -> SparkVector | None:
    """Parse a vector as Spark prints it, `(5,[0,3],[1.0,2.0])`, or as the struct that it stores; or None."""
    if printed := _SPARK_TEXT.fullmatch(text):
        is_sparse = True
        size = printed[1]
        indices = printed[2].replace(",", " ").split()
        values = printed[3].replace(",", " ").split()
    else:
        if text.startswith("{"):
            text = cell_text(parsed_json(text))
        # In a native mapping, each element of a list field is a key of its own, such as `indices=3`.
        parts = text[1:].split(ITEM)
        fields = dict(zip(parts[::2], parts[1::2], strict=False))
        keys = [key.partition("=") for key in parts[::2]]
        field_names = {name for name, _, _ in keys}
        if not (text.startswith(MAPPING) and "type" in fields and field_names <= SPARK_FIELDS):
            return None
        is_sparse = fields["type"] in ("0", "0.0")
        indices = [element for name, _, element in keys if name == "indices"]
        values = [element for name, _, element in keys if name == "values"]
        size = fields.get("size", "").removesuffix(".0") if is_sparse else str(len(values))
    if not all(number.isdecimal() and len(number) < 12 for number in (size, *indices)):
        return None
    if not is_sparse:
        return SparkVector(int(size), list(enumerate(values)))
    positions = list(map(int, indices))
    if len(positions) != len(values) or max(positions, default=-1) >= int(size):
        return None
    return SparkVector(int(size), list(zip(positions, values, strict=True)))


def native_converter(column: Column) -> Callable[[str, Column], str] | None:
    """Return the converter for this column's filled cells, or None if they can be split as they are."""
    if column.kind == "text" or column.has_words:
        return _convert_words
    if column.kind == "sparse":
        return _convert_spark_vector if column.spelling == "indices" else _convert_object
    return {"pairs": _convert_pairs, "json": _convert_json_list}.get(column.spelling)


def _convert_words(text: str, column: Column) -> str:
    return LIST + ITEM.join(words_of(text))


def _convert_pairs(text: str, column: Column) -> str:
    """Convert a list such as `t3:0.9,t8:0.1`. An item with no weight gets 1."""
    if text.startswith(MAPPING):
        return text
    if text.startswith(LIST):
        items = text[1:].split(ITEM)
    else:
        items = text.strip("[]{}").split(None if column.separator == " " else column.separator)
    parts: list[str] = []
    for item in filter(None, (item.strip(" '\"") for item in items)):
        if ":" not in item:
            parts += [item, "1"]
            continue
        if not PAIR.fullmatch(item):
            raise DataError("has a weight that is not a number")
        name, _, weight = item.rpartition(":")
        parts += [name.strip(" '\""), weight]
    return MAPPING + ITEM.join(parts)


def _convert_json_list(text: str, column: Column) -> str:
    if text.startswith((LIST, MAPPING)):
        return text
    value = parsed_json(text) if text.startswith(("[", "{")) else text.split(column.separator)
    if value is None:
        raise DataError("is not a JSON list")
    return cell_text(value)


def _convert_object(text: str, column: Column) -> str:
    """Convert an object. Each of the column's `id_fields` becomes a feature `field=id` with the value 1."""
    if not text.startswith((LIST, MAPPING)):
        value = parsed_json(text)
        if value is None:
            raise DataError("is not a mapping of features to values")
        text = cell_text(value)
    if not (column.id_fields and text.startswith(MAPPING)):
        return text
    parts = text[1:].split(ITEM)
    for index in range(0, len(parts) - 1, 2):
        if parts[index] in column.id_fields:
            parts[index] = f"{parts[index]}={parts[index + 1].removesuffix('.0')}"
            parts[index + 1] = "1"
    return MAPPING + ITEM.join(parts)


def _convert_spark_vector(text: str, column: Column) -> str:
    vector = spark_vector(text)
    if not vector:
        raise DataError("is not one of Spark's vectors")
    return MAPPING + ITEM.join(f"{index}{ITEM}{value}" for index, value in vector.entries)

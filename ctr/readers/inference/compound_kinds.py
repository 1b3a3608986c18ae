"""Tells what a column of text holds several of: items, pairs, fields, numbers or words."""

import re
from collections import Counter

import numpy as np

from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.inference.names import mentions, named_as_id
from ctr.readers.values.cells import Cells
from ctr.readers.values.compound import PAIR, parsed_json, spark_vector, words_of
from ctr.readers.values.lists import ITEM, LIST, MAPPING
from ctr.readers.values.python_values import spell
from ctr.readers.values.vectors import NumberLists, parse_number_lists
from ctr.schema import Column

_MOSTLY = 0.9
_TEXT_NAMES = r"title|headline|query|text|description|keywords?|subject|caption|snippet|summary|message"
# Fewer phrases than this are learned well enough as categories.
_LEAST_PHRASES, _LEAST_MEAN_WORDS = 50, 1.8
_ID = re.compile(r"[A-Za-z]{0,12}[-_]?\d+|(?=.*\d)[\dA-Za-z_-]{8,}")


def compound_column(name: str, texts: list[str]) -> Column | None:
    """From some filled cells: a vector, an object or a list, if that is what they are."""
    if "".join(texts).isalnum():
        return None
    texts = [text.strip(" \t\r\n") for text in texts]
    if column := _vector_column(name, texts):
        return column
    structured = [text for text in texts if re.match(r"""(\[\s*)?\{\s*(["'][^"']*["']\s*:|\d+: |\})""", text)]
    if len(structured) + texts.count("[]") >= _MOSTLY * len(texts) and set(structured) - {"{}"}:
        values = [parsed_json(text) for text in structured]
        if sum(value is not None for value in values) >= _MOSTLY * len(values):
            texts = [spell(value) for value in values if value is not None]
            if not any(text.startswith(MAPPING) for text in texts):
                return Column(name, "list", spelling="json")
    if any(text.startswith(MAPPING) for text in texts):
        return Column(name, "sparse", id_fields=_id_fields(texts))
    if any(text.startswith(LIST) and "=" in text for text in texts):
        return Column(name, "list", spelling="json")  # objects, which a CSV would hold as JSON
    return list_column(name, texts)


def list_column(name: str, texts: list[str], declared: bool = False) -> Column | None:
    is_native = any(text.startswith(LIST) for text in texts)
    for separator in [ITEM] if is_native else [",", "|", ";", " ", "^"]:
        items = (
            item.strip(" '\"") for text in texts for item in text.strip(f"[]{{}}{LIST}").split(separator)
        )
        if _are_pairs(list(filter(None, items))):
            return Column(name, "list", "," if is_native else separator, spelling="pairs")
    found = "," if is_native else _list_separator(texts, declared)
    return Column(name, "list", found or ",") if found or declared else None


def vector_column(name: str, lists: NumberLists) -> Column:
    """A vector has the length of nearly all these lists. If they vary, each is summarised."""
    sizes = Counter(lists.lengths[lists.lengths > 0].tolist())
    size, count = sizes.most_common(1)[0] if sizes else (0, 0)
    if count < _MOSTLY * sizes.total():
        return Column(name, "vector")
    if size > limits.VECTOR:
        raise DataError(
            f"column {name!r} holds vectors of {size:,} numbers, and the limit is {limits.VECTOR:,}; "
            "shorten them, or see `columns.ignore`"
        )
    return Column(name, "vector", size=size)


def has_fractions(lists: NumberLists) -> bool:
    """Lists of whole numbers are ids, though pandas may have made floats of them."""
    finite = lists.values[np.isfinite(lists.values)]
    return bool((finite != np.floor(finite)).any())


def text_column(name: str, texts: list[str], single_share: float) -> Column | None:
    """Phrases whose words recur. `single_share` of the rows have a phrase that no other has.

    Phrases that recur are a category too.
    """
    distinct = set(texts)
    if len(distinct) < _LEAST_PHRASES:
        return None
    cells = [words_of(text) for text in distinct]
    counts = Counter(word for cell in cells for word in set(cell))
    telling = {word for word, count in counts.items() if 3 <= count < _MOSTLY * len(cells) and word.isalpha()}
    telling |= {word for word, count in counts.items() if count >= 3 and not word.isascii()}
    is_named = mentions(name, _TEXT_NAMES)
    is_wordy = np.mean(list(map(len, cells))) >= (1.2 if is_named else _LEAST_MEAN_WORDS)
    # Names with parts, such as com.app.news, are left whole for as long as they recur.
    is_prose = (
        is_named or single_share > 0.5 or 2 * sum(" " in t or not t.isascii() for t in distinct) > len(cells)
    )
    shared = np.mean([not telling.isdisjoint(cell) for cell in cells])
    if not (is_wordy and is_prose and shared >= (0.1 if is_named else 0.4)):
        return None
    return Column(name, "text") if single_share > 0.8 else Column(name, "category", has_words=True)


def _vector_column(name: str, texts: list[str]) -> Column | None:
    spark = [spark_vector(text) for text in texts[:20]]
    if any(vector and vector[0] > limits.VECTOR for vector in spark):
        return Column(name, "sparse", spelling="indices")
    if not any(spark) and not all(re.match(rf"[\s\[({{{LIST}\"']*([-+.\d\]]|nan|$)", text) for text in texts):
        return None
    lists = parse_number_lists(Cells.of(texts))
    if any("..." in text for text in texts) and has_fractions(lists):
        raise DataError(f"column {name!r} holds vectors that were cut short by '...' when they were printed")
    is_listed = np.mean((lists.lengths > 1) | [text[0] in f"[{LIST}" for text in texts]) > 0.2
    if lists.wrong.mean() > 1 - _MOSTLY or not (any(spark) or (is_listed and has_fractions(lists))):
        return None
    return vector_column(name, lists)


def _are_pairs(items: list[str]) -> bool:
    """Whether items are id:weight. With whole weights, they might be times, ratios or ports instead."""
    pairs = [
        found
        for item in items[:5000]
        if (found := PAIR.fullmatch(item)) and not re.search("[:,|;]", found[1])
    ]
    if not pairs or len(pairs) < _MOSTLY * len(items[:5000]):
        return False
    return any(float(found[2]) % 1 for found in pairs) or (
        len({found[0] for found in pairs}) > 2 * len({found[1] for found in pairs})
        and not any(re.match(r"0\d", found[2]) for found in pairs)
    )


def _id_fields(texts: list[str]) -> tuple[str, ...]:
    """The fields of objects that hold numbers and are named as ids."""
    names = {name for text in texts if text.startswith(MAPPING) for name in text[1:].split(ITEM)[::2]}
    return tuple(sorted(name for name in names if "=" not in name and named_as_id(name)))


def _list_separator(texts: list[str], declared: bool = False) -> str | None:
    if "".join(texts).isalnum():
        return None
    texts = [text.strip() for text in texts]
    bracketed = [text for text in texts if text[:1] + text[-1:] in ("[]", "{}") and '":' not in text]
    if texts and len(bracketed) >= _MOSTLY * len(texts):
        spaced = not any("," in text for text in texts) and any(
            re.search(r"[\d'] +[\d']", text) for text in texts
        )
        return " " if spaced else ","
    joined = ITEM.join(texts)
    for separator in sorted(",|;^ ", key=lambda mark: (mark == " ", -joined.count(mark))):
        if separator not in joined:
            continue
        if declared:
            return separator
        cells = [[item.strip() for item in text.split(separator)] for text in texts]
        items = [item for cell in cells for item in cell]
        lengths = {len(cell) for cell in cells}
        if separator == " ":
            items = list(filter(None, items))
            is_long = len(lengths) > 2 or (min(lengths) > 3 and len(set(texts)) > 20 and len(set(items)) > 20)
            if is_long and all(map(_ID.fullmatch, items)):
                return separator
            continue
        # Prose has spaces within its parts; names such as "Paris, TX" always have as many parts.
        terse = sum(item.count(" ") for item in items) <= 0.5 * len(items)
        distinct = set(map(tuple, cells))
        recombined = len(distinct) > 20 or len(set(items)) < sum(map(len, distinct))
        varied = (recombined and (len(lengths) > 1 or min(lengths) > 2)) or all(map(str.isdigit, items))
        several = sum(len(cell) > 1 for cell in cells) >= 0.02 * len(cells)
        if terse and varied and several and (max(lengths) > 2 or f"{separator} " not in joined):
            return separator
    return None

"""Infers the kind of a column whose cells hold several things: items, pairs, fields, numbers or words."""

import re
from collections import Counter

import numpy as np

from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.inference.names import Hint
from ctr.readers.values.cells import Cells
from ctr.readers.values.compound import PAIR, POINT_TEXT, parsed_json, spark_vector, words_of
from ctr.readers.values.lists import ITEM, LIST, MAPPING
from ctr.readers.values.python_values import cell_text
from ctr.readers.values.vectors import NumberLists, parse_number_lists
from ctr.schema import Column

MOSTLY = 0.9  # the share of a column's cells that must fit a kind
_LEAST_PHRASES = 50  # Fewer phrases than this are learned well enough as categories.
_LEAST_MEAN_WORDS = 1.2  # in a phrase
_LOOKS_LIKE_ID = re.compile(r"[A-Za-z]{0,12}[-_]?\d+|(?=.*\d)[\dA-Za-z_-]{8,}")
# The start of an object or a list of objects, in JSON or as Python prints it.
_OBJECT_START = re.compile(r"""(\[\s*)?\{\s*(["'][^"']*["']\s*:|\d+: |\})""")
_NUMBER_LIST_START = re.compile(rf"[\s\[({{{LIST}\"']*([-+.\d\]]|nan|$)")


def compound_column(name: str, texts: list[str]) -> Column | None:
    """Return a column of vectors, objects or lists, if that is what these filled cells are."""
    if "".join(texts).isalnum():
        return None
    texts = [text.strip(" \t\r\n") for text in texts]
    if column := _infer_vector_column(name, texts):
        return column
    objects = [text for text in texts if _OBJECT_START.match(text)]
    if len(objects) + texts.count("[]") >= MOSTLY * len(texts) and set(objects) - {"{}"}:
        values = [value for value in map(parsed_json, objects) if value is not None]
        if len(values) >= MOSTLY * len(objects):
            texts = [cell_text(value) for value in values]
            if not any(text.startswith(MAPPING) for text in texts):
                return Column(name, "list", spelling="json")
    if any(text.startswith(MAPPING) for text in texts):
        return Column(name, "sparse", id_fields=_id_fields(texts))
    if any(text.startswith(LIST) and "=" in text for text in texts):
        # These are native lists of objects, which a CSV file of the same data would hold as JSON.
        return Column(name, "list", spelling="json")
    return list_column(name, texts)


def list_column(name: str, texts: list[str], declared: bool = False) -> Column | None:
    """Return a column of lists with the separator of these cells, or None if they are not lists.

    If the user has `declared` them to be lists, the result is never None.
    """
    is_native = any(text.startswith(LIST) for text in texts)
    for separator in [ITEM] if is_native else [",", "|", ";", " ", "^"]:
        items = (
            item.strip(" '\"") for text in texts for item in text.strip(f"[]{{}}{LIST}").split(separator)
        )
        if _are_weighted_ids(list(filter(None, items))):
            return Column(name, "list", "," if is_native else separator, spelling="pairs")
    if is_native:
        return Column(name, "list")
    if detected := _list_separator(texts, declared):
        return Column(name, "list", detected)
    return Column(name, "list") if declared else None


def vector_column(name: str, lists: NumberLists) -> Column:
    """Return a column of vectors. Its size is the length of nearly all these lists, or 0 if that varies."""
    sizes = Counter(lists.lengths[lists.lengths > 0].tolist())
    size, count = sizes.most_common(1)[0] if sizes else (0, 0)
    if count < MOSTLY * sizes.total():
        return Column(name, "vector")
    if size > limits.VECTOR:
        raise DataError(
            f"column {name!r} holds vectors of {size:,} numbers, and the limit is {limits.VECTOR:,}; "
            "shorten them, or see `columns.ignore`"
        )
    return Column(name, "vector", size=size)


def has_fractions(lists: NumberLists) -> bool:
    """Return whether any value is a fraction. Lists of whole numbers are ids, even if stored as floats."""
    finite = lists.values[np.isfinite(lists.values)]
    return bool((finite != np.floor(finite)).any())


def text_column(name: str, texts: list[str], unique_share: float) -> Column | None:
    """Return a column that is read as words, if these cells are phrases whose words recur.

    `unique_share` is the share of rows whose phrase no other row has. If enough phrases recur, the column is
    a category as well.
    """
    phrases = set(texts)
    if len(phrases) < _LEAST_PHRASES:
        return None
    word_lists = [words_of(phrase) for phrase in phrases]
    phrase_counts = Counter(word for word_list in word_lists for word in set(word_list))
    recurring = {
        word
        for word, count in phrase_counts.items()
        if count >= 3 and (not word.isascii() or (word.isalpha() and count < MOSTLY * len(phrases)))
    }
    if np.mean(list(map(len, word_lists))) < _LEAST_MEAN_WORDS:
        return None
    # Names with parts, such as com.app.news, are left whole as long as they recur.
    is_prose = 10 * sum(" " in phrase or not phrase.isascii() for phrase in phrases) > len(phrases)
    if not (unique_share > 0.5 or is_prose):
        return None
    share_with_recurring_word = np.mean([not recurring.isdisjoint(word_list) for word_list in word_lists])
    if share_with_recurring_word < (0.1 if is_prose else 0.4):
        return None
    return Column(name, "text") if unique_share > 0.8 else Column(name, "category", has_words=True)


def _infer_vector_column(name: str, texts: list[str]) -> Column | None:
    """Return a column for points, lists of fractions or Spark's vectors (sparse if too long); or None."""
    if all(map(POINT_TEXT.fullmatch, texts)):
        return vector_column(name, parse_number_lists(Cells.of(texts)))
    spark_vectors = [vector for vector in map(spark_vector, texts[:20]) if vector]
    if any(vector.size > limits.VECTOR for vector in spark_vectors):
        return Column(name, "sparse", spelling="indices")
    if not spark_vectors and not all(map(_NUMBER_LIST_START.match, texts)):
        return None
    lists = parse_number_lists(Cells.of(texts))
    if any("..." in text for text in texts) and has_fractions(lists):
        raise DataError(f"column {name!r} holds vectors that were cut short by '...' when they were printed")
    if lists.wrong.mean() > 1 - MOSTLY:
        return None
    are_lists = np.mean((lists.lengths > 1) | [text[0] in f"[{LIST}" for text in texts]) > 0.2
    if spark_vectors or (are_lists and has_fractions(lists)):
        return vector_column(name, lists)
    return None


def _are_weighted_ids(items: list[str]) -> bool:
    """Return whether the items of a column's lists are `id:weight` pairs."""
    items = items[:5000]
    pairs = [match for match in map(PAIR.fullmatch, items) if match and not re.search("[:,|;]", match[1])]
    if not pairs or len(pairs) < MOSTLY * len(items):
        return False
    if any(float(pair[2]) % 1 for pair in pairs):
        return True
    # With whole weights, they might be times, ratios or ports instead. So each id must come with several
    # weights, and no weight may have a leading zero.
    weights_vary = len({pair[0] for pair in pairs}) > 2 * len({pair[1] for pair in pairs})
    return weights_vary and not any(re.match(r"0\d", pair[2]) for pair in pairs)


def _id_fields(texts: list[str]) -> tuple[str, ...]:
    """Return the fields of these native mappings that hold numbers and are named as ids."""
    names = {name for text in texts if text.startswith(MAPPING) for name in text[1:].split(ITEM)[::2]}
    return tuple(sorted(name for name in names if "=" not in name and Hint.ID.ends(name)))


def _list_separator(texts: list[str], declared: bool) -> str | None:
    """Return the character that separates the items of these cells, or None if they are not lists."""
    if "".join(texts).isalnum():
        return None
    texts = [text.strip() for text in texts]
    bracketed = [text for text in texts if text[:1] + text[-1:] in ("[]", "{}") and '":' not in text]
    if texts and len(bracketed) >= MOSTLY * len(texts):
        if any("," in text for text in texts):
            return ","
        return " " if any(re.search(r"[\d'] +[\d']", text) for text in texts) else ","
    joined = ITEM.join(texts)
    # Try the commonest mark first, and the space last.
    for separator in sorted(",|;^ ", key=lambda mark: (mark == " ", -joined.count(mark))):
        if separator not in joined:
            continue
        if declared:
            return separator
        lists = [[item.strip() for item in text.split(separator)] for text in texts]
        if separator == " ":
            are_lists = _are_spaced_ids(lists, distinct_cells=len(set(texts)))
        else:
            are_lists = _are_lists(lists, has_space_after_separator=f"{separator} " in joined)
        if are_lists:
            return separator
    return None


def _are_spaced_ids(lists: list[list[str]], distinct_cells: int) -> bool:
    """Return whether cells that were split at spaces are lists of ids, rather than phrases or names."""
    items = [item for cell in lists for item in cell if item]
    lengths = set(map(len, lists))
    is_long_and_varied = min(lengths) > 3 and distinct_cells > 20 and len(set(items)) > 20
    return (len(lengths) > 2 or is_long_and_varied) and all(map(_LOOKS_LIKE_ID.fullmatch, items))


def _are_lists(lists: list[list[str]], has_space_after_separator: bool) -> bool:
    """Return whether cells that were split at a mark are lists, rather than prose or names with parts."""
    items = [item for cell in lists for item in cell]
    lengths = set(map(len, lists))
    if sum(item.count(" ") for item in items) > 0.5 * len(items):
        return False  # Prose has spaces within its parts.
    if sum(len(cell) > 1 for cell in lists) < 0.02 * len(lists):
        return False
    if max(lengths) <= 2 and has_space_after_separator:
        return False  # These are names such as "Paris, TX".
    # The items of lists occur in many combinations, whereas names always have the same two parts.
    distinct = set(map(tuple, lists))
    is_recombined = len(distinct) > 20 or len(set(items)) < sum(map(len, distinct))
    return (is_recombined and (len(lengths) > 1 or min(lengths) > 2)) or all(map(str.isdigit, items))

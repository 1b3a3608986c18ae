"""Rows of sparse features: libsvm, libffm and Vowpal Wabbit text, and scipy matrices."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from ctr.dataset.rows import FIELD, NUMBER, OFFSET, Array, Items, offsets_of
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.formats import sparse_kernels
from ctr.readers.formats.sparse_kernels import BASE, LABEL, NAME, TAG, VALUE, WEIGHT, SparseSpans
from ctr.readers.parts import BadRow, Header, InputPart, ParsedBlock, Piece, even_slices, quoted
from ctr.readers.values.cells import CODE, EMPTY, FIRST_COLUMN, TRUTH, Cells, CellTable, ParsedNumbers
from ctr.schema import Column, Schema

DEFAULT_NAMESPACE = "features"

_DIALECTS = {"libsvm": sparse_kernels.LIBSVM, "libffm": sparse_kernels.LIBFFM, "vw": sparse_kernels.VW}
_FEATURE_SYNTAX = {"libsvm": "index:value", "libffm": "field:index:value", "vw": "name or name:value"}
_SUFFIXES = {".vw": "vw", ".libsvm": "libsvm", ".svm": "libsvm", ".ffm": "libffm", ".libffm": "libffm"}
_LABEL_AND_QUERY = rb"\s*((?i:[-+]?[\d.]+(,\d+)*|true|false|yes|no)\s+)?(qid:\S+\s+)?"
# How a line of each format starts.
_LINE_STARTS = {
    "libffm": re.compile(_LABEL_AND_QUERY + rb"\d+:\d+:[-+\w.]+(\s|$)"),
    "libsvm": re.compile(_LABEL_AND_QUERY + rb"\d+:[-+\w.]+(\s|$)"),
    "vw": re.compile(rb" *(([-+]?[\d.][-+\d.,:eE]*|shared)( +[^\s|]+){0,3} +[^\s|]*|'[^\s|]* *)?\|"),
}
# A libsvm or libffm line with commas in place of spaces, as xLearn allows.
_LINE_WITH_COMMAS = re.compile(rb"\s*([-+]?[\d.]+, *)?(\d+:(\d+:)?[-+\deE.]+(, *|\s*$))+$")
_UNSUPPORTED_LABELS = "multi-label, cost-sensitive, contextual-bandit and shared examples are not supported"
_MATRIX_BLOCK_ITEMS = 1 << 19  # about how many values of a scipy matrix go into one block


def sparse_format_name(lines: list[bytes], suffix: str) -> str | None:
    """Return the sparse format that most of these lines, or else the extension, suggest; or None."""
    lines = [line for line in lines if not line.startswith(b"#")] or lines
    starts_as_sparse = lines and any(start.match(lines[0][:1000]) for start in _LINE_STARTS.values())
    if lines and not starts_as_sparse and _is_table_header(lines[0], lines[1:]):
        return _SUFFIXES.get(suffix)
    # A line that has only a label could be in any format.
    lines = [line for line in lines if len(line.split(maxsplit=1)) > 1] or lines
    for name, start in _LINE_STARTS.items():
        if 2 * sum(bool(start.match(line[:1000])) for line in lines) > len(lines):
            return name
    return _SUFFIXES.get(suffix)


def commas_as_spaces(lines: list[bytes]) -> list[bytes] | None:
    """Return the lines with spaces for commas, if commas separate their sparse features; otherwise None."""
    if any(b"," in line for line in lines) and all(_LINE_WITH_COMMAS.match(line) for line in lines):
        return [line.replace(b",", b" ") for line in lines]
    return None


def _is_table_header(first: bytes, others: list[bytes]) -> bool:
    """Return whether the first line has a separator that the other lines have at least as often."""
    return any(
        separator in first and all(line.count(separator) >= first.count(separator) for line in others[:-1])
        for separator in (b",", b"\t", b";", b"|")
    )


@dataclass
class SparseTable(CellTable):
    """Rows of sparse features. Row i has the features `offsets[i]:offsets[i + 1]`.

    As a `CellTable` it has only the columns of `row_cells`. The features are read with `items`.
    """

    row_cells: list[Cells]
    """One column each for the label, the weight, and the tag or query."""
    offsets: Array
    key: Array
    value: Array
    group: Array | None = None
    """For each feature, its row of `groups`. If None, all features are in the default namespace."""
    groups: Cells | None = None
    """The name of a namespace or field, for each place in the text where one is written."""
    missing_words: Array | None = None
    """Marks the features such as `c:NA`, for `Schema.drops_missing_words`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def column(self, position: int) -> Cells:
        return self.row_cells[position]

    def keys(self, columns: Array) -> Array:
        return self._single_column(columns).keys(FIRST_COLUMN[: len(columns)])

    def numbers(self, columns: Array) -> ParsedNumbers:
        return self._single_column(columns).numbers(FIRST_COLUMN[: len(columns)])

    def _single_column(self, columns: Array) -> Cells:
        """Return the one column that is asked for. If none is, any will do for the number of rows."""
        if len(columns) > 1:
            raise DataError("a sparse format has no columns to read as categories or numbers")
        return self.row_cells[columns[0] if len(columns) else LABEL]

    def namespaces(self) -> list[str]:
        """Return the namespaces or fields that have features, in the order in which they first appear."""
        if self.groups is None or self.group is None:
            return [DEFAULT_NAMESPACE]
        used = self.group[np.diff(self.group, prepend=-1) > 0]
        first = np.sort(np.unique(self.groups.keys()[used, 0], return_index=True)[1])
        return [name or DEFAULT_NAMESPACE for name in self.groups.take(used[first]).column(NAME).texts()]

    def items(self, schema: Schema) -> Items | None:
        """Return the features in the schema's item columns, leaving out those whose value is 0 or NaN."""
        if not schema.item_names:
            return None
        known_keys, known_columns = _namespace_table(schema.columns)
        default_key = Cells.of([DEFAULT_NAMESPACE]).keys()[0]
        if self.groups is None or self.group is None:
            group_key = default_key
            group = np.zeros(len(self.key), np.intp)
        else:
            has_name = self.groups.start[:, NAME] < self.groups.end[:, NAME]
            group_key = np.where(has_name, self.groups.keys()[:, 0], default_key)
            group = self.group
        nearest = np.minimum(np.searchsorted(known_keys, group_key), len(known_keys) - 1)
        group_column = known_columns[nearest]
        is_unknown = known_keys[nearest] != group_key
        key = self.key
        if is_unknown.any():
            # Features of an unknown namespace join the last column. The namespace is mixed into their keys,
            # so that they can still be learned without disturbing that column's features.
            group_column[is_unknown] = len(schema.item_names) - 1
            mixed = np.maximum(key * np.uint32(2654435761) ^ group_key[group], 1)
            key = np.where(is_unknown[group], mixed, key)
            if is_unknown[group].any():
                _warn_of_unknown_namespaces(schema.item_names[-1])
        column = group_column[group]
        kept = (column >= 0) & (self.value != 0) & ~np.isnan(self.value)
        if schema.drops_missing_words and self.missing_words is not None:
            kept &= ~self.missing_words
        if kept.all():
            return Items(self.offsets, column, key, self.value)
        return Items(offsets_of(kept)[self.offsets], column[kept], key[kept], self.value[kept])


@lru_cache(maxsize=4)
def _namespace_table(columns: tuple[Column, ...]) -> tuple[Array, Array]:
    """Return the sorted keys of a schema's namespaces, and the item column of each; -1 if it is ignored."""
    keys = Cells.of([column.name for column in columns]).keys()[:, 0]
    used = np.array([column.kind in ("list", "sparse") for column in columns])
    order = np.argsort(keys)
    return keys[order], np.where(used, np.cumsum(used) - 1, -1).astype(FIELD)[order]


@cache  # so that the warning is given once
def _warn_of_unknown_namespaces(last_column: str) -> None:
    logging.getLogger("ctr").warning(
        "Some features are in namespaces or fields that the schema lacks; "
        f"they are read as part of {last_column!r}."
    )


@dataclass(frozen=True)
class SparseFormat:
    """One of the sparse text formats. See `TextFormat` for the members that all formats share."""

    name: str
    """libsvm, libffm or vw."""
    has_queries: bool
    has_commas: bool = False
    header_bytes: int = 0
    separator = -1

    def header(self, schema: Schema | None) -> Header:
        if schema and schema.key_names + schema.number_names:
            raise DataError(f"it is {self.name} text, but the model reads a table with named columns")
        if schema and schema.columns and self.name != "vw":
            # libsvm has only the default namespace, and libffm never has it.
            has_default = any(column.name == DEFAULT_NAMESPACE for column in schema.columns)
            if has_default == (self.name == "libffm"):
                raise DataError(f"it is {self.name} text, but the model was trained on another format")
        names = ["label", "weight"]
        if self.name == "vw":
            names.append("tag")
        elif self.has_queries:
            names.append("qid")
        return Header(tuple(names), sparse=True)

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        if self.has_commas:
            text[text == ord(",")] = ord(" ")
        spans = SparseSpans(text, _DIALECTS[self.name])
        rows = Cells(text, *spans.rows)
        features = Cells(text, *spans.features)
        groups = Cells(text, *spans.groups)
        bad_rows = list(self._malformed_rows(text, spans))

        def refuse(wrong: Array, cells: Cells, column: int, reason: str) -> None:
            """Note a bad row for each cell that `wrong` marks. The cell replaces the {} in `reason`."""
            wrong_cells = cells.take(np.flatnonzero(wrong)).column(column)
            lines = np.searchsorted(spans.origin, wrong_cells.start[:, 0], side="right") - 1
            for line, written in zip(lines, wrong_cells.texts(), strict=True):
                bad_rows.append(BadRow(int(spans.origin[line]), reason.format(quoted(written))))

        leading = rows.numbers(np.array([LABEL, WEIGHT, BASE]))
        bad_label, bad_weight, _ = ((leading.form > CODE) & (leading.form != TRUTH)).T
        has_base = (leading.form[:, 2] != EMPTY) & (leading.double[:, 2] != 0)
        refuse(bad_label, rows, LABEL, "the label {} is not a number; " + _UNSUPPORTED_LABELS)
        refuse(
            bad_weight,
            rows,
            WEIGHT,
            "the weight {} is not a number; a tag must start with ' or touch the bar",
        )
        refuse(has_base, rows, BASE, "a base (initial prediction) is not supported, and this row has {}")

        value, bad_value = _read_values(features)
        missing_words = _join_words_to_names(features, value, bad_value) if self.name == "vw" else None
        refuse(bad_value, features, VALUE, "the value {} is not a number")
        if self.name == "vw":
            scale, bad_scale = _read_values(groups)
            refuse(bad_scale, groups, VALUE, "the namespace's scale {} is not a number")
            with np.errstate(over="ignore", invalid="ignore"):
                value *= scale[spans.group]

        row_cells = [rows.column(column) for column in (LABEL, WEIGHT, TAG)]
        key = np.maximum(features.keys()[:, 0], 1)  # A feature may be named "null".
        table = SparseTable(row_cells, spans.offsets, key, value, missing_words=missing_words)
        if self.name != "libsvm":
            table.group = spans.group
            table.groups = groups
        return ParsedBlock(table, spans.origin, bad_rows, text)

    def _malformed_rows(self, text: Array, spans: SparseSpans) -> Iterator[BadRow]:
        """Yield the rows that break the format's syntax or have too many features."""
        for row in np.flatnonzero(spans.flaws[:, 0]):
            flaw, start, end = spans.flaws[row]
            token = quoted(text[start:end].tobytes().decode(errors="replace"))
            if flaw == sparse_kernels.BAD_FEATURE:
                reason = f"{token} is not a supported {self.name} feature ({_FEATURE_SYNTAX[self.name]})"
            elif flaw == sparse_kernels.NO_BAR:
                reason = "there is no | before the features"
            else:
                reason = f"only a label, a weight and a tag may come before the first |, not {token}"
            yield BadRow(int(spans.origin[row]), reason)
        for row in np.flatnonzero(np.diff(spans.offsets) > limits.ITEMS):
            reason = f"there are more features than the limit of {limits.ITEMS:,}"
            yield BadRow(int(spans.origin[row]), reason)


def _read_values(pairs: Cells) -> tuple[Array, Array]:
    """Return the value of each `name:value`, which is 1 if omitted, and a mask of the non-numbers."""
    parsed = pairs.numbers(np.array([VALUE]))
    value = parsed.single[:, 0]
    value[pairs.start[:, VALUE] == pairs.end[:, VALUE]] = 1
    return value, parsed.form[:, 0] > CODE


def _join_words_to_names(pairs: Cells, value: Array, bad_value: Array) -> Array | None:
    """Turn each feature such as `x:red` into one name with the value 1. All three arguments are changed.

    Returns a mask of the features whose word is one for a missing value, or None if all values are numbers.
    """
    not_numbers = np.flatnonzero(np.isnan(value) | bad_value)
    if not len(not_numbers):
        return None
    texts = pairs.take(not_numbers).column(VALUE).texts()
    # A mistyped number such as 3abc is not a word, but the rest of url:http://x.org:80/p is.
    is_word = [(text[0] not in "+-.0123456789" or ":" in text) and text.lower() != "nan" for text in texts]
    words = not_numbers[is_word]
    missing_words = np.zeros(len(value), bool)
    missing_words[words] = ~bad_value[words]
    pairs.end[words, NAME] = pairs.end[words, VALUE]
    value[words] = 1
    bad_value[words] = False
    return missing_words


@dataclass
class InMemorySparseMatrix(InputPart):
    """A scipy matrix in CSR form. Column j is read as the libsvm feature j."""

    matrix: Any
    first_row: int = 1
    name = "the matrix"

    def header(self, schema: Schema | None = None) -> Header:
        return replace(SparseFormat("libsvm", has_queries=False).header(schema), names=())

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        rows = self.matrix.shape[0]
        step = max(min(_MATRIX_BLOCK_ITEMS * rows // (self.matrix.nnz + 1), 1 << 16), 1)
        for start in range(0, rows, step):
            yield Piece(partial(self._parse, start, start + step), self.first_row + start)

    def cut(self, count: int) -> list[InputPart]:
        return [
            InMemorySparseMatrix(self.matrix[rows], self.first_row + rows.start)
            for rows in even_slices(self.matrix.shape[0], count)
        ]

    def _parse(self, start: int, stop: int) -> ParsedBlock:
        rows = self.matrix[start:stop]
        rows.sum_duplicates()
        distinct, inverse = np.unique(rows.indices, return_inverse=True)
        keys = Cells.of(list(map(str, distinct.tolist()))).keys()[inverse, 0]
        with np.errstate(over="ignore"):
            values = rows.data.astype(NUMBER)
        no_labels = Cells.of([""] * rows.shape[0])
        table = SparseTable([no_labels], rows.indptr.astype(OFFSET), keys, values)
        return ParsedBlock(table, np.arange(rows.shape[0]))

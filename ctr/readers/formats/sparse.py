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
from ctr.readers.formats.sparse_kernels import BASE, LABEL, NAME, VALUE, WEIGHT, SparseSpans
from ctr.readers.parts import BadRow, Header, InputPart, ParsedBlock, Piece, runs, shown
from ctr.readers.values.cells import CODE, EMPTY, FIRST, TRUTH, Cells, CellTable, ParsedNumbers
from ctr.schema import Schema

DEFAULT_NAMESPACE = "features"
_DIALECTS = {"libsvm": sparse_kernels.LIBSVM, "libffm": sparse_kernels.LIBFFM, "vw": sparse_kernels.VW}
_FEATURE = {"libsvm": "index:value", "libffm": "field:index:value", "vw": "name or name:value"}
_SUFFIXES = {".vw": "vw", ".libsvm": "libsvm", ".svm": "libsvm", ".ffm": "libffm", ".libffm": "libffm"}
_START = rb"\s*((?i:[-+]?[\d.]+(,\d+)*|true|false|yes|no)\s+)?(qid:\S+\s+)?"
_COMMAS = re.compile(rb"\s*([-+]?[\d.]+, *)?(\d+:(\d+:)?[-+\deE.]+(, *|\s*$))+$")  # as xLearn allows
_LOOKS = {
    "libffm": re.compile(_START + rb"\d+:\d+:[-+\w.]+(\s|$)"),
    "libsvm": re.compile(_START + rb"\d+:[-+\w.]+(\s|$)"),
    "vw": re.compile(rb" *(([-+]?[\d.][-+\d.,:eE]*|shared)( +[^\s|]+){0,3} +[^\s|]*|'[^\s|]* *)?\|"),
}
_MATRIX_ITEMS = 1 << 19


def sparse_format(lines: list[bytes], suffix: str) -> str | None:
    """The sparse format that most of these lines, or else the extension, suggest."""
    lines = [line for line in lines if not line.startswith(b"#")] or lines
    if lines and not any(look.match(lines[0][:1000]) for look in _LOOKS.values()) and _is_header(*lines):
        return _SUFFIXES.get(suffix)
    lines = [line for line in lines if len(line.split(maxsplit=1)) > 1] or lines
    for name, look in _LOOKS.items():
        if 2 * sum(bool(look.match(line[:1000])) for line in lines) > len(lines):
            return name
    return _SUFFIXES.get(suffix)


def with_spaces(lines: list[bytes]) -> list[bytes] | None:
    """If commas part the features of these lines, the lines with spaces in their place."""
    if lines and all(_COMMAS.match(line) for line in lines) and any(b"," in line for line in lines):
        return [line.replace(b",", b" ") for line in lines]
    return None


def _is_header(first: bytes, *others: bytes) -> bool:
    """Whether a line has a name for each cell of the others, with some separator."""
    return any(
        mark in first and all(line.count(mark) >= first.count(mark) for line in others[:-1])
        for mark in (b",", b"\t", b";", b"|")
    )


@dataclass
class SparseTable(CellTable):
    """Sparse features, beside the cells of each row's label, weight, and tag or query."""

    beside: list[Cells]
    offsets: Array
    key: Array
    value: Array
    group: Array | None = None
    """Each feature's row of `groups`. None puts all in the default namespace."""
    groups: Cells | None = None
    missing_words: Array | None = None
    """Marks the features such as c:NA."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def column(self, position: int) -> Cells:
        return self.beside[position]

    def keys(self, columns: Array) -> Array:
        return self._cells(columns).keys(FIRST[: len(columns)])

    def numbers(self, columns: Array) -> ParsedNumbers:
        return self._cells(columns).numbers(FIRST[: len(columns)])

    def _cells(self, columns: Array) -> Cells:
        if len(columns) > 1:
            raise DataError("a sparse format has no columns to read as categories or numbers")
        return self.beside[columns[0] if len(columns) else LABEL]

    def namespaces(self) -> list[str]:
        """The namespaces or fields, in the order in which they first appear."""
        if self.groups is None or self.group is None:
            return [DEFAULT_NAMESPACE]
        used = self.group[np.diff(self.group, prepend=-1) > 0]
        first = np.sort(np.unique(self.groups.keys()[used, 0], return_index=True)[1])
        return [name or DEFAULT_NAMESPACE for name in self.groups.take(used[first]).column(NAME).texts()]

    def items(self, schema: Schema) -> Items | None:
        if not schema.item_names:
            return None
        known, places = _namespace_table(schema.columns)
        default = Cells.of([DEFAULT_NAMESPACE]).keys()[0]
        space, group = default, np.zeros(len(self.key), np.intp)
        if self.groups is not None and self.group is not None:
            named = self.groups.start[:, NAME] < self.groups.end[:, NAME]
            space, group = np.where(named, self.groups.keys()[:, 0], default), self.group
        found = np.minimum(np.searchsorted(known, space), len(known) - 1)
        column, key, foreign = places[found], self.key, known[found] != space
        if foreign.any():
            # Under keys of their own they can still be learned, without disturbing other features.
            column[foreign] = len(schema.item_names) - 1
            key = np.where(foreign[group], np.maximum(key * np.uint32(2654435761) ^ space[group], 1), key)
            if foreign[group].any():
                _warn_of_namespaces(schema.item_names[-1])
        column = column[group]
        kept = (column >= 0) & (self.value != 0) & ~np.isnan(self.value)
        if schema.drops_missing_words and self.missing_words is not None:
            kept &= ~self.missing_words
        if kept.all():
            return Items(self.offsets, column, key, self.value)
        return Items(offsets_of(kept)[self.offsets], column[kept], key[kept], self.value[kept])


@lru_cache(maxsize=4)
def _namespace_table(columns: Any) -> tuple[Array, Array]:
    """Sorted keys of the schema's namespaces, and the item column of each; -1 for an ignored one."""
    keys = Cells.of([column.name for column in columns]).keys()[:, 0]
    used = np.array([column.kind in ("list", "sparse") for column in columns])
    order = np.argsort(keys)
    return keys[order], np.where(used, np.cumsum(used) - 1, -1).astype(FIELD)[order]


@cache
def _warn_of_namespaces(host: str) -> None:
    logging.getLogger("ctr").warning(
        f"Some features are in namespaces or fields that the schema lacks; they are read as part of {host!r}."
    )


@dataclass(frozen=True)
class SparseText:
    """One of the sparse text formats."""

    name: str
    queries: bool
    has_commas: bool = False
    skip: int = 0
    separator = -1

    def header(self, schema: Schema | None) -> Header:
        if schema and schema.key_names + schema.number_names:
            raise DataError(f"it is {self.name} text, but the model reads a table with named columns")
        spaces = [column.name for column in schema.columns] if schema else []
        if spaces and self.name != "vw" and (DEFAULT_NAMESPACE in spaces) == (self.name == "libffm"):
            raise DataError(f"it is {self.name} text, but the model was trained on another format")
        last = ("tag",) if self.name == "vw" else ("qid",) if self.queries else ()
        return Header(("label", "weight", *last), sparse=True)

    def parse(self, text: Array, header: Header) -> ParsedBlock:
        if self.has_commas:
            text[text == ord(",")] = ord(" ")
        found = SparseSpans(text, _DIALECTS[self.name])
        rows, features, groups = (Cells(text, *spans) for spans in (found.rows, found.features, found.groups))
        faults = list(self._flaws(text, found))

        def refuse(wrong: Array, cells: Cells, cell: int, reason: str) -> None:
            culprits = cells.take(np.flatnonzero(wrong)).column(cell)
            lines = np.searchsorted(found.origin, culprits.start[:, 0], side="right") - 1
            for line, written in zip(lines, culprits.texts(), strict=True):
                faults.append(BadRow(int(found.origin[line]), reason.format(shown(written))))

        before = rows.numbers(np.array([LABEL, WEIGHT, BASE]))
        odd = (before.form > CODE) & (before.form != TRUTH)
        refuse(odd[:, 0], rows, LABEL, "the label {} is not a number; " + _OTHER_LABELS)
        refuse(
            odd[:, 1], rows, WEIGHT, "the weight {} is not a number; a tag must start with ' or touch the bar"
        )
        based = (before.form[:, 2] != EMPTY) & (before.double[:, 2] != 0)
        refuse(based, rows, BASE, "a base (initial prediction) is not supported, and this row has {}")
        value, wrong = _values(features)
        missing_words = _take_words(features, value, wrong) if self.name == "vw" else None
        refuse(wrong, features, VALUE, "the value {} is not a number")
        if self.name == "vw":
            scale, wrong = _values(groups)
            refuse(wrong, groups, VALUE, "the namespace's scale {} is not a number")
            with np.errstate(over="ignore", invalid="ignore"):
                value *= scale[found.group]
        beside = [rows.column(cell) for cell in range(BASE)]
        table = SparseTable(beside, found.offsets, np.maximum(features.keys()[:, 0], 1), value)
        table.missing_words = missing_words
        if self.name != "libsvm":
            table.group, table.groups = found.group, groups
        return ParsedBlock(table, found.origin, faults, text)

    def _flaws(self, text: Array, found: SparseSpans) -> Iterator[BadRow]:
        for row in np.flatnonzero(found.flaws[:, 0]):
            flaw, first, last = found.flaws[row]
            token = shown(text[first:last].tobytes().decode(errors="replace"))
            reason = {
                sparse_kernels.BAD_FEATURE: (
                    f"{token} is not a supported {self.name} feature ({_FEATURE[self.name]})"
                ),
                sparse_kernels.NO_BAR: "there is no | before the features",
                sparse_kernels.CROWDED: (
                    f"only a label, a weight and a tag may come before the first |, not {token}"
                ),
            }[flaw]
            yield BadRow(int(found.origin[row]), reason)
        for row in np.flatnonzero(np.diff(found.offsets) > limits.ITEMS):
            yield BadRow(
                int(found.origin[row]), f"there are more features than the limit of {limits.ITEMS:,}"
            )


_OTHER_LABELS = "multi-label, cost-sensitive, contextual-bandit and shared examples are not supported"


def _values(pairs: Cells) -> tuple[Array, Array]:
    """The value of each name:value, 1 by default, and which are wrong."""
    read = pairs.numbers(np.array([VALUE]))
    value, wrong = read.single[:, 0], read.form[:, 0] > CODE
    value[pairs.start[:, VALUE] == pairs.end[:, VALUE]] = 1
    return value, wrong


def _take_words(pairs: Cells, value: Array, wrong: Array) -> Array | None:
    """Make x:red one name of value 1, in place. Returns which of those words spell a missing value."""
    odd = np.flatnonzero(np.isnan(value) | wrong)
    if not len(odd):
        return None
    texts = pairs.take(odd).column(VALUE).texts()
    # A number that goes wrong, such as 3abc, is no word; but the rest of url:http://x.org:80/p is.
    is_word = [(text[0] not in "+-.0123456789" or ":" in text) and text.lower() != "nan" for text in texts]
    worded, missing_words = odd[is_word], np.zeros(len(value), bool)
    missing_words[worded] = ~wrong[worded]
    pairs.end[worded, NAME], value[worded], wrong[worded] = pairs.end[worded, VALUE], 1, False
    return missing_words


@dataclass
class Matrix(InputPart):
    """A scipy matrix in CSR form. Column j is the libsvm feature j."""

    matrix: Any
    first: int = 1
    name = "the matrix"

    def header(self, schema: Schema | None = None) -> Header:
        return replace(SparseText("libsvm", queries=False).header(schema), names=())

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        rows = self.matrix.shape[0]
        step = max(min(_MATRIX_ITEMS * rows // (self.matrix.nnz + 1), 1 << 16), 1)
        return (
            Piece(partial(self._block, start, start + step), self.first + start)
            for start in range(0, rows, step)
        )

    def cut(self, count: int) -> list[InputPart]:
        return [Matrix(self.matrix[run], self.first + run.start) for run in runs(self.matrix.shape[0], count)]

    def _block(self, start: int, stop: int) -> ParsedBlock:
        part = self.matrix[start:stop]
        part.sum_duplicates()
        used, index = np.unique(part.indices, return_inverse=True)
        keys = Cells.of(list(map(str, used.tolist()))).keys()[index, 0]
        with np.errstate(over="ignore"):
            values = part.data.astype(NUMBER)
        blank = Cells.of([""] * part.shape[0])
        return ParsedBlock(
            SparseTable([blank], part.indptr.astype(OFFSET), keys, values), np.arange(part.shape[0])
        )

"""Reads files of ids and scores, as any tool writes them, and matches their rows by id."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers.inference.names import PANDAS_INDEX
from ctr.readers.parts import BadRow, Header, InputPart, blaming
from ctr.readers.rows.exact_values import ValueColumns, Values
from ctr.readers.source import Source, top_rows, with_later_columns
from ctr.readers.values.cells import CellTable

if TYPE_CHECKING:
    from pandas import Index

_SHOWN_IDS = 3
_NO_SCORES = re.compile(f"(?i)fold|{PANDAS_INDEX}")


@dataclass(frozen=True)
class ScoreFile:
    """One model's probabilities for some rows.

    Attributes:
        title: What messages call them.
        column: The name of the column that they were in.
        ids: Each row's id, as `canonical_ids` spells it.
        scores: Each row's probability, or NaN if its cell is empty.
    """

    title: str
    column: str
    ids: "Index"
    scores: Array

    @staticmethod
    def read(
        source: Source, title: str, id: str, label: str, names: Sequence[str], may_be_empty: bool
    ) -> "ScoreFile":
        """Read the column `id`, and the scores: one of `names`, or else the column that must hold them."""
        part = source.parts[0]
        with blaming(part.name):
            name = _score_column(with_later_columns(part, part.header(None), None), id, label, names)
        values = read_values(source, ValueColumns([name], (), [id], None, None, may_be_empty=may_be_empty))
        written, scores = values.text[id], values.numbers[name]
        if len(wrong := np.flatnonzero((scores < 0) | (scores > 1))):
            row = wrong[0]
            raise DataError(f"{title} must be from 0 to 1, and the id {written[row]!r} has {scores[row]:g}")
        return ScoreFile(title, name, canonical_ids(written, title), scores)

    def in_order_of(self, ids: "Index", owner: str) -> Array:
        """Return the score of each of `ids`, which must be just this file's. `owner` says whose they are."""
        places = self.ids.get_indexer(ids)
        if (places < 0).any():
            missing = _some(ids[places < 0])
            raise DataError(
                f"{owner} have {missing}, which {self.title} lack; those begin with {self.ids[0]!r:.40}"
            )
        if len(self.ids) > len(ids):
            raise DataError(f"{self.title} have {_some(self.ids[~self.ids.isin(ids)])}, which {owner} lack")
        return self.scores[places]


def canonical_ids(written: Array, title: str) -> "Index":
    """Return ids without spaces around them, and whole numbers without a ".0". Each must be there once."""
    from pandas import Index

    ids = Index(written).str.strip().str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    if (ids == "").any():
        raise DataError(f"{title} have no id in row {(ids == '').argmax() + 1:,}")
    if not ids.is_unique:
        raise DataError(f"{title} have {_some(ids[ids.duplicated()].unique())} more than once")
    return ids


def read_values(source: Source, columns: ValueColumns) -> Values:
    """Return these columns of all the source's rows."""

    def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[Values, list[BadRow]]]]:
        header = with_later_columns(part, part.header(None), columns.names)
        return header, columns.reader(header, source.options.date_order, partial(top_rows, part, header))

    chunks = list(source.converted(prepare, Values.take, threads=1, progress=None))
    if not chunks:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return Values.concat(chunks)


def _score_column(header: Header, id: str, label: str, names: Sequence[str]) -> str:
    """A submission names its scores after the label, whereas an out-of-fold file may hold the true label."""
    header.position(id, role="id column")  # raises if the column is absent
    named = [name for name in names if header.find(name) is not None]
    if len(named) > 1:
        raise DataError(f"`score` names {' and '.join(map(repr, named))}, but a file can hold only one model")
    if named or header.find("probability") is not None:
        return named[0] if named else "probability"
    others = [
        name for name in header.names if name.casefold() != id.casefold() and not _NO_SCORES.fullmatch(name)
    ]
    if len(others) > 1:
        others = [name for name in others if name.casefold() != label.casefold()]
    if len(others) != 1:
        raise DataError(f"which of {header.listed()} holds the scores? Name it with `score`")
    return others[0]


def _some(ids: "Index") -> str:
    shown = ", ".join(f"{each!r:.40}" for each in ids[:_SHOWN_IDS])
    return f"the id {shown}" if len(ids) == 1 else f"{len(ids):,} ids, such as {shown}"

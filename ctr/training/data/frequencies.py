"""Counts each id over all the rows that the user has, labelled or not, as competition entries do.

Every row is counted, its own id included, so a training row and a row that will be scored are treated alike.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ctr._core import progress
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.errors import DataError, SettingError
from ctr.features.id_tables import IdTable
from ctr.model.settings import Settings
from ctr.readers import Source
from ctr.schema import Schema

_MEMORY_SHARE = 0.05  # of the budget, for the tables
_BYTES_PER_ID = 8
# While rows are read, this many times as many ids are kept as the tables will hold.
_SLACK = 4


def check_countable(training: Source, schema: Schema, settings: Settings) -> None:
    """Raise `SettingError` if a model of this source, schema and settings can make no use of frequencies."""
    if not settings.uses_matrix:
        raise SettingError("`unlabelled` needs trees; add a tree member such as gbdt")
    if not schema.names("category", "integer"):
        raise SettingError(
            "`unlabelled` counts ids and categories, and the training rows have no such column"
        )
    if training.has_pipe:
        raise SettingError("`unlabelled` reads the training rows twice, so they must be a file, not a pipe")


def frequency_tables(
    sources: Sequence[Source], schema: Schema, settings: Settings, threads: int
) -> tuple[IdTable, ...]:
    """Return a table for each column of ids, of how many of the sources' rows have each. No label is read."""
    columns = len(schema.names("category", "integer"))
    most_ids = int(_MEMORY_SHARE * settings.memory_bytes / _BYTES_PER_ID / columns)
    with progress.step("Counting ids with the unlabelled rows"):
        return count_frequencies(_rows_of(sources, schema, threads), columns, most_ids)


def _rows_of(sources: Sequence[Source], schema: Schema, threads: int) -> Iterator[Rows]:
    for source in sources:
        is_empty = True
        for rows in source.rows(schema, labelled=False, threads=threads):
            is_empty = False
            yield rows
        if is_empty:
            raise DataError(f"{source.parts[0].name}: there are no rows to count")


def count_frequencies(chunks: Iterable[Rows], columns: int, most_ids: int) -> tuple[IdTable, ...]:
    """Count the first `columns` of the rows' keys. An id beyond the commonest `most_ids` counts as 1."""
    tallies = [_Tally(_SLACK * most_ids) for _ in range(columns)]
    for rows in chunks:
        for column, tally in enumerate(tallies):
            tally.add(rows.keys[:, column])
    tables = []
    for column, tally in enumerate(tallies):
        keys, counts = tally.commonest(most_ids)
        recurs = counts > 1
        values = np.append(counts[recurs], 1).astype(NUMBER)
        tables.append(IdTable(column, "frequency", keys[recurs], values[:, None]))
    return tuple(tables)


class _Tally:
    """The counts of one column's keys. Beyond `most` keys, the rarest are forgotten."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.parts: list[tuple[Array, Array]] = [(np.empty(0, KEY), np.empty(0))]
        """Keys with their counts. The first part is the sum of all that came before the others."""
        self.unmerged = 0

    def add(self, keys: Array) -> None:
        self.parts.append(np.unique(keys, return_counts=True))
        self.unmerged += len(self.parts[-1][0])
        if self.unmerged > len(self.parts[0][0]):  # so that merging takes about linear time in all
            self.parts = [self.commonest(self.most)]
            self.unmerged = 0

    def commonest(self, most: int) -> tuple[Array, Array]:
        """Return up to `most` keys, sorted, and their counts."""
        all_keys, all_counts = map(np.concatenate, zip(*self.parts, strict=True))
        keys, place = np.unique(all_keys, return_inverse=True)
        counts = np.bincount(place, all_counts)
        kept = np.sort(np.argsort(-counts, kind="stable")[:most])
        return keys[kept], counts[kept]

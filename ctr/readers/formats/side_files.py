"""LightGBM's side files: `DATA.query` holds the size of each query, and `DATA.weight` each row's weight."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.rows import Array
from ctr.errors import DataError
from ctr.readers.formats.sparse import SparseTable
from ctr.readers.formats.sparse_kernels import TAG, WEIGHT
from ctr.readers.io.files import File
from ctr.readers.io.text import TextFile
from ctr.readers.parts import Header, InputPart, ParsedBlock, Piece
from ctr.readers.values.cells import Cells
from ctr.schema import Schema


def has_side_files(file: File) -> bool:
    """Return whether a local file has any of LightGBM's side files beside it."""
    suffixes = (".query", ".weight", ".init")
    return not file.system and any(os.path.isfile(file.path + suffix) for suffix in suffixes)


class TextWithSideFiles(TextFile):
    """A sparse text file whose queries or weights are in side files.

    It is parsed on one thread and never cut, because the side files count rows from the top.
    """

    def header(self, schema: Schema | None = None) -> Header:
        header = super().header(schema)
        if os.path.isfile(self.file.path + ".init"):
            raise DataError("initial scores are not supported: move the .init file beside it away")
        if not header.sparse:
            raise DataError(
                "side files are read for sparse formats only: move its .query or .weight file away"
            )
        has_queries = os.path.isfile(self.file.path + ".query")
        return replace(header, names=("label", "weight", "qid")) if has_queries else header

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        query_sizes = self._read_side_file(".query")
        query_ends = None if query_sizes is None else np.cumsum(query_sizes)
        weights = self._read_side_file(".weight")
        done = 0
        for piece in super().pieces(header, peek):
            block = piece.parse()
            assert isinstance(block.table, SparseTable)
            rows = done + np.arange(len(block.origin))
            done += len(rows)
            if query_ends is not None:
                # The file's name keeps the queries of different files apart.
                queries = np.searchsorted(query_ends, rows, side="right").tolist()
                block.table.row_cells[TAG] = Cells.of([f"{self.name}:{query + 1}" for query in queries])
            if weights is not None:
                row_weights = weights.take(rows, mode="clip").tolist()  # The length is checked below.
                block.table.row_cells[WEIGHT] = Cells.of(list(map(str, row_weights)))
            yield piece._replace(parse=partial(_already_parsed, block))
        if query_ends is not None and query_ends[-1] != done:
            raise DataError(
                f"it has {done:,} rows, but the sizes in its .query file add up to {query_ends[-1]:,.0f}"
            )
        if weights is not None and len(weights) != done:
            raise DataError(f"it has {done:,} rows, but its .weight file has {len(weights):,}")

    def cut(self, count: int) -> list[InputPart]:
        return [self]

    def _read_side_file(self, suffix: str) -> Array | None:
        path = self.file.path + suffix
        if not os.path.isfile(path):
            return None
        try:
            values = np.loadtxt(path, ndmin=1, encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise DataError(f"its {suffix} file cannot be read: {error}") from error
        if values.ndim != 1 or not len(values) or not (values >= 0).all():
            raise DataError(f"its {suffix} file must hold one number a line, from 0 up")
        return values


def _already_parsed(block: ParsedBlock) -> ParsedBlock:
    return block

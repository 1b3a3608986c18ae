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
    return not file.system and any(os.path.isfile(file.path + end) for end in (".query", ".weight", ".init"))


class TextWithSideFiles(TextFile):
    """Parsed on one thread and never cut, because side files count rows from the top."""

    def header(self, schema: Schema | None = None) -> Header:
        header = super().header(schema)
        if os.path.isfile(self.file.path + ".init"):
            raise DataError("initial scores are not supported: move the .init file beside it away")
        if not header.sparse:
            raise DataError(
                "side files are read for sparse formats only: move its .query or .weight file away"
            )
        queries = os.path.isfile(self.file.path + ".query")
        return replace(header, names=("label", "weight", "qid")) if queries else header

    def pieces(self, header: Header, peek: bool = False) -> Iterator[Piece]:
        sizes, weights = self._side(".query"), self._side(".weight")
        ends = None if sizes is None else np.cumsum(sizes)
        done = 0
        for piece in super().pieces(header, peek):
            block = piece.parse()
            assert isinstance(block.table, SparseTable)
            rows = np.arange(done, done := done + len(block.origin))
            if ends is not None:
                # The file's name keeps the queries of different files apart.
                queries = np.searchsorted(ends, rows, side="right").tolist()
                block.table.beside[TAG] = Cells.of([f"{self.name}:{query + 1}" for query in queries])
            if weights is not None:
                block.table.beside[WEIGHT] = Cells.of(
                    list(map(str, weights.take(rows, mode="clip").tolist()))
                )
            yield piece._replace(parse=partial(_parsed, block))
        if ends is not None and ends[-1] != done:
            raise DataError(
                f"it has {done:,} rows, but the sizes in its .query file add up to {ends[-1]:,.0f}"
            )
        if weights is not None and len(weights) != done:
            raise DataError(f"it has {done:,} rows, but its .weight file has {len(weights):,}")

    def cut(self, count: int) -> list[InputPart]:
        return [self]

    def _side(self, suffix: str) -> Array | None:
        if not os.path.isfile(path := self.file.path + suffix):
            return None
        try:
            values = np.loadtxt(path, ndmin=1, encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise DataError(f"its {suffix} file cannot be read: {error}") from error
        if values.ndim != 1 or not len(values) or not (values >= 0).all():
            raise DataError(f"its {suffix} file must hold one number a line, from 0 up")
        return values


def _parsed(block: ParsedBlock) -> ParsedBlock:
    return block

"""Reads rows, encodes them as the model's own learners get them, and writes them out."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map
from ctr.dataset.rows import FIELD, MISSING_KEY, SLOT, Array, Rows
from ctr.errors import DataError, SettingError
from ctr.export.history import History, leak_free_leaves
from ctr.export.text import Format, as_text
from ctr.features import Tokens
from ctr.members import Inputs
from ctr.members.inputs import LEAVES, MemberInputs
from ctr.model.ensemble import Ensemble
from ctr.model.model import CHUNK_ROWS, Model
from ctr.readers import Data, Source, open_source
from ctr.readers.parts import blaming
from ctr.readers.source import top_rows
from ctr.schema import Schema

_log = logging.getLogger("ctr")
_LIBFFM_LINE_BYTES = 100_000
_NAMESPACES = {"leaves": "l", "columns": "c", "items": "i", "crosses": "x"}


@dataclass(frozen=True)
class Exported:
    rows: int
    labelled: bool
    indices: int
    """The highest index that any export of this model in this format can hold."""


def export(
    model: Model,
    data: Data,
    file: BinaryIO,
    format: Format,
    *,
    label: str | None = None,
    leaves: bool = True,
    history: History = "auto",
    threads: int = 1,
) -> Exported:
    """Write one line for each row of `data`, in order, with its label if `data` has labels."""
    ensemble, source = model.ensembles[0], open_source(data)
    if ensemble.settings.negative_rate < 1:
        raise SettingError(
            "this model counted only some of the rows without a click, so its tokens would hint at the "
            "labels; export from a model trained without `negative_rate`"
        )
    if model.schema.impressions:
        raise SettingError("these formats have a label for each impression, and this model's rows count many")
    schema = replace(model.schema, label=label or model.schema.label)
    tokens, labelled = _Numbering(ensemble, format, leaves), bool(label) or _has_labels(source, schema)
    written, weighted = 0, False
    with progress.step("Reading", source.size) as advance:
        grouped = labelled and schema.group in source.columns
        read = source.rows(schema, labelled=labelled, grouped=grouped, threads=threads, progress=advance)
        chunks: Iterable[tuple[Rows, Array | None]] = ((rows, None) for rows in read)
        if tokens.forest and history != "frozen":
            chunks = leak_free_leaves(model, read, tokens.leaves, history, threads)
        for rows, text in ordered_map(tokens.lines, _pieces(chunks), threads):
            file.write(text)
            written, weighted = written + len(rows), weighted or bool((rows.weights != 1).any())
    if weighted and format != "vw":
        _log.warning(f"{format} has no place for row weights, so they are left out; vw keeps them.")
    return Exported(written, labelled, tokens.inputs.layout.slots)


class _Numbering:
    """The numbering of one model's features. Each tree has room for as many leaves as the largest."""

    def __init__(self, ensemble: Ensemble, format: Format, leaves: bool) -> None:
        self.encoder, self.format, settings = ensemble.encoder, format, ensemble.settings.leaves
        # Where training found no use for leaves, the first trees of a tree member give them.
        forests = (ensemble.leaves, *(ensemble.members[name].forest for name in ensemble.settings.members))
        self.forest = next(filter(None, forests), None) if leaves else None
        if leaves and not self.forest:
            logging.getLogger("ctr").warning("This model has no trees, so no leaves are exported.")
        if self.forest:
            sizes = np.diff(self.forest.leaf_offsets)[: settings.trees]
            settings = replace(settings, trees=len(sizes), leaves=max(int(sizes.max()), 2))
        self.first_slots = np.arange(settings.trees, dtype=SLOT) * SLOT(settings.leaves)
        # A factorization machine finds its own crosses.
        taken = Inputs(tokens=True, crosses=format != "libffm", leaves=bool(self.forest))
        self.inputs = MemberInputs(taken, self.encoder, settings, ensemble.rules)
        if format == "vw":
            for block, place in self.inputs.placements.items():
                letters = np.full(len(place.fields), ord(_NAMESPACES.get(block, "p")), FIELD)
                self.inputs.placements[block] = replace(place, fields=letters)

    def leaves(self, matrix: Array) -> Array:
        assert self.forest
        return self.forest.leaves(matrix)[:, : len(self.first_slots)] + self.first_slots

    def lines(self, piece: tuple[Rows, Array | None]) -> tuple[Rows, memoryview]:
        rows, leaves = piece
        encoded = self.encoder.transform(rows)
        if self.forest:
            encoded.tokens[LEAVES] = Tokens(self.leaves(encoded.matrix) if leaves is None else leaves)
        text = as_text(self.inputs.batch(encoded), self.format)
        if self.format == "libffm":
            longest = np.diff(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), prepend=-1).max()
            if longest >= _LIBFFM_LINE_BYTES:
                raise DataError(
                    f"a row makes a line of {longest:,} bytes, and libffm would split any of "
                    f"{_LIBFFM_LINE_BYTES:,} in silence; shorten its lists, or export another format"
                )
        return rows, text


def _pieces(chunks: Iterable[tuple[Rows, Array | None]]) -> Iterator[tuple[Rows, Array | None]]:
    for rows, leaves in chunks:
        for start in range(0, len(rows), CHUNK_ROWS):
            stop = start + CHUNK_ROWS
            yield rows.span(start, stop), None if leaves is None else leaves[start:stop]


def _has_labels(source: Source, schema: Schema) -> bool:
    """Whether any of the first rows has a label. If so, all must."""
    part = source.parts[0]
    with blaming(part.name):
        header = part.header(schema)
        position = header.find("label") if header.sparse else header.find(schema.label, schema.all_names)
        if position is None:
            return False
        top = top_rows(part, header)
    return top is not None and bool((top.column(position).keys() != MISSING_KEY).any())

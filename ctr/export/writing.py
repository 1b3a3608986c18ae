"""The `export` function: reads rows, encodes them as the model's learners get them, and writes them out."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, get_args

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map
from ctr.dataset.rows import FIELD, MISSING_KEY, SLOT, Array, Rows
from ctr.errors import DataError, SettingError, suggest
from ctr.export.history import History, leak_free_leaves
from ctr.export.text import Format, as_text
from ctr.features import Tokens
from ctr.members import Inputs
from ctr.members.inputs import LEAVES, MemberInputs
from ctr.model.ensemble import CHUNK_ROWS, Ensemble
from ctr.model.model import Model
from ctr.readers import Data, Source, open_source
from ctr.readers.parts import blaming
from ctr.readers.source import top_rows
from ctr.schema import Schema

_log = logging.getLogger("ctr")
_LIBFFM_LINE_BYTES = 100_000  # libffm silently splits a line of this length
# Vowpal Wabbit's namespace for each block. Any other block, such as a plug-in's, gets "p".
_NAMESPACES = {"leaves": "l", "columns": "c", "items": "i", "crosses": "x"}


@dataclass(frozen=True)
class Exported:
    """A summary of what `export` wrote.

    Attributes:
        rows: The number of lines written.
        labelled: Whether the lines hold the data's labels.
        indices: The highest feature index that an export of this model with these options can hold.
    """

    rows: int
    labelled: bool
    indices: int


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
    """Write the tokens that a model's learners get, one line for each row of `data`, in order.

    Lines have labels if the data does. Otherwise libffm and libsvm lines start with 0, and Vowpal Wabbit
    lines have no label. Only Vowpal Wabbit lines keep row weights, and libffm lines have no crosses.

    Args:
        model: The model whose encoding is used. Of a model with several folds, the first is used.
        data: Paths, a data frame or a list of dicts.
        file: A binary file, open for writing.
        format: "libffm", "libsvm" or "vw".
        label: The label column, which must then be present. By default the model's, if the data has it.
        leaves: Whether to add a token for the leaf that each row reaches in each of the model's trees.
        history: Which target encodings the trees see. "frozen" uses the model's, which is right for new
            rows. "out-of-fold" computes them without each row's own label, which is right for the training
            rows. "auto" chooses by recognising the training rows.
        threads: The number of threads that read and encode rows.

    Returns:
        The number of rows written, whether they had labels, and the highest possible feature index.

    Raises:
        SettingError: If `format` or `history` is unknown, the model was trained with `negative_rate`,
            `impressions` or `monotone`, or `history` is "auto" and the model is too old to recognise its
            training rows.
        DataError: If the data cannot be read, its leaves would leak its labels, or a line is too long for
            libffm.
    """
    for name, value, choices in (("format", format, Format), ("history", history, History)):
        if value not in get_args(choices):
            raise SettingError(f"there is no `{name}` {value!r}; {suggest(value, get_args(choices))}")
    ensemble = model.ensembles[0]
    source = open_source(data)
    if ensemble.settings.negative_rate < 1:
        raise SettingError(
            "this model counted only some of the rows without a click, so its tokens would hint at the "
            "labels; export from a model trained without `negative_rate`"
        )
    if model.schema.impressions:
        raise SettingError("these formats have a label for each impression, and this model's rows count many")
    if model.schema.monotone:
        raise SettingError("a monotone number has no tokens; export from a model without `columns.monotone`")
    schema = model.schema.with_label(label)
    formatter = _LineFormatter(ensemble, format, leaves)
    labelled = bool(label) or _has_labels(source, schema)
    written = 0
    has_weights = False
    with progress.step("Reading", source.size) as advance:
        grouped = labelled and schema.group in source.first_header(schema).names
        read = source.rows(schema, labelled=labelled, grouped=grouped, threads=threads, progress=advance)
        read = model.with_context(read)
        chunks: Iterable[tuple[Rows, Array | None]] = ((rows, None) for rows in read)
        if formatter.forest and history != "frozen":
            chunks = leak_free_leaves(model, read, formatter.leaves, history, threads)
        for rows, text in ordered_map(formatter.lines, _small_chunks(chunks), threads):
            file.write(text)
            written += len(rows)
            has_weights = has_weights or bool((rows.weights != 1).any())
    if has_weights and format != "vw":
        _log.warning(f"{format} has no place for row weights, so they are left out; vw keeps them.")
    return Exported(written, labelled, formatter.inputs.layout.slots)


class _LineFormatter:
    """Numbers a model's features and formats rows as lines. Each tree gets as many indices as the largest."""

    def __init__(self, ensemble: Ensemble, format: Format, leaves: bool) -> None:
        self.encoder = ensemble.encoder
        self.format = format
        settings = ensemble.settings.leaves
        # If training grew no trees for leaf tokens, use the first trees of a tree member instead.
        forests = (ensemble.leaves, *(ensemble.members[name].forest for name in ensemble.settings.members))
        self.forest = next(filter(None, forests), None) if leaves else None
        if leaves and not self.forest:
            _log.warning("This model has no trees, so no leaves are exported.")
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
        """Return the slot of each row's leaf in each tree, of shape (rows, trees)."""
        assert self.forest
        return self.forest.leaves(matrix)[:, : len(self.first_slots)] + self.first_slots

    def lines(self, chunk: tuple[Rows, Array | None]) -> tuple[Rows, memoryview]:
        """Return a chunk's rows and their text. If the chunk brings no leaves, they are found here."""
        rows, leaves = chunk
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


def _small_chunks(chunks: Iterable[tuple[Rows, Array | None]]) -> Iterator[tuple[Rows, Array | None]]:
    """Cut chunks of rows, with their leaves, into pieces of at most `CHUNK_ROWS` rows."""
    for rows, leaves in chunks:
        for start in range(0, len(rows), CHUNK_ROWS):
            stop = start + CHUNK_ROWS
            yield rows.span(start, stop), None if leaves is None else leaves[start:stop]


def _has_labels(source: Source, schema: Schema) -> bool:
    """Return whether any of the first rows has a label. If so, every row is required to have one."""
    part = source.parts[0]
    header = source.first_header(schema)
    with blaming(part.name):
        position = header.find("label") if header.sparse else header.find(schema.label, schema.all_names)
        if position is None:
            return False
        top = top_rows(part, header)
    return top is not None and bool((top.column(position).keys() != MISSING_KEY).any())

"""A simulation's rows as files: tables, or impressions and clicks as separate events."""

import bz2
import gzip
import lzma
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ctr._core.output import StrPath, atomic_write, check_output
from ctr._core.threads import default_threads, ordered_map
from ctr.errors import SettingError
from ctr.simulate import criteo
from ctr.simulate.ads import timestamps
from ctr.simulate.log import chunks, event_seconds, map_chunks
from ctr.simulate.settings import Simulation

Compress = Callable[[Any], Any]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
# Each of these formats allows compressed pieces end to end, so chunks are compressed on threads.
_COMPRESSORS: dict[str, Compress] = {
    ".gz": partial(gzip.compress, compresslevel=6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": partial(lzma.compress, preset=1),
    ".zst": partial(pa.compress, codec="zstd"),
    ".lz4": partial(pa.compress, codec="lz4"),
}


def write(simulation: Simulation, path: StrPath, threads: int | None = None) -> None:
    """Write one row an impression, in the format that the name ends in. "-" is CSV on standard output."""
    suffix, compress = _format(path, (*_SEPARATORS, *_JSON_LINES, ".parquet"))
    threads = threads or default_threads()
    with _open(path) as file:
        if suffix == ".parquet":
            _write_parquet(simulation, file)
        elif suffix in _JSON_LINES:
            file.writelines(map_chunks(lambda table: compress(_joined(_json(table))), simulation, threads))
        else:
            separator = _SEPARATORS[suffix]
            names = next(chunks(simulation, size=1)).column_names
            file.write(compress(f"{separator.join(names)}\n".encode()))
            spell = criteo.delimited if simulation.shape == "criteo" and not simulation.truth else _csv
            file.writelines(map_chunks(lambda table: compress(spell(table, separator)), simulation, threads))
        file.flush()


def write_events(simulation: Simulation, path: StrPath, threads: int | None = None) -> None:
    """Write impressions and their delayed clicks as JSON Lines, in order of time.

    Every event has `event` ("impression" or "click"), `id` and `timestamp`; impressions have the features.
    """
    if simulation.shape != "ads":
        raise SettingError(
            f"events need ids and times, which the {simulation.shape!r} shape lacks; use 'ads'"
        )
    _, compress = _format(path, _JSON_LINES)
    with _open(path) as file:
        texts = map(_joined, _events(simulation))
        file.writelines(ordered_map(compress, texts, threads or default_threads()))
        file.flush()


def _format(path: StrPath, known: tuple[str, ...]) -> tuple[str, Compress]:
    """The format's suffix and the compressor. A name with no suffix, such as a pipe's, gets the first."""
    name = Path(Path(path).name.lower())
    compress = _COMPRESSORS.get(name.suffix)
    suffix = (name.with_suffix("") if compress else name).suffix or known[0]
    if suffix not in known or (compress and suffix == ".parquet"):
        raise SettingError(
            f"{path}: the name must end in one of {', '.join(known)}; "
            f"text formats may add one of {', '.join(_COMPRESSORS)}"
        )
    return suffix, compress or (lambda text: text)


def _open(path: StrPath) -> AbstractContextManager[BinaryIO]:
    if os.fspath(path) == "-":
        return nullcontext(sys.stdout.buffer)
    check_output(path)
    return atomic_write(path)


def _write_parquet(simulation: Simulation, file: BinaryIO) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, next(chunks(simulation, size=1)).schema) as writer:
        for table in chunks(simulation):
            writer.write_table(table)


def _csv(table: pa.Table, separator: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue()


def _json(table: pa.Table, opening: str = "{") -> pa.Array:
    """A line for each row. No simulated text needs escaping."""
    parts: list[str | pa.Array] = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        text = column.combine_chunks().cast(pa.string())
        if column.type == pa.string():
            text = pc.binary_join_element_wise('"', text, '"', "")
        parts += [f'{"," if parts else opening}"{name}":', text.fill_null("null")]
    return pc.binary_join_element_wise(*parts, "}\n", "")


def _joined(lines: pa.Array) -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _events(simulation: Simulation) -> Iterator[pa.Array]:
    """Lines in order of time. Only the clicks that are still on their way are held between chunks."""
    held_lines, held_seconds = pa.array([], pa.string()), np.empty(0, np.int64)
    for table in chunks(simulation):
        row, clicked = table["id"].to_numpy(), table["click"].to_numpy() == 1
        shown, arrives = event_seconds(simulation, row)
        clicks = pa.table({"id": row[clicked], "timestamp": timestamps(arrives[clicked])})
        impressions = _json(table.drop_columns("click"), '{"event":"impression",')
        # Within one second the stable sort puts impressions first, so no click precedes its own.
        lines = pa.concat_arrays([impressions, held_lines, _json(clicks, '{"event":"click",')])
        second = np.concatenate([shown, held_seconds, arrives[clicked]])
        order = np.argsort(second, kind="stable")
        due, later = np.split(order, np.flatnonzero(order == len(row) - 1) + 1)
        yield lines.take(due)
        held_lines, held_seconds = lines.take(later), second[later]
    yield held_lines

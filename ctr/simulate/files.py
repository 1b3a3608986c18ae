"""Writing a simulation to a file, either as a table or as separate impression and click events."""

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
from ctr.simulate.log import chunks, conversions, event_seconds, map_chunks
from ctr.simulate.settings import Simulation

Compress = Callable[[Any], Any]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
# Each of these formats allows compressed pieces to be concatenated, so chunks can be compressed in parallel.
_COMPRESSORS: dict[str, Compress] = {
    ".gz": partial(gzip.compress, compresslevel=6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": partial(lzma.compress, preset=1),
    ".zst": partial(pa.compress, codec="zstd"),
    ".lz4": partial(pa.compress, codec="lz4"),
}


def write(simulation: Simulation, path: StrPath, threads: int | None = None) -> None:
    """Write a simulated log to a file, with one row for each impression.

    The rows are drawn a chunk at a time, so memory stays bounded. A file appears only once it is complete.

    Args:
        simulation: The log to write.
        path: The output, whose suffix chooses the format: `.csv`, `.tsv` or `.txt` (both tab-separated),
            `.jsonl` or `.ndjson`, or `.parquet`. A text format may add `.gz`, `.bz2`, `.xz`, `.zst` or
            `.lz4`. A name with no suffix gets CSV, and "-" writes CSV to standard output.
        threads: The threads that draw and compress a text format; by default, one for each core, up to 16.
            The output is the same for any number.

    Raises:
        SettingError: If the suffix is not one of those above.
        CTRError: If the file cannot be written.
    """
    suffix, compress = _output_format(path, (*_SEPARATORS, *_JSON_LINES, ".parquet"))
    threads = threads or default_threads()
    with _open(path) as file:
        if suffix == ".parquet":
            _write_parquet(simulation, file)
        elif suffix in _JSON_LINES:
            pieces = map_chunks(lambda table: compress(_joined(_json_lines(table))), simulation, threads)
            file.writelines(pieces)
        else:
            separator = _SEPARATORS[suffix]
            names = next(chunks(simulation, size=1)).column_names
            file.write(compress(f"{separator.join(names)}\n".encode()))
            to_text = (
                criteo.delimited if simulation.shape == "criteo" and not simulation.truth else _delimited
            )
            file.writelines(
                map_chunks(lambda table: compress(to_text(table, separator)), simulation, threads)
            )
        file.flush()


def write_events(simulation: Simulation, path: StrPath, threads: int | None = None) -> None:
    """Write a simulated log as a stream of impressions and delayed clicks, in JSON Lines, in order of time.

    Every event has the fields `event` ("impression" or "click"), `id` and `timestamp`. An impression also has
    the features. A click has its impression's `id`, and follows it by `simulation.click_delay` on average.
    With `simulation.conversion_rate`, some clicks are followed by a "conversion", which has the same fields.

    Args:
        simulation: The log to write. Its shape must be "ads".
        path: The output. Its suffix must be `.jsonl`, `.ndjson` or absent, and may be followed by `.gz`,
            `.bz2`, `.xz`, `.zst` or `.lz4`. "-" writes to standard output.
        threads: The threads that compress the output; by default, one for each core, up to 16.

    Raises:
        SettingError: If the shape is not "ads", or the suffix is not one of those above.
        CTRError: If the file cannot be written.
    """
    if simulation.shape != "ads":
        raise SettingError(
            f"events need ids and times, which the {simulation.shape!r} shape lacks; use 'ads'"
        )
    _, compress = _output_format(path, _JSON_LINES)
    with _open(path) as file:
        texts = map(_joined, _events(simulation))
        file.writelines(ordered_map(compress, texts, threads or default_threads()))
        file.flush()


def _output_format(path: StrPath, known: tuple[str, ...]) -> tuple[str, Compress]:
    """Return the suffix that names the output's format, and the function that compresses it.

    A name with no suffix, such as a pipe's, gets the first of the `known` formats.
    """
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


def _delimited(table: pa.Table, separator: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue()


def _json_lines(table: pa.Table, opening: str = "{") -> pa.Array:
    """Return a JSON object for each row, as a line that begins with `opening`.

    No simulated text needs escaping, so the lines are simply concatenated from their parts.
    """
    parts: list[str | pa.Array] = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        text = column.combine_chunks().cast(pa.string())
        if column.type == pa.string():
            text = pc.binary_join_element_wise('"', text, '"', "")
        prefix = "," if parts else opening
        parts += [f'{prefix}"{name}":', text.fill_null("null")]
    return pc.binary_join_element_wise(*parts, "}\n", "")


def _joined(lines: pa.Array) -> pa.Buffer:
    """Concatenate an array of strings into one buffer."""
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _events(simulation: Simulation) -> Iterator[pa.Array]:
    """Yield arrays of event lines in order of time. Only the events still to come are held between chunks."""
    held_lines = pa.array([], pa.string())
    held_seconds = np.empty(0, np.int64)
    for table in chunks(simulation):
        row = table["id"].to_numpy()
        clicked = table["click"].to_numpy() == 1
        shown_at, clicked_at = event_seconds(simulation, row)
        outcomes = {"click": (row[clicked], clicked_at[clicked])}
        if simulation.conversion_rate:
            _, converts, converted_at = conversions(simulation, row[clicked])
            outcomes["conversion"] = row[clicked][converts], converted_at[converts]
            table = table.drop_columns("converted_at")
        impressions = _json_lines(table.drop_columns("click"), '{"event":"impression",')
        outcome_lines = [
            _json_lines(pa.table({"id": ids, "timestamp": timestamps(seconds)}), f'{{"event":"{name}",')
            for name, (ids, seconds) in outcomes.items()
        ]
        # Within one second the stable sort puts impressions first, so no click precedes its impression.
        lines = pa.concat_arrays([impressions, held_lines, *outcome_lines])
        second = np.concatenate([shown_at, held_seconds, *(seconds for _, seconds in outcomes.values())])
        order = np.argsort(second, kind="stable")
        # Clicks after this chunk's last impression must wait, because the next chunk's rows may come first.
        due, later = np.split(order, np.flatnonzero(order == len(row) - 1) + 1)
        yield lines.take(due)
        held_lines = lines.take(later)
        held_seconds = second[later]
    yield held_lines

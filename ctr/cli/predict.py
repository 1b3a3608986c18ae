"""`ctr predict`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ctr._core import progress
from ctr._core.output import check_output
from ctr._core.threads import default_threads, ordered_map
from ctr.cli.clusters import Address, joined
from ctr.cli.options import DataPaths, ModelPath, Threads, with_reading

if TYPE_CHECKING:
    from ctr.dataset.rows import Array, Rows
    from ctr.model.model import Model
    from ctr.schema import ReadOptions


@with_reading
def predict(
    model_path: ModelPath,
    data: DataPaths,
    reading: "ReadOptions",
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: stdout.")] = None,
    id: Annotated[str | None, Option(metavar="COL", help="A column to echo beside each score.")] = None,
    first_id: Annotated[
        int | None, Option(metavar="N", help="Number the rows from N, in a new column named by --id.")
    ] = None,
    name: Annotated[str, Option(help="The name of the score column.")] = "probability",
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Add the probit member's uncertainty.")
    ] = False,
    threads: Threads = None,
    address: Address = None,
) -> None:
    """Write each row's click probability as CSV, in the order of the input."""
    from ctr.cli.predictions import numbered, write_predictions
    from ctr.model.store import load
    from ctr.readers import open_source

    source, threads = open_source(data, reading), threads or default_threads()
    output = None if str(output) == "-" else output
    if output:
        check_output(output, [model_path, *source.paths])
    model = load(model_path, scoring_only=True)
    echoed = [id] if id and first_id is None else []
    score = partial(_columns, model, echoed, uncertainty)

    def scored_here() -> "Iterator[list[Array]]":
        with progress.step("Scoring", source.size) as advance:
            rows = source.rows(model.schema, labelled=False, keep=echoed, threads=threads, progress=advance)
            yield from ordered_map(score, model.watched(rows), threads)

    header = [
        *(echoed if first_id is None else [id or "id"]),
        name,
        *(["uncertainty"] if uncertainty else []),
    ]
    with joined(address, threads) as cluster:
        chunks = scored_here()
        if cluster:
            from ctr.cluster import map_rows

            chunks = map_rows(cluster, score, source, model.schema, keep=echoed)
        write_predictions(output, header, chunks if first_id is None else numbered(chunks, first_id))


def _columns(model: "Model", echoed: list[str], uncertainty: bool, rows: "Rows") -> "list[Array]":
    extra = [model.uncertainty_rows(rows)] if uncertainty else []
    return [*(rows.text[column] for column in echoed), model.predict_rows(rows), *extra]

"""`ctr predict`: scores rows and writes their probabilities as CSV."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

from ctr._core import progress
from ctr._core.output import check_output
from ctr._core.threads import default_threads, ordered_map
from ctr.cli.clusters import Address, optional_cluster
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DataPaths, Live, ModelPath, OutputFile, Threads, file_or_stdout, with_reading

if TYPE_CHECKING:
    from ctr.dataset.rows import Array, Rows
    from ctr.model.model import Model
    from ctr.schema import ReadOptions


@with_reading
def predict(
    model_path: ModelPath,
    data: DataPaths,
    reading: "ReadOptions",
    output: OutputFile = None,
    id: Annotated[str | None, option("--id COL", Section.MAIN, "A column to copy beside each score.")] = None,
    first_id: Annotated[
        int | None,
        option("--first-id N", Section.MAIN, "Number the rows from N, in a new column that --id names."),
    ] = None,
    name: Annotated[str, option("--name COL", Section.MAIN, "The name of the score column.")] = "probability",
    uncertainty: Annotated[
        bool,
        option(
            "--uncertainty", Section.MAIN, "Add a column that says how unsure the model is of the row's ids."
        ),
    ] = False,
    live: Live = False,
    threads: Threads = None,
    address: Address = None,
) -> None:
    """Write each row's click probability as CSV.

    There is one line for each input row, in the same order.

    Examples:
        ctr predict model.ctr test.csv --id id --name click -o submission.csv
    """
    from ctr.cli.predictions import numbered, write_predictions
    from ctr.model.store import load

    source = open_data(data, reading, threads)
    threads = threads or default_threads()
    output = file_or_stdout(output)
    if output:
        check_output(output, input_paths(model_path, source))
    model = load(model_path, scoring_only=True)
    echoed = [id] if id and first_id is None else []
    score = partial(_output_columns, model, echoed, uncertainty)

    def score_locally() -> "Iterator[list[Array]]":
        with progress.step("Scoring", source.size) as advance:
            rows = source.rows(model.schema, labelled=False, keep=echoed, threads=threads, progress=advance)
            yield from ordered_map(score, model.with_context(model.watched(rows), live), threads)

    header = [*echoed, name] if first_id is None else [id or "id", name]
    if uncertainty:
        header.append("uncertainty")
    with optional_cluster(address, threads) as cluster:
        if cluster:
            from ctr.cluster import map_rows
            from ctr.cluster.scoring import check_shardable

            check_shardable([model], live)
            chunks = map_rows(cluster, score, source, model.schema, keep=echoed)
        else:
            chunks = score_locally()
        write_predictions(output, header, chunks if first_id is None else numbered(chunks, first_id))


def _output_columns(model: "Model", echoed: list[str], uncertainty: bool, rows: "Rows") -> "list[Array]":
    """Score a chunk of rows. This is a module-level function so that it can be pickled for a cluster."""
    extra = [model.uncertainty_rows(rows)] if uncertainty else []
    return [*(rows.text[column] for column in echoed), model.predict_rows(rows), *extra]

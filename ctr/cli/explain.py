"""`ctr explain`: writes each column's contribution to each row's score."""

from typing import TYPE_CHECKING, Annotated

from ctr._core import progress
from ctr._core.output import check_output
from ctr._core.threads import default_threads, ordered_map
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DataPaths, ModelPath, OutputFile, Threads, file_or_stdout, with_reading

if TYPE_CHECKING:
    from ctr.dataset.rows import Array, Rows
    from ctr.schema import ReadOptions


@with_reading
def explain(
    model_path: ModelPath,
    data: DataPaths,
    reading: "ReadOptions",
    output: OutputFile = None,
    id: Annotated[str | None, option("--id COL", Section.MAIN, "A column to copy beside each line.")] = None,
    threads: Threads = None,
) -> None:
    """Write how much each column moves each row's score.

    Each line of the CSV has the row's probability, and then a base and a part for each column, which add up
    to its logit.

    Examples:
        ctr explain model.ctr test.csv --id id -o why.csv
    """
    from ctr.cli.predictions import write_predictions
    from ctr.model.store import load

    source = open_data(data, reading, threads)
    threads = threads or default_threads()
    output = file_or_stdout(output)
    if output:
        check_output(output, input_paths(model_path, source))
    model = load(model_path, scoring_only=True)
    echoed = [id] if id else []
    explanation = model.explanation()

    def columns(rows: "Rows") -> "list[Array]":
        return [*(rows.text[name] for name in echoed), *explanation.of(rows).T]

    # An echoed column that is also a feature would otherwise have the same name as its part.
    header = [f"{name} (value)" if name in explanation.header else name for name in echoed]
    header += explanation.header
    with progress.step("Explaining", source.size) as advance:
        rows = source.rows(model.schema, labelled=False, keep=echoed, threads=threads, progress=advance)
        write_predictions(
            output, header, ordered_map(columns, model.with_context(model.watched(rows)), threads)
        )

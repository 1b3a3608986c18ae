"""`ctr blend`: stacks any tools' predictions, and writes a submission."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from ctr._core.output import check_output
from ctr.cli.console import print_scores
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DataPaths, split_names, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.model.settings import Metric
    from ctr.schema import ReadOptions


@with_reading
def blend(
    data: DataPaths,
    label: Annotated[str, Option(metavar="COL", help="The column of DATA that says who clicked.")],
    id: Annotated[str, Option(metavar="COL", help="The column by which the files' rows are matched.")],
    oof: Annotated[
        list[str], Option(metavar="FILE", help="A model's out-of-fold scores of DATA. Repeat it.")
    ],
    test: Annotated[
        list[str], Option(metavar="FILE", help="Its scores of the test rows: one for each --oof.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The submission to write.")],
    reading: "ReadOptions",
    name: Annotated[str, Option(help="The name of the submission's score column.")] = "probability",
    score: Annotated[
        list[str] | None,
        Option(metavar="COLS", help="Which column holds the scores, in a file with several."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="A column of DATA with row weights.")] = None,
    positive: Annotated[str | None, Option(metavar="VALUE", help="The label's positive class.")] = None,
    metric: Annotated[
        str, Option(metavar="NAME", help="What the weights aim at: log_loss or auc.")
    ] = "log_loss",
) -> None:
    """Fit the stacker on any tools' out-of-fold scores of the training rows, and blend their test scores."""
    from ctr import training
    from ctr.cli.predictions import write_predictions

    if len(oof) != len(test):
        raise SettingError(f"there are {len(oof)} of --oof and {len(test)} of --test; each model needs both")
    if len({*oof, *test}) < 2 * len(oof):
        raise SettingError("each --oof and each --test must name another file")
    source = open_data(data, reading, None)
    models = {
        known: (open_data(known, reading, None), open_data(new, reading, None))
        for known, new in zip(oof, test, strict=True)
    }
    check_output(output, input_paths(source, *(each for pair in models.values() for each in pair)))
    result = training.blend(
        source,
        models,
        label=label,
        id=id,
        score=split_names(score),
        weight=weight,
        positive=positive,
        metric=cast("Metric", metric.lower()),
    )
    write_predictions(output, [id, name], [[result.ids, result.probability]])
    print_scores(result.summary)
    logging.getLogger("ctr").info(f"Wrote {output} ({len(result.ids):,} rows).")

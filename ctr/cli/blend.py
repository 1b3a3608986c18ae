"""`ctr blend`: stacks any tools' predictions, and writes a submission."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from ctr._core.output import check_output
from ctr.cli.console import print_scores
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DataPaths, split_names, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.model.settings import Metric
    from ctr.schema import ReadOptions


@with_reading
def blend(
    data: DataPaths,
    label: Annotated[str, option("--label COL", Section.MAIN, "The label column of DATA.")],
    id: Annotated[str, option("--id COL", Section.MAIN, "The column by which the files' rows are matched.")],
    oof: Annotated[
        list[str],
        option(
            "--oof FILE", Section.MAIN, "One model's out-of-fold scores of DATA. Repeat it for each model."
        ),
    ],
    test: Annotated[
        list[str],
        option(
            "--test FILE",
            Section.MAIN,
            "One model's scores of the test rows. The first goes with the first --oof, and so on.",
        ),
    ],
    output: Annotated[Path, option("-o --output FILE", Section.MAIN, "The submission to write.")],
    reading: "ReadOptions",
    name: Annotated[
        str, option("--name COL", Section.MAIN, "The name of the submission's score column.")
    ] = "probability",
    score: Annotated[
        list[str] | None,
        option("--score COLS", Section.ROLES, "Which column holds the scores, in a file with several."),
    ] = None,
    weight: Annotated[
        str | None, option("--weight COL", Section.ROLES, "A column of DATA with row weights.")
    ] = None,
    positive: Annotated[
        str | None, option("--positive VALUE", Section.ROLES, "The label's value for a click.")
    ] = None,
    metric: Annotated[
        str, option("--metric NAME", Section.MAIN, "What the weights aim at: log_loss or auc.")
    ] = "log_loss",
) -> None:
    """Blend any tools' predictions into one submission.

    It fits the stacker on each model's out-of-fold scores of the training rows, and applies it to their
    scores of the test rows.

    Examples:
        ctr blend train.csv --label click --id id -o submission.csv \\
            --oof a-oof.csv --test a-test.csv --oof b-oof.csv --test b-test.csv
    """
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

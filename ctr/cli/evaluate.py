"""`ctr evaluate`: measures a model or a file of scores. Other commands share its options and output."""

import sys
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from ctr._core.output import StrPath, check_output
from ctr.cli.clusters import Address, optional_cluster
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DATA_HELP, AsJson, AsOf, Label, Live, Threads, split_names, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.evaluation.summary import Evaluation
    from ctr.readers import Source
    from ctr.schema import ReadOptions

By = Annotated[
    list[str] | None, option("--by COLS", Section.SLICES, "Also measure within each value of these columns.")
]
Group = Annotated[
    str | None,
    option(
        "--group COL",
        Section.SLICES,
        "The request or user, within which to measure AUC, NDCG and MRR. Default: the model's "
        "requests. '' means none.",
    ),
]
Depth = Annotated[int | None, option("--k N", Section.SLICES, "The depth of NDCG. Default: 10.", min=1)]
Unit = Annotated[
    str | None,
    option(
        "--unit COL",
        Section.SLICES,
        "Widen the intervals for rows that share this value, such as a user's. Default: --group, or "
        "the model's group.",
    ),
]
Time = Annotated[str | None, option("--time COL", Section.SLICES, "The time column. Default: the model's.")]
Every = Annotated[
    str | None, option("--every DURATION", Section.SLICES, "Measure in windows of this length, such as 6h.")
]
Weight = Annotated[str | None, option("--weight COL", Section.ROLES, "Row weights. Default: the model's.")]
Unweighted = Annotated[bool, option("--unweighted", Section.ROLES, "Ignore the model's weight column.")]
Report = Annotated[
    Path | None, option("--report FILE", Section.MAIN, "Write an HTML page that opens offline.")
]


class Requirement(StrEnum):
    """What --require demands of a comparison."""

    BETTER = "better"
    NOT_WORSE = "not-worse"


_PASSING_VERDICTS = {Requirement.BETTER: ("better",), Requirement.NOT_WORSE: ("better", "tie")}


@with_reading
def evaluate(
    reading: "ReadOptions",
    model_path: Annotated[Path | None, Argument(metavar="MODEL", help="A model file.")] = None,
    data: Annotated[list[str] | None, Argument(metavar="DATA...", help=DATA_HELP)] = None,
    against: Annotated[
        Path | None, option("--against MODEL", Section.COMPARING, "A model to compare with.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        option(
            "--scores FILE",
            Section.SCORES,
            "A file of labels and scores, in place of MODEL and DATA. It needs --label and --score.",
        ),
    ] = None,
    score: Annotated[
        list[str] | None,
        option(
            "--score COL", Section.SCORES, "The column of probabilities. A second --score is the baseline."
        ),
    ] = None,
    label: Label = None,
    by: By = None,
    group: Group = None,
    k: Depth = None,
    unit: Unit = None,
    time: Time = None,
    every: Every = None,
    weight: Weight = None,
    unweighted: Unweighted = False,
    impressions: Annotated[
        str | None,
        option(
            "--impressions COL", Section.ROLES, "The label counts clicks out of these. Default: the model's."
        ),
    ] = None,
    positive: Annotated[
        str | None,
        option("--positive VALUE", Section.ROLES, "The label's value for a click. Default: the model's."),
    ] = None,
    require: Annotated[
        Requirement | None,
        option(
            "--require VERDICT",
            Section.COMPARING,
            "better or not-worse. Exit with status 1 unless the comparison shows this.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        option(
            "--metric NAME",
            Section.COMPARING,
            "What the verdict rests on, such as auc. Repeatable. Default: log loss, and the ranking "
            "must be no worse.",
        ),
    ] = None,
    action: Annotated[
        str | None,
        option(
            "--action COL",
            Section.POLICY,
            "Estimate the click rate if the model had chosen the value of this column.",
        ),
    ] = None,
    propensity: Annotated[
        str | None,
        option(
            "--propensity COL", Section.POLICY, "The chance that the logged action had. Default: the model's."
        ),
    ] = None,
    candidates: Annotated[
        str | None,
        option(
            "--candidates FILE",
            Section.POLICY,
            "A table with a row for each action and its features. Default: the log's own actions.",
        ),
    ] = None,
    as_of: AsOf = None,
    live: Live = False,
    report: Report = None,
    as_json: AsJson = False,
    threads: Threads = None,
    address: Address = None,
) -> None:
    """Measure a model or any tool's scores, or compare two.

    Give labelled rows that the model has not learned. Every metric has a 95% interval.

    Examples:
        ctr evaluate model.ctr test.csv --by device --report report.html
        ctr evaluate new.ctr test.csv --against old.ctr --require better
        ctr evaluate --scores scored.csv --label click --score probability
    """
    if scores:
        others = {"MODEL": model_path, "--against": against, "--unweighted": unweighted, "--cluster": address}
        others |= {"--live": live, "--action": action, "--propensity": propensity, "--candidates": candidates}
        _check_scores_form(label, score or [], others)
    elif score:
        raise SettingError("--score names a column of --scores FILE, which takes the place of MODEL and DATA")
    elif not data:
        raise SettingError("give MODEL DATA, or --scores FILE --label COL --score COL")
    if metric and action and not against:
        raise SettingError("--metric judges two models' scores; with --action, it needs --against")
    if require and not (against or action) and len(score or ()) < 2:
        raise SettingError(
            "--require needs a comparison: give --against MODEL, --action COL or a second --score"
        )

    from ctr.evaluation import evaluate_model, evaluate_scores
    from ctr.model.store import load

    source = open_data(scores or data, reading, threads)
    model_paths = [path for path in (model_path, against) if path]
    check_report(report, input_paths(*model_paths, source, candidates))
    options: dict[str, Any] = {
        "by": split_names(by),
        "group": group,
        "k": k,
        "unit": unit,
        "time": time,
        "every": every,
        "weight": weight,
        "unweighted": unweighted,
        "impressions": impressions,
        "positive": positive,
        "as_of": as_of,
        "metric": split_names(metric),
    }
    if score and label:
        second = score[1] if len(score) > 1 else None
        result = evaluate_scores(source, label, score[0], against=second, threads=threads, **options)
    else:
        model = load(model_paths[0], scoring_only=True)
        rival = load(against, scoring_only=True) if against else None
        names = _display_names(model_paths)
        options |= {"label": label, "live": live, "name": names[0], "against_name": names[-1]}
        options |= {"action": action, "propensity": propensity, "candidates": candidates}
        with optional_cluster(address, threads) as cluster:
            if cluster:
                from ctr.cluster import evaluate as evaluate_on

                result = evaluate_on(cluster, model, source, against=rival, **options)
            else:
                result = evaluate_model(model, source, against=rival, threads=threads, **options)

    if as_json:
        print(result.to_json())
    else:
        show(result, windows=bool(time or every))
    save_report(result, report, source)
    # An off-policy verdict takes the place of the comparison's, unless --metric has asked for that too.
    for judged in (result.policy, result.comparison if metric or not result.policy else None):
        if require and judged and judged.verdict not in _PASSING_VERDICTS[require]:
            reason = f"the verdict is '{judged.verdict}'" if judged.verdict else "there is no verdict"
            print(f"--require {require} is not met: {reason}.", file=sys.stderr)
            raise Exit(1)


def _display_names(paths: list[Path]) -> list[str]:
    """Return the models' file names, or their whole paths if the names are the same."""
    names = [path.name for path in paths]
    return names if len(set(names)) == len(names) else [str(path) for path in paths]


def _check_scores_form(label: str | None, score: list[str], inapplicable: Mapping[str, object]) -> None:
    """Check the options of `ctr evaluate --scores`. `inapplicable` holds those that only a model takes."""
    hints = {"MODEL": "; for several files, repeat --scores", "--against": "; give a second --score"}
    for name, given in inapplicable.items():
        if given:
            raise SettingError(f"{name} does not go with --scores{hints.get(name, '')}")
    if not label or not score or not all(score):
        raise SettingError("--scores needs --label COL and --score COL")
    if len(score) > 2:
        raise SettingError(f"give one --score, or two to compare, not {len(score)}")


def check_report(report: Path | None, inputs: Iterable[StrPath]) -> None:
    """Refuse a report that could not be written, before the work rather than after."""
    from ctr.evaluation import check_report_extra

    if report:
        check_output(report, inputs)
        check_report_extra()


def show(result: "Evaluation", windows: bool) -> None:
    """Print an evaluation's tables to stdout. `windows` adds the results by window of time."""
    from rich.console import Console

    from ctr.evaluation import render_terminal

    Console(width=None if sys.stdout.isatty() else 120).print(render_terminal(result, windows), crop=False)


def save_report(result: "Evaluation", report: Path | None, source: "Source") -> None:
    """Write the HTML report, if --report asked for one."""
    from ctr.evaluation import write_report

    if report:
        data_name = Path(source.parts[0].name).name
        if len(source.parts) > 1:
            data_name += f" and {len(source.parts) - 1:,} more"
        write_report(result, report, data_name)
        print(f"Wrote {report}.", file=sys.stderr)

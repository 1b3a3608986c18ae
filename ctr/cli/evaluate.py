"""`ctr evaluate`: measures a model or a file of scores. Other commands share its options and output."""

import sys
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ctr._core.output import StrPath, check_output
from ctr.cli.clusters import Address, optional_cluster
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import AsJson, AsOf, Label, Live, Threads, split_names, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.evaluation.summary import Evaluation
    from ctr.readers import Source
    from ctr.schema import ReadOptions

By = Annotated[list[str] | None, Option(metavar="COLS", help="Also measure within each value of these.")]
Group = Annotated[
    str | None,
    Option(metavar="COL", help="The user or request: adds grouped AUC, NDCG, MRR. Default: the model's."),
]
Depth = Annotated[int | None, Option("--k", min=1, metavar="N", help="The depth of NDCG. Default: 10.")]
Unit = Annotated[
    str | None,
    Option(metavar="COL", help="Cluster intervals by this column, such as the user. Default: --group."),
]
Time = Annotated[str | None, Option(metavar="COL", help="The time column. Default: the model's.")]
Every = Annotated[str | None, Option(metavar="DURATION", help="Measure in windows this long, such as 6h.")]
Weight = Annotated[str | None, Option(metavar="COL", help="A column of row weights. Default: the model's.")]
Unweighted = Annotated[bool, Option("--unweighted", help="Pass over the model's weight column.")]
Report = Annotated[Path | None, Option(metavar="OUT.html", help="Write a report that opens offline.")]


class Requirement(StrEnum):
    """What --require demands of a comparison."""

    BETTER = "better"
    NOT_WORSE = "not-worse"


_PASSING_VERDICTS = {Requirement.BETTER: ("better",), Requirement.NOT_WORSE: ("better", "tie")}


@with_reading
def evaluate(
    reading: "ReadOptions",
    model_path: Annotated[Path | None, Argument(metavar="MODEL", help="A model file.")] = None,
    data: Annotated[
        list[str] | None, Argument(metavar="DATA...", help="Files, folders or globs; - is stdin.")
    ] = None,
    against: Annotated[Path | None, Option(metavar="MODEL", help="A model to compare with.")] = None,
    scores: Annotated[
        list[str] | None, Option(metavar="FILE", help="Any tool's predictions, in place of MODEL and DATA.")
    ] = None,
    score: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The probabilities in --scores. A second one is compared with."),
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
        str | None, Option(metavar="COL", help="The label counts clicks out of these. Default: the model's.")
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="VALUE", help="The label's positive class. Default: the model's.")
    ] = None,
    require: Annotated[
        Requirement | None, Option(help="Exit with status 1 unless the comparison shows this.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="What to judge, such as auc; repeatable. Default: log loss, and no worse a ranking.",
        ),
    ] = None,
    action: Annotated[
        str | None, Option(metavar="COL", help="Estimate the click rate if the model had chosen this column.")
    ] = None,
    propensity: Annotated[
        str | None, Option(metavar="COL", help="The chance that the logged action had. Default: the model's.")
    ] = None,
    candidates: Annotated[
        str | None, Option(metavar="FILE", help="A table of the actions to choose among. Default: the log's.")
    ] = None,
    as_of: AsOf = None,
    live: Live = False,
    report: Report = None,
    as_json: AsJson = False,
    threads: Threads = None,
    address: Address = None,
) -> None:
    """Measure a model, or any tool's scores, on labelled rows."""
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

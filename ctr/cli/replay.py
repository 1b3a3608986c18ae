"""`ctr replay`: measures what online learning would have gained on a log."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from ctr.cli.evaluate import By, Depth, Every, Group, Report, Time, Unit, check_report, save_report, show
from ctr.cli.flags import with_flags
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import AsJson, AsOf, DataPaths, Label, ModelPath, Threads, split_names, with_reading

if TYPE_CHECKING:
    from ctr.schema import ReadOptions


@with_reading
def replay(
    model_path: ModelPath,
    data: DataPaths,
    reading: "ReadOptions",
    label: Label = None,
    time: Time = None,
    delay: Annotated[
        str | None, option("--delay DURATION", Section.MAIN, "How long a label takes to come, such as 30m.")
    ] = None,
    as_of: AsOf = None,
    every: Every = None,
    by: By = None,
    group: Group = None,
    k: Depth = None,
    unit: Unit = None,
    report: Report = None,
    as_json: AsJson = False,
    threads: Threads = None,
) -> None:
    """Measure what learning online would have gained on a log.

    Each row is scored, and learned when its label has come. The model file is not changed.

    Examples:
        ctr replay model.ctr later.csv --delay 10m
    """
    from ctr import evaluation
    from ctr.model.store import load

    source = open_data(data, reading, threads)
    check_report(report, input_paths(model_path, source))
    result = evaluation.replay(
        load(model_path),
        source,
        label=label,
        delay=delay,
        as_of=as_of,
        time=time,
        every=every,
        by=split_names(by),
        group=group,
        k=k,
        unit=unit,
        threads=threads,
    )
    notes = tuple(map(with_flags, result.online.notes))
    result = replace(result, online=replace(result.online, notes=notes))
    if as_json:
        print(result.to_json())
    else:
        show(replace(result.online, shift=()), windows=True)
    save_report(result.online, report, source)

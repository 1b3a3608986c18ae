"""`ctr stream`: keep a model learning from live events."""

import json
import logging
import signal
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from ctr.cli.flags import with_flags
from ctr.cli.help import Section, option
from ctr.cli.options import Label, ModelPath, Threads, with_reading

if TYPE_CHECKING:
    from ctr.schema import ReadOptions
    from ctr.streaming import Report

_HOLDING_STATUS = 3  # the exit status of a run that ends while the guard is holding
_SOURCES = "A file, folder or glob, - for standard input, kafka://HOST:PORT/TOPIC or redis://HOST:PORT/KEY."


@with_reading
def stream(
    model_path: ModelPath,
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCES)],
    state: Annotated[
        Path, option("--state DIR", Section.MAIN, "The folder for the checkpoint and the current model.ctr.")
    ],
    reading: "ReadOptions",
    follow: Annotated[
        bool, option("--follow", Section.MAIN, "At the end of the source, wait for more.")
    ] = False,
    label: Label = None,
    delay: Annotated[
        str | None,
        option("--delay DURATION", Section.MAIN, "For labelled rows, how long a label takes to come."),
    ] = None,
    window: Annotated[
        str | None,
        option(
            "--window DURATION",
            Section.JOINING,
            "Impressions and clicks are separate events, and a click counts for this long, such as 30m.",
        ),
    ] = None,
    horizon: Annotated[
        str | None,
        option(
            "--horizon DURATION",
            Section.CONVERSIONS,
            "How long a conversion still counts, such as 7d. Default: the model's.",
        ),
    ] = None,
    positive_event: Annotated[
        str | None,
        option(
            "--positive-event NAME",
            Section.CONVERSIONS,
            "What a positive event is called, such as purchase. Default: click.",
        ),
    ] = None,
    row_event: Annotated[
        str | None,
        option(
            "--row-event NAME",
            Section.CONVERSIONS,
            "What an event with features is called. Default: impression.",
        ),
    ] = None,
    id: Annotated[
        str | None,
        option("--id COLS", Section.JOINING, "The columns that tie a click to its impression. Default: id."),
    ] = None,
    lateness: Annotated[
        str | None,
        option(
            "--lateness DURATION",
            Section.MAIN,
            "The longest wait for events that are out of order, or for clicks that lag. Default: 3h.",
        ),
    ] = None,
    complete: Annotated[
        bool,
        option("--complete", Section.JOINING, "No more clicks will come, so close every window at the end."),
    ] = False,
    start: Annotated[
        str | None,
        option(
            "--from WHERE",
            Section.STARTING,
            "Where a new stream begins: earliest, latest or a time. Default: earliest.",
        ),
    ] = None,
    adopt: Annotated[
        bool, option("--adopt", Section.STARTING, "Go on from the same place with another MODEL.")
    ] = False,
    compact: Annotated[
        bool, option("--compact", Section.MAIN, "Also publish a small copy to serve, as DIR/compact.ctr.")
    ] = False,
    time: Annotated[
        str | None, option("--time COL", Section.JOINING, "The events' time. Default: the model's.")
    ] = None,
    event: Annotated[
        str | None,
        option("--event COL", Section.JOINING, "The column that says impression or click. Default: event."),
    ] = None,
    max_pending: Annotated[
        int | None,
        option("--max-pending N", Section.JOINING, "The most impressions that may wait. Default: 5,000,000."),
    ] = None,
    checkpoint_rows: Annotated[
        int | None,
        option(
            "--checkpoint-rows N",
            Section.STARTING,
            "Save and publish after about N events. Default: as often as is cheap.",
        ),
    ] = None,
    report_rows: Annotated[
        int | None,
        option("--report-rows N", Section.MONITORING, "Print metrics for every N rows. Default: 10,000."),
    ] = None,
    refresh_rows: Annotated[
        int | None,
        option(
            "--refresh-rows N",
            Section.DRIFT,
            "Try new trees every N rows. 0 turns all trials off. Default: as often as pays.",
        ),
    ] = None,
    half_life: Annotated[
        int | None,
        option("--half-life N", Section.DRIFT, "Evidence fades by half in N rows. Default: found by trials."),
    ] = None,
    guard: Annotated[
        bool, option("--guard/--no-guard", Section.GUARD, "Learn and publish even if the feed looks broken.")
    ] = True,
    accept_rate: Annotated[
        float | None, option("--accept-rate RATE", Section.GUARD, "This click rate is the new normal.")
    ] = None,
    accept: Annotated[
        int | None, option("--accept N", Section.GUARD, "The rows of hold N are sound, so learn them.")
    ] = None,
    accept_column: Annotated[
        str | None,
        option(
            "--accept-column COLS",
            Section.GUARD,
            "Keep publishing even if one value of these columns stops getting clicks.",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        option(
            "--metrics-port N",
            Section.MONITORING,
            "Serve Prometheus metrics on this port. It needs the serve extra.",
        ),
    ] = None,
    metrics_host: Annotated[
        str | None,
        option("--metrics-host ADDRESS", Section.MONITORING, "Where to serve them. Default: 127.0.0.1."),
    ] = None,
    new_source: Annotated[
        bool,
        option(
            "--new-source", Section.STARTING, "Go on although the source has another name, or was replaced."
        ),
    ] = False,
    kafka_config: Annotated[
        str | None,
        option(
            "--kafka-config FILE",
            Section.STARTING,
            "librdkafka's name=value properties, such as credentials.",
        ),
    ] = None,
    as_json: Annotated[bool, option("--json", Section.MONITORING, "Print JSON lines.")] = False,
    threads: Threads = None,
) -> None:
    """Keep a model learning from live events.

    After a crash, run the same command again: it goes on where it was.

    Examples:
        ctr stream model.ctr clicks.csv --state live
        ctr stream model.ctr events.jsonl --state live --window 30m --follow
    """
    # Every parameter but these is the field of `StreamSettings` with the same name.
    given = {name: value for name, value in locals().items() if value is not None}
    for name in ("model_path", "source", "state", "reading", "as_json", "threads"):
        given.pop(name, None)
    stop = _stop_on_signals()  # before the slow import, so that an early signal is not missed
    from ctr import streaming

    settings = streaming.StreamSettings(**given)

    def show(report: "Report") -> None:
        """Print a report. A hold is a warning, and goes to standard output too only as JSON."""
        if report.event == "hold":
            logging.getLogger("ctr").warning(report.message)
        if as_json or report.event != "hold":
            report = replace(report, message=with_flags(report.message))
            print(json.dumps(report.to_dict()) if as_json else report.message, flush=True)

    summary = streaming.stream(
        model_path, source, state, settings, reading, threads=threads, report=show, stop=stop
    )
    show(summary)
    if summary.figures["holding"]:
        raise Exit(_HOLDING_STATUS)


def _stop_on_signals() -> Event:
    """Return an event that the first SIGTERM or Ctrl-C sets. A second ends the process, which is safe too."""
    stop = Event()

    def ask_to_stop(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask_to_stop)
    return stop

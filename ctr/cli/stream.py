"""`ctr stream`: keep a model learning from live events."""

import json
import logging
import signal
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ctr.cli.flags import with_flags
from ctr.cli.options import Label, ModelPath, Threads, with_reading

if TYPE_CHECKING:
    from ctr.schema import ReadOptions
    from ctr.streaming import Report

_HOLDING_STATUS = 3  # the exit status of a run that ends while the guard is holding
_SOURCES = "A file, folder or glob; - is stdin; kafka://HOST:PORT/TOPIC; redis://HOST:PORT/KEY."


@with_reading
def stream(
    model_path: ModelPath,
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCES)],
    state: Annotated[Path, Option(metavar="DIR", help="Holds the checkpoint, and the current model.ctr.")],
    reading: "ReadOptions",
    follow: Annotated[bool, Option("--follow", help="At the end of the source, wait for more.")] = False,
    label: Label = None,
    delay: Annotated[
        str | None, Option(metavar="DURATION", help="For labelled rows: how long a label takes to come.")
    ] = None,
    window: Annotated[
        str | None,
        Option(metavar="DURATION", help="Join impressions to clicks this soon after, as 30m."),
    ] = None,
    horizon: Annotated[
        str | None,
        Option(metavar="DURATION", help="Positives still count this late, as 7d. Default: the model's."),
    ] = None,
    positive_event: Annotated[
        str | None, Option(metavar="NAME", help="What a positive is called, as purchase. Default: click.")
    ] = None,
    row_event: Annotated[
        str | None, Option(metavar="NAME", help="What a row to learn is called. Default: impression.")
    ] = None,
    id: Annotated[
        str | None, Option(metavar="COLS", help="The key to join on, as A or A,B. Default: id.")
    ] = None,
    lateness: Annotated[
        str | None,
        Option(metavar="DURATION", help="The longest wait for events that are late. Default: 3h."),
    ] = None,
    complete: Annotated[
        bool, Option("--complete", help="No more clicks will come, so close every window at the end.")
    ] = False,
    start: Annotated[
        str | None,
        Option("--from", metavar="WHERE", help="Where a new stream begins: earliest, latest or a time."),
    ] = None,
    adopt: Annotated[bool, Option("--adopt", help="Go on with another MODEL, from the same place.")] = False,
    compact: Annotated[bool, Option("--compact", help="Also publish DIR/compact.ctr, to serve.")] = False,
    time: Annotated[str | None, Option(metavar="COL", help="The event time. Default: the model's.")] = None,
    event: Annotated[
        str | None, Option(metavar="COL", help="Says impression or click. Default: event.")
    ] = None,
    max_pending: Annotated[
        int | None, Option(metavar="N", help="The most open windows. Default: 5,000,000.")
    ] = None,
    checkpoint_rows: Annotated[
        int | None, Option(metavar="N", help="Save and publish every N events. Default: as cost allows.")
    ] = None,
    report_rows: Annotated[
        int | None, Option(metavar="N", help="Print metrics for every N rows. Default: 10,000.")
    ] = None,
    refresh_rows: Annotated[
        int | None,
        Option(metavar="N", help="Try new trees every N rows; 0 is never. Default: as drift needs."),
    ] = None,
    half_life: Annotated[
        int | None, Option(metavar="N", help="Evidence fades by half in N rows. Default: as drift needs.")
    ] = None,
    guard: Annotated[bool, Option(help="Withhold rows while the feed looks broken.")] = True,
    accept_rate: Annotated[
        float | None, Option(metavar="RATE", help="Tell the guard that this click rate is the new normal.")
    ] = None,
    accept: Annotated[
        int | None, Option(metavar="N", help="Tell the guard that the rows of hold N are sound.")
    ] = None,
    accept_column: Annotated[
        str | None,
        Option(metavar="COLS", help="Tell the guard that values of these really lose their clicks."),
    ] = None,
    metrics_port: Annotated[
        int | None, Option(metavar="N", help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[str | None, Option(metavar="ADDRESS", help="Where. Default: 127.0.0.1.")] = None,
    new_source: Annotated[
        bool, Option("--new-source", help="Go on although the source is another, or was replaced.")
    ] = False,
    kafka_config: Annotated[
        str | None, Option(metavar="FILE", help="librdkafka properties, such as credentials.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON lines.")] = False,
    threads: Threads = None,
) -> None:
    """Keep a model learning from live events. After any crash, run the same command again."""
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

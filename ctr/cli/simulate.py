"""`ctr simulate`: writes a synthetic click log."""

from typing import Annotated, Any

from typer import Option

from ctr._core.durations import seconds
from ctr._core.output import check_output
from ctr.errors import SettingError


def simulate(
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help=".csv, .tsv, .jsonl or .parquet; - is stdout.")
    ],
    rows: Annotated[int | None, Option(help="Default: 10,000.")] = None,
    seed: Annotated[
        int | None, Option(help="Picks the rows; another seed gives a matching test set.")
    ] = None,
    shape: Annotated[str | None, Option(help="ads (readable columns; the default) or criteo.")] = None,
    click_rate: Annotated[float | None, Option(help="Default: 0.2.")] = None,
    drift: Annotated[float | None, Option(help="How often the world turns over in 100,000 rows.")] = None,
    truth: Annotated[bool, Option("--truth", help="Add the column true_probability.")] = False,
    world: Annotated[int | None, Option(help="Picks the true effects.")] = None,
    start: Annotated[int | None, Option(help="The first row's number, to go on from an earlier log.")] = None,
    rows_per_day: Annotated[int | None, Option(help="The pace of the timestamps. Default: 20,000.")] = None,
    click_delay: Annotated[
        str | None, Option(metavar="DURATION", help="With --events, the mean wait for a click. Default: 5m.")
    ] = None,
    events: Annotated[
        bool, Option("--events", help="Write impressions and delayed clicks as JSON Lines.")
    ] = False,
    conversion_rate: Annotated[
        float | None, Option(help="The share of clicks that convert. Adds the column converted_at.")
    ] = None,
    conversion_delay: Annotated[
        str | None, Option(metavar="DURATION", help="The mean wait for a conversion. Default: 1d.")
    ] = None,
    longest_conversion_delay: Annotated[
        str | None, Option(metavar="DURATION", help="The longest such wait. Default: 7d.")
    ] = None,
    censored: Annotated[
        bool, Option("--censored", help="Leave out the conversions that come after the last row.")
    ] = False,
) -> None:
    """Write a synthetic click log."""
    from ctr.simulate import Simulation, write, write_events

    options: dict[str, Any] = {
        "rows": rows,
        "seed": seed,
        "shape": shape,
        "click_rate": click_rate,
        "drift": drift,
        "truth": truth,
        "world": world,
        "start": start,
        "rows_per_day": rows_per_day,
        "conversion_rate": conversion_rate,
        "censored": censored,
    }
    given = {name: value for name, value in options.items() if value is not None}
    if click_delay is not None:
        if not events:
            raise SettingError("--click-delay applies only with --events")
        given["click_delay"] = seconds(click_delay)
    delays = {"conversion_delay": conversion_delay, "longest_conversion_delay": longest_conversion_delay}
    for name, delay in delays.items():
        if delay is not None:
            if not conversion_rate:
                raise SettingError(f"`{name}` applies only with --conversion-rate")
            given[name] = seconds(delay)
    if output != "-":
        check_output(output)
    simulation = Simulation(**given)
    if events:
        write_events(simulation, output)
    else:
        write(simulation, output)

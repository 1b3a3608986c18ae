"""`ctr simulate`: writes a synthetic click log."""

from typing import Annotated, Any

from ctr._core.durations import seconds
from ctr._core.output import check_output
from ctr.cli.help import Section, option
from ctr.errors import SettingError


def simulate(
    output: Annotated[
        str,
        option(
            "-o --output FILE",
            Section.MAIN,
            "A .csv, .tsv, .jsonl or .parquet file, or - for standard output.",
        ),
    ],
    rows: Annotated[int | None, option("--rows N", Section.MAIN, "How many rows. Default: 10,000.")] = None,
    seed: Annotated[
        int | None,
        option("--seed N", Section.MAIN, "Picks the rows. Another seed gives a matching test set."),
    ] = None,
    shape: Annotated[
        str | None,
        option(
            "--shape NAME",
            Section.MAIN,
            "ads has readable columns; criteo has 13 numbers and 26 categories. Default: ads.",
        ),
    ] = None,
    click_rate: Annotated[
        float | None,
        option("--click-rate SHARE", Section.MAIN, "The share of rows that are clicked. Default: 0.2."),
    ] = None,
    drift: Annotated[
        float | None,
        option("--drift TIMES", Section.MAIN, "How often effects and ids turn over in 100,000 rows."),
    ] = None,
    truth: Annotated[bool, option("--truth", Section.MAIN, "Add the true probabilities.")] = False,
    world: Annotated[int | None, option("--world N", Section.MAIN, "Picks the true effects.")] = None,
    start: Annotated[
        int | None, option("--start N", Section.MAIN, "The first row's number, to go on from an earlier log.")
    ] = None,
    rows_per_day: Annotated[
        int | None, option("--rows-per-day N", Section.MAIN, "The pace of the timestamps. Default: 20,000.")
    ] = None,
    click_delay: Annotated[
        str | None,
        option(
            "--click-delay DURATION", Section.MAIN, "With --events, the mean wait for a click. Default: 5m."
        ),
    ] = None,
    events: Annotated[
        bool, option("--events", Section.MAIN, "Write impressions and delayed clicks as JSON Lines.")
    ] = False,
    conversion_rate: Annotated[
        float | None,
        option(
            "--conversion-rate SHARE",
            Section.CONVERSIONS,
            "The share of clicks that convert. It adds the column converted_at.",
        ),
    ] = None,
    conversion_delay: Annotated[
        str | None,
        option(
            "--conversion-delay DURATION", Section.CONVERSIONS, "The mean wait for a conversion. Default: 1d."
        ),
    ] = None,
    longest_conversion_delay: Annotated[
        str | None,
        option(
            "--longest-conversion-delay DURATION", Section.CONVERSIONS, "The longest such wait. Default: 7d."
        ),
    ] = None,
    censored: Annotated[
        bool,
        option("--censored", Section.CONVERSIONS, "Leave out the conversions that come after the last row."),
    ] = False,
) -> None:
    """Write a synthetic click log.

    Examples:
        ctr simulate --rows 40000 -o log.csv
        ctr simulate --rows 20000 --start 40000 --events -o events.jsonl
    """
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

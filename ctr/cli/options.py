"""Arguments and options that several commands share, so that their names and meanings agree."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from ctr.cli.help import Section, option

if TYPE_CHECKING:
    from ctr.model.spec import Spec
    from ctr.schema import ReadOptions

DATA_HELP = "Files, folders, globs, a .sql query, or - for standard input."
DataPaths = Annotated[list[str], Argument(metavar="DATA...", help=DATA_HELP)]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
OutputFile = Annotated[
    Path | None, option("-o --output FILE", Section.MAIN, "The file to write. Default: standard output.")
]
OutputModel = Annotated[Path, option("-o --output MODEL", Section.MAIN, "The model file to write.")]
Live = Annotated[
    bool,
    option(
        "--live",
        Section.MAIN,
        "Update the counts of recent activity from these rows, in time order. No label is read.",
    ),
]
Threads = Annotated[
    int | None,
    option("--threads N", Section.RESOURCES, "Threads to use. Default: one for each core.", min=1, max=1024),
]
Label = Annotated[str | None, option("--label COL", Section.ROLES, "The label column. Default: the model's.")]
AsOf = Annotated[
    str | None,
    option("--as-of TIME", Section.CONVERSIONS, "When the log was taken. Default: its latest time."),
]
AsJson = Annotated[bool, option("--json", Section.MAIN, "Print JSON.")]


def file_or_stdout(output: Path | None) -> Path | None:
    """Return the path of an `OutputFile`, or None for stdout, which is the default and is also spelt "-"."""
    return None if str(output) == "-" else output


def split_names(given: list[str] | None) -> list[str]:
    """Return the names that were given by repeating an option, by separating them with commas, or both."""
    return [name.strip() for names in given or () for name in names.split(",") if name.strip()]


def _given(**settings: Any) -> dict[str, Any]:
    """Return only the settings that the user gave, so that the others keep their values."""
    return {name: value for name, value in settings.items() if value is not None and value not in ([], "")}


def _read_settings(
    format: Annotated[
        str | None, option("--format NAME", Section.READING, "csv, parquet, jsonl, libsvm, libffm or vw.")
    ] = None,
    separator: Annotated[
        str | None, option("--separator CHAR", Section.READING, "The character between columns.")
    ] = None,
    encoding: Annotated[
        str | None, option("--encoding NAME", Section.READING, "The text encoding. Default: UTF-8.")
    ] = None,
    decimal: Annotated[
        str | None, option("--decimal CHAR", Section.READING, "The decimal mark: a point or a comma.")
    ] = None,
    date_order: Annotated[
        str | None,
        option("--date-order ORDER", Section.READING, "dmy or mdy, for a date such as 01/02/2024."),
    ] = None,
    names: Annotated[
        list[str] | None, option("--names COLS", Section.READING, "Column names for a table with no header.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, option("--skip-bad-rows", Section.READING, "Count bad rows and go on, instead of stopping.")
    ] = False,
) -> dict[str, Any]:
    """Declare the options for reading data, and return those given as `ReadOptions` fields."""
    return _given(
        format=format,
        separator=separator,
        encoding=encoding,
        decimal=decimal,
        date_order=date_order,
        names=split_names(names),
        skip_bad_rows=skip_bad_rows or None,
    )


def _read_options(**given: Any) -> "ReadOptions":
    from ctr._core.checking import changed
    from ctr.schema import ReadOptions

    return changed(ReadOptions(), _read_settings(**given))


def _training_spec(
    label: Annotated[
        str | None, option("--label COL", Section.MAIN, "The column that says whether a row was clicked.")
    ] = None,
    spec_file: Annotated[
        Path | None, option("--spec FILE", Section.LEARNING, "A TOML file of settings. Options override it.")
    ] = None,
    members: Annotated[
        list[str] | None,
        option(
            "--members NAMES",
            Section.LEARNING,
            "Any of gbdt, ftrl, fm, ffm, net, probit, forest and adaboost. Default: chosen for the log.",
        ),
    ] = None,
    converted_at: Annotated[
        str | None,
        option(
            "--converted-at COL",
            Section.CONVERSIONS,
            "When the row converted; empty if it has not yet. --label is then optional.",
        ),
    ] = None,
    as_of: AsOf = None,
    horizon: Annotated[
        str | None,
        option("--horizon DURATION", Section.CONVERSIONS, "How long a conversion still counts, such as 7d."),
    ] = None,
    epochs: Annotated[
        int | None,
        option(
            "--epochs N",
            Section.LEARNING,
            "Make this many passes, with no search for settings or crosses. Held-out rows get one.",
            min=1,
        ),
    ] = None,
    effort: Annotated[
        str | None, option("--effort LEVEL", Section.MAIN, "quick, normal or high. Default: normal.")
    ] = None,
    metric: Annotated[
        str | None,
        option(
            "--metric NAME",
            Section.LEARNING,
            "What the search and the stacker aim at: log_loss or auc. Default: log_loss.",
        ),
    ] = None,
    seed: Annotated[
        int | None, option("--seed N", Section.LEARNING, "The seed of every random choice. Default: 0.")
    ] = None,
    time: Annotated[str | None, option("--time COL", Section.ROLES, "The time that orders the rows.")] = None,
    weight: Annotated[
        str | None, option("--weight COL", Section.ROLES, "Row weights. Only their ratios matter.")
    ] = None,
    positive: Annotated[
        str | None,
        option("--positive VALUE", Section.ROLES, "The label's value for a click, such as opened."),
    ] = None,
    impressions: Annotated[
        str | None,
        option("--impressions COL", Section.ROLES, "The label counts clicks out of this many impressions."),
    ] = None,
    position: Annotated[
        str | None,
        option(
            "--position COL",
            Section.ROLES,
            "The ad's slot. Its effect is taken out, and scoring does not need it.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        option(
            "--group COL",
            Section.VALIDATION,
            "Never split the rows that share this value between training and validation.",
        ),
    ] = None,
    slate: Annotated[
        str | None,
        option(
            "--slate COL", Section.ROLES, "Rows that share this value were shown together, so compare them."
        ),
    ] = None,
    propensity: Annotated[
        str | None,
        option(
            "--propensity COL",
            Section.ROLES,
            "The chance that the row had of being shown. It is never a feature.",
        ),
    ] = None,
    monotone: Annotated[
        list[str] | None,
        option(
            "--monotone COLS",
            Section.ROLES,
            "Numbers that only raise or only lower the score, such as bid:+,price:-",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, option("--ignore COLS", Section.TYPES, "Columns to leave out.")
    ] = None,
    categorical: Annotated[
        list[str] | None, option("--categorical COLS", Section.TYPES, "Columns of ids or categories.")
    ] = None,
    numeric: Annotated[
        list[str] | None, option("--numeric COLS", Section.TYPES, "Columns of numbers.")
    ] = None,
    lists: Annotated[
        list[str] | None, option("--list COLS", Section.TYPES, "Columns with a list in each cell.")
    ] = None,
    text: Annotated[
        list[str] | None, option("--text COLS", Section.TYPES, "Columns of titles or queries.")
    ] = None,
    vectors: Annotated[
        list[str] | None, option("--vector COLS", Section.TYPES, "Columns of embeddings.")
    ] = None,
    negative_rate: Annotated[
        float | None,
        option(
            "--negative-rate SHARE",
            Section.LEARNING,
            "Train on this share of the rows with no click. Scores stay on the true scale.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        option("--memory SIZE", Section.RESOURCES, "The budget for tables and rows. Default: 2GB."),
    ] = None,
    lock_free: Annotated[
        bool,
        option(
            "--lock-free",
            Section.RESOURCES,
            "Let threads share each learner. It is quicker on many cores, but not repeatable.",
        ),
    ] = False,
    changes: Annotated[
        list[str] | None,
        option("--set NAME=VALUE", Section.LEARNING, "Any setting, such as ftrl.alpha=0.1. Repeatable."),
    ] = None,
    **reading: Any,
) -> "Spec":
    """Declare the options for training, and build a `Spec`: from --spec, then other options, then --set."""
    from ctr.model.spec import Spec

    spec = Spec.read(spec_file) if spec_file else Spec()
    settings = _given(
        members=split_names(members),
        seed=seed,
        negative_rate=negative_rate,
        memory=memory,
        effort=effort and effort.lower(),
        metric=metric and metric.lower(),
        lock_free=lock_free or None,
        as_of=as_of,
        horizon=horizon,
        reading=_read_settings(**reading),
    )
    settings["columns"] = _given(
        label=label,
        converted_at=converted_at,
        time=time,
        weight=weight,
        group=group,
        positive=positive,
        impressions=impressions,
        position=position,
        slate=slate,
        propensity=propensity,
        monotone=split_names(monotone),
        ignore=split_names(ignore),
        categorical=split_names(categorical),
        numeric=split_names(numeric),
        lists=split_names(lists),
        text=split_names(text),
        vectors=split_names(vectors),
    )
    spec = spec.updated(settings)
    if epochs:
        spec = spec.with_epochs(epochs)
    return spec.updated(dict(map(_parse_setting, changes or ())))


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse the NAME=VALUE of --set. The value is read as TOML if possible, and otherwise as text."""
    name, _, value = text.partition("=")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), value.strip()  # a bare word


def _option_group(name: str, build: Callable[..., Any], *declared: Callable[..., Any]) -> Callable[..., Any]:
    """Return a decorator that replaces a command's parameter `name` with a group of options.

    The options are the parameters of the `declared` functions. When the command runs, their values go to
    `build`, and the command gets its result as `name`. This works because typer reads a command's signature.
    """
    options = [
        parameter
        for function in declared
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            group = build(**{option.name: given.pop(option.name) for option in options})
            command(**given, **{name: group})

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            for each in (options if parameter.name == name else [parameter])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


with_reading = _option_group("reading", _read_options, _read_settings)
"""A decorator that adds the reading options to a command, which gets them as `reading: ReadOptions`."""
with_spec = _option_group("spec", _training_spec, _training_spec, _read_settings)
"""A decorator that adds the training and reading options to a command, which gets them as `spec: Spec`."""

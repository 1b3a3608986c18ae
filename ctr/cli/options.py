"""Arguments and options that several commands share, so that their names and meanings agree."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from ctr.model.spec import Spec
    from ctr.schema import ReadOptions

DataPaths = Annotated[
    list[str], Argument(metavar="DATA...", help="Files, folders, globs or a .sql query; - is stdin.")
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: stdout.")]
OutputModel = Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")]
Live = Annotated[
    bool,
    Option("--live", help="The rows follow the model's in time: let each see the impressions before it."),
]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Threads to use. Default: one a core.")]
Label = Annotated[str | None, Option(metavar="COL", help="The label column. Default: the model's.")]
AsOf = Annotated[
    str | None, Option(metavar="TIME", help="When a log of conversions was taken. Default: its latest time.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _option(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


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
        str | None, _option("--format", "NAME", "csv, parquet, jsonl, libsvm, libffm or vw.")
    ] = None,
    separator: Annotated[str | None, _option("--separator", "CHAR", "What stands between columns.")] = None,
    encoding: Annotated[
        str | None, _option("--encoding", "NAME", "The text encoding. Default: UTF-8.")
    ] = None,
    decimal: Annotated[str | None, _option("--decimal", "CHAR", "The decimal mark: . or ,")] = None,
    date_order: Annotated[str | None, _option("--date-order", "ORDER", "dmy or mdy, for 01/02/2024.")] = None,
    names: Annotated[
        list[str] | None, _option("--names", "COLS", "Names for a table with no header.")
    ] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Count bad rows and go on.")] = False,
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
    label: Annotated[str | None, _option("--label", "COL", "The column that says who clicked.")] = None,
    spec_file: Annotated[
        Path | None, _option("--spec", "FILE.toml", "Settings; options override them.")
    ] = None,
    members: Annotated[
        list[str] | None,
        _option("--members", "NAMES", "Any of gbdt, ftrl, fm, ffm, net, probit, forest, adaboost."),
    ] = None,
    converted_at: Annotated[
        str | None,
        _option("--converted-at", "COL", "When the label turned positive; empty if it has not yet."),
    ] = None,
    as_of: AsOf = None,
    horizon: Annotated[
        str | None, _option("--horizon", "DURATION", "How long a conversion still counts, such as 7d.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Make exactly this many passes, with no search.")
    ] = None,
    effort: Annotated[
        str | None, _option("--effort", "LEVEL", "How much to spend: quick, normal (the default) or high.")
    ] = None,
    metric: Annotated[
        str | None, _option("--metric", "NAME", "What the search and the stacker aim at: log_loss or auc.")
    ] = None,
    seed: Annotated[int | None, Option(help="The seed of every random choice. Default: 0.")] = None,
    time: Annotated[str | None, _option("--time", "COL", "The time column that orders the rows.")] = None,
    weight: Annotated[str | None, _option("--weight", "COL", "A column of row weights.")] = None,
    positive: Annotated[
        str | None, _option("--positive", "VALUE", "The label's positive class, such as opened.")
    ] = None,
    impressions: Annotated[
        str | None, _option("--impressions", "COL", "The label counts clicks out of this many impressions.")
    ] = None,
    position: Annotated[
        str | None,
        _option("--position", "COL", "The ad's slot: its effect is set apart, and scoring needs none."),
    ] = None,
    group: Annotated[
        str | None, _option("--group", "COL", "Rows that share this value are never split for validation.")
    ] = None,
    slate: Annotated[
        str | None, _option("--slate", "COL", "Rows that share this value were shown together: compare them.")
    ] = None,
    propensity: Annotated[
        str | None, _option("--propensity", "COL", "The logging policy's chance of the row. Never a feature.")
    ] = None,
    monotone: Annotated[
        list[str] | None,
        _option("--monotone", "COL:+,COL:-", "The score never falls, or never rises, as this number grows."),
    ] = None,
    ignore: Annotated[list[str] | None, _option("--ignore", "COLS", "Columns to leave out.")] = None,
    categorical: Annotated[
        list[str] | None, _option("--categorical", "COLS", "Columns of categories.")
    ] = None,
    numeric: Annotated[list[str] | None, _option("--numeric", "COLS", "Columns of numbers.")] = None,
    lists: Annotated[list[str] | None, _option("--list", "COLS", "Columns with a list in each cell.")] = None,
    text: Annotated[list[str] | None, _option("--text", "COLS", "Columns of titles or queries.")] = None,
    vectors: Annotated[list[str] | None, _option("--vector", "COLS", "Columns of embeddings.")] = None,
    negative_rate: Annotated[
        float | None, Option(help="Keep this share of the rows without a click.")
    ] = None,
    memory: Annotated[
        str | None, _option("--memory", "SIZE", "The budget that sizes tables. Default: 2GB.")
    ] = None,
    lock_free: Annotated[
        bool,
        Option("--lock-free", help="Let threads share each learner: quicker on many cores, not repeatable."),
    ] = False,
    changes: Annotated[
        list[str] | None, _option("--set", "NAME=VALUE", "Any setting, as ftrl.alpha=0.1.")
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
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for function in declared
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            group = build(**{option.name: given.pop(option.name) for option in options})
            command(**given, **{name: group})

        command_parameters = inspect.signature(command).parameters.values()
        parameters = [*(parameter for parameter in command_parameters if parameter.name != name), *options]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


with_reading = _option_group("reading", _read_options, _read_settings)
"""A decorator that adds the reading options to a command, which gets them as `reading: ReadOptions`."""
with_spec = _option_group("spec", _training_spec, _training_spec, _read_settings)
"""A decorator that adds the training and reading options to a command, which gets them as `spec: Spec`."""

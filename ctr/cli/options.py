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
Threads = Annotated[int | None, Option(min=1, max=1024, help="Threads to use. Default: one a core.")]
Label = Annotated[str | None, Option(metavar="COL", help="The label column. Default: the model's.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _text(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


def split_names(given: list[str] | None) -> list[str]:
    """Names given by repeating an option, with commas, or both."""
    return [name.strip() for names in given or () for name in names.split(",") if name.strip()]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None and value not in ([], "")}


def _read_settings(
    format: Annotated[
        str | None, _text("--format", "NAME", "csv, parquet, jsonl, libsvm, libffm or vw.")
    ] = None,
    separator: Annotated[str | None, _text("--separator", "CHAR", "What stands between columns.")] = None,
    encoding: Annotated[str | None, _text("--encoding", "NAME", "The text encoding. Default: UTF-8.")] = None,
    decimal: Annotated[str | None, _text("--decimal", "CHAR", "The decimal mark: . or ,")] = None,
    date_order: Annotated[str | None, _text("--date-order", "ORDER", "dmy or mdy, for 01/02/2024.")] = None,
    names: Annotated[list[str] | None, _text("--names", "COLS", "Names for a table with no header.")] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Count bad rows and go on.")] = False,
) -> dict[str, Any]:
    spelling = _given(
        format=format, separator=separator, encoding=encoding, decimal=decimal, date_order=date_order
    )
    return spelling | _given(names=split_names(names), skip_bad_rows=skip_bad_rows or None)


def _read_options(**given: Any) -> "ReadOptions":
    from ctr._core.checking import changed
    from ctr.schema import ReadOptions

    return changed(ReadOptions(), _read_settings(**given))


def _training_spec(
    label: Annotated[str | None, _text("--label", "COL", "The column that says who clicked.")] = None,
    spec_file: Annotated[
        Path | None, _text("--spec", "FILE.toml", "Settings; options override them.")
    ] = None,
    members: Annotated[
        list[str] | None,
        _text(
            "--members",
            "NAMES",
            "Any of gbdt, ftrl, fm, ffm, net, probit, forest, adaboost.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Make exactly this many passes, with no search.")
    ] = None,
    metric: Annotated[
        str | None, _text("--metric", "NAME", "What the search and the stacker aim at: log_loss or auc.")
    ] = None,
    seed: Annotated[int | None, Option(help="The seed of every random choice. Default: 0.")] = None,
    time: Annotated[str | None, _text("--time", "COL", "The time column that orders the rows.")] = None,
    weight: Annotated[str | None, _text("--weight", "COL", "A column of row weights.")] = None,
    positive: Annotated[
        str | None, _text("--positive", "VALUE", "The label's positive class, such as opened.")
    ] = None,
    impressions: Annotated[
        str | None, _text("--impressions", "COL", "The label counts clicks out of this many impressions.")
    ] = None,
    position: Annotated[
        str | None,
        _text("--position", "COL", "The ad's slot: its effect is set apart, and scoring needs none."),
    ] = None,
    group: Annotated[
        str | None, _text("--group", "COL", "Rows that share this value are never split for validation.")
    ] = None,
    ignore: Annotated[list[str] | None, _text("--ignore", "COLS", "Columns to leave out.")] = None,
    categorical: Annotated[list[str] | None, _text("--categorical", "COLS", "Columns of categories.")] = None,
    numeric: Annotated[list[str] | None, _text("--numeric", "COLS", "Columns of numbers.")] = None,
    lists: Annotated[list[str] | None, _text("--list", "COLS", "Columns with a list in each cell.")] = None,
    text: Annotated[list[str] | None, _text("--text", "COLS", "Columns of titles or queries.")] = None,
    vectors: Annotated[list[str] | None, _text("--vector", "COLS", "Columns of embeddings.")] = None,
    negative_rate: Annotated[
        float | None, Option(help="Keep this share of the rows without a click.")
    ] = None,
    memory: Annotated[
        str | None, _text("--memory", "SIZE", "The budget that sizes tables. Default: 2GB.")
    ] = None,
    lock_free: Annotated[
        bool,
        Option("--lock-free", help="Let threads share each learner: quicker on many cores, not repeatable."),
    ] = False,
    changes: Annotated[
        list[str] | None, _text("--set", "NAME=VALUE", "Any setting, as ftrl.alpha=0.1.")
    ] = None,
    **reading: Any,
) -> "Spec":
    from ctr.model.spec import Spec

    columns = {"ignore": ignore, "categorical": categorical, "numeric": numeric, "lists": lists}
    columns |= {"text": text, "vectors": vectors}
    spec = (Spec.read(spec_file) if spec_file else Spec()).updated(
        _given(members=split_names(members), seed=seed, negative_rate=negative_rate, memory=memory)
        | _given(
            metric=metric and metric.lower(), lock_free=lock_free or None, reading=_read_settings(**reading)
        )
        | {
            "columns": _given(
                label=label,
                time=time,
                weight=weight,
                group=group,
                positive=positive,
                impressions=impressions,
                position=position,
                **{k: split_names(v) for k, v in columns.items()},
            )
        }
    )
    spec = spec.with_epochs(epochs) if epochs else spec
    return spec.updated(dict(map(_setting, changes or ())))


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), value.strip()  # a bare word


def _option_group(name: str, build: Callable[..., Any], *declared: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that gives a command the options in `declared`, and passes it `name`, built from them."""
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

        own = inspect.signature(command).parameters.values()
        parameters = [*(parameter for parameter in own if parameter.name != name), *options]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


with_reading = _option_group("reading", _read_options, _read_settings)
"""The command takes `reading: ReadOptions`."""
with_spec = _option_group("spec", _training_spec, _training_spec, _read_settings)
"""The command takes `spec: Spec`, reading options included."""

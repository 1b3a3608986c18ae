"""The `ctr inspect` command, which describes a model as text, JSON, a spec or an HTML report."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from ctr.cli.console import print_scores, print_table
from ctr.cli.evaluate import Report, check_report
from ctr.cli.flags import with_flags
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths
from ctr.cli.options import AsJson, ModelPath, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.model.model import Model
    from ctr.schema import ReadOptions


@with_reading
def inspect(
    reading: "ReadOptions",
    model_path: ModelPath,
    data: Annotated[
        list[str] | None, Argument(metavar="DATA...", help="Rows to explain, for importance and --report.")
    ] = None,
    report: Report = None,
    top: Annotated[int, option("--top N", Section.MAIN, "How many columns and pairs to list.", min=1)] = 15,
    as_json: AsJson = False,
    as_toml: Annotated[
        bool, option("--toml", Section.MAIN, "Print only the settings, as a spec for ctr train.")
    ] = False,
) -> None:
    """Describe a model: its columns, settings and importance.

    Examples:
        ctr inspect model.ctr
        ctr inspect model.ctr test.csv --report model.html
    """
    from ctr import readers
    from ctr.model import inspection
    from ctr.model.effects import effects
    from ctr.model.store import load

    if as_json and as_toml:
        raise SettingError("choose one of --json and --toml")
    if report and not data:
        raise SettingError("--report names values and draws effects from real rows: give DATA after MODEL")
    source = readers.open_source(data, reading) if data else None
    check_report(report, input_paths(model_path, source))
    model = load(model_path, scoring_only=True)
    explained = effects(model, source) if source else None
    if report and explained and source:
        from ctr.evaluation.report.page import write_model_report

        write_model_report(model, explained, report, model_path.name, Path(source.parts[0].name).name)
        logging.getLogger("ctr").info(f"Wrote {report}.")
    if as_toml:
        print(model.spec.to_toml(), end="")
        return
    description = inspection.describe(model, top, explained.importance if explained else None)
    if as_json:
        print(json.dumps(description, indent=2))
        return
    print(with_flags(readers.describe(model.schema)), end="\n\n")
    _print_description(model, description)


def _print_description(model: "Model", description: dict[str, Any]) -> None:
    """Print the model's validation scores, and the result of `inspection.describe` as tables."""
    print(f"Version: {model.version}")
    if model.summary.plan:
        print(f"Plan: {model.summary.plan}")
    print_scores(model.summary)
    if rows := description["rows_learned_since"]:
        print(f"Since training it has learned from {rows:,} more rows.")
    if (folds := description["folds"]) > 1:
        print(f"It averages {folds} fold models; the settings and pairs below are the first one's.")
    print_table("\nStack weights now", ("member", "weight"), description["stack_weights"].items(), digits=3)
    _print_settings(description["settings"])
    print_table("\nImportance", ("column", "share"), description["importance"].items(), digits=3)
    if pairs := [(" x ".join(pair["columns"]), pair["strength"]) for pair in description["field_pairs"]]:
        print_table("\nStrongest field pairs", ("columns", "spread of the logit"), pairs, digits=3)
    if ftrl := description["ftrl"]:
        share = ftrl["zeros"] / max(ftrl["weights"], 1)
        print(f"\nFTRL sparsity: {ftrl['zeros']:,} of {ftrl['weights']:,} weights are zero ({share:.1%}).")


def _print_settings(settings: dict[str, Any]) -> None:
    """Print a line for the general settings and one for each table, and then the crosses and keys."""
    lists = {
        "Crosses": settings["features"].pop("crosses"),
        "Recent activity": settings["features"].pop("activity", ()),
    }
    shown = {name: value for name, value in settings.items() if name not in ("columns", "reading")}
    general = {name: value for name, value in shown.items() if not isinstance(value, dict)}
    tables = {name: value for name, value in shown.items() if isinstance(value, dict)}
    lines = [
        (title, "  ".join(_setting_text(name, value) for name, value in table.items()))
        for title, table in {"general": general, **tables}.items()
    ]
    print_table("\nSettings", ("of", "values"), lines)
    for title, entries in lists.items():
        if entries:
            print_table(f"\n{title}", ("columns",), [(" x ".join(columns),) for columns in entries])


def _setting_text(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = ",".join(value)
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"

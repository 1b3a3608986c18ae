"""`ctr inspect`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ctr.cli.console import print_scores, print_table
from ctr.cli.evaluate import Report, check_report
from ctr.cli.options import AsJson, ModelPath, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.schema import ReadOptions


@with_reading
def inspect(
    reading: "ReadOptions",
    model_path: ModelPath,
    data: Annotated[
        list[str] | None, Argument(metavar="[DATA]...", help="Rows to explain, for importance and --report.")
    ] = None,
    report: Report = None,
    top: Annotated[int, Option(min=1, help="How many columns and pairs to list.")] = 15,
    as_json: AsJson = False,
    as_toml: Annotated[
        bool, Option("--toml", help="Print only the settings, as a spec for ctr train.")
    ] = False,
) -> None:
    """Describe a model: its schema, settings, stack weights, important columns and pairs."""
    from ctr import readers
    from ctr.model import inspection
    from ctr.model.effects import effects
    from ctr.model.store import load

    if as_json and as_toml:
        raise SettingError("choose one of --json and --toml")
    if report and not data:
        raise SettingError("--report names values and draws effects from real rows: give DATA after MODEL")
    source = readers.open_source(data, reading) if data else None
    check_report(report, [model_path, *(source.paths if source else ())])
    model = load(model_path, scoring_only=True)
    explained = effects(model, source) if source else None
    if report and explained and source:
        from ctr.evaluation.report.page import write_model_report

        write_model_report(model, explained, report, model_path.name, Path(source.parts[0].name).name)
        logging.getLogger("ctr").info(f"Wrote {report}.")
    if as_toml:
        print(model.spec.to_toml(), end="")
        return
    found = inspection.describe(model, top, explained.importance if explained else None)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(readers.describe(model.schema), end="\n\n")
    if model.summary.plan:
        print(f"Plan: {model.summary.plan}")
    print_scores(model.summary)
    if found["rows_learned_since"]:
        print(f"Since training it has learned from {found['rows_learned_since']:,} more rows.")
    if found["folds"] > 1:
        print(f"It averages {found['folds']} fold models; the settings and pairs below are the first one's.")
    print_table("\nStack weights now", ("member", "weight"), found["stack_weights"].items(), 3)
    settings = found["settings"]
    crosses = settings["features"].pop("crosses")
    tables = {name: table for name, table in settings.items() if name not in ("columns", "reading")}
    general = {name: tables.pop(name) for name in list(tables) if not isinstance(tables[name], dict)}
    lines = (
        (name, "  ".join(map(_setting, table.items())))
        for name, table in {"general": general, **tables}.items()
    )
    print_table("\nSettings", ("of", "values"), lines)
    if crosses:
        print_table("\nCrosses", ("columns",), [(" x ".join(cross),) for cross in crosses])
    print_table("\nImportance", ("column", "share"), found["importance"].items(), 3)
    if pairs := [(" x ".join(pair["columns"]), pair["strength"]) for pair in found["field_pairs"]]:
        print_table("\nStrongest field pairs", ("columns", "spread of the logit"), pairs, 3)
    if ftrl := found["ftrl"]:
        share = ftrl["zeros"] / max(ftrl["weights"], 1)
        print(f"\nFTRL sparsity: {ftrl['zeros']:,} of {ftrl['weights']:,} weights are zero ({share:.1%}).")


def _setting(item: tuple[str, object]) -> str:
    name, value = item
    if isinstance(value, tuple):
        value = ",".join(value)
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"

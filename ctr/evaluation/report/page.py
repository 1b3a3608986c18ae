"""An evaluation, or a model, as one HTML page that needs no network and runs no script."""

from typing import Any

from ctr import __version__
from ctr._core.output import StrPath, atomic_write
from ctr.errors import require
from ctr.evaluation.report import wording
from ctr.evaluation.summary import Evaluation
from ctr.model.effects import Effects
from ctr.model.inspection import field_pairs
from ctr.model.model import Model

_SHOWN_PAIRS = 10


def write_report(result: Evaluation, path: StrPath, source: str = "") -> None:
    """Write the page whole or not at all. `source` names the evaluated data in the page's heading."""
    _write(render_html(result, source), path)


def render_html(result: Evaluation, source: str = "") -> str:
    check_report_extra()
    from ctr.evaluation.report.charts import draw_charts

    return _render(
        "report", f"Evaluation of {result.name}", result=result, source=source, charts=draw_charts(result)
    )


def write_model_report(model: Model, effects: Effects, path: StrPath, name: str, source: str) -> None:
    check_report_extra()
    from ctr.evaluation.report.model_charts import draw_model_charts

    rows = [
        [wording.Cell(" x ".join(pair)), wording.Cell(f"{size:.3f}")]
        for pair, size in field_pairs(model)[:_SHOWN_PAIRS]
    ]
    pairs, charts = (
        wording.ReportTable(["Columns", "Spread of the logit"], rows),
        draw_model_charts(effects, model.summary.curves),
    )
    _write(
        _render("model", name, model=model, effects=effects, pairs=pairs, source=source, charts=charts), path
    )


def check_report_extra() -> None:
    """Fail now, rather than after a long evaluation, if no report could be drawn."""
    for module in ("jinja2", "matplotlib"):
        require(module, "report")


def _render(template: str, title: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{template}.html.j2").render(
        values, title=title, wording=wording, version=__version__
    )


def _write(page: str, path: StrPath) -> None:
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))

"""Renders an evaluation or a model as a single HTML page, which needs no network and runs no script."""

from typing import Any

from ctr import __version__
from ctr._core.output import StrPath, atomic_write
from ctr.errors import require
from ctr.evaluation.report import policy_wording, wording
from ctr.evaluation.summary import Evaluation
from ctr.model.effects import Effects
from ctr.model.inspection import field_pairs
from ctr.model.model import Model

_SHOWN_PAIRS = 10


def write_report(result: Evaluation, path: StrPath, source: str = "") -> None:
    """Write an evaluation to a file as an HTML page. The file is written whole or not at all.

    Args:
        result: The evaluation to report.
        path: The file to write.
        source: A name for the evaluated data, which is shown in the page's heading.

    Raises:
        CTRError: If the `report` extra is not installed.
    """
    _write(render_html(result, source), path)


def render_html(result: Evaluation, source: str = "") -> str:
    """Render an evaluation as an HTML page.

    Args:
        result: The evaluation to report.
        source: A name for the evaluated data, which is shown in the page's heading.

    Returns:
        The whole page, with its styles and charts inline.

    Raises:
        CTRError: If the `report` extra is not installed.
    """
    check_report_extra()
    from ctr.evaluation.report.charts import draw_charts

    charts = draw_charts(result)
    return _render("report", f"Evaluation of {result.name}", result=result, source=source, charts=charts)


def write_model_report(model: Model, effects: Effects, path: StrPath, name: str, source: str) -> None:
    """Write an HTML page about a model: its important columns, their effects, and its validation curves.

    `name` is the page's title, and `source` names the data on which `effects` were measured.
    """
    check_report_extra()
    from ctr.evaluation.report.model_charts import draw_model_charts

    rows = [
        [wording.ReportCell(" x ".join(pair)), wording.ReportCell(f"{spread:.3f}")]
        for pair, spread in field_pairs(model)[:_SHOWN_PAIRS]
    ]
    pairs = wording.ReportTable(["Columns", "Spread of the logit"], rows)
    charts = draw_model_charts(effects, model.summary.curves, model.delay)
    page = _render("model", name, model=model, effects=effects, pairs=pairs, source=source, charts=charts)
    _write(page, path)


def check_report_extra() -> None:
    """Check that HTML reports can be drawn. Call this before a long evaluation, to fail early.

    Raises:
        CTRError: If the `report` extra is not installed.
    """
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
        values, title=title, wording=wording, policy_wording=policy_wording, version=__version__
    )


def _write(page: str, path: StrPath) -> None:
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))

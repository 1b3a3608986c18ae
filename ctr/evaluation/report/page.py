"""An evaluation as one HTML page that needs no network and runs no script."""

from importlib.resources import files

from ctr import __version__
from ctr._core.output import StrPath, atomic_write
from ctr.errors import require
from ctr.evaluation.report import wording
from ctr.evaluation.summary import Evaluation


def write_report(result: Evaluation, path: StrPath, source: str = "") -> None:
    """Write the page whole or not at all. `source` names the evaluated data in the page's heading."""
    page = render_html(result, source)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def render_html(result: Evaluation, source: str = "") -> str:
    check_report_extra()
    import jinja2

    from ctr.evaluation.report.charts import draw_charts

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text("utf-8"))
    return template.render(
        result=result, source=source, wording=wording, charts=draw_charts(result), version=__version__
    )


def check_report_extra() -> None:
    """Fail now, rather than after a long evaluation, if no report could be drawn."""
    for module in ("jinja2", "matplotlib"):
        require(module, "report")

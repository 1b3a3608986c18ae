"""The style that all charts share, and their rendering as SVG text to put inside a page."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctr.evaluation.report.wording import printable

BLUE = "#2563c9"
ORANGE = "#d9822b"
GREY = "#66707f"
INK = "#1c2430"
RED = "#b8372b"
WIDTH = 10.6
"""The width, in inches, of a chart that spans the page."""
_STYLE = {
    "text.parse_math": False,  # a $ in a column's name is a dollar sign
    "svg.fonttype": "none",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8bfca",
    "axes.labelcolor": "#3c4554",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e7ec",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
}
_SHOWN_COLUMNS = 15


def render_svg(name: str, draw: Callable[[Axes], None], size: tuple[float, float]) -> str:
    """Return the `<svg>` element of the chart that `draw` makes. `name` must be unique in the page."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": name})  # type: ignore[arg-type]
        # The browser draws the text, in fonts that have these glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        draw(figure.add_subplot())
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Every figure numbers its groups from 1, and ids must be unique in a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def importance_chart(importance: Mapping[str, float]) -> str:
    """Return an SVG bar chart of the first columns of `importance`, which is sorted largest first."""
    shown = dict(list(importance.items())[:_SHOWN_COLUMNS])
    return render_svg("importance", partial(_draw_importance, shown), (WIDTH, 0.6 + 0.24 * len(shown)))


def shared_limits(values: Iterable[float]) -> tuple[float, float]:
    """Return the limits of an axis that holds all the finite `values`, for charts that share a scale."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    margin = 0.05 * (max(finite) - min(finite)) or 0.01
    return min(finite) - margin, max(finite) + margin


def label_rows(axes: Axes, names: list[str]) -> None:
    """Label the rows of a horizontal bar chart, from the top down."""
    axes.set_yticks(range(len(names)), [printable(name, 32) for name in names], color=INK)
    axes.set(ylim=(len(names) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def _draw_importance(shares: dict[str, float], axes: Axes) -> None:
    bars = axes.barh(range(len(shares)), list(shares.values()), 0.65, color=BLUE)
    axes.bar_label(bars, [f"{share:.1%}" for share in shares.values()], padding=4, color=GREY)
    label_rows(axes, list(shares))
    axes.set(xticks=[])
    axes.spines["bottom"].set_visible(False)

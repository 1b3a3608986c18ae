"""What the pages' charts share: their look, and their form as SVG text to put inside a page."""

import io
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctr.evaluation.report.wording import printable

BLUE, ORANGE, GREY, INK, RED = "#2563c9", "#d9822b", "#66707f", "#1c2430", "#b8372b"
WIDTH = 10.6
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


def svg_of(name: str, draw: Callable[[Axes], None], size: tuple[float, float]) -> str:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": name})  # type: ignore[arg-type]
        # The browser draws the text, in fonts that have these glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, text = Figure(size, layout="constrained"), io.StringIO()
        draw(figure.add_subplot())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Every figure numbers its groups from 1, and ids must be unique in a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def importance_chart(importance: Mapping[str, float]) -> str:
    shown = dict(list(importance.items())[:_SHOWN_COLUMNS])
    return svg_of("importance", partial(_importance, shown), (WIDTH, 0.6 + 0.24 * len(shown)))


def name_rows(axes: Axes, names: list[str]) -> None:
    """A row of the chart for each name, from the top."""
    axes.set_yticks(range(len(names)), [printable(name, 32) for name in names], color=INK)
    axes.set(ylim=(len(names) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def _importance(shares: dict[str, float], axes: Axes) -> None:
    bars = axes.barh(range(len(shares)), list(shares.values()), 0.65, color=BLUE)
    axes.bar_label(bars, [f"{share:.1%}" for share in shares.values()], padding=4, color=GREY)
    name_rows(axes, list(shares))
    axes.set(xticks=[])
    axes.spines["bottom"].set_visible(False)

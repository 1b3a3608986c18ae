"""The report's charts, as SVG text to put inside a page."""

import io
import math
import re
import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctr.evaluation.report.wording import percent, printable
from ctr.evaluation.summary import Evaluation
from ctr.metrics.estimates import MIN_POSITIVES, Estimate

_BLUE, _ORANGE, _GREY, _RULE = "#2563c9", "#d9822b", "#66707f", "#e4e7ec"
_THIRD, _WIDE = (3.5, 3.3), (10.6, 2.7)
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
    "grid.color": _RULE,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
}
_SHOWN_COLUMNS = 15


def draw_charts(result: Evaluation) -> dict[str, str]:
    """Each chart that this evaluation has the data for, by name."""
    timed = any(not window.too_few and math.isfinite(window.start or 0) for window in result.windows)
    wanted = {
        "reliability": (_reliability, _THIRD, not result.too_few),
        "roc": (_roc, _THIRD, not result.too_few),
        "lift": (_lift, _THIRD, not result.too_few),
        "time": (_loss_over_time, _WIDE, timed),
        "gap": (_gap_over_time, (_WIDE[0], 2.1), timed and result.comparison),
        "importance": (
            _importance,
            (_WIDE[0], 0.6 + 0.24 * min(len(result.importance), _SHOWN_COLUMNS)),
            result.importance,
        ),
    }
    return {name: _svg(name, draw, size, result) for name, (draw, size, able) in wanted.items() if able}


def _svg(name: str, draw: Callable[[Axes, Evaluation], None], size: tuple[float, float], result: Any) -> str:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": name})  # type: ignore[arg-type]
        # The browser draws the text, in fonts that have these glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, text = Figure(size, layout="constrained"), io.StringIO()
        draw(figure.add_subplot(), result)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Every figure numbers its groups from 1, and ids must be unique in a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _models(result: Evaluation) -> list[tuple[Evaluation, str]]:
    """In the order of drawing: the evaluated model lies on top."""
    return [*([(result.comparison.against, _ORANGE)] if result.comparison else []), (result, _BLUE)]


def _reliability(axes: Axes, result: Evaluation) -> None:
    rates = []
    for model, colour in _models(result):
        predicted = [one.predicted for one in model.bins]
        value, low, high = _columns([one.observed for one in model.bins])
        axes.vlines(predicted, low, high, color=colour, alpha=0.45, linewidth=1.2)
        axes.plot(predicted, np.where(value > 0, value, np.nan), "o-", color=colour, linewidth=1.1)
        rates += [*predicted, *value, high[-1]]
    ends = (
        max(min(rate for rate in rates if rate > 0), result.click_rate / 1000) / 1.4,
        min(max(rates) * 1.2, 1.05),
    )
    axes.plot(ends, ends, "--", color=_GREY, linewidth=1, zorder=1)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="Predicted click rate", ylabel="Observed click rate")
    for axis in (axes.xaxis, axes.yaxis):
        _log_percents(axis, ends[1] / ends[0])


def _roc(axes: Axes, result: Evaluation) -> None:
    axes.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1)
    for model, colour in _models(result):
        assert model.curve
        axes.plot(model.curve.negatives, model.curve.positives, color=colour)
    axes.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="Share of non-clicks taken", ylabel="Share of clicks taken")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))


def _lift(axes: Axes, result: Evaluation) -> None:
    # Nearer the top than this, a handful of clicks decides the curve.
    least = min(max(2 * MIN_POSITIVES / result.positives, 0.001), 0.1)
    axes.axhline(1, linestyle="--", color=_GREY, linewidth=1)
    for model, colour in _models(result):
        assert model.curve
        depth, recall = np.array(model.curve.rows), np.array(model.curve.positives)
        shown = depth >= least
        axes.plot(depth[shown], recall[shown] / depth[shown], color=colour)
    axes.set(xscale="log", xlim=(least, 1), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.set(xlabel="Share of rows, best scores first", ylabel="Click rate over the average")
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
    _log_percents(axes.xaxis, 1 / least)


def _loss_over_time(axes: Axes, result: Evaluation) -> None:
    if result.comparison:
        _series(axes, result, lambda one: Estimate(one.against.normalized_entropy), _ORANGE)
    _series(axes, result, lambda one: one.metrics["normalized_entropy"], _BLUE)
    axes.set(ylabel="Normalized entropy")


def _gap_over_time(axes: Axes, result: Evaluation) -> None:
    axes.axhline(0, linestyle="--", color=_GREY, linewidth=1)
    _series(axes, result, lambda one: one.log_loss_difference, _BLUE)
    axes.set(ylabel="Log loss difference")


def _series(axes: Axes, result: Evaluation, pick: Callable[[Any], Estimate], colour: str) -> None:
    windows = [one for one in result.windows if one.start is not None and math.isfinite(one.start)]
    times: Any = [datetime.fromtimestamp(one.start or 0, UTC) for one in windows]
    value, low, high = _columns([Estimate() if one.too_few else pick(one) for one in windows])
    axes.vlines(times, low, high, color=colour, alpha=0.35, linewidth=1.5)
    axes.plot(times, value, "o-", color=colour, linewidth=1.2)
    locator = dates.AutoDateLocator(tz=UTC)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, tz=UTC))


def _importance(axes: Axes, result: Evaluation) -> None:
    names, shares = zip(*list(result.importance.items())[:_SHOWN_COLUMNS], strict=True)
    bars = axes.barh(range(len(names)), shares, 0.65, color=_BLUE)
    axes.bar_label(bars, [f"{share:.1%}" for share in shares], padding=4, color=_GREY)
    axes.set_yticks(range(len(names)), [printable(name, 32) for name in names], color="#1c2430")
    axes.set(ylim=(len(names) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
    axes.grid(False)


def _columns(estimates: list[Estimate]) -> np.ndarray:
    return np.array([(one.value, one.low, one.high) for one in estimates]).T


def _log_percents(axis: Any, span: float) -> None:
    steps = (1, 2, 5) if span < 150 else (1,)
    axis.set_major_locator(ticker.MaxNLocator(4) if span < 5 else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: percent(share)))
    axis.set_minor_locator(ticker.NullLocator())

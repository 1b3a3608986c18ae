"""The charts of an evaluation."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes

from ctr.evaluation.report.drawing import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    RED,
    WIDTH,
    importance_chart,
    name_rows,
    svg_of,
)
from ctr.evaluation.report.wording import by_thinness, chosen_slices, percent
from ctr.evaluation.summary import Evaluation, Slice
from ctr.metrics.estimates import MIN_POSITIVES, Estimate

_THIRD, _WIDE = (3.5, 3.3), (WIDTH, 2.7)
_SHOWN_SLICES = 20


def draw_charts(result: Evaluation) -> dict[str, str]:
    """Each chart that this evaluation has the data for, by name."""
    timed = result.bins and any(
        not window.too_few and math.isfinite(window.start or 0) for window in result.windows
    )
    wanted = {
        "reliability": (_reliability, _THIRD, not result.too_few and result.bins),
        "roc": (_roc, _THIRD, not result.too_few),
        "lift": (_lift, _THIRD, not result.too_few),
        "time": (_loss_over_time, _WIDE, timed),
        "gap": (_gap_over_time, (_WIDE[0], 2.1), timed and result.comparison),
    }
    charts = {
        name: svg_of(name, partial(draw, result=result), size)
        for name, (draw, size, able) in wanted.items()
        if able
    }
    for at, slices in enumerate(result.slices.values()):
        if (shown := chosen_slices(by_thinness(slices)[0], _SHOWN_SLICES)) and result.bins:
            charts[f"slices{at}"] = svg_of(
                f"slices{at}", partial(_slices, shown), (WIDTH, 1.0 + 0.24 * len(shown))
            )
    return charts | ({"importance": importance_chart(result.importance)} if result.importance else {})


def _models(result: Evaluation) -> list[tuple[Evaluation, str]]:
    """In the order of drawing: the evaluated model lies on top."""
    return [*([(result.comparison.against, ORANGE)] if result.comparison else []), (result, BLUE)]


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
    axes.plot(ends, ends, "--", color=GREY, linewidth=1, zorder=1)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="Predicted click rate", ylabel="Observed click rate")
    for axis in (axes.xaxis, axes.yaxis):
        _log_percents(axis, ends[1] / ends[0])


def _roc(axes: Axes, result: Evaluation) -> None:
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    for model, colour in _models(result):
        assert model.curve
        axes.plot(model.curve.negatives, model.curve.positives, color=colour)
    axes.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="Share of non-clicks taken", ylabel="Share of clicks taken")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))


def _lift(axes: Axes, result: Evaluation) -> None:
    # Nearer the top than this, a handful of clicks decides the curve.
    least = min(max(2 * MIN_POSITIVES / result.positives, 0.001), 0.1)
    axes.axhline(1, linestyle="--", color=GREY, linewidth=1)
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
        _series(axes, result, lambda one: Estimate(one.against.normalized_entropy), ORANGE)
    _series(axes, result, lambda one: one.metrics["normalized_entropy"], BLUE)
    axes.set(ylabel="Normalized entropy")


def _gap_over_time(axes: Axes, result: Evaluation) -> None:
    axes.axhline(0, linestyle="--", color=GREY, linewidth=1)
    _series(axes, result, lambda one: one.log_loss_difference, BLUE)
    axes.set(ylabel="Log loss difference")


def _series(axes: Axes, result: Evaluation, pick: Callable[[Any], Estimate], colour: str) -> None:
    windows = [one for one in result.windows if one.start is not None and math.isfinite(one.start)]
    times: Any = [datetime.fromtimestamp(one.start or 0, UTC) for one in windows]
    value, low, high = _columns([Estimate() if one.too_few else pick(one) for one in windows])
    axes.vlines(times, low, high, color=colour, alpha=0.35, linewidth=1.5)
    axes.plot(times, value, "o-", color=colour, linewidth=1.2)
    locator = dates.AutoDateLocator(tz=UTC)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, tz=UTC))


def _slices(slices: list[Slice], axes: Axes) -> None:
    rows, predicted = range(len(slices)), np.array([one.predicted_rate for one in slices])
    observed, (_, low, high) = (
        [one.click_rate for one in slices],
        _columns([one.metrics["calibration"] for one in slices]),
    )
    colours = [RED if one.bias in ("over", "under") else INK for one in slices]
    axes.barh(rows, predicted, 0.6, color=BLUE, alpha=0.3, label="Predicted")
    axes.hlines(rows, predicted / high, predicted / low, colors=colours, linewidth=1.2)
    axes.scatter([], [], 20, INK, label="Observed")
    axes.scatter(observed, rows, 20, colours, zorder=3, clip_on=False)
    name_rows(axes, [one.value for one in slices])
    axes.set(xlim=(0, None), xlabel="Click rate")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda share, _: percent(share)))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def _columns(estimates: list[Estimate]) -> np.ndarray:
    return np.array([(one.value, one.low, one.high) for one in estimates]).T


def _log_percents(axis: Any, span: float) -> None:
    steps = (1, 2, 5) if span < 150 else (1,)
    axis.set_major_locator(ticker.MaxNLocator(4) if span < 5 else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: percent(share)))
    axis.set_minor_locator(ticker.NullLocator())

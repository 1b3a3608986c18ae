"""The charts in the HTML report of an evaluation."""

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
    label_rows,
    render_svg,
    shared_limits,
)
from ctr.evaluation.report.wording import chosen_slices, percent, separate_thin
from ctr.evaluation.summary import Evaluation, Slice
from ctr.metrics.estimates import MIN_POSITIVES, Estimate

# In inches. Three charts of this size stand side by side.
_CURVE_SIZE = (3.5, 3.3)
_SHOWN_SLICES = 20


def draw_charts(result: Evaluation) -> dict[str, str]:
    """Return the SVG text of each chart that the evaluation has data for, by its name in the template."""
    charts = {}

    def add(name: str, draw: Callable[[Axes, Any], None], data: Any, size: tuple[float, float]) -> None:
        charts[name] = render_svg(name, lambda axes: draw(axes, data), size)

    are_probabilities = bool(result.bins)  # raw scores have no calibration bins
    if not result.too_few:
        if are_probabilities:
            add("reliability", _draw_reliability, result, _CURVE_SIZE)
        add("roc", _draw_roc, result, _CURVE_SIZE)
        add("lift", _draw_lift, result, _CURVE_SIZE)
    if are_probabilities:
        if any(not window.too_few and math.isfinite(window.start or 0) for window in result.windows):
            add("time", _draw_loss_over_time, result, (WIDTH, 2.7))
            if result.comparison:
                add("gap", _draw_difference_over_time, result, (WIDTH, 2.1))
        charts |= _slice_charts(result)
    if result.importance:
        charts["importance"] = importance_chart(result.importance)
    return charts


def _slice_charts(result: Evaluation) -> dict[str, str]:
    """Return a chart of the slices of each column. They share one scale."""
    shown = [chosen_slices(separate_thin(slices)[0], _SHOWN_SLICES) for slices in result.slices.values()]
    rates = [
        rate
        for slices in shown
        for slice_ in slices
        for rate in (slice_.predicted_rate, slice_.click_rate, _observed_rate(slice_).high)
    ]
    limits = shared_limits([0, *rates])
    return {
        f"slices{index}": render_svg(
            f"slices{index}", partial(_draw_slices, slices, limits[1]), (WIDTH, 1.0 + 0.24 * len(slices))
        )
        for index, slices in enumerate(shown)
        if slices
    }


def _observed_rate(slice_: Slice) -> Estimate:
    """Calibration is predicted over observed clicks, so its interval gives that of the observed rate."""
    calibration = slice_.metrics["calibration"]
    low, high = slice_.predicted_rate / np.array([calibration.high, calibration.low])
    return Estimate(slice_.click_rate, low, high)


def _models_and_colours(result: Evaluation) -> list[tuple[Evaluation, str]]:
    """Return the models in drawing order: any baseline first, so that the evaluated model lies on top."""
    if result.comparison:
        return [(result.comparison.against, ORANGE), (result, BLUE)]
    return [(result, BLUE)]


def _draw_reliability(axes: Axes, result: Evaluation) -> None:
    rates = []
    for model, colour in _models_and_colours(result):
        predicted = [bin_.predicted for bin_ in model.bins]
        observed, low, high = _values_and_ends([bin_.observed for bin_ in model.bins])
        axes.vlines(predicted, low, high, color=colour, alpha=0.45, linewidth=1.2)
        axes.plot(predicted, np.where(observed > 0, observed, np.nan), "o-", color=colour, linewidth=1.1)
        rates += [*predicted, *observed, high[-1]]
    lowest = max(min(rate for rate in rates if rate > 0), result.click_rate / 1000) / 1.4
    highest = min(max(rates) * 1.2, 1.05)
    limits = (lowest, highest)
    axes.plot(limits, limits, "--", color=GREY, linewidth=1, zorder=1)
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    axes.set(xlabel="Predicted click rate", ylabel="Observed click rate")
    for axis in (axes.xaxis, axes.yaxis):
        _set_log_percent_ticks(axis, highest / lowest)


def _draw_roc(axes: Axes, result: Evaluation) -> None:
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    for model, colour in _models_and_colours(result):
        assert model.curve
        axes.plot(model.curve.negatives, model.curve.positives, color=colour)
    axes.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="Share of non-clicks taken", ylabel="Share of clicks taken")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))


def _draw_lift(axes: Axes, result: Evaluation) -> None:
    # Nearer the top than this, a handful of clicks decides the curve.
    min_depth = min(max(2 * MIN_POSITIVES / result.positives, 0.001), 0.1)
    axes.axhline(1, linestyle="--", color=GREY, linewidth=1)
    for model, colour in _models_and_colours(result):
        assert model.curve
        depth = np.array(model.curve.rows)
        recall = np.array(model.curve.positives)
        shown = depth >= min_depth
        axes.plot(depth[shown], recall[shown] / depth[shown], color=colour)
    axes.set(xscale="log", xlim=(min_depth, 1), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.set(xlabel="Share of rows, best scores first", ylabel="Click rate over the average")
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
    _set_log_percent_ticks(axes.xaxis, 1 / min_depth)


def _draw_loss_over_time(axes: Axes, result: Evaluation) -> None:
    if result.comparison:
        _draw_windows(axes, result, lambda window: Estimate(window.against.normalized_entropy), ORANGE)
    _draw_windows(axes, result, lambda window: window.metrics["normalized_entropy"], BLUE)
    axes.set(ylabel="Normalized entropy")


def _draw_difference_over_time(axes: Axes, result: Evaluation) -> None:
    axes.axhline(0, linestyle="--", color=GREY, linewidth=1)
    _draw_windows(axes, result, lambda window: window.log_loss_difference, BLUE)
    axes.set(ylabel="Log loss difference")


def _draw_windows(
    axes: Axes, result: Evaluation, estimate_of: Callable[[Any], Estimate], colour: str
) -> None:
    """Draw one estimate for each window of time, leaving a gap where a window has too few clicks."""
    windows = [
        window for window in result.windows if window.start is not None and math.isfinite(window.start)
    ]
    times: Any = [datetime.fromtimestamp(window.start or 0, UTC) for window in windows]
    estimates = [Estimate() if window.too_few else estimate_of(window) for window in windows]
    value, low, high = _values_and_ends(estimates)
    axes.vlines(times, low, high, color=colour, alpha=0.35, linewidth=1.5)
    axes.plot(times, value, "o-", color=colour, linewidth=1.2)
    locator = dates.AutoDateLocator(tz=UTC)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, tz=UTC))


def _draw_slices(slices: list[Slice], highest_rate: float, axes: Axes) -> None:
    """Draw each slice's predicted click rate as a bar, and its observed rate as a point with an interval."""
    rows = range(len(slices))
    predicted = np.array([slice_.predicted_rate for slice_ in slices])
    observed, low, high = _values_and_ends([_observed_rate(slice_) for slice_ in slices])
    colours = [RED if slice_.stands_out or slice_.is_dead else INK for slice_ in slices]
    axes.barh(rows, predicted, 0.6, color=BLUE, alpha=0.3, label="Predicted")
    axes.hlines(rows, low, high, colors=colours, linewidth=1.2)
    axes.scatter([], [], 20, INK, label="Observed")  # only for the legend
    axes.scatter(observed, rows, 20, colours, zorder=3, clip_on=False)
    label_rows(axes, [slice_.value for slice_ in slices])
    axes.set(xlim=(0, highest_rate), xlabel="Click rate")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda share, _: percent(share)))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def _values_and_ends(estimates: list[Estimate]) -> np.ndarray:
    """Return three rows: the values, the low ends of their intervals, and the high ends."""
    return np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).T


def _set_log_percent_ticks(axis: Any, span: float) -> None:
    """Label a log axis in percent. `span` is the ratio of its upper limit to its lower."""
    steps = (1, 2, 5) if span < 150 else (1,)
    axis.set_major_locator(ticker.MaxNLocator(4) if span < 5 else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: percent(share)))
    axis.set_minor_locator(ticker.NullLocator())

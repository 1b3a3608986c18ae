"""The charts in the HTML page that describes a model."""

from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from ctr._core.durations import in_words
from ctr.evaluation.report.drawing import (
    BLUE,
    GREY,
    ORANGE,
    WIDTH,
    importance_chart,
    label_rows,
    render_svg,
    shared_limits,
)
from ctr.evaluation.report.wording import printable
from ctr.model.conversions.delay import ConversionDelay
from ctr.model.effects import Effects, NumberEffect, ValueEffect
from ctr.model.summary import LearningCurve

# In inches.
_LINE_CHART_SIZE = (3.5, 2.4)
_BAR_CHART_SIZE = (3.5, 3.0)
_DELAY_CHART_SIZE = (WIDTH, 3.0)
_DELAY_TICKS = (1, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400, 365 * 86_400)  # seconds
_MOST_DELAY_CURVES = 12


def draw_model_charts(
    effects: Effects, curves: tuple[LearningCurve, ...], delay: ConversionDelay | None
) -> dict[str, str]:
    """Return the SVG text of each chart of a model's effects and curves, by its name in the template.

    Charts of one kind share a scale, so that a small effect looks small.
    """
    charts = {}
    limits = shared_limits(
        part
        for each in effects.numbers.values()
        for part in (0, each.missing or 0, *each.low, *each.mean, *each.high)
    )
    for index, effect in enumerate(effects.numbers.values()):
        name = f"number{index}"
        charts[name] = render_svg(name, partial(_draw_number_effect, effect, limits), _LINE_CHART_SIZE)
    limits = shared_limits([0, *(value.mean for values in effects.categories.values() for value in values)])
    for index, value_effects in enumerate(effects.categories.values()):
        name = f"category{index}"
        charts[name] = render_svg(name, partial(_draw_value_effects, value_effects, limits), _BAR_CHART_SIZE)
    limits = shared_limits(loss for curve in curves for loss in curve.losses)
    for index, curve in enumerate(curves):
        name = f"curve{index}"
        charts[name] = render_svg(name, partial(_draw_learning_curve, curve, limits), _LINE_CHART_SIZE)
    if delay:
        charts["delay"] = render_svg("delay", partial(_draw_delay, delay), _DELAY_CHART_SIZE)
    charts["importance"] = importance_chart(effects.importance)
    return charts


def _draw_number_effect(effect: NumberEffect, limits: tuple[float, float], axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.fill_between(effect.value, effect.low, effect.high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(effect.value, effect.mean, "o-", color=BLUE, markersize=2.5)
    if effect.missing is not None:
        axes.axhline(effect.missing, linestyle="--", color=ORANGE, linewidth=1.2)
    magnitudes = abs(effect.value[effect.value != 0])
    # On a linear axis, a long tail would squash the other values together.
    if len(magnitudes) > 2 and magnitudes.max() > 20 * sorted(magnitudes)[len(magnitudes) // 2]:
        axes.set_xscale("symlog", linthresh=magnitudes.min())
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(ylim=limits, ylabel="Part of the logit")


def _draw_value_effects(effects: list[ValueEffect], limits: tuple[float, float], axes: Axes) -> None:
    means = [effect.mean for effect in effects]
    axes.barh(range(len(means)), means, 0.65, color=[BLUE if mean > 0 else ORANGE for mean in means])
    axes.axvline(0, color=GREY, linewidth=0.8)
    label_rows(axes, [f"{printable(effect.value, 16)} ({effect.rows:,})" for effect in effects])
    axes.set(xlim=limits, xlabel="Part of the logit")


def _draw_delay(delay: ConversionDelay, axes: Axes) -> None:
    place = np.log1p(delay.knots)
    if delay.columns:
        commonest = np.argsort(-delay.shares, kind="stable")[:_MOST_DELAY_CURVES]
        commonest = commonest[delay.shares[commonest] > 0]
        axes.plot(place, delay.curves[commonest].T, color=GREY, alpha=0.5, linewidth=0.9)
    axes.plot(place, delay.overall, "o-", color=BLUE)
    ticks = [seconds for seconds in _DELAY_TICKS if seconds <= delay.longest]
    axes.set_xticks(np.log1p(ticks), list(map(in_words, ticks)))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set(ylim=(0, 1.03), xlabel="Time since the row", ylabel="Conversions that have come")


def _draw_learning_curve(curve: LearningCurve, limits: tuple[float, float], axes: Axes) -> None:
    axes.plot(curve.steps, curve.losses, "o-", color=BLUE)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(ylim=limits, xlabel=curve.unit.capitalize(), ylabel="Log loss")

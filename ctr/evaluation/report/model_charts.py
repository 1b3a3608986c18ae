"""The charts of the page about a model."""

from functools import partial

from matplotlib import ticker
from matplotlib.axes import Axes

from ctr.evaluation.report.drawing import BLUE, GREY, ORANGE, importance_chart, name_rows, svg_of
from ctr.evaluation.report.wording import printable
from ctr.model.effects import Effects, NumberEffect, ValueEffect
from ctr.model.summary import LearningCurve

_SIZE, _TALL = (3.5, 2.4), (3.5, 3.0)


def draw_model_charts(effects: Effects, curves: tuple[LearningCurve, ...]) -> dict[str, str]:
    drawn = {f"number{at}": (partial(_number, own), _SIZE) for at, own in enumerate(effects.numbers.values())}
    drawn |= {
        f"category{at}": (partial(_values, own), _TALL) for at, own in enumerate(effects.categories.values())
    }
    drawn |= {f"curve{at}": (partial(_curve, own), _SIZE) for at, own in enumerate(curves)}
    return {name: svg_of(name, *own) for name, own in drawn.items()} | {
        "importance": importance_chart(effects.importance)
    }


def _number(effect: NumberEffect, axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.fill_between(effect.value, effect.low, effect.high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(effect.value, effect.mean, "o-", color=BLUE, markersize=2.5)
    if effect.missing is not None:
        axes.axhline(effect.missing, linestyle="--", color=ORANGE, linewidth=1.2)
    sizes = abs(effect.value[effect.value != 0])
    if (
        len(sizes) > 2 and sizes.max() > 20 * sorted(sizes)[len(sizes) // 2]
    ):  # a long tail would squash the rest
        axes.set_xscale("symlog", linthresh=sizes.min())
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(ylabel="Part of the logit")


def _values(effects: list[ValueEffect], axes: Axes) -> None:
    means = [one.mean for one in effects]
    axes.barh(range(len(means)), means, 0.65, color=[BLUE if mean > 0 else ORANGE for mean in means])
    axes.axvline(0, color=GREY, linewidth=0.8)
    name_rows(axes, [f"{printable(one.value, 16)} ({one.rows:,})" for one in effects])
    axes.set(xlabel="Part of the logit")


def _curve(curve: LearningCurve, axes: Axes) -> None:
    axes.plot(curve.steps, curve.losses, "o-", color=BLUE)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(xlabel=curve.unit.capitalize(), ylabel="Log loss")

"""One overall bias is one finding, and charts of one kind share a scale."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit, logit

import ctr
from ctr.evaluation.report import charts, model_charts, wording
from ctr.model.effects import Effects, NumberEffect, ValueEffect
from ctr.model.summary import LearningCurve

BIASES = {
    "lost clicks": lambda truth: 1.3 * truth,
    "higher odds": lambda truth: expit(logit(truth) + 0.5),
    "lower odds": lambda truth: expit(logit(truth) - 2),
}


def evaluated(bias, error_of_site_7=1.0):
    """30 sites, whose click rates run from about 5% to 40%, over 10 days."""
    random = np.random.default_rng(0)
    site = random.integers(30, size=300_000)
    truth = expit(-3 + site / 12 + random.uniform(-0.5, 0.5, len(site)))
    score = bias(truth) * np.where(site == 7, error_of_site_7, 1)
    time = np.linspace(0, 864_000, len(site), endpoint=False)
    return ctr.evaluate(random.random(len(site)) < truth, score, by={"site_id": site}, time=time)


def remarks(result):
    table = wording.slice_table("site", result.slices["site_id"], 30)
    return {row[0].text: row[-1].text for row in table.rows if row[-1].text}


@pytest.mark.parametrize("bias", BIASES.values(), ids=BIASES)
def test_a_bias_in_all_the_rows_is_one_finding(bias):
    result = evaluated(bias)
    assert all(each.bias in ("over", "under") for each in result.slices["site_id"])
    (finding,) = wording.findings(result)
    assert "clicks than happened" in finding.text
    assert not remarks(result)


@pytest.mark.parametrize(
    ("bias", "error", "remark"),
    [
        (BIASES["lost clicks"], 1.5, "predicts high"),
        (BIASES["higher odds"], 0.4, "predicts low"),
        (lambda truth: truth, 1.3, "predicts high"),
    ],
)
def test_a_slice_with_a_bias_of_its_own_still_stands_out(bias, error, remark):
    result = evaluated(bias, error)
    assert remarks(result) == {"7": remark}
    assert list(wording.findings(result))[-1].text.endswith("clicks for site_id = 7.")


@pytest.fixture
def axes_by_name(monkeypatch):
    drawn = {}

    def keep(name, draw, size):
        drawn[name] = Figure(size).add_subplot()
        draw(drawn[name])

    monkeypatch.setattr(charts, "render_svg", keep)
    monkeypatch.setattr(model_charts, "render_svg", keep)
    return drawn


def test_a_small_effect_is_drawn_on_the_scale_of_a_large_one(axes_by_name):
    sizes = {"large": 2.0, "small": 0.015}
    line = np.array([-1.0, 0, 1])
    effects = Effects(
        100,
        sizes,
        {name: NumberEffect(line, *[size * line] * 3, None) for name, size in sizes.items()},
        {name: [ValueEffect("a", 50, size), ValueEffect("b", 50, -size)] for name, size in sizes.items()},
    )
    curves = tuple(LearningCurve(name, "epochs", (1, 2), (size, 0.01)) for name, size in sizes.items())
    model_charts.draw_model_charts(effects, curves, None)
    for kind, limits in (("number", "get_ylim"), ("category", "get_xlim"), ("curve", "get_ylim")):
        large, small = (getattr(axes_by_name[f"{kind}{index}"], limits)() for index in (0, 1))
        assert large == small
        assert small[1] >= 2


def test_the_slices_of_every_column_share_a_scale(axes_by_name):
    random = np.random.default_rng(0)
    matters, does_not = random.integers(2, size=(2, 5000))
    truth = 0.05 + 0.5 * matters
    charts.draw_charts(ctr.evaluate(random.random(5000) < truth, truth, by={"a": matters, "b": does_not}))
    assert axes_by_name["slices0"].get_xlim() == axes_by_name["slices1"].get_xlim()
    assert axes_by_name["slices1"].get_xlim()[1] > 0.55

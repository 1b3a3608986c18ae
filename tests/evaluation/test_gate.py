"""What an evaluation must not miss: a worse ranker, and a slice whose clicks have stopped."""

import numpy as np
import pytest
from scipy.special import expit

import ctr
from ctr.evaluation import render_html
from ctr.evaluation.report import wording


def blunter_but_calibrated(rows=20_000):
    random = np.random.default_rng(0)
    strong, weak = random.normal(0, 0.5, (2, rows))
    label = random.random(rows) < expit(strong + weak - 2)
    return label, expit(strong - 1.9), expit(strong + weak - 1)


def test_a_better_loss_does_not_pass_a_worse_ranker():
    label, new, old = blunter_but_calibrated()
    result = ctr.evaluate(label, new, against=old)
    assert result.comparison.differences["log_loss"].high < 0
    assert (result.comparison.verdict, result.comparison.worse) == ("worse", ("auc",))
    assert wording.headline(result).title == "model ranks worse than baseline"
    assert wording.headline(result).reason.startswith("AUC falls from")
    asked = ("log_loss", "AUC", ["brier", "log_loss"], ["auc", "log_loss"])
    verdicts = [ctr.evaluate(label, new, against=old, metric=each).comparison.verdict for each in asked]
    assert verdicts == ["better", "worse", "better", "worse"]


def test_a_fall_within_groups_fails_although_auc_rises():
    random, group = np.random.default_rng(0), np.arange(20_000) // 10
    user, ad = random.normal(0, 1.2, 2000)[group], random.normal(0, 0.5, 20_000)
    label = random.random(20_000) < expit(user + ad - 2)
    scores = {"scores": expit(user - 2 + 0.01 * random.random(20_000)), "against": expit(ad - 1.6)}
    assert ctr.evaluate(label, **scores).comparison.verdict == "better"
    assert ctr.evaluate(label, **scores, group=group).comparison.worse == ("ndcg",)


def test_equal_models_are_called_worse_at_most_one_time_in_twenty():
    random, group, failed, trials = np.random.default_rng(0), np.arange(1500) // 10, 0, 600
    for _ in range(trials):
        truth = random.normal(-1.5, 0.8, 1500)
        ours, theirs = expit(truth + random.normal(0, 0.3, (2, 1500)))
        result = ctr.evaluate(random.random(1500) < expit(truth), ours, against=theirs, group=group)
        failed += result.comparison.verdict == "worse"
    assert 0 < failed <= 0.05 * trials


def test_raw_scores_are_judged_by_their_order():
    label, new, old = blunter_but_calibrated()
    options = {
        "group": np.arange(len(label)) // 10,
        "by": np.arange(len(label)) % 3,
        "metric": ["auc", "ndcg"],
    }
    options["time"] = 1.7e9 + np.arange(len(label))
    plain, raw = (ctr.evaluate(label, each, against=old, **options) for each in (new, 100 * np.log(new)))
    assert (raw.auc, raw.ndcg, raw.comparison.verdict) == (plain.auc, plain.ndcg, "worse")
    assert raw.to_dict()["log_loss"] is None
    assert "only their order is measured" in render_html(raw)
    assert wording.headline(ctr.evaluate(label, 9 * old, metric="auc")).title.endswith(
        "better than a random order"
    )
    with pytest.raises(ctr.DataError, match="must be probabilities"):
        ctr.evaluate(label, 9 * old, metric=["auc", "log_loss"])
    with pytest.raises(ctr.SettingError, match="give `group`"):
        ctr.evaluate(label, old, metric="ndcg")


@pytest.mark.parametrize("clicks", [0, 3])
def test_a_dead_slice_is_a_finding_and_no_reason_to_recalibrate(clicks):
    random, app = np.random.default_rng(0), np.repeat(["big", "dead", "tiny"], [10_000, 2000, 30])
    score = random.uniform(0.05, 0.15, len(app))
    label = (random.random(len(app)) < score) & (app == "big")
    label[10_000 : 10_000 + clicks] = True
    result = ctr.evaluate(label, score, by={"app": app})
    assert [(one.value, one.bias) for one in result.slices["app"]] == [
        ("big", "none"),
        ("dead", "over"),
        ("tiny", "too few"),
    ]
    findings = [finding.text for finding in wording.findings(result)]
    assert f"app = dead ({clicks} of 20" in findings[0]
    assert "Recalibration" not in " ".join(findings)


def test_a_few_users_without_clicks_are_not_a_dead_slice():
    user, score = np.arange(3000) // 100, np.full(3000, 0.02)
    label = (user >= 12) & (np.arange(3000) % 50 == 0)
    assert ctr.evaluate(label, score, by=user < 12, unit=user).slices["by"][1].bias == "too few"


def test_numbers_are_cut_into_bins_and_ids_are_not():
    random = np.random.default_rng(0)
    columns = {
        "price": random.random(5000),
        "age": random.integers(18, 80, 5000),
        "app": random.integers(60, size=5000),
    }
    columns["price"][:100] = np.nan
    found = ctr.evaluate(random.random(5000) < 0.2, np.full(5000, 0.2), by=columns).slices
    assert [one.rows for one in found["price"]] == [490] * 10 + [100]
    assert found["age"][0].value.startswith("18 to ")
    assert len(found["app"]) == 60

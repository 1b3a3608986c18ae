import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from estimators.bandits import ips, snips

import ctr
from ctr.evaluation import evaluate_model, render_html
from ctr.evaluation.policy import actions
from ctr.evaluation.policy.verdict import judge
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.policy import Policy


def policy_of(model, log, **options):
    return evaluate_model(model, log, action="ad_id", **options).policy


def scores_of(market, model):
    return model.predict(market.offered).reshape(-1, market.ads)


def peer(kind, propensities, rewards, chances):
    estimator = kind.Estimator()
    for example in zip(propensities, rewards, chances, strict=True):
        estimator.add_example(*example)
    return estimator.get()


@pytest.fixture(scope="module")
def policy(market):
    return policy_of(market.model, market.log)


def test_the_estimates_are_those_of_vw_estimators(market, policy):
    scores, log = scores_of(market, market.model), market.log
    agrees = 1.0 * (scores.argmax(axis=1) == market.shown)
    assert policy.ips.value == pytest.approx(peer(ips, log.propensity, log.click, agrees), rel=1e-9)
    assert policy.snips.value == pytest.approx(peer(snips, log.propensity, log.click, agrees), rel=1e-9)
    # It has no doubly robust estimator, which is the direct estimate plus that of the reward model's errors.
    errors = log.click - scores[np.arange(len(log)), market.shown]
    expected = scores.max(axis=1).mean() + peer(ips, log.propensity, errors, agrees)
    assert policy.dr.value == pytest.approx(expected, rel=1e-9)
    assert policy.logged.value == pytest.approx(log.click.mean())
    assert (policy.attributes, policy.candidates) == (("campaign", "price"), market.ads)


def test_a_better_model_is_found_better_and_near_its_true_rate(market, policy):
    chosen = market.ads * np.arange(len(market.log)) + scores_of(market, market.model).argmax(axis=1)
    assert policy.dr.low < market.offered.true_probability.to_numpy()[chosen].mean() < policy.dr.high
    assert policy.verdict == "better"
    assert policy_of(market.model, market.log, against=market.weak).verdict == "better"
    assert policy_of(market.weak, market.log, against=market.model).verdict == "worse"
    assert policy_of(market.model, market.log, against=market.model).verdict == "tie"


def test_intervals_cover_the_truth_and_equal_policies_tie():
    random, rows, truth = np.random.default_rng(0), 3000, np.array([0.1, 0.1, 0.05, 0.15])
    covered, verdicts = [], []
    for _ in range(1500):
        shown = random.integers(4, size=rows)
        outcomes = Outcomes(random.random(rows) < truth[shown])
        reward = np.full(rows, 0.12)
        first, second = (Policy(outcomes, 4.0 * (shown == action), reward, reward) for action in (0, 1))
        statistics = first.inverse_propensity(), first.self_normalised(), first.doubly_robust()
        covered.append([each.low <= 0.1 <= each.high for each in map(first.estimate, statistics)])
        verdicts.append([judge(each, "ab", [False] * 2)[0] != "tie" for each in ([first], [first, second])])
    # The standard error of each share is 0.006.
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.02)
    np.testing.assert_allclose(np.mean(verdicts, axis=0), 0.05, atol=0.015)


@pytest.mark.parametrize("columns", [["ad_id"], ["price", "ad_id"], ["ad_id", "campaign", "price", "id"]])
def test_candidates_take_from_the_log_the_columns_that_they_lack(market, policy, columns, tmp_path):
    table = market.offered.head(market.ads)[columns][::-1].rename(columns=str.upper)
    table.to_csv(tmp_path / "ads.csv", index=False, sep=";" if columns[1:] else ",", decimal=",")
    assert policy_of(market.model, market.log, candidates=tmp_path / "ads.csv").dr == policy.dr


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_every_format_gives_the_same_estimate(market, policy, suffix, tmp_path):
    writers = {
        "csv": lambda path: market.log.to_csv(path, index=False, sep=";", decimal=","),
        "jsonl": lambda path: market.log.to_json(path, orient="records", lines=True),
        "parquet": market.log.to_parquet,
    }
    writers[suffix](tmp_path / f"log.{suffix}")
    assert policy_of(market.model, tmp_path / f"log.{suffix}").dr.value == pytest.approx(policy.dr.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda log: log.assign(price=log.price.where(log.index % 50 > 0)),
        lambda log: log.assign(price=log.price + 0.01 * (log.index > 4500)),
        lambda log: log.sort_values(["ad_id", "timestamp"]),
        lambda log: log.sort_values("site"),
    ],
)
def test_attributes_are_found_despite_blanks_changes_and_sorting(market, policy, change):
    result = policy_of(market.model, change(market.log))
    assert (result.attributes, result.dr.value) == (policy.attributes, pytest.approx(policy.dr.value))


def test_what_the_logging_policy_went_by_is_no_attribute(market):
    random = np.random.default_rng(0)
    usual = pd.factorize(market.log.device)[0]
    shown = np.where(random.random(len(usual)) < 0.05, random.integers(market.ads, size=len(usual)), usual)
    log = market.offered.iloc[market.ads * np.arange(len(usual)) + shown]
    log = log.assign(propensity=0.05 / market.ads + 0.95 * (shown == usual))
    assert policy_of(market.model, log).attributes == ("campaign", "price")


def test_an_attribute_that_differs_in_every_row_gets_no_verdict_until_it_is_listed():
    random = np.random.default_rng(0)
    ad = random.integers(4, size=24_000)
    rows = pd.DataFrame({"ad_id": np.array(list("abcd"))[ad], "quality": ad + random.normal(size=len(ad))})
    rows["click"] = 1 * (random.random(len(ad)) < 1 / (1 + np.exp(3 - 0.7 * rows.quality - 0.2 * ad)))
    model = ctr.train(rows[:8000], {"search": False}, label="click")
    log = rows[8000:].assign(chance=0.25)
    result = policy_of(model, log, propensity="chance")
    assert (result.verdict, "missing from the candidates" in result.obstacle) == (None, True)
    listed = pd.DataFrame({"ad_id": list("abcd"), "quality": range(4)})
    result = policy_of(model, log, propensity="chance", candidates=listed)
    assert result.dr.low < log.click[log.ad_id == "d"].mean() < result.dr.high


def test_spellings_and_skipped_rows_make_no_candidates(market, tmp_path):
    log = market.log
    log[:3000].to_csv(tmp_path / "1.csv", index=False, float_format="%.3f")
    log[3000:].to_csv(tmp_path / "2.csv", index=False, sep=";", decimal=",")
    with open(tmp_path / "1.csv", "a") as file:
        file.write(",".join(log.columns) + "\n")
    reading = ctr.ReadOptions(skip_bad_rows=True)
    result = evaluate_model(market.model, tmp_path, action="price", reading=reading).policy
    assert result.dr.value == pytest.approx(evaluate_model(market.model, log, action="price").policy.dr.value)
    assert result.candidates == log.price.nunique()


def test_a_cluster_gives_the_same_estimate(market, policy, cluster):
    from ctr.cluster import evaluate

    assert evaluate(cluster, market.model, market.log, action="ad_id").policy == policy


def test_counts_of_impressions_are_as_their_rows():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"ad_id": random.choice(list("abc"), 9000), "site": random.choice(list("xy"), 9000)})
    rows["click"] = 1 * (random.random(9000) < np.where((rows.ad_id == "a") == (rows.site == "x"), 0.3, 0.1))
    model = ctr.train(rows[:3000], {"search": False}, label="click")
    log = rows[3000:].assign(chance=1 / 3)
    counts = log.groupby(["ad_id", "site", "chance"], as_index=False).click.agg(click="sum", shown="size")
    plain = policy_of(model, log, propensity="chance")
    counted = policy_of(model, counts, propensity="chance", impressions="shown")
    assert vars(counted.dr) == pytest.approx(vars(plain.dr))
    assert counted.effective_rows == pytest.approx(plain.effective_rows)


def test_a_model_of_slates_chooses_as_rank_does(market):
    slates = market.offered.drop(columns="true_probability").head(4000).assign(timestamp=None)
    model = ctr.train(slates, {"search": False, "columns.slate": "id"}, label="click")
    later = slice(1000, None)
    scores = scores_of(market, model)[later]
    chances = scores == scores.max(axis=1, keepdims=True)
    agrees = (chances / chances.sum(axis=1, keepdims=True))[np.arange(len(scores)), market.shown[later]]
    log = market.log[later]
    estimate = policy_of(model, log, propensity="propensity").ips.value
    assert estimate == pytest.approx((agrees * log.click / log.propensity).mean())


def test_a_log_that_never_explored_gets_no_verdict(market):
    chosen = market.ads * np.arange(len(market.log)) + scores_of(market, market.weak).argmax(axis=1)
    log = market.offered.iloc[chosen].assign(propensity=1.0)
    result = policy_of(market.model, log, candidates=market.offered.head(market.ads))
    assert result.verdict is None
    assert "too little overlap" in result.obstacle


def test_wrong_propensities_get_no_verdict(market):
    result = policy_of(market.model, market.log.assign(propensity=market.log.propensity / 2))
    assert (result.verdict, "propensities are wrong" in result.obstacle) == (None, True)


def test_few_matching_rows_get_a_wide_interval_and_no_verdict(market):
    result = policy_of(market.model, market.log.head(120))
    assert result.verdict is None
    assert "too little overlap" in result.obstacle
    assert result.dr.high - result.dr.low > 0.3


def test_rows_that_a_model_has_learned_get_no_verdict(market):
    result = policy_of(market.model, market.past)
    assert (result.verdict, np.isnan(result.dr.value)) == (None, True)
    incumbent = market.weak.copy()
    incumbent.learn(market.log)
    result = policy_of(market.model, market.log, against=incumbent)
    assert (result.verdict, result.obstacle.startswith("baseline has learned")) == (None, True)


@pytest.mark.parametrize("propensity", [0, -0.1, 1.01, "", "half", "true"])
def test_an_impossible_propensity_is_an_error_with_its_line(market, propensity, tmp_path):
    log = market.log.astype({"propensity": object})
    log.loc[40, "propensity"] = propensity
    log.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ctr.DataError, match="line 42: column 'propensity'"):
        policy_of(market.model, tmp_path / "log.csv")
    if propensity != "":  # traffic that was not explored may be trained on
        with pytest.raises(ctr.DataError, match="line 42: column 'propensity'"):
            ctr.train(tmp_path / "log.csv", {"columns.propensity": "propensity"}, label="click")


def test_bad_actions_and_candidates_are_errors(market, monkeypatch):
    ads = market.offered.head(market.ads)[["ad_id", "price"]]
    row = np.flatnonzero(market.shown == 0)[0] + 1
    with pytest.raises(ctr.DataError, match=f"row {row}: column 'ad_id': 'ad0' is not among the candidates"):
        policy_of(market.model, market.log, candidates=ads[1:])
    with pytest.raises(ctr.DataError, match="listed twice"):
        policy_of(market.model, market.log, candidates=pd.concat([ads, ads.assign(price=1.0)]))
    with pytest.raises(ctr.DataError, match="row 1: column 'price': 'dear'"):
        policy_of(market.model, market.log, candidates=ads.assign(price="dear"))
    with pytest.raises(ctr.DataError, match="row 1: column 'ad_id': the action is empty"):
        policy_of(market.model, market.log.assign(ad_id=None))
    monkeypatch.setattr(actions, "MOST_ACTIONS", 3)
    with pytest.raises(ctr.DataError, match="over 3 values"):
        policy_of(market.model, market.log)


def test_options_that_cannot_work_are_refused(market):
    with pytest.raises(ctr.SettingError, match="need the column that the model would choose"):
        evaluate_model(market.model, market.log, propensity="propensity")
    with pytest.raises(ctr.SettingError, match="does not read 'arm'"):
        evaluate_model(market.model, market.log.assign(arm=market.log.index % 2), action="arm")
    with pytest.raises(ctr.SettingError, match="`live`"):
        policy_of(market.model, market.log, live=True)
    leaky = ctr.train(market.past.head(500), {"search": False}, label="click")
    with pytest.raises(ctr.SettingError, match="reads 'propensity' as a feature"):
        policy_of(leaky, market.log, propensity="propensity")


def test_the_command_gates_on_the_verdict(market, tmp_path):
    ctr.save(market.model, tmp_path / "model.ctr")
    market.log.to_csv(tmp_path / "log.csv", index=False)
    market.log.head(120).to_csv(tmp_path / "few.csv", index=False)

    def run(log, *options):
        command = [sys.executable, "-m", "ctr", "evaluate", tmp_path / "model.ctr", tmp_path / log]
        return subprocess.run([*command, "--action", "ad_id", *options], capture_output=True, text=True)

    done = run("log.csv", "--require", "better", "--json")
    policy = json.loads(done.stdout)["policy"]
    assert (done.returncode, policy["verdict"]) == (0, "better")
    assert all(policy[name].keys() == {"value", "low", "high"} for name in ("logged", "ips", "snips", "dr"))
    assert run("log.csv", "--require", "better", "--metric", "auc").returncode == 2
    done = run("few.csv", "--require", "not-worse")
    assert (done.returncode, "No verdict" in done.stdout) == (1, True)


def test_the_report_shows_the_verdict_and_escapes_names(market):
    result = evaluate_model(market.model, market.log, action="ad_id", against=market.weak, name="<b>")
    assert "&lt;b&gt; would get more clicks than baseline" in render_html(result)


def test_the_choice_of_email_beats_a_real_randomised_test(datasets):
    if not (datasets / "hillstrom").is_dir():
        pytest.skip("there is no hillstrom set")
    train, test = (pd.read_csv(datasets / f"hillstrom/{part}.csv") for part in ("train", "test"))
    model = ctr.train(train, {"search": False}, label="visit")
    assert (
        evaluate_model(model, test.assign(p=1 / 3), action="segment", propensity="p").policy.verdict
        == "better"
    )


def test_open_bandit_is_too_small_for_a_verdict(datasets):
    settings = {"search": False, "columns.propensity": "propensity_score"}
    model = ctr.train(datasets / "open-bandit/train.csv", settings, label="click")
    assert evaluate_model(model, datasets / "open-bandit/test.csv", action="item_id").policy.verdict is None


def test_the_recipe_estimates_its_challenger(tmp_path):
    pytest.importorskip("uvicorn")
    recipe = Path(__file__).parents[2] / "pipelines/decisions/run.py"
    done = subprocess.run(
        [sys.executable, recipe, "--requests", "1500", "--out", tmp_path], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    low, high, truth = map(
        float, re.search(rb"\(([\d.]+)% to ([\d.]+)%\), true ([\d.]+)", done.stdout).groups()
    )
    assert low < truth < high
    assert len(set(re.findall(rb"served by (\w+)", done.stdout))) == 3

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import ctr
from ctr.dataset.rows import Rows
from ctr.simulate import frame
from ctr.streaming.guard import Guard, Watch
from tests.streaming.running import LIVE, SMALL, assert_same, taught


def watch(rates, usual, foreseen=None):
    """Pass rows with these click rates by a guard. Gives whether each was let through, and the reports."""
    foreseen = np.full(len(rates), usual) if foreseen is None else foreseen
    judge = SimpleNamespace(ensembles=[None], predict_rows=lambda rows: foreseen[rows.keys[:, 0]])
    label = (np.random.default_rng(0).random(len(rates)) < rates).astype(np.float32)
    rows = Rows(np.arange(len(rates))[:, None], np.empty((len(rates), 0)), label=label)
    guard, passed, reports = Guard(judge, Watch(usual), {}), np.zeros(len(rates), bool), []
    for item in [*guard.admit(rows), *guard.flush()]:
        if isinstance(item, Rows):
            passed[item.keys[:, 0]] = True
        else:
            reports.append(item.event)
    return passed, reports


def shifted(rate, odds):
    return rate * odds / (1 - rate + rate * odds)


@pytest.mark.parametrize("rate", [0.002, 0.02, 0.2, 0.94])
@pytest.mark.parametrize("rows_a_day", [5_000, 200_000])
def test_daily_swings_pass(rate, rows_a_day):
    passed, reports = watch(shifted(rate, 1.6 ** np.sin(np.arange(600_000) * 2 * np.pi / rows_a_day)), rate)
    assert (passed.all(), reports) == (True, [])


def test_slow_drift_and_short_bursts_pass():
    rates = shifted(0.2, np.geomspace(1, 0.2, 500_000))
    rates[9000:9200], rates[50_000:50_060] = 0, 1
    assert watch(rates, 0.2)[1] == []


@pytest.mark.parametrize(
    ("rate", "broken"), [(0.002, 0), (0.002, 0.02), (0.2, 0), (0.2, 0.05), (0.2, 0.8), (0.94, 0), (0.94, 1)]
)
def test_a_break_is_withheld_from_its_start_and_the_guard_recovers(rate, broken):
    unit = round(1 / min(rate, 1 - rate))  # rows for each of the rarer outcome
    rates, fault = np.full(3000 * unit, rate), slice(1003 * unit, 2003 * unit)
    rates[fault] = broken
    passed, reports = watch(rates, rate)
    assert reports == ["hold", "resume"]
    assert passed[fault].mean() < 0.03
    assert np.delete(passed, fault).mean() > 0.97


def test_a_stall_that_ends_in_a_flood_is_one_hold():
    passed, reports = watch(np.repeat([0.1, 0, 0.9, 0.1], 5000), 0.1)
    assert (reports, passed[5100:14_900].any()) == (["hold", "resume"], False)


def test_a_change_of_traffic_that_the_model_foresees_passes():
    rates = np.repeat([0.2, 0.02, 0.6], 10_000)
    assert watch(rates, 0.2, foreseen=rates)[1] == []


def test_a_broken_feed_leaves_the_last_good_model(stream, trained, log, tmp_path):
    broken, path = (
        log.assign(click=log.click.where((log.index < 2000) | (log.index >= 6000), 0)),
        tmp_path / "l.csv",
    )
    broken[:6000].to_csv(path, index=False)
    run = stream(path)
    assert "Clicks have stalled" in run.summary["holding"]
    assert_same(run.model, taught(trained, log[:2000]))
    broken.to_csv(path, index=False)
    run = stream(path)
    assert run.summary["holding"] is None
    assert_same(run.model, taught(trained, log[:2000], log[6000:]))
    assert_same(stream(path, "unguarded", guard=False).model, taught(trained, broken))


def test_an_accepted_rate_ends_the_hold_and_learns_the_withheld_rows(stream, trained, tmp_path):
    frame(replace(LIVE, rows=3000, click_rate=0.7)).to_csv(tmp_path / "log.csv", index=False)
    run = stream(tmp_path / "log.csv")
    assert run.summary["rows"] == 0
    rate = float(run.summary["holding"].split("`accept_rate=")[1].rstrip("`"))
    for _ in range(2):
        run = stream(tmp_path / "log.csv", accept_rate=rate)
        assert (run.summary["holding"], run.summary["withheld"]) == (None, 0)
        assert_same(run.model, taught(trained, tmp_path / "log.csv"))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("criteo", "click"),
        ("avazu", "click"),
        ("amazon", "ACTION"),
        ("open-bandit", "click"),
        ("ipinyou", "IsClick"),
    ],
)
def test_real_logs_pass(name, label, datasets, stream, tmp_path):
    spec = {"search": False, "members": ["ftrl"], "memory": SMALL["memory"]}
    ctr.save(ctr.train(datasets / name / "train.csv", spec, label=label, threads=1), tmp_path / "m.ctr")
    run = stream(datasets / name / "test.csv", model=tmp_path / "m.ctr")
    assert run.reports("hold") == []
    assert_same(run.model, taught(tmp_path / "m.ctr", datasets / name / "test.csv"))

"""The plan: which regime each kind of log gets, and that it is reported and saved."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctr
from ctr.training.job import Job
from ctr.training.plan import LogFacts, make_plan

DENSE = ("user", "film")
LONG_RUN = {"members": ["ffm"], "search": False, "ffm.epochs": 10}
QUICK = {"effort": "quick"}
HIGH = {"effort": "high"}


def facts(rows, columns=40, **others):
    in_memory = min(rows, 200_000)
    return LogFacts(rows, in_memory, in_memory * columns, **others)


@pytest.mark.parametrize(
    ("log", "settings", "regime", "validation"),
    [
        (facts(5), {}, "in memory", "none"),
        (facts(40_000), {}, "in memory", "folds"),
        (facts(40_000), {"search": False}, "in memory", "folds"),
        (facts(40_000, has_validation_rows=True), {}, "in memory", "given"),
        (facts(10_000), LONG_RUN, "in memory", "folds"),
        (facts(40_000), LONG_RUN, "hold-out", "held out"),
        (facts(40_000, has_validation_rows=True), LONG_RUN, "in memory", "given"),
        (facts(300_000), {}, "race", "held out"),
        (facts(300_000, has_validation_rows=True), {}, "race", "given"),
        (facts(300_000), {"search": False}, "hold-out", "held out"),
        (facts(300_000), {"members": ["gbdt"]}, "hold-out", "held out"),
        (facts(5_000_000), {}, "hold-out", "held out"),
        (facts(10_000), QUICK, "in memory", "folds"),
        (facts(40_000), QUICK, "hold-out", "held out"),
        (facts(40_000, has_validation_rows=True), QUICK, "in memory", "given"),
        (facts(5_000_000, dense_ids=DENSE), QUICK, "hold-out", "held out"),
        (facts(3_000_000), HIGH, "race", "held out"),
        (facts(5_000_000, dense_ids=DENSE), {}, "race", "held out"),
        (facts(5_000_000, is_read_once=True), {"members": ["ftrl"], "search": False}, "one pass", "held out"),
    ],
)
def test_each_kind_of_log_gets_the_regime_that_the_manual_gives_it(log, settings, regime, validation):
    plan = make_plan(log, Job.of(settings))
    assert (plan.regime, plan.validation) == (regime, validation)
    assert str(plan).startswith(regime)


def test_the_held_out_share_is_that_of_the_rows_that_are_really_held_out():
    assert "hold out 0.33%" in str(make_plan(facts(30_000_000), Job.of({})))
    one_pass = make_plan(facts(1_000_000, is_read_once=True), Job.of({"members": ["ftrl"], "search": False}))
    assert one_pass.held_out_share == 0.05


def test_what_the_user_gave_is_never_planned_over():
    small, large = facts(60_000, 10, dense_ids=DENSE), facts(5_000_000)
    assert (make_plan(small, Job.of({})).bags, make_plan(large, Job.of({})).bins) == (4, 64)
    assert make_plan(small, Job.of({})).added_members == ("fm_ids", "net")
    # Each of these is given at its default value.
    job = Job.of(ctr.Spec(bags=1, members=ctr.Spec().members, features={"bins": 16}))
    assert (make_plan(small, job).bags, make_plan(large, job).bins) == (1, 16)
    assert make_plan(small, job).added_members == ()


@given(
    st.integers(2, 10**10),
    st.integers(1, 3000),
    st.fixed_dictionaries(
        {
            "is_timed": st.booleans(),
            "has_validation_rows": st.booleans(),
            "dense_ids": st.sampled_from([(), DENSE]),
        }
    ),
    st.sampled_from([{}, {"search": False}, LONG_RUN, {"members": ["gbdt"]}, QUICK, HIGH]),
)
def test_every_plan_can_be_followed(rows, columns, others, settings):
    log, job = facts(rows, columns, **others), Job.of(settings)
    plan = make_plan(log, job)
    assert (plan.validation == "given") == log.has_validation_rows
    assert (plan.validation == "held out") == (0 < plan.held_out_share < 0.5) == (plan.scored_rows > 0)
    assert plan.search_rows <= log.sample_rows
    assert plan.regime != "in memory" or rows == log.sample_rows
    assert (plan.regime == "race") == (plan.race_heats > 0)
    assert job.settings.search or not (plan.search_rows or plan.race_heats or plan.added_members)
    assert 1 <= plan.folds <= 5
    assert len(str(plan).splitlines()) <= 3


def test_the_plan_is_printed_saved_and_given_as_json(ads, tmp_path):
    ads[0].to_csv(tmp_path / "log.csv", index=False)
    command = ["train", "log.csv", "--label", "click", "--members", "ftrl", "-o", "m.ctr", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "ctr", *command], cwd=tmp_path, capture_output=True, check=True
    )
    printed, summary = json.loads(done.stdout), ctr.load(tmp_path / "m.ctr").summary
    assert b"Plan: in memory, 4,000 rows: tune on folds, fit on all." in done.stderr
    assert (summary.plan.regime, summary.plan.rows) == (printed["plan"]["regime"], printed["plan"]["rows"])
    assert printed["schema"]["label"] == "click"
    assert [score["log_loss"] for score in printed["summary"]["scores"]] == [
        s.log_loss for s in summary.scores
    ]

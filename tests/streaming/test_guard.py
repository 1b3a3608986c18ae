"""The guard on a synthetic log with a known truth, whose labels and columns are broken in known places."""

import subprocess
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import ctr
from ctr.dataset.rows import Rows
from ctr.simulate import Simulation, frame
from ctr.streaming.guard import Guard, GuardNotes, Withheld
from tests.streaming.running import COMMAND, LIVE, SMALL, assert_same, taught

ROWS, BROKEN = 60_000, slice(15_300, 36_700)
PAST = Simulation(rows=20_000, truth=True)


@pytest.fixture(scope="module")
def judge():
    rows = frame(PAST).drop(columns="true_probability")
    return ctr.train(rows, {"members": ["ftrl"], "search": False}, label="click", threads=1)


@pytest.fixture(scope="module")
def sound():
    return frame(replace(PAST, rows=ROWS, start=20_000))


def watch(judge, rows, folder, piece=ROWS):
    """How often each row was learned, and the reports. The guard is restored after each piece."""
    model, learned, reports = judge.copy(), np.zeros(len(rows), int), []
    parsed = replace(
        Rows.concat(list(model.read(rows, labelled=True))), group=np.arange(len(rows), dtype=np.uint32)
    )
    guard = Guard(model, Withheld(folder), None, {})
    for chunk in (*parsed.chunks(piece), None):
        for item in guard.admit(chunk) if chunk else guard.flush():
            if isinstance(item, Rows):
                model.learn_rows(item)
                learned[item.group] += 1
            else:
                reports.append(item)
        notes = msgspec.convert(msgspec.to_builtins(guard.notes), GuardNotes)
        guard = Guard(model, Withheld(folder), notes, guard.state())
    return learned, reports


def with_odds(rows, odds):
    chance = expit(logit(rows.true_probability) + np.log(odds))
    return (np.random.default_rng(1).random(len(rows)) < chance).astype(int)


def changed(rows, change, where=BROKEN):
    inside = rows[where]
    return pd.concat([rows[: where.start], inside.assign(**change(inside)), rows[where.stop :]])


FAULTS = {
    "no clicks": (lambda r: {"click": 0}, "Clicks have stalled"),
    "most clicks lost": (lambda r: {"click": r.click * (r.id % 6 == 0)}, "has fallen"),
    "clicks that die away": (
        lambda r: {"click": with_odds(r, np.exp(-np.arange(len(r)) / 100))},
        "last good",
    ),
    "a flood": (lambda r: {"click": r.click | (r.id % 4 > 0)}, "has risen"),
    "shifted labels": (lambda r: {"click": np.roll(r.click, 1)}, "no longer follow"),
    "a leak": (
        lambda r: {"scroll_depth": np.where(r.click, 1.0, r.scroll_depth / 2)},
        "'scroll_depth' now gives",
    ),
    "a leak by absence": (lambda r: {"site": r.site.where(r.click == 0)}, "'site' now gives"),
    "a partial leak": (
        lambda r: {"site": r.site.where((r.click == 0) | (r.id % 4 > 0), "sold")},
        "'site' now gives",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_break_is_withheld_from_its_start_to_its_end(name, judge, sound, tmp_path):
    change, words = FAULTS[name]
    learned, reports = watch(judge, changed(sound, change), tmp_path)
    assert [report.event for report in reports] == ["hold", "resume"]
    assert words in reports[0].message
    assert learned[BROKEN].sum() < 300
    assert np.count_nonzero(np.delete(learned, BROKEN) != 1) < 600
    assert (watch(judge, changed(sound, change), tmp_path, piece=3333)[0] == learned).all()


@pytest.mark.parametrize("name", FAULTS)
def test_a_feed_that_is_broken_from_its_first_row_teaches_next_to_nothing(name, judge, sound, tmp_path):
    learned, reports = watch(judge, changed(sound[:12_000], FAULTS[name][0], slice(0, ROWS)), tmp_path)
    assert ([report.event for report in reports], learned.sum() < 300) == (["hold"], True)


@pytest.mark.parametrize(("start", "one_in"), [(15_000, 1), (15_800, 1), (16_250, 3)])
@pytest.mark.parametrize(("column", "value"), [("device", "converted"), ("position", 99)])
def test_a_hold_ends_when_the_value_that_leaked_vanishes(
    column, value, start, one_in, judge, sound, tmp_path
):
    def leak(rows):
        return {column: rows[column].mask((rows.click == 1) & (rows.id % one_in == 0), value)}

    learned, reports = watch(judge, changed(sound, leak, slice(start, 30_000)), tmp_path)
    assert [report.event for report in reports] == ["hold", "resume"]
    assert (learned[start + 300 : 29_700].sum(), learned[30_300:].min()) == (0, 1)


def test_a_column_that_the_model_needs_may_not_go_empty(judge, sound, tmp_path):
    rows = sound[:5000]
    needed = min(
        ("site", "position", "device"), key=lambda name: judge.predict(rows.assign(**{name: None})).std()
    )
    reports = watch(judge, changed(sound, lambda r: {needed: None}), tmp_path)[1]
    assert [(report.event, report.figures.get("column")) for report in reports] == [
        ("hold", needed),
        ("resume", None),
    ]


def newcomer(rows, share):
    is_new = np.random.default_rng(2).random(len(rows)) < share
    return {"site": rows.site.where(~is_new, "newcomer"), "click": with_odds(rows, np.where(is_new, 0.05, 1))}


def hours(rows):
    return pd.to_datetime(rows.timestamp).dt.hour.to_numpy()


CHANGES = {
    "daily swings": lambda r: {"click": with_odds(r, 2.5 ** np.sin(np.arange(len(r)) * 2 * np.pi / 20_000))},
    "slow drift": lambda r: {"click": with_odds(r, np.geomspace(1, 0.15, len(r)))},
    "a short burst": lambda r: {"click": r.click | (np.arange(len(r)) < 200)},
    "a new publisher": lambda r: newcomer(r, 0.8),
    "a growing publisher": lambda r: newcomer(r, np.linspace(0, 2, len(r)).clip(max=0.9)),
    "a new world": lambda r: dict(
        frame(replace(PAST, rows=len(r), start=35_300, world=1)).set_index(r.index)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_real_change_is_learned_with_no_hold(name, judge, sound, tmp_path):
    learned, reports = watch(judge, changed(sound, CHANGES[name], slice(BROKEN.start, ROWS)), tmp_path)
    assert "hold" not in [report.event for report in reports]
    assert (learned == 1).all()


@pytest.mark.parametrize("least_odds", [0.12, 0.2])
def test_clicks_that_come_back_after_a_fade_are_no_flood(least_odds, judge, tmp_path):
    odds = np.concatenate(
        [np.geomspace(1, least_odds, 100_000), np.full(40_000, least_odds), np.ones(10_000)]
    )
    rows = frame(replace(PAST, rows=len(odds), start=20_000))
    learned, reports = watch(judge, rows.assign(click=with_odds(rows, odds)), tmp_path)
    assert (reports, (learned == 1).all()) == ([], True)


def test_quiet_nights_are_learned_once_they_recur(judge, sound, tmp_path):
    is_night = (hours(sound) >= 8) & (hours(sound) < 14)
    learned, reports = watch(
        judge, sound.assign(click=with_odds(sound, np.where(is_night, 0.2, 1))), tmp_path
    )
    assert [report.event for report in reports].count("hold") <= 1
    assert (learned == 1).all()


def test_a_new_publisher_does_not_excuse_lost_clicks(judge, sound, tmp_path):
    rows = changed(changed(sound, lambda r: newcomer(r, 0.6)), FAULTS["most clicks lost"][0])
    assert watch(judge, rows, tmp_path)[0][BROKEN].sum() < 300


def test_a_stall_that_ends_in_a_flood_is_one_hold(judge, sound, tmp_path):
    learned, reports = watch(
        judge, changed(sound, lambda r: {"click": (r.index > 26_000).astype(int)}), tmp_path
    )
    assert ([report.event for report in reports], learned[BROKEN].sum() < 100) == (["hold", "resume"], True)


def test_a_broken_feed_leaves_the_last_good_model_and_its_rows_on_disk(stream, trained, log, tmp_path):
    broken, path = (
        log.assign(click=log.click.where((log.index < 2000) | (log.index >= 6000), 0)),
        tmp_path / "l.csv",
    )
    broken[:6000].to_csv(path, index=False)
    done = subprocess.run(
        [*COMMAND, trained, path, "--state", tmp_path / "state"], capture_output=True, text=True
    )
    assert (done.returncode, "Clicks have stalled" in done.stderr) == (3, True)
    first = stream(path).summary["rows"]
    assert 1950 < first < 2020
    assert_same(stream(path).model, taught(trained, broken[:first]))

    broken.to_csv(path, index=False)
    run = stream(path)
    last = first + run.summary["withheld"]
    assert (run.summary["holding"], abs(last - 6000) < 50) == (None, True)
    assert_same(run.model, taught(trained, broken[:first], broken[last:]))
    assert [stream(path, accept=1).summary[name] for name in ("rows", "withheld")] == [8000, 0]
    assert_same(stream(path, "unguarded", guard=False).model, taught(trained, broken))


def test_an_accepted_rate_ends_the_hold_and_learns_the_withheld_rows(stream, trained, tmp_path):
    frame(replace(LIVE, rows=3000, click_rate=0.7)).to_csv(tmp_path / "log.csv", index=False)
    run = stream(tmp_path / "log.csv")
    assert run.summary["rows"] < 20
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

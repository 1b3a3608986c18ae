"""Streams of rows whose conversions come late, on synthetic events with a known truth."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import CTRError, SettingError
from ctr.evaluation import replay
from ctr.simulate import Simulation, frame, write_events
from ctr.streaming import StreamSettings
from tests.conversions.logs import DAY, QUICK, TIMED, TRUTH, calibration, censored, clicks, labelled
from tests.streaming.running import COMMAND, assert_same, run, status, wait_for

# Nearly every impression is clicked, so a model of impressions is one of conversions.
PAST = Simulation(
    rows=40_000, rows_per_day=10_000, click_rate=0.99, click_delay=0, conversion_rate=0.15,
    conversion_delay=0.5 * DAY, longest_conversion_delay=2 * DAY,
)  # fmt: skip
LIVE = replace(PAST, start=PAST.rows, censored=True)
JOIN = {"window": "30m", "horizon": "2d", "positive_event": "conversion"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The files of a model that was trained on times of conversions, and of one on final labels."""
    folder = tmp_path_factory.mktemp("models")
    log = frame(PAST).drop(columns="click")
    ctr.save(ctr.train(log, TIMED, threads=1), folder / "timed.ctr")
    ctr.save(ctr.train(labelled(log), QUICK, label="sale", threads=1), folder / "plain.ctr")
    return {name: folder / f"{name}.ctr" for name in ("timed", "plain")}


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.jsonl"
    write_events(LIVE, path, threads=1)
    return path


@pytest.fixture(scope="module")
def lines(events):
    return events.read_bytes().splitlines(keepends=True)


@pytest.fixture(scope="module")
def whole(models, events, tmp_path_factory):
    """One undisturbed run on all the events."""
    return run(models["timed"], events, tmp_path_factory.mktemp("whole"), **JOIN)


@pytest.fixture
def stream(models, tmp_path):
    """Writes lines to the test's own file, and runs the test's own stream on it."""

    def start(lines, model=models["timed"], **settings):
        (tmp_path / "events.jsonl").write_bytes(b"".join(lines))
        return run(model, tmp_path / "events.jsonl", tmp_path / "state", **JOIN | settings)

    return start


def final_calibration(model):
    return calibration(model, frame(replace(PAST, start=2 * PAST.rows, rows=5000, truth=True)))


def test_every_conversion_is_learned_once_and_the_guard_has_no_objection(whole, lines):
    summary = whole.summary
    log = frame(LIVE)
    delay = pd.to_datetime(log.converted_at) - pd.to_datetime(log.timestamp)
    assert summary["rows"] + summary["pending"] == LIVE.rows
    # A conversion is learned at its row's next visit, which the latest have not had yet.
    assert 0.9 * delay.count() < summary["positives"] <= delay.count()
    assert summary["late_positives"] == pytest.approx((delay > pd.Timedelta("30m")).sum(), rel=0.15)
    assert summary["ripening"] == pytest.approx(2 * LIVE.rows_per_day, rel=0.02)
    assert summary["other_events"] == log.click.sum()
    faults = ("holding", "withheld", "bad_events", "late_clicks", "orphan_clicks")
    assert not any(summary[name] for name in faults)
    assert summary["calibration"] == pytest.approx(1, abs=0.03)
    assert final_calibration(whole.model) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["timed", "plain"])
@pytest.mark.parametrize("share", [0.15, 0.4, 1])
def test_there_is_no_bias_before_the_first_rows_are_ripe_or_after(name, share, models, stream, lines):
    result = stream(lines[: round(share * len(lines))], models[name])
    assert not result.summary["holding"]
    # Until a horizon has passed, a plain model goes by one rough curve for all devices.
    tolerance = 0.2 if name == "plain" and share < 1 else 0.1
    assert final_calibration(result.model) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("name", ["timed", "plain"])
def test_a_slice_of_slow_conversions_is_held_only_if_the_model_does_not_know_its_delay(name, tmp_path):
    def with_slow_desktops(log):
        shown, converted = pd.to_datetime(log.timestamp), pd.to_datetime(log.converted_at)
        converted = converted.mask(log.device == "desktop", converted + pd.Timedelta("24h"))
        return log.assign(timestamp=shown, converted_at=converted).drop(columns="click")

    past, live = (with_slow_desktops(frame(each)) for each in (PAST, replace(LIVE, rows=9000)))
    model = ctr.train(past, TIMED) if name == "timed" else ctr.train(labelled(past), QUICK, label="sale")
    ctr.save(model, tmp_path / "model.ctr")
    sales = censored(live).dropna(subset="converted_at")[["id", "converted_at"]]
    events = pd.concat([
        live.drop(columns="converted_at").assign(event="impression"),
        sales.rename(columns={"converted_at": "timestamp"}).assign(event="conversion"),
    ])  # fmt: skip
    events.sort_values("timestamp", kind="stable").to_parquet(tmp_path / "events.parquet")
    summary = run(tmp_path / "model.ctr", tmp_path / "events.parquet", tmp_path / "state", **JOIN).summary
    assert summary["withheld"] == 0
    assert (summary["holding"] is None) if name == "timed" else ("value of 'device'" in summary["holding"])


def test_a_short_window_alone_is_biased_and_its_message_offers_a_horizon(
    models, events, stream, lines, tmp_path
):
    unguarded = stream(lines, models["plain"], horizon=None, guard=False)
    assert final_calibration(unguarded.model) < 0.6
    settings = StreamSettings(**JOIN | {"horizon": None})
    summary = ctr.streaming.stream(models["plain"], events, tmp_path / "guarded", settings)
    assert "`horizon` counts them. " in summary.message
    assert summary.figures["holding"]


def test_the_guard_still_holds_when_conversions_stop(stream, lines):
    half = len(lines) // 2
    summary = stream(lines[:half] + [line for line in lines[half:] if b'"conversion"' not in line]).summary
    assert summary["holding"]
    assert summary["withheld"] > 0.4 * LIVE.rows


def test_batches_and_restarts_change_nothing(whole, stream, lines):
    for stop, size in ((777, 100), (30_001, 7000), (30_002, None), (len(lines), 12_345)):
        result = stream(lines[:stop], checkpoint_rows=size)
    assert_same(result.model, whole.model)
    assert result.summary | {"new_events": 0} == whole.summary | {"new_events": 0}


def test_kills_change_nothing(whole, models, events, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in JOIN.items()]
    command = [*COMMAND, models["timed"], events, "--state", tmp_path, "--checkpoint-rows=1500", *options]
    for events_read in (10_000, 45_000):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            wait_for(lambda: status(tmp_path).get("events", 0) > events_read)  # noqa: B023
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run(command, capture_output=True, check=True)
    assert_same(ctr.load(tmp_path / "model.ctr"), whole.model)


def test_the_checkpoint_before_finds_its_rows_too(whole, stream, lines):
    state = stream(lines[:70_000], checkpoint_rows=10_000).state
    (state / "checkpoint.ctr").write_bytes(b"damaged")
    assert_same(stream(lines).model, whole.model)


def test_repeated_conversions_count_once_and_strays_not_at_all(whole, stream, lines):
    def with_extras(line):
        if b'"conversion"' not in line:
            return [line]
        event = json.loads(line)
        return [line, line, json.dumps(event | {"id": -event["id"]}).encode() + b"\n"]

    summary = stream([each for line in lines for each in with_extras(line)]).summary
    assert summary["positives"] == pytest.approx(whole.summary["positives"], rel=0.005)
    assert summary["orphan_clicks"] > 0.4 * summary["positives"]


def test_absurd_times_do_not_ripen_the_rows(whole, stream, lines):
    def misdated(line):
        return json.dumps(json.loads(line) | {"timestamp": "2099-01-01T00:00:00Z"}).encode() + b"\n"

    summary = stream([misdated(line) if n % 5000 == 17 else line for n, line in enumerate(lines)]).summary
    for name in ("positives", "ripening"):
        assert summary[name] == pytest.approx(whole.summary[name], rel=0.01)


def test_events_may_have_any_names(whole, stream, lines):
    renamed = [
        line.replace(b'"impression"', b'" Visit"').replace(b'"conversion"', b'"{SALE}"') for line in lines
    ]
    assert_same(stream(renamed, row_event="visit", positive_event="{Sale}").model, whole.model)


def test_an_adopted_model_with_other_columns_corrects_the_rows_that_wait(whole, stream, lines, tmp_path):
    other = ctr.train(frame(replace(PAST, rows=20_000)).drop(columns=["click", "site"]), TIMED, threads=1)
    ctr.save(other, tmp_path / "other.ctr")
    stream(lines[:60_000])
    result = stream(lines, tmp_path / "other.ctr", adopt=True, horizon=None)
    assert result.summary["positives"] == pytest.approx(whole.summary["positives"], rel=0.005)
    assert final_calibration(result.model) == pytest.approx(1, abs=0.12)


def test_the_rows_wait_on_disk_and_leave_it_when_they_are_ripe(stream, lines):
    def sizes(stop):
        state = stream(lines[:stop], checkpoint_rows=2000).state
        return np.array([(state / name).stat().st_size for name in ("checkpoint.ctr", "ripening.sqlite")])

    early, ripe, late = (sizes(len(lines) * eighths // 8) for eighths in (2, 5, 8))
    assert ripe[1] > 1.8 * early[1]
    assert late[1] < 1.1 * ripe[1]
    with closing(sqlite3.connect(stream(lines).state / "ripening.sqlite")) as store:
        assert store.execute("SELECT min(number) FROM segments").fetchone()[0] > 0


def test_a_damaged_store_is_refused_and_a_deleted_one_costs_only_its_corrections(stream, lines, caplog):
    store = stream(lines[:40_000]).state / "ripening.sqlite"
    content = bytearray(store.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 50_000] = bytes(50_000)
    store.write_bytes(content)
    with pytest.raises(CTRError, match=r"cannot read the rows that wait .* delete it"):
        stream(lines)
    store.unlink()
    assert final_calibration(stream(lines).model) == pytest.approx(1, abs=0.12)
    assert "go uncorrected" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": "3d"}, "this stream's `horizon` is 2"),
        ({"horizon": "10m"}, "must be longer than `window`"),
        ({"window": None, "positive_event": "click"}, "`horizon` applies to joining clicks"),
        ({"positive_event": "click"}, "this stream runs with .*`positive_event='conversion'`"),
        ({"positive_event": "Impression"}, "must differ"),
    ],
)
def test_settings_that_would_change_the_labels_are_refused(settings, message, stream, lines):
    stream(lines[:100])
    with pytest.raises(SettingError, match=message):
        stream(lines[:200], **settings)


@pytest.mark.parametrize("taken", ["on the day", "a month later"])
def test_daily_files_teach_the_final_rate_whenever_they_were_taken(taken, conversion_file, tmp_path):
    log = clicks(30_000, start=20_000)
    (tmp_path / "days").mkdir()
    for day, rows in log.groupby(log.timestamp.dt.date):
        seen = censored(rows) if taken == "on the day" else rows
        seen.to_csv(tmp_path / "days" / f"{day}.csv", index=False)
    result = run(conversion_file, tmp_path / "days", tmp_path / "state")
    assert (result.summary["rows"], result.summary["holding"]) == (len(log), None)
    assert result.summary["calibration"] == pytest.approx(1, abs=0.05)
    # On the day, under half of the conversions have come, so any error in the model's delay counts in full.
    tolerance = 0.2 if taken == "on the day" else 0.1
    assert calibration(result.model, clicks(5000, 50_000, truth=True)) == pytest.approx(1, abs=tolerance)
    again = run(conversion_file, tmp_path / "days", tmp_path / "again", checkpoint_rows=3333)
    assert_same(again.model, result.model)


def test_a_replay_learns_each_conversion_only_after_it_comes(conversion_model):
    """Every row of one site converts, but a day later, which is after the log's last row."""
    log = clicks(4000, start=20_000, truth=True)
    is_odd = log.site == log.site.mode()[0]
    late = log.converted_at.mask(is_odd, log.timestamp + pd.Timedelta("24h"))
    gain = replay(conversion_model, log.assign(converted_at=late).drop(columns=TRUTH)).gain
    soon = log.converted_at.mask(is_odd, log.timestamp + pd.Timedelta("1s"))
    assert gain < 0.1 * replay(conversion_model, log.assign(converted_at=soon).drop(columns=TRUTH)).gain

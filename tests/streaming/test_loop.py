import json
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.errors import CTRError
from ctr.streaming import StreamSettings
from ctr.streaming.schedule import Schedule
from tests.streaming.running import COMMAND, SMALL, assert_same, following, status, taught, wait_for


@pytest.fixture
def csv(log, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


def files(state):
    return {
        name: (state / name).read_bytes() for name in ("model.ctr", "metrics.jsonl", "dead-letters.jsonl")
    }


def test_a_healthy_log_is_learned_as_by_learn_and_only_once(stream, trained, csv):
    expected = taught(trained, csv)
    for new_events in (8000, 0):
        run = stream(csv)
        assert (run.summary["new_events"], run.summary["rows"]) == (new_events, 8000)
        assert_same(run.model, expected)


def test_the_label_may_have_another_name(stream, trained, log, csv, tmp_path):
    log.rename(columns={"click": "y"}).to_csv(tmp_path / "renamed.csv", index=False)
    with pytest.raises(CTRError, match="see `label`"):
        stream(tmp_path / "renamed.csv")
    run = stream(tmp_path / "renamed.csv", label="y")
    assert_same(run.model, taught(trained, csv))
    assert run.model.schema.label == "click"


def test_a_window_is_a_length_of_time():
    assert StreamSettings(window="30m") == StreamSettings(window=1800)
    with pytest.raises(CTRError, match="write it like"):
        StreamSettings(window="30")


def test_rolling_metrics_are_those_of_the_predictions_on_arrival(stream, trained, log, csv):
    reports = stream(csv, report_rows=3000, delay="1w").reports("metrics")
    label, probability = log.click[3000:6000], ctr.load(trained).predict(csv)[3000:6000]
    assert [report["learned"] for report in reports] == [3000, 6000]
    loss = log_loss(label, probability)
    assert reports[1]["log_loss"] == pytest.approx(loss)
    assert reports[1]["normalized_entropy"] == pytest.approx(loss / log_loss(label, [label.mean()] * 3000))
    assert reports[1]["calibration"] == pytest.approx(probability.sum() / label.sum())


@pytest.fixture(scope="module")
def rough(events, tmp_path_factory):
    """Events with bad ones among them, and a stretch that has lost most of its clicks."""
    path, kept = tmp_path_factory.mktemp("rough") / "events.jsonl", []
    for at, line in enumerate(events.read_bytes().splitlines(keepends=True)):
        kept += [] if 2500 < at < 4500 and b'"click"' in line and at % 10 else [line]
        kept += [b"{oops\n"] * (at % 1000 == 500)
    path.write_bytes(b"".join(kept))
    return path


ROUGH = {"window": "30m", "refresh_rows": 2500, "report_rows": 700}


def test_nothing_depends_on_checkpoints_or_on_where_runs_end(stream, rough, tmp_path):
    source, text = tmp_path / "events.jsonl", rough.read_bytes().splitlines(keepends=True)
    source.write_bytes(b"".join(text))
    whole = stream(source, "whole", **ROUGH)
    events = [report["event"] for report in whole.reports("hold", "resume", "refresh")]
    assert sorted(events) == ["hold", "refresh", "refresh", "resume"]
    assert files(stream(source, "often", checkpoint_rows=611, **ROUGH).state) == files(whole.state)
    for end in (5, 1900, 3700, 4900, 7700, len(text)):
        source.write_bytes(b"".join(text[:end]))
        pieces = stream(source, "pieces", **ROUGH)
    assert files(pieces.state) == files(whole.state)


def test_kill_9_and_sigterm_change_nothing(stream, trained, rough, tmp_path):
    whole, state = stream(rough, "whole", **ROUGH), tmp_path / "broken"
    options = [f"--{name.replace('_', '-')}={value}" for name, value in ROUGH.items()]
    command = [*COMMAND, trained, rough, "--state", state, "--checkpoint-rows=300", "--threads=1", *options]

    def is_saving(name):
        return lambda: any(state.glob(f"**/.{name}.*.partial")) or status(state)["events"] > 7000

    for after, moment, number in [
        (1500, lambda: True, signal.SIGTERM),
        (3500, is_saving("checkpoint.ctr"), signal.SIGKILL),
        (6000, is_saving("draft"), signal.SIGKILL),
    ]:
        with subprocess.Popen([*command, "--follow"], stdout=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda after=after: process.poll() or status(state).get("events", 0) >= after)
                wait_for(moment)
            finally:
                process.send_signal(number)
            assert process.wait() == (0 if number == signal.SIGTERM else -number)
        ctr.load(state / "model.ctr")
    assert files(stream(rough, "broken", **ROUGH).state) == files(whole.state)
    assert not list(state.glob("**/.*"))


def test_stdin_and_sigterm_keep_all_that_was_read(trained, lines, log, tmp_path):
    command = [*COMMAND, trained, "-", "--state", tmp_path, "--json", "--report-rows=1000"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"".join(lines[:2050]))
        process.stdin.flush()
        wait_for(lambda: process.poll() or status(tmp_path).get("events") == 2050)
        process.terminate()
        printed = [json.loads(line) for line in process.stdout]
    assert (process.returncode, printed[0]["event"], printed[-1]["event"]) == (0, "metrics", "summary")
    assert_same(ctr.load(tmp_path / "model.ctr"), taught(trained, log[:2050]))
    again = subprocess.run(command, input=b"".join(lines[2050:3000]), capture_output=True, check=True)
    assert b"will be learned again" in again.stderr
    assert_same(ctr.load(tmp_path / "model.ctr"), taught(trained, log[:3000]))


def test_bad_events_are_set_aside_with_their_reasons(stream, trained, log, lines, tmp_path):
    bad = [b"not json\n", lines[0].replace(b'"click":', b'"click":7'), b'\n{"site":"\xff"}\n']
    (tmp_path / "log.jsonl").write_bytes(b"".join([*lines[:10], *bad, *lines[10:500]]))
    run = stream(tmp_path / "log.jsonl")
    letters = run.journal("dead-letters.jsonl")
    assert [letter["record"].encode(errors="surrogateescape") for letter in letters] == bad
    assert [letter["at"].split()[-1] for letter in letters] == ["11", "12", "14"]
    assert all(word in x["reason"] for word, x in zip(("JSON", "label", "UTF-8"), letters, strict=True))
    assert_same(run.model, taught(trained, log[:500]))


def test_a_second_writer_is_refused(stream, csv, tmp_path):
    with following(stream, csv, tmp_path / "state") as published:
        published(8000)
        with pytest.raises(CTRError, match="another stream is running"):
            stream(csv)


def test_a_state_folder_keeps_to_its_model_source_and_window(stream, trained, log, csv, tmp_path):
    before = stream(csv).model
    ctr.save(taught(trained, log[:10]), tmp_path / "other.ctr")
    other = log[:300].assign(price=log.price[:300] + 1)
    other.to_csv(tmp_path / "other.csv", index=False, sep=";")
    for change, message in [
        ({"model": tmp_path / "other.ctr"}, "began with another model"),
        ({"model": tmp_path / "state/model.ctr"}, "overwrites this file"),
        ({"source": tmp_path / "other.csv"}, "`new_source`"),
        ({"window": 60}, "runs without `window`"),
    ]:
        with pytest.raises(CTRError, match=message):
            stream(**{"source": csv} | change)
    assert_same(ctr.load(tmp_path / "state/model.ctr"), before)
    assert_same(stream(tmp_path / "other.csv", new_source=True).model, taught(trained, log, other))


def test_a_false_start_does_not_bind_the_folder(stream, events):
    with pytest.raises(CTRError, match="join them with `window`"):
        stream(events)
    with pytest.raises(CTRError, match=r"needs the column 'request' \(see `id`\)"):
        stream(events, window=60, id="request")
    assert stream(events, window=1800, complete=True).summary["rows"] == 8000


def test_files_that_a_stream_did_not_write_are_safe(stream, csv, tmp_path):
    (tmp_path / "model.ctr").write_text("precious")
    with pytest.raises(CTRError, match="no checkpoint"):
        stream(csv, ".")
    assert (tmp_path / "model.ctr").read_text() == "precious"


def test_a_damaged_checkpoint_falls_back_to_the_one_before(stream, trained, csv, caplog):
    state = stream(csv, checkpoint_rows=3000).state
    (state / "checkpoint.ctr").write_bytes((state / "checkpoint.ctr").read_bytes()[:-9])
    assert_same(stream(csv).model, taught(trained, csv))
    assert "from the checkpoint before" in caplog.text
    for name in ("checkpoint.ctr", "checkpoint-before.ctr"):
        (state / name).write_bytes(b"\x89CTR")
    with pytest.raises(CTRError, match=r"truncated.*new `state` folder and `start='latest'`"):
        stream(csv)


def test_checkpoints_keep_to_an_allowance(monkeypatch):
    monkeypatch.setattr("ctr.streaming.schedule._BYTES_A_SECOND", 0)
    schedule, written = Schedule(None), 0
    for _ in range(500):
        schedule.unsaved += 10_000
        if schedule.is_due(is_idle=False):
            schedule.saved(0, 150_000_000)
            written += 150_000_000
    assert 5 * 150_000_000 < written <= 250_000_000 + 200 * 5_000_000


def test_metrics_and_status_show_a_running_stream(stream, csv, tmp_path, caplog):
    caplog.set_level("INFO", "ctr")
    with following(stream, csv, tmp_path / "state", metrics_port=0, report_rows=1000) as published:
        published(8000)
        with urlopen(re.search(r"http://127.0.0.1:\d+/metrics", caplog.text)[0]) as page:
            lines = [line.split() for line in page.read().decode().splitlines() if line[0] != "#"]
    metrics, now = {name: float(value) for name, value in lines}, status(tmp_path / "state")
    assert (metrics["ctr_stream_events_total"], metrics["ctr_stream_holding"]) == (8000, 0)
    assert metrics["ctr_stream_log_loss"] == now["latest"]["log_loss"]
    assert metrics["ctr_stream_lag_seconds"] == pytest.approx(now["lag_seconds"], abs=600)
    assert now["position"] == {str(csv): {"line": 8002, "offset": csv.stat().st_size}}
    alerts = (Path(__file__).parents[2] / "pipelines/streaming/alerts.yml").read_text()
    joining = {"ctr_stream_click_lag_seconds", "ctr_stream_overflow_impressions_total"}
    assert set(re.findall(r"ctr_stream_\w+", alerts)) - joining <= set(metrics)


@pytest.mark.parametrize(
    "settings", [{"id": "request"}, {"guard": False, "accept_rate": 0.1}, {"refresh_rows": 5}, {"window": 0}]
)
def test_inapplicable_settings_are_refused(settings):
    with pytest.raises(CTRError):
        StreamSettings(**settings)


def test_half_life_is_the_models_own_setting(stream, trained, log, csv):
    expected = ctr.load(trained)
    expected.ensembles[0].settings = replace(expected.settings, half_life=2000)
    expected.learn(log)
    run = stream(csv, half_life=2000)
    assert_same(run.model, expected)
    assert not np.array_equal(run.model.predict(log[:9]), taught(trained, log).predict(log[:9]))


def test_weights_reach_the_model_unless_they_are_absurd(stream, log, tmp_path):
    weighted = log.assign(w=1 + log.id % 3)
    spec = SMALL | {"members": ["ftrl"], "columns.weight": "w"}
    spec = {name: value for name, value in spec.items() if not name.endswith(".trees")}
    ctr.save(ctr.train(weighted[:2000], spec, label="click", threads=1), tmp_path / "w.ctr")
    later = weighted[2000:3000]
    shown = later.drop(columns="click").assign(event="Impression")
    clicks = later[later.click == 1][["id", "timestamp"]].assign(event="CLICK")
    table = shown.merge(clicks, how="outer").sort_values(["id", "event"]).convert_dtypes()
    table.to_csv(tmp_path / "events.csv", index=False)
    run = stream(tmp_path / "events.csv", model=tmp_path / "w.ctr", window=60, complete=True)
    assert_same(run.model, taught(tmp_path / "w.ctr", later))

    # One absurd weight would overflow the learners, and again at every restart.
    later.assign(w=[1e30, *later.w[1:]]).to_csv(tmp_path / "rows.csv", index=False)
    run = stream(tmp_path / "rows.csv", "rows", model=tmp_path / "w.ctr")
    assert "weight" in run.journal("dead-letters.jsonl")[0]["reason"]
    assert_same(run.model, taught(tmp_path / "w.ctr", later[1:]))

"""Streams that serve rows on arrival, and the servers that follow them."""

import re
import subprocess
import sys
import time
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import SettingError
from ctr.evaluation import replay
from ctr.features.activity import shown_width
from ctr.model.ensemble import Ensemble
from ctr.model.fresh_counts import FILE_NAME, FreshCounts
from ctr.model.model import Model
from ctr.model.stacker import sigmoid
from tests.online.news import KEYS, SHOWN, as_events, news
from tests.streaming.running import COMMAND, assert_same, following, run, status, wait_for

WINDOW = {"window": "2m", "refresh_rows": 0}


def lines_of(frame):
    return frame.to_json(orient="records", lines=True).encode().splitlines(keepends=True)


def shown_table(model):
    return model.ensembles[0].encoder.activity.shown


def assert_counted_once(model, first_file, rows):
    expected = ctr.load(first_file)
    expected.learn(rows)
    for name, array in shown_table(expected).state().items():
        np.testing.assert_array_equal(shown_table(model).state()[name], array)


@pytest.fixture
def served(monkeypatch):
    """The rows that any model in this process serves, with their features."""
    parts = []
    serve, predict_while_learning = Model.serve, Ensemble.predict_while_learning

    def recorded(*arguments, **options):
        parts.append(serve(*arguments, **options))
        return parts[-1]

    def recorded_while_learning(ensemble, rows, *arguments):
        logits = predict_while_learning(ensemble, rows, *arguments)
        parts.append(replace(rows, served=sigmoid(logits)))
        return logits

    monkeypatch.setattr(Model, "serve", recorded)
    monkeypatch.setattr(Ensemble, "predict_while_learning", recorded_while_learning)
    return parts


def features(parts):
    return np.vstack([np.hstack([rows.activity, rows.served[:, None]]) for rows in parts if rows])


def test_a_stream_that_stops_anywhere_serves_what_a_replay_does(either_file, future, served, tmp_path):
    replayed = replay(ctr.load(either_file), future, delay="5m")
    expected = features(served)
    served.clear()
    source = tmp_path / "log.jsonl"
    lines = lines_of(future)
    for end in (1000, 3000, len(lines)):
        source.write_bytes(b"".join(lines[:end]))
        result = run(either_file, source, tmp_path / "state", delay="5m", guard=False, refresh_rows=0)
        # The last slate is served at the end of each run, and again by the next.
        if end < len(lines) and result.model.schema.slate:
            served.pop()
    np.testing.assert_array_equal(features(served), expected)
    assert result.summary["log_loss"] == pytest.approx(replayed.online.log_loss, rel=1e-6)


@pytest.mark.parametrize("joins", [False, True])
def test_a_killed_stream_counts_each_impression_once(either_file, future, tmp_path, joins):
    lines = lines_of(as_events(future) if joins else future)
    if joins:  # some are delivered twice
        lines = [line for at, line in enumerate(lines) for _ in range(1 + (at % 50 == 0))]
    source = tmp_path / "log.jsonl"
    source.write_bytes(b"".join(lines))
    settings = {"window": "2m", "complete": True} if joins else {"delay": "5m"}
    whole = run(either_file, source, tmp_path / "whole", refresh_rows=2500, **settings)
    assert_counted_once(whole.model, either_file, future)

    flags = ["--window", "2m", "--complete"] if joins else ["--delay", "5m"]
    state = tmp_path / "killed"
    command = [*COMMAND, either_file, source, "--state", state, *flags, "--refresh-rows", "2500"]
    with subprocess.Popen([*command, "--checkpoint-rows", "333"], stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: status(state).get("events", 0) > 4000)
        process.kill()
    assert status(state)["events"] < len(lines)
    resumed = run(either_file, source, state, refresh_rows=2500, checkpoint_rows=101, **settings)
    assert_same(resumed.model, whole.model)
    assert resumed.reports("refresh", "metrics") == whole.reports("refresh", "metrics")


def test_a_model_is_not_blamed_for_underrating_articles_that_have_since_aged(tmp_path, caplog):
    log = news(12_000)
    ctr.save(ctr.train(log[:17_500], label="click"), tmp_path / "first.ctr")
    log[17_500:].to_csv(tmp_path / "log.csv", index=False)
    result = run(
        tmp_path / "first.ctr", tmp_path / "log.csv", tmp_path / "state", delay="2m", checkpoint_rows=2500
    )
    assert result.summary["holding"] is None
    assert "not published" not in caplog.text


def test_the_training_rows_in_a_feed_are_not_counted_again(model_file, log, future, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b"".join(lines_of(as_events(log[-len(future) - 2000 :]))))
    result = run(model_file, tmp_path / "log.jsonl", tmp_path / "state", complete=True, **WINDOW)
    assert_counted_once(result.model, model_file, future)


@pytest.mark.parametrize("settings", [WINDOW, {"delay": "5m"}])
def test_an_adopted_model_counts_what_waited(model_file, slate_file, future, tmp_path, settings):
    lines = lines_of(as_events(future) if "window" in settings else future)
    source = tmp_path / "log.jsonl"
    source.write_bytes(b"".join(lines[:300]))
    run(model_file, source, tmp_path / "state", **settings)
    source.write_bytes(b"".join(lines))
    result = run(slate_file, source, tmp_path / "state", adopt=True, **settings)
    assert_counted_once(result.model, slate_file, future)


def test_a_server_has_the_counts_before_any_window_closes(model_file, future, tmp_path, served):
    events = lines_of(as_events(future[:500]))
    source = tmp_path / "events.jsonl"
    source.write_bytes(events[0])
    state = tmp_path / "state"
    settings = {"window": "1d", "refresh_rows": 0}
    run(model_file, source, state, **settings)
    published = (state / "model.ctr").read_bytes()
    request = future[500 : 500 + SHOWN]
    body = {
        "context": request[["time", "user"]].iloc[0].to_dict(),
        "candidates": request[["article", "price"]].to_dict("records"),
    }
    expected = ctr.load(model_file).predict(future[: 500 + SHOWN], live=True)[-SHOWN:]

    command = [sys.executable, "-m", "ctr", "serve", state / "model.ctr", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if "Compiling" not in line)
            url = re.search(r"http://127\.0\.0\.1:\d+", said)[0]

            def has_the_counts():
                time.sleep(0.1)
                answer = httpx.post(f"{url}/rank", json=body, trust_env=False, timeout=60)
                return np.allclose(answer.json()["probabilities"], expected, 1e-6)

            assert not has_the_counts()
            with following(
                lambda source, **more: run(model_file, source, state, **more), source, state, **settings
            ):
                source.write_bytes(b"".join(events))
                wait_for(has_the_counts, 60)
        finally:
            process.kill()
    assert (state / "model.ctr").read_bytes() == published
    assert (state / FILE_NAME).stat().st_size < len(published) / 10

    # The impression gets in the stream the features that it had over HTTP.
    source.write_bytes(b"".join([*events, *lines_of(as_events(request))]))
    run(model_file, source, state, **settings)
    http = ctr.load(model_file)
    (before,) = http.with_context(http.read(future[: 500 + SHOWN]), live=True)
    columns = slice(shown_width(len(KEYS)))
    np.testing.assert_array_equal(features(served)[-SHOWN:, columns], before.activity[-SHOWN:, columns])


def test_counts_that_are_damaged_or_for_another_model_are_passed_over(model_file, future, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b"".join(lines_of(as_events(future[:500]))))
    state = tmp_path / "state"
    run(model_file, tmp_path / "log.jsonl", state, window="1d", compact=True, checkpoint_rows=100)

    def last_shown(model):
        FreshCounts(model.ensembles[0].encoder.activity, state / "model.ctr").refresh()
        return model.last_shown

    latest = pd.Timestamp(future.time.iloc[499]).timestamp()
    assert last_shown(ctr.load(state / "model.ctr")) == last_shown(ctr.load(state / "compact.ctr")) == latest
    other = ctr.load(model_file)
    other.learn(future[:SHOWN])
    assert last_shown(other) < latest
    (state / FILE_NAME).write_bytes((state / FILE_NAME).read_bytes()[:-9])
    assert last_shown(ctr.load(state / "model.ctr")) < latest


def test_the_reported_loss_allows_for_the_delay(model_file, future, tmp_path):
    future.to_csv(tmp_path / "log.csv", index=False)
    prompt, never = (
        run(model_file, tmp_path / "log.csv", tmp_path / delay, delay=delay, guard=False).summary["log_loss"]
        for delay in ("1m", "1w")
    )
    live = ctr.evaluate(future.click, ctr.load(model_file).predict(future, live=True)).log_loss
    assert prompt < never == pytest.approx(live, rel=1e-6)


def test_a_delay_needs_labelled_rows_with_times(past, tmp_path):
    with pytest.raises(SettingError, match="`delay` is for labelled rows"):
        ctr.streaming.StreamSettings(delay="1m", window="1m")
    model = ctr.train(past.drop(columns="time"), {"members": ["ftrl"], "search": False}, label="click")
    ctr.save(model, tmp_path / "m.ctr")
    past.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(SettingError, match="time column"):
        run(tmp_path / "m.ctr", tmp_path / "log.csv", tmp_path / "state", delay="1m")


def test_a_slate_past_the_limit_does_not_stop_a_stream(slate_file, future, tmp_path, caplog):
    huge = pd.concat([future, future]).assign(request="unknown", time=future.time.iloc[0])[:10_005]
    pd.concat([huge, future[SHOWN:500]]).to_csv(tmp_path / "log.csv", index=False)
    assert run(slate_file, tmp_path / "log.csv", tmp_path / "state", guard=False).summary["rows"] == 10_500
    assert "each is taken alone" in caplog.text

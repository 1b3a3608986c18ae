"""No row is learned twice: after training, a hand-over, a rollback or a start in a new folder."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import CTRError
from ctr.simulate import frame
from ctr.streaming import rollback
from ctr.streaming.versions import Versions
from tests.streaming.running import COMMAND, LIVE, SMALL, assert_same, following, status, taught, wait_for

LINEAR = {"members": ["ftrl"], "search": False, "memory": "64MB"}


def saved(rows, path, spec=LINEAR):
    ctr.save(ctr.train(rows, spec, label="click", threads=1), path)
    return path


def written(rows, path):
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def long():
    return frame(replace(LIVE, rows=33_000, drift=0))


@pytest.mark.parametrize("dropped", [[], ["timestamp"], ["timestamp", "all but two"]])
@pytest.mark.parametrize("batch", [None, 777])
def test_training_rows_are_skipped(dropped, batch, long, stream, tmp_path):
    rows = long[["click", "site", "device"]] if len(dropped) == 2 else long.drop(columns=dropped)
    model = saved(rows[:30_000], tmp_path / "m.ctr")
    run = stream(written(rows, tmp_path / "log.csv"), model=model, checkpoint_rows=batch)
    assert (run.summary["skipped"], len(run.reports("skip"))) == (30_000, 1)
    assert_same(run.model, taught(model, rows[30_000:]))


def test_training_rows_are_skipped_in_any_order_and_place(long, stream, tmp_path):
    model = saved(long[2000:30_000].sample(frac=1, random_state=0), tmp_path / "m.ctr")
    summary = stream(written(long, tmp_path / "log.csv"), model=model).summary
    assert summary["skipped"] == pytest.approx(28_000, abs=20)


def test_other_rows_of_the_same_days_are_not_skipped(long, stream, tmp_path):
    run = stream(written(long[1::2], tmp_path / "log.csv"), model=saved(long[::2], tmp_path / "m.ctr"))
    assert run.summary["skipped"] == 0


def test_a_published_model_knows_the_rows_that_it_streamed(stream, trained, log, tmp_path):
    first = shutil.copy(stream(written(log[:5000], tmp_path / "a.csv")).state / "model.ctr", tmp_path)
    assert_same(stream(written(log, tmp_path / "b.csv"), "new", model=first).model, taught(trained, log))


def test_a_stream_may_begin_at_the_end_or_at_a_time(stream, trained, log, tmp_path):
    assert stream(written(log[:5000], tmp_path / "a.csv"), start="latest").summary["rows"] == 0
    assert_same(stream(written(log, tmp_path / "a.csv"), start="latest").model, taught(trained, log[5000:]))
    start = log.timestamp[6000]
    run = stream(tmp_path / "a.csv", "timed", start=str(start))
    assert_same(run.model, taught(trained, log[log.timestamp >= start]))
    with pytest.raises(CTRError, match="earliest, latest or a time"):
        stream(tmp_path / "a.csv", start="yesterday")


@pytest.mark.parametrize("ignored", [[], ["site"]])
def test_a_retrained_model_takes_over_the_position_and_the_open_windows(
    ignored, stream, log, events, tmp_path
):
    lines, path = events.read_bytes().splitlines(keepends=True), tmp_path / "e.jsonl"
    path.write_bytes(b"".join(lines[:5000]))
    closed = stream(path, window=7200).summary["rows"]
    model = saved(log[:closed], tmp_path / "new.ctr", SMALL | {"columns.ignore": ignored})
    path.write_bytes(b"".join(lines))
    for _ in range(2):
        run = stream(path, model=model, window=7200, adopt=True, complete=True)
        assert_same(run.model, taught(model, log[closed:]))
    assert len(run.reports("adopt")) == 1


def test_waiting_rows_are_not_learned_again_by_a_model_that_reads_more_columns(stream, log, tmp_path):
    path, narrow = (
        tmp_path / "log.csv",
        saved(log[:1000], tmp_path / "old.ctr", SMALL | {"columns.ignore": ["site"]}),
    )
    stream(written(log[:3500], path), model=narrow)
    model = saved(log[:3500], tmp_path / "new.ctr", SMALL)
    assert_same(stream(written(log, path), model=model, adopt=True).model, taught(model, log[3500:]))


def test_a_rollback_is_served_at_once_and_lasts(stream, trained, log, tmp_path):
    path, state = tmp_path / "log.csv", tmp_path / "state"
    for end in (2000, 4000, 6000):
        stream(written(log[:end], path))
    listed = subprocess.run(
        [*COMMAND[:-1], "rollback", state, "--list"], capture_output=True, text=True
    ).stdout
    assert listed.splitlines()[-1].split()[-2:] == ["6,000", "served"]
    assert [rollback(state).rows, rollback(state).rows] == [4000, 2000]
    assert_same(ctr.load(state / "model.ctr"), taught(trained, log[:2000]))
    assert_same(stream(path).model, taught(trained, log[:2000]))
    (state / "checkpoint.ctr").write_bytes(b"damaged")
    assert_same(stream(written(log, path)).model, taught(trained, log[:2000], log[6000:]))
    assert rollback(state).rows == 2000
    with pytest.raises(CTRError, match="no version 99"):
        rollback(state, 99)


def test_a_running_stream_takes_up_a_rollback(stream, trained, log, lines, tmp_path):
    path, state = tmp_path / "log.jsonl", tmp_path / "state"
    path.write_bytes(b"".join(lines[:3000]))
    with following(stream, path, state) as published:
        published(3000)
        rollback(state, 1)
        wait_for(lambda: not (state / "rollback.ctr").exists())
        with path.open("ab") as file:
            file.write(b"".join(lines[3000:5000]))
        published(5000)
    assert_same(ctr.load(state / "model.ctr"), taught(trained, log[3000:5000]))
    assert status(state)["version"] == Versions(state).current().number


def test_few_versions_are_kept_and_some_are_old(tmp_path):
    rows = pd.DataFrame({"click": np.arange(8) % 2, "site": "a"})
    model, versions = ctr.train(rows, LINEAR, label="click"), Versions(tmp_path)
    for number in range(150):
        versions.publish(model, number, with_compact=False)
    assert [version.number for version in versions.all()] == [96, 128, 136, 144, 148, 149, 150]

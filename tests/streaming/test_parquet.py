import json
import os
import shutil
from threading import Event

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctr
from ctr.errors import CTRError
from ctr.model import store
from ctr.streaming import StreamSettings
from ctr.streaming import stream as run_stream
from ctr.streaming.sources import parquet
from tests.released.test_released import EXPECTED, LEARNING, V1
from tests.streaming.running import assert_same, load_with_attachment, taught


def stop_early(trained, source, state, **settings):
    """Stop at the first report, in the middle of the source. Returns how many events were read."""
    stop = Event()
    settings = StreamSettings(checkpoint_rows=130, report_rows=200, guard=False, lateness=0, **settings)
    summary = run_stream(trained, source, state, settings, threads=1, report=lambda _: stop.set(), stop=stop)
    return summary.figures["events"]


@pytest.mark.parametrize("group", [7, 130, 5000])
@pytest.mark.parametrize("name", ["log.parquet", "renamed.parquet", "no-extension"])
def test_a_file_is_resumed_in_its_middle(name, group, stream, trained, log, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    log[:900].to_parquet(logs / "log.parquet", row_group_size=group)
    assert 0 < stop_early(trained, logs, tmp_path / "state") < 900
    (logs / "log.parquet").rename(logs / name)
    assert_same(stream(logs).model, taught(trained, log[:900]))


def test_a_file_is_known_by_its_rows(stream, trained, log, tmp_path):
    log[:300].to_parquet(tmp_path / "1.parquet")
    stream(tmp_path / "*.parquet")
    log[:300].to_parquet(tmp_path / "2.parquet", compression="gzip", row_group_size=11)
    log[:200].to_parquet(tmp_path / "3.parquet")
    log[:500].to_parquet(tmp_path / "4.parquet")
    log[500:800].to_parquet(tmp_path / "5.parquet")
    log[:0].to_parquet(tmp_path / "6.parquet")
    assert_same(stream(tmp_path / "*.parquet").model, taught(trained, log[:800]))


def test_a_replaced_or_damaged_file_stops_the_stream(stream, log, tmp_path):
    log[:300].to_parquet(path := tmp_path / "log.parquet")
    stream(path)
    log[300:600].to_parquet(path)
    with pytest.raises(CTRError, match="truncated or replaced since its first 300"):
        stream(path)
    os.truncate(path, 1000)
    with pytest.raises(CTRError, match=r"log\.parquet: it cannot be read as Parquet"):
        stream(path)


def test_bad_rows_are_set_aside(stream, trained, log, tmp_path):
    rows = log[:400].copy()
    rows.loc[[4, 250], "click"] = 7
    rows.to_parquet(path := tmp_path / "log.parquet", row_group_size=100)
    run = stream(path)
    letters = run.journal("dead-letters.jsonl")
    assert [letter["at"] for letter in letters] == [f"{path}, row 5", f"{path}, row 251"]
    assert "the label '7'" in letters[0]["reason"]
    assert [json.loads(letter["record"])["id"] for letter in letters] == rows.id[[4, 250]].tolist()
    assert_same(run.model, taught(trained, rows.drop([4, 250])))


def test_an_absent_column_is_missing_values(stream, trained, log, tmp_path, caplog):
    log[:300].drop(columns=["site", "price"]).to_parquet(path := tmp_path / "log.parquet")
    assert_same(stream(path).model, taught(trained, log[:300].assign(site=None, price=None)))
    assert "taken as missing values" in caplog.text


def test_clicks_are_joined_as_from_json(stream, trained, events, tmp_path):
    lines = events.read_text().splitlines(keepends=True)[:3000]
    (tmp_path / "events.jsonl").write_text("".join(lines))
    records = [json.loads(line) for line in lines]
    names = dict.fromkeys(name for record in records for name in record)
    table = pa.table({name: [record.get(name) for record in records] for name in names})
    pq.write_table(table, path := tmp_path / "events.parquet", row_group_size=700)
    assert stop_early(trained, path, tmp_path / "state", window=1800) < 3000
    ours, expected = stream(path, window=1800), stream(tmp_path / "events.jsonl", "other", window=1800)
    assert ours.summary["clicks"] == expected.summary["clicks"] > 0
    assert_same(ours.model, expected.model)


def test_only_a_few_rows_are_written_as_json(stream, log, tmp_path, monkeypatch):
    counts = []
    json_lines = parquet._json_lines
    monkeypatch.setattr(parquet, "_json_lines", lambda batch: counts.append(len(batch)) or json_lines(batch))
    log[:4000].to_parquet(tmp_path / "log.parquet")
    assert stream(tmp_path / "log.parquet").summary["rows"] == 4000
    assert sum(counts) < 200


@pytest.mark.usefixtures("learning_as_released")
@pytest.mark.parametrize("layout", ["renamed", "in the middle", "both"])
def test_a_checkpoint_of_the_first_release_is_resumed(layout, tmp_path):
    """Its mark is after the 300 rows of 1.parquet: the middle of a file that goes on with 2.parquet's."""
    expected, logs = EXPECTED[V1]["streams"]["parquet"], shutil.copytree(V1 / "parts", tmp_path / "parts")
    state = shutil.copytree(V1 / "parquet", tmp_path / "state")
    if layout != "renamed":
        pq.write_table(pq.read_table(logs), logs / "1.parquet", row_group_size=170)
        (logs / "2.parquet").unlink()
    if layout != "in the middle":
        (logs / "1.parquet").rename(logs / "3.parquet")
    model, saved = load_with_attachment(state / "checkpoint.ctr")
    (mark,) = saved.notes["source"]["position"].values()
    saved.notes["source"] |= {"name": str(logs), "position": {str(logs / "1.parquet"): mark}}
    store.save(model, state / "checkpoint.ctr", saved)
    for new_events in (300, 0):
        settings = StreamSettings(**expected["settings"])
        summary = run_stream(V1 / "down-sampled.ctr", logs, state, settings, threads=1)
        assert (summary.figures["new_events"], summary.figures["rows"]) == (new_events, expected["rows"])
        shutil.copy(min(logs.iterdir()), logs / "copy.parquet")
    scores = ctr.load(state / "model.ctr").predict(V1 / "ads.csv")[:50]
    np.testing.assert_allclose(scores, expected["scores"], rtol=LEARNING)

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.streaming.joiner import Events, Joiner
from tests.streaming.running import assert_same, taught

WINDOW = 100


def shown(id, time):
    return id, time, False


def click(id, time):
    return id, time, True


def join(events, cuts=(), flush=True, max_pending=10**6, lateness=0, ads=None):
    """The (id, label) pairs emitted, and the counts. The joiner is restored at each cut.

    An event may end with its partition. `ads` gives each event's ad, which otherwise follows from its id.
    """
    table = np.array([(*event, 0)[:4] for event in events], float)
    table = np.column_stack((table, table[:, 0] if ads is None else ads))
    joiner, out = Joiner(WINDOW, lateness, max_pending, {}), []
    for piece in np.split(table, sorted(cuts)):
        rows = Rows(piece[:, [0, 4]].astype(np.uint32, order="C"), np.empty((len(piece), 0), np.float32))
        ids, partitions = piece[:, 0].astype(np.uint64), piece[:, 3].astype(int)
        arrived = Events(ids, piece[:, 1].copy(), piece[:, 2] > 0, rows, partitions)
        out.append(joiner.join(arrived, serve=lambda rows: rows))
        joiner = Joiner(WINDOW, lateness, max_pending, {k: v.copy() for k, v in joiner.state().items()})
    out.append(joiner.flush() if flush else None)
    emitted = [
        pair
        for rows in filter(None, out)
        for pair in zip(rows.keys[:, 0].tolist(), rows.label.tolist(), strict=True)
    ]
    return emitted, {name: count for name, count in joiner.counts.items() if count}


def with_clicks(impressions, lag=0):
    """Every third is clicked a second later. The clicks arrive `lag` seconds behind."""
    clicks = [click(id, time + 1) for id, time, _ in impressions if id % 3 == 0]
    return sorted([*impressions, *clicks], key=lambda event: event[1] + lag * event[2])


def traffic(start, stop, per_second=1):
    return [shown(10**6 + at, at / per_second) for at in range(start * per_second, stop * per_second)]


def test_a_window_closes_when_both_feeds_have_passed_it():
    events = [shown(1, 0), shown(2, 0), click(1, 1)]
    assert join([*events, *with_clicks(traffic(1, 100))], flush=False, lateness=1000)[0] == []
    assert join([*events, *traffic(1, 900)], flush=False, lateness=1000)[0] == []
    assert join([*events, *with_clicks(traffic(1, 130))], flush=False, lateness=1000)[0][:2] == [
        (1, 1),
        (2, 0),
    ]


def test_lateness_closes_windows_without_the_clicks():
    assert 1000 < len(join(traffic(0, 3000), flush=False, lateness=1000)[0]) + 1000 < 2900


@pytest.mark.parametrize("lag", [-500, 500])
def test_either_feed_may_lag(lag):
    emitted, counts = join(with_clicks(traffic(0, 4000), lag), range(0, 5000, 700), lateness=1000)
    assert emitted == [(id, id % 3 == 0) for id, _, _ in traffic(0, 4000)]
    assert set(counts) == {"impressions", "clicks"}


def test_windows_wait_for_the_slowest_partition():
    events = [(*event, event[0] % 2) for event in with_clicks(traffic(0, 3000))]
    events.sort(key=lambda event: event[1] + 500 * (event[3] and event[1] > 50))
    assert sorted(join(events, lateness=1000)[0]) == [(id, id % 3 == 0) for id, _, _ in traffic(0, 3000)]


def test_odd_events_are_counted():
    emitted, counts = join([
        click(1, 1), shown(1, 0),  # before its impression
        shown(2, 0), click(2, 1), click(2, 2), shown(2, 3),  # each twice
        shown(3, 0), click(3, 101),  # too late by its time
        shown(4, 0), click(5, 5), *with_clicks(traffic(5, 180)), click(4, 50),  # too late by its arrival
        shown(6, 10),
    ])  # fmt: skip
    assert emitted[:4] == [(1, 1), (2, 1), (3, 0), (4, 0)]
    assert len(emitted) == 4 + 175
    assert counts == {
        "impressions": 181, "clicks": 65, "duplicate_impressions": 1, "duplicate_clicks": 1,
        "late_impressions": 1, "late_clicks": 2, "orphan_clicks": 1,
    }  # fmt: skip


def test_different_ads_that_share_an_id_are_both_left_out():
    emitted, counts = join([shown(1, 0), shown(1, 0), shown(2, 0), click(1, 5)], ads=[7, 8, 7, 0])
    assert (emitted, counts["ambiguous_impressions"]) == ([(2, 0)], 2)


@pytest.mark.parametrize("time", [4e9, -4e9, 149])
@pytest.mark.parametrize("first", [False, True])
def test_one_absurd_time_neither_flushes_nor_blocks_the_window(time, first):
    before = [shown(1, 0), *traffic(0, 50, 30)]
    before.insert(0 if first else len(before), shown(2, time))
    emitted, counts = join([*before, *traffic(50, 99, 30), click(1, 99), *traffic(99, 400, 30)], flush=False)
    assert (1, 1) in emitted
    assert counts["pending"] < 101 * 30 + 1500


def test_a_burst_from_a_broken_clock_does_not_flush_the_window():
    burst = [shown(at, 4e9) for at in range(10, 300)]
    emitted, counts = join([shown(1, 0), *traffic(0, 50, 30), *burst, click(1, 50), *traffic(50, 300, 30)])
    assert (emitted[0], counts["misdated_impressions"]) == ((1, 1), 290)


def test_the_clock_comes_back_after_a_long_burst():
    burst = [shown(at, 4e9) for at in range(10, 2000)]
    events = [
        *traffic(0, 10),
        *burst,
        *traffic(10, 2000),
        shown(1, 2000),
        click(1, 2001),
        *traffic(2001, 6000),
    ]
    assert (1, 1) in join(events, flush=False)[0]


def test_a_full_joiner_turns_impressions_away_and_keeps_its_windows_open():
    emitted, counts = join([shown(1, 0), *traffic(0, 90), click(1, 90)], max_pending=20)
    assert (emitted[0], len(emitted), counts["overflow_impressions"]) == ((1, 1), 20, 71)


def test_memory_follows_the_window_and_not_the_stream():
    joiner = Joiner(WINDOW, 0, 10**6, {})
    for start in range(0, 50_000, 500):
        ids = np.arange(start, start + 500, dtype=np.uint64)
        rows = Rows(np.ones((500, 1), np.uint32), np.empty((500, 0), np.float32))
        joiner.join(Events(ids, ids.astype(float), ids % 5 == 0, rows), serve=lambda rows: rows)
    assert len(joiner.state()["id"]) < 2.5 * WINDOW


@given(st.lists(st.tuples(st.integers(0, 30), st.none() | st.integers(-5, 150)), min_size=1, max_size=300))
def test_labels_match_a_plain_join(gaps_and_delays):
    times = np.cumsum([gap for gap, _ in gaps_and_delays]).tolist()
    delays = [delay for _, delay in gaps_and_delays]
    events = [shown(id, time) for id, time in enumerate(times)]
    events += [click(id, times[id] + delay) for id, delay in enumerate(delays) if delay is not None]
    expected = [(id, delay is not None and delay <= WINDOW) for id, delay in enumerate(delays)]
    assert join(sorted(events, key=lambda event: event[1]))[0] == expected


@given(st.integers(0, 10**6), st.lists(st.integers(0, 3000), max_size=8), st.integers(1, 400))
def test_any_events_give_the_same_in_any_batches_and_are_all_accounted_for(seed, cuts, most):
    random = np.random.default_rng(seed)
    times = np.arange(3000) + random.choice([0, 0, 0, 0, 0, 40, -150, 1e9], 3000)
    events = np.column_stack(
        [np.arange(3000) + random.integers(0, 50, 3000), times, random.random(3000) < 0.3]
    )
    emitted, counts = join(events, max_pending=most)
    assert join(events, cuts, max_pending=most) == (emitted, counts)
    left_out = sum(count for name, count in counts.items() if name.endswith("_impressions"))
    assert len(emitted) + left_out == counts["impressions"]


def test_joined_events_teach_what_the_joined_log_does(stream, trained, log, events):
    table = pd.read_json(events, lines=True)
    seen, clicked = (table[table.event == kind].set_index("id").timestamp for kind in ("impression", "click"))
    in_time = ((clicked - seen).dt.total_seconds() <= 900).to_numpy()
    run = stream(events, window=900, complete=True)
    assert run.summary["late_clicks"] + run.summary["orphan_clicks"] == len(clicked) - in_time.sum() > 0
    assert_same(run.model, taught(trained, log.assign(click=in_time.astype(int))))


def test_events_that_cannot_be_joined_are_dead_letters(stream, events, tmp_path):
    first = json.loads(events.read_bytes().partition(b"\n")[0])
    changes = [{}, {"event": "view"}, {"timestamp": "soon"}, {"id": None}, {"timestamp": None}]
    (tmp_path / "e.jsonl").write_text("".join(json.dumps(first | change) + "\n" for change in changes))
    run = stream(tmp_path / "e.jsonl", window=60, complete=True)
    reasons = [letter["reason"] for letter in run.journal("dead-letters.jsonl")]
    words = ("'view' is neither", "'soon' is not a time", "id is empty", "time is empty")
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))
    assert run.summary["rows"] == 1


def test_a_backlog_of_old_events_does_not_empty_the_window():
    backlog = [shown(at, -5000) for at in range(10, 1200)]
    emitted, _ = join([shown(1, 0), *traffic(0, 50, 100), *backlog, click(1, 50), *traffic(50, 300, 30)])
    assert emitted[0] == (1, 1)


def test_a_log_that_is_still_being_written_keeps_its_windows_open(stream, events, tmp_path):
    lines, path = events.read_bytes().splitlines(keepends=True), tmp_path / "e.jsonl"
    path.write_bytes(b"".join(lines[:5000]))
    summary = stream(path, window=1800).summary
    assert summary["rows"] + summary["pending"] == summary["impressions"] > summary["rows"]
    path.write_bytes(b"".join(lines))
    assert_same(
        stream(path, window=1800, complete=True).model,
        stream(events, "whole", window=1800, complete=True).model,
    )


def test_two_ads_in_a_request_need_a_key_of_two_columns(stream, events, tmp_path):
    records = [json.loads(line) for line in events.read_text().splitlines()]
    lines = (
        json.dumps(record | {"id": record["id"] // 2, "slot": record["id"] % 2}) + "\n" for record in records
    )
    (tmp_path / "e.jsonl").write_text("".join(lines))
    with pytest.raises(DataError, match="share their 'id' with a different one"):
        stream(tmp_path / "e.jsonl", window=1800)
    assert_same(
        stream(tmp_path / "e.jsonl", window=1800, id="id,slot").model,
        stream(events, "one", window=1800).model,
    )

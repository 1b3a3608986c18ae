"""The queue that puts events in order of time, on synthetic times."""

import numpy as np
import pytest

from ctr.dataset.rows import Rows
from ctr.streaming.event_order import EventOrder, new_order_state

HOUR = 3600
TIMES = np.sort(np.random.default_rng(0).uniform(0, 30 * HOUR, 12_000))


def passed(times, piece=1000, first_wait=0):
    """The places of the events in the order that they leave, and how many waited to the end."""
    rows = Rows(
        np.arange(len(times), dtype=np.uint32)[:, None], np.empty((len(times), 0), np.float32), time=times
    )
    state, places = new_order_state(first_wait), []
    for chunk in rows.chunks(piece):
        queue = EventOrder(Rows, 3 * HOUR, state)
        places += [each.keys[:, 0] for each in queue.admit(chunk)]
        state = queue.state()
    waiting = len(queue)
    return np.concatenate([*places, *(each.keys[:, 0] for each in queue.drain())]), waiting


def by_server(seed, servers=2):
    """Each hour's events, those of one server after those of another."""
    server = np.random.default_rng(seed).integers(servers, size=len(TIMES))
    return TIMES[np.lexsort((server, TIMES // HOUR))]


def with_strays(times, seed):
    random = np.random.default_rng(seed)
    times = np.where(random.random(len(times)) < 0.02, random.choice([0, 4e9, np.nan], len(times)), times)
    times[5000:5100] = 4e9
    return times


@pytest.mark.parametrize(
    "times", [TIMES, TIMES // HOUR * HOUR, with_strays(TIMES, 0)], ids=["fine", "hours", "strays"]
)
def test_a_feed_in_order_never_waits(times):
    places, waiting = passed(times)
    assert (places.tolist(), waiting) == (list(range(len(times))), 0)


@pytest.mark.parametrize("servers", [2, 5])
def test_overlapping_files_are_merged_once_the_overlap_has_shown(servers):
    times = by_server(1, servers)
    merged = times[passed(times)[0]]
    assert np.array_equal(merged[1000:], TIMES[1000:])
    assert np.array_equal(times[passed(times, first_wait=3 * HOUR)[0]], TIMES)


def test_the_wait_ends_when_the_feed_stays_in_order():
    assert passed(np.concatenate([by_server(2)[TIMES < 5 * HOUR], TIMES[TIMES >= 5 * HOUR]]))[1] == 0


def test_only_so_many_events_wait(monkeypatch):
    monkeypatch.setattr("ctr.streaming.event_order._BLOCKS_OF_A_ROUND", 10)
    assert passed(np.zeros(5000), first_wait=HOUR)[1] <= 620


@pytest.mark.parametrize("seed", range(4))
def test_each_event_leaves_once_and_in_one_order_whatever_the_batches(seed, monkeypatch):
    monkeypatch.setattr("ctr.streaming.event_order._BLOCKS_OF_A_ROUND", 10 ** (seed + 1))
    times = with_strays(by_server(seed), seed)
    times[9000:] = np.random.default_rng(seed).permutation(times[9000:])
    whole, _ = passed(times, len(times))
    assert sorted(whole.tolist()) == list(range(len(times)))
    assert np.array_equal(passed(times, 17 + 100 * seed)[0], whole)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.errors import ModelFileError
from ctr.features.counters import NEVER, Additions, Counters

HALF_LIVES = np.array([10.0, 1000.0])


def rows(ids, times, values=None):
    ids = np.array(ids, np.uint32).reshape(-1, 1) * np.uint32(0x9E3779B1)
    values = np.ones(len(ids)) if values is None else values
    return Additions(ids, np.array(times, np.int32), np.array(values, np.float32).reshape(-1, 1))


def table(size=1000):
    return Counters.empty([size], 1, HALF_LIVES)


def in_turn(counters, added):
    return counters.read(added.ids, added.time, added)


events = st.lists(
    st.tuples(st.integers(1, 4), st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=60
)


@given(events)
def test_a_row_reads_the_decayed_sum_over_earlier_instants(events):
    ids, gaps, values = map(np.array, zip(*events, strict=True))
    times = np.cumsum(gaps // 3 * gaps)
    read = in_turn(table(), rows(ids, times, values))
    for row, now in enumerate(times):
        earlier = times < now
        own = earlier & (ids == ids[row])
        last = times[earlier].max(initial=0)
        sums = [(values[own] * 0.5 ** ((last - times[own]) / life)).sum() for life in HALF_LIVES]
        np.testing.assert_allclose(read.sums[row, 0, 0], sums, rtol=1e-5)
        np.testing.assert_equal(read.staleness[row], now - last if earlier.any() else np.nan)
        since = now - times[own][[0, -1]] if own.any() else [np.nan] * 2
        np.testing.assert_array_equal([read.since_first[row, 0], read.since_last[row, 0]], since)


@given(events, st.integers(0, 60))
def test_batches_change_nothing_even_out_of_order(events, cut):
    ids, times, values = map(np.array, zip(*events, strict=True))
    whole, halves = table(), table()
    expected = in_turn(whole, rows(ids, times, values)).sums
    parts = [in_turn(halves, rows(ids[part], times[part], values[part])).sums for part in np.s_[:cut, cut:]]
    np.testing.assert_array_equal(np.concatenate(parts), expected)
    np.testing.assert_array_equal(halves.sums, whole.sums)


def test_the_rows_of_a_late_request_do_not_see_each_other():
    read = in_turn(table(), rows([1, 1, 1, 1], [100, 50, 50, 50]))
    assert (read.sums[2:] == read.sums[2]).all()
    assert read.sums[3, 0, 0, 1] <= 1


@pytest.mark.parametrize("wrong_times", [[500], [10**9], [-(10**6)], [10**9, 10**9 + 1]])
def test_a_wrong_clock_does_not_stop_later_counts(wrong_times):
    times = [0, *wrong_times, *range(1, 401)]
    last = in_turn(table(), rows([1] * len(times), times))
    expected = (0.5 ** (np.arange(399) / 10)).sum()
    assert last.sums[-1, 0, 0, 0] == pytest.approx(expected, rel=0.01)
    assert last.staleness[-1] == 1


@pytest.mark.parametrize("strays", [[40], [10**8], [5, 6, 7, 8]])
def test_late_rows_and_a_lone_future_one_leave_the_clock_alone(strays):
    counters = table()
    counters.add(rows([1] * 100 + [2] * len(strays), [*range(100), *strays]))
    asked = rows([1], [102])
    read = counters.read(asked.ids, asked.time)
    assert (read.staleness[0], read.since_last[0, 0], counters.latest) == (3, 3, 99)


def test_a_full_table_keeps_the_latest_ids():
    counters = table(64)
    ids = np.arange(1, 5001)
    counters.add(rows(ids, ids))
    asked = rows(ids, np.full(len(ids), 6000))
    known = ~np.isnan(counters.read(asked.ids, asked.time).since_last[:, 0])
    assert known[-8:].all()
    assert not known[:4000].any()


def test_missing_ids_and_times_count_for_nothing():
    counters = table()
    counters.add(rows([0, 1], [5, NEVER]))
    assert not counters.ids.any()


def test_damaged_buckets_are_refused():
    state = table().state()
    with pytest.raises(ModelFileError, match="impossible"):
        Counters(state | {"starts": np.array([0, 0])}, 1, 1, HALF_LIVES)
    with pytest.raises(ModelFileError, match="'ids'"):
        Counters(state | {"starts": np.array([0, 10**6])}, 1, 1, HALF_LIVES)

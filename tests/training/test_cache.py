import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctr.dataset.rows import FIELD, KEY, NUMBER, Items, Rows, offsets_of
from ctr.training.cache import RowCache

SIZE = 3000


def numbered_rows(timed, ragged):
    """Each row's key is its number, and so is each of its items."""
    number = np.arange(SIZE)
    lengths = number % 4
    keys = np.repeat(number, lengths).astype(KEY)
    items = Items(offsets_of(lengths), np.zeros(len(keys), FIELD), keys, np.ones(len(keys), NUMBER))
    return Rows(
        number.astype(KEY)[:, None],
        np.empty((SIZE, 0), NUMBER),
        items if ragged else None,
        label=(number < SIZE // 2).astype(NUMBER),
        time=1.7e9 + number * 7 % 5 if timed else None,
    )


def read_back(rows, memory, chunk, threads):
    with RowCache(memory, 200, 0, threads) as cache:
        sample = cache.fill(rows.chunks(chunk))
        assert sum(map(len, cache.unordered())) == cache.rows == SIZE
        return sample, Rows.concat(list(cache.chunks(cache.bounds(sample.time, np.inf))))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
@settings(max_examples=6)
@given(memory=st.integers(30_000, 300_000), chunk=st.integers(20, SIZE), threads=st.integers(1, 3))
def test_rows_come_back_whole_and_in_one_order_from_memory_or_disk(timed, ragged, memory, chunk, threads):
    rows = numbered_rows(timed, ragged)
    sample, back = read_back(rows, memory, chunk, threads)
    expected_sample, expected = read_back(rows, 10**9, SIZE, 1)
    order = back.keys[:, 0].astype(int)
    assert np.array_equal(order, expected.keys[:, 0])
    assert np.array_equal(sample.keys, expected_sample.keys)
    assert sorted(order) == list(range(SIZE))
    assert np.array_equal(back.label, rows.label[order])
    assert not ragged or np.array_equal(back.items.key, np.repeat(order, order % 4))
    assert not timed or (np.diff(rows.time[order]) >= 0).all()
    # The rows are sorted by label, yet both the sample and the end of the order are a fair mix.
    assert 0.35 < sample.label.mean() < 0.65
    assert 0.35 < back.label[-200:].mean() < 0.65

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctr.dataset.base import Cursor
from ctr.dataset.order import ranked
from ctr.dataset.rows import FIELD, KEY, NUMBER, Items, Rows, offsets_of
from ctr.dataset.stored import Budget, StoredDataset

SIZE = 3000


def numbered_rows(timed, ragged):
    """Return rows in which the key, and the key of every item, is the row's number."""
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


def stored(rows, memory, chunk=SIZE, threads=1):
    rows = ranked(rows, np.random.default_rng(0).random(SIZE))
    return StoredDataset.build(rows.chunks(chunk), Budget(memory, 200, threads))


def read_back(rows, memory, chunk, threads):
    data = stored(rows, memory, chunk, threads)
    assert sum(data.map(len)) == data.size == SIZE
    return data.sample, Rows.concat(list(data.chunks()))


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


@settings(max_examples=10)
@given(share=st.floats(0.05, 0.95))
def test_a_split_parts_the_rows_at_a_rank(share):
    data = stored(numbered_rows(timed=False, ragged=True), 40_000, 100)
    before, after = data.split(share)
    early, late = (Rows.concat(list(part.chunks())) for part in (before, after))
    assert (len(early), len(late)) == (before.size, after.size) == (sum(before.map(len)), SIZE - len(early))
    assert early.ranks.max() < share <= late.ranks.min()


def test_reordering_keeps_rows_of_equal_rank_in_one_chunk():
    data = stored(numbered_rows(timed=False, ragged=True), 40_000, 100)
    chunks = list(data.reordered(lambda rows: replace(rows, rank=rows.keys[:, 0] % 50.0)).chunks())
    assert len(chunks) > 5
    assert sum(len(np.unique(rows.ranks)) for rows in chunks) == 50
    assert sorted(Rows.concat(chunks).keys[:, 0]) == list(range(SIZE))


@given(st.lists(st.floats(-0.1, 1.1), max_size=8))
def test_a_cursor_gives_each_row_once_and_none_early(ranks):
    rows = stored(numbered_rows(timed=False, ragged=False), 10**9).sample
    cursor = Cursor(rows.chunks(30))
    read = []
    for at, rank in enumerate(ranks):
        read += [rank for part in cursor.before(rank) for rank in part.ranks]
        assert read == rows.ranks[rows.ranks < max(ranks[: at + 1])].tolist()

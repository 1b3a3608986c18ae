from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.dataset.rows import KEY, NUMBER
from ctr.features.ids import Ids, IdTable
from ctr.features.merging import HistoryChange, add_history, merge_counts
from ctr.features.probing import Mode

shards = st.lists(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5), st.booleans())), min_size=1, max_size=4
)


def ids_of(rows):
    return Ids.dense(np.array([row[:2] for row in rows], KEY).reshape(-1, 2))


def counted(rows, size=200):
    table = IdTable.empty(np.array([size, size]), history=True)
    table.count(ids_of(rows))
    return table


def read(table, rows):
    return table.look_up(ids_of(rows), Mode.FROZEN, None, None, 1)[1].tolist()


@given(shards)
def test_counts_and_history_merge_exactly(shards):
    table, rows = counted([]), [row for shard in shards for row in shard]
    for shard in shards:
        merge_counts(table, counted(shard))
    for shard in shards:
        change = HistoryChange(table)
        change.add(ids_of(shard), np.array([row[2] for row in shard], NUMBER), np.full(len(shard), 2, NUMBER))
        add_history(table, *change.sparse())
    seen = Counter((column, row[column]) for row in rows for column in (0, 1))
    clicks = Counter((column, row[column]) for row in rows for column in (0, 1) if row[2])
    cells = [(column, row[column]) for row in rows for column in (0, 1)]
    assert read(table, rows) == [[seen[cell], 2 * seen[cell], 2 * clicks[cell]] for cell in cells]


def test_a_full_table_keeps_the_commoner_ids():
    rare, common = [(key, 0) for key in range(100, 200)], [(key, 0) for key in range(10)]
    table = counted(rare, size=1)
    merge_counts(table, counted(common * 3, size=1))
    merge_counts(table, counted([(key, 0) for key in range(300, 400)], size=1))
    assert [count for count, *_ in read(table, common)[::2]] == [3] * 10


def test_history_still_grows_where_float32_cannot_count_single_rows():
    rows = [(1, 1)] * 100
    table = counted(rows)
    for weight in (2**25 / 100, 1):
        change = HistoryChange(table)
        change.add(ids_of(rows), np.zeros(100, NUMBER), np.full(100, weight, NUMBER))
        before = read(table, rows)[0][1]
        add_history(table, *change.sparse())
    assert read(table, rows)[0][1] == pytest.approx(before + 100, abs=2)

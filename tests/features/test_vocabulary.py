from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.dataset.rows import KEY, NUMBER
from ctr.features.vocabulary import NO_SLOT, Ids, Vocabulary

shards = st.lists(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5), st.booleans())), min_size=1, max_size=4
)


def ids_of(keys):
    return Ids.dense(np.array(keys, KEY).reshape(-1, 1))


def of_keys(keys, size, label=0, weight=1):
    vocabulary = Vocabulary.empty(np.array([size]), has_sums=True, min_count=2)
    ones = np.ones(len(keys), NUMBER)
    vocabulary.update(ids_of(keys), ones * NUMBER(label), ones * NUMBER(weight))
    return vocabulary


@given(shards, st.booleans())
def test_shards_merge_exactly(shards, counted_first):
    def pairs(rows):
        return Ids.dense(np.array([row[:2] for row in rows], KEY).reshape(-1, 2))

    whole = Vocabulary.empty(np.array([200, 200]), has_sums=True, min_count=2)
    rows = [row for shard in shards for row in shard]
    parts = [whole.blank() for _ in shards]
    for part, shard in zip(parts, shards, strict=True):
        part.update(pairs(shard), np.array([row[2] for row in shard], NUMBER), np.full(len(shard), 2, NUMBER))
        whole.merge(part.state())
    if counted_first:
        whole.reset(counted=True)
        for part in parts:
            whole.merge(part.state(), counted=True)
    seen = Counter((column, row[column]) for row in rows for column in (0, 1))
    clicks = Counter((column, row[column]) for row in rows for column in (0, 1) if row[2])
    cells = [(column, row[column]) for row in rows for column in (0, 1)]
    assert whole.look_up(pairs(rows))[1].tolist() == [[seen[c], 2 * seen[c], 2 * clicks[c]] for c in cells]


def test_a_full_table_keeps_the_common_ids():
    random = np.random.default_rng(0)
    common, rare = random.integers(1, 51, 50_000), random.integers(99, 2**32, 50_000)
    keys = np.where(random.random(50_000) < 0.2, common, rare)
    _, statistics = of_keys(keys, 400).look_up(ids_of(range(1, 51)))
    assert (statistics[:, 0] > 0.8 * np.bincount(keys[keys <= 50])[1:]).all()


def test_merging_into_a_full_table_keeps_the_commoner_ids():
    vocabulary = of_keys(range(100, 200), size=1)
    for keys in ([*range(10)] * 3, range(300, 400)):
        vocabulary.merge(of_keys(keys, size=1).state())
    assert vocabulary.look_up(ids_of(range(10)))[1][:, 0].tolist() == [3] * 10


def test_a_common_ids_rate_follows_its_later_rows_alike_by_row_and_by_shard():
    """Past the precision of float32: 3 million rows at a rate of 0.05, then 9 million at 0.25."""
    by_row, by_shard = of_keys([], 4), of_keys([], 4)
    ids = ids_of(np.ones(500_000))
    weight = np.ones(500_000, NUMBER)
    for every in [20] * 6 + [4] * 18:
        label = (np.arange(500_000) % every == 0).astype(NUMBER)
        shard = by_shard.blank()
        by_row.update(ids, label, weight)
        shard.update(ids, label, weight)
        by_shard.merge(shard.state())
    for vocabulary in (by_row, by_shard):
        ((_, seen, clicks),) = vocabulary.look_up(ids_of([1]))[1]
        assert clicks / seen == pytest.approx(0.25, abs=0.002)


def test_the_rarest_ids_give_up_their_slots():
    vocabulary = of_keys(np.repeat(np.arange(1, 33), np.arange(2, 34)), 400)
    vocabulary.assign_slots(32, 32)
    assert sorted(vocabulary.reclaim()) == [30, 31]
    for kept in (vocabulary, vocabulary.without_rare(10)):
        assert kept.look_up(ids_of([1, 2, 3, 32]))[0].tolist() == [NO_SLOT, NO_SLOT, 29, 0]


def test_with_too_few_slots_ids_must_be_as_common_as_the_chosen_ones_to_earn_one():
    keys = np.repeat(np.arange(1, 33), np.arange(2, 34))
    vocabulary = of_keys(keys, 400)
    vocabulary.pin(2, least_count=2)
    vocabulary.assign_slots(10, 12)
    vocabulary.reset(counted=False)
    assert vocabulary.look_up(ids_of([32, 31, 30]))[0].tolist() == [0, 1, NO_SLOT]
    vocabulary.update(ids_of(keys), *np.ones((2, len(keys)), NUMBER))
    assert (vocabulary.look_up(ids_of(range(1, 33)))[0] != NO_SLOT).tolist() == [False] * 22 + [True] * 10


@given(st.lists(st.integers(1, 60), max_size=200))
def test_a_screened_table_counts_every_id_that_comes_twice(keys):
    vocabulary = Vocabulary.empty(np.array([4000]), has_sums=False, min_count=2)
    vocabulary.screen(True)
    vocabulary.assign_slots(0, 60)
    vocabulary.update(ids_of(keys), *np.ones((2, len(keys)), NUMBER))
    counts = np.bincount(keys, minlength=61)[1:]
    every_id = ids_of(range(1, 61))
    assert vocabulary.counts_of(every_id).tolist() == np.where(counts > 1, counts, 0).tolist()
    assert (vocabulary.look_up(every_id)[0] != NO_SLOT).tolist() == (counts > 1).tolist()


def test_few_of_the_ids_that_come_once_get_into_a_screened_table():
    keys = np.random.default_rng(0).integers(1, 2**32, 100_000)
    vocabulary = Vocabulary.empty(np.array([20_000]), has_sums=False, min_count=2)
    vocabulary.screen(True)
    vocabulary.update(ids_of(keys), *np.ones((2, len(keys)), NUMBER))
    assert np.count_nonzero(vocabulary.counts_of(ids_of(keys))) < len(keys) / 64

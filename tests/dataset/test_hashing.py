from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from ctr.dataset.hashing import row_hashes, run_hashes
from ctr.dataset.rows import Items, Rows


def row(keys=(1, 2), numbers=(0.5, 0.0), items=((0, 7, 1.0), (1, 8, 2.0)), time=1.7e9):
    columns = (np.array([item[at] for item in items], kind) for at, kind in enumerate(("i4", "u4", "f4")))
    ragged = Items(np.array([0, len(items)]), *columns)
    return Rows(np.array([keys], "u4"), np.array([numbers], "f4"), ragged, time=np.array([time]))


def test_the_hash_is_a_stored_format():
    assert row_hashes(row()).tolist() == [6038667478830639582]


def test_every_feature_changes_the_hash():
    rows = [row(), row(keys=(2, 1)), row(numbers=(0, 0.5)), row(numbers=(-0.5, 0)), row(items=())]
    rows += [row(numbers=(0.5, odd)) for odd in (np.nan, np.inf, -np.inf)]
    rows += [row(items=((0, 7, 1), last)) for last in ((0, 8, 2), (1, 9, 2), (1, 8, 3), (0, 7, 1))]
    rows += [row(time=1.7e9 + 1e-3), row(time=np.nan), row(time=0.0), row(time=-1.0)]
    assert len(set(row_hashes(Rows.concat(rows)))) == len(rows)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (row(), row(numbers=(0.5, -0.0))),
        (row(numbers=(np.nan, 1)), row(numbers=(-np.nan, 1))),
        (row(), row(items=((1, 8, 2), (0, 7, 1)))),
        (row(), row(time=np.nextafter(1.7e9, 0))),
        (row(time=np.nan), replace(row(), time=None)),
        (row(), replace(row(), label=np.ones(1, "f4"), weight=np.full(1, 3, "f4"))),
    ],
)
def test_equivalent_rows_have_the_same_hash(one, other):
    assert row_hashes(one) == row_hashes(other)


def test_hashes_of_a_grid_are_distinct_and_uniform():
    grid = np.indices((60, 60, 60)).reshape(3, -1).T
    hashes = row_hashes(Rows(grid[:, :2].astype("u4", "C"), grid[:, 2:].astype("f4", "C")))
    assert len(np.unique(hashes)) == len(grid)
    assert stats.kstest(hashes / 2.0**64, "uniform").pvalue > 1e-3


def test_runs_have_the_hashes_of_a_slow_reference():
    random = np.random.default_rng(0)
    hashes = random.integers(2**64, size=3, dtype=np.uint64)[random.choice(3, 400, p=[0.8, 0.1, 0.1])]
    expected = []
    for run in np.lib.stride_tricks.sliding_window_view(hashes, 16):
        if np.count_nonzero(run[1:] != run[:-1]) >= 5:
            total = sum(int(one) * 0x9E3779B97F4A7C15**age for age, one in enumerate(run[::-1]))
            mixed = total * 0x94D049BB133111EB % 2**64
            expected.append(mixed ^ mixed >> 32)
    assert 50 < len(expected) < 350
    assert run_hashes(hashes, 16, 5).tolist() == expected
    assert len(run_hashes(hashes[:15], 16, 0)) == 0

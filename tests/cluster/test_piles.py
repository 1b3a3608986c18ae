import pickle

import numpy as np

from ctr.cluster.piles import Piles, load
from ctr.dataset.rows import KEY, NUMBER, Rows


def test_a_spill_travels_with_its_rows_and_removes_its_file():
    keys = np.arange(100, dtype=KEY)[:, None]
    rows, piles = Rows(keys, np.empty((100, 0), NUMBER), rank=-np.arange(100.0)), Piles()
    piles.deal(rows.chunks(7), lambda rows: 2 * (rows.keys[:, 0].astype(int) % 2))
    assert piles.sizes() == {0: 50, 2: 50}
    path, moved = piles.take(2).path, pickle.loads(pickle.dumps(piles.take(2)))
    del piles
    assert not path.exists()
    assert load(moved).keys[:, 0].tolist() == list(range(99, 0, -2))

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.features.slates import MOST_SLATE_ROWS, Comparisons
from ctr.schema import Column, Schema

SCHEMA = Schema((Column("price", "number"), Column("page", "ignore")), "click", slate="page")


def compared(slates, prices):
    numbers = np.array(prices, np.float32).reshape(-1, 1)
    rows = Rows(np.empty((len(numbers), 0), np.uint32), numbers, request=np.array(slates, np.uint32))
    return Comparisons(SCHEMA, ["price"], ()).of(rows)


prices = st.sampled_from([np.nan, -3.0, 0.0, 0.5, 2.0, 1e30])


@given(st.lists(st.tuples(st.integers(1, 4), prices), min_size=1, max_size=30))
def test_comparisons_equal_those_of_pandas(rows):
    frame = pd.DataFrame(rows, columns=["page", "price"])
    frame["log"] = np.sign(frame.price) * np.log1p(frame.price.abs())
    pages = frame.groupby("page")
    expected = [
        pages.price.transform("size"),
        (pages.price.rank() - 0.5) / pages.price.transform("count"),
        frame.log - pages.log.transform("mean"),
        frame.log - pages.log.transform("max"),
    ]
    found = compared(frame.page, frame.price)
    np.testing.assert_allclose(found, np.column_stack(expected), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(compared(frame.page[::-1], frame.price[::-1]), found[::-1])


def test_a_row_with_no_slate_is_alone_and_infinity_stays_finite():
    found = compared([0, 0, 7, 7], [1, 2, np.inf, -np.inf])
    assert found[:, 0].tolist() == [1, 1, 2, 2]
    assert np.isfinite(found).all()


def test_a_slate_past_the_limit_is_refused():
    with pytest.raises(DataError, match="at most 10,000 rows"):
        compared([1] * (MOST_SLATE_ROWS + 1), [1] * (MOST_SLATE_ROWS + 1))

"""A few rows take short cuts through pandas and Arrow, and must read as they do among many."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ctr.readers import open_source
from ctr.readers.formats.columnar import InMemoryTable
from ctr.readers.values.python_values import cell_text, cell_texts
from tests.readers.reading import assert_same, infer, read

VALUES = {
    "int64": [0, -7, 2**62 + 1],
    "uint64": [0, 7, 2**64 - 1],
    "int8": [0, -7, 127],
    "float64": [-0.0, 0.1 + 0.2, 7.0, 1e16, np.inf, np.nan],
    "float32": [0.1, 7.0, 1e-7, np.nan],
    "bool": [True, False],
    "Int64": [2**62 + 1, None],
    "Float32": [0.1, None],
    "boolean": [True, None],
    "str": [" a ", "007", "1,234", "", None],
    "string": ["café", "7.0", None],
    "category": ["a", "b", None],
    "object": ["a", 7, 0.5, None, np.nan, Decimal("1.50"), b"x", ["a", 1]],
    "datetime64[us]": ["2024-03-13 10:00", None],
    "timedelta64[s]": [90, None],
    "period[M]": ["2024-03", None],
}


def random_frame(random, rows):
    def column(dtype):
        return pd.Series(
            [VALUES[dtype][at] for at in random.integers(len(VALUES[dtype]), size=rows)], dtype=dtype
        )

    return pd.DataFrame({f"c{at}": column(dtype) for at, dtype in enumerate(random.choice(list(VALUES), 12))})


def first_table(data):
    part = InMemoryTable(data)
    return next(part.pieces(part.header())).parse().table


@pytest.mark.parametrize("seed", range(30))
def test_a_short_frame_has_the_keys_and_numbers_that_its_rows_have_in_a_long_one(seed):
    random = np.random.default_rng(seed)
    frame, rows = random_frame(random, 600), random.choice([1, 3, 100])
    short, long = first_table(frame[:rows]), first_table(frame)
    columns = random.permutation(12)
    np.testing.assert_array_equal(short.keys(columns), long.keys(columns)[:rows])
    for ours, theirs in zip(short.numbers(columns)[:3], long.numbers(columns)[:3], strict=True):
        np.testing.assert_array_equal(ours, theirs[:rows], strict=True)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize(
    "convert", [pd.DataFrame.copy, pa.Table.from_pandas, lambda frame: frame.to_dict("records")]
)
def test_a_few_rows_read_as_they_do_in_a_file(log, write, convert, rows):
    schema = infer(log)
    assert_same(read(convert(log[:rows]), schema), read(write(log[:rows].to_csv(index=False)), schema))


def test_a_column_that_is_not_read_may_hold_what_python_cannot(log):
    far_dates = pd.arrays.ArrowExtensionArray(pa.array([2**30] * 3, pa.date32()))
    schema = infer(log)
    assert_same(read(log[:3].assign(unused=far_dates), schema), read(log[:3], schema))


def test_many_values_are_written_as_each_is_alone():
    values = [value for values in VALUES.values() for value in values] + [np.float32(0.1), np.str_("a")]
    assert cell_texts(values) == list(map(cell_text, values))


def test_inference_writes_out_only_a_sample_of_a_frame_with_long_lists():
    frame = pd.DataFrame({"click": [0, 1] * 500, "items": [list(range(90_000))] * 1000})
    assert open_source(frame)._sample(has_totals=False, needs_places=False).rows < 100

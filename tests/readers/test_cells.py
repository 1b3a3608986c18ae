import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.errors import DataError
from ctr.readers import labels_of
from ctr.readers.values.cells import COMMA, TEXT, Cells
from tests.readers.reading import keys_of


def reference_key(text):
    data, full = text.encode(), 2**64 - 1
    state = len(data) * 0x9E3779B97F4A7C15 & full
    for at in range(0, len(data), 8):
        state ^= int.from_bytes(data[at : at + 8], "little")
        for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            state = state * multiplier & full
            state ^= state >> 32
    return max(state >> 32, 1)


def test_keys_never_change():
    assert keys_of("7", "68fd1e64", "café", "a longer value than one word") == [
        912808246,
        4257009457,
        3666976822,
        734686301,
    ]


@given(st.lists(st.text("0123456789abcxyz_-é", min_size=1, max_size=30), min_size=1))
def test_keys_match_the_reference_padded_or_not(texts):
    assert keys_of(*texts) == keys_of(*(f" {text}\t" for text in texts)) == [*map(reference_key, texts)]


def test_keys_collide_no_more_than_chance():
    count = 300_000
    for spelling in ("{}", "{:08x}", "user-{:012d}"):
        collisions = count - len(set(keys_of(*map(spelling.format, range(count)))))
        assert collisions < 25  # 10.5 are expected


@pytest.mark.parametrize(
    "spellings", [("7", "7.0", " 7.000 "), ("-12", "-12.0"), ("true", "True", "TRUE"), ("false", "False")]
)
def test_spellings_of_one_value_share_a_key(spellings):
    assert set(keys_of(*spellings)) == {reference_key(spellings[0])}


def test_ids_that_look_like_numbers_stay_distinct():
    ids = "00123456 123456 12345e67 12345E67 1000009418151094273 1000009418151094274 18446744073709551615"
    texts = [*ids.split(), "1.1", "1.10", "v1.0", "v1", "70", "7", "none"]
    assert len(set(keys_of(*texts)) - {0}) == len(texts)


def test_missing_values():
    cells = Cells.of(["", " ", "NA", "n/a", "NaN", "null", "NULL", "None", "<NA>", "#N/A", "NaT", "\\N"])
    assert not cells.keys().any()
    assert np.isnan(cells.numbers().double).all()
    assert not cells.numbers().form.any()


@given(st.lists(st.integers(-(10**15), 10**15) | st.integers(-(10**8), 10**8), min_size=1))
def test_whole_numbers_are_exact(values):
    assert Cells.of([*map(str, values)]).numbers().double[:, 0].tolist() == values


@given(
    st.floats(allow_nan=False, min_value=-1e308, max_value=1e308),
    st.sampled_from(["{!r}", "{:.3f}", "{:+E}"]),
)
def test_fractions_match_python(value, spelling):
    text = spelling.format(value)
    for cells in (Cells.of([text]), Cells.of([text.replace(".", ",")], decimal=COMMA)):
        assert math.isclose(cells.numbers().double[0, 0], float(text), rel_tol=1e-15, abs_tol=1e-320)


def test_other_spellings_of_numbers():
    texts = ["1,234,567.5", "1\xa0234", "-inf", "Infinity", ".5", "5.", "007", "1e999"]
    assert Cells.of(texts).numbers().double[:, 0].tolist() == [
        1234567.5,
        1234,
        -np.inf,
        np.inf,
        0.5,
        5,
        7,
        np.inf,
    ]


@pytest.mark.parametrize(
    "text", ["-", "+", ".", "1e", "1e+", "1.2.3", "12,34", "0x1F", "3abc", "--1", "1 2", "1:"]
)
def test_text_is_no_number(text):
    assert Cells.of([text]).numbers().form[0, 0] == TEXT


@given(st.lists(st.text(st.characters(codec="utf-8"))))
def test_cells_give_back_their_text(texts):
    assert Cells.of(texts).texts() == texts


def test_label_spellings():
    assert labels_of(["1", "+1", "1.0", "TRUE", "Yes", True, 1]).tolist() == [1] * 7
    assert labels_of(["0", "-1", "0.0", "false", "NO", False, -1.0]).tolist() == [0] * 7
    for wrong in (2, 0.5, None, "", "maybe", np.nan):
        with pytest.raises(DataError, match="row 2: the label"):
            labels_of([1, wrong])

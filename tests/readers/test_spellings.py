"""Numbers, words and lists as people write them: each gives its known value, from any kind of input."""

import datetime
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.errors import DataError
from ctr.readers import LineParser, from_records
from ctr.readers.values import amounts
from ctr.readers.values.compound import words_of
from ctr.schema import Column, ReadOptions, Schema
from tests.readers.reading import assert_same, infer, items_of, keys_of, read

ROWS = 300
RANDOM = np.random.default_rng(0)
PRICES = np.exp(RANDOM.normal(7, 1.5, ROWS)).round(2)
SECONDS = RANDOM.integers(0, 400_000, ROWS)
CLOCK = SECONDS % 86_400
VECTORS = RANDOM.normal(size=(ROWS, 3)).round(4)
SWAPPED = str.maketrans(",.", ".,")


def log(values, name="x"):
    return pd.DataFrame({"click": np.arange(ROWS) % 2, name: values})


def clock(layout):
    return (pd.Timestamp(0) + pd.to_timedelta(CLOCK, "s")).strftime(layout)


NUMBERS = {
    "dollars": ([f"${p:,.2f}" for p in PRICES], PRICES),
    "euros": ([f"{p:,.2f}\xa0€".translate(SWAPPED) for p in PRICES], PRICES),
    "whole dollars": ([f"${p:,.0f}" for p in PRICES], PRICES.round()),
    "a code": ([f"USD {p}" for p in PRICES], PRICES),
    "accounts": ([f"(${p:,.2f})" for p in PRICES], -PRICES),
    "percent": ([f"{p}%" for p in PRICES], PRICES / 100),
    "a unit": ([f"{p} kg" for p in PRICES], PRICES),
    "a marker": (np.where(SECONDS % 3, PRICES.astype(str), "?"), np.where(SECONDS % 3, PRICES, np.nan)),
    "both": (
        [f"${p}" if s % 3 else "--" for p, s in zip(PRICES, SECONDS, strict=True)],
        np.where(SECONDS % 3, PRICES, np.nan),
    ),
    "timedelta[s]": (SECONDS.astype("timedelta64[s]"), SECONDS),
    "timedelta[ns]": (SECONDS.astype("timedelta64[s]").astype("timedelta64[ns]"), SECONDS),
    "python's": ([str(datetime.timedelta(seconds=int(s))) for s in SECONDS], SECONDS),
    "iso": ([pd.Timedelta(seconds=s).isoformat() for s in SECONDS], SECONDS),
    "terse": ([f"{s // 3600}h{s // 60 % 60}m" for s in SECONDS], SECONDS // 60 * 60),
    "time of day": (clock("%T"), CLOCK),
    "am and pm": (clock("%I:%M %p"), CLOCK // 60 * 60),
    "vector": (VECTORS.tolist(), VECTORS),
    "numpy's vector": (list(map(str, VECTORS)), VECTORS),
    "bare vector": ([" ".join(map(str, row)) for row in VECTORS], VECTORS),
    "point": ([f"POINT ({a} {b})" for a, b, _ in VECTORS], VECTORS[:, :2]),
    "point with a height": ([f"SRID=4326;Point Z({a} {b} {c})" for a, b, c in VECTORS], VECTORS),
    "empty points": (
        [f"POINT({a} {b})" if a > 0 else "POINT EMPTY" for a, b, _ in VECTORS],
        np.where(VECTORS[:, :1] > 0, VECTORS[:, :2], np.nan),
    ),
    "spark's text": ([f"(3,[0,2],[{a},{c}])" for a, _, c in VECTORS], VECTORS * [1, 0, 1]),
    "spark's struct": (
        [{"type": 0, "size": 3, "indices": [0, 2], "values": [a, c]} for a, _, c in VECTORS.tolist()],
        VECTORS * [1, 0, 1],
    ),
    "spark's dense": (
        [{"type": 1, "size": None, "indices": None, "values": row} for row in VECTORS.tolist()],
        VECTORS,
    ),
}
WORDS = ["".join(RANDOM.choice(list("abcdefgh"), 5)) for _ in range(40)]
OTHERS = {
    "interval": (pd.cut(np.where(SECONDS % 9, PRICES, np.nan), [0, 100, 1000, 10**7]), "integer"),
    "period": (pd.period_range("2020-01", periods=5, freq="M")[SECONDS % 5], "category"),
    "title": ([" ".join(RANDOM.choice(WORDS, 5)).capitalize() + "!" for _ in range(ROWS)], "text"),
    "pairs": ([f"t{s % 7}:{s / 1e6},t{s % 5 + 7}:0.5" for s in SECONDS], "list"),
    "json": ([json.dumps({"slot": f"s{s % 5}", "ad_id": int(s % 9), f"f{s}": 1}) for s in SECONDS], "sparse"),
    "json records": ([json.dumps({"slot": f"s{s % 5}", "ad_id": int(s % 9)}) for s in SECONDS], "category"),
    "objects": ([{"slot": f"s{s % 5}", f"w{s % 150}": s / 7} for s in SECONDS.tolist()], "sparse"),
    "records": ([{"slot": f"s{s % 5}", "w": s / 7} for s in SECONDS.tolist()], "category"),
    "lists of objects": ([[{"sku": s % 5}, {"sku": 7}] for s in SECONDS.tolist()], "list"),
    "spaced": ([" ".join(f"N{n}" for n in RANDOM.integers(0, 99, s % 6 + 1)) for s in SECONDS], "list"),
    "prices": ([PRICES[: s % 6].tolist() for s in SECONDS], "vector"),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_have_their_known_values(name):
    cells, values = NUMBERS[name]
    np.testing.assert_allclose(read(log(cells)).numbers, np.reshape(values, (ROWS, -1)), rtol=1e-6)


@pytest.mark.parametrize("name", [*NUMBERS, *OTHERS])
def test_every_input_gives_the_same_rows(name, tmp_path):
    frame = log((NUMBERS | OTHERS)[name][0])
    schema, csv, parquet = infer(frame), tmp_path / "log.csv", tmp_path / "log.parquet"
    assert name not in OTHERS or schema.columns[0].kind == OTHERS[name][1]
    expected, records = read(frame, schema), frame.astype(object).to_dict("records")
    frame.to_csv(csv, index=False)
    assert_same(read(csv), expected)
    assert_same(read(csv, schema), expected)
    assert_same(from_records(records, schema, labelled=True), expected)
    if name != "interval":  # Parquet has no place for a category of intervals
        frame.to_parquet(parquet)
        assert_same(read(parquet, schema), expected)
    lines = [json.dumps(record, default=str).encode() for record in records]
    rows, bad = LineParser(schema, ReadOptions(), lines[0], "topic").parse(lines, labelled=True)
    assert not bad
    assert_same(rows, expected)


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("dollars", "¥300", "is not an amount in \\$"),
        ("a marker", "about 3", "is not a number"),
        ("iso", "soon", "is not a duration"),
        ("vector", "[0.5, 1.5]", "does not have the 3 numbers"),
        ("vector", "[0.5, x, 1.5]", "is not a list of numbers"),
        ("pairs", "t1:heavy", "has a weight that is not a number"),
        ("json", '{"slot": ', "is not a mapping"),
        ("json records", '{"slot": ', "is not a mapping"),
        ("point", "POINT (east 3)", "is not a list of numbers"),
    ],
)
def test_a_cell_that_fits_no_kind_is_refused_with_its_place(name, cell, reason, tmp_path):
    frame = log((NUMBERS | OTHERS)[name][0])
    schema = infer(frame)
    frame.loc[7, "x"] = cell
    frame.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(DataError, match=f"log.csv, line 9: column 'x': .* {reason}"):
        read(tmp_path / "log.csv", schema)


@pytest.mark.parametrize(
    "cells",
    [
        ["4G", "5G", "wifi"],
        ["300x250", "728x90"],
        ["16:9", "4:3"],
        ["18-24", "25-34"],
        ["68fd1e64", "12ab", "9f"],
    ],
)
def test_names_that_look_like_numbers_stay_categories(cells):
    assert infer(log(RANDOM.choice(cells, ROWS))).columns == (Column("x", "category"),)


@pytest.mark.parametrize("name", ["app_version", "x"])
def test_versions_are_told_apart_and_put_in_order(name, write):
    versions = ["4.1", "4.2", "4.9", "4.10", "5.0"]
    rows = read(write(log(np.tile(versions, ROWS // 5), name).to_csv(index=False)))
    assert len(set(rows.keys[:5, 0])) == 5
    assert (np.diff(rows.numbers[:5, 0]) > 0).all()


def test_items_of_each_compound_kind():
    def first(name):
        return [(key, pytest.approx(value)) for _, key, value in items_of(read(log(OTHERS[name][0])))[0]]

    s = SECONDS[0]
    assert first("pairs") == list(zip(keys_of(f"t{s % 7}", f"t{s % 5 + 7}"), [s / 1e6, 0.5], strict=True))
    assert first("json") == [(key, 1) for key in keys_of(f"slot=s{s % 5}", f"ad_id={s % 9}", f"f{s}")]
    assert first("title") == [(key, 1) for key in keys_of(*OTHERS["title"][0][0][:-1].lower().split())]


def test_words_of_other_scripts():
    assert words_of("सस्ते जूते") == ["सस्ते", "जूते"]
    assert words_of("iPhone15手机壳 Straße") == ["iphone15", "手机", "机壳", "strasse"]


def test_phrases_that_recur_are_a_category_and_words():
    assert infer(log(RANDOM.choice(OTHERS["title"][0][:80], ROWS))).columns == (
        Column("x", "category", has_words=True),
    )


def test_a_date_or_duration_declared_a_category_is_one_value_in_every_form():
    days = pd.Timestamp("2024-03-20") + pd.to_timedelta(SECONDS % 4, "D")
    lengths = pd.to_timedelta(SECONDS % 4, "h")
    for first, *others in (
        (days, days.date, days.strftime("%F"), days.strftime("%d.%m.%Y"), days.to_period("D")),
        (lengths, lengths.as_unit("ns"), lengths.astype(str), lengths.to_pytimedelta()),
    ):
        schema = infer(log(first), categorical=("x",))
        assert len(np.unique(read(log(first), schema).keys)) == 4
        for other in others:
            assert_same(read(log(other), schema), read(log(first), schema))


def test_a_schema_may_read_a_duration_as_its_raw_ticks():
    schema = Schema((Column("x", "number"),), "click", reads_raw_durations=True)
    frame = log(SECONDS.astype("timedelta64[s]").astype("timedelta64[ms]"))
    np.testing.assert_allclose(read(frame, schema).numbers[:, 0], SECONDS * 1000)
    with pytest.raises(DataError, match="not a number"):
        read(frame, replace(schema, reads_raw_durations=False))


def test_ages_and_matches_within_a_row():
    shown = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(ROWS), "h")
    history = RANDOM.integers(0, 30, (ROWS, 6))
    frame = log(shown, "ts").assign(
        published_at=shown - pd.to_timedelta(SECONDS, "s"), item_id=SECONDS % 30, history=history.tolist()
    )
    assert not infer(frame).matches  # they match only by chance, and to no effect
    frame["click"] = [age % 30 in own for age, own in zip(SECONDS, history.tolist(), strict=True)]
    schema = infer(frame)
    assert (schema.gaps, schema.matches) == ((("ts", "published_at"),), (("item_id", "history"),))
    expected = []
    for age, own in zip(SECONDS, history.tolist(), strict=True):
        places = [own.index(age % 30) + 1, own[::-1].index(age % 30) + 1] if age % 30 in own else [np.nan] * 2
        expected.append([age, own.count(age % 30), *places])
    np.testing.assert_array_equal(read(frame, schema).numbers[:, -4:], expected)


@given(st.timedeltas(datetime.timedelta(days=-999), datetime.timedelta(days=999)))
def test_any_duration_as_python_and_pandas_print_it(length):
    for text in (str(length), str(pd.Timedelta(length)), pd.Timedelta(abs(length)).isoformat()):
        assert abs(amounts.duration(text)) == pytest.approx(abs(length.total_seconds()), abs=1e-6)
    assert amounts.duration(str(length)) == pytest.approx(length.total_seconds(), abs=1e-6)


@given(st.integers(-(10**12), 10**12), st.sampled_from(".,"), st.sampled_from([0, 2]))
def test_any_amount_with_either_decimal_mark(cents, mark, places):
    text = f"{cents / 100:,.{places}f} €"
    column = Column("x", "number", units=("€",), decimal=mark)
    found = amounts.amount(text if mark == "." else text.translate(SWAPPED), column)
    assert found == pytest.approx(float(f"{cents / 100:.{places}f}"))

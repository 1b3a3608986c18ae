import bz2
import gzip
import io
import lzma
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.evaluation.reading import ExtraColumns, read_chunks
from ctr.readers import from_records, open_source
from ctr.schema import ReadOptions, Roles
from tests.readers.reading import assert_same, infer, items_of, keys_of, read, schema_of


def json_lines(frame):
    return frame.to_json(orient="records", lines=True, date_format="iso")


def with_native_lists(log):
    return log.assign(tags=log.tags.str.split(",").replace({np.nan: None}))


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("log.csv", data)
    return buffer.getvalue()


FORMS = {
    "csv": lambda log, write: write(log.to_csv(index=False)),
    "parquet": lambda log, write: write(log.to_parquet(row_group_size=70), "log.parquet"),
    "parquet with lists": lambda log, write: write(with_native_lists(log).to_parquet(), "part-0"),
    "json lines": lambda log, write: write(json_lines(log), "log.jsonl"),
    "json with lists": lambda log, write: write(json_lines(with_native_lists(log)), "log"),
    "nullable frame": lambda log, write: log.convert_dtypes(),
    "object frame": lambda log, write: with_native_lists(log).astype(object),
    "categorical frame": lambda log, write: log.astype({"site": "category", "slot": "category"}),
    "zoned frame": lambda log, write: log.assign(
        seen=log.seen.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "polars": lambda log, write: pl.from_pandas(with_native_lists(log)),
    "arrow": lambda log, write: pa.concat_tables(map(pa.Table.from_pandas, (log[:99], log[99:]))),
    "records": lambda log, write: log.to_dict("records"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_its_shards_give_the_same_rows(form, log, write, small_blocks):
    data, schema = FORMS[form](log, write), infer(log)
    assert infer(data) == schema
    assert_same(read(data, threads=2), read(log))
    shards = pickle.loads(pickle.dumps(open_source(data).shards(5)))
    assert len(shards) == (1 if form == "parquet with lists" else 5)
    assert_same(Rows.concat([read(shard, schema) for shard in shards]), read(log))


def test_rows_hold_what_the_frame_does(log):
    rows = read(log)
    assert infer(log).number_names == ("slot", "price", "seen:hour")
    np.testing.assert_array_equal(rows.numbers, np.float32([log.slot, log.price, log.seen.dt.hour]).T)
    assert rows.keys[:, 0].tolist() == keys_of(*log.site.fillna(""))
    assert rows.label.tolist() == log.click.tolist()


def test_a_float_column_as_categories_matches_its_text(write):
    frame = pd.DataFrame({"click": 1, "x": [7.0, 0.1, 1e-5, 1e15, 1e22, np.nan, -3.0]})
    schema = schema_of(x="category")
    assert_same(read(frame, schema), read(write(frame.to_csv(index=False)), schema))


def test_arrays_name_their_columns():
    values = np.array([[0.5, 1], [1.5, np.nan]])
    schema = open_source(values).infer(Roles(), labels=[0, 1])
    assert schema.number_names == ("x0", "x1")
    np.testing.assert_array_equal(read(values, schema, labelled=False).numbers, values)
    with pytest.raises(DataError, match="shape"):
        open_source(values[0])


def test_records_alone_or_together(log):
    schema, records = infer(log), log.to_dict("records")
    assert_same(from_records(records, schema, labelled=True), read(log))
    alone = [from_records([record], schema, labelled=False) for record in records]
    assert_same(Rows.concat(alone), read(log, labelled=False))
    assert len(from_records([], schema, labelled=True)) == 0


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"site": "a"}, "there is no field 'price'"),
        ({"site": "a", "price": "low"}, "column 'price': 'low' is not a number"),
        ({"site": ["a"], "price": 1}, "field 'site' takes a single value"),
        ("site", "expected a mapping"),
    ],
)
def test_a_bad_record_names_its_field(record, message):
    with pytest.raises(DataError, match=f"row 2: {message}"):
        from_records(
            [{"Site ": None, "price": 1}, record], schema_of(site="category", price="number"), labelled=False
        )


def test_json_keys_may_be_absent_from_some_lines(write, small_blocks):
    path = write('{"click": 1, "a": 18446744073709551615}\n' * 500 + '{"b": "x", "click": 0}\n', "log.jsonl")
    assert read(path, schema_of(a="category", b="category")).keys[-2:].ravel().tolist() == keys_of(
        "18446744073709551615", "", "", "x"
    )
    assert infer(path).all_names == ("a", "b", "click")
    with pytest.raises(DataError, match="there is no column 'c'"):
        read(path, schema_of(c="category"))


def test_a_sparse_column_reads_a_json_object_as_features(write):
    path = write('{"click": 1, "user": {"age": 3, "geo": {"city": "Oslo"}}}', "log.jsonl")
    rows = read(path, schema_of(user="sparse"))
    assert items_of(rows) == [[(0, *keys_of("age"), 3), (0, *keys_of("geo.city=Oslo"), 1)]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"click": 1, "a": ', "not JSON"),
        ('{"click": 1, "a": 1, "a": 2}', "a key is repeated"),
        ("[1]", "not a JSON object"),
        ('{"click": 1, "a": ' + "[" * 40 + "]" * 40 + "}", "nested deeper than the limit"),
        ("[" * 100_000, "nested deeper than the limit"),
    ],
    ids=range(5),
)
def test_bad_json_names_its_line(line, reason, write):
    with pytest.raises(DataError, match=f"line 3: .*{reason}"):
        read(write('{"click": 1, "a": 1}\n\n' + line, "log.jsonl"))


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("GZ", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", zipped),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files(suffix, compress, log, write):
    data = compress(log.to_csv(index=False).encode())
    assert_same(read(write(data, f"log.csv.{suffix}")), read(log))
    with pytest.raises(DataError, match="cannot be read"):
        read(write(data[:-30], f"log.csv.{suffix}"))


def test_folders_globs_lists_and_urls(log, write, tmp_path):
    first = write(log[:150].to_csv(index=False), "days/day_2.csv")
    second = write(log[150:][log.columns[::-1]].to_csv(index=False, sep=";", decimal=","), "days/day_10.csv")
    write("", "days/_SUCCESS")
    write("", "days/day_1.csv")
    for data in (tmp_path / "days", f"{tmp_path}/*/day_*", [first, second], f"file://{tmp_path}/days/*.csv"):
        assert_same(read(data), read(log))
    source, amounts = open_source(tmp_path / "days"), []
    list(source.rows(infer(log), labelled=True, progress=amounts.append))
    assert source.paths == (str(first), str(second))
    assert sum(amounts) == source.size == first.stat().st_size + second.stat().st_size
    with pytest.raises(DataError, match=r"no such file; did you mean 'day_2\.csv'"):
        open_source(tmp_path / "days/day2.csv")


def test_standard_input_is_read_once_if_it_outlasts_the_sample(log, monkeypatch, small_blocks):
    monkeypatch.setattr("ctr.readers.inference.sampler.SAMPLE_ROWS", 250)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log.to_csv(index=False).encode())))
    source = open_source("-")
    assert (source.columns, source.size, source.paths) == (tuple(log.columns), None, ())
    assert_same(read(source), read(log))
    with pytest.raises(DataError, match="only once"):
        read(source)


def test_chunks_do_not_depend_on_threads(log, write, small_blocks):
    source = open_source(write(log.to_csv(index=False)))
    one, three = ([*map(len, source.rows(infer(log), labelled=True, threads=n))] for n in (1, 3))
    assert one == three
    assert len(one) > 5


@pytest.mark.parametrize("form", ["csv", "parquet", "json lines", "records"])
def test_a_shard_names_the_true_line(form, log, write, small_blocks):
    schema = infer(log)
    log.loc[390, "click"] = 7
    data = FORMS[form](log, write)
    line = {"csv": 392 + log.site[:390].str.count("\n").sum()}.get(form, 391)
    with pytest.raises(DataError, match=f"(line|row) {line:.0f}: column 'click'"):
        read(open_source(data).shards(4)[-1], schema)


def test_named_columns_come_at_full_precision(write):
    scores = np.random.default_rng(0).random(2000) ** 20
    frame = pd.DataFrame({"y": "yes", "p": scores, "at": 14102315, "g": "007"})

    def read_values(path, skip=False, **columns):
        source = open_source(path, ReadOptions(skip_bad_rows=skip))
        return [
            chunk.values for chunk in read_chunks(source, [], ExtraColumns("y", scores=("p",), **columns), 1)
        ]

    [values] = read_values(write(frame.to_csv(index=False)), time="at", by=("g",))
    assert values.numbers["p"].tolist() == scores.tolist()
    assert (values.times["at"][0], values.text["g"][0], values.label[0]) == (1414076400, "007", 1)
    gappy = write("y,p\n1,\n0,0.5\n")
    with pytest.raises(DataError, match="line 2: column 'p'"):
        read_values(gappy)
    [values] = read_values(gappy, skip=True)
    assert values.label.tolist() == [0]


def test_plain_text_needs_no_heavy_library(log, write):
    script = """
import sys
from ctr.readers import open_source
from ctr.schema import Roles
source = open_source(sys.argv[1])
list(source.rows(source.infer(Roles(label="click")), labelled=True))
assert not {"pandas", "pyarrow", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, write(log.to_csv(index=False))], check=True)


@pytest.mark.parametrize("quiet", [False, True])
def test_skipped_rows_are_kept_as_data(quiet, write, small_blocks, caplog):
    path = write("click,site\n" + ("1,a\n" * 299 + "7,a\n") * 8)
    source = open_source(path, ReadOptions(skip_bad_rows=True))
    schema, source.quiet = source.infer(Roles(label="click")), quiet
    for _ in range(2):
        caplog.clear()
        assert sum(map(len, source.rows(schema, labelled=True))) == 8 * 299
        assert source.skips.rows == 8
        places = [message.partition(": ")[0] for message in source.skips.messages]
        assert places == [f"{path}, line {line}" for line in (301, 601, 901, 1201, 1501)]
        told = [*(f"Skipping {message}" for message in source.skips.messages), "Skipped 8 bad rows."]
        assert caplog.messages[:-1] == ([] if quiet else told)
        assert quiet != ("8 of them were skipped for their label" in caplog.text)

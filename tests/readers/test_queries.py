"""DuckDB's queries, and the types in which Arrow hands over their results."""

import signal
import subprocess
import sys
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ctr
from ctr.errors import DataError
from ctr.readers import open_source
from ctr.readers.formats.columnar import ArrowTable
from ctr.readers.formats.query import limit_queries
from tests.readers.reading import assert_same, infer, keys_of, read, schema_of

duckdb = pytest.importorskip("duckdb")
COMMAND = [sys.executable, "-m", "ctr"]
LATE = pd.DataFrame({"click": 1, "price": ["3"] * 30_000 + ["2.6"], "code": ["7"] * 30_000 + ["00123"]})


@pytest.mark.parametrize(
    "table",
    [
        "'late.csv'",
        '"late.csv.gz"',
        "'parts/*.csv'",
        "read_csv('late.csv')",
        "READ_CSV_AUTO /* é ( */ ('late.csv', delim = (','), nullstr = 'sample_size)' -- )\n)",
        "read_csv(['late.csv'], sample_size = 40000)",
        "'late.jsonl'",
        "read_ndjson_auto('late.jsonl')",
    ],
)
def test_a_query_takes_its_types_from_all_the_rows(table, tmp_path, write):
    for name in ("late.csv", "late.csv.gz"):
        LATE.to_csv(tmp_path / name, index=False)
    for number, start in enumerate(range(0, len(LATE), 2000)):
        write(LATE[start : start + 2000].to_csv(index=False), f"parts/{number:02}.csv")
    lines = (f'{{"click": 1, "price": {row.price}, "code": "{row.code}"}}\n' for row in LATE.itertuples())
    write("".join(lines), "late.jsonl")
    schema = schema_of(price="number", code="category")
    assert_same(read(write(f"-- Prices in €\nFROM {table}", "log.sql"), schema), read(LATE, schema))


def test_long_ids_keep_every_digit(write):
    log = write("click,id\n1,18446744073709551615\n0,18446744073709551614\n0,5\n")
    schema = schema_of(id="category")
    assert_same(read(write("FROM 'log.csv'", "log.sql"), schema), read(log, schema))


@pytest.mark.parametrize("is_parquet", [False, True])
def test_intervals_are_durations(is_parquet, tmp_path, write):
    ages = ["90 seconds", "2 days 1.5 seconds", "1 month 1 hour", None] * 50
    query = f"SELECT 1 AS click, unnest({ages})::INTERVAL AS age".replace("None", "NULL")
    data = write(query, "log.sql")
    if is_parquet:
        data = tmp_path / "log.parquet"
        duckdb.sql(query).write_parquet(str(data))
    frame = duckdb.sql(query).df()
    assert frame.age.dt.total_seconds()[:3].tolist() == [90, 172_801.5, 2_595_600]
    schema = infer(frame)
    assert infer(data).columns == schema.columns
    assert_same(read(data, schema), read(frame, schema))


def test_a_slice_of_negative_intervals():
    spans = pa.array([(1, 0, 0), (0, -1, 10**9), None], pa.month_day_nano_interval())[1:]
    assert ArrowTable(2, lambda _: spans).array(0).to_pylist() == ["-86399000000us", None]


@pytest.mark.parametrize("scale", [0, 6, 7, 20])
def test_a_whole_decimal_is_the_same_id_as_its_integer(scale, write):
    query = write(f"SELECT 1 AS click, unnest([0, 7, NULL, 0])::DECIMAL(38, {scale}) AS id", "log.sql")
    assert read(query, schema_of(id="category")).keys[:, 0].tolist() == keys_of("0", "7", "", "0")


def test_tiny_decimals_are_written_as_a_csv_file_has_them():
    table = pa.table({"click": [1], "id": pa.array([Decimal("-1e-8")], pa.decimal128(20, 9))})
    assert read(table, schema_of(id="category")).keys[:, 0].tolist() == keys_of("-0.000000010")


def test_string_views_are_read_as_strings(log):
    polars = pytest.importorskip("polars")
    frame = polars.from_pandas(log).with_columns(
        polars.col("site").cast(polars.Categorical), polars.col("tags").str.split(","), name="site"
    )
    views = pa.RecordBatchReader.from_stream(frame).read_all()
    assert views.schema.field("name").type == pa.string_view()
    source = open_source(views.to_reader())
    schema = infer(source)
    assert schema.columns == infer(frame).columns
    assert_same(read(source, schema), read(frame, schema))
    taken = ArrowTable(len(views), views.column).take(np.array([5, 1]))
    for position, column in enumerate(views.columns):
        assert taken.array(position).to_pylist() == [column[5].as_py(), column[1].as_py()]


def test_streams_can_be_evaluated():
    polars = pytest.importorskip("polars")
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"score": random.random(2000), "site": random.choice(["a", "b"], 2000)})
    frame["click"] = np.where(random.random(2000) < frame.score, "yes", "no")
    views = polars.from_pandas(frame).with_columns(polars.col("site").cast(polars.Categorical))
    expected = ctr.evaluate("click", "score", data=frame, by="site", group="site").to_dict()
    for data in (pa.RecordBatchReader.from_stream(views), views.lazy(), duckdb.from_df(frame)):
        assert ctr.evaluate("click", "score", data=data, by="site", group="site").to_dict() == expected


def test_a_query_in_a_folder_with_a_comma_reads_files_beside_it(write):
    log = write("click,site\n1,a\n0,b\n", "May, June/log.csv")
    schema = schema_of(site="category")
    assert_same(read(write("FROM 'log.csv'", "May, June/log.sql"), schema), read(log, schema))
    assert log.exists()


def test_a_table_is_never_a_python_variable(write):
    with pytest.raises(DataError, match="connection does not exist"):
        read(write("FROM connection", "log.sql"))


def test_a_csv_file_larger_than_the_least_memory_is_read(write):
    write("click,text\n" + f"1,{'x' * 1000}\n" * 80_000)
    source = open_source(write("SELECT click, length(text) AS size FROM 'log.csv'", "log.sql"))
    limit_queries(source.parts, 1, 64_000_000)
    assert len(read(source, schema_of(size="number"))) == 80_000


def test_memory_and_threads_reach_duckdb(tmp_path, write):
    settings = "concat_ws(' and ', current_setting('threads'), current_setting('memory_limit'))"
    query = write(f"SELECT error({settings})", "log.sql")
    options = ["--label", "click", "-o", tmp_path / "model.ctr", "--memory", "64MB", "--threads", "3"]
    done = subprocess.run([*COMMAND, "train", query, *options], capture_output=True, text=True)
    assert "3 and 64.0 MiB" in done.stderr


@pytest.mark.parametrize(
    "sql", ["FROM 'log.csv'", "SET VARIABLE stem = 'lo'; FROM read_csv(getvariable('stem') || '*.csv')"]
)
def test_an_output_may_not_replace_a_file_that_a_query_reads(sql, write):
    log = write("click,site\n1,a\n0,b\n", "May, June/log.csv")
    query = write(sql, "May, June/log.sql")
    done = subprocess.run([*COMMAND, "train", query, "--label", "click", "-o", log], capture_output=True)
    assert (done.returncode, b"also an input" in done.stderr) == (2, True)
    assert log.read_text() == "click,site\n1,a\n0,b\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("statement", ["", "CREATE TABLE sums AS"])
def test_a_signal_ends_a_query(statement, number, tmp_path, write):
    begun = tmp_path / "begun.csv"
    endless = "SELECT sum(hash(n)) FROM range(1e15::BIGINT) AS numbers(n)"
    query = write(f"COPY (SELECT 1) TO '{begun}'; {statement} {endless}", "log.sql")
    command = [*COMMAND, "train", query, "--label", "click", "-o", tmp_path / "model.ctr"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not begun.exists() and process.poll() is None:
                time.sleep(0.05)
            time.sleep(0.3)
            process.send_signal(number)
            _, said = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in said) == (128 + number, False)


def test_memory_and_threads_reach_duckdb_from_python(write):
    settings = "concat_ws(' and ', current_setting('threads'), current_setting('memory_limit'))"
    with pytest.raises(DataError, match=r"3 and 64\.0 MiB"):
        ctr.train(write(f"SELECT error({settings})", "log.sql"), {"memory": "64MB"}, label="click", threads=3)


def test_a_python_decimal_zero_is_the_id_0():
    frame = pd.DataFrame({"click": 1, "id": [Decimal("0E-9"), Decimal("7.000000000")]})
    for data in (frame, frame.to_dict("records")):
        assert read(data, schema_of(id="category")).keys[:, 0].tolist() == keys_of("0", "7")

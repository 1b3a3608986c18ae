"""Folders, partitions, queries and Arrow streams."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from ctr.errors import DataError
from ctr.readers import LineParser, describe, open_source
from ctr.schema import ReadOptions
from tests.readers.reading import assert_same, infer, read, schema_of

FRAME = pd.DataFrame({"country": ["de", "de", "u s", None], "site": list("abab"), "click": [0, 1, 1, 0]})


def names(where):
    return [os.path.basename(part.name) for part in open_source(where).parts]


def test_folders_give_columns(tmp_path):
    FRAME.to_parquet(tmp_path / "run=3", partition_cols=["country"], index=False)
    schema = infer(tmp_path / "run=3")
    assert schema.all_names == ("country", "site", "click")
    assert_same(read(tmp_path / "run=3", schema), read(FRAME.iloc[[3, 0, 1, 2]], schema))
    assert_same(read(tmp_path / "run=3/country=de", schema), read(FRAME[:2], schema))
    parser = LineParser(schema, ReadOptions(), b"site,click\na,0\n", "logs/country=de/1.csv")
    assert_same(parser.parse([b"a,0", b"b,1"], labelled=True)[0], read(FRAME[:2], schema))


def test_links_are_followed_and_unfinished_parts_are_not(tmp_path, write):
    for name in ("logs/1.csv", "elsewhere/2.csv", "logs/_temporary/3.csv", "logs/4.sql"):
        write("click,site\n1,a\n", name)
    for link in ("more", "again"):
        (tmp_path / "logs" / link).symlink_to(tmp_path / "elsewhere")
    assert names(tmp_path / "logs") == names(tmp_path / "logs/**/*.csv") == ["1.csv", "2.csv"]
    assert names(tmp_path / "logs/_temporary/*.csv") == ["3.csv"]
    assert names(f"file://{tmp_path}/logs/**/*.csv")[0] == "1.csv"
    assert "2.csv" in names(f"file://{tmp_path}/**/*.csv")


def test_a_delta_table_is_refused_with_the_way_to_read_it(tmp_path, write):
    FRAME.to_parquet(write("", "table/1.parquet"))
    write("{}", "table/_delta_log/0.json")
    for where in ("table", "table/*.parquet"):
        with pytest.raises(DataError, match=r"Delta table.*delta_scan"):
            open_source(tmp_path / where)


def test_two_colons_separate(log, write):
    text = log.assign(site="10:30 a::b").to_csv(index=False, sep="\t").replace("10:30 a::b", '"10:30 a::b"')
    assert_same(read(write(text.replace("\t", "::"), "log.dat")), read(write(text, "log.tsv")))


@pytest.mark.parametrize("separator", [",", "\t", "|"])
def test_a_table_with_bars_and_spaces_is_not_vowpal_wabbit_text(separator, write):
    frame = pd.DataFrame(
        {"title": ["3 Kings (1999) x", "8 Mile y"] * 9, "genres": "A|B", "click": [0, 1] * 9}
    )
    assert_same(read(write(frame.to_csv(index=False, sep=separator), "log.txt")), read(frame))


def test_the_last_day_of_int96(tmp_path):
    table = pa.table({"end": np.array(["9999-12-31T05"], "datetime64[us]"), "click": [1]})
    parquet.write_table(
        table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read(tmp_path / "a.parquet", schema_of(end="time")).keys.tolist() == [[6, 5]]


def test_an_arrow_stream_and_a_lazy_frame_can_be_read_again(log):
    polars, table = pytest.importorskip("polars"), pa.table(log)
    for data in (
        pa.RecordBatchReader.from_batches(table.schema, table.to_batches(64)),
        polars.from_arrow(table).lazy(),
    ):
        source = open_source(data)
        for _ in range(2):
            assert_same(read(source), read(log))


def test_a_query_reads_files_beside_it(log, tmp_path, write):
    pytest.importorskip("duckdb")
    log.to_parquet(tmp_path / "shown.parquet")
    query = write("CREATE VIEW v AS FROM 'shown.parquet';\nFROM v WHERE mobile; -- done", "log.sql")
    schema = infer(log)
    assert_same(read(query, schema), read(log[log.mobile], schema))


def test_duckdb_installs_nothing_by_itself(write):
    pytest.importorskip("duckdb")
    query = write("SELECT current_setting('autoinstall_known_extensions') AS click, 'a' AS site", "log.sql")
    assert read(query).labels.tolist() == [0]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELEKT 1", "the query failed"),
        ("SET threads = 1", "(must be a query|no rows)"),
        ("SELECT 'x'::INT AS click", "convert"),
    ],
)
def test_a_bad_query_is_a_clear_error(sql, message, write):
    pytest.importorskip("duckdb")
    with pytest.raises(DataError, match=f"log.sql: .*{message}"):
        read(write(sql, "log.sql"))


def test_what_is_ignored_is_said():
    rows = np.arange(300)
    names = ("id", "request_id", "sku", "user_id")
    frame = pd.DataFrame(
        {"click": rows % 2, "site": "a"} | {name: [f"r{n:x}" for n in rows] for name in names}
    )
    assert infer(frame).names("ignore") == names
    assert "ignore    id, request_id, sku, user_id\n            (no value recurs; see" in describe(
        infer(frame)
    )


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
def test_a_sorted_file_is_sampled_from_end_to_end(suffix, tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr("ctr.readers.inference.sampler.SAMPLE_ROWS", 1000)
    rows = np.arange(20_000)
    tags = [f"t{n % 7}|t{n % 11}|u{n % 5}" if n % 3 else "t1" for n in rows]
    frame = pd.DataFrame({"click": rows % 2, "user": [f"u{n % 2000}" for n in rows], "tags": tags})
    frame["price"] = rows / 8
    frame.loc[:6000, ["tags", "price"]] = None
    frame.to_csv(tmp_path / f"log{suffix}", index=False)
    assert [column.kind for column in infer(tmp_path / f"log{suffix}").columns] == [
        "category",
        "list",
        "number",
    ]


def test_the_first_rows_do_not_settle_what_later_ones_hold(write, small_blocks, monkeypatch, caplog):
    monkeypatch.setattr("ctr.readers.inference.sampler._MOST_PASSED_ROWS", 300)
    monkeypatch.setattr("ctr.readers.source.SAMPLE_ROWS", 300)
    lines = [f'{{"click": {n % 2}, "user_id": "u{n % 1000}"}}\n' for n in range(2000)]
    source = open_source(write("".join(lines) + '{"click": 1, "user_id": "u1", "promo": 1}\n', "log.jsonl"))
    assert infer(source).names("category") == ("user_id",)
    read(source)
    assert "'promo'" in caplog.text


@pytest.mark.parametrize("name", ["user_id:token", "categorical_1", "ip"])
def test_other_tools_names_for_ids(name):
    log = pd.DataFrame({"click": [0, 1] * 200, "site": "a", name: range(0, 2800, 7)})
    assert infer(log).names("ignore") == (name,)


def test_a_partition_of_a_delta_table_is_refused_unless_a_file_is_named(tmp_path):
    FRAME.to_parquet(tmp_path / "table", partition_cols=["country", "site"])
    (tmp_path / "table/_delta_log").mkdir()
    for where in ("country=de", "country=de/site=a/", "country=de/*/*.parquet"):
        with pytest.raises(DataError, match="Delta table"):
            open_source(tmp_path / "table" / where)
    file = next((tmp_path / "table").rglob("*.parquet"))
    assert names(file) == names(f"file://{file}") == [file.name]


def test_a_url_is_taken_as_it_is_written_and_otherwise_decoded(tmp_path, write):
    write("click\n1\n", "site=x%2Fy/escaped.csv")
    write("click\n1\n", "é #1/plain.csv")
    assert names(f"file://{tmp_path}/site=x%2Fy") == names(f"file://{tmp_path}/*%2Fy/*") == ["escaped.csv"]
    assert names((tmp_path / "site=x%2Fy").as_uri()) == ["escaped.csv"]
    assert names(f"file://{tmp_path}/é #1") == names((tmp_path / "é #1").as_uri()) == ["plain.csv"]


def test_a_pipe_in_a_partition_is_known_to_be_one(tmp_path):
    for site in "ab":
        (tmp_path / f"site={site}").mkdir()
    (tmp_path / "site=a/log.csv").write_text("ad,click\nx,1\n")
    os.mkfifo(tmp_path / "site=b/log.csv")
    assert open_source([tmp_path / f"site={site}/log.csv" for site in "ab"]).has_pipe

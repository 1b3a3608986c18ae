import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.errors import DataError, SettingError
from ctr.readers import limits, open_source
from ctr.schema import ReadOptions, Roles
from tests.readers.reading import assert_same, infer, keys_of, read, schema_of

SCHEMA = schema_of(site="category", price="number")
RESAVED = {
    "tabs": lambda log: log.to_csv(index=False, sep="\t"),
    "pipes": lambda log: log.to_csv(index=False, sep="|"),
    "decimal commas": lambda log: log.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda log: log.to_csv(index=False, decimal=","),
    "tabs and decimal commas": lambda log: log.to_csv(index=False, sep="\t", decimal=","),
    "all quoted": lambda log: log.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "crlf and bom": lambda log: "\ufeff" + log.to_csv(index=False, lineterminator="\r\n"),
    "blank lines": lambda log: "\n \n" + log.to_csv(index=False, lineterminator="\n\n,,,,,,\n"),
    "no last line break": lambda log: log.to_csv(index=False).rstrip("\n"),
    "title": lambda log: "Clicks, March 2024\n\n" + log.to_csv(index=False),
    "padded title": lambda log: "Clicks,,,,,,\n,,,,,,\n" + log.to_csv(index=False),
    "sep line": lambda log: "sep=;\n" + log.to_csv(index=False, sep=";"),
    "spaced names": lambda log: log.rename(columns=" {} ".format).to_csv(index=False),
    "upper-case names": lambda log: log.rename(columns=str.upper).to_csv(index=False),
    "pandas index": lambda log: log.to_csv(),
    "trailing separator": lambda log: log.to_csv(index=False, lineterminator=",\n"),
    "NA": lambda log: log.to_csv(index=False, na_rep="NA"),
    "thousands": lambda log: log.assign(price=log.price.map("{:,.2f}".format)).to_csv(index=False),
    "day first": lambda log: log.to_csv(index=False, date_format="%d.%m.%Y %H:%M:%S"),
    "month first": lambda log: log.to_csv(index=False, date_format="%m/%d/%Y %I:%M:%S %p"),
    "yes and no": lambda log: log.assign(click=np.where(log.click, "Yes", "NO")).to_csv(index=False),
    "minus one": lambda log: log.assign(click=log.click * 2.0 - 1).to_csv(index=False),
}


@pytest.mark.parametrize("way", RESAVED)
def test_a_resaved_file_gives_the_same_rows(way, log, write):
    path = write(RESAVED[way](log))
    assert_same(read(path), read(log))
    assert_same(read(path, infer(log)), read(log))


@given(
    st.lists(st.lists(st.text('ab ,;"\n\té', max_size=40), min_size=2, max_size=2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_cells_are_those_that_the_csv_module_wrote(small_blocks, write, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["click", "a", "b"], *([1, *row] for row in rows * 20)])
    got = read(write(text.getvalue()), schema_of(a="category"), keep=["a", "b"], separator=separator)
    assert np.column_stack([got.text["a"], got.text["b"]]).tolist() == rows * 20


def test_old_mac_line_ends_and_literal_quotes(write):
    rows = read(write('click\tsite\tprice\r1\t5" screen\t1\r0\t"big" sale\t2\r'), SCHEMA, keep=["site"])
    assert rows.text["site"].tolist() == ['5" screen', '"big" sale']


def test_columns_match_by_name(log, write):
    moved = log[log.columns[::-1]].assign(extra="x").drop(columns="click")
    assert_same(read(write(moved.to_csv()), infer(log), labelled=False), read(log, labelled=False))


def test_missing_and_repeated_columns_are_named(write):
    with pytest.raises(DataError, match=r"log\.csv: there is no column 'price'; did you mean 'prize'"):
        read(write("click,site,prize\n1,a,2\n"), SCHEMA)
    with pytest.raises(DataError, match="no label column 'click'"):
        read(write("site,price\na,2\n"), SCHEMA)
    with pytest.raises(DataError, match="columns 2 and 3 are both named 'site'"):
        infer(write("click,site,site\n1,a,b\n"))


def test_ids_are_echoed_byte_for_byte(write):
    ids = ["00123456", "12345e67", "18446744073709551615", "7.0", " 7", "NA"]
    path = write("id,site,price\n" + "".join(f"{text},a,1\n" for text in ids))
    assert read(path, SCHEMA, labelled=False, keep=["id"]).text["id"].tolist() == ids


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"1,a", "expected 3 cells, found 2"),
        (b"1,a,2,3", "expected 3 cells, found 4"),
        (b'1,"a,2', "a quote is not closed"),
        (b'1,a,"2', "a quote is not closed"),
        (b"2,a,1", "column 'click': the label '2' is not one of"),
        (b",a,1", "column 'click': the label '' is not one of"),
        (b"1,a,cheap", "column 'price': 'cheap' is not a number; see `columns.categorical`"),
        (b"1,caf\xe9,1", "the text is not UTF-8: give its encoding with `reading.encoding`"),
    ],
)
@pytest.mark.parametrize("after", [0, 300])
def test_a_bad_row_names_its_line_or_is_skipped_and_counted(row, reason, after, write, small_blocks, caplog):
    good = b'1,"a ""b""\nc",2.5\n\n'
    path = write(b"click,site,price\n" + good * 300 + row + b"\n" + good * after)
    with pytest.raises(DataError, match=re.escape(f"log.csv, line 902: {reason}")):
        read(path, SCHEMA, threads=2)
    source = open_source(path, ReadOptions(skip_bad_rows=True))
    assert sum(map(len, source.rows(SCHEMA, labelled=True))) == 300 + after
    assert source.skips.rows == 1
    assert "Skipped 1 bad row" in caplog.text


def test_extreme_and_missing_numbers(write):
    path = write(
        "click,site,price\n" + "".join(f"1,a,{x}\n" for x in (31835, "1e30", "inf", "NA", "null", ""))
    )
    np.testing.assert_array_equal(
        read(path, SCHEMA).numbers[:, 0], np.float32([31835, 1e30, np.inf] + [np.nan] * 3)
    )


def test_columns_that_change_after_the_sample_are_still_read(write):
    path = write("click,empty,whole\n" + "1,,3\n0,,4\n" * 120_000 + "1,red,2.5\n1,8,many\n")
    rows = read(path)
    assert rows.keys[-2:].ravel().tolist() == keys_of("red", "2.5", "8", "many")
    np.testing.assert_array_equal(rows.numbers[-2:], [[np.nan, 2.5], [8, np.nan]])


def test_weights(write):
    schema = replace(schema_of(site="category"), weight="w")
    assert read(write("click,site,w\n1,a,2.5\n0,b,0\n"), schema).weight.tolist() == [2.5, 0]
    assert read(write("site,id\na,1\n"), schema, labelled=False).weight is None
    for wrong in ("-1", "", "inf"):
        with pytest.raises(DataError, match="line 2: column 'w': the weight"):
            read(write(f"click,site,w\n1,a,{wrong}\n"), schema)


def test_an_ambiguous_mark_is_never_guessed(write):
    path = write("click;site;price\n1;a;1.234\n0;b;2.500\n")
    with pytest.raises(DataError, match=r"line 2: .*'1\.234'.*`reading.decimal`"):
        read(path)
    assert read(path, SCHEMA, decimal=",").numbers[:, 0].tolist() == [1234, 2500]
    assert read(path, SCHEMA, decimal=".").numbers[1, 0] == 2.5


def test_thousands_marks_do_not_change_a_key(write):
    rows = read(write('click,views\n1,"1,234"\n0,1234\n'), schema_of(views="integer"))
    assert rows.keys[:, 0].tolist() == keys_of("1234", "1234")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_other_encodings_are_named_by_the_user(encoding, log, write):
    path = write(log.to_csv(index=False).encode(encoding))
    with pytest.raises(DataError, match=r"`reading\.encoding`"):
        read(path)
    assert_same(read(path, encoding=encoding), read(log))


@pytest.mark.parametrize("option", [{"encoding": "klingon"}, {"encoding": "hex"}, {"separator": "||"}])
def test_impossible_options(option, write):
    with pytest.raises(SettingError, match=f"`reading.{next(iter(option))}`"):
        read(write("click,a\n1,2\n"), **option)


def test_a_table_with_no_header(log, write):
    train = write(log.to_csv(index=False, header=False, sep="\t"), "train.txt")
    test = write(log.drop(columns="click").to_csv(index=False, header=False, sep="\t"), "test.txt")
    schema, names = infer(train, label="column_1"), tuple(log.columns)
    assert_same(read(train, schema), read(log))
    assert_same(read(test, schema, labelled=False), read(log, labelled=False))
    assert_same(read(train, names=names), read(log))
    assert_same(read(test, infer(log), labelled=False, names=names), read(log, labelled=False))
    with pytest.raises(DataError, match=r"no header.*`reading.names`"):
        read(train, infer(log))
    with pytest.raises(DataError, match="no header and 2 columns, where the model has 7"):
        read(write("1,2\n3,4\n"), schema)


@pytest.mark.parametrize("other", [["news", "mail"], [f"u{n}" for n in range(60)]])
def test_a_name_may_be_one_of_its_columns_values(other, write):
    lines = [f"{other[n % len(other)]},{'view' if n % 5 else 'click'}\n" for n in range(60)]
    assert open_source(write("source,click\n" + "".join(lines))).columns == ("source", "click")
    assert open_source(write("".join(lines))).columns == ("column_1", "column_2")


def test_a_first_row_of_text_is_not_lost_as_a_header(write):
    schema = infer(write("1,a,b\n0,c,d\n"), label="column_1")
    assert len(read(write("e,f\ng,h\n"), schema, labelled=False)) == 2


def test_a_row_with_every_feature_missing_is_still_scored(write):
    assert len(read(write("site,price\n,\na,1\n\n,\n"), SCHEMA, labelled=False)) == 3
    assert len(read(write('site\na\n""\nb\n'), schema_of(site="category"), labelled=False)) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"click,site\n", "there are no rows"),
        (b"PK\x03\x04rest", "cannot be read as a workbook.*save the sheet as CSV"),
        (b"\x1f\x8b\x08", r"compressed.*\.gz"),
        (b'[{"click": 1}]', "JSON array.*JSON Lines"),
    ],
)
def test_files_that_hold_no_table(content, message, write):
    with pytest.raises(DataError, match=message):
        read(write(content, "log.xlsx"))


def test_limits(write):
    with pytest.raises(DataError, match="line 5 is longer than the limit of 16 MB"):
        read(write(b"click,site,price\n" + b"1,a,2\n" * 3 + b"x" * (limits.RECORD_BYTES + 1)), SCHEMA)
    with pytest.raises(DataError, match="columns, and the limit is 100,000"):
        read(write("a," * limits.COLUMNS + "click\n"))
    with pytest.raises(DataError, match=r"line 2: .*more items than the limit"):
        read(write("click\ttags\n1\t" + "a," * limits.ITEMS + "a\n"), schema_of(tags="list"), separator="tab")


def test_two_thousand_columns(write):
    values = np.random.default_rng(0).integers(0, 2, (60, 2001))
    lines = [["click", *(f"c{n}" for n in range(2000))], *values.astype(str)]
    np.testing.assert_array_equal(read(write("\n".join(map(",".join, lines)))).numbers, values[:, 1:])


def test_a_bar_in_every_row_of_a_comma_table_is_no_separator(tmp_path):
    rows = "".join(f"{n % 2},s{n},300|250,t{n}\n" for n in range(150))
    (tmp_path / "log.csv").write_text("click,site,size,ts\n" + rows)
    assert open_source(tmp_path / "log.csv").columns == ("click", "site", "size", "ts")


def test_three_kinds_of_label_are_refused(tmp_path):
    (tmp_path / "log.csv").write_text("click,site\n1,a\n0,b\n-1,a\n")
    with pytest.raises(DataError, match="-1, 0 and 1"):
        open_source(tmp_path / "log.csv").infer(Roles(label="click"))

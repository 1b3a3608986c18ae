import json

import pytest

from ctr.dataset.rows import Rows
from ctr.readers import LineParser
from ctr.schema import Column, ReadOptions, Schema
from tests.readers.reading import assert_same, infer, read, schema_of

TEXTS = {
    "log.csv": lambda log: (
        "\ufeffClicks\n" + log.to_csv(index=False, sep=";", decimal=",", lineterminator="\n\n")
    ),
    "topic": lambda log: log.to_json(orient="records", lines=True, date_format="iso"),
    "log.vw": lambda log: "".join(f"{row.click} |a s{row.slot} p:{row.price}\n" for row in log.itertuples()),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("step", [37, 100_000])
def test_a_stream_gives_the_rows_of_its_file_however_it_arrives(name, step, log, write):
    data = TEXTS[name](log[:80]).rstrip().encode()
    path = write(data, name)
    parser = LineParser(infer(path), ReadOptions(), data[:2000], name)
    parts, buffer = [], b""
    for at in range(parser.header_bytes, len(data), step):
        buffer += data[at : at + step]
        records = parser.cut(buffer, final=at + step >= len(data))
        buffer = buffer[sum(map(len, records)) :]
        rows, bad = parser.parse(records, labelled=True)
        assert bad == []
        parts.append(rows)
    assert buffer == b""
    assert_same(Rows.concat(parts), read(path))


def test_a_bad_message_spares_its_neighbours():
    parser = LineParser(schema_of(site="category"), ReadOptions(names=("click", "site")), b"1,a", "topic")
    messages = [b"1,a", b'1,"open', b'0,closed"', b"", b"1,b\n0,c", b"9,d", b"1,\xff", b"1", b"0,e\r\n"]
    rows, bad = parser.parse(messages, labelled=True, keep=["site"])
    assert rows.text["site"].tolist() == ["a", 'closed"', "e"]
    assert [index for index, _ in bad] == [1, 3, 4, 5, 6, 7]
    assert "the label '9'" in dict(bad)[5]


def test_events_that_hold_only_an_id_and_a_time():
    schema = Schema((Column("at", "time"),), "click", time="at")
    messages = [
        json.dumps({"id": "r1", "at": 1.7e12, "site": "a"}, indent=2).encode(),
        b'{"id":"r1","type":"click","at":1700000002}',
    ]
    rows, bad = LineParser(schema, ReadOptions(), messages[0], "topic").parse(
        messages, labelled=False, keep=["id", "type"]
    )
    assert (rows.time.tolist(), rows.text["type"].tolist(), bad) == ([1.7e9, 1.7e9 + 2], ["", "click"], [])


def test_a_half_written_line_waits_and_an_unclosed_quote_does_not_wait_for_ever():
    parser = LineParser(schema_of(site="category"), ReadOptions(), b"click,site\n", "log.csv")
    assert parser.cut(b'1,a\n0,"b\nc') == [b"1,a\n"]
    assert len(parser.cut(b'0,"b\n' + (b"1," + b"a" * 1000 + b"\n") * 1100)) == 1101


def test_a_stream_in_another_encoding():
    head = "click,société\n".encode("cp1252")
    parser = LineParser(schema_of(société="category"), ReadOptions(encoding="cp1252"), head, "log.csv")
    assert parser.header_bytes == len(head)
    assert parser.parse([b"1,\xe9"], labelled=True, keep=["société"])[0].text["société"].tolist() == ["é"]

"""Any input gives well-formed rows or a clear error.

For a longer run: CTR_FUZZ_EXAMPLES=5000 NUMBA_BOUNDSCHECK=1 pytest tests/readers/test_fuzz.py
"""

import json
import os
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctr.dataset.rows import Rows
from ctr.errors import CTRError
from ctr.readers import LineParser, from_records, open_source
from ctr.schema import Column, ReadOptions, Roles, Schema
from tests.readers.reading import assert_same, infer, read, schema_of

fuzz = settings(max_examples=int(os.environ.get("CTR_FUZZ_EXAMPLES", 100)))
SEEDS = {
    "csv": b'click,a,n,t,l\n1,x,1.5,2024-01-02 03:04:05+01:00,"p,q,r"\n'
    b'0,"y ""z""",-2e3,25/12/2024 1:00 PM,[p]\n',
    "jsonl": b'{"click":1,"a":"x","n":-1.5e2,"t":1700000000}\n'
    b'{"click":false,"a":null,"l":["p\\n"],"m":{"k":1}}\n',
    "csv with colons": b'click::a::n\n1::"x::y"::$1,200.50\n0::10:30::$3\n',
    "libsvm": b"1 qid:1 1:0.5 02:1 # note\n-1 qid:1 3:1e-3\n",
    "libffm": b"1 0:1:0.5 1:2:1\n0 2:3:1\n",
    "vw": b"1 2 'tag |a:2 x y:0.5 |b z:red\n-1 | 05\n",
}
PIECES = [bytes([byte]) for byte in b"\0\t\n\r \"'#,-.09:;[\\]e{|}\x1d\x1e\x1f\xff"]
PIECES += [
    b"1e999",
    b"9" * 25,
    b"nan",
    b"qid:",
    b"\xc2\xa0",
    b"\\ud800",
    b"Jan",
    b'""',
    b"x" * 70,
    b"\xc2\xb2",
]
JUNK = st.lists(st.sampled_from(PIECES) | st.binary(max_size=2), max_size=5).map(b"".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5
)


@st.composite
def damaged(draw, data):
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.sampled_from(range(len(data) + 1)))
        data = data[:at] + draw(JUNK) + data[at + draw(st.sampled_from([0, 0, 1, 3, 20, 999])) :]
    return data


def assert_well_formed(rows, schema):
    assert rows.keys.shape == (len(rows), len(schema.key_names))
    assert rows.numbers.shape == (len(rows), len(schema.number_names))
    assert rows.label is None or set(rows.label.tolist()) <= {0, 1}
    assert (np.isfinite(rows.weights) & (rows.weights >= 0)).all()
    assert (rows.items is not None) == bool(schema.item_names)
    if items := rows.items:
        assert items.offsets[[0, -1]].tolist() == [0, len(items.key)]
        assert len(items.offsets) == len(rows) + 1
        assert (np.diff(items.offsets) >= 0).all()
        assert items.key.all()
        assert not np.isnan(items.value).any()
        assert ((items.column >= 0) & (items.column < len(schema.item_names))).all()


@pytest.mark.parametrize("name", SEEDS)
@fuzz
@given(data=st.data(), skip=st.booleans(), told=st.booleans())
def test_damaged_files(name, write, data, skip, told):
    schema = infer(write(SEEDS[name], "seed"))
    options = ReadOptions(format=name.split()[0] if told else None, skip_bad_rows=skip)
    source = open_source(write(data.draw(damaged(SEEDS[name] * 2)), "damaged"), options)
    for choose in (lambda: schema, lambda: source.infer(Roles(label="click"))):
        with suppress(CTRError):
            chosen = choose()
            for rows in source.rows(chosen, labelled=True):
                assert_well_formed(rows, chosen)


@pytest.mark.parametrize("name", SEEDS)
@fuzz
@given(data=st.data())
def test_damaged_messages_are_read_alike_alone_and_together(name, write, data):
    schema = infer(write(SEEDS[name], "seed"))
    parser = LineParser(schema, ReadOptions(), SEEDS[name], "topic")
    lines = SEEDS[name].splitlines()[-2:] * 2
    messages = [data.draw(damaged(line)) for line in lines]
    rows, bad = parser.parse(messages, labelled=True)
    alone = [parser.parse([message], labelled=True) for message in messages]
    assert_well_formed(rows, schema)
    assert_same(rows, Rows.concat([part for part, _ in alone]))
    assert bad == [(index, reasons[0][1]) for index, (_, reasons) in enumerate(alone) if reasons]
    assert len(rows) + len(bad) == len(messages)
    buffer = b"\n".join(messages)
    assert buffer.rstrip() == b"".join(parser.cut(buffer, final=True)).rstrip()


@fuzz
@given(damaged(b'{"a": "x", "b": -10.5e+2, "c": true, "d":null}'))
def test_json_is_accepted_only_if_python_accepts_it(line):
    parser = LineParser(schema_of(a="category"), ReadOptions(), b'{"a":1,"b":1,"c":1,"d":1}', "topic")
    rows, bad = parser.parse([line], labelled=False, keep=["a"])
    if not bad:
        value = json.loads(line.decode().strip("".join(map(chr, range(33))))).get("a")
        assert not isinstance(value, str) or rows.text["a"][0] == value.encode(errors="replace").decode()


@fuzz
@given(st.lists(st.fixed_dictionaries({"click": st.booleans(), "a": VALUES}), min_size=1, max_size=4))
def test_any_values(records):
    for kind in ("category", "number", "integer", "time", "list", "sparse"):
        with suppress(CTRError):
            assert_well_formed(from_records(records, schema_of(a=kind), labelled=True), schema_of(a=kind))
    with suppress(CTRError):
        assert_well_formed(read(records), infer(records))


SPELT = {
    "($1,200.50)": Column("a", "number", spelling="amount", units=("$",), markers=("?",)),
    "-1 days +23:59:59.5": Column("a", "number", spelling="duration"),
    "P1DT2H3.5M": Column("a", "category", spelling="duration"),
    "11:45:10 PM +02:00": Column("a", "integer", spelling="time of day"),
    "v4.10.2-beta": Column("a", "integer", spelling="version"),
    "(-inf, 1.5e3]": Column("a", "integer", spelling="interval"),
    "2024-01-02": Column("a", "category", spelling="date"),
    "Cheap flights, 東京都": Column("a", "category", has_words=True),
    "[0.5, -1e-3, 2]": Column("a", "vector", size=3),
    "(3,[0,2],[0.5,1.5])": Column("a", "vector"),
    "(9000,[0,2],[0.5,1.5])": Column("a", "sparse", spelling="indices"),
    '{"type":0,"size":3,"indices":[1],"values":[0.5]}': Column("a", "vector", size=3),
    "t1:0.5,t2:2": Column("a", "list", spelling="pairs"),
    '[{"k": [1]}]': Column("a", "list", spelling="json"),
    "{'ad_id': 7, 'k': {'x': None}}": Column("a", "sparse", id_fields=("ad_id",)),
}


@pytest.mark.parametrize("seed", SPELT)
@fuzz
@given(data=st.data())
def test_damaged_cells_of_each_spelling(seed, data):
    cells = [seed, *(data.draw(damaged(seed.encode())).decode(errors="replace") for _ in range(2))]
    schema, records = Schema((SPELT[seed],), "click"), [{"click": 1, "a": cell} for cell in cells]
    alone = [read(records[:1], schema)]
    for record in records[1:]:
        with suppress(CTRError):
            alone.append(from_records([record], schema, labelled=True))
    together = read(records, schema, skip_bad_rows=True)
    assert_well_formed(together, schema)
    if not any(cell.startswith(("\x1d", "\x1e")) for cell in cells):  # a record takes these for native lists
        assert_same(together, Rows.concat(alone))
    with suppress(CTRError):
        assert_well_formed(read(records), infer(records))


@fuzz
@given(damaged(b'Report\nad,click,shown\na,1,"1,200"\nb,--,3\nTotal: all,1,1203\n'))
def test_damaged_exports(write, text):
    with suppress(CTRError):
        rows = read(path := write(text), infer(path, impressions="shown"))
        assert ((rows.labels >= 0) & (rows.labels <= 1) & (rows.weights >= 0)).all()

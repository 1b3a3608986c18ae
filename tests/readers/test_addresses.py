"""URLs, IP addresses and emails give the parts that rows share."""

import ipaddress
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctr
from ctr.readers.inference.description import describe
from ctr.readers.values.addresses import part_cells
from ctr.readers.values.cells import Cells
from ctr.schema import Column
from tests.readers.doors import assert_scores_alike
from tests.readers.reading import infer, keys_of, read

ROWS = 1500
RANDOM = np.random.default_rng(0)
OWNERS = RANDOM.integers(20, size=ROWS).tolist()
CLICKS = (RANDOM.random(ROWS) < np.where(np.array(OWNERS) % 2, 0.7, 0.1)).astype(int)
# The part that each spelling shares, and the address of an owner in a row.
SPELLINGS = {
    "url": ("host", lambda owner, row: f"https://site{owner}.example/p?cid={row:x}"),
    "url with commas": ("host", lambda owner, row: f"//s{owner}.example/?at={row}" + ",7" * (row % 4)),
    "url with no scheme": ("host", lambda owner, row: f"www.site{owner}.example/{row}"),
    "ipv4": ("network", lambda owner, row: f"10.{owner}.{row % 251}.{row // 251}"),
    "ipv4 and port": ("subnet", lambda owner, row: f"192.168.{owner}.{row % 5}:{1024 + row}"),
    "ipv6": ("subnet", lambda owner, row: f"2001:db8:{owner:x}::{row + 4096}"),
    "email": ("domain", lambda owner, row: f"u{row}@{'Mm'[row % 2]}ail{owner}.example"),
}


def log(spell):
    return pd.DataFrame({"click": CLICKS, "x": [spell(owner, row) for row, owner in enumerate(OWNERS)]})


def part_texts(texts, part):
    return part_cells(Cells.of(texts), part).texts()


def assert_tells_owners(keys):
    assert len(set(zip(keys.tolist(), OWNERS, strict=True))) == len(set(keys.tolist())) == len(set(OWNERS))


@pytest.mark.parametrize("name", SPELLINGS)
def test_addresses_that_never_recur_are_read_as_their_part(name):
    part, spell = SPELLINGS[name]
    schema = infer(log(spell))
    assert schema.columns[0].kind == "category"
    assert f"x (only its {schema.columns[0].reduced_to}" in describe(schema)
    position = schema.key_names.index("x" if schema.columns[0].reduced_to == part else f"x:{part}")
    assert_tells_owners(read(log(spell), schema).keys[:, position])


@pytest.mark.parametrize("name", ["url", "ipv6", "email"])
def test_addresses_that_recur_are_kept_beside_their_part(name):
    part, spell = SPELLINGS[name]
    frame = log(lambda owner, row: spell(owner, row % 6))
    schema = infer(frame)
    assert schema.key_names == ("x", f"x:{part}")
    keys = read(frame, schema).keys
    assert keys[:, 0].tolist() == keys_of(*frame.x)
    assert_tells_owners(keys[:, 1])


def test_the_words_of_urls_are_kept_beside_their_host():
    words = ["red", "shoes", "cheap", "flights", "news", "sport", "hotel"]
    frame = log(lambda owner, row: f"https://s{owner}.example/{words[row % 7]}-{words[row % 5]}/{row}")
    assert infer(frame).columns == (Column("x", "text", parts=("host",)),)
    assert_tells_owners(read(frame).keys[:, 0])


@pytest.mark.parametrize(
    "url",
    ["HTTPS://Shop.Example:8443/a", "http://me:pw@a.example?b@c", "http://[::1]:80/", "app://com.news#top"],
)
def test_a_host_is_that_of_the_standard_library(url):
    assert part_texts([url], "host")[0].strip("[]") == urlsplit(url).hostname


@pytest.mark.parametrize(
    ("text", "part", "expected"),
    [
        (" WWW.A.example./x//y ", "host", "a.example"),
        ("Ann <ann@Mail.example>", "domain", "mail.example"),
        ("::ffff:10.1.2.3", "network", "10.1."),
        ("10.1.2.*", "subnet", "10.1.2."),
        ("[2001:db8::1]:443", "network", "2001:0db8"),
        ("no:address", "network", "no:address"),
        ("//", "host", ""),
    ],
)
def test_other_spellings_of_addresses(text, part, expected):
    assert part_texts([text], part) == [expected]


@settings(deadline=None)
@given(st.ip_addresses(), st.integers(0, 31))
def test_addresses_share_a_part_just_if_they_share_that_network(address, bit):
    if getattr(address, "ipv4_mapped", None):
        address = address.ipv4_mapped
    other = type(address)(int(address) ^ (1 << (bit if address.version == 4 else bit + 75)))
    for part, bits in {"network": {4: 16, 6: 32}, "subnet": {4: 24, 6: 48}}.items():
        network = ipaddress.ip_network((address, bits[address.version]), strict=False)
        first, second = part_texts([address.compressed, other.exploded.upper()], part)
        assert (first == second) == (other in network)


def test_other_cells_are_values_of_their_own_or_missing():
    schema = infer(log(SPELLINGS["url"][1]))
    keys = read(
        pd.DataFrame({"x": ["direct", None, "N/A", "http://a.example/1"]}), schema, labelled=False
    ).keys
    assert keys[:, 0].tolist() == keys_of("direct", "", "", "a.example")


def test_lists_of_addresses_and_declared_categories_have_no_parts():
    lists = log(
        lambda owner, row: ",".join(f"http://s{owner + n}.example/{row % 9}" for n in range(row % 3 + 1))
    )
    assert infer(lists).columns == (Column("x", "list"),)
    assert infer(log(SPELLINGS["url"][1]), categorical=("x",)).columns == (Column("x", "category"),)


def test_a_model_of_parts_scores_alike_from_every_input(tmp_path):
    frame = log(SPELLINGS["url"][1])
    frame["ip"] = [f"10.{row % 3}.{row % 11}.{row % 4}" for row in range(ROWS)]
    frame["ts"] = pd.date_range("2025-03-03", periods=ROWS, freq="20min").astype(str)
    model = ctr.train(frame[:1400], {"search": False, "members": ["ftrl"]}, label="click", threads=1)
    assert model.schema.key_names[:4] == ("x", "ip", "ip:subnet", "ip:network")
    scores = assert_scores_alike(model, frame[1400:].to_dict("records"), tmp_path)
    is_odd = np.array(OWNERS[1400:]) % 2 == 1
    assert scores[is_odd].min() > scores[~is_odd].max()
    assert model.explain(frame[1400:])["x"].abs().mean() > 0.3


def test_urls_that_never_outlast_a_request_keep_their_host():
    frame = log(SPELLINGS["url"][1]).assign(ts=pd.date_range("2025-03-03", periods=ROWS, freq="20min"))
    frame = frame.loc[frame.index.repeat(3)].assign(click=RANDOM.integers(2, size=3 * ROWS))
    model = ctr.train(frame, {"search": False, "members": ["ftrl"]}, label="click", threads=1)
    assert model.schema.columns[0] == Column("x", "category", reduced_to="host")

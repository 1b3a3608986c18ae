import numpy as np
import pandas as pd
import pytest

from ctr.errors import DataError, SettingError
from ctr.readers import describe, open_source
from ctr.schema import Roles
from tests.readers.reading import infer, items_of, keys_of, read

ROWS = 5000
RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.geometric(0.08, ROWS)
CLICKS = RANDOM.random(ROWS) < COUNTS / (COUNTS + 20)


def drawn(*values):
    return RANDOM.choice(np.array(values, object), ROWS)


CASES = {
    "site": (drawn("a", "b", None), "category"),
    "flag": (drawn(True, False), "category"),
    "price": (drawn("1.5", "2", "NA", "inf"), "number"),
    "reading": (RANDOM.random(ROWS), "number"),
    "visits": (COUNTS, "number"),
    "visits_relabelled": (RANDOM.permutation(1000)[COUNTS], "integer"),
    "noise": (RANDOM.integers(0, 50, ROWS), "integer"),
    "bytes": (RANDOM.integers(0, 2**30, ROWS), "integer"),
    "dirty": (np.where(np.arange(ROWS) % 100, RANDOM.random(ROWS).astype(str), "?"), "number"),
    "empty": (drawn(None), "integer"),
    "user_id": (RANDOM.permutation(COUNTS), "integer"),
    "userId": (RANDOM.permutation(COUNTS) + 1_700_000_000, "integer"),
    "visits_per_ip": (COUNTS, "number"),
    "micros": (COUNTS * 10**9, "number"),
    "hashed": (COUNTS % 99 * 2**56, "category"),
    "place": (np.arange(ROWS) % 25, "integer"),
    "seconds_since_id": (np.argsort(np.argsort(COUNTS + RANDOM.random(ROWS))) ** 2, "number"),
    "padded": (drawn("007", "012", "120"), "category"),
    "hex": (drawn("12345e67", "00123456", "68fd1e64"), "category"),
    "version": (drawn("10.2.11", "11.1.10"), "integer"),
    "counter": (np.arange(ROWS), "ignore"),
    "shuffled": (RANDOM.permutation(ROWS), "ignore"),
    "request": ([f"r{n:x}" for n in range(ROWS)], "ignore"),
    "created_at": (COUNTS + 1_700_000_000, "time"),
    "hour": (RANDOM.integers(0, 24, ROWS), "integer"),
    "anything": (drawn("2024-01-02T03:04:05"), "time"),
    "tags": (drawn("10129,10024", "10024", "1,2,3"), "list"),
    "triples": (drawn("101,102,103", "104,105", "106"), "list"),
    "genres": (drawn("Action|Film Noir", "Drama", "Drama|War|Sci-Fi"), "list"),
    "bracketed": (drawn("['a', 'b']", "[]"), "list"),
    "city": (drawn("Paris, TX", "Rome, GA", "London"), "category"),
    "prose": (drawn("Well, it is a fine day, is it not", "Buy now, pay later"), "category"),
}


@pytest.mark.parametrize("name", CASES)
def test_kinds(name, write):
    values, kind = CASES[name]
    frame = pd.DataFrame({"click": CLICKS, name: values, "other": 0.5})
    assert infer(frame).columns[0].kind == kind
    assert infer(write(frame.to_csv(index=False))) == infer(frame)


def test_a_tiny_sample_has_no_row_ids():
    assert infer([{"click": n % 2, "site": f"s{n}"} for n in range(20)]).names("category") == ("site",)


def test_declared_roles_win(log):
    roles = {"ignore": ("site",), "categorical": ("PRICE",), "numeric": ("slot",), "lists": ("mobile",)}
    schema = infer(log.assign(w=2), label="Click", weight="w", **roles)
    assert [column.kind for column in schema.columns] == [
        "ignore",
        "number",
        "category",
        "list",
        "time",
        "list",
    ]
    assert (schema.label, schema.weight, schema.time) == ("click", "w", "seen")
    assert "ignore    site" in describe(schema)
    assert len(read(log.drop(columns="site"), schema, labelled=False)) == len(log)


@pytest.mark.parametrize(
    ("roles", "error", "message"),
    [
        ({"label": "clik"}, DataError, "no label column 'clik'; did you mean 'click'"),
        ({"label": None}, SettingError, "`columns.label`"),
        ({"ignore": ("sight",)}, DataError, "no `columns.ignore` column 'sight'"),
        (
            {"ignore": ("site",), "numeric": ("site",)},
            SettingError,
            "both `columns.ignore` and `columns.numeric`",
        ),
        ({"weight": "click"}, SettingError, "`columns.weight`"),
    ],
)
def test_impossible_roles(roles, error, message, log):
    with pytest.raises(error, match=message):
        infer(log, **roles)


def test_every_inference_is_kept_with_its_evidence_and_its_option(log):
    schema = infer(log, categorical=("site",))
    inferred = {(each.kind, each.name) for each in schema.columns if each.name != "site"} | {
        ("order by", "seen")
    }
    assert {(each.subject, each.value) for each in schema.decisions} == inferred
    assert all(each.evidence and "`columns." in each.override for each in schema.decisions)


def test_numbers_that_grow_with_time_are_ids_and_those_that_only_drift_are_not():
    frame = pd.DataFrame({"click": CLICKS, "ts": 1_700_000_000 + 60 * np.arange(ROWS)})
    frame = frame.assign(newest=np.arange(ROWS) // 50 + COUNTS % 5, views=COUNTS + np.arange(ROWS) // 500)
    assert infer(frame).names("category") == ("newest",)


def test_derived_features_can_be_declared():
    times = pd.to_datetime(60 * np.arange(ROWS) + 1_700_000_000, unit="s")
    frame = pd.DataFrame(
        {"click": CLICKS, "a": times, "b": times[::-1], "n": COUNTS % 3, "tags": list(CASES["tags"][0])}
    )
    assert infer(frame, derived=()).derived_names == ()
    names = ("b - a", "b:date", "n in tags")
    assert infer(frame, derived=names).derived_names == names
    with pytest.raises(SettingError, match="did you mean 'n in tags'"):
        infer(frame, derived=("n in tag",))


def test_labels_given_apart():
    schema = open_source(pd.DataFrame({"label": COUNTS})).infer(Roles(), labels=CLICKS)
    assert (schema.label, schema.names("number")) == ("label_", ("label",))


@pytest.mark.parametrize(
    "cell", ["1,b", " 1 , b,", '[1, "b"]', "['1', 'b']", "{1,b}", [1.0, None, "b"], (1, "b")]
)
def test_a_list_gives_one_token_an_item(cell):
    data = [{"click": 1, "tags": cell}, {"click": 0, "tags": None}]
    rows = read(data, infer(data, lists=("tags",)))
    assert items_of(rows) == [[(0, key, 1) for key in keys_of("1", "b")], []]


def test_real_logs(datasets):
    criteo = infer(datasets / "criteo/train.csv")
    assert criteo.names("number", "integer") == tuple(f"I{n}" for n in range(1, 14))
    assert len(criteo.names("category")) == 26
    avazu = infer(datasets / "avazu/train.csv")
    assert (avazu.names("ignore"), avazu.time, avazu.names("number")) == (("id",), "hour", ())
    assert len(infer(datasets / "amazon/train.csv", "ACTION").key_names) == 9
    ipinyou = infer(datasets / "ipinyou/train.csv", "IsClick")
    assert (ipinyou.names("ignore"), ipinyou.names("list")) == (("BidID",), ("UserTag",))

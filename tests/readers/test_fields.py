"""Fields inside objects are columns, named by their path. The oracle is the table that pandas flattens."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import DataError
from ctr.evaluation.models import evaluate_model
from ctr.readers import LineParser, from_records
from ctr.schema import ReadOptions
from tests.readers.doors import assert_scores_alike, write_lines
from tests.readers.reading import assert_same, infer, items_of, keys_of, read

ROWS = 600
RANDOM = np.random.default_rng(0)
RECORDS = [
    {
        "request": {
            "ts": 1709251200 + 600 * row,
            "ad": f"a={ad}",
            "geo": {"city": f"c{row % 7}", "height": row / 8} if row % 5 else None,
            "tags": [f"t{n}" for n in range(row % 4)],
        },
        "site": f"s{row % 3}",
        "user": {"id": 2**62 + row % 50, "is_new": row % 4 == 0},
        "outcome": {"click": int(RANDOM.random() < (0.7 if ad % 2 else 0.1))},
    }
    for row, ad in enumerate(RANDOM.integers(10, size=ROWS).tolist())
]
FLAT = pd.json_normalize(RECORDS).drop(columns="request.geo")
LABEL = "outcome.click"


@pytest.fixture(scope="module")
def model():
    return ctr.train(RECORDS, {"search": False, "members": ["ftrl"]}, label=LABEL, threads=1)


@pytest.mark.parametrize("form", ["dicts", "frame", "jsonl", "parquet", "csv"])
@pytest.mark.parametrize("roles", [{}, {"time": "request.ts", "weight": "user.is_new", "group": "user.id"}])
def test_nested_rows_are_read_as_the_flat_table(form, roles, tmp_path):
    frame = pd.DataFrame(RECORDS)
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_csv(tmp_path / "log.csv", index=False)
    write_lines(RECORDS, tmp_path / "log.jsonl")
    data = {"dicts": RECORDS, "frame": frame}.get(form, tmp_path / f"log.{form}")
    schema, flat_schema = infer(data, LABEL, **roles), infer(FLAT, LABEL, **roles)
    assert schema.time == "request.ts"
    assert set(schema.columns) == set(flat_schema.columns)
    assert schema == replace(flat_schema, columns=schema.columns)
    assert_same(read(data, schema), read(FLAT, schema))


def test_nested_rows_score_alike_from_every_input(model, tmp_path):
    np.testing.assert_array_equal(
        assert_scores_alike(model, RECORDS[:60], tmp_path), model.predict(FLAT[:60])
    )


def test_evaluation_finds_the_label_and_the_time(model):
    nested, flat = (evaluate_model(model, data, by=["request.geo.city"]) for data in (RECORDS, FLAT))
    assert nested.to_json() == flat.to_json()


def test_an_estimator_credits_an_object_with_the_importance_of_its_fields():
    frame = pd.DataFrame(RECORDS).drop(columns="outcome").rename(columns={"request": "label"})
    fitted = ctr.CTRClassifier({"search": False}, members=["ftrl"], n_jobs=1).fit(
        frame, FLAT[LABEL].to_numpy()
    )
    assert fitted.feature_importances_.sum() == pytest.approx(1)
    assert fitted.feature_importances_[0] > 0.7


def test_an_object_declared_a_list_is_a_bag():
    records = [{"click": row % 2, "x": {"f0": 0.5, "f1": 2}} for row in range(ROWS)]
    rows = read(records, infer(records, lists=("x",)))
    assert items_of(rows)[0] == [(0, *keys_of("f0"), 0.5), (0, *keys_of("f1"), 2)]


def test_a_candidate_takes_the_fields_that_its_object_lacks_from_the_context(model):
    context = RECORDS[1]
    changes = [{"ad": "a=1"}, {"ad": None}, {"geo": {"city": "c3"}}, {}]
    flat = FLAT.iloc[[1] * 4].reset_index(drop=True)
    flat.loc[[0, 1], "request.ad"] = ["a=1", None]
    flat.loc[2, "request.geo.city"] = "c3"
    scores = model.rank(context, [{"request": change} for change in changes])
    np.testing.assert_allclose(scores, model.predict(flat), rtol=1e-5)
    np.testing.assert_allclose(model.rank(context, [{"request.ad": "a=1"}]), scores[:1], rtol=1e-5)


def test_a_record_must_have_each_object_but_not_each_field(model):
    assert model.predict_one(RECORDS[1] | {"user": {}}) == model.predict_one(RECORDS[1] | {"user": None})
    without_user = {name: value for name, value in RECORDS[1].items() if name != "user"}
    with pytest.raises(DataError, match=r"no fields 'user\.id', 'user\.is_new'"):
        model.predict_one(without_user)
    with pytest.raises(DataError, match=r"no column 'user\.id'"):
        model.predict([without_user])
    with pytest.raises(DataError, match="'user' is not a mapping"):
        model.predict_one(RECORDS[1] | {"user": 7})
    with pytest.raises(DataError, match=r"row 2: column 'user': '7' is not a mapping"):
        model.predict([RECORDS[1], RECORDS[1] | {"user": 7}])


def test_a_misspelt_field_is_refused(model):
    with pytest.raises(DataError, match=r"no label column 'outcome\.clik'.*outcome\.click"):
        infer(RECORDS, "outcome.clik")
    with pytest.raises(DataError, match=r"no column 'user\.idd'"):
        read(RECORDS, model.schema, keep=["user.idd"])


def test_a_stream_may_begin_without_an_object_and_mix_flat_records(model):
    parser = LineParser(model.schema, ReadOptions(), b'{\n"meta": {"id": 5}\n}', "topic")
    assert "meta.id" in parser.columns
    records = [RECORDS[1] | {"meta": {"id": 6}}, FLAT.to_dict("records")[2], RECORDS[3] | {"user": "u"}]
    rows, faults = parser.parse(
        [json.dumps(each).encode() for each in records], labelled=True, keep=["meta.id"]
    )
    assert faults == [(2, "column 'user': 'u' is not a mapping of fields to values")]
    assert rows.text["meta.id"].tolist() == ["6", ""]
    assert_same(replace(rows, text={}), read(FLAT[1:3], model.schema))


def test_ignoring_an_object_ignores_its_fields_without_a_role(caplog):
    records = [
        each | {"outcome": each["outcome"] | {"paid": {"euros": row}}} for row, each in enumerate(RECORDS)
    ]
    source = ctr.readers.open_source(records)
    schema = source.infer(ctr.schema.Roles(label=LABEL, ignore=("outcome", "user", "request.geo")))
    assert schema.feature_names == ("request.ts", "request.ad", "request.tags", "site")
    assert sum(map(len, source.rows(schema, labelled=True))) == ROWS
    assert not caplog.text


@pytest.mark.parametrize("keys", [30, 500])
def test_a_bag_of_features_stays_whole_inside_a_record(keys):
    records = [{"click": row % 2, "x": {"ad": "a", "bag": {f"f{row % keys}": 0.5}}} for row in range(ROWS)]
    schema = infer(records)
    assert [(column.name, column.kind) for column in schema.columns] == [
        ("x.ad", "category"),
        ("x.bag", "sparse"),
    ]
    rows = from_records(records[:2], schema, labelled=True)
    assert items_of(rows) == [[(0, key, 0.5)] for key in keys_of("f0", "f1")]
    assert_same(read(records[:2], schema), rows)


def test_a_field_that_inference_did_not_see_is_reported(monkeypatch, caplog):
    monkeypatch.setattr("ctr.readers.inference.sampler.SAMPLE_ROWS", 100)
    read([{"click": row % 2, "x": {"a": "a"} | ({"b": 1} if row > 500 else {})} for row in range(ROWS)])
    assert "lack 'x.b'" in caplog.text


def test_a_column_with_a_dot_is_not_looked_for_in_plain_values():
    frame = pd.DataFrame({"click": [0, 1], "price": [1.5, 2.5], "price.1": [0.5, 3.5]})
    for schema in (infer(frame), infer(frame.drop(columns="price"))):
        with pytest.raises(DataError, match=r"no column 'price\.1'"):
            read(frame.drop(columns="price.1"), schema)

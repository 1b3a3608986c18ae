"""Ranking gives the scores of `predict`, however the columns are split."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctr
from ctr.serving.calls import parse
from ctr.serving.published import warm_up

MEMBERS = ["gbdt", "ftrl", "fm", "ffm", "probit", "net"]


@pytest.fixture(scope="module")
def log():
    """A column of each kind, with an age between two times and an id that occurs in a list."""
    random, count = np.random.default_rng(0), 1500
    item = random.integers(40, size=count)
    history = [[f"i{each}" for each in random.integers(40, size=random.integers(8))] for _ in range(count)]
    shown = pd.Timestamp("2025-01-06") + pd.to_timedelta(np.arange(count) * 900, "s")
    age, price = random.integers(1, 90_000, count), random.random(count)
    seen = np.array([f"i{each}" in own for each, own in zip(item, history, strict=True)])
    words = ["red", "cheap", "shoes", "new", "café", "best", "hat", "sale", "blue", "big", "old", "top"]
    frame = {
        "shown": shown.strftime("%FT%TZ"),
        "published": (shown - pd.to_timedelta(age, "s")).strftime("%FT%TZ"),
        "item_id": [f"i{each}" for each in item],
        "history": history,
        "tags": [[f"t{each}" for each in random.integers(9, size=random.integers(3))] for _ in range(count)],
        "title": [" ".join(random.choice(words, 5)) for _ in range(count)],
        "embedding": random.normal(size=(count, 3)).round(3).tolist(),
        "price": [f"${100 * each:.2f}" for each in price],
        "wait": [f"0:{each:02}:30" for each in random.integers(60, size=count)],
        "clock": [f"{each:02}:15" for each in random.integers(24, size=count)],
        "app": [f"1.{each}.2" for each in random.integers(12, size=count)],
        "slot": random.integers(5, size=count),
        "site": random.choice(["a", "b", "c", None], count),
        "click": (random.random(count) < 0.1 + 0.3 * seen + 0.3 * (age < 30_000) + 0.2 * price).astype(int),
    }
    return json.loads(pd.DataFrame(frame).to_json(orient="records"))


@pytest.fixture(scope="module", params=["full", "compact"])
def model(request, log):
    settings = {"members": MEMBERS, "search": False, "gbdt.trees": 30, "gbdt.leaves": 40, "gbdt.min_rows": 5}
    settings |= {"features.auto_crosses": 2, "net.numbers": True, "columns.text": ["title"]}
    model = ctr.train(log, settings | {"columns.vectors": ["embedding"]}, label="click", threads=1)
    assert model.schema.gaps
    assert model.schema.matches
    model.ensembles[0].stacker.coefficients[:-1] = 0.3  # so that a fault in any member shows
    return ctr.compact(model) if request.param == "compact" else model


@given(st.data())
def test_any_split_scores_as_predict_does(model, log, data):
    own = data.draw(st.sets(st.sampled_from(model.schema.feature_names)))
    first, count = data.draw(st.integers(0, 1000)), data.draw(st.sampled_from([1, 3, 200]))
    context = log[first]
    candidates = [{name: row[name] for name in sorted(own)} for row in log[first : first + count]]
    if own and data.draw(st.booleans()):
        candidates[data.draw(st.integers(0, count - 1))].popitem()
    expected = model.predict([context | candidate for candidate in candidates])
    np.testing.assert_allclose(model.rank(context, candidates), expected, rtol=2e-5)

    indent = data.draw(st.sampled_from([None, 1]))
    body = json.dumps({"context": context, "candidates": candidates}, indent=indent).encode()
    np.testing.assert_allclose(parse("rank", body).score(model).probabilities, expected, rtol=2e-5)


def test_a_model_with_every_kind_of_column_can_be_served(model):
    warm_up(model)


def test_no_candidates_have_no_scores(model, log):
    assert model.rank(log[0], []).shape == (0,)


@pytest.mark.parametrize(
    ("context", "second", "message"),
    [
        ({}, {"price": "dear"}, "candidate 2: .*'price'"),
        ({}, {}, "candidate 2: there is no field 'price'"),
        ({}, 7, "candidate 2: expected a mapping"),
        ({"shown": "soon"}, {"price": "$2"}, "context: .*'shown'"),
        ({"site": ["a"]}, {"price": "$2"}, "context: field 'site' takes a single value"),
    ],
)
def test_an_error_names_the_candidate_and_the_field(model, log, context, second, message):
    shared = {name: value for name, value in log[0].items() if name != "price"} | context
    with pytest.raises(ctr.DataError, match=message):
        model.rank(shared, [{"price": "$1"}, second])

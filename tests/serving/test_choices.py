import json

import numpy as np
import pytest

import ctr

OWN = ("ad_id", "price")


def request(published, count=5, **options):
    rows = list(map(json.loads, published.rows[:count]))
    context = {name: value for name, value in json.loads(published.rows[0]).items() if name not in OWN}
    candidates = [{name: row[name] for name in OWN} | {"bid": row["scroll_depth"]} for row in rows]
    return {"context": context, "candidates": candidates, **options}


@pytest.mark.parametrize("count", [0, 5, 200, 1500])
@pytest.mark.parametrize("explore", [None, {"epsilon": 0.5}, {"temperature": 1}])
def test_the_server_chooses_as_python_does(server, published, count, explore):
    body = request(published, count, value="bid", top=3, explore=explore, seed=7)
    reply = server.client.post("/rank", json=body).json()
    choice = ctr.load(published.folder / "old.ctr").choose(**body)
    assert reply["order"] == choice.order.tolist()
    assert reply["propensities"] == pytest.approx(choice.propensities)
    assert (
        reply["model_version"] == choice.model_version == server.client.get("/health").json()["model_version"]
    )


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"explor": {"epsilon": 0.1}, "k": 1}, "does not take 'explor', 'k'; did you mean 'explore'?"),
        ({"explore": {"epsilon": 2}}, "epsilon must be"),
        ({"top": "3"}, "top must be"),
        ({"value": 1}, "value must be"),
        ({"value": "cpc"}, "neither the context nor any candidate has the field 'cpc'"),
        ({"value": "ad_id"}, "candidate 1: the value 'ad_id'"),
        ({"context": {}}, "'user_id', 'campaign', "),
    ],
)
def test_a_mistake_is_a_422(server, published, count, options, message):
    answer = server.client.post("/rank", json=request(published, count) | options)
    assert (answer.status_code, message in answer.json()["detail"]) == (422, True), answer.text


def test_predict_refuses_unknown_keys_and_names_all_absent_fields(server, published):
    row = json.loads(published.rows[0])
    assert server.client.post("/predict", json={"rows": [row], "top": 1}).status_code == 422
    lacking = {name: value for name, value in row.items() if name not in OWN}
    answer = server.client.post("/predict", json={"rows": [row, lacking]})
    assert answer.json()["detail"] == "row 2: there are no fields 'ad_id', 'price'"


def test_times_multiplies_two_models_and_follows_both(times_server, published):
    client, body = times_server.client, request(published)
    old, new = (ctr.load(published.folder / name) for name in ("old.ctr", "new.ctr"))
    reply = client.post("/rank", json=body).json()
    np.testing.assert_allclose(reply["probabilities"], old.rank(**body) * new.rank(**body), rtol=1e-5)
    rows = {"rows": [json.loads(published.rows[0])]}
    assert client.post("/predict", json=rows).json()["probabilities"] == pytest.approx(
        published.old[:1] * published.new[:1]
    )
    times_server.times.write_bytes(b"damaged")
    times_server.wait_for(lambda health: health["reload_error"])
    times_server.publish((published.folder / "new.ctr").read_bytes())
    assert times_server.wait_for(lambda health: health["model"]["version"] == 2)["reload_error"]
    ctr.save(old, times_server.times)
    times_server.wait_for(lambda health: not health["reload_error"])
    assert client.post("/rank", json=body).json()["model_version"] == f"{new.version}*{old.version}"

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import ctr

SEEN = [0, 3, 30, 300, 3000]


def appeal():
    return np.random.default_rng(0).normal(0, 0.6, 2000)


@pytest.fixture(scope="module")
def log():
    random = np.random.default_rng(1)
    ad = random.permutation(np.append(np.repeat(range(len(SEEN)), SEEN), random.integers(10, 1000, 30_000)))
    click = random.random(len(ad)) < expit(-1.5 + appeal()[ad])
    site = random.choice(list("abcdefgh"), len(ad))
    return pd.DataFrame({"ad": [f"ad{each}" for each in ad], "site": site, "click": 1 * click})


def ads(numbers):
    return pd.DataFrame({"ad": [f"ad{each}" for each in numbers], "site": "a"})


def in_logits(model, rows):
    probability = model.predict(rows)
    return model.uncertainty(rows) / (probability * (1 - probability))


@pytest.mark.parametrize("members", [["gbdt", "ftrl", "fm", "ffm"], ["ftrl"], ["probit"], ["gbdt"]])
def test_it_falls_as_an_id_is_seen(log, members, tmp_path):
    model = ctr.train(log, {"members": members, "search": False}, label="click")
    ctr.save(ctr.compact(model), tmp_path / "small.ctr")
    for each in (model, ctr.load(tmp_path / "small.ctr")):
        assert (np.diff(in_logits(each, ads(range(len(SEEN))))) < 0).all()
    before = model.uncertainty(ads([0]))
    model.learn(log.head(300).assign(ad="ad0", site=[f"s{each}" for each in range(300)]))
    assert model.uncertainty(ads([0])) < before / 2


def test_it_covers_the_truth_about_as_often_as_it_says(log):
    model = ctr.train(log, label="click")
    np.testing.assert_allclose(model.ensembles[0].id_variances, [0.36, 0.01], atol=0.06)
    for numbers in (np.arange(10, 1000), np.arange(1000, 2000)):  # seen about 30 times, and never
        errors = logit(model.predict(ads(numbers))) - (-1.5 + appeal()[numbers])
        assert np.mean(abs(errors) < in_logits(model, ads(numbers))) == pytest.approx(0.68, abs=0.07)


def test_impressions_count_and_not_the_rows_that_hold_them(log):
    counts = log.groupby(["ad", "site"], as_index=False).click.agg(click="sum", shown="size")
    model = ctr.train(counts, {"columns.impressions": "shown", "search": False}, label="click")
    assert (np.diff(in_logits(model, ads([0, 2, 3, 4]))) < 0).all()


def test_the_items_of_a_list_count_too(log):
    settings = {"columns.lists": ["ad"], "search": False}
    model = ctr.train(log.assign(ad=log.ad + ",all"), settings, label="click")
    rows = ads(range(len(SEEN)))
    assert (np.diff(in_logits(model, rows.assign(ad=rows.ad + ",all"))) < 0).all()


def test_a_model_of_numbers_alone_has_one(log):
    rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=500), "click": log.click[:500]})
    assert (ctr.train(rows, {"search": False}, label="click").uncertainty(rows) > 0).all()

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

import ctr
from ctr.dataset.rows import Rows
from ctr.evaluation import recalibrate
from ctr.evaluation.metrics import log_loss
from ctr.export import export
from ctr.model.offsets import with_effect, without_effect
from ctr.simulate import Simulation, frame
from ctr.streaming import StreamSettings, stream

QUICK = {"search": False, "gbdt.trees": 40}
FALLING = QUICK | {"columns.monotone": ["price:-"]}
PRICES = [-np.inf, -5, 0, *np.geomspace(1, 500, 60), 1e30, np.inf]


def shop(rows, seed=0):
    """Dearer items are better ones, and sell more. Yet each item sells less as its own price rises."""
    quality = np.random.default_rng(0).normal(size=40)
    random = np.random.default_rng(seed + 1)
    item = random.integers(40, size=rows)
    log_price = quality[item] + 0.5 * random.normal(size=rows)
    truth = expit(-1 + 1.5 * quality[item] - log_price)
    return pd.DataFrame(
        {
            "item": [f"i{each}" for each in item],
            "price": 20 * np.exp(log_price),
            "click": 1 * (random.random(rows) < truth),
        }
    )


def swept(model, rows, column="price", values=PRICES):
    """The probabilities of each row at each of the values, of shape (rows, values)."""
    repeated = rows.loc[rows.index.repeat(len(values))].assign(**{column: np.tile(values, len(rows))})
    return model.predict(repeated).reshape(len(rows), -1)


def assert_falls(model, rows):
    probabilities = swept(model, rows)
    assert (np.diff(probabilities) <= 0).all()
    assert (probabilities[:, 0] > probabilities[:, -1]).all()


@pytest.fixture(scope="module")
def model():
    return ctr.train(shop(20_000), FALLING, label="click")


def test_the_curve_is_the_effect_within_each_item(model):
    log = shop(20_000)
    assert np.corrcoef(np.log(log.price), log.click)[0, 1] > 0
    cheap, dear = logit(swept(model, log.head(1), values=[20 / np.e, 20 * np.e]))[0]
    assert dear - cheap == pytest.approx(-2, abs=0.25)


def test_a_true_constraint_costs_no_accuracy(model):
    later = shop(20_000, seed=1)
    free = ctr.train(shop(20_000), QUICK, label="click")
    assert log_loss(later.click, model.predict(later)) < log_loss(later.click, free.predict(later))


def test_the_reported_loss_is_that_of_the_real_rows():
    valid = shop(5000, seed=1)
    model = ctr.train(shop(5000), FALLING, label="click", valid=valid)
    by_member = model.predict_members(next(model.read(valid)))
    assert model.summary.scores[0].log_loss == pytest.approx(log_loss(valid.click, by_member[:, 0]), rel=1e-5)


def test_it_holds_for_every_member_in_a_stream_that_disagrees_and_after_compaction(tmp_path):
    members = {"members": ["gbdt", "ftrl", "fm", "ffm", "probit", "net", "forest"], "net.numbers": True}
    settings = QUICK | members | {"columns.monotone": ["price:-", "AGE:+"], "features.auto_crosses": 4}
    log = frame(Simulation(6000))
    model = ctr.train(log, settings, label="click")
    ctr.save(model, tmp_path / "first.ctr")
    later = frame(Simulation(5000, start=6000))
    later.assign(click=later.click * (later.price > 15)).to_csv(tmp_path / "later.csv", index=False)
    stream_settings = StreamSettings(guard=False, refresh_rows=2000)
    stream(tmp_path / "first.ctr", tmp_path / "later.csv", tmp_path / "state", stream_settings)
    learned = ctr.load(tmp_path / "state/model.ctr")
    assert learned.ensembles[0].rows_learned == 5000
    for each in (model, learned, ctr.compact(learned), recalibrate(model, later, "isotonic")):
        assert (np.diff(swept(each, log.head(40))) <= 0).all()
        assert (np.diff(swept(each, log.head(40), "age", range(100))) >= 0).all()
    assert_falls(learned, log.head(40))


@pytest.mark.parametrize("folds", [None, 2])
def test_it_holds_within_a_slate(folds):
    log = shop(8000).assign(page=np.arange(8000) // 4)
    spec = FALLING | {"columns.slate": "page", "columns.label": "click"}
    model = ctr.train_folds(log, spec, folds=folds).model if folds else ctr.train(log, spec)
    others = log.head(3).to_dict("records")
    first = [model.rank({}, [{"item": "i1", "price": price}, *others])[0] for price in PRICES]
    assert (np.diff(first) <= 0).all()


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (lambda log: log.assign(price=log.price.round().astype(int)), {}),
        (lambda log: log.assign(price=log.price.map("${:.2f}".format)), {}),
        (lambda log: log.assign(price=log.price.where(log.index % 5 > 0)), {"negative_rate": 0.5}),
        (lambda log: log.assign(price=1 * (log.price > 20)), {}),
        (lambda log: log.assign(shown=3, click=3 * log.click), {"columns.impressions": "shown"}),
        (lambda log: log.assign(price=-log.price + 500).drop(columns="item"), {}),
    ],
)
def test_it_holds_for_other_kinds_of_log(change, settings):
    log = change(shop(8000))
    model = ctr.train(log, FALLING | settings, label="click")
    assert_falls(model, log.head(20))
    assert model.predict(log).mean() == pytest.approx(shop(8000).click.mean(), rel=0.05)


def test_folds_the_classifier_and_the_models_own_spec_keep_it(model):
    log = shop(4000)
    assert_falls(ctr.train_folds(log, FALLING, label="click", folds=2).model, log.head(20))
    assert_falls(ctr.train(log, model.spec), log.head(20))
    classifier = ctr.CTRClassifier(monotone=["price:-"], spec=QUICK).fit(log[["item", "price"]], log.click)
    assert_falls(classifier.model_, log.head(20))


def test_a_field_of_an_ignored_object_can_be_monotone():
    rows = [
        {"item": row.item, "click": row.click, "ad": {"price": row.price, "note": "ab"[row.Index % 2]}}
        for row in shop(2000).itertuples()
    ]
    model = ctr.train(
        rows, QUICK | {"columns.monotone": ["ad.price:-"], "columns.ignore": ["ad"]}, label="click"
    )
    assert model.schema.monotone == (("ad.price", -1),)
    assert "ad.note" not in model.schema.feature_names


def test_an_export_that_would_lack_the_number_is_refused(model):
    with pytest.raises(ctr.SettingError, match="no tokens"):
        export(model, shop(10), io.BytesIO(), "libsvm")


def test_explanations_credit_the_curve(model):
    rows = shop(50, seed=2)
    parts = model.explain(rows)
    np.testing.assert_allclose(parts.iloc[:, 1:].sum(axis=1), logit(model.predict(rows)), atol=1e-5)
    assert np.corrcoef(parts.price, np.log(rows.price))[0, 1] < -0.95
    assert model.explanation().importance()["price"] > 0.2


@given(st.floats(-10, 10), st.sampled_from([0, 0.25, 1]), st.floats(0.001, 0.9))
def test_an_effect_can_be_put_back(effect, label, base_rate):
    rows = Rows(np.empty((1, 0)), np.empty((1, 0)), label=np.float32([label]), weight=np.float32([3]))
    back = with_effect(without_effect(rows, np.array([effect]), base_rate), np.array([effect]), base_rate)
    np.testing.assert_allclose([back.label, back.weight], [rows.label, rows.weight], rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns.monotone": ["price"]}, "entries like"),
        ({"columns.monotone": ["price:up"]}, "entries like"),
        ({"columns.monotone": ["prise:-"]}, "did you mean 'price'"),
        ({"columns.monotone": ["price:-", "price:+"]}, "both directions"),
        ({"columns.monotone": ["item:+"]}, "not a number"),
        ({"columns.monotone": ["click:+"]}, "given to both"),
        ({"columns.categorical": ["price"]}, "given to both"),
        ({"features.crosses": [["price", "item"]]}, "cannot be crossed"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ctr.CTRError, match=message):
        ctr.train(shop(500), FALLING | settings, label="click")

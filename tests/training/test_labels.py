"""Counts of clicks, named classes and positions, each against a control that was prepared by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import ctr
from ctr.errors import CTRError, DataError, SettingError
from ctr.evaluation import evaluate_model, recalibrate
from ctr.evaluation.metrics import log_loss
from ctr.streaming import stream
from ctr.training.checks.leaks import LeakError

QUICK = {"members": ["gbdt", "ftrl"], "bags": 1}
COUNTS = {"columns.impressions": "shown"}
LINEAR = {"members": ["ftrl"]}


def export(rows, ads, seed=0):
    """A platform's rows, and each one's true click rate."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"site": random.choice(list("abcde"), rows), "ad_id": random.permutation(rows) % ads}
    )
    truth = expit(np.random.default_rng(9).normal(-3, 0.6, ads)[frame.ad_id])
    frame["shown"] = np.ceil(random.lognormal(3.5, 1, rows)).astype(int)
    return frame.assign(click=random.binomial(frame.shown, truth)), truth


def one_to_a_row(frame):
    each = frame.loc[frame.index.repeat(frame.shown)]
    return each.assign(click=(each.groupby(level=0).cumcount() < each.click).astype(int)).drop(
        columns="shown"
    )


@pytest.fixture(scope="module")
def counted():
    return ctr.train(export(1000, 200)[0], LINEAR | COUNTS, label="click")


@pytest.mark.parametrize("ads", [200, 1000])
def test_counts_are_learned_as_their_impressions_would_be(ads):
    frame, truth = export(1000, ads)

    def expected_loss(model):
        p = model.predict(frame)
        return np.average(-truth * np.log(p) - (1 - truth) * np.log1p(-p), weights=frame.shown)

    model = ctr.train(frame, QUICK | COUNTS, label="click")
    assert (model.summary.positives, model.summary.impressions) == (frame.click.sum(), frame.shown.sum())
    assert expected_loss(model) < 1.005 * expected_loss(ctr.train(one_to_a_row(frame), QUICK, label="click"))


@pytest.mark.parametrize("spelling", ["words", "codes"])
def test_an_export_with_a_row_for_each_page_serves_new_pages_and_known_ones(spelling, tmp_path):
    random = np.random.default_rng(1)
    words = [f"w{chr(97 + n % 26)}{chr(97 + n // 26)}x" for n in range(150)]
    slugs = ["https://shop.example/" + "-".join(random.choice(words, 5)) for _ in range(4000)]
    frame = pd.DataFrame({"page": slugs if spelling == "words" else [f"p{n}" for n in range(4000)]})
    frame["rank"] = random.uniform(1, 40, 4000).round(2)
    frame["shown"] = np.ceil(random.lognormal(6, 1.5, 4000)).astype(int)
    for_new = -2.5 - 0.5 * np.log(frame["rank"])
    truth = expit(for_new + random.normal(0, 0.7, 4000))
    frame["click"] = random.binomial(frame.shown, truth)
    ctr.save(ctr.train(frame[:1000], QUICK | COUNTS, label="click"), tmp_path / "model.ctr")
    scores = ctr.load(tmp_path / "model.ctr").predict(frame)

    def loss(p, rows):
        return np.average((-truth * np.log(p) - (1 - truth) * np.log1p(-p))[rows], weights=frame.shown[rows])

    known, new = slice(1000), slice(1000, None)
    assert loss(scores, known) < 1.005 * loss(truth, known)
    assert loss(scores, new) < 1.01 * loss(expit(for_new + 0.7**2 / 2), new)

    model = ctr.load(tmp_path / "model.ctr")
    model.learn(frame[known].assign(click=random.binomial(frame.shown, truth)[known]))  # the next month
    assert model.ensembles[0].rows_learned == 1000
    assert loss(model.predict(frame), known) < 1.01 * loss(truth, known)


@pytest.mark.parametrize("member", ["fm", "ffm", "net", "probit", "forest", "adaboost"])
def test_every_member_learns_from_counts(member):
    frame, truth = export(1500, 30)
    p = ctr.train(frame, {"members": [member], "search": False} | COUNTS, label="click").predict(frame)
    assert np.corrcoef(p, truth)[0, 1] > 0.85
    assert np.average(p / truth, weights=frame.shown) == pytest.approx(1, abs=0.15)


def test_counts_are_evaluated_as_their_impressions_would_be(counted):
    frame = export(400, 200, seed=1)[0]
    short, long = (evaluate_model(counted, rows, by="site") for rows in (frame, one_to_a_row(frame)))
    assert (short.rows, short.positives) == (long.rows, long.positives)
    for name, estimate in long.metrics.items():
        assert list(vars(short.metrics[name]).values()) == pytest.approx(
            list(vars(estimate).values()), rel=1e-4
        )
    assert {s.value: s.rows for s in short.slices["site"]} == {s.value: s.rows for s in long.slices["site"]}
    short, long = (recalibrate(counted, rows).predict(frame) for rows in (frame, one_to_a_row(frame)))
    np.testing.assert_allclose(short, long, rtol=1e-4)


@pytest.mark.parametrize(
    "closing",
    [
        "Total: Account,--,{shown},{click}\nTotal: Search,--,1,0",
        "Totalt,,{shown},{click}",
        "全部,0,{shown},{click}",
        "Total,{click}",
    ],
)
def test_titles_and_totals_are_not_data(closing, tmp_path, counted):
    frame = export(1000, 200)[0]
    totals = closing.format(shown=frame.shown.sum(), click=frame.click.sum())
    (tmp_path / "a.csv").write_text(
        f'Ad report\n"May 1, 2024 - May 31, 2024"\n{frame.to_csv(index=False)}{totals}\n'
    )
    model = ctr.train(tmp_path / "a.csv", LINEAR | COUNTS, label="click")
    np.testing.assert_array_equal(model.predict(tmp_path / "a.csv"), counted.predict(frame))
    assert evaluate_model(model, tmp_path / "a.csv").rows == frame.shown.sum()


def test_an_advertiser_may_be_called_total(counted):
    frame = export(100, 50)[0].sort_values("shown", ascending=False).assign(site=["a"] * 99 + ["Total"])
    assert len(counted.predict(frame)) == 100


def test_a_stream_learns_counts_as_the_model_does(counted, tmp_path):
    frame = export(600, 200, seed=2)[0]
    (tmp_path / "a.csv").write_text(
        f"{frame.to_csv(index=False)}Total,--,{frame.shown.sum()},{frame.click.sum()}\n"
    )
    ctr.save(counted, tmp_path / "m.ctr")
    summary = stream(tmp_path / "m.ctr", tmp_path / "a.csv", tmp_path / "state")
    twin = counted.copy()
    before = np.repeat(twin.learn(frame), frame.shown)
    assert summary.figures["log_loss"] == pytest.approx(log_loss(one_to_a_row(frame).click, before), rel=1e-5)
    np.testing.assert_allclose(ctr.load(tmp_path / "state/model.ctr").predict(frame), twin.predict(frame))


def test_figures_that_follow_from_the_clicks_are_all_named():
    frame = export(1000, 200)[0]
    frame = frame.assign(
        a=[f"{rate:.2%}" for rate in frame.click / frame.shown],
        b=frame.click * 0.37,
        Clicks_all=frame.click + frame.shown // 50,
        Cost=1.5,  # by its values no leak, whatever its name
        max_cpc=frame.shown / 7,
    )
    with pytest.raises(LeakError, match=r"columns.ignore=\['a', 'b', 'Clicks_all'\]"):
        ctr.train(frame, COUNTS, label="click")


def test_a_column_may_be_named_by_a_number():
    frame = one_to_a_row(export(60, 10)[0])[["click", "site", "ad_id"]]
    numbered = frame.set_axis([0, 1, 2], axis=1)
    model = ctr.train(numbered, LINEAR, label=0)
    assert (model.schema.label, model.summary.positives) == ("0", frame.click.sum())


def test_a_named_class_is_the_click(tmp_path):
    frame = one_to_a_row(export(60, 10)[0]).reset_index(drop=True)
    worded = frame.assign(
        click=np.where(frame.click, "Opened", np.where(frame.index % 2, "ignored", "bounced"))
    )
    model, control = (
        ctr.train(rows, LINEAR | more, label="click")
        for rows, more in ((worded, {"columns.positive": "opened"}), (frame, {}))
    )
    np.testing.assert_array_equal(model.predict(frame), control.predict(frame))
    assert evaluate_model(model, worded).log_loss == evaluate_model(control, frame).log_loss
    with pytest.raises(DataError, match="is not 'opened' or a known other class"):
        model.learn(frame)
    with pytest.raises(DataError, match="did you mean 'Opened'"):
        ctr.train(worded, {"columns.positive": "opend"}, label="click")
    two = worded[worded.click != "bounced"]
    ctr.CTRClassifier(LINEAR, positive="Opened").fit(two[["ad_id"]], two.click).save(tmp_path / "m.ctr")
    assert evaluate_model(ctr.load(tmp_path / "m.ctr"), two).calibration == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("label", "advice"), [(2, "columns.impressions"), ("yes!", "columns.positive"), (None, "write 0")]
)
def test_no_error_advises_dropping_rows_by_their_label(label, advice):
    with pytest.raises(CTRError, match=advice) as error:
        ctr.train([{"click": own, "site": "a"} for own in (0, 1, label)], label="click")
    assert "skip_bad_rows" not in str(error.value)


def ranked(rows, seed):
    """An old ranker put good ads on top."""
    random, quality = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 0.5, 40)
    frame = pd.DataFrame({"ad_id": random.integers(40, size=rows)})
    frame["slot"] = np.clip(np.round(3 - 2 * quality[frame.ad_id] + random.normal(size=rows)), 1, 5).astype(
        int
    )
    return frame.assign(click=random.random(rows) < expit(quality[frame.ad_id] - 0.6 * frame.slot)), quality


def test_an_ad_is_not_credited_with_its_slot(tmp_path):
    frame, quality = ranked(40_000, 0)
    ads = pd.DataFrame({"ad_id": range(40)})

    def slope(model):
        return np.polyfit(quality, logit(model.predict(ads)), 1)[0]

    assert slope(ctr.train(frame, LINEAR | {"columns.ignore": ["slot"]}, label="click")) > 1.6
    ctr.save(ctr.train(frame, QUICK | {"columns.position": "slot"}, label="click"), tmp_path / "m.ctr")
    model = ctr.load(tmp_path / "m.ctr")
    assert slope(model) == pytest.approx(1, abs=0.15)
    assert model.predict(frame).mean() == pytest.approx(frame.click.mean(), rel=0.05)
    np.testing.assert_array_equal(model.predict(ads.assign(slot=ads.ad_id % 5)), model.predict(ads))
    model.learn(ranked(60_000, 1)[0])
    assert slope(model) == pytest.approx(1, abs=0.15)
    with pytest.raises(DataError, match="no position column 'slot'"):
        model.learn(frame.drop(columns="slot"))


def test_ids_that_were_respelt_are_reported(caplog):
    ids = np.arange(2000) % 20
    frame = pd.DataFrame(
        {
            "zip": [f"{1000 + i:05d}" for i in ids],
            "site": ids % 3,
            "click": ids % 2 * (np.arange(2000) % 3 == 0),
        }
    )
    model = ctr.train(frame, LINEAR | {"columns.categorical": ["zip"]}, label="click")
    for rows in (frame, frame.assign(zip="09999")):
        model.predict(rows)
    assert not caplog.messages
    model.predict(frame.astype({"zip": int}).assign(site=None))
    assert [message[:21] for message in caplog.messages] == ["Column 'site' is empt", "Column 'zip' is new t"]


def test_a_matrix_that_is_numbered_one_apart_is_reported(tmp_path, caplog):
    from sklearn.datasets import load_svmlight_file

    (tmp_path / "a.svm").write_text("1 1:1 3:1\n0 2:1 3:1\n0 1:1\n" * 40)
    model = ctr.train(tmp_path / "a.svm", LINEAR)
    model.predict(load_svmlight_file(tmp_path / "a.svm", zero_based=True)[0])
    assert not caplog.messages
    model.predict(load_svmlight_file(tmp_path / "a.svm")[0])
    assert "zero_based=True" in caplog.text


def test_rows_too_wide_for_the_memory_are_refused_at_once():
    frame = pd.DataFrame({"click": [0, 1] * 500, "items": [np.arange(90_000)] * 1000})
    with pytest.raises(SettingError, match=r"the first \d\d rows take .* `memory` 256MB"):
        ctr.train(frame, {"memory": "256MB"}, label="click")

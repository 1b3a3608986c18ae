"""Training as a whole, on synthetic logs whose truth is known."""

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.errors import CTRError, DataError, SettingError
from ctr.evaluation.metrics import auc, log_loss
from ctr.members.learner import RowByRowLearner
from ctr.simulate import Simulation, frame
from ctr.training.backend import LocalBackend
from ctr.training.checks.leaks import LeakError
from tests.training.planned import train_under

QUICK = {"members": ["gbdt", "ftrl"], "search": False, "gbdt.trees": 60}
LINEAR = {"members": ["ftrl"], "search": False}
# The least budget: a sample then holds about 20,000 of these rows, so more take the out-of-core path.
SMALL = {"memory": "64MB"}


def train(log, *settings, threads=1):
    return ctr.train(
        log, {k: v for each in settings for k, v in each.items()}, label="click", threads=threads
    )


def loss(model, log):
    return log_loss(log.click, model.predict(log))


def base_loss(train, test):
    return log_loss(test.click, np.full(len(test), train.click.mean()))


def saved(model, path):
    ctr.save(model, path)
    return path.read_bytes()


@pytest.fixture(scope="module")
def large():
    return frame(Simulation(rows=40_000)), frame(Simulation(rows=10_000, seed=1, truth=True))


def test_defaults_get_much_of_the_way_to_the_truth_and_beat_each_member(large):
    log, test = large[0][:12_000], large[1]
    model = train(log)
    best, base = log_loss(test.click, test.true_probability), base_loss(log, test)
    assert loss(model, test) < base - 0.4 * (base - best)
    members = np.concatenate([model.predict_members(rows)[:, :-1] for rows in model.read(test)])
    assert loss(model, test) < min(log_loss(test.click, member) for member in members.T) + 0.001
    assert ("price", "scroll_depth") in model.spec.features.crosses


@pytest.mark.parametrize("timed", [False, True])
def test_shuffled_labels_do_not_beat_the_base_rate(ads, timed):
    random = np.random.default_rng(0)
    log, test = (each.assign(click=random.permutation(each.click)) for each in ads)
    model = train(log if timed else log.drop(columns="timestamp"))
    assert all(score.normalized_entropy > 0.997 for score in model.summary.scores)
    assert loss(model, test) == pytest.approx(base_loss(log, test), rel=0.004)


def test_shuffled_labels_do_not_beat_the_base_rate_out_of_core(large):
    log = large[0].assign(click=np.random.default_rng(0).permutation(large[0].click))
    assert all(score.normalized_entropy > 0.998 for score in train(log, QUICK, SMALL).summary.scores)


def test_rare_clicks():
    log, test = (frame(Simulation(rows=25_000, seed=seed, click_rate=0.002)) for seed in (0, 1))
    model = train(log)
    assert loss(model, test) < 1.003 * base_loss(log, test)
    assert model.predict(test).mean() == pytest.approx(log.click.mean(), rel=0.25)


def test_a_three_way_effect_among_integer_ids():
    random = np.random.default_rng(0)
    ids = random.integers(12, size=(18_000, 5))
    truth = 1 / (1 + np.exp(-2 * random.normal(size=(12, 12, 12))[ids[:, 0], ids[:, 2], ids[:, 3]]))
    log = pd.DataFrame(ids * 37 + 1000, columns=list("abcde")).assign(click=random.random(len(ids)) < truth)
    test = log[15_000:]
    best, base = log_loss(test.click, truth[15_000:]), base_loss(log, test)
    assert loss(train(log[:15_000], {"members": ["gbdt", "ftrl"]}), test) < base - 0.65 * (base - best)


@pytest.mark.parametrize("budget", [{}, SMALL])
@pytest.mark.usefixtures("threads_for_small_trees")
def test_any_thread_count_gives_the_same_file(large, ads, budget, tmp_path):
    log, settings = (large[0], {"search": False, "gbdt.trees": 30}) if budget else (ads[0][:1500], {})
    assert len({saved(train(log, settings, budget, threads=n), tmp_path / "m") for n in (1, 3)}) == 1


def test_another_seed_gives_another_model(ads):
    scores = [train(ads[0], QUICK, {"seed": seed}).predict(ads[1]) for seed in (0, 1)]
    assert not np.array_equal(*scores)


def test_out_of_core_is_as_good_as_in_memory_and_leaves_no_files(large, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    streamed, whole = train_under(large[0], QUICK | SMALL, stored_share=0.01), train(large[0], QUICK)
    assert streamed.summary.held_out_rows != whole.summary.held_out_rows
    assert loss(streamed, large[1]) < 1.005 * loss(whole, large[1])
    assert not list(tmp_path.iterdir())


def test_lock_free_threads_are_about_as_good(large):
    locked, free = (train(large[0], LINEAR, {"lock_free": free}, threads=2) for free in (False, True))
    # They mix the log's hours as they race, which on these rows gains up to about 1%.
    assert loss(free, large[1]) < 1.005 * loss(locked, large[1])


@pytest.mark.parametrize("budget", [{}, SMALL])
def test_the_final_model_makes_n_passes_and_then_learns_any_held_out_rows_once(large, budget, monkeypatch):
    learned, learn = {}, RowByRowLearner.learn
    monkeypatch.setattr(
        RowByRowLearner,
        "learn",
        lambda self, batch: (learned.setdefault(self, []).append(len(batch)), learn(self, batch))[1],
    )
    spec = ctr.Spec().updated({"members": ["gbdt", "ftrl"], "gbdt.trees": 5} | budget).with_epochs(3)
    model = ctr.train(large[0], spec, label="click", threads=1)
    ensemble, held_out = model.ensembles[0], model.summary.held_out_rows if budget else 0
    assert sum(learned[ensemble.members["ftrl"]]) == 3 * (len(large[0]) - held_out) + held_out
    table = ensemble.encoder.blocks["columns"].vocabulary
    seen, clicks = table.entries[table.starts[1] : table.starts[2], -2:].view(np.float32).sum(axis=0)
    assert (seen, clicks) == (len(large[0]), large[0].click.sum())


@pytest.mark.parametrize("budget", [{}, SMALL])
def test_rows_sorted_by_label_are_as_good_as_shuffled(large, budget):
    log = large[0].drop(columns=["timestamp", "id"])
    losses = [loss(train(each, LINEAR, budget), large[1]) for each in (log, log.sort_values("click"))]
    assert losses[1] == pytest.approx(losses[0], rel=0.004)


@pytest.mark.parametrize("budget", [{}, SMALL])
def test_the_latest_rows_are_held_out_even_if_the_file_is_unsorted(large, budget):
    log = large[0].assign(site=np.where(np.arange(40_000) < 30_000, "early", "x" + large[0].id.astype(str)))
    model = train(log.sample(frac=1, random_state=0), LINEAR, budget)
    assert {each.column: each.unseen for each in model.summary.coverage}["site"] == 1


@pytest.mark.parametrize("budget", [{}, SMALL])
def test_down_sampling_keeps_the_true_scale(large, budget):
    log, test = large
    model = train(log, QUICK, {"negative_rate": 0.5}, budget)
    assert model.predict(test).mean() == pytest.approx(test.true_probability.mean(), rel=0.06)
    assert model.summary.scores[-1].calibration == pytest.approx(1, abs=0.1)
    assert model.learn(test).mean() == pytest.approx(test.click.mean(), rel=0.04)


def test_weights_undo_a_users_own_sampling_at_any_scale(large):
    log, test = large
    kept = log[(log.click == 1) | (log.id % 4 == 0)]
    weights = np.where(kept.click == 1, 1, 4)
    scores = [
        train(kept.assign(w=weights * unit), QUICK, {"columns.weight": "w"}).predict(test)
        for unit in (1, 1024)
    ]
    assert scores[0].mean() == pytest.approx(test.true_probability.mean(), rel=0.06)
    assert np.array_equal(*scores)


def test_no_trees_and_no_target_encoding_without_a_tree_member(ads):
    ensemble = train(ads[0], {"members": ["ftrl", "fm"], "search": False}).ensembles[0]
    assert ensemble.leaves is None
    assert not ensemble.encoder.blocks["columns"].vocabulary.has_sums


@pytest.mark.parametrize("member", ["ftrl", "fm", "ffm", "probit"])
@pytest.mark.parametrize("inputs", ["raw", "leaves", "both"])
def test_each_learner_takes_raw_tokens_leaves_or_both(ads, member, inputs):
    settings = {
        "members": ["gbdt", member],
        "gbdt.trees": 1,
        f"{member}.inputs": inputs,
        f"{member}.epochs": 2,
    }
    model = train(ads[0], settings, {"search": False})
    groups = model.ensembles[0].inputs[member].placements
    assert ("columns" in groups, "leaves" in groups) == (inputs != "leaves", inputs != "raw")
    assert model.summary.scores[1].auc > 0.55


def test_named_crosses(ads):
    model = train(ads[0], LINEAR, {"features.crosses": [["site", "timestamp:hour", "price"]]})
    assert model.ensembles[0].encoder.blocks["crosses"].token_columns == ("site x timestamp:hour x price",)
    with pytest.raises(SettingError, match="did you mean 'site'"):
        train(ads[0], LINEAR, {"features.crosses": [["sight", "price"]]})


@pytest.mark.parametrize(
    "leak",
    [
        lambda log: np.where(log.click, "bought", "left"),
        lambda log: log.click * (log.price + 1000) + log.scroll_depth.fillna(0),
        lambda log: log.timestamp.where(log.click == 1),
        lambda log: ("c" + log.id.astype(str)).where(log.click == 1),
        lambda log: log.interests.fillna("a").add(",b").where(log.click == 0),
    ],
)
def test_a_column_that_gives_the_label_away_stops_training(ads, leak):
    log = ads[0].assign(after=leak(ads[0]))
    with pytest.raises(LeakError, match=r"'after'.*`columns.ignore="):
        train(log, LINEAR)
    assert "after" in train(log, LINEAR, {"columns.ignore": ["after"]}).schema.names("ignore")
    assert "after" in train(log, LINEAR, {"columns.categorical": ["after"]}).schema.names("category")


@pytest.mark.parametrize("rows", [2, 3, 11, 40])
def test_a_handful_of_rows_trains(ads, rows):
    log = ads[0][:rows].assign(click=[1] + [0] * (rows - 1))
    scores = train(log).predict(ads[1][:50])
    assert ((scores > 0.001) & (scores < 0.9)).all()


def test_one_class_or_no_rows_is_an_error(ads):
    with pytest.raises(DataError, match="one class"):
        train(ads[0].assign(click=0))
    with pytest.raises(DataError, match="one class"):
        train(ads[0].assign(w=ads[0].click), {"columns.weight": "w"})
    with pytest.raises(DataError, match="no rows"):
        train(ads[0][:0])


def test_a_table_too_big_for_the_budget_is_refused(ads):
    with pytest.raises(SettingError, match=r"need at least [\d,]+ MB.*`memory`"):
        train(ads[0], {"members": ["ffm"], "ffm.factors": 1024}, SMALL)


def test_a_diverging_step_stops_training(ads):
    with pytest.raises(CTRError, match="diverged"):
        train(ads[0], {"members": ["fm"], "fm.step": 1e30, "fm.l2": 0})


def test_wide_data_trains_with_every_member():
    random = np.random.default_rng(0)
    log = pd.DataFrame(random.normal(size=(900, 2000)).round(2)).add_prefix("x")
    log["click"] = random.random(len(log)) < 1 / (1 + np.exp(-2 * log.x7))
    model = train(log[:600], {"search": False, "gbdt.trees": 40})
    assert model.ensembles[0].members["ffm"].layout.fields <= 48
    assert loss(model, log[600:]) < base_loss(log[:600], log[600:])


@pytest.mark.parametrize("no_click_share", [0, 0.5])
def test_the_rows_of_one_request_do_not_tell_each_other_their_labels(no_click_share):
    random = np.random.default_rng(0)
    ad = random.integers(50, size=(2400, 5))
    winner = (random.normal(size=50)[ad] + random.gumbel(size=ad.shape)).argmax(axis=1)
    click = (np.arange(5) == winner[:, None]) & (random.random((2400, 1)) >= no_click_share)
    log = pd.DataFrame({"request": np.repeat(np.arange(2400), 5), "ad": ad.ravel(), "click": click.ravel()})
    model, test = train(log[:8000], {"members": ["gbdt", "ftrl"]}), log[8000:]
    assert loss(model, test) < 0.95 * base_loss(log, test)
    assert model.predict(test).mean() == pytest.approx(test.click.mean(), rel=0.12)
    assert model.summary.scores[-1].log_loss == pytest.approx(loss(model, test), rel=0.08)


def test_clicks_that_start_late_still_give_a_model(ads):
    log = ads[0].assign(click=ads[0].click * (ads[0].id > 2300))
    assert auc(ads[1].click, train(log, {"members": ["gbdt", "ftrl"]}).predict(ads[1])) > 0.55


def test_a_namespace_that_gives_the_label_away_stops_training(tmp_path):
    lines = (f"{n % 2 * 2 - 1} |ad a{n % 7} |after {('left', 'bought')[n % 2]}\n" for n in range(200))
    (tmp_path / "log.vw").write_text("".join(lines))
    with pytest.raises(LeakError, match="'after'"):
        ctr.train(tmp_path / "log.vw", LINEAR)
    assert ctr.train(tmp_path / "log.vw", LINEAR | {"columns.categorical": ["after"]}).summary.rows == 200


def test_one_absurd_weight_does_not_wreck_a_learning_model(ads):
    model = train(ads[0].assign(w=1), {"search": False, "gbdt.trees": 5, "columns.weight": "w"})
    model.learn(ads[1][:1].assign(w=1e25))
    assert np.isfinite(model.predict(ads[1])).all()


EARLY_ONE_PASS = {
    "least_bytes_for_one_pass": 0,
    "least_rows_for_one_pass": 0,
    "sample_rows": 20_000,
    "held_out_of_one_pass": 10_000,
}


def test_one_pass_that_keeps_out_ids_seen_once_gives_an_ordinary_model(tmp_path, monkeypatch):
    log, test = (frame(Simulation(rows, seed, "criteo")) for rows, seed in ((60_000, 0), (20_000, 1)))
    log.to_csv(tmp_path / "log.csv", index=False)
    unscreened = train_under(tmp_path / "log.csv", LINEAR, **EARLY_ONE_PASS)
    monkeypatch.setattr("ctr.training.encoding._LARGE_VOCABULARY", 0)
    screened = train_under(tmp_path / "log.csv", LINEAR, **EARLY_ONE_PASS)
    assert screened.summary.plan.regime == "one pass"
    sizes = [model.ensembles[0].encoder.vocabulary_bytes for model in (screened, unscreened)]
    assert sizes[0] < sizes[1]
    assert loss(screened, test) == pytest.approx(loss(unscreened, test), rel=0.001)

    ctr.save(screened, tmp_path / "model.ctr")
    assert ctr.load(tmp_path / "model.ctr").learn(test).tolist() == screened.learn(test).tolist()


def test_one_pass_over_a_file_stores_no_rows_unless_it_is_sorted(tmp_path, monkeypatch):
    log, test = (frame(Simulation(rows, seed, "criteo")) for rows, seed in ((100_000, 0), (20_000, 1)))
    shuffled = loss(train(log, LINEAR), test)
    pd.concat([log[:30_000], log[30_000:].sort_values("click")]).to_csv(tmp_path / "sorted.csv", index=False)
    restarted = train_under(tmp_path / "sorted.csv", LINEAR, **EARLY_ONE_PASS)
    assert restarted.summary.plan.regime == "in memory"
    assert loss(restarted, test) == pytest.approx(shuffled, rel=0.003)

    # The first rows show neither the copies nor the order.
    halves = log.assign(half=np.arange(len(log)) // 60_000)
    for faulty, copies in ((pd.concat([log[:50_000]] * 2), 50_000), (halves, 0)):
        faulty.to_csv(tmp_path / "faulty.csv", index=False)
        summary = train_under(tmp_path / "faulty.csv", LINEAR, **EARLY_ONE_PASS).summary
        assert (summary.plan.regime, summary.copies) == ("in memory", copies)

    log.to_csv(tmp_path / "log.csv", index=False)
    monkeypatch.delattr("ctr.training.data.loading.StoredDataset")
    models = [
        train_under(tmp_path / "log.csv", LINEAR, LocalBackend(threads), **EARLY_ONE_PASS)
        for threads in (1, 3)
    ]
    assert models[0].summary.plan.regime == "one pass"
    assert loss(models[0], test) == pytest.approx(shuffled, rel=0.003)
    _, counts, rest = models[0].ensembles[0].encoder.blocks["columns"].vocabulary.slot_counts(8)
    assert counts.sum() + rest == len(log)
    assert saved(models[0], tmp_path / "m") == saved(models[1], tmp_path / "m")


def test_n_epochs_cost_n_passes(large, monkeypatch):
    learned = []
    monkeypatch.setattr(
        "ctr.members.ftrl.FTRL.update", lambda self, batch: learned.append(len(self.learn(batch)))
    )
    train(large[0], LINEAR, {"ftrl.epochs": 6})
    assert 5 * len(large[0]) < sum(learned) <= 6 * len(large[0])


def test_a_setting_given_to_the_constructor_is_kept_even_at_its_default(ads):
    members = ["gbdt", "ftrl"]
    specs = (ctr.Spec(members=members), ctr.Spec(members=members, bags=1))
    assert [ctr.train(ads[0][:1000], spec, label="click").spec.bags for spec in specs] == [4, 1]


def test_a_models_spec_trains_again_unchanged_and_with_fewer_members(ads):
    model = train(ads[0][:1500], {"members": ["gbdt", "ftrl"]})
    assert ctr.train(ads[0][1500:], model.spec).spec == model.spec
    alone = ctr.train(ads[0], model.spec.updated({"members": ["ftrl"]})).spec
    assert (alone.members, alone.ftrl.inputs, alone.ftrl.l2) == (("ftrl",), "raw", model.spec.ftrl.l2)

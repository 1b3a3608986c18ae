"""What training promises in every regime and on every backend, with the search on. The logs are synthetic.

One pass has no search, and is tested in test_train.py.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctr
from ctr.cluster.backend import DaskBackend
from ctr.cluster.loading import RoundLimits
from ctr.errors import DataError
from ctr.evaluation.metrics import log_loss
from ctr.members.trees import members as tree_members
from ctr.simulate import Simulation, frame
from ctr.training.backend import LocalBackend
from ctr.training.data.loading import Log
from ctr.training.schedule import EncodingSchedule
from tests.training.planned import job_of, train_with_plan

TWO = {"members": ["gbdt", "ftrl"], "features.auto_crosses": 2, "gbdt.learning_rate": 0.15}
SAMPLE_ROWS = 4000
SHARDS = 2
START = 1_700_000_000


@dataclass(frozen=True)
class Way:
    """One regime on one backend. Unless it is "in memory", rows beyond `SAMPLE_ROWS` are on disk."""

    regime: str
    backend: object

    def job(self, settings, group=None):
        out_of_core = {"most_rows_in_memory": SAMPLE_ROWS, "stored_share": 1e-4}
        return job_of(settings, group, **({} if self.regime == "in memory" else out_of_core))

    def train(self, rows, settings=TWO, valid=None, group=None):
        changes = {"folds": 1}  # for speed
        if self.regime == "hold-out":  # as any large sparse log is trained; these small ones would be raced
            changes |= {"regime": "hold-out", "race_heats": 0}
        model = train_with_plan(rows, self.job(settings, group), self.backend, valid, **changes)
        assert model.summary.plan.search_rows
        assert model.summary.plan.regime == self.regime or not model.settings.online_members
        return model


@pytest.fixture(scope="module")
def cluster_workers():
    return SHARDS


@pytest.fixture(params=["in memory", "hold-out", "race", "hold-out on a cluster", "race on a cluster"])
def way(request):
    regime, on_a_cluster, _ = request.param.partition(" on a cluster")
    if not on_a_cluster:
        return Way(regime, LocalBackend(1))
    # On logs this small, the time goes to Dask's scheduling, so they get the fewest rounds that any log does.
    limits = RoundLimits(usual_rounds=RoundLimits.least_rounds)
    return Way(regime, DaskBackend(request.getfixturevalue("cluster"), SHARDS, limits))


def loss(model, rows):
    return log_loss(rows.click, model.predict(rows))


def with_clicks(rows, logits, random):
    return rows.assign(click=(random.random(len(rows)) < expit(logits)).astype(int), truth=expit(logits))


def news(days, per_day=2500):
    """Articles live for a day and are clicked most when new, so few of tomorrow's are known today."""
    random, size = np.random.default_rng(0), days * per_day
    time = np.sort(random.random(size)) * days
    age = np.minimum(random.exponential(0.3, size), 1)
    article, site = ((time - age + 1) * 40).astype(int), random.integers(8, size=size)
    rows = pd.DataFrame({"ts": START + (time * 86400).astype(int), "article_id": article, "site_id": site})
    appeal = random.permuted(np.tile(np.linspace(-1.5, 1.5, 10), (4 * days + 5, 1)), axis=1).ravel()
    return with_clicks(rows, appeal[article] - 2 * age + site / 4 - 2, random)


def retargeted(size, seed, start):
    """Clicks depend on the ad alone, but a click earns its user another impression."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(-1.8, 0.6, 30)

    def shown(users, seconds):
        ads = random.integers(30, size=len(users))
        return with_clicks(
            pd.DataFrame({"ts": seconds, "user_id": users, "ad_id": ads}), effects[ads], random
        )

    first = shown(np.arange(size) + seed * 10**6, start + 10 * np.arange(size))
    back = first[random.random(size) < np.where(first.click, 0.7, 0.1)]
    again = shown(back.user_id.to_numpy(), back.ts.to_numpy() + random.integers(60, 600, len(back)))
    return pd.concat([first, again]).sort_values("ts")


def sessions(count, seed, name="session_id"):
    """Each session has a mood of its own, which its rows share and later sessions do not."""
    random = np.random.default_rng(seed)
    session, ad = np.repeat(np.arange(count), 8), random.integers(30, size=8 * count)
    rows = pd.DataFrame({name: session + seed * 10**6, "ad_id": ad, "x": random.random(len(ad)).round(4)})
    return with_clicks(rows, 2 * random.normal(size=count)[session] + np.sin(ad) - 1, random)


def without_truth(rows):
    return rows.drop(columns="truth")


def test_the_default_stack_tunes_itself_saves_and_goes_on_learning(way, tmp_path):
    rows, later = frame(Simulation(rows=10_000)), frame(Simulation(rows=8000, start=10_000, truth=True))
    model = way.train(rows, {})
    best, base = (
        log_loss(later.click, p) for p in (later.true_probability, [rows.click.mean()] * len(later))
    )
    assert loss(model, later) < base - 0.25 * (base - best)
    assert (model.summary.rows, model.summary.positives) == (len(rows), rows.click.sum())
    assert model.summary.validation.startswith("the latest")
    assert model.summary.beats_base_rate
    assert any(getattr(model.spec, name) != getattr(ctr.Spec(), name) for name in ("ftrl", "fm", "ffm"))
    ctr.save(model, tmp_path / "model.ctr")
    loaded = ctr.load(tmp_path / "model.ctr")
    assert (loaded.spec, loaded.summary) == (model.spec, model.summary)
    frozen, online = loss(model, later), model.learn(later)
    np.testing.assert_array_equal(loaded.learn(later), online)
    assert log_loss(later.click, online) < frozen


def test_the_reported_loss_is_that_of_later_rows_whose_ids_are_new(way):
    rows = news(days=12)
    past, future = rows[:15_000], rows[15_000:]
    model = way.train(without_truth(past))
    reported, scores = model.summary.scores[-1], model.predict(future)
    assert reported.normalized_entropy == pytest.approx(
        ctr.evaluate(future.click, scores).normalized_entropy, abs=0.035
    )
    assert reported.log_loss_interval[0] < reported.log_loss < reported.log_loss_interval[1]
    assert scores.mean() == pytest.approx(future.click.mean(), rel=0.12)
    assert log_loss(future.click, model.learn(future)) < 0.95 * log_loss(future.click, scores)


@pytest.mark.parametrize("clock", ["exact", "with gaps", "two dates", "one wild date"])
def test_ids_that_come_back_after_a_click_do_not_tell_on_it(way, clock):
    past, future = retargeted(10_000, 1, START), retargeted(10_000, 2, START + 200_000)
    place = np.arange(len(past))
    past["ts"] = {
        "exact": past.ts,
        "with gaps": past.ts.where(place % 500 > 0),
        "two dates": START + 86_400 * (past.ts > past.ts.median()),
        "one wild date": past.ts.where(place != 7, 4e9),
    }[clock]
    model = way.train(without_truth(past))
    assert loss(model, future) < 1.015 * log_loss(future.click, future.truth)
    assert (model.spec.features.lag or 0) < 50_000
    assert model.summary.scores[-1].auc < ctr.evaluate(future.click, future.truth).auc + 0.04


@pytest.mark.parametrize("lag", [0, 20_000])
def test_a_rows_features_do_not_change_with_its_own_instant_or_later_rows(way, lag, monkeypatch):
    matrices, grow = [], tree_members.grow
    monkeypatch.setattr(
        tree_members,
        "grow",
        lambda matrix, *rest, **options: matrices.append(matrix) or grow(matrix, *rest, **options),
    )
    random, size = np.random.default_rng(0), 6000
    rows = pd.DataFrame({"ts": START + np.arange(size) // 4 * 60, "place": np.arange(size) + 0.5})
    rows = rows.assign(user_id=random.zipf(1.3, size) % 2000, click=random.integers(2, size=size))
    cut = 4001  # in the middle of an instant
    changed = rows.copy()
    changed.loc[cut:, "user_id"] = rows.user_id[: size - cut].to_numpy()
    changed.loc[cut - 1 :, "click"] ^= 1
    job = way.job({"members": ["gbdt"], "gbdt.trees": 1})

    def features(log):
        loaded = way.backend.load(Log.open(log, job.settings), job)
        schedule = EncodingSchedule(loaded.data, replace(loaded.profile, base_rate=0.5), lag, 0)
        settings = job.settings.changed({"features.lag": lag})
        trainer = way.backend.count_ids(schedule, settings, 1)
        trainer.make_tables(settings)
        trainer.fit_batch_members(settings)
        matrix = matrices.pop()
        return matrix[np.argsort(matrix[:, 0])]

    before, after = features(rows), features(changed)
    early = before[:, 0] < cut
    assert early.sum() > 2500
    np.testing.assert_array_equal(before[early], after[early])
    assert (before[~early] != after[~early]).any(axis=1).mean() > 0.5


def test_rows_that_were_kept_for_one_pass_serve_members_that_take_more():
    """In a race, a pass of members that take no leaves may be followed by one of members that do."""
    rows = frame(Simulation(rows=6000))
    way = Way("race", LocalBackend(1))
    inputs = {"fm.inputs": "raw", "ftrl.inputs": "leaves"}
    job = way.job({"members": ["gbdt", "fm", "ftrl"], "leaves.trees": 4} | inputs)
    loaded = way.backend.load(Log.open(rows, job.settings), job)
    schedule = EncodingSchedule(loaded.data, loaded.profile, 0, 0)

    def weights_after(*passes):
        trainer = way.backend.count_ids(schedule, job.settings, 1)
        trainer.make_tables(job.settings)
        trainer.set_members(job.settings, untrained=["fm", "ftrl"])
        for name in passes:
            trainer.learn(schedule, [name], "Learning", will_repeat=True)
        return trainer.read("Reading", lambda ensemble: ensemble.members["ftrl"].state()["linear"])

    np.testing.assert_array_equal(weights_after("fm", "ftrl"), weights_after("ftrl"))


def test_shuffled_labels_are_no_better_than_the_base_rate(way):
    rows = frame(Simulation(rows=10_000)).drop(columns="timestamp")
    summary = way.train(rows.assign(click=np.random.default_rng(0).permutation(rows.click))).summary
    assert all(score.normalized_entropy > 0.995 for score in summary.scores)
    assert summary.beats_base_rate is False


def test_groups_that_later_rows_never_share_stay_whole(way):
    past, future = sessions(1500, 1), sessions(3000, 2)
    model = way.train(without_truth(past).sample(frac=1, random_state=0), group="session_id")
    assert "keeping each 'session_id' whole" in model.summary.validation
    assert model.summary.scores[-1].normalized_entropy > 0.93  # knowing the sessions would give 0.7
    assert ctr.evaluate(future.click, model.predict(future)).normalized_entropy < 0.975


def test_without_time_an_id_is_met_both_as_new_and_as_known(way):
    past, future = sessions(1500, 1, "k"), sessions(3000, 2, "k")
    model = way.train(without_truth(past))
    assert [each.value for each in model.schema.decisions if each.subject == "new ids"] == ["k"]
    assert next(each.unseen for each in model.summary.coverage if each.column == "k") == pytest.approx(
        0.5, abs=0.1
    )
    assert ctr.evaluate(future.click, model.predict(future)).normalized_entropy < 0.99
    again = np.random.default_rng(0).random(len(past)) < past.truth
    assert ctr.evaluate(again, model.predict(past)).normalized_entropy < 0.88


def test_groups_that_last_through_a_timed_log_are_held_out_whole(way):
    past = without_truth(sessions(1000, 1, "user_id")).sample(frac=1, random_state=0)
    model = way.train(past.assign(ts=START + 30 * np.arange(len(past))), group="user_id")
    assert "latest" not in model.summary.validation
    assert model.summary.scores[-1].normalized_entropy > 0.93
    assert model.summary.held_out_rows > 1000


def test_a_group_that_is_most_of_the_log_is_refused(way):
    past = without_truth(sessions(1000, 1, "user_id"))
    with pytest.raises(DataError, match=r"'user_id' has \d+% of the rows"):
        way.train(past.assign(user_id=past.user_id.where(past.user_id % 10 == 0, 0)), group="user_id")


def test_the_users_validation_rows_are_scored_as_predict_would_and_not_learned(way):
    rows = frame(Simulation(rows=9000))
    past, valid = rows[:7000], rows[7000:]
    model = way.train(past, valid=valid)
    (parsed,) = model.read(valid)
    members = [log_loss(valid.click, own) for own in model.predict_members(parsed).T[:-1]]
    assert [score.log_loss for score in model.summary.scores[:-1]] == pytest.approx(members)
    assert (model.summary.rows, model.summary.held_out_rows) == (7000, 2000)
    _, counts, rest = model.ensembles[0].encoder.blocks["columns"].vocabulary.slot_counts(4)
    assert counts.sum() + rest == 7000
    with pytest.raises(DataError, match="are training rows"):
        way.train(past, valid=rows[6000:])


@pytest.mark.parametrize("timed", [False, True])
def test_copied_rows_count_once(way, timed):
    rows, later = frame(Simulation(rows=6000)).drop(columns="id"), frame(Simulation(rows=5000, start=6000))
    rows = rows if timed else rows.drop(columns="timestamp")
    extra = pd.concat([rows[:600], rows[rows.click == 1], rows[rows.click == 1]])
    model = way.train(pd.concat([rows, extra]).sample(frac=1, random_state=0))
    assert model.summary.copies == len(extra)
    assert loss(model, later) == pytest.approx(loss(way.train(rows), later), rel=0.02)


def test_a_network_takes_encodings_and_co_occurrence_and_is_made_compact(way):
    rows, later = frame(Simulation(rows=8000)), frame(Simulation(rows=4000, start=8000))
    settings = {"members": ["net"], "net.encodings": True, "features.co_occurrence": ["user_id", "ad_id"]}
    model = way.train(rows, settings | {"net.epochs": 2, "net.l2": 1e-3, "net.step": 0.3})
    assert ("ad_id", "co-occurrence 16") in model.ensembles[0].encoder.features
    assert loss(model, later) < 0.98 * log_loss(later.click, [rows.click.mean()] * len(later))
    assert loss(ctr.compact(model), later) == pytest.approx(loss(model, later), rel=0.003)


def test_every_second_bag_splits_at_random(way, monkeypatch):
    is_random, grow = {}, tree_members.grow

    def watched(matrix, labels, settings, **options):
        is_random[options["seed"]] = settings.random_splits
        return grow(matrix, labels, settings, **options)

    monkeypatch.setattr(tree_members, "grow", watched)
    model = way.train(frame(Simulation(rows=6000)), {"members": ["gbdt"], "bags": 3, "gbdt.trees": 10})
    assert is_random == {0: False, 1: True, 2: False}
    assert (model.spec.gbdt.trees, len(model.ensembles[0].members["gbdt"].forest)) == (10, 30)


def test_folds_each_tune_themselves_and_report_the_loss_of_new_rows():
    past, future = without_truth(sessions(1000, 1)), sessions(3000, 2)
    result = ctr.train_folds(past, TWO | {"columns.group": "session_id"}, label="click", folds=2, threads=1)
    assert result.model.summary.plan.search_rows == pytest.approx(len(past) / 2, rel=0.01)
    assert result.model.summary.scores[-1].normalized_entropy == pytest.approx(
        ctr.evaluate(future.click, result.model.predict(future)).normalized_entropy, abs=0.02
    )

"""Feeds that are out of order, overlap or lose clicks never give a worse published model. All synthetic."""

import errno
import logging

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctr
from ctr.errors import CTRError
from ctr.evaluation import replay
from ctr.evaluation.metrics import log_loss
from ctr.streaming import rollback
from ctr.streaming.refresh import tunable_half_life
from ctr.streaming.versions import Versions
from tests.streaming.running import assert_same, run, taught

HOUR, DAY = 3600, 86_400
ORDER_NOISE = 0.006  # Shuffling each day's rows moves the model's later loss by up to this share.
LINEAR = {"members": ["ftrl"], "search": False, "memory": "64MB"}


def make_log(size, days):
    random = np.random.default_rng(0)
    ad, device = random.integers(200, size=size), random.integers(3, size=size)
    seconds = np.sort(random.integers(days * DAY * 1000, size=size)) / 1000
    log = pd.DataFrame({"ts": pd.Timestamp("2025-03-03") + pd.to_timedelta(seconds, unit="s")})
    log = log.assign(ad=[f"a{n}" for n in ad], device=np.array(["pc", "phone", "tab"])[device])
    chance = expit(random.normal(0, 0.8, 200)[ad] + 0.3 * device - 2.6)
    return log.assign(click=(random.random(size) < chance).astype(int))


LOG = make_log(100_000, 10)
PAST, LIVE, FUTURE = LOG[:20_000], LOG[20_000:80_000], LOG[80_000:]
SHARE = np.linspace(0, 1, len(LIVE))
CHANCE = np.random.default_rng(1).random(len(LIVE))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    path = tmp_path_factory.mktemp("feeds") / "first.ctr"
    ctr.save(ctr.train(PAST, LINEAR, label="click", threads=1), path)
    return path


@pytest.fixture
def feed(first, tmp_path):
    def start(rows, model=first, **settings):
        rows.to_csv(tmp_path / "log.csv", index=False)
        return run(model, tmp_path / "log.csv", tmp_path / "state", **settings)

    return start


def loss(model):
    return log_loss(FUTURE.click, model.predict(FUTURE))


def clicks_first(period, sign=-1):
    return LIVE.iloc[np.lexsort((sign * LIVE.click, LIVE.ts.dt.floor(period)))]


FEEDS = {
    "each hour's clicks first": clicks_first("h"),
    "each day's clicks first": clicks_first("D"),
    "each day's clicks last": clicks_first("D", 1),
    "each shift's clicks first": clicks_first("8h"),
    "a device loses its clicks": LIVE.assign(click=LIVE.click * ((SHARE < 0.5) | (LIVE.device != "phone"))),
    "and gets them back": LIVE.assign(click=LIVE.click * ((abs(SHARE - 0.4) > 0.2) | (LIVE.device != "pc"))),
}


@pytest.mark.parametrize("name", FEEDS)
def test_no_published_model_is_worse_than_the_frozen_one(name, feed, first, monkeypatch):
    losses, publish = [], Versions.publish

    def measuring(self, model, *arguments):
        losses.append(loss(model))
        return publish(self, model, *arguments)

    monkeypatch.setattr(Versions, "publish", measuring)
    feed(FEEDS[name], checkpoint_rows=1500)
    assert max(losses) < 1.01 * loss(ctr.load(first))


def test_rows_that_are_merged_in_time_teach_as_the_sorted_log_does(feed, first):
    done = feed(clicks_first("h"))
    assert (done.summary["rows"], done.summary["holding"]) == (len(LIVE), None)
    assert loss(done.model) == pytest.approx(loss(taught(first, LIVE)), rel=0.001)


@pytest.mark.parametrize("sign", [-1, 1], ids=["clicks first", "clicks last"])
@pytest.mark.parametrize("clock", ["3h", "D"])
@pytest.mark.parametrize("learner", ["stream", "learn"])
def test_an_instant_that_is_sorted_by_label_teaches_as_an_unsorted_one(learner, clock, sign, feed, first):
    rows = LIVE.assign(ts=LIVE.ts.dt.floor(clock))
    by_label = rows.iloc[np.lexsort((sign * rows.click * (rows.ts >= "2025-03-08"), rows.ts))]
    model = feed(by_label).model if learner == "stream" else taught(first, by_label)
    assert model.ensembles[0].rows_learned == len(LIVE)
    assert loss(model) == pytest.approx(loss(taught(first, rows)), rel=ORDER_NOISE)


def test_a_replay_scores_the_rows_of_a_sorted_instant_as_those_of_an_unsorted_one(first):
    rows = LIVE.assign(ts=LIVE.ts.dt.floor("D"))
    by_label = rows.sort_values(["ts", "click"])
    own, usual = (replay(ctr.load(first), each).online.log_loss for each in (by_label, rows))
    assert own == pytest.approx(usual, rel=ORDER_NOISE)


@pytest.mark.parametrize("batch", [None, 777])
def test_rows_with_no_time_that_come_in_runs_of_one_label_are_mixed(batch, feed, tmp_path):
    ctr.save(ctr.train(PAST.drop(columns="ts"), LINEAR, label="click"), untimed := tmp_path / "untimed.ctr")
    by_label = LIVE.iloc[np.lexsort((-LIVE.click, np.arange(len(LIVE)) // 600))]
    done = feed(by_label, model=untimed, checkpoint_rows=batch)
    sound = ctr.load(untimed)
    progressive_loss = log_loss(LIVE.click, sound.learn(LIVE))
    assert 0.999 < done.summary["log_loss"] / progressive_loss < 1.01, "runs of one label are easy to predict"
    assert loss(done.model) == pytest.approx(loss(sound), rel=ORDER_NOISE)


@pytest.mark.parametrize("sound_rows", [60, 500])
def test_a_few_rows_before_a_hold_cannot_vouch_for_a_model(sound_rows, feed, first):
    rows = LIVE[:20_000]
    done = feed(rows.assign(click=rows.click.where(np.arange(len(rows)) < sound_rows, 1)))
    assert done.summary["rows"] > 0
    assert done.summary["holding"]
    np.testing.assert_array_equal(done.model.predict(FUTURE), ctr.load(first).predict(FUTURE))


def test_a_dead_slice_is_named_and_may_be_accepted(feed, first, caplog):
    rows = FEEDS["a device loses its clicks"]
    assert "`accept_column='device'`" in feed(rows).summary["holding"]
    assert any(
        record.levelno == logging.WARNING and "not published" in record.message for record in caplog.records
    )
    done = feed(rows, accept_column="device")
    assert done.summary["holding"] is None
    assert done.model.ensembles[0].rows_learned > ctr.load(first).ensembles[0].rows_learned + 50_000
    with pytest.raises(CTRError, match="did you mean 'device'"):
        feed(rows, accept_column="devise")


def test_clicks_that_fade_are_the_operators_to_judge(feed):
    rows = LIVE.assign(click=LIVE.click * (0.9 * SHARE < CHANCE))
    summary = feed(rows).summary
    assert summary["reference_calibration"] > 4
    rate = float(summary["holding"].split("`accept_rate=")[1].rstrip("`"))
    assert feed(rows, accept_rate=rate).summary["holding"] is None


def test_a_fade_is_not_followed_beyond_half_of_the_odds(feed):
    done = feed(LIVE.assign(click=LIVE.click * (0.65 * SHARE < CHANCE)), checkpoint_rows=1500)
    assert "no usual swing" in done.summary["holding"]
    assert done.model.predict(FUTURE).mean() > 0.48 * FUTURE.click.mean()


@pytest.mark.parametrize("training_rows", [2500, 20_000], ids=["six hours", "two days"])
def test_quiet_nights_are_no_fade(training_rows, feed, tmp_path, caplog):
    hour = LOG.ts.dt.hour + LOG.ts.dt.minute / 60
    is_kept = np.random.default_rng(5).random(len(LOG)) < 2.5 ** (np.cos((hour - 21) * np.pi / 12) / 2 - 0.5)
    log = LOG.assign(click=LOG.click * is_kept)
    ctr.save(ctr.train(log[20_000 - training_rows : 20_000], LINEAR, label="click"), tmp_path / "m.ctr")
    done = feed(log[20_000:50_000], model=tmp_path / "m.ctr", checkpoint_rows=1000)
    assert (done.summary["holding"], "not published" in caplog.text) == (None, False)


def test_a_new_publisher_with_few_clicks_is_no_dead_slice(feed):
    is_new = (SHARE > 0.5) & (CHANCE < 0.6)
    rows = LIVE.assign(ad=LIVE.ad.where(~is_new, "new"), click=LIVE.click * (~is_new | (CHANCE < 0.02)))
    assert feed(rows).summary["holding"] is None


def events_of(rows):
    shown = rows.assign(id=np.arange(len(rows)), event="impression")
    clicks = shown.loc[shown.click == 1, ["id", "ts"]].assign(event="click")
    clicks["ts"] += pd.to_timedelta(np.random.default_rng(2).exponential(60, len(clicks)).round(), unit="s")
    return pd.concat([shown.drop(columns="click"), clicks]).sort_values("ts", kind="stable")


@pytest.mark.parametrize(("servers", "period"), [(2, "h"), (3, "2h")])
def test_the_files_of_several_servers_are_joined_whole(servers, period, first, tmp_path):
    rows = LIVE[:12_000]
    events = events_of(rows)
    server = np.random.default_rng(3).integers(servers, size=len(events))
    (tmp_path / "logs").mkdir()
    for (start, number), part in events.groupby([events.ts.dt.floor(period).to_numpy(), server]):
        part.to_csv(tmp_path / f"logs/{start:%d%H}-web{number}.csv", index=False)
    done = run(first, tmp_path / "logs", tmp_path / "state", window="20m", complete=True)
    assert (done.summary["rows"], done.summary["positives"]) == (len(rows), rows.click.sum())


def test_orphan_clicks_are_a_fault_of_the_feed(feed):
    events = events_of(LIVE[:30_000])
    is_orphan = (events.event == "click") & (events.id % 5 < 2)
    summary = feed(events.assign(id=events.id + 10**6 * is_orphan), window="20m").summary
    assert "came late or had no impression" in summary["holding"]


@pytest.mark.parametrize(("step", "length"), [(5000, 15_000), (7000, 7300)])
def test_rows_of_overlapping_exports_are_learned_once(step, length, first, tmp_path):
    (tmp_path / "logs").mkdir()
    for day in range(5):  # The last two come after a restart.
        LIVE[day * step : day * step + length].to_csv(tmp_path / f"logs/day{day}.csv", index=False)
        if day >= 2:
            done = run(first, tmp_path / "logs", tmp_path / "state")
    assert_same(done.model, taught(first, LIVE[: 4 * step + length]))


def folder_of(parts, path):
    path.mkdir(exist_ok=True)
    for number, rows in enumerate(parts):
        rows.to_csv(path / f"{number}.csv", index=False)
    return path


ROLLING = [LIVE[start : start + 3000] for start in (0, 1000, 2980)]
EXPORTS = {
    "newest first": [rows[::-1] for rows in ROLLING],
    "one wrong time": [
        ROLLING[0].assign(ts=ROLLING[0].ts.mask(ROLLING[0].index == 20_005, "2031-01-01")),
        *ROLLING[1:],
    ],
    "two servers": [rows[rows.index % 2 == server] for rows in ROLLING for server in (0, 1)],
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("batch", [None, 503])
def test_overlaps_in_any_order_lose_and_double_nothing(name, batch, first, tmp_path):
    logs = folder_of(EXPORTS[name], tmp_path / "logs")
    summary = run(first, logs, tmp_path / "state", checkpoint_rows=batch).summary
    assert (summary["rows"], summary["skipped"]) == (5980, 3020)


def test_overlapping_files_of_events_are_joined_once(first, tmp_path):
    events = events_of(LIVE[:6000])
    logs = folder_of([events[:5000], events[1000:]], tmp_path / "logs")
    summary = run(first, logs, tmp_path / "state", window="20m", complete=True).summary
    assert (summary["rows"], summary["positives"]) == (6000, LIVE[:6000].click.sum())


def test_two_servers_totals_for_the_same_ads_both_count(tmp_path):
    def totals(rows):
        return (
            rows.assign(ts=rows.ts.dt.floor("D"))
            .groupby(["ts", "ad"])
            .click.agg(["sum", "size"])
            .reset_index()
        )

    model = ctr.train(totals(PAST), LINEAR | {"columns.impressions": "size"}, label="sum", threads=1)
    ctr.save(model, tmp_path / "m.ctr")
    parts = [totals(FUTURE[server::2]) for server in (0, 1)]
    summary = run(tmp_path / "m.ctr", folder_of(parts, tmp_path / "logs"), tmp_path / "state").summary
    assert summary["rows"] == sum(map(len, parts))


def test_a_hand_over_keeps_the_events_that_wait_to_be_sorted(first, tmp_path):
    events = events_of(LIVE[:3000])
    server = np.random.default_rng(4).integers(2, size=len(events))
    parts = [part for _, part in events.groupby([events.ts.dt.floor("h").to_numpy(), server])]
    run(first, folder_of(parts[:9], tmp_path / "logs"), tmp_path / "state", window="20m")
    ctr.save(ctr.train(PAST, LINEAR | {"columns.ignore": ["device"]}, label="click"), tmp_path / "new.ctr")
    logs = folder_of(parts, tmp_path / "logs")
    summary = run(
        tmp_path / "new.ctr", logs, tmp_path / "state", window="20m", complete=True, adopt=True
    ).summary
    assert (summary["rows"], summary["positives"]) == (3000, LIVE[:3000].click.sum())


def test_misdated_rows_do_not_stay_among_the_recent_ones(feed):
    rows = FEEDS["a device loses its clicks"]
    is_misdated = (SHARE > 0.1) & (SHARE < 0.35)
    rows = rows.assign(ts=rows.ts + pd.to_timedelta(365 * is_misdated, unit="D"))
    assert "`accept_column='device'`" in feed(rows).summary["holding"]


def test_a_model_is_adopted_after_a_rollback(feed, tmp_path):
    feed(LIVE[:6000], checkpoint_rows=2000)
    rollback(tmp_path / "state")
    narrow = ctr.train(PAST, LINEAR | {"columns.ignore": ["device"]}, label="click", threads=1)
    ctr.save(narrow, tmp_path / "new.ctr")
    done = feed(LIVE[:8000], model=tmp_path / "new.ctr", adopt=True)
    assert_same(done.model, taught(tmp_path / "new.ctr", LIVE[6000:8000]))


def test_a_start_at_the_end_is_remembered(feed):
    assert [feed(LIVE[:3000], **given).summary["rows"] for given in ({"start": "latest"}, {}, {})] == [
        0,
        0,
        0,
    ]


def test_a_checkpoint_that_cannot_be_read_for_a_moment_is_kept(feed, tmp_path, monkeypatch):
    feed(LIVE[:3000])
    checkpoint = tmp_path / "state/checkpoint.ctr"
    before = checkpoint.read_bytes()

    def failing(path, mode):
        if path == checkpoint:
            raise OSError(errno.EIO, "Input/output error")
        return open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr("ctr.streaming.checkpoint.open", failing, raising=False)
        with pytest.raises(CTRError, match="Input/output error"):
            feed(LIVE[:4000])
    assert checkpoint.read_bytes() == before
    checkpoint.write_bytes(before[:-9])
    assert feed(LIVE[:4000]).summary["rows"] == 4000
    assert (tmp_path / "state/checkpoint-damaged.ctr").read_bytes() == before[:-9]


def test_only_a_half_life_that_the_user_gave_is_fixed(first, feed):
    default = ctr.load(first).spec.half_life
    assert tunable_half_life(feed(LIVE[:2000], half_life=5000).model) == default
    assert tunable_half_life(ctr.train(PAST, LINEAR | {"half_life": default}, label="click")) is None


def search_log(seed, size=60_000):
    """Queries come and go, each with five results. One result of each is clicked 85% of the time."""
    random = np.random.default_rng(seed)
    searches = np.arange(size // 5)
    is_popular = random.random(len(searches)) < 0.5
    query = np.where(
        is_popular,
        searches // 1500 * 4 + random.integers(4, size=len(searches)),
        -1 - random.integers(500, size=len(searches)),
    )
    query, place = query.repeat(5), np.arange(size) % 5
    chance = np.where(place == query % 5, np.where(query >= 0, 0.85, 0.3), 0.03)
    log = pd.DataFrame(
        {
            "query": [f"q{n}" for n in query],
            "result": [f"r{n}-{k}" for n, k in zip(query, place, strict=True)],
        }
    )
    return log.assign(click=(random.random(size) < chance).astype(int))


@pytest.mark.parametrize("seed", [0, 1])
def test_the_best_result_of_a_new_query_is_no_leak(seed, feed, tmp_path):
    log = search_log(seed)
    ctr.save(ctr.train(log[:15_000], LINEAR, label="click", threads=1), tmp_path / "search.ctr")
    done = feed(log[15_000:], model=tmp_path / "search.ctr")
    assert (done.reports("hold"), done.summary["rows"], done.summary["holding"]) == ([], 45_000, None)

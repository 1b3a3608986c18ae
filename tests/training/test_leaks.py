"""Columns recorded after the click are named, and strong honest ones are not."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr.dataset.rows import Rows
from ctr.readers import open_source
from ctr.schema import ReadOptions, Roles
from ctr.training.checks.leaks import LeakError, check_leaks


def read(data, roles):
    source = open_source(data, ReadOptions())
    schema = source.infer(roles)
    return schema, Rows.concat(list(source.rows(schema, labelled=True, threads=1)))


def check(data, label="click", **declared):
    roles = Roles(label=label, **declared)
    schema, rows = read(data, roles)
    check_leaks(schema, roles, rows)


def make_log(rows, rate, seed=0):
    random = np.random.default_rng(seed)
    log = pd.DataFrame({"site": random.choice(list("abcde"), rows), "price": random.normal(size=rows)})
    log["shown"] = pd.Timestamp("2025-03-01") + pd.to_timedelta(np.arange(rows), unit="min")
    return random, log.assign(click=(random.random(rows) < rate).astype(int))


def drawn(random, where, values, default=None):
    return pd.Series(random.choice(values, len(where))).where(np.asarray(where), default)


AMOUNTS = np.arange(1, 5000) / 7
FLAGS = {
    "flag": lambda random, where: drawn(random, where, [1], 0),
    "flag or missing": lambda random, where: drawn(random, where, [1.0]),
    "yes or no": lambda random, where: drawn(random, where, ["yes"], "no"),
    "emptied": lambda random, where: drawn(random, ~where, AMOUNTS),
}
MEASUREMENTS = {
    "count": lambda random, where: drawn(random, where, [1, 2, 3], 0),
    "amount or 0": lambda random, where: drawn(random, where, AMOUNTS, 0),
    "amount or -1": lambda random, where: drawn(random, where, AMOUNTS, -1),
    "amount or missing": lambda random, where: drawn(random, where, AMOUNTS),
    "amount, 0 or missing": lambda random, where: drawn(random, where, AMOUNTS, 0).where(where.index % 3 > 0),
    "time": lambda random, where: drawn(
        random, where, pd.date_range("2025-03-01", periods=999, freq="17min")
    ),
    "text": lambda random, where: drawn(random, where, ["card", "cash"]),
    "text or none": lambda random, where: drawn(random, where, ["card", "cash", "bank"], "nothing"),
    "list": lambda random, where: drawn(random, where, np.array([["a"], ["a", "b"], ["c"]], object)),
}
KINDS = FLAGS | MEASUREMENTS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "rate", "label", "share"),
    [(2000, 0.15, 1, 0.4), (8000, 0.15, 1, 0.03), (4000, 0.94, 1, 0.3), (4000, 0.94, 0, 0.3)],
)
def test_a_column_set_on_some_of_one_class_is_named(kind, rows, rate, label, share):
    random, log = make_log(rows, rate)
    log["after"] = KINDS[kind](random, (log.click == label) & (random.random(rows) < share))
    with pytest.raises(LeakError, match=r"column 'after' .*`columns.ignore=\['after'\]`"):
        check(log)


@pytest.mark.parametrize("kind", MEASUREMENTS)
def test_a_measurement_of_non_clicks_is_named_unless_a_dead_placement_explains_it(kind):
    random, log = make_log(4000, 0.15)
    where = (log.click == 0) & (random.random(4000) < 0.5)
    log["after"] = MEASUREMENTS[kind](random, where)
    with pytest.raises(LeakError, match=r"'after' is set almost only on rows without a click"):
        check(log)
    check(log.assign(site=log.site.mask(where, "dead")))


@pytest.mark.parametrize(("rate", "label"), [(0.02, 1), (0.15, 1), (0.94, 1), (0.94, 0)])
@pytest.mark.parametrize(
    ("values", "defaults"),
    [
        (["converted"], ["served", "viewed"]),
        (["converted", "refunded"], ["served"] * 150 + ["viewed"] * 48 + ["error", None]),
        (AMOUNTS, [0, -1]),
        (AMOUNTS, [0, -1, 9999, np.nan]),
        ([7], range(6)),
    ],
)
def test_a_column_with_several_defaults_is_named(values, defaults, rate, label):
    random, log = make_log(10_000, rate)
    where = (log.click == label) & (random.random(10_000) < 0.4)
    log["after"] = drawn(random, where, values, pd.Series(random.choice(defaults, 10_000)))
    with pytest.raises(LeakError, match="'after' is set to certain values almost only"):
        check(log)


@pytest.mark.parametrize("kind", MEASUREMENTS)
@pytest.mark.parametrize("share", [0.05, 0.2])
def test_a_score_that_marks_bots_is_no_leak(kind, share):
    random, log = make_log(4000, 0.15)
    is_bot = random.random(4000) < share
    check(log.assign(bot_score=MEASUREMENTS[kind](random, pd.Series(is_bot)), click=log.click * ~is_bot))


def test_a_small_placement_that_is_always_clicked_is_no_leak():
    _, log = make_log(30_000, 0.45)
    is_special = log.index % 400 == 0
    check(log.assign(site=log.site.mask(is_special, "special"), click=log.click | is_special))


def test_a_status_with_a_few_conversions_without_a_click_is_named():
    random, log = make_log(20_000, 0.15)
    converted = random.random(20_000) < np.where(log.click, 0.4, 0.002)
    with pytest.raises(LeakError, match="'status'"):
        check(
            log.assign(status=np.where(converted, "converted", random.choice(["served", "viewed"], 20_000)))
        )


@pytest.mark.parametrize("rows", [300, 600, 1000, 10_000])
@pytest.mark.parametrize("rate", [0.02, 0.15])
def test_a_site_with_a_click_rate_of_80_percent_passes(rows, rate):
    for seed in range(10):
        random, log = make_log(rows, rate, seed)
        strong = random.random(rows) < 0.03
        log["click"] = random.random(rows) < np.where(strong, 0.8, rate)
        check(log.assign(site=log.site.mask(strong, "strong")))


def test_several_dead_sites_and_users_who_always_click_pass():
    random, log = make_log(10_000, 0.15)
    user = random.integers(600, size=10_000)
    check(log.assign(user_id=user, click=log.click | (user < 8)))
    check(log.assign(click=log.click * log.site.isin(["a", "b"])))


def test_a_few_conversions_without_a_click_hide_nothing():
    random, log = make_log(20_000, 0.1)
    log["bought"] = (random.random(20_000) < np.where(log.click, 0.2, 0.0005)).astype(int)
    with pytest.raises(LeakError, match="'bought'"):
        check(log)


def test_a_namespace_set_on_some_clicks_is_named(tmp_path):
    lines = (
        f"{1 if n % 5 == 0 else -1} |ad a{n % 7} |after dwell:{n * (n % 20 == 0)}\n" for n in range(2000)
    )
    (tmp_path / "log.vw").write_text("".join(lines))
    with pytest.raises(LeakError, match="'after'"):
        check(tmp_path / "log.vw", None)


@pytest.mark.parametrize("declared", ["categorical", "numeric", "ignore"])
def test_declaring_a_column_settles_it_and_no_other(declared):
    random, log = make_log(2000, 0.15)
    log["bought"] = log.click * (random.random(2000) < 0.4)
    check(log, **{declared: ("Bought",)})
    with pytest.raises(LeakError, match="'paid'"):
        check(log.assign(paid=log.bought * 2.5), **{declared: ("bought",)})


def test_training_stops():
    random, log = make_log(2000, 0.15)
    log["bought"] = log.click * (random.random(2000) < 0.4)
    with pytest.raises(LeakError, match="'bought'"):
        ctr.train(log, {"search": False, "members": ["ftrl"]}, label="click", threads=1)


@pytest.mark.parametrize(("rows", "rate", "label"), [(2000, 0.64, 1), (100_000, 0.03, 1), (8000, 0.94, 0)])
def test_an_id_that_recurs_on_one_class_is_named(rows, rate, label):
    random, log = make_log(rows, rate)
    recurring = (log.click == label) & (random.random(rows) < 0.8)
    log["person_id"] = np.where(recurring, random.integers(recurring.sum() // 4, size=rows), rows + log.index)
    schema, sample = read(log, Roles(label="click", categorical=("person_id",)))
    with pytest.raises(LeakError, match="'person_id' gives the label away"):
        check_leaks(schema, Roles(), sample)


@pytest.mark.parametrize("rows", [60, 200, 1000, 20_000])
@pytest.mark.parametrize("rate", [0.01, 0.15])
def test_strong_honest_features_pass(rows, rate):
    for seed in range(5):
        random, log = make_log(rows, rate, seed)
        strong, dead = random.random((2, rows)) < [[0.03], [0.3]]
        log["click"] = (random.random(rows) < np.where(strong, 0.6, rate)) & ~dead
        log["site"] = log.site.mask(strong, "strong")
        log["placement"] = np.where(dead, "dead", "main")
        log = log.assign(is_strong=strong.astype(int), is_dead=dead.astype(int))
        check(log.assign(bid=drawn(random, strong, AMOUNTS), depth=drawn(random, ~dead, AMOUNTS)))


def test_weights_restore_a_down_sampled_click_rate():
    random, log = make_log(100_000, 0.005)
    log["is_strong"] = (random.random(100_000) < 0.003).astype(int)
    log["click"] |= log.is_strong & (random.random(100_000) < 0.6)
    schema, rows = read(log[(log.click == 1) | (random.random(100_000) < 0.01)], Roles(label="click"))
    check_leaks(schema, Roles(), replace(rows, weight=np.where(rows.labels, 1, 100).astype(np.float32)))


def test_keen_users_crawlers_copies_and_sorting_are_no_leak():
    random, log = make_log(20_000, 0.1)
    user = random.integers(4000, size=20_000)
    keen = log.assign(user_id=user, click=random.random(20_000) < random.beta(0.3, 1.2, 4000)[user])
    check(keen.sort_values("click"))
    crawled = (log.click == 0) & (random.random(20_000) < 0.5)
    check(log.assign(user_id=np.where(crawled, user, 4000 + log.index)))
    rare = log[:2000].assign(user_id=user[:2000] // 2)
    check(pd.concat([rare, rare[rare.click == 1].sample(400, replace=True, random_state=0)]))


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("criteo/train.csv", "click"),
        ("avazu/train.csv", "click"),
        ("amazon/train.csv", "ACTION"),
        ("open-bandit/train.csv", "click"),
        ("ipinyou/train.csv", "IsClick"),
        ("formats/agaricus-train.libsvm", None),
        ("formats/rcv1-train.vw", None),
        ("formats/xlearn-train.ffm", None),
    ],
)
def test_real_logs_pass(datasets, path, label):
    check(datasets / path, label)

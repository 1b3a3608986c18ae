import bz2
import gzip
import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from ctr.errors import CTRError, SettingError
from ctr.simulate import Simulation, chunks, files, frame, write, write_events

SHAPES = ["ads", "criteo"]
DATA = Path(__file__).parents[1] / "data"


def table(simulation, size=10_000):
    return pa.concat_tables(chunks(simulation, size))


def agreement(first, second, column):
    """Return the correlation between two logs' true click rates for a column's common values."""
    rates = [log.groupby(column).true_probability.agg(["mean", "size"]) for log in (first, second)]
    left, right = (rate["mean"][rate["size"] >= 50] for rate in rates)
    return left.corr(right)


@settings(max_examples=15)
@given(st.sampled_from(SHAPES), st.integers(1, 199), st.integers(20, 200), st.sampled_from([0, 1, 100]))
def test_a_log_is_the_same_however_it_is_cut(shape, cut, size, drift):
    whole = Simulation(200, shape=shape, drift=drift, start=900)
    parts = [table(replace(whole, rows=cut), size), table(replace(whole, rows=200 - cut, start=900 + cut))]
    assert pa.concat_tables(parts).equals(table(whole))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rate", [0.005, 0.2, 0.9])
def test_clicks_follow_the_rate_and_the_true_probabilities(shape, rate):
    log = frame(Simulation(60_000, shape=shape, click_rate=rate, truth=True))
    assert log.true_probability.mean() == pytest.approx(rate, rel=0.04)
    for _, part in log.groupby(pd.qcut(log.true_probability, 5), observed=True):
        truth = part.true_probability
        assert abs(part.click.sum() - truth.sum()) < 4 * np.sqrt((truth * (1 - truth)).sum())


@pytest.mark.parametrize(("shape", "column"), [("ads", "campaign"), ("criteo", "C14")])
def test_a_seed_draws_other_rows_from_the_same_world(shape, column):
    simulation = Simulation(30_000, shape=shape, truth=True)
    first, second = frame(simulation), frame(replace(simulation, seed=1))
    assert (first[column] == second[column]).mean() < 0.3
    assert agreement(first, second, column) > 0.8


def test_another_world_has_other_effects():
    first, second = (frame(Simulation(30_000, world=world, truth=True)) for world in (0, 1))
    assert abs(agreement(first, second, "campaign")) < 0.5


def test_ads_are_in_time_order_with_long_tails_and_gaps():
    log = frame(Simulation(20_000))
    times = pd.to_datetime(log.timestamp, format="%Y-%m-%dT%H:%M:%SZ")
    assert times.is_monotonic_increasing
    assert times.dt.hour.nunique() == 24
    assert log.id.is_unique
    visits = log.user_id.value_counts()
    assert visits.max() > 500
    assert (visits == 1).sum() > 5_000
    assert log.groupby("ad_id").campaign.nunique().max() == 1
    assert log[["age", "country", "interests"]].isna().mean().between(0.01, 0.3).all()


def test_criteo_rows_are_spelt_and_spread_like_the_real_ones(datasets):
    real = pd.read_csv(datasets / "criteo/train.csv", dtype=str)
    log = frame(Simulation(len(real), shape="criteo"))
    assert list(log) == list(real)
    np.testing.assert_allclose(log.isna().mean(), real.isna().mean(), atol=0.03)
    for name in log.filter(like="C"):
        assert log[name].dropna().str.fullmatch("[0-9a-f]{8}").all()
        ours, theirs = (rows[name].value_counts(normalize=True).max() for rows in (log, real))
        assert ours == pytest.approx(theirs, abs=0.02)
    # A plain power law has a somewhat fatter tail, which does not flatter a CPU cache.
    assert 1 < log.nunique().sum() / real.nunique().sum() < 1.5


def test_drift_is_gradual_and_brings_new_ids():
    def at(start, drift=1.0):
        return frame(Simulation(20_000, start=start, drift=drift, truth=True))

    first, soon, late = at(0), at(20_000), at(300_000)
    assert agreement(first, soon, "site") > 0.7
    assert agreement(first, late, "site") < 0.4
    assert agreement(at(0, drift=0), at(300_000, drift=0), "site") > 0.8
    assert soon.ad_id.isin(first.ad_id).mean() > 0.4
    assert not late.ad_id.isin(first.ad_id).any()


@pytest.mark.parametrize(("shape", "numbers"), [("ads", "^(price|age|scroll)"), ("criteo", "^I")])
def test_trees_learn_the_numbers_and_drift_makes_them_stale(shape, numbers):
    simulation = Simulation(20_000, shape=shape)
    train = frame(simulation)
    trees = HistGradientBoostingClassifier(max_iter=40, max_leaf_nodes=12, random_state=0)
    trees.fit(train.filter(regex=numbers), train.click)

    def gain(**changes):
        test = frame(replace(simulation, start=1_000_000, **changes))
        loss = log_loss(test.click, trees.predict_proba(test.filter(regex=numbers)))
        return 1 - loss / log_loss(test.click, np.full(len(test), test.click.mean()))

    assert gain() > 0.015
    assert gain(drift=0.1) < 0.005


def read(path):
    """Read a simulated file with pandas and the standard library, as an independent check."""
    opener = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(path.suffix.lower(), pa.input_stream)
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    texts = {f"C{number}": str for number in range(1, 27)}
    with opener(path) as file:
        if ".jsonl" in path.name:
            return pd.DataFrame(map(json.loads, file.read().splitlines()))
        return pd.read_csv(file, sep="\t" if ".tsv" in path.name else ",", dtype=texts)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("truth", [False, True])
@pytest.mark.parametrize(
    "name",
    ["csv", "tsv", "CSV.GZ", "tsv.bz2", "csv.xz", "csv.zst", "csv.lz4", "parquet", "jsonl", "jsonl.gz"],
)
def test_every_format_holds_the_same_rows(tmp_path, shape, truth, name):
    simulation = Simulation(300, shape=shape, truth=truth)
    write(simulation, tmp_path / f"log.{name}")
    pd.testing.assert_frame_equal(read(tmp_path / f"log.{name}"), frame(simulation), check_dtype=False)


@pytest.mark.parametrize("threads", [1, 3])
def test_criteo_text_is_what_arrow_would_write(tmp_path, threads):
    simulation = Simulation(70_000, shape="criteo", drift=2.0)
    write(simulation, tmp_path / "ours.csv", threads)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(table(simulation), tmp_path / "arrow.csv", options)
    assert (tmp_path / "ours.csv").read_bytes().partition(b"\n")[2] == (tmp_path / "arrow.csv").read_bytes()


def test_a_dash_is_plain_csv_on_standard_output(capsys):
    write(Simulation(3), "-")
    text = capsys.readouterr().out
    assert text.startswith("id,timestamp,click,user_id,")
    assert text.count("\n") == 4
    assert '"' not in text


@pytest.mark.parametrize("delay", [0, 600])
def test_events_join_back_into_the_log(tmp_path, monkeypatch, delay):
    simulation = Simulation(5_000, click_delay=delay, rows_per_day=200_000)
    write_events(simulation, tmp_path / "whole.jsonl")
    monkeypatch.setattr(files, "chunks", lambda simulation: chunks(simulation, 333))
    write_events(simulation, tmp_path / "cut.jsonl")
    assert (tmp_path / "cut.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()

    events = read(tmp_path / "cut.jsonl")
    log = frame(simulation)
    assert events.timestamp.is_monotonic_increasing
    assert (events.drop_duplicates("id").event == "impression").all()
    shown, clicks = (events[events.event == kind].set_index("id") for kind in ("impression", "click"))
    assert list(clicks.dropna(axis=1, how="all")) == ["event", "timestamp"]
    assert sorted(clicks.index) == list(log.id[log.click == 1])
    features = shown.drop(columns="event").reset_index()
    pd.testing.assert_frame_equal(features, log.drop(columns="click"), check_dtype=False)
    waits = pd.to_datetime(clicks.timestamp) - pd.to_datetime(shown.timestamp[clicks.index])
    assert waits.mean().total_seconds() == pytest.approx(delay, rel=0.15)


@pytest.mark.parametrize(
    "mistake",
    [
        {"rows": 0},
        {"rows": 1.5},
        {"seed": -1},
        {"shape": "avazu"},
        {"click_rate": 1},
        {"drift": float("nan")},
    ],
)
def test_a_bad_setting_is_named(mistake):
    with pytest.raises(SettingError, match=next(iter(mistake))):
        Simulation(**mistake)


@pytest.mark.parametrize(
    ("writer", "shape", "name", "message"),
    [
        (write, "ads", "log.xlsx", "must end in"),
        (write, "ads", "log.parquet.gz", "must end in"),
        (write, "ads", "absent/log.csv", "does not exist"),
        (write_events, "ads", "log.csv", "jsonl"),
        (write_events, "criteo", "log.jsonl", "ids and times"),
    ],
)
def test_a_bad_output_is_refused(tmp_path, writer, shape, name, message):
    with pytest.raises(CTRError, match=message):
        writer(Simulation(10, shape=shape), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "simulation"), [("train", Simulation(20_000)), ("test", Simulation(5_000, start=20_000))]
)
def test_the_sample_is_the_simulators(tmp_path, name, simulation):
    write(simulation, tmp_path / "log.csv")
    sample = gzip.decompress((DATA / f"synthetic-{name}.csv.gz").read_bytes())
    assert sample.splitlines() == (tmp_path / "log.csv").read_bytes().splitlines()


CONVERTING = Simulation(rows=40_000, click_rate=0.5, conversion_rate=0.2, truth=True)


def test_conversions_follow_clicks_their_true_chances_and_the_delay():
    log = frame(CONVERTING)
    clicked = log[log.click == 1]
    assert clicked.converted_at.count() == log.converted_at.count()
    for _, rows in clicked.groupby(pd.qcut(clicked.true_conversion_probability, 4)):
        expected = rows.true_conversion_probability.sum()
        assert abs(rows.converted_at.count() - expected) < 4 * expected**0.5
    assert log.true_conversion_probability.mean() == pytest.approx(0.2, rel=0.1)
    days = (pd.to_datetime(log.converted_at) - pd.to_datetime(log.timestamp)).dt.total_seconds() / 86_400
    assert 0 <= days.min() < 0.01 < 6 < days.max() < 7.1
    assert days.mean() == pytest.approx(1, rel=0.35)
    assert days[log.device == "tv"].mean() > 2 * days[log.device == "phone"].mean()


def test_conversions_change_no_other_column_and_censoring_hides_only_the_late_ones():
    log = frame(CONVERTING)
    plain = frame(replace(CONVERTING, conversion_rate=0))
    assert log[plain.columns].equals(plain)
    seen = frame(replace(CONVERTING, censored=True)).converted_at
    assert seen.count() < 0.8 * log.converted_at.count()
    assert seen.equals(log.converted_at.where(log.converted_at <= log.timestamp.max()))


def test_conversions_are_events_too(tmp_path):
    simulation = replace(CONVERTING, rows=3000, truth=False)
    write_events(simulation, tmp_path / "events.jsonl")
    events = pd.read_json(tmp_path / "events.jsonl", lines=True, dtype=False)
    assert events.timestamp.is_monotonic_increasing
    assert "converted_at" not in events
    times = events[events.event == "conversion"].set_index("id").timestamp
    assert times.to_dict() == frame(simulation).set_index("id").converted_at.dropna().to_dict()

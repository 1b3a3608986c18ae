from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

import ctr
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.evaluation import evaluate_model, replay
from ctr.model.label_delay import SLACK, LabelDelay


def row_by_row(model, log, delay):
    """The definition: before each row, learn every earlier one whose label is due."""
    model, log = model.copy(), log.sort_values("timestamp", kind="stable")
    (rows,) = model.read(log, labelled=True)
    scores, learned = [], 0
    for at in range(len(rows)):
        while learned < at and rows.time[learned] + delay <= rows.time[at]:
            model.learn_rows(rows.span(learned, learned := learned + 1))
        scores.append(model.predict_rows(rows.span(at, at + 1))[0])
    return log_loss(log.click, scores)


@pytest.mark.parametrize("delay", [60, 150])
def test_an_unsorted_log_in_several_parts_replays_by_the_definition(model, fresh, delay):
    log = fresh[:300].assign(timestamp=pd.to_datetime(fresh.timestamp).dt.floor("min"))
    log = log.sample(frac=1, random_state=0)
    result = replay(model, [log[:100], log[100:]], delay=delay)
    assert result.online.log_loss == pytest.approx(row_by_row(model, log, delay), rel=1e-9)
    assert result.difference.high - result.difference.low > 1e-4  # learning did move the scores


def known_when_served(time, delay, batch):
    """For each row, how many labels had been released when it was served; and the number of releases."""
    known, released = [], [0]

    def serve(rows):
        known.extend([released[-1]] * len(rows))
        return rows

    queue = LabelDelay(SimpleNamespace(schema=SimpleNamespace(slate=None), serve=serve), delay, {})
    empty = Rows(np.empty((len(time), 0), np.uint32), np.empty((len(time), 0), np.float32))
    for rows in replace(empty, time=np.array(time, float)).chunks(batch):
        for due in queue.admit(rows):
            released.append(released[-1] + len(due))
    return np.array(known), len(released)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=200), st.integers(1, 2000), st.integers(1, 50))
def test_no_label_is_early_or_much_late(times, delay, batch):
    time = np.sort(times)
    known, _ = known_when_served(time, delay, batch)
    assert (known <= time.searchsorted(time - delay, "right")).all()
    assert (known >= time.searchsorted(time - delay * (1 + SLACK))).all()
    assert np.array_equal(known, known_when_served(time, delay, 200)[0])


def test_steps_follow_the_span_of_time_rather_than_the_rows():
    assert known_when_served(np.linspace(0, 3600, 100_000), 1800, 8192)[1] <= 2 + 1 / SLACK


@pytest.mark.parametrize("wrong", [np.nan, 1e12, -1e12])
def test_a_wrong_time_does_not_hold_the_other_labels_back(wrong):
    known, _ = known_when_served([*range(100), wrong, *range(100, 300)], 20, 64)
    assert known[-1] == pytest.approx(280, abs=2)


def test_a_late_row_releases_no_label_early():
    known, _ = known_when_served([*range(100), -1000, *range(100, 110)], 50, 64)
    assert known[-1] <= 60


def test_labels_that_never_arrive_teach_nothing(model, fresh):
    result = replay(model, fresh, delay="1w")
    assert (result.verdict, result.gain) == ("tie", 0)


def test_the_model_is_left_alone_and_frozen_is_its_evaluation(model, fresh):
    before = evaluate_model(model, fresh, name="frozen").to_json()
    assert replay(model, fresh).frozen.to_json() == before
    assert evaluate_model(model, fresh, name="frozen").to_json() == before


def test_decay_shows_a_world_that_has_changed(model, fresh):
    result = replay(
        model, fresh.assign(click=fresh.click | (fresh.index > 1000) & (fresh.id % 2)), every="30m"
    )
    first, *_, last = result.decay
    assert result.verdict == "better"
    assert (first.age_seconds, last.age_seconds) == (0, 1800 * (len(result.decay) - 1))
    assert last.age_rows + last.rows == len(fresh)
    assert last.frozen_log_loss > first.frozen_log_loss
    assert last.difference.high < first.difference.low


def test_rows_with_no_time_are_not_learned(model, fresh):
    untimed = fresh.assign(timestamp=fresh.timestamp.where(fresh.index >= 500))
    result = replay(model, untimed)
    assert result.online.windows[-1].log_loss_difference.value == 0
    assert result.decay == replay(model, fresh[500:]).decay
    with pytest.raises(SettingError, match="is empty"):
        replay(model, untimed[:500], delay="1m")


def test_without_time_rows_go_as_given(rival, fresh):
    result = replay(rival, fresh)
    expected = log_loss(fresh.click, rival.copy().learn(fresh), sample_weight=fresh.w)
    assert result.online.log_loss == pytest.approx(expected)
    assert [age.age_rows for age in result.decay] == list(range(0, 2000, 200))
    assert "long runs" not in result.online.notes[-1]
    assert "long runs" in replay(rival, fresh.sort_values("click")).online.notes[-1]


def test_rows_without_the_models_weights_count_as_typical_ones(rival, fresh):
    typical = replay(rival, fresh.assign(w=50.5)).online.log_loss
    assert replay(rival, fresh.drop(columns="w")).online.log_loss == pytest.approx(typical)


def test_learning_pays_on_avazu(datasets):
    spec = {"members": ["ftrl", "fm"], "search": False}
    model = ctr.train(datasets / "avazu/train.csv", spec, label="click", threads=1)
    assert replay(model, datasets / "avazu/test.csv").gain > 0.003

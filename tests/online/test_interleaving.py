"""Serving and learning in one call, against the two in turns."""

import numpy as np
import pytest

import ctr
from ctr.dataset.requests import whole_requests
from ctr.dataset.rows import Rows
from ctr.model.label_delay import LabelDelay
from ctr.training import train_folds
from tests.online.news import SMALL


def assert_the_same_as_in_turns(model, log, delay, batch):
    rows = Rows.concat(list(model.read(log, labelled=True)))
    in_turns, at_once = model.copy(), model.copy()
    queue = LabelDelay(in_turns, delay, {})
    served = [in_turns.learn_requests(due) for due in queue.admit(rows)]
    learned_in_turns = in_turns.version
    served += [in_turns.learn_requests(due) for due in queue.drain()]

    batches = whole_requests(rows.chunks(batch))
    probabilities = np.concatenate(list(map(LabelDelay(at_once, delay, {}).serve_and_learn, batches)))
    np.testing.assert_allclose(probabilities, np.concatenate(served), rtol=1e-6)
    assert np.abs(probabilities - model.predict(log)).max() > 1e-3
    if not model.schema.slate:  # `admit` holds the last slate back
        assert at_once.version == learned_in_turns


@pytest.mark.parametrize(("delay", "batch"), [(1, 10_000), (1, 7), (300, 100), (300, 700)])
def test_activity_and_slates(either_file, future, delay, batch):
    assert_the_same_as_in_turns(ctr.load(either_file), future[:1000], delay, batch)


def test_every_member_with_weights_and_sampled_negatives(ads):
    past, future = (rows.assign(weight=1 + rows.id % 3) for rows in ads)
    settings = {"members": ["gbdt", "forest", "ftrl", "fm", "ffm", "probit", "net"], "search": False}
    settings |= {"gbdt.trees": 10, "forest.trees": 5, "negative_rate": 0.5, "columns.weight": "weight"}
    assert_the_same_as_in_turns(ctr.train(past, settings, label="click"), future[:600], 20, 250)


def test_folds(past, future):
    result = train_folds(past[:4000], SMALL, label="click", folds=2)
    assert_the_same_as_in_turns(result.model, future[:500], 30, 200)

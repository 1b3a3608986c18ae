import numpy as np
import pytest

from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Batch
from ctr.members import MEMBERS, Layout
from ctr.members.mixing import Mixing, sum_changes

FIELDS, IDS = 8, 200
ROW_BY_ROW = ["ftrl", "fm", "ffm", "probit"]
every_learner = pytest.mark.parametrize("name", [*ROW_BY_ROW, "net"])


def rows(count, seed):
    """Skewed ids with known additive effects."""
    random = np.random.default_rng(seed)
    slot = (IDS * random.random((count, FIELDS)) ** 3).astype(SLOT) + IDS * np.arange(FIELDS, dtype=SLOT)
    logit = np.random.default_rng(0).normal(0, 0.5, FIELDS * IDS)[slot].sum(axis=1)
    label = (random.logistic(size=count) < logit).astype(NUMBER)
    offsets, field = (
        np.arange(count + 1, dtype=OFFSET) * FIELDS,
        np.tile(np.arange(FIELDS, dtype=FIELD), count),
    )
    return Batch(offsets, field, slot.reshape(-1), np.ones(slot.size, NUMBER), label)


def fresh(name):
    return MEMBERS[name](MEMBERS[name].defaults, Layout(FIELDS * IDS, FIELDS))


def loss(learner):
    test = rows(10_000, 99)
    logit = learner.predict(test)
    return np.mean(np.logaddexp(0, logit) - test.label * logit)


def mix(learner, batch, copies, rounds):
    mixing, size = Mixing.for_batch(batch, copies), len(batch) // (copies * rounds)
    for first in range(0, len(batch), size * copies):
        changes = []
        for start in range(first, first + size * copies, size):
            twin = learner.local_copy(mixing)
            twin.learn(batch.span(start, start + size))
            changes.append(learner.change(twin, mixing))
        learner = learner.merged(sum_changes(changes), mixing)
    return learner


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_one_copy_learns_what_the_learner_would(name):
    batch, alone = rows(2000, 1), fresh(name)
    mixed = mix(fresh(name), batch, copies=1, rounds=4)
    alone.learn(batch)
    np.testing.assert_allclose(mixed.predict(batch), alone.predict(batch), atol=1e-3)


@every_learner
def test_a_copy_predicts_the_same_and_leaves_the_original_alone(name):
    batch, learner = rows(500, 1), fresh(name)
    learner.learn(batch)
    before, mixing = learner.predict(batch), Mixing.for_batch(batch, 8)
    twin = learner.local_copy(mixing)
    np.testing.assert_array_equal(twin.predict(batch), before)
    twin.learn(batch)
    learner.merged(learner.change(twin, mixing), mixing)
    np.testing.assert_array_equal(learner.predict(batch), before)


@every_learner
@pytest.mark.parametrize("copies", [8, 32])
def test_mixing_recovers_most_of_what_one_shard_misses(name, copies):
    batch, whole, shard = rows(38_400, 1), fresh(name), fresh(name)
    whole.learn(batch)
    shard.learn(batch.span(0, len(batch) // copies))
    mixed = mix(fresh(name), batch, copies, rounds=24)
    assert loss(mixed) - loss(whole) < 0.3 * (loss(shard) - loss(whole))

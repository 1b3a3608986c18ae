"""Each learner against its reference, and the contract that they all keep."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.dataset.rows import FIELD, NO_FIELD, NUMBER, SLOT, Batch, offsets_of
from ctr.errors import ModelFileError
from ctr.members import Layout
from ctr.members.factors import FFM, FM, FactorSettings
from ctr.members.ftrl import FTRL, FTRLSettings
from ctr.members.member import DivergedError
from ctr.members.net import Net, NetSettings
from ctr.members.probit import Probit, ProbitSettings
from tests.members.references import FactorReference, FTRLReference, ProbitReference

LAYOUT = Layout(slots=40, fields=5, leaf_slots=8, base_logit=-0.7)
FACTORS = FactorSettings(factors=4, step=0.2, linear_step=0.1, l2=0.02, spread=0.2)
SETTINGS = {
    FTRL: FTRLSettings(alpha=0.3, leaf_alpha=0.1, l1=0.2),
    FM: FACTORS,
    FFM: FACTORS,
    Probit: ProbitSettings(variance=0.3, leaf_variance=0.1),
    Net: NetSettings(hidden=32, linear_step=0.1),
}
seeds = st.integers(0, 2**31 - 1)


def batch_of(rows, label, weight=None):
    field, slot, value = np.array([token for row in rows for token in row]).reshape(-1, 3).T
    return Batch(
        offsets_of(np.array([len(row) for row in rows])),
        field.astype(FIELD),
        slot.astype(SLOT),
        value.astype(NUMBER),
        np.array(label, NUMBER),
        None if weight is None else np.array(weight, NUMBER),
    )


def ragged(seed, size=60):
    """Rows of any length, with empty and repeated fields, and labels that depend on the slots."""
    random = np.random.default_rng(seed)
    rows = [
        [
            (random.integers(LAYOUT.fields), slot, float(NUMBER(random.uniform(-1, 1.5))))
            for slot in random.choice(LAYOUT.slots, random.integers(9), replace=False)
        ]
        for _ in range(size)
    ]
    label = [int(sum(x * (slot % 2 - 0.5) for _, slot, x in row) > 0) for row in rows]
    return rows, label, random.choice([0, 0.5, 1, 3], size)


def same_state(left, right):
    return all(np.array_equal(array, right.state()[name]) for name, array in left.state().items())


@pytest.mark.parametrize(
    ("kind", "settings", "reference"),
    [
        (FTRL, SETTINGS[FTRL], FTRLReference),
        (FTRL, replace(SETTINGS[FTRL], per_coordinate=False), FTRLReference),
        *((kind, replace(FACTORS, factors=k), FactorReference) for kind in (FM, FFM) for k in (1, 4, 7, 18)),
        (Probit, SETTINGS[Probit], ProbitReference),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_the_paper(kind, settings, reference, seed):
    rows, label, weight = ragged(seed, 150)
    weight = np.ones(len(rows)) if kind is Probit else weight
    learner = kind(settings, LAYOUT, seed)
    slow = reference(settings, LAYOUT, learner)
    expected = list(map(slow.learn, rows, label, weight))
    # The tables are float32, and their rounding builds up over the rows.
    np.testing.assert_allclose(learner.learn(batch_of(rows, label, weight)), expected, atol=2e-4)


@pytest.mark.parametrize("fields", [1, 2, 5, 8])
@pytest.mark.parametrize("factors", [3, 4, 8, 16])
def test_ffm_on_a_tables_rows_agrees_with_the_paper(fields, factors):
    random, layout, settings = (
        np.random.default_rng(0),
        Layout(5 * fields, fields),
        replace(FACTORS, factors=factors),
    )
    rows = [[(field, 5 * field + random.integers(5), 0.75) for field in range(fields)] for _ in range(100)]
    label, weight = [(row[0][1] + row[-1][1]) % 2 for row in rows], random.choice([0, 0.5, 1, 3], len(rows))
    learner, batch = FFM(settings, layout), replace(batch_of(rows, label, weight), width=fields)
    expected = list(map(FactorReference(settings, layout, learner).learn, rows, label, weight))
    np.testing.assert_allclose(learner.learn(batch), expected, atol=2e-4)
    order = random.permutation(len(rows))[:40]
    np.testing.assert_allclose(
        learner.predict(batch.take(order)), learner.predict(replace(batch, width=0))[order], atol=1e-5
    )


@pytest.mark.parametrize("kind", SETTINGS)
class TestContract:
    def trained(self, kind):
        learner = kind(SETTINGS[kind], LAYOUT)
        learner.learn(batch_of(*ragged(0)))
        return learner

    def test_predicting_changes_nothing(self, kind):
        learner = self.trained(kind)
        learner.predict(batch_of(*ragged(1)))
        assert same_state(learner, self.trained(kind))

    def test_learn_returns_what_predict_would_have(self, kind):
        learner, batch = self.trained(kind), batch_of(*ragged(1))
        for row in range(len(batch)):
            assert learner.predict(batch.span(row, row + 1)) == learner.learn(batch.span(row, row + 1))

    @given(seed=seeds, cut=st.integers(0, 60))
    def test_pieces_equal_the_whole_across_a_reload(self, kind, seed, cut):
        whole, first, batch = self.trained(kind), self.trained(kind), batch_of(*ragged(seed))
        before = first.learn(batch.span(0, cut))
        second = kind(SETTINGS[kind], LAYOUT)
        second = kind.from_state(first.settings, LAYOUT, first.seed, first.state())
        assert np.array_equal(np.append(before, second.learn(batch.span(cut, 60))), whole.learn(batch))
        assert same_state(second, whole)

    def test_weight_zero_is_no_row(self, kind):
        learner, (rows, label, _) = self.trained(kind), ragged(1)
        learner.learn(batch_of(rows, label, np.zeros(len(rows))))
        assert same_state(learner, self.trained(kind))

    def test_weights_move_the_rate_as_repeats_would(self, kind):
        learner = kind(SETTINGS[kind], LAYOUT)
        label = np.tile([1, 0], 3000)
        learner.learn(batch_of([[(0, 20, 1.0)]] * len(label), label, np.where(label, 0.5, 2)))
        logit = learner.predict(batch_of([[(0, 20, 1.0)]], [0]))[0]
        assert 1 / (1 + np.exp(-logit)) == pytest.approx(0.2, abs=0.01)

    def test_learns_a_signal(self, kind):
        learner, (rows, label, _) = kind(SETTINGS[kind], LAYOUT), ragged(2, 2500)
        logits = learner.learn(batch_of(rows, label))
        assert np.mean((logits > 0)[-500:] == label[-500:]) > 0.85

    def test_decay_keeps_scores_and_quickens_learning(self, kind):
        kept, faded, row = self.trained(kind), self.trained(kind), [[(0, 20, 1.0), (1, 21, 1.0)]]
        for learner in (kept, faded):
            learner.learn(batch_of(row * 2000, np.tile([0, 1], 1000)))
        faded.decay(0.01)
        assert np.array_equal(faded.slot_weights(), kept.slot_weights())
        clicks = batch_of(row * 150, np.ones(150))  # more than a minibatch
        assert faded.learn(clicks)[-1] > kept.learn(clicks)[-1] + 0.05

    def test_a_reset_slot_is_as_new(self, kind):
        learner, new = self.trained(kind), kind(SETTINGS[kind], LAYOUT)
        learner.reset(np.arange(LAYOUT.slots))
        assert all(np.array_equal(table, new.tables[name]) for name, table in learner.tables.items())

    @pytest.mark.parametrize("logit", [-800, 800])
    @pytest.mark.parametrize("label", [0, 1])
    def test_an_extreme_logit_does_not_overflow(self, kind, logit, label):
        learner = kind(SETTINGS[kind], LAYOUT)
        learner.slot_weights()[20] = logit
        assert np.isfinite(learner.learn(batch_of([[(0, 20, 1.0)]] * 3, [label] * 3))).all()
        assert all(np.isfinite(array).all() for array in learner.state().values())

    def test_state_of_another_shape_is_refused(self, kind):
        with pytest.raises(ModelFileError, match="shape"):
            kind.from_state(SETTINGS[kind], replace(LAYOUT, slots=41), 0, self.trained(kind).state())


def test_l1_gives_exact_zeros():
    batch = batch_of(*ragged(0, 200))
    zeros = []
    for l1 in (0, 3, 1e6):
        learner = FTRL(FTRLSettings(l1=l1), LAYOUT)
        learner.learn(batch)
        zeros.append(np.count_nonzero(learner.slot_weights() == 0))
    assert 0 == zeros[0] < zeros[1] < zeros[2] == LAYOUT.slots


@pytest.mark.parametrize("kind", [FM, FFM])
def test_factors_learn_a_pure_interaction(kind):
    left, right = np.random.default_rng(0).integers(2, size=(2, 3000))
    rows = [[(0, 10 + a, 1.0), (1, 20 + b, 1.0)] for a, b in zip(left, right, strict=True)]
    logits = kind(FACTORS, LAYOUT).learn(batch_of(rows, left ^ right))
    assert np.array_equal(logits[-100:] > 0, (left ^ right)[-100:] > 0)


@pytest.mark.parametrize("kind", [FM, FFM])
def test_a_token_with_no_field_has_a_linear_weight_alone(kind):
    left, right, plain = np.random.default_rng(0).integers(2, size=(3, 3000))

    def accuracy(label):
        rows = [
            [(0, 10 + a, 1.0), (NO_FIELD, 30 + c, 1.0), (1, 20 + b, 1.0)]
            for a, b, c in zip(left, right, plain, strict=True)
        ]
        return np.mean((kind(FACTORS, LAYOUT).learn(batch_of(rows, label)) > 0)[-1000:] == label[-1000:])

    assert accuracy(left ^ right) == accuracy(plain) == 1
    assert accuracy(left ^ plain) < 0.6


def test_a_diverging_step_is_an_error():
    with pytest.raises(DivergedError, match="step"):
        FM(replace(FACTORS, step=1e30, l2=0), LAYOUT).learn(batch_of(*ragged(0)))


def test_probit_intervals_cover_the_truth():
    """Weights drawn from the prior: the 68% interval should hold about 68% of the true probabilities."""
    from scipy.stats import norm

    random, slots = np.random.default_rng(0), 1000
    truth = norm.cdf(random.normal(0, 0.3, slots))
    seen = random.integers(slots, size=30_000)
    learner = Probit(ProbitSettings(variance=0.09), Layout(slots))
    learner.learn(batch_of([[(0, slot, 1.0)] for slot in seen], random.random(len(seen)) < truth[seen]))
    each = batch_of([[(0, slot, 1.0)] for slot in range(slots)], np.zeros(slots))
    error = np.abs(1 / (1 + np.exp(-learner.predict(each))) - truth)
    assert 0.63 < np.mean(error < learner.uncertainty(each)) < 0.73

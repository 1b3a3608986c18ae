"""Compact and memory-mapped models, which score like the full model but cannot learn."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.model import container, store
from ctr.streaming import StreamSettings, rollback, stream


@pytest.fixture(scope="module")
def small_file(stack_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("compact") / "small.ctr"
    ctr.save(ctr.compact(ctr.load(stack_file)), path)
    return path


def test_a_compact_model_is_far_smaller_and_scores_almost_alike(stack_file, small_file, ads):
    full, small = ctr.load(stack_file), ctr.load(small_file)
    later = ads[1]
    assert small_file.stat().st_size < stack_file.stat().st_size / 3
    losses = [log_loss(later.click, model.predict(later)) for model in (full, small)]
    assert losses[1] == pytest.approx(losses[0], rel=5e-4)
    (rows,) = full.read(later)
    exact = [list(full.stack_weights).index(name) for name in ("gbdt", "ftrl", "probit")]
    np.testing.assert_allclose(small.predict_members(rows)[:, exact], full.predict_members(rows)[:, exact])
    # Uncertainty is alike on the scale of logits. As a probability, it moves with the score.
    in_logits = [each.uncertainty(later) / ((p := each.predict(later)) * (1 - p)) for each in (small, full)]
    np.testing.assert_allclose(*in_logits, rtol=0.02)
    assert small.predict_one(later.iloc[0].to_dict()) == pytest.approx(small.predict(later)[0])


def test_a_compact_model_is_unchanged_when_the_full_one_learns(stack_file, ads):
    full = ctr.load(stack_file)
    small = ctr.compact(full)
    before = small.predict(ads[1])
    full.learn(ads[1])
    np.testing.assert_array_equal(small.predict(ads[1]), before)


def test_ids_that_l1_holds_at_zero_take_no_slot(ads):
    full = ctr.train(ads[0], {"members": ["ftrl"], "search": False, "ftrl.l1": 2}, label="click", threads=1)
    small = ctr.compact(full)
    np.testing.assert_allclose(small.predict(ads[1]), full.predict(ads[1]))
    weights, zeros = full.ensembles[0].members["ftrl"].sparsity()
    assert zeros > weights / 2
    assert small.ensembles[0].members["ftrl"].layout.slots < weights - zeros / 2


def test_learning_is_refused_with_the_reason(stack_file, small_file, ads, tmp_path):
    ads[1].to_csv(tmp_path / "log.csv", index=False)
    for learn in (
        lambda: ctr.load(small_file).learn(ads[1]),
        lambda: ctr.load(stack_file, scoring_only=True).learn(ads[1]),
        lambda: stream(small_file, tmp_path / "log.csv", tmp_path / "live"),
    ):
        with pytest.raises(ctr.CTRError, match="lacks the state that learning needs"):
            learn()
    assert not (tmp_path / "live").exists()


def test_a_mapped_model_scores_exactly_and_copies_no_table(stack_file, ads):
    with open(stack_file, "rb") as file:
        contents = container.mapped(file, is_verified=False)
    model = store.from_contents(contents, scoring_only=True)[0]
    np.testing.assert_array_equal(model.predict(ads[1]), ctr.load(stack_file).predict(ads[1]))
    whole = np.frombuffer(contents.memory, np.uint8)
    ensemble = model.ensembles[0]
    assert np.shares_memory(ensemble.members["ffm"].tables["factors"], whole)
    assert np.shares_memory(ensemble.encoder.blocks["columns"].vocabulary.entries, whole)


@pytest.mark.parametrize(
    ("name", "at"), [("members/ffm/place", 0), ("encoder/blocks/columns/vocabulary/entries", (0, 1))]
)
def test_an_index_outside_its_table_is_refused(small_file, name, at):
    with open(small_file, "rb") as file:
        contents = container.read(file)
    contents.arrays[f"0/{name}"][at] = 10**8
    with pytest.raises(ctr.ModelFileError):
        store.from_contents(contents, scoring_only=True)


def test_a_stream_keeps_its_compact_model_in_step(stack_file, ads, tmp_path):
    log, live = tmp_path / "log.csv", tmp_path / "live"

    def rows_learned():
        return [ctr.load(live / name).ensembles[0].rows_learned for name in ("model.ctr", "compact.ctr")]

    for rows, compact in ((2000, True), (4000, False)):
        ads[1].head(rows).to_csv(log, index=False)
        stream(stack_file, log, live, StreamSettings(compact=compact, guard=False))
        assert rows_learned() == [rows, rows]
    rollback(live)
    assert rows_learned() == [2000, 2000]
    assert ctr.load(live / "compact.ctr").is_compact

"""The tuning loop, on made-up learning curves whose right answers are known; and that no work is repeated."""

from dataclasses import replace

import numpy as np
import pytest

import ctr
from ctr.features import Encoder
from ctr.members.ftrl import FTRLSettings
from ctr.training import backend
from ctr.training.tuning import lag
from ctr.training.tuning.evaluator import Candidate, EpochEvaluator
from ctr.training.tuning.member_search import Climb
from ctr.training.tuning.trials import Scorer


class Scripted(EpochEvaluator):
    """One clicked row, whose loss after each pass is in `curves`, by the candidate's `l2`."""

    def __init__(self, curves, is_dense=False):
        super().__init__(Scorer(np.ones(1), np.ones(1)), is_dense)
        self.curves = curves

    def trials(self, stops_early=True, epochs=1, rivals=()):
        settings = (FTRLSettings(l2=number, epochs=epochs) for number in range(len(self.curves)))
        return self.run([Candidate(each, stops_early) for each in settings], rivals)

    def _start(self, settings):
        self.remaining = {name: iter(self.curves[int(each.l2)]) for name, each in settings.items()}
        return dict.fromkeys(settings, 10)

    def _learn(self, names, epoch):
        self.losses = {name: next(self.remaining[name]) for name in names}

    def _logits(self, names):
        return {name: -np.log(np.expm1([self.losses[name]])) for name in names}


def test_a_candidate_stops_after_its_first_worse_pass_and_keeps_its_best():
    (trial,) = Scripted([[0.5, 0.4, 0.45, 0.1]]).trials()
    assert (trial.settings.epochs, trial.cost) == (2, 30)
    assert [loss for _, loss in trial.curve] == pytest.approx([0.5, 0.4, 0.45])


def test_on_a_dense_log_a_slow_start_is_waited_out():
    curve = [0.5, 0.505, 0.3, 0.31]
    assert Scripted([curve]).trials()[0].settings.epochs == 1
    assert Scripted([curve], is_dense=True).trials()[0].settings.epochs == 3


def test_a_candidate_that_cannot_catch_up_drops_out():
    creeping = 0.6 - 0.001 * np.arange(24)
    (alone,) = Scripted([creeping]).trials()
    leader, behind = Scripted([[0.4, 0.41], creeping]).trials()
    (against_a_rival,) = Scripted([creeping]).trials(rivals=[leader])
    assert [trial.settings.epochs for trial in (alone, behind, against_a_rival)] == [24, 2, 2]


def test_given_epochs_are_all_made_even_if_the_loss_rises():
    (trial,) = Scripted([[0.3, 0.4, 0.5]]).trials(stops_early=False, epochs=3)
    assert (trial.settings.epochs, trial.loss) == (3, pytest.approx(0.5))


@pytest.mark.parametrize(
    ("optimum", "tried"), [(4, [2, 4, 8]), (0.5, [2, 0.5, 0.25]), (1, [2, 0.5]), (1e6, [2, 4, 8, 16])]
)
def test_a_climb_goes_one_way_while_that_helps(optimum, tried):
    best, climb, values = FTRLSettings(l2=1.0), Climb("l2", (2, 0.5)), []
    while climb.factors:
        values.append(climb.next_change(best)["l2"])
        has_helped = bool(abs(np.log(values[-1] / optimum)) < abs(np.log(best.l2 / optimum)))
        best = replace(best, l2=values[-1]) if has_helped else best
        climb.record(has_helped)
    assert values == tried


def test_a_log_in_memory_is_encoded_once_and_the_lags_share_one_encoder(ads, monkeypatch):
    encoders, encoded = [], []
    fit_encoder, encode_all, transform = lag.fit_encoder, backend.encode_all, Encoder.transform
    monkeypatch.setattr(lag, "fit_encoder", lambda *given: encoders.append(1) or fit_encoder(*given))

    def count_rows(self, rows, counted=False):
        encoded.append(len(rows))
        return transform(self, rows, counted)

    def after_the_search(*given):
        monkeypatch.setattr(Encoder, "transform", count_rows)
        return encode_all(*given)

    monkeypatch.setattr(backend, "encode_all", after_the_search)
    ctr.train(ads[0], {"members": ["gbdt", "ftrl"], "bags": 1}, label="click", threads=1)
    assert (len(encoders), sum(encoded)) == (1, len(ads[0]))

import logging
from dataclasses import replace

import pandas as pd
import pytest

from ctr.errors import DataError
from ctr.evaluation import evaluate_model, recalibrate, replay
from ctr.evaluation.report.wording import findings
from ctr.simulate import Simulation, frame


def test_training_rows_are_called_out(model, past, fresh):
    for rows in (past, past[:1000], pd.concat([past, fresh[past.columns][:500]])):
        result = evaluate_model(model, rows)
        assert result.training_rows
        assert "training rows" in next(findings(result)).text
    replayed = replay(model, past)
    assert replayed.online.training_rows
    assert replayed.frozen.training_rows


@pytest.mark.parametrize("seed", range(1, 6))
def test_new_rows_are_not(model, seed):
    assert not evaluate_model(model, frame(Simulation(rows=300 * seed, seed=seed))).training_rows


def test_recalibration_refuses_them_unless_told(model, past):
    with pytest.raises(DataError, match="`assume_new=True`"):
        recalibrate(model, past)
    assert recalibrate(model, past, assume_new=True).calibration is not None


def test_recalibration_warns_if_the_model_has_no_fingerprint(model, fresh, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ctr"), "propagate", True)  # the command line turns this off
    without_fingerprint = replace(model, fingerprint=None)
    recalibrate(model, fresh)
    recalibrate(without_fingerprint, fresh, assume_new=True)
    assert "fingerprint" not in caplog.text
    recalibrate(without_fingerprint, fresh)
    assert "keeps no fingerprint of its training rows" in caplog.text

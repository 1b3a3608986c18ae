"""Evaluation on a log whose young rows may yet convert, against the same log's final labels."""

import pytest

import ctr
from ctr.errors import DataError, SettingError
from ctr.evaluation import evaluate_model, recalibrate
from ctr.evaluation.report.page import write_model_report
from ctr.model.effects import effects
from ctr.readers import open_source
from tests.conversions.logs import QUICK, calibration, censored, clicks, labelled


def test_young_rows_are_allowed_for_and_a_note_says_so(conversion_model, later):
    final = evaluate_model(conversion_model, labelled(later), label="sale")
    naive = evaluate_model(conversion_model, labelled(censored(later)), label="sale")
    allowed = evaluate_model(conversion_model, censored(later))
    assert naive.calibration > 1.5
    assert allowed.calibration == pytest.approx(final.calibration, abs=0.07)
    assert allowed.log_loss == pytest.approx(final.log_loss, rel=0.06)
    assert "of the positives are yet to come" in " ".join(allowed.notes)
    assert "count as final" in " ".join(final.notes)


def test_a_late_as_of_gives_the_figures_of_final_labels(conversion_model, later):
    final = evaluate_model(conversion_model, labelled(later), label="sale")
    assert evaluate_model(conversion_model, later, as_of="2025-03-01").log_loss == pytest.approx(
        final.log_loss
    )
    with pytest.raises(DataError, match="is after `as_of`"):
        evaluate_model(conversion_model, later, as_of="2025-01-11")
    with pytest.raises(SettingError, match="`as_of` needs"):
        evaluate_model(conversion_model, labelled(later), label="sale", as_of="2025-03-01")


def test_a_model_that_underpredicts_does_not_win_on_young_rows(conversion_model, later):
    naive = ctr.train(labelled(censored(clicks())), QUICK | {"late_labels": False}, label="sale")
    young = censored(later)
    assert evaluate_model(conversion_model, young, against=naive).comparison.verdict == "better"
    as_final = evaluate_model(conversion_model, labelled(young), against=naive, label="sale")
    assert as_final.comparison.verdict == "worse"


def test_recalibration_on_young_rows_keeps_the_level(conversion_model, later):
    assert calibration(recalibrate(conversion_model, censored(later)), later) == pytest.approx(1, abs=0.08)


def test_the_models_page_draws_the_delay(conversion_model, later, tmp_path):
    pytest.importorskip("matplotlib")
    write_model_report(
        conversion_model, effects(conversion_model, open_source(later)), tmp_path / "m.html", "m", ""
    )
    page = (tmp_path / "m.html").read_text()
    assert "The delay differs by device" in page
    assert "Conversions that have come" in page

"""Files that an earlier release wrote must open whole, and give the scores that it gave."""

import json
import shutil
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import ctr
from ctr.dataset.requests import whole_requests
from ctr.errors import ScoringOnlyError
from ctr.streaming import StreamSettings, rollback, stream
from ctr.streaming.reports import QUALITY_FIGURES
from tests.streaming.running import load_with_attachment

pytestmark = pytest.mark.usefixtures("learning_as_released")
V1 = Path(__file__).with_name("v1")
V2 = Path(__file__).with_name("v2")
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in (V1, V2)}
# Kernels sum float32 in the order that suits the processor, and learning compounds the rounding.
SCORING = 1e-5
LEARNING = 1e-3
PASSES = {V1: 25, V2: 50}

MODELS = [
    pytest.param(folder, name, id=f"{folder.name}-{name}")
    for folder, expected in EXPECTED.items()
    for name in expected["models"]
]
V2_RUNS = [(name, run) for name, expected in EXPECTED[V2]["streams"].items() for run in expected["runs"]]
V2_RUNS.remove(("trial", "on"))  # trials are now judged otherwise


def assert_scores(model, rows, expected, tolerance):
    np.testing.assert_allclose(model.predict(rows)[:50], expected, rtol=tolerance)


def save_again(first, source, state, settings):
    """Have the present code write a folder's checkpoint again, without reading an event."""
    stop = Event()
    stop.set()
    reports = []
    summary = stream(first, source, state, settings, threads=1, report=reports.append, stop=stop)
    assert summary.figures["new_events"] == 0
    return reports


@pytest.mark.parametrize(("folder", "name"), MODELS)
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_model_scores_and_learns_as_it_did(folder, name, saved_again, tmp_path):
    expected = EXPECTED[folder]["models"][name]
    path = folder / f"{name}.ctr"
    if saved_again:
        ctr.save(ctr.load(path), tmp_path / "model.ctr")
        path = tmp_path / "model.ctr"
    rows = folder / expected["rows"]
    assert_scores(ctr.load(path, scoring_only=True), rows, expected["scores"], SCORING)
    model = ctr.load(path)
    assert_scores(model, rows, expected["scores"], SCORING)
    if "after_learning" in expected:
        # `learn` would count these passes once.
        for chunk in whole_requests(model.read([rows] * PASSES[folder], labelled=True)):
            model.learn_rows(chunk)
        assert_scores(model, rows, expected["after_learning"], LEARNING)
    else:
        with pytest.raises(ScoringOnlyError):
            model.learn(rows)


@pytest.mark.parametrize("name", EXPECTED[V1]["streams"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_version_1_stream_goes_on_where_it_stopped(name, saved_again, tmp_path):
    expected = EXPECTED[V1]["streams"][name]
    state = shutil.copytree(V1 / name, tmp_path / "state")
    first = V1 / ("down-sampled.ctr" if name == "parquet" else "every-member.ctr")
    source = V1 / expected["source"]
    # The source has moved, and is recognised by its contents.
    settings = StreamSettings(**expected["settings"], new_source=True, complete=name == "joining")
    if saved_again:
        save_again(first, source, state, settings)
    summary = stream(first, source, state, settings, threads=1)
    assert summary.figures["rows"] == expected["rows"]
    if name != "refreshing":  # trials are now judged otherwise
        assert_scores(ctr.load(state / "model.ctr"), V1 / "ads.csv", expected["scores"], LEARNING)


@pytest.mark.parametrize(("name", "run"), V2_RUNS)
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_version_2_stream_goes_on_where_it_stopped(name, run, saved_again, tmp_path):
    expected = EXPECTED[V2]["streams"][name]["runs"][run]
    state = tmp_path / "state"
    shutil.unpack_archive(V2 / f"{name}.tar.xz", state, filter="data")
    first = V2 / "first.ctr"
    source = V2 / EXPECTED[V2]["streams"][name]["source"]
    settings = StreamSettings(**expected["settings"], new_source=True)

    reports = save_again(first, source, state, settings) if saved_again else []
    if "roll_back_to" in expected:
        rollback(state, expected["roll_back_to"])
        assert_scores(ctr.load(state / "model.ctr"), V2 / "ads.csv", expected["served"], SCORING)
    summary = stream(first, source, state, settings, threads=1, report=reports.append)

    assert [report.event for report in reports] == [report["event"] for report in expected["reports"]]
    for report, figures in zip(reports, expected["reports"], strict=True):
        assert_figures({"event": report.event, **report.figures}, figures)
    assert_figures(summary.figures, expected["summary"])
    assert_scores(ctr.load(state / "model.ctr"), V2 / "ads.csv", expected["scores"], LEARNING)


@pytest.mark.parametrize("folder", [V1, V2])
def test_a_challenger_and_its_rows_are_kept(folder, tmp_path):
    state = tmp_path / "state"
    if folder == V1:
        expected = EXPECTED[V1]["streams"]["refreshing"]
        shutil.copytree(V1 / "refreshing", state)
        first, given, rows = V1 / "every-member.ctr", expected["settings"], expected["rows"]
    else:
        expected = EXPECTED[V2]["streams"]["trial"]
        shutil.unpack_archive(V2 / "trial.tar.xz", state, filter="data")
        first, given = V2 / "first.ctr", expected["runs"]["on"]["settings"]
        rows = expected["runs"]["on"]["summary"]["rows"]
    arguments = first, folder / expected["source"], state, StreamSettings(**given, new_source=True)
    before = load_with_attachment(state / "checkpoint.ctr")[1].arrays
    save_again(*arguments)
    after = load_with_attachment(state / "checkpoint.ctr")[1].arrays
    names = [name for name in before if name.startswith("refresh/") and name in after]  # version 1 had others
    assert any("challenger/0/stacker" in name for name in names)
    for name in names:
        np.testing.assert_array_equal(after[name], before[name], err_msg=name)
    assert stream(*arguments, threads=1).figures["rows"] == rows


def assert_figures(figures, expected):
    """Counts must be exact. A later release may add figures."""
    for name, value in expected.items():
        # The metrics are now those of the scores that rows had on arrival, a window before they were learned.
        tolerance = 0.005 if name in QUALITY_FIGURES else LEARNING
        wanted = pytest.approx(value, rel=tolerance) if isinstance(value, float) else value
        assert figures[name] == wanted, name

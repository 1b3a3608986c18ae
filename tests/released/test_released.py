"""Files that an earlier release wrote must open whole, and give the scores that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ctr
from ctr.streaming import StreamSettings, stream

FILES = Path(__file__).with_name("v1")
EXPECTED = json.loads((FILES / "expected.json").read_text())
# Kernels sum float32 in the order that suits the processor, and learning compounds the rounding.
SCORING, LEARNING = 1e-5, 1e-3


@pytest.mark.parametrize("name", EXPECTED["models"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_model_scores_and_learns_as_it_did(name, saved_again, tmp_path):
    model, expected = ctr.load(FILES / f"{name}.ctr"), EXPECTED["models"][name]
    if saved_again:
        ctr.save(model, tmp_path / "model.ctr")
        model = ctr.load(tmp_path / "model.ctr")
    rows = FILES / expected["rows"]
    np.testing.assert_allclose(model.predict(rows)[:50], expected["scores"], rtol=SCORING)
    model.learn([rows] * 25)
    np.testing.assert_allclose(model.predict(rows)[:50], expected["after_learning"], rtol=LEARNING)


@pytest.mark.parametrize("name", EXPECTED["streams"])
def test_a_stream_goes_on_where_it_stopped(name, tmp_path):
    expected, state = EXPECTED["streams"][name], shutil.copytree(FILES / name, tmp_path / "state")
    first = FILES / ("down-sampled.ctr" if name == "parquet" else "every-member.ctr")
    # The source has moved, and is recognised by its contents.
    settings = StreamSettings(**expected["settings"], new_source=True, complete=name == "joining")
    summary = stream(first, FILES / expected["source"], state, settings, threads=1)
    assert summary.figures["rows"] == expected["rows"]
    scores = ctr.load(state / "model.ctr").predict(FILES / "ads.csv")[:50]
    np.testing.assert_allclose(scores, expected["scores"], rtol=LEARNING)

import io
import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from sklearn import metrics as peer

from ctr.errors import CTRError
from ctr.evaluation import Coded, evaluate, render_terminal

ROWS = st.lists(
    st.tuples(st.booleans(), st.sampled_from([0, 0.1, 0.5, 1]) | st.floats(0, 1), st.integers(0, 4)),
    min_size=1,
    max_size=120,
)


def strict(result):
    return json.loads(result.to_json(), parse_constant=pytest.fail)


def values(result):
    return np.array([(m.value, m.low, m.high) for m in result.metrics.values()])


@given(ROWS)
def test_metrics_match_scikit_learn(rows):
    label, score, weight = map(np.array, zip(*rows, (False, 0.3, 1), (True, 0.3, 2), strict=True))
    result = evaluate(label, score, weight=weight)
    for name, reference in {
        "log_loss": peer.log_loss,
        "auc": peer.roc_auc_score,
        "pr_auc": peer.average_precision_score,
        "brier": peer.brier_score_loss,
    }.items():
        assert getattr(result, name) == pytest.approx(reference(label, score, sample_weight=weight)), name


@given(ROWS, st.integers(1, 40))
def test_any_rows_give_strict_json_and_text(rows, copies):
    label, score, code = map(np.array, zip(*rows * copies, strict=True))
    groups = np.arange(len(label)) // 3
    result = evaluate(label, score, against=score[::-1], group=groups, by=code, time=code * 3600)
    found = strict(result)
    assert (found["rows"], found["positives"]) == (len(label), label.sum())
    assert sum(one["rows"] for one in found["slices"]["by"]) == len(label)
    for name, ends in found["intervals"].items():
        assert ends is None or ends[0] - 1e-12 <= found[name] <= ends[1] + 1e-12, name
    Console(file=io.StringIO()).print(render_terminal(result))


def test_lift_is_the_click_rate_of_the_top_tenth(log):
    top = log.nlargest(len(log) // 10, "good")
    assert evaluate(log.click, log.good).lift == pytest.approx(top.click.mean() / log.click.mean())
    assert evaluate(log.click, np.full(len(log), 0.1)).lift == pytest.approx(1)


def test_arrays_and_every_kind_of_frame_agree(log):
    names = {"weight": "weight", "against": "stale", "group": "user", "time": "time"}
    arrays = {role: log[name].to_numpy() for role, name in names.items()}
    coded = Coded(*pd.factorize(log.device))
    expected = evaluate(
        log.click.tolist(), log.good, by={"device": coded}, against_name="stale", **arrays
    ).to_dict()
    for frame in (log, pl.from_pandas(log), pa.Table.from_pandas(log), dict(log.items())):
        assert evaluate("click", "good", data=frame, by=["device"], **names).to_dict() == expected


def test_row_order_and_the_scale_of_weights_do_not_matter(log):
    log = log.assign(good=log.good.round(2))
    other = log.sample(frac=1, random_state=0).assign(weight=lambda frame: frame.weight * 1e-60)
    first, second = (evaluate("click", "good", data=d, weight="weight", group="user") for d in (log, other))
    np.testing.assert_allclose(values(first), values(second), rtol=1e-5)


def test_rows_of_weight_zero_change_nothing(log):
    kept = log.user % 3 > 0
    zeroed = evaluate("click", "good", data=log, weight=kept, group="user")
    np.testing.assert_allclose(
        values(zeroed), values(evaluate("click", "good", data=log[kept], group="user"))
    )
    assert zeroed.rows == len(log)


@pytest.mark.parametrize("spelling", [(-1, 1), (False, True), ("No", " YES"), ("0", "1.0"), (0.0, 1.0)])
def test_label_spellings(spelling):
    assert evaluate([spelling[y] for y in (0, 1, 1)], [0.1, 0.8, 0.7]).positives == 2


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_gives_nulls_and_says_why(label):
    found = strict(evaluate([label] * 50, np.linspace(0.1, 0.9, 50), against=[0.5] * 50))
    assert found["log_loss"] > 0
    assert found["auc"] is found["normalized_entropy"] is found["intervals"]["log_loss"] is None
    assert found["comparison"]["verdict"] == "too few"
    assert "Every row is" in found["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [], "scores": []}, "no rows"),
        ({"scores": [0.1, np.nan]}, "scores, row 2: nan is not a finite number"),
        ({"scores": [0.1, None]}, "row 2: None is not a finite number"),
        ({"scores": ["high", "0.2"]}, "row 1: 'high' is not"),
        ({"scores": [0.1, 1.5]}, "row 2: 1.5 is above 1; scores must be probabilities"),
        ({"against": [-2.0, -1.0]}, r"against, row 1 \(and 1 more\): -2.0 is below 0"),
        ({"scores": [[0.9, 0.1], [0.8, 0.2]]}, r"pass \[:, 1\]"),
        ({"scores": [0.1]}, "1 values for 2 labels"),
        ({"labels": [0, 2]}, "row 2: 2 is not a label"),
        ({"labels": ["yes", None]}, "row 2: None is not a label"),
        ({"labels": [0, -1]}, "row 2: -1 stands among labels of 0"),
        ({"weight": [1, -1]}, "weight, row 2: -1 is below 0"),
        ({"weight": [0, 0]}, "every weight is 0"),
        ({"scores": "p"}, "pass the frame as data="),
        ({"scores": "scor", "data": {"score": [0.1, 0.2]}}, "did you mean 'score'"),
        ({"by": [[1], [2, 3]]}, "one value, not a list"),
        ({"by": Coded(np.array([0, 1]), ["a"])}, "code that has no name"),
        ({"every": "1h"}, "needs a time column"),
        ({"time": [0, 9], "every": "soon"}, "not a length of time"),
        ({"time": [0, 9], "every": 0}, "window must be"),
        ({"time": [0, 1e9], "every": "1s"}, "raise `every`"),
        ({"time": ["01/02/2024", "02/02/2024"]}, "day or month first"),
        ({"k": 5}, "needs a group"),
        ({"k": 0, "group": [1, 1]}, "`k` must be"),
    ],
)
def test_mistakes_get_one_clear_message(change, message):
    with pytest.raises(CTRError, match=message):
        evaluate(**{"labels": [0, 1], "scores": [0.1, 0.2]} | change)


def test_verdicts(log):
    def verdict(scores, against):
        return evaluate("click", scores, data=log, against=against).comparison.verdict

    assert verdict("good", "stale") == "better"
    assert verdict("stale", "good") == "worse"
    assert verdict("good", "good") == "tie"
    assert verdict("good", log.good * (1 + 1e-7)) == "tie"


def test_the_other_model_and_members_are_measured_like_the_first(log):
    result = evaluate("click", "good", data=log, against="stale", members={"old": ("stale", 0.3)})
    alone = evaluate("click", "stale", data=log)
    assert result.comparison.against.to_dict() == alone.to_dict()
    assert result.members[0].auc == alone.auc
    assert result.members[0].log_loss_difference.value == pytest.approx(alone.log_loss - result.log_loss)
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_memory_is_a_few_numbers_a_row():
    rng, rows = np.random.default_rng(0), 1_000_000
    score = rng.beta(2, 6, rows).astype(np.float32)
    label = rng.random(rows) < score
    evaluate(label[:100], score[:100])
    tracemalloc.start()
    evaluate(label, score)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 * rows

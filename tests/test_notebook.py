"""How a model, its summary and an evaluation show themselves in a notebook."""

import xml.etree.ElementTree as ET

import pytest
from sklearn.metrics import log_loss

import ctr
from ctr.evaluation import replay

MARKUP = "<img src=x onerror=alert(1)> & $5"


def drawn(thing):
    """The text of its HTML, and its table's rows by their first cells."""
    root = ET.fromstring(f"<cell>{thing._repr_html_().replace('<br>', '<br/>')}</cell>")
    assert not list(root.iter("img"))
    rows = [[cell.text for cell in row] for row in root.iter("tr")]
    return " ".join(root.itertext()), {row[0]: row[1:] for row in rows}


def test_a_model_and_its_summary_show_the_validation_scores(ads, stack_file):
    model = ctr.load(stack_file)
    for thing in (model, model.summary):
        text, table = drawn(thing)
        assert "Trained on 4,000 rows" in text
        assert list(table) == ["member", *model.stack_weights, "stack"]
        assert float(table["stack"][0]) == pytest.approx(model.summary.scores[-1].log_loss, abs=1e-4)
        assert len(repr(thing)) < 120
    model.learn(ads[1][:1000])
    assert "learned 1,000 more" in drawn(model)[0]


def test_a_model_with_no_validation_rows_and_a_strange_label_has_no_table():
    rows = [{"ad": "ab"[row % 2], MARKUP: row % 3 == 0} for row in range(6)]
    text, table = drawn(ctr.train(rows, {"members": ["ftrl"]}, label=MARKUP))
    assert MARKUP in text
    assert not table


def test_an_evaluation_shows_its_verdict_and_metrics(ads, stack_file):
    test = ads[1]
    scores = ctr.load(stack_file).predict(test)
    result = ctr.evaluate(test.click, scores, against=[0.2] * len(test), name=MARKUP)
    text, table = drawn(result)
    assert text.startswith(f"{MARKUP} is better than baseline")
    assert float(table["Log loss"][0]) == pytest.approx(log_loss(test.click, scores), abs=1e-4)
    assert len(repr(result)) < 160


def test_a_replay_shows_the_online_model_against_the_frozen(ads, stack_file):
    result = replay(ctr.load(stack_file), ads[1][:2000])
    assert drawn(result)[1]["Metric"][:2] == ["online", "frozen"]
    assert len(repr(result)) < 120

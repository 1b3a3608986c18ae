from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, roc_auc_score

from ctr.evaluation import evaluate, grouped_auc, mrr, ndcg
from ctr.metrics import grouped

GROUPS = st.lists(
    st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2), st.integers(1, 3)), min_size=2, max_size=5),
    min_size=1,
    max_size=6,
)


def reciprocal_rank(grade, score):
    """The mean over every order of the rows, each sorted stably by score."""
    orders = (sorted(order, key=lambda row: -score[row]) for order in permutations(range(len(grade))))
    return np.mean([1 / (1 + np.argmax(grade[order] > 0)) for order in orders])


def mean(pairs):
    return np.average([value for value, _ in pairs], weights=[w for _, w in pairs]) if pairs else np.nan


@given(GROUPS, st.integers(1, 6), st.randoms())
def test_grouped_metrics_match_references(groups, k, random):
    rows = [(*row, f"q{at}") for at, group in enumerate(groups) for row in group]
    random.shuffle(rows)
    grade, score, weight, group = map(np.array, zip(*rows, strict=True))
    relevant = [(g, s, w) for g, s, w in (np.array(group).T for group in groups) if g.any()]
    found = ndcg(grade, score, group, k, weight), mrr(grade, score, group, weight)
    expected = (
        mean([(ndcg_score([2**g - 1], [s], k=k), w.mean()) for g, s, w in relevant]),
        mean([(reciprocal_rank(g, s), w.mean()) for g, s, w in relevant]),
        mean([(roc_auc_score(g > 0, s, sample_weight=w), w.sum()) for g, s, w in relevant if not g.all()]),
    )
    assert (*found, grouped_auc(grade, score, group, weight)) == pytest.approx(expected, nan_ok=True)


def test_blocks_split_no_group(log, monkeypatch):
    whole = evaluate("click", "good", data=log, group="user", k=3)
    assert whole.ndcg == ndcg(log.click, log.good, log.user, k=3)
    monkeypatch.setattr(grouped, "CHUNK", 700)
    blocks = evaluate("click", "good", data=log, group="user", k=3)
    for name in ("grouped_auc", "ndcg", "mrr"):
        assert vars(blocks.metrics[name]) == pytest.approx(vars(whole.metrics[name]))


def test_rows_without_a_group_are_not_ranked_against_each_other():
    assert grouped_auc([1, 0, 1, 0], [0.9, 0.1, 0.1, 0.9], ["a", "a", None, None]) == 1

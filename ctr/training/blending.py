"""`blend`: fits the stacker on any tools' out-of-fold scores, and blends their scores of the test rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctr._core.checking import converted
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.errors import DataError, SettingError
from ctr.model.settings import Metric
from ctr.model.stacker import Stacker, sigmoid
from ctr.model.summary import Summary
from ctr.readers import Data, open_source
from ctr.readers.rows.exact_values import ValueColumns
from ctr.readers.score_files import ScoreFile, canonical_ids, read_values
from ctr.schema import ReadOptions
from ctr.training.data.loading import click_rate
from ctr.training.data.split import has_both_classes
from ctr.training.stacking import cross_fitted, with_scores

if TYPE_CHECKING:
    from pandas import Index

# Forests give scores of exactly 0 and 1, whose logits would outweigh every other model's.
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Blend:
    """What `blend` returns.

    Attributes:
        ids: The ids of the test rows, as the first model's test file writes and orders them.
        probability: The blended probability of each.
        summary: Its `scores` have each model's weight and out-of-fold figures, and last those of the blend.
    """

    ids: Array
    probability: Array
    summary: Summary


def blend(
    data: Data,
    models: Mapping[str, tuple[Data, Data]],
    *,
    label: str,
    id: str,
    score: str | Sequence[str] = (),
    weight: str | None = None,
    positive: str | None = None,
    metric: Metric = "log_loss",
    reading: ReadOptions | None = None,
) -> Blend:
    """Blend several models' probabilities, as `ctr blend` does. Rows are matched by id, in any order.

    Args:
        data: The training rows, of which only the id, the label and any weight are read.
        models: For each model's name, its out-of-fold scores of the training rows and its scores of the test
            rows. Each is a file or a frame, with the id and a probability.
        label: The column of `data` that says who clicked.
        id: The column of ids, in `data` and in every file.
        score: The names that a column of scores may have. They are needed only for a file with several.
        weight: A column of `data` with the rows' weights.
        positive: The label's positive class, such as "opened".
        metric: What the weights aim at: "log_loss" or "auc".
        reading: How to read the files, where the defaults do not suit them.

    Returns:
        The test rows' blended probabilities, and the weights.

    Raises:
        DataError: If an id is missing, doubled or unknown, or a score is not a probability.
        SettingError: If there is no model, or an option is wrong.

    >>> import pandas as pd
    >>> random = np.random.default_rng(0)
    >>> truth, noise = (pd.DataFrame({"id": range(9000), "p": random.beta(2, 8, 9000)}) for _ in range(2))
    >>> log = pd.DataFrame({"id": truth["id"], "click": random.random(9000) < truth["p"]})
    >>> result = blend(log, {"truth": (truth, truth), "noise": (noise, noise)}, label="click", id="id")
    >>> [round(each.weight) for each in result.summary.scores[:-1]]
    [1, 0]
    """
    if not models or "stack" in models:
        raise SettingError("give at least one model, and name none of them 'stack'")
    fit = Stacker.fit_for_auc if converted(metric, Metric, "metric") == "auc" else Stacker.fit
    reading = reading or ReadOptions()
    names = [score] if isinstance(score, str) else list(score)
    truth = read_values(open_source(data, reading), ValueColumns((), (), [id], label, weight, None, positive))
    training_ids = canonical_ids(truth.text[id], "the training rows")

    def read(scores: Data, title: str, may_be_empty: bool) -> ScoreFile:
        return ScoreFile.read(open_source(scores, reading), title, id, label, names, may_be_empty)

    out_of_fold = [
        read(each, f"the out-of-fold scores of {name}", True) for name, (each, _) in models.items()
    ]
    tests = [read(each, f"the test scores of {name}", False) for name, (_, each) in models.items()]
    known = _joined(out_of_fold, training_ids, "the training rows")
    new = _joined(tests, tests[0].ids, tests[0].title)
    for scores, column in zip(out_of_fold, known.T, strict=True):
        if np.array_equal(column, truth.label):
            raise DataError(f"{scores.title} are the labels themselves; name the scores' column with `score`")

    # Folds by time leave the earliest rows without a score.
    weights = np.ones(len(known), NUMBER) if truth.weight is None else truth.weight
    is_scored = ~np.isnan(known).any(axis=1) & (weights > 0)
    labels, weights = truth.label[is_scored], weights[is_scored]
    if not has_both_classes(labels):
        raise DataError("the rows that every model has scored must hold at least 5 of each class")
    no_columns = np.empty((len(labels), 0))
    rows = Rows(
        no_columns.astype(KEY), no_columns.astype(NUMBER), label=labels, weight=weights / weights.mean()
    )
    logits = _logits(known[is_scored])
    stacker = fit(logits, labels, rows.weights, float(_logits(np.array(click_rate(rows)))))
    stacked = cross_fitted(stacker, logits, labels, rows.weights, metric)
    summary = Summary(len(known), int(np.count_nonzero(truth.label)), validation="scored out of fold")
    stack_weights = dict(zip(models, stacker.weights.tolist(), strict=True))
    summary = with_scores(summary, stack_weights, sigmoid(np.column_stack((logits, stacked))), rows)
    return Blend(tests[0].written_ids, sigmoid(stacker.predict(_logits(new))), summary)


def _joined(files: Sequence[ScoreFile], ids: "Index", owner: str) -> Array:
    return np.column_stack([scores.in_order_of(ids, owner) for scores in files])


def _logits(probability: Array) -> Array:
    probability = probability.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return np.log(probability / (1 - probability))

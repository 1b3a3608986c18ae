"""`blend`: fits the stacker on any tools' out-of-fold scores, and blends their scores of the test rows."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctr._core.checking import converted
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.errors import DataError, SettingError
from ctr.metrics import reliability
from ctr.metrics.entropy import log_odds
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
_USUAL_DRIFT = math.log(2)  # a real click rate seldom halves or doubles its odds between training and test


@dataclass(frozen=True)
class Blend:
    """What `blend` returns.

    Attributes:
        ids: The ids of the test rows, as text, in the order of the first model's test file.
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
    _check_scores(out_of_fold, tests, names)
    no_columns = np.empty((len(labels), 0))
    rows = Rows(
        no_columns.astype(KEY), no_columns.astype(NUMBER), label=labels, weight=weights / weights.mean()
    )
    logits = _logits(known[is_scored])
    rate = click_rate(rows)
    # The stacker expects calibrated members, which class weights or sampled negatives undo.
    shifts = np.array([reliability.calibrating_shift(column, rows.weights, rate) for column in logits.T])
    stacker = fit(logits + shifts, labels, rows.weights, log_odds(rate))
    stacked = cross_fitted(stacker, logits + shifts, labels, rows.weights, metric)
    summary = Summary(len(known), int(np.count_nonzero(truth.label)), validation="scored out of fold")
    stack_weights = dict(zip(models, stacker.weights.tolist(), strict=True))
    summary = with_scores(summary, stack_weights, sigmoid(np.column_stack((logits, stacked))), rows)
    return Blend(tests[0].ids.to_numpy(object), sigmoid(stacker.predict(_logits(new) + shifts)), summary)


def _joined(files: Sequence[ScoreFile], ids: "Index", owner: str) -> Array:
    return np.column_stack([scores.in_order_of(ids, owner) for scores in files])


def _check_scores(out_of_fold: Sequence[ScoreFile], tests: Sequence[ScoreFile], names: Sequence[str]) -> None:
    """Refuse a name that no file has, and warn of test scores that seem to be on another scale."""
    used = {scores.column for scores in (*out_of_fold, *tests)}
    for name in names:
        if name not in used:
            raise SettingError(f"`score` names {name!r}, and no file has such a column")
    for known, new in zip(out_of_fold, tests, strict=True):
        means = np.array([np.nanmean(known.scores), new.scores.mean()])
        if np.ptp(_logits(means)) > _USUAL_DRIFT:
            logging.getLogger("ctr").warning(
                f"The mean of {new.title} is {means[1]:.3g}, and out of fold it is {means[0]:.3g}. "
                "If they are on different scales, as ranks and probabilities are, the blend is wrong."
            )


def _logits(probability: Array) -> Array:
    return reliability.logits(probability.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))

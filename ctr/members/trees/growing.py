"""Grows every kind of ensemble with LightGBM."""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, get_args

import numpy as np

from ctr._core import progress
from ctr._core.threads import on_new_thread, stop_if_abandoned
from ctr.errors import CTRError, DataError, SettingError, suggest
from ctr.members.trees import objectives
from ctr.members.trees.forest import Forest, Link
from ctr.members.trees.from_lightgbm import from_lightgbm
from ctr.members.trees.objectives import Loss
from ctr.members.trees.settings import Objective, TreeSettings
from ctr.members.trees.training_set import RANKING, TreeTrainingSet, training_set

GROWING_STEP = "Growing trees"
"""The name of the progress step, under which the rounds of several forests add up."""
# LightGBM's name for each objective that boosting leaves to it.
_LIGHTGBM_NAMES = {"squared": "regression", "multiclass": "multiclass", "lambdarank": "lambdarank"}
# The share of distinct rows in a bootstrap sample. LightGBM draws without replacement.
_BOOTSTRAP = 1 - 1 / math.e
# Early stopping waits _PATIENCE / learning_rate rounds for a new best, and at least _LEAST_PATIENCE rounds.
_PATIENCE = 1.5
_LEAST_PATIENCE = 10
# Log loss must fall by this share to count as a new best, because the loss of a blend can keep falling by
# tiny amounts for ever.
_LEAST_GAIN = 5e-5
# Bin edges come from a sample, since sorting every column is most of the cost of a Dataset.
_SAMPLE_PER_BIN = 64
_LEAST_SAMPLE = 16_384
# Threads wait for each other several times in every split. On a matrix with fewer cells than this for each,
# a second thread saved at most 30% on an idle machine, and took 4 to 8 times as long on a busy one.
_CELLS_PER_THREAD = 1_000_000


def grow(
    X: Any,
    y: Any,
    settings: TreeSettings,
    *,
    objective: Objective = "logistic",
    weight: Any = None,
    groups: Any = None,
    valid: tuple[Any, ...] | None = None,
    valid_loss: Callable[[np.ndarray], float] | None = None,
    seed: int = 0,
    threads: int = 1,
) -> Forest:
    """Grow a tree ensemble. The result is the same for any number of threads.

    Args:
        X: A dense or sparse matrix of shape (rows, features). NaN is a missing value.
        y: Each row's label: 0, 1 or a click rate for "logistic"; an amount for "squared"; a class numbered
            from 0 for "multiclass"; a relevance grade for "gbrank" and "lambdarank".
        settings: The kind of ensemble and its hyperparameters.
        objective: The loss to minimise.
        weight: Each row's weight. By default all rows count alike.
        groups: Each row's query id, for the ranking objectives. A query's rows need not be adjacent.
        valid: For the logistic objective, validation rows as `(X, y, weight)`. If given, boosting stops
            early and keeps its best number of trees.
        valid_loss: A function of the validation rows' logits that early stopping minimises in place of
            log loss.
        seed: The seed for sampling rows, features and thresholds.
        threads: The most threads to use. A small or sparse matrix gets only one.

    Returns:
        The trees as flat arrays.

    Raises:
        DataError: If the data is malformed or does not suit the objective.
        SettingError: If the arguments do not go together, or the trees diverge.
        CTRError: If LightGBM cannot load the OpenMP runtime.

    >>> forest = grow([[1], [2], [3], [4]], [0, 0, 1, 1], TreeSettings(trees=2, min_rows=1))
    >>> forest.leaves([[0], [9]]).tolist()
    [[0, 0], [1, 1]]
    """
    _check_choices(settings, objective, valid is not None)
    train = training_set(objective, X, y, weight, groups)
    held_out = training_set(objective, *valid) if valid is not None else None
    if held_out and held_out.X.shape[1] != train.X.shape[1]:
        raise DataError(f"the validation rows have {held_out.X.shape[1]} features, not {train.X.shape[1]}")

    threads = min(threads, max(train.X.size // _CELLS_PER_THREAD, 1))
    classes = _count_classes(train) if objective == "multiclass" else 1
    loss = _custom_loss(settings, objective, train, classes)
    stopping_loss = (valid_loss or held_out.log_loss) if held_out else None
    parameters = _parameters(settings, train, loss, seed, threads) | {
        "objective": "none" if loss else _LIGHTGBM_NAMES[objective],
        "metric": "none",
        "num_class": classes,
    }

    def run_lightgbm() -> Forest:
        booster = _booster(parameters, train, held_out)
        if loss and not any(map(booster.train_set.feature_num_bin, range(train.X.shape[1]))):
            # With a custom loss, LightGBM fails if every feature is constant.
            return Forest.constant(train.X.shape[1], loss.link, loss.start)
        rounds = _boost(booster, loss, settings, stopping_loss)
        forest = from_lightgbm(booster, rounds)
        if not loss:
            return forest
        # A random forest averages its rounds, where boosting adds them up.
        scale = classes / len(forest) if settings.kind == "forest" else 1
        return replace(forest, link=loss.link, start=loss.start, values=scale * forest.values)

    # GNU OpenMP keeps a team of threads for each thread that calls it. A forked process inherits the record
    # of that team but not its threads, and waits for them for ever. A new thread gets a team of its own.
    forest = on_new_thread(run_lightgbm) if threads > 1 else run_lightgbm()
    if not np.isfinite(forest.values).all():
        raise SettingError("the trees diverged; lower learning_rate or raise l2")
    return forest


def _check_choices(settings: TreeSettings, objective: str, stops_early: bool) -> None:
    if objective not in get_args(Objective):
        raise SettingError(
            f"objective cannot be {objective!r}; {suggest(str(objective), get_args(Objective))}"
        )
    if stops_early and (settings.kind, objective) != ("gbdt", "logistic"):
        raise SettingError("only gbdt with the logistic objective stops early; give no validation rows")
    ranks_without_gbdt = settings.kind != "gbdt" and objective in RANKING
    if ranks_without_gbdt or (settings.kind == "adaboost" and objective == "squared"):
        raise SettingError(f"{settings.kind} cannot take the objective {objective}; use the kind gbdt")


def _count_classes(train: TreeTrainingSet) -> int:
    classes = int(max(train.y.max(), 1)) + 1
    # Even an absent class costs a tree in each round. A few gaps are allowed, since a fold may lack classes.
    if classes > 2 * len(np.unique(train.y)) + 10:
        raise DataError(f"the labels reach {classes - 1} with many gaps; number the classes 0, 1, 2, ...")
    return classes


def _custom_loss(
    settings: TreeSettings, objective: Objective, train: TreeTrainingSet, classes: int
) -> Loss | None:
    """Return the loss to give LightGBM, or None if one of its built-in objectives will do."""
    weight = np.ones(len(train.y)) if train.weight is None else train.weight
    if objective == "gbrank" and train.sizes is not None:
        return objectives.gbrank(train.y, weight, train.sizes)
    if settings.kind == "gbdt":
        return objectives.logistic(train.y, weight) if objective == "logistic" else None
    targets = train.y[:, None] == np.arange(classes) if classes > 1 else train.y[:, None]
    if settings.kind == "adaboost":
        return objectives.exponential(targets, weight)
    return objectives.bagging(targets, weight, Link.NONE if objective == "squared" else Link.SHARES)


def _parameters(
    settings: TreeSettings, train: TreeTrainingSet, loss: Loss | None, seed: int, threads: int
) -> dict[str, Any]:
    """Translate the settings to LightGBM's parameters."""
    bagged = settings.kind == "forest"
    row_sample = _BOOTSTRAP if bagged and settings.row_sample == 1 else settings.row_sample
    parameters = {
        "num_leaves": min(settings.leaves, max(len(train.y), 2)),
        "learning_rate": 1.0 if bagged else settings.learning_rate,
        "min_data_in_leaf": min(settings.min_rows, len(train.y)),
        "min_sum_hessian_in_leaf": 1e-3 * (1 if train.weight is None else train.weight.mean()),
        "min_data_in_bin": min(settings.min_rows, 3),
        # A sample of a few rows could come out empty.
        "bagging_fraction": min(max(row_sample, 20 / len(train.y)), 1),
        "bagging_freq": 1,
        "feature_fraction_bynode" if bagged else "feature_fraction": settings.column_sample,
        "lambda_l1": settings.l1,
        "lambda_l2": settings.l2,
        "max_bin": settings.bins,
        "extra_trees": settings.random_splits,
        "feature_pre_filter": False,
        "seed": seed,
        "deterministic": True,
        "verbosity": -1,
    }
    # LightGBM sums rows, and sparse columns, in a block for each thread, so rounding depends on the threads.
    if not isinstance(train.X, np.ndarray):
        return parameters | {"num_threads": 1, "force_col_wise": True}
    return parameters | {
        "force_row_wise" if loss and loss.sums_exactly else "force_col_wise": True,
        "num_threads": threads,
        "is_enable_sparse": False,
        "enable_bundle": False,
        "bin_construct_sample_cnt": max(_SAMPLE_PER_BIN * settings.bins, _LEAST_SAMPLE),
    }


def _booster(parameters: dict[str, Any], train: TreeTrainingSet, held_out: TreeTrainingSet | None) -> Any:
    lightgbm = import_lightgbm()

    def dataset(rows: TreeTrainingSet, reference: Any = None) -> Any:
        return lightgbm.Dataset(
            rows.X, rows.y, reference=reference, weight=rows.weight, group=rows.sizes, params=parameters
        )

    booster = lightgbm.Booster(parameters, dataset(train))
    if held_out:
        booster.add_valid(dataset(held_out, booster.train_set), "valid")
    return booster


def _boost(
    booster: Any, loss: Loss | None, settings: TreeSettings, valid_loss: Callable[[np.ndarray], float] | None
) -> int:
    """Add trees to the booster, and return the number of rounds to keep. `valid_loss` stops it early."""

    def derivatives(scores: np.ndarray, _: Any) -> Any:
        assert loss
        return [part.reshape(scores.shape) for part in loss.derivatives(scores.reshape(len(scores), -1))]

    def custom_metric(scores: np.ndarray, _: Any) -> tuple[str, float, bool]:
        assert loss
        assert valid_loss
        return "loss", valid_loss(loss.start + scores), False

    patience = max(_PATIENCE / settings.learning_rate, _LEAST_PATIENCE)
    best_error = math.inf
    best_round = 1
    with progress.step(GROWING_STEP, settings.trees) as advance:
        for done in range(1, settings.trees + 1):
            stop_if_abandoned()
            booster.update(fobj=derivatives if loss else None)
            advance(1)
            if valid_loss:
                error = booster.eval_valid(custom_metric)[0][2]
                if error * (1 + _LEAST_GAIN) < best_error:
                    best_error = error
                    best_round = booster.current_iteration()
                elif done - best_round >= patience:
                    break
    return best_round if valid_loss else settings.trees


def import_lightgbm() -> ModuleType:
    """Return the `lightgbm` module, or raise `CTRError` if the OpenMP runtime is missing."""
    # OpenMP threads spin for milliseconds while they wait, which on a busy machine slows growing many times.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    try:
        import lightgbm
    except OSError as error:
        if sys.platform == "darwin":
            fix = "brew install libomp"
        else:
            fix = "apt-get install libgomp1 (or dnf install libgomp)"
        raise CTRError(
            f"LightGBM, which grows the trees, needs the OpenMP runtime ({error}). Run: {fix}"
        ) from error
    return lightgbm

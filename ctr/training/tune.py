"""A wider search than training's own, by Optuna, for the settings with the best held-out stack."""

import hashlib
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.durations import seconds
from ctr._core.output import StrPath
from ctr._core.threads import default_threads
from ctr.dataset.rows import Rows
from ctr.errors import SettingError, require
from ctr.members.base import DivergedError
from ctr.model.spec import Spec
from ctr.readers import Data
from ctr.schema import Schema
from ctr.training.encoding import click_rate
from ctr.training.holdout import blend
from ctr.training.jobs import Jobs, LocalJobs
from ctr.training.leaks import check_leaks
from ctr.training.schedule import as_spec, cached, labelled_rows, make_folds, open_log
from ctr.training.search import fitted_to_size, search
from ctr.training.streamed import scaled_up

_log = logging.getLogger("ctr")

# Each setting's range, on a log scale; whole numbers where the ends are. A list is a choice.
_FACTORS = {"step": (1e-3, 0.6), "linear_step": (1e-3, 0.2), "l2": (1e-5, 1.0), "spread": (5e-3, 0.1)}
_TREES = {"leaves": (4, 128), "min_rows": (5, 300), "column_sample": (0.1, 1.0), "l2": (0.3, 300.0)}
_INPUTS = {"inputs": ["raw", "both"]}
_SPACE: dict[str, dict[str, Any]] = {
    "features": {"min_count": (2, 10), "bins": (6, 64), "prior": (1.0, 50.0), "auto_crosses": (1, 48)},
    "leaves": {"trees": (10, 60), "leaves": (4, 32)},
    "gbdt": {"learning_rate": (0.02, 0.15), **_TREES},
    "forest": {"leaves": (16, 1024), "min_rows": (5, 300), "column_sample": (0.1, 1.0)},
    "adaboost": {"trees": (20, 400), "leaves": (2, 16), "learning_rate": (0.02, 0.5)},
    "ftrl": {
        "alpha": (3e-3, 1.0),
        "leaf_alpha": (3e-4, 0.05),
        "l1": (0.01, 3.0),
        "l2": (0.1, 50.0),
        **_INPUTS,
    },
    "fm": {"factors": (4, 32), **_FACTORS, **_INPUTS},
    "ffm": {"factors": (2, 8), **_FACTORS, **_INPUTS},
    "probit": {"variance": (3e-4, 0.3), "leaf_variance": (1e-5, 0.01), **_INPUTS},
}
# Drawing all settings at once almost never beats tuned defaults, so a trial redraws this many tables.
_TABLES_A_TRIAL = 2


@dataclass(frozen=True)
class Tuned:
    """The best trial so far. The first trial is always what `train` would settle on by itself."""

    spec: Spec
    log_loss: float
    default_log_loss: float
    trials: int


def tune(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    trials: int | None = None,
    timeout: float | str | timedelta | None = None,
    study: StrPath | None = None,
    jobs: int = 1,
    threads: int | None = None,
    cluster: Jobs | None = None,
) -> Tuned:
    """Search until the study holds `trials` trials or `timeout` has passed. Settings in `spec` stay fixed.

    `study` is a file that records each trial, so that the same call goes on where it stopped.
    `jobs` trials run at a time, on this machine or on `cluster`.
    """
    optuna = require("optuna", "tune")
    if trials is None and timeout is None:
        raise SettingError("give a budget: a number of trials, a time, or both")
    deadline = time.monotonic() + (np.inf if timeout is None else seconds(timeout))
    spec, threads = as_spec(spec, label), threads or default_threads()
    if not spec.search:
        raise SettingError("tuning is a search, so it cannot go with --epochs or search = false")
    source, schema = open_log(data, spec)
    with cached(spec, labelled_rows(source, schema, threads), threads) as (cache, sample, _):
        growth = cache.rows / len(sample)
    check_leaks(schema, spec.columns, sample)
    record = _open_study(optuna, study, spec, sample)

    def finished() -> list[Any]:
        return [trial for trial in record.trials if trial.state.name in ("COMPLETE", "PRUNED")]

    run = (cluster or LocalJobs(threads)).run
    if not finished():
        ((loss, settled),) = run(run_trial, [(schema, spec, sample)])
        record.add_trial(optuna.trial.create_trial(value=loss, user_attrs={"spec": settled.to_dict()}))
    with progress.step("Trials", trials and max(trials - len(finished()), 0)) as advance:
        while (
            left := jobs if trials is None else trials - len(finished())
        ) > 0 and time.monotonic() < deadline:
            record.sampler = optuna.samplers.TPESampler(
                seed=(spec.seed + len(record.trials)) % 2**32, n_startup_trials=3
            )
            asked = [record.ask() for _ in range(min(jobs, left))]
            proposals = [_propose(trial, spec, record.best_trial.user_attrs["spec"]) for trial in asked]
            results = run(_attempt, [(schema, each, sample) for each in proposals])
            for trial, result in zip(asked, results, strict=True):
                if result:
                    trial.set_user_attr("spec", result[1].to_dict())
                    record.tell(trial, result[0])
                    losses = f"log loss {result[0]:.5f}; best {record.best_value:.5f}"
                    _log.info(f"Trial {trial.number + 1}: {losses}")
                else:
                    record.tell(trial, state=optuna.trial.TrialState.PRUNED)
                advance(1)
    best = spec.settled(record.best_trial.user_attrs["spec"])
    best = scaled_up(spec, best, growth) if growth > 1 else best
    return Tuned(_pinned(spec, best, growth > 1), record.best_value, finished()[0].value, len(finished()))


def run_trial(schema: Schema, spec: Spec, rows: Rows, threads: int) -> tuple[float, Spec]:
    """The stack's held-out log loss, and the spec with whatever it left open settled."""
    spec, rate = fitted_to_size(spec, rows), click_rate(rows)
    settled, held_out = search(spec, make_folds(schema, spec, rows, threads), threads)
    _, scores = blend(held_out, settled, math.log(rate / (1 - rate)))
    return scores[-1].log_loss, settled


def _attempt(schema: Schema, spec: Spec, rows: Rows, threads: int) -> tuple[float, Spec] | None:
    try:
        return run_trial(schema, spec, rows, threads)
    except DivergedError:
        return None


def _space(spec: Spec) -> dict[str, dict[str, Any]]:
    """The tables and settings that apply to this spec and that its user has left open."""
    applies = spec.to_dict()
    unused = () if spec.tree_members else ("inputs", "leaf_alpha", "leaf_variance", "prior")
    space = {
        table: {
            name: span
            for name, span in spans.items()
            if spec.is_open(f"{table}.{name}") and name not in unused
        }
        for table, spans in _SPACE.items()
        if table in applies
    }
    return {table: spans for table, spans in space.items() if spans}


def _propose(trial: Any, spec: Spec, best: dict[str, Any]) -> Spec:
    """The best settings so far with a few tables redrawn. Epochs and tree counts still stop early."""
    space = _space(spec)
    settings = {
        table: {name: best.get(table, {}).get(name) for name in spans} for table, spans in space.items()
    }
    random = np.random.default_rng((spec.seed, trial.number))
    for table in random.permutation(list(space))[:_TABLES_A_TRIAL].tolist():
        for name, span in space[table].items():
            if isinstance(span, list):
                settings[table][name] = trial.suggest_categorical(f"{table}.{name}", span)
            else:
                suggest = trial.suggest_int if isinstance(span[0], int) else trial.suggest_float
                settings[table][name] = suggest(f"{table}.{name}", *span, log=True)
    known = {table: {k: v for k, v in values.items() if v is not None} for table, values in settings.items()}
    return spec.updated(known)


def _pinned(spec: Spec, best: Spec, streamed: bool) -> Spec:
    """`best` with every tuned setting given, so that training changes none of them."""
    tables = best.to_dict()
    tuned = {table: tables[table] for table in _SPACE if table in tables}
    if streamed and "gbdt" in tuned and spec.is_open("gbdt.trees"):
        del tuned["gbdt"]["trees"]  # trees for more rows than the sample must find their own number
        best = best.settled({"gbdt.trees": spec.gbdt.trees})
    kept = frozenset(name for name in spec.given if name.partition(".")[0] in tables)
    return replace(best, given=kept).updated(tuned)


def _open_study(optuna: Any, path: StrPath | None, spec: Spec, sample: Rows) -> Any:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    digest = hashlib.sha256(spec.to_toml().encode())
    for array in sample.state().values():
        digest.update(array.tobytes())
    try:
        storage = path and optuna.storages.RDBStorage(f"sqlite:///{path}")
        study = optuna.create_study(storage=storage, study_name="ctr", load_if_exists=True)
    except Exception as error:  # SQLAlchemy's errors have no common base that Optuna exposes
        raise SettingError(
            f"{path}: this cannot be opened as a study ({str(error).splitlines()[0]})"
        ) from error
    if study.user_attrs.get("inputs", digest.hexdigest()) != digest.hexdigest():
        raise SettingError(
            f"{path} is a study of other data or settings; delete it, or name another with --study"
        )
    study.set_user_attr("inputs", digest.hexdigest())
    return study

"""`tune`: a wider search than training's own, by Optuna, for the settings of the best validation stack."""

import hashlib
import logging
import sqlite3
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
from ctr.dataset.stored import StoredDataset
from ctr.errors import DataError, SettingError, require
from ctr.members import Dimension
from ctr.members.member import DivergedError
from ctr.model.applicability import inapplicable
from ctr.model.plan import Plan
from ctr.model.settings import Settings, flattened
from ctr.model.spec import Spec
from ctr.model.summary import Summary
from ctr.readers import Data
from ctr.training.backend import LocalBackend, Parallel
from ctr.training.context import with_context
from ctr.training.data.co_occurrence import with_co_occurrence
from ctr.training.data.loading import Log
from ctr.training.job import Job
from ctr.training.plan import make_plan
from ctr.training.stacking import stack
from ctr.training.train import load_checked
from ctr.training.tuning.lag import choose_lag
from ctr.training.tuning.presets import for_more_rows
from ctr.training.tuning.search import SearchTask, search_settings

METRIC_NAMES = {"log_loss": "log loss", "auc": "AUC"}
# The members' dimensions are in their `Tuning`.
_SHARED_SPACE = {
    "features": (
        Dimension("min_count", 2, 10),
        Dimension("bins", 6, 64),
        Dimension("prior", 1.0, 50.0),
        Dimension("auto_crosses", 1, 48),
    ),
    "leaves": (Dimension("trees", 10, 300), Dimension("leaves", 4, 32)),
}
# Drawing all settings at once almost never beats tuned defaults, so a trial redraws this many tables.
_TABLES_A_TRIAL = 2


@dataclass(frozen=True)
class Tuned:
    """What `tune` returns. The first trial is always what `train` would choose by itself.

    Attributes:
        spec: The best settings, to train with.
        log_loss, auc: The validation scores of the best trial.
        default_log_loss, default_auc: Those of the first trial.
        trials: How many trials the study holds.
    """

    spec: Spec
    log_loss: float
    default_log_loss: float
    trials: int
    auc: float | None = None
    default_auc: float | None = None


def tune(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | int | None = None,
    trials: int | None = None,
    timeout: float | str | timedelta | None = None,
    study: StrPath | None = None,
    jobs: int = 1,
    threads: int | None = None,
    cluster: Parallel | None = None,
) -> Tuned:
    """Search for the best settings, as `ctr tune` does. Those that `spec` gives stay fixed.

    Args:
        data, spec, label, threads: As for `train`.
        trials: Stop when the study holds this many.
        timeout: Start no trial after this long: seconds, or text such as "30m".
        study: A file that records each trial, so that the same call goes on where it stopped.
        jobs: How many trials run at a time.
        cluster: A cluster from `ctr.cluster.connect`, whose workers run the trials.

    Returns:
        The best settings, with their scores.

    Raises:
        DataError: As for `train`, or if there are too few rows to validate on.
        SettingError: As for `train`, if there is no budget, or if the study is of other data or settings.
    """
    optuna = require("optuna", "tune")
    if trials is None and timeout is None:
        raise SettingError("give a budget: a number of trials, a time, or both")
    started = time.monotonic()
    allowed_seconds = np.inf if timeout is None else seconds(timeout)
    job = Job.of(spec, label)
    if not job.settings.search:
        raise SettingError("tuning is a search, so it cannot go with `epochs` or search = false")
    if not job.thresholds.tries_settings:
        raise SettingError(f"tuning is a search, so it cannot go with `effort` {job.settings.effort}")
    local = LocalBackend(threads or default_threads())
    run = (cluster or local).run
    task, plan = _tasks(Log.open(data, job.settings, threads, job.given_memory), job, local)
    record = _open_study(optuna, study, job.settings, task.sample)

    def finished() -> list[Any]:
        return [trial for trial in record.trials if trial.state.name in ("COMPLETE", "PRUNED")]

    earlier_trials = len(finished())

    def share_spent() -> float:
        """Return the share of this run's trials or of its time that is spent, whichever is more."""
        of_time = (time.monotonic() - started) / allowed_seconds if allowed_seconds else 1
        if trials is None:
            return of_time
        if len(finished()) >= trials:
            return 1
        return max(of_time, (len(finished()) - earlier_trials) / (trials - earlier_trials))

    progress.next_step_takes(1)
    with progress.step("Trying settings", 1) as advance:
        if not finished():
            ((loss, notes),) = run(_run_trial, [(task,)])
            record.add_trial(optuna.trial.create_trial(value=loss, user_attrs=notes))
        shown = 0.0
        while (spent := share_spent()) < 1:
            advance(spent - shown)
            shown = spent
            seed = (job.settings.seed + len(record.trials)) % 2**32
            record.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3)
            asked = [
                record.ask() for _ in range(jobs if trials is None else min(jobs, trials - len(finished())))
            ]
            best = record.best_trial.user_attrs["spec"]
            proposals = [(replace(task, job=_propose(trial, task.job, best)),) for trial in asked]
            for trial, result in zip(asked, run(_attempt, proposals), strict=True):
                if result:
                    _tell(record, trial, *result, METRIC_NAMES[job.settings.metric])
                else:
                    record.tell(trial, state=optuna.trial.TrialState.PRUNED)
    best, first = record.best_trial.user_attrs, finished()[0].user_attrs
    tuned = _spec_to_train_with(job.settings.changed(best["spec"]), job, plan, task.size)
    return Tuned(tuned, best["log_loss"], first["log_loss"], len(finished()), best["auc"], first["auc"])


def _tasks(log: Log, job: Job, backend: LocalBackend) -> tuple[SearchTask, Plan]:
    """Return the search of a trial, which takes the sample for the whole log; and training's own plan."""
    loaded = load_checked(log, job, backend)
    plan = make_plan(loaded.facts(job), job)
    if job.settings.features.co_occurrence:
        loaded, job = with_co_occurrence(loaded, job, plan)
    loaded, job, context = with_context(loaded, job)
    sample = replace(loaded, data=StoredDataset.of(loaded.data.sample))
    # A trial adds no members. Training adds its own to the tuned ones.
    trial_job = job.fixing({"members": job.settings.members})
    trial_plan = make_plan(sample.facts(job), trial_job)
    if trial_plan.validation == "none":
        raise DataError("there are too few rows to tune on")
    task = SearchTask(loaded.profile, trial_job, trial_plan, sample.data.sample, sample.data.size)
    if loaded.data.in_memory:
        task = replace(task, context=context)
    return task, plan


def _run_trial(task: SearchTask, threads: int) -> tuple[float, dict[str, Any]]:
    """Return what the study minimises, and notes of the scores and of all the settings."""
    result = search_settings(task, choose_lag(task, threads), threads)
    assert result.predictions
    score = stack(result.predictions, result.settings, task.profile.base_logit, Summary(0, 0))[1].scores[-1]
    loss = -(score.auc or 0.5) if result.settings.metric == "auc" else score.log_loss
    return loss, {"spec": result.settings.to_dict(), "log_loss": score.log_loss, "auc": score.auc}


def _attempt(task: SearchTask, threads: int) -> tuple[float, dict[str, Any]] | None:
    try:
        return _run_trial(task, threads)
    except DivergedError:
        return None


def _tell(study: Any, trial: Any, loss: float, notes: dict[str, Any], metric: str) -> None:
    for name, value in notes.items():
        trial.set_user_attr(name, value)
    study.tell(trial, loss)
    best = abs(study.best_value)
    logging.getLogger("ctr").info(f"Trial {trial.number + 1}: {metric} {abs(loss):.5f}; best {best:.5f}")


def _space(job: Job) -> dict[str, list[Dimension]]:
    """Return the dimensions, by table, that have an effect and that the user has not given."""
    settings = job.settings
    closed = set(dict(inapplicable(settings)))
    if not settings.uses_matrix:
        closed |= {f"{name}.inputs" for name in settings.members}
    tables = _SHARED_SPACE | {name: settings.kind_of(name).tuning.search_space for name in settings.members}
    space = {
        table: [
            each
            for each in dimensions
            if job.is_tunable(name := f"{table}.{each.name}") and name not in closed
        ]
        for table, dimensions in tables.items()
        if table != "leaves" or settings.uses_leaves
    }
    return {table: dimensions for table, dimensions in space.items() if dimensions}


def _propose(trial: Any, job: Job, best: dict[str, Any]) -> Job:
    """Fix the best settings so far, with a few tables redrawn. Epochs and trees still stop early."""
    space = _space(job)
    values = {
        f"{table}.{each.name}": best[table][each.name]
        for table in space
        if table in best
        for each in space[table]
    }
    random = np.random.default_rng((job.settings.seed, trial.number))
    for table in random.permutation(list(space))[:_TABLES_A_TRIAL].tolist():
        for dimension in space[table]:
            name = f"{table}.{dimension.name}"
            if dimension.choices:
                values[name] = trial.suggest_categorical(name, dimension.choices)
            else:
                suggest = trial.suggest_int if isinstance(dimension.low, int) else trial.suggest_float
                values[name] = suggest(name, dimension.low, dimension.high, log=True)
    return job.fixing(values | {"features.lag": best["features"].get("lag")})


def _spec_to_train_with(best: Settings, job: Job, plan: Plan, sample_rows: int) -> Spec:
    """Return a spec that gives the tuned settings, except those that training's plan tunes on more rows."""
    tables = {*_SHARED_SPACE, *best.members}
    left_open = set()
    if plan.regime != "in memory":
        best = for_more_rows(best, job, plan.rows / sample_rows)
        is_race = plan.regime == "race"
        for name in best.members if is_race else best.batch_members:
            if stopping := best.kind_of(name).tuning.early_stopping:
                left_open.add(f"{name}.{stopping.setting}")
        if is_race and plan.dense_ids:  # where the sample says little about the learners
            tables -= set(best.online_members)
    values = flattened(best.to_dict())
    tuned = {name for name in values if name.partition(".")[0] in tables} - left_open
    return Spec().updated({name: values[name] for name in values if name in tuned or name in job.overrides})


def _open_study(optuna: Any, path: StrPath | None, settings: Settings, sample: Rows) -> Any:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    digest = hashlib.sha256(Spec.of_model(settings).to_toml().encode())
    for array in sample.state().values():
        digest.update(array.tobytes())
    try:
        # The path is kept out of the URL, in which a % or a ? would have a meaning.
        connect = {"creator": lambda: sqlite3.connect(str(path), check_same_thread=False)}
        storage = path and optuna.storages.RDBStorage("sqlite:///study", engine_kwargs=connect)
        study = optuna.create_study(storage=storage, study_name="ctr", load_if_exists=True)
    except Exception as error:  # SQLAlchemy's errors have no common base that Optuna exposes
        reason = str(error).splitlines()[0]
        raise SettingError(f"{path}: this cannot be opened as a study ({reason})") from error
    if study.user_attrs.get("inputs", digest.hexdigest()) != digest.hexdigest():
        raise SettingError(
            f"{path} is a study of other data or settings; delete it, or name another with `study`"
        )
    study.set_user_attr("inputs", digest.hexdigest())
    return study

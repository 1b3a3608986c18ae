"""A wider search than training's own, by Optuna, for the settings with the best validation stack."""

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
from ctr.errors import DataError, SettingError, require
from ctr.members import Dimension
from ctr.members.member import DivergedError
from ctr.model.spec import Spec, as_spec
from ctr.model.summary import Score, Summary
from ctr.readers import Data
from ctr.training.backend import Jobs, LocalBackend
from ctr.training.density import density_of
from ctr.training.lag import with_lag
from ctr.training.loading import Log
from ctr.training.profile import Profile
from ctr.training.search import for_more_rows, search, stopping_early
from ctr.training.train import load_checked
from ctr.training.validation import stack

_log = logging.getLogger("ctr")
METRIC_NAMES = {"log_loss": "log loss", "auc": "AUC"}

# The members declare their own.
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
    """The best trial so far. The first trial is always what `train` would choose by itself."""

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
        raise SettingError("tuning is a search, so it cannot go with `epochs` or search = false")
    loaded = load_checked(Log.open(data, spec), spec, LocalBackend(threads))
    sample, growth = loaded.data.sample, loaded.data.size / len(loaded.data.sample)
    profile = Profile.of(loaded.schema, sample, loaded.base_rate, spec.features.crosses)
    is_raced = growth > 1 and density_of(profile.schema, sample, loaded.data.size) is not None
    del loaded
    record = _open_study(optuna, study, spec, sample)

    def finished() -> list[Any]:
        return [trial for trial in record.trials if trial.state.name in ("COMPLETE", "PRUNED")]

    run = (cluster or LocalBackend(threads)).run
    if not finished():
        ((score, settled),) = run(run_trial, [(profile, spec, sample)])
        record.add_trial(
            optuna.trial.create_trial(value=_loss(score, spec), user_attrs=_notes(score, settled))
        )
    with progress.step("Trials", trials and max(trials - len(finished()), 0)) as advance:
        while (
            left := jobs if trials is None else trials - len(finished())
        ) > 0 and time.monotonic() < deadline:
            record.sampler = optuna.samplers.TPESampler(
                seed=(spec.seed + len(record.trials)) % 2**32, n_startup_trials=3
            )
            asked = [record.ask() for _ in range(min(jobs, left))]
            proposals = [_propose(trial, spec, record.best_trial.user_attrs["spec"]) for trial in asked]
            results = run(_attempt, [(profile, each, sample) for each in proposals])
            for trial, result in zip(asked, results, strict=True):
                if result:
                    for name, value in _notes(*result).items():
                        trial.set_user_attr(name, value)
                    record.tell(trial, _loss(result[0], spec))
                    own, best = (abs(loss) for loss in (_loss(result[0], spec), record.best_value))
                    _log.info(
                        f"Trial {trial.number + 1}: {METRIC_NAMES[spec.metric]} {own:.5f}; best {best:.5f}"
                    )
                else:
                    record.tell(trial, state=optuna.trial.TrialState.PRUNED)
                advance(1)
    winner, first = record.best_trial.user_attrs, finished()[0].user_attrs
    tuned = spec.resolved(winner["spec"])
    tuned = _pinned(spec, for_more_rows(spec, tuned, growth) if growth > 1 else tuned, growth > 1, is_raced)
    return Tuned(tuned, winner["log_loss"], first["log_loss"], len(finished()), winner["auc"], first["auc"])


def _loss(score: Score, spec: Spec) -> float:
    """What the study minimises."""
    return -(score.auc or 0.5) if spec.metric == "auc" else score.log_loss


def _notes(score: Score, spec: Spec) -> dict[str, Any]:
    return {"spec": spec.to_dict(), "log_loss": score.log_loss, "auc": score.auc}


def run_trial(profile: Profile, spec: Spec, rows: Rows, threads: int) -> tuple[Score, Spec]:
    """The stack's validation score, and the spec with whatever it left tunable resolved."""
    # With the members given, none is added; training adds its own to the tuned ones.
    density, spec = density_of(profile.schema, rows, len(rows)), spec.updated({"members": spec.members})
    found = search(
        profile, with_lag(profile, spec, rows, None, threads), rows, len(rows), None, density, threads
    )
    if found.predictions is None:
        raise DataError("there are too few rows to tune on")
    score = stack(found.predictions, found.spec, profile.base_logit, Summary(0, 0))[1].scores[-1]
    return score, found.spec


def _attempt(profile: Profile, spec: Spec, rows: Rows, threads: int) -> tuple[Score, Spec] | None:
    try:
        return run_trial(profile, spec, rows, threads)
    except DivergedError:
        return None


def _space(spec: Spec) -> dict[str, list[Dimension]]:
    """The tables and settings that apply to this spec and that its user has left alone."""
    tables = _SHARED_SPACE | {name: spec.kind_of(name).search_space for name in spec.members}
    applies, without_effect = spec.to_dict(), dict(spec.inapplicable())

    def is_free(table: str, dimension: Dimension) -> bool:
        name = f"{table}.{dimension.name}"
        return table in applies and name not in without_effect and spec.is_tunable(name)

    space = {table: [each for each in own if is_free(table, each)] for table, own in tables.items()}
    return {table: own for table, own in space.items() if own}


def _propose(trial: Any, spec: Spec, best: dict[str, Any]) -> Spec:
    """The best settings so far with a few tables redrawn. Epochs and tree counts still stop early."""
    space = _space(spec)
    settings = {
        table: {each.name: best[table][each.name] for each in own if table in best}
        for table, own in space.items()
    }
    random = np.random.default_rng((spec.seed, trial.number))
    for table in random.permutation(list(space))[:_TABLES_A_TRIAL].tolist():
        for each in space[table]:
            name = f"{table}.{each.name}"
            if each.choices:
                settings[table][each.name] = trial.suggest_categorical(name, each.choices)
            else:
                suggest = trial.suggest_int if isinstance(each.low, int) else trial.suggest_float
                settings[table][each.name] = suggest(name, each.low, each.high, log=True)
    return spec.updated(settings).resolved({"features.lag": best["features"].get("lag")})


def _pinned(spec: Spec, best: Spec, sampled: bool, is_raced: bool) -> Spec:
    """`best` with every tuned setting given, so that training changes none of them.

    If training will race the online members on all the rows, they are left to it.
    """
    if is_raced:
        best = best.with_settings({name: spec.settings_of(name) for name in spec.online_members})
    tables, members = best.to_dict(), spec.batch_members if is_raced else spec.members
    tuned = {table: tables[table] for table in (*_SHARED_SPACE, *members) if table in tables}
    # Trees for more rows than the sample must find their own number.
    for name in set(stopping_early(spec)) & set(spec.batch_members) if sampled else ():
        rounds = spec.kind_of(name).early_stopping.setting  # type: ignore[union-attr]
        del tuned[name][rounds]
        best = best.resolved({f"{name}.{rounds}": getattr(spec.settings_of(name), rounds)})
    kept = frozenset(name for name in spec.given if name.partition(".")[0] in tables)
    return replace(best, given=kept).updated(tuned)


def _open_study(optuna: Any, path: StrPath | None, spec: Spec, sample: Rows) -> Any:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    digest = hashlib.sha256(spec.to_toml().encode())
    for array in sample.state().values():
        digest.update(array.tobytes())
    try:
        # The path goes round the URL, which would read a % or a ? in it.
        connect = {"creator": lambda: sqlite3.connect(str(path), check_same_thread=False)}
        storage = path and optuna.storages.RDBStorage("sqlite:///study", engine_kwargs=connect)
        study = optuna.create_study(storage=storage, study_name="ctr", load_if_exists=True)
    except Exception as error:  # SQLAlchemy's errors have no common base that Optuna exposes
        raise SettingError(
            f"{path}: this cannot be opened as a study ({str(error).splitlines()[0]})"
        ) from error
    if study.user_attrs.get("inputs", digest.hexdigest()) != digest.hexdigest():
        raise SettingError(
            f"{path} is a study of other data or settings; delete it, or name another with `study`"
        )
    study.set_user_attr("inputs", digest.hexdigest())
    return study

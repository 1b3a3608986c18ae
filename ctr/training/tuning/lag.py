"""Chooses how stale the counts and rates of a timed log's training rows may be."""

from dataclasses import replace

import numpy as np

from ctr._core import progress
from ctr._core.threads import share_threads
from ctr.errors import SettingError
from ctr.members.ftrl import FTRL
from ctr.model.settings import Settings
from ctr.training.data.loading import click_rate
from ctr.training.data.profile import Profile
from ctr.training.data.split import has_both_classes
from ctr.training.encoding import fit_encoder
from ctr.training.schedule import LONGEST_LAG_SHARE
from ctr.training.tuning.evaluator import Candidate, Evaluator
from ctr.training.tuning.folds import BatchEvaluator, Fold
from ctr.training.tuning.search import FOR_TRIALS, SearchTask
from ctr.training.tuning.trials import CLEAR_WIN, Scorer, Trial

# As shares of the time that the log spans, the longest first. No row's lag is over half the time before it.
_LAGS = (LONGEST_LAG_SHARE, 0.1, 0.0)


def choose_lag(task: SearchTask, threads: int) -> float | None:
    """Return the user's lag, or else the one with which a quick model does best on the latest rows."""
    settings = task.job.settings
    if settings.features.lag and task.profile.period is None:
        raise SettingError(
            "features.lag is set, but it needs a time column with more than a few times; see `columns.time`"
        )
    if task.profile.period is None or settings.features.lag is not None:
        return settings.features.lag
    lags = possible_lags(task.profile)
    if not (settings.search and task.job.thresholds.tries_settings):
        return lags[0]
    ((train, valid),), _ = task.split(task.sample, 1)
    if not has_both_classes(valid.labels):
        return lags[0]
    quick = _quick_settings(settings).changed({"features.lag": lags[0]})
    profile = replace(task.profile, base_rate=click_rate(train))

    def attempt(lag: float, threads: int) -> Trial:
        fold = Fold.of(encoder.with_lag(lag), profile, quick.changed({"features.lag": lag}), train, valid)
        trees = BatchEvaluator([fold], fold.scorer, threads)
        evaluators: dict[str, Evaluator] = {"gbdt": trees, "ftrl": fold.online_evaluator()}
        trials = [
            evaluators[name].run([Candidate(quick.of_member(name), False)])[0] for name in quick.members
        ]
        return Scorer.of(valid, "log_loss").trial(lag, np.mean([trial.logits for trial in trials], axis=0))

    progress.next_step_takes(0.08)
    with progress.step("Choosing the lag"):
        encoder = fit_encoder(profile, quick, train)
        best, *shorter = share_threads(attempt, lags, len(lags), threads)
    # A model is used for longer than its validation rows last, so a shorter lag must win clearly.
    for trial in shorter:
        if trial.beats(best, CLEAR_WIN):
            best = trial
    return best.settings


def possible_lags(profile: Profile) -> list[float]:
    """Return the lags to choose from. The first is the longest, and the safe choice without a search."""
    start, end = profile.period or (0.0, 0.0)
    return [float(np.ceil(share * (end - start))) for share in _LAGS]


def _quick_settings(settings: Settings) -> Settings:
    """Return the settings of one pass of a linear model, and of a few small trees if the stack has trees."""
    quick = Settings(seed=settings.seed, memory=settings.memory, features=settings.features)
    linear = FTRL.tuning.without_leaves(FTRL.defaults, searched=False)
    members = ("gbdt", "ftrl") if settings.uses_matrix else ("ftrl",)
    return quick.changed(FOR_TRIALS | {"members": members, "gbdt": quick.leaves, "ftrl": linear})

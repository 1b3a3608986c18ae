"""Chooses how stale the counts and rates of a timed log's training rows may be."""

from dataclasses import asdict, replace

import numpy as np

from ctr._core.threads import share_threads
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.members.ftrl import FTRL
from ctr.members.trees.members import BoostedTrees
from ctr.model.spec import Spec
from ctr.training.profile import Profile
from ctr.training.scoring import Scorer, Trial
from ctr.training.search import search_folds
from ctr.training.split import Folds, folds, has_both_classes

# As shares of the time that the log spans, the longest first. No row's lag is over half the time before it.
_LAGS = (0.4, 0.1, 0.0)
# A model is used for longer than its validation rows last, so a shorter lag must win by this many errors.
_SURE = 2


def with_lag(profile: Profile, spec: Spec, sample: Rows, given: Rows | None, threads: int) -> Spec:
    """The spec with `features.lag` resolved, by quick models on the latest rows or those `given`."""
    if spec.features.lag and profile.period is None:
        raise SettingError(
            "features.lag is set, but it needs a time column with more than a few times; see `columns.time`"
        )
    if profile.period is None or spec.features.lag is not None:
        return spec
    chosen = folds(sample, profile, 1) if given is None else Folds([(sample, given)])
    ((_, valid),) = chosen.pairs
    if not (spec.search and has_both_classes(valid.labels)):
        return with_longest_lag(profile, spec)
    quick, scorer = _quick_spec(spec), Scorer.of(valid, "log_loss")

    def attempt(lag: float, threads: int) -> Trial:
        found = search_folds(profile, quick.resolved({"features.lag": lag}), chosen, threads).predictions
        assert found
        return scorer.trial(lag, [np.mean(list(found.logits.values()), axis=0)])

    best, *shorter = share_threads(attempt, _lags(*profile.period), len(_LAGS), threads)
    for trial in shorter:
        best = trial if trial.beats(best, _SURE) else best
    return spec.resolved({"features.lag": best.settings})


def with_longest_lag(profile: Profile, spec: Spec) -> Spec:
    """The safe choice where nothing is searched."""
    return spec if profile.period is None else spec.resolved({"features.lag": _lags(*profile.period)[0]})


def _lags(start: float, end: float) -> list[float]:
    return [float(np.ceil(share * (end - start))) for share in _LAGS]


def _quick_spec(spec: Spec) -> Spec:
    """One pass of a linear model; and a few small trees, if the spec has any."""
    linear, trees = FTRL.defaults.kind, BoostedTrees.defaults.kind
    features = replace(spec.features, auto_crosses=0)
    quick = Spec(seed=spec.seed, search=False, memory=spec.memory, features=features)
    return quick.resolved(
        {
            "members": (trees, linear) if spec.uses_matrix else (linear,),
            trees: asdict(quick.leaves),
            linear: FTRL.without_leaves(FTRL.defaults, searched=False),
        }
    )

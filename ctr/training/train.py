"""`train`: opens the data, checks it, and hands it to `fit`."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ctr._core.threads import default_threads
from ctr.dataset.rows import MISSING_KEY, NUMBER, Rows
from ctr.errors import DataError
from ctr.model.model import Model
from ctr.model.spec import Spec, as_spec
from ctr.readers import Data, open_source
from ctr.training import one_pass
from ctr.training.backend import Backend, LocalBackend
from ctr.training.checks.copies import without_copies
from ctr.training.checks.counts import check_count_leaks, in_parts
from ctr.training.checks.leaks import LeakError, LeakWarning, check_leaks
from ctr.training.checks.position import without_position_effects
from ctr.training.fit import fit
from ctr.training.loading import Loaded, Log, load_validation

_MOST_OF_A_GROUP = 0.4


def train(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    valid: Data | None = None,
    group: str | None = None,
    threads: int | None = None,
) -> Model:
    """Fit a model on paths, a frame or a list of dicts. `spec` may be a mapping of settings.

    `valid` is validation rows of your own, which steer the search and the stacker and are not learned.
    Rows that share a value of `group` are never split between training and validation.

    >>> from ctr.simulate import Simulation, frame
    >>> log = frame(Simulation(rows=2000))
    >>> model = train(log, {"members": ["ftrl", "fm"]}, label="click")
    >>> model.predict(log.head(3)).shape
    (3,)
    """
    spec, backend = as_spec(spec, label, group), LocalBackend(threads or default_threads())
    log = Log.open(data, spec)
    if valid is None and one_pass.suits(log, spec):
        with suppress(one_pass.NeedsShuffleError), one_pass.read_once(log, spec, backend.threads) as loaded:
            _check_leaks(loaded, spec)
            return fit(loaded, spec, backend)
    return train_on(log, spec, backend, validation_log(valid, log, spec))


def train_on(
    log: Log, spec: Spec, backend: LocalBackend, valid: Log | None = None, warn_of_leaks: bool = False
) -> Model:
    """`train` on this machine, for a log that is open. `spec` has been through `as_spec`."""
    loaded = load_checked(log, spec, backend, warn_of_leaks)
    return fit(loaded, spec, backend, validation_rows(valid, loaded, spec, backend.threads))


def load_checked(log: Log, spec: Spec, backend: Backend, warn_of_leaks: bool = False) -> Loaded:
    """A log's rows with copies counted once and slots set apart, unless a column gives the label away."""
    loaded = backend.load(log, spec) if log.schema.impressions else without_copies(log, spec, backend)
    _check_groups(loaded)
    try:
        _check_leaks(loaded, spec)
    except LeakError as error:
        if not warn_of_leaks:
            raise
        warnings.warn(str(error), LeakWarning, stacklevel=4)
    loaded = in_parts(loaded, spec.seed) if log.schema.impressions else loaded
    return without_position_effects(loaded) if log.schema.position else loaded


def _check_groups(loaded: Loaded) -> None:
    if (group := loaded.data.sample.group) is None:
        return
    share = np.unique(group[group != MISSING_KEY], return_counts=True)[1].max(initial=0) / len(group)
    if share > _MOST_OF_A_GROUP:
        raise DataError(
            f"one value of {loaded.schema.group!r} has {share:.0%} of the rows, too many to keep together. "
            "If it stands for no group, leave those cells empty; or name a finer column with `columns.group`"
        )


def _check_leaks(loaded: Loaded, spec: Spec) -> None:
    rows = loaded.data.sample
    if loaded.schema.impressions:
        check_count_leaks(loaded.schema, spec.columns, rows)
        return
    weight = rows.weights / np.where(rows.labels > 0, 1, spec.negative_rate)  # as before down-sampling
    check_leaks(loaded.schema, spec.columns, replace(rows, weight=weight.astype(NUMBER)))


def validation_log(valid: Data | None, log: Log, spec: Spec) -> Log | None:
    return None if valid is None else Log(open_source(valid, spec.reading), replace(log.schema, group=None))


def validation_rows(valid: Log | None, loaded: Loaded, spec: Spec, threads: int) -> Rows | None:
    """The user's validation rows, which must not be training rows."""
    if valid is None:
        return None
    rows, overlap = load_validation(valid, spec, loaded.statistics.fingerprint, threads)
    if overlap.verdict != "none":
        raise DataError(
            f"about {overlap.share:.0%} of the rows of `valid` are training rows, which would make the model "
            "overconfident. Leave them out of one or the other"
        )
    return loaded.positions.removed(rows) if loaded.positions else rows

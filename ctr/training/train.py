"""`train`: opens the data, checks it, makes the plan, and hands them to `fit`."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ctr._core.threads import default_threads
from ctr.dataset.order import shuffled
from ctr.dataset.rows import MISSING_KEY, NUMBER
from ctr.errors import DataError, SettingError
from ctr.model.model import Model
from ctr.model.plan import Plan
from ctr.model.spec import Spec
from ctr.readers import Data, Source
from ctr.training.backend import Backend, LocalBackend
from ctr.training.checks.copies import without_copies
from ctr.training.checks.count_leaks import check_count_leaks
from ctr.training.checks.late_labels import without_unlabelled_rows
from ctr.training.checks.leaks import LeakError, LeakWarning, check_leaks
from ctr.training.checks.position import without_position_effects
from ctr.training.checks.trend import at_expected_rate
from ctr.training.data.conversions import weighted_for_age
from ctr.training.data.counts import prepared_counts
from ctr.training.data.doubtful_ids import with_some_groups
from ctr.training.data.frequencies import frequency_tables
from ctr.training.data.loading import Loaded, Log, load_validation
from ctr.training.data.monotone import without_monotone_effects
from ctr.training.data.one_pass import NeedsShuffleError, read_once
from ctr.training.fit import fit
from ctr.training.job import Job
from ctr.training.plan import make_plan, may_read_once
from ctr.training.revision import revised

_MOST_OF_A_GROUP = 0.4
_log = logging.getLogger("ctr")


def train(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | int | None = None,
    valid: Data | None = None,
    unlabelled: Data | None = None,
    group: str | int | None = None,
    threads: int | None = None,
) -> Model:
    """Train a model, as `ctr train` does.

    Args:
        data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
        spec: A `Spec`, or a mapping of its settings. Training may tune those that are not given.
        label: The column that says who clicked, unless the spec names it or `columns.converted_at`. A number
            is a name, not a place.
        valid: Your own validation rows. They steer the search and the stacker, and are not learned.
        unlabelled: The rows that will be scored. Their ids are counted, and their labels are never read.
        group: A column whose rows are never split between training and validation.
        threads: By default one for each core. The model does not depend on it.

    Returns:
        The model. Its `summary` has the plan and the validation scores.

    Raises:
        DataError: If the data cannot be read, lacks a class, or has a column that gives the label away.
        SettingError: If a setting is unknown, out of range or inapplicable.

    >>> from ctr.simulate import Simulation, frame
    >>> log = frame(Simulation(rows=2000))
    >>> model = train(log, {"members": ["ftrl", "fm"]}, label="click")
    >>> print(model.summary.plan)
    in memory, 2,000 rows: tune on folds, fit on all.
    """
    job = Job.of(spec, label, group)
    log = Log.open(data, job.settings, threads, job.given_memory).with_unlabelled(unlabelled, job.settings)
    return train_log(
        log, job, LocalBackend(threads or default_threads()), log.validation_log(valid, job.settings)
    )


def train_log(
    log: Log, job: Job, backend: Backend, valid: Log | None = None, warn_of_leaks: bool = False
) -> Model:
    """Train on an open log: as it is read if that will do, and otherwise once it has been stored."""
    if valid is None and isinstance(backend, LocalBackend) and may_read_once(log, job):
        try:
            with read_once(log, job, backend.threads) as loaded:
                _check_leaks(loaded, job, warn_of_leaks)
                return fit(loaded, job, reported_plan(loaded, job), backend)
        except NeedsShuffleError as error:
            _log.info(f"The rows are stored and shuffled, not learned in one pass: {error}.")
    loaded = load_checked(log, job, backend, valid, warn_of_leaks)
    return fit(loaded, job, reported_plan(loaded, job), backend)


def reported_plan(loaded: Loaded, job: Job) -> Plan:
    """Make the plan for loaded rows, and log it."""
    plan = make_plan(loaded.facts(job), job)
    _log.info(f"Plan: {plan}")
    return plan


def load_checked(
    log: Log, job: Job, backend: Backend, valid: Log | None = None, warn_of_leaks: bool = False
) -> Loaded:
    """Load a log, count copies once, check for leaks, and make its rows like those that will be scored."""
    schema = log.schema
    load = partial(backend.load, log)
    loaded = load(job) if schema.impressions else without_copies(load, job, log.source.has_pipe)
    if loaded.data.in_memory:
        loaded = replace(loaded, data=loaded.data.reordered(partial(shuffled, seed=job.settings.seed)))
    if leaner := revised(log, loaded, job):
        del loaded  # frees the rows before they are read again
        valid = valid and replace(valid, schema=replace(leaner.schema, group=None))
        return load_checked(leaner, job, backend, valid, warn_of_leaks)
    _check_groups(loaded)
    _check_leaks(loaded, job, warn_of_leaks)
    settings = job.settings
    if schema.converted_at:
        loaded = weighted_for_age(loaded, settings)
    elif loaded.profile.timed and settings.late_labels:
        loaded = without_unlabelled_rows(loaded)
    if schema.position:
        loaded = without_position_effects(loaded)
    if schema.monotone:
        loaded = without_monotone_effects(loaded, settings)
    if loaded.profile.timed and settings.trend:
        loaded = at_expected_rate(loaded, settings)
    if schema.impressions:
        loaded = prepared_counts(loaded, settings.seed)
    elif not loaded.profile.causal and settings.columns.group is None:
        loaded = with_some_groups(loaded)
    if valid:
        loaded = replace(loaded, valid=load_validation(valid, loaded, job, backend.threads))
    if log.unlabelled:
        loaded = _with_frequencies(loaded, log.source, log.unlabelled, valid, job, backend.threads)
    return loaded


def _with_frequencies(
    loaded: Loaded, training: Source, unlabelled: Source, valid: Log | None, job: Job, threads: int
) -> Loaded:
    """Count ids in the sources, not in the loaded rows, which may have been sampled by their labels."""
    if loaded.copies:
        raise DataError(
            f"the training rows hold {loaded.copies:,} copies, so how often an id occurs would give its "
            "label away. Remove the copies, or train without `unlabelled`"
        )
    sources = [training, unlabelled]
    if valid and valid.source.has_pipe:
        raise SettingError("`unlabelled` reads the rows of `valid` twice, so they must be a file, not a pipe")
    if valid and not (valid.source.paths and valid.source.paths == unlabelled.paths):
        sources.append(valid.source)
    return replace(loaded, id_tables=frequency_tables(sources, loaded.schema, job.settings, threads))


def _check_groups(loaded: Loaded) -> None:
    groups = loaded.data.sample.group
    if groups is None:
        return
    share = np.unique(groups[groups != MISSING_KEY], return_counts=True)[1].max(initial=0) / len(groups)
    if share > _MOST_OF_A_GROUP:
        raise DataError(
            f"one value of {loaded.schema.group!r} has {share:.0%} of the rows, too many to keep together. "
            "If it stands for no group, leave those cells empty; or name a finer column with `columns.group`"
        )


def _check_leaks(loaded: Loaded, job: Job, only_warn: bool) -> None:
    rows = loaded.data.sample
    # The checks need the click rate from before the negatives were sampled.
    weight = rows.weights / np.where(rows.labels > 0, 1, job.settings.negative_rate)
    check = check_count_leaks if loaded.schema.impressions else check_leaks
    try:
        check(loaded.schema, job.settings.columns, replace(rows, weight=weight.astype(NUMBER)))
    except LeakError as error:
        if not only_warn:
            raise
        warnings.warn(str(error), LeakWarning, stacklevel=5)

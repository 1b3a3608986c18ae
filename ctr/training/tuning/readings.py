"""Tries whether whole numbers that may be ids or amounts do better as numbers alone.

Read as both, each value that recurs has its own weights, so the learners share nothing between neighbouring
values. That can cost a tenth of the loss if the column holds amounts. The opposite mistake, a needless number
beside an id, cost at most 0.25% on real and synthetic logs, so it is not tried.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr.dataset.rows import MISSING_KEY, Rows
from ctr.model.settings import Settings
from ctr.readers.inference.description import report
from ctr.readers.inference.integers import size_matters, values_matter
from ctr.schema import Column, Decision, Schema
from ctr.training.data.loading import Loaded, click_rate
from ctr.training.data.profile import Profile
from ctr.training.data.requests import named_in_features
from ctr.training.data.split import has_both_classes, split_folds
from ctr.training.encoding import fit_encoder
from ctr.training.job import Job
from ctr.training.tuning.evaluator import Candidate
from ctr.training.tuning.folds import Fold
from ctr.training.tuning.search import FOR_TRIALS
from ctr.training.tuning.trials import CLEAR_WIN, Trial


def with_amounts_as_numbers(schema: Schema, loaded: Loaded, job: Job) -> Schema:
    """Return the schema with those columns as numbers with which a quick model validates clearly better.

    Only a log in memory is tried, because in a sample every id is rarer, and so would seem useless.
    """
    if not (job.settings.search and loaded.data.in_memory) or schema.impressions:
        return schema
    choices = _likely_amounts(schema, loaded, job.settings)
    if not choices:
        return schema
    ((train, valid),), _ = split_folds(loaded.data.sample, loaded.profile, 1, job.thresholds.latest_share)
    if not (has_both_classes(train.labels) and has_both_classes(valid.labels)):
        return schema
    attempt = partial(_quick_trial, profile=loaded.profile, train=train, valid=valid, settings=job.settings)
    with progress.step("Trying whole numbers as amounts"):
        best = attempt(schema)
        for names in choices:
            plainer = _as_numbers(schema, names)
            trial = attempt(plainer)
            if trial.beats(best, CLEAR_WIN):
                evidence = f"a quick model validates {1 - trial.loss / best.loss:.1%} better than with ids"
                decisions = [Decision("number", name, evidence, "`columns.categorical`") for name in names]
                report(decisions)
                schema, best = plainer.with_decisions(decisions), trial
    return schema


def _likely_amounts(schema: Schema, loaded: Loaded, settings: Settings) -> list[list[str]]:
    """Return the integer columns that have more values than bins, and whose exact values seem not to matter.

    Those whose size matters are tried together, and first, so that weak ids do not go with them.
    """
    rows = loaded.data.sample
    needed_as_ids = {schema.group, *named_in_features(schema, settings)}
    by_size: list[str] = []
    others: list[str] = []
    for column in schema.columns:
        if column != Column(column.name, "integer") or column.name in needed_as_ids:
            continue
        keys = rows.keys[:, loaded.schema.key_names.index(column.name)]
        values = rows.numbers[:, loaded.schema.number_names.index(column.name)]
        has_text = (np.isnan(values) & (keys != MISSING_KEY)).any()
        has_many_values = len(np.unique(values)) > settings.features.bins
        if has_many_values and not has_text and not values_matter(values, rows.labels):
            (by_size if size_matters(values, rows.labels) else others).append(column.name)
    return [names for names in (by_size, others) if names]


def _as_numbers(schema: Schema, names: list[str]) -> Schema:
    columns = tuple(Column(each.name, "number") if each.name in names else each for each in schema.columns)
    return replace(schema, columns=columns)


def _quick_trial(schema: Schema, profile: Profile, train: Rows, valid: Rows, settings: Settings) -> Trial:
    """Score an FFM on the columns of `schema`, which are among those that the rows were read with.

    A linear model or an FM would miss amounts that matter only together.
    """
    keys = [profile.schema.key_names.index(name) for name in schema.key_names]
    numbers = [profile.schema.number_names.index(name) for name in schema.number_names]
    train, valid = (
        replace(rows, keys=rows.keys.take(keys, axis=1), numbers=rows.numbers.take(numbers, axis=1))
        for rows in (train, valid)
    )
    profile = replace(profile, schema=schema, base_rate=click_rate(train))
    quick = Settings(members=("ffm",), seed=settings.seed, memory=settings.memory)
    quick = quick.changed(FOR_TRIALS | {"ffm.inputs": "raw", "features.lag": 0})
    fold = Fold.of(fit_encoder(profile, quick, train), profile, quick, train, valid)
    return fold.online_evaluator().run([Candidate(quick.of_member("ffm"), stops_early=True)])[0]

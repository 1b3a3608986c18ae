"""K-fold training: out-of-fold predictions, and a model that averages the fold models."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import default_threads
from ctr.dataset.copies import copied_classes, originals
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Array, Rows, chosen_rows
from ctr.errors import DataError, SettingError
from ctr.model.conversions.delay import time_taken, times_in
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.readers import Data
from ctr.schema import Schema
from ctr.training.backend import LocalBackend, Parallel
from ctr.training.data.loading import Log, load, sample_size
from ctr.training.data.requests import columns_that_vary
from ctr.training.fit import fit
from ctr.training.job import Job
from ctr.training.plan import make_plan
from ctr.training.revision import revised
from ctr.training.stacking import group_codes, with_scores
from ctr.training.train import load_checked

_NO_FOLD = -1


@dataclass(frozen=True)
class FoldResult:
    """What `train_folds` returns. Its arrays have an entry for each input row.

    Attributes:
        model: The average of the folds' models; with folds by time, one model of all the rows.
        fold: The row's fold. With folds by time, the earliest rows have -1.
        probability: The probability from the model that never saw the row; NaN where the fold is -1.
        echoed: The row's value of the column `id`, as it was written.
    """

    model: Model
    fold: Array
    probability: Array
    echoed: Array | None = None

    def columns(self) -> list[Array]:
        """Return the out-of-fold file's columns, with `None` where there is no prediction."""
        scored = self.fold != _NO_FOLD
        columns = [
            np.where(scored, each.astype(object), np.array(None)) for each in (self.fold, self.probability)
        ]
        return columns if self.echoed is None else [self.echoed, *columns]


def train_folds(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    folds: int = 5,
    by: str = "label",
    id: str | None = None,
    unlabelled: Data | None = None,
    threads: int | None = None,
    cluster: Parallel | None = None,
) -> FoldResult:
    """Train one whole model for each fold, side by side.

    Args:
        data, spec, label, unlabelled, threads: As for `train`.
        folds: How many folds, at least 2.
        by: "label" for stratified folds, "time" for folds that learn only from earlier rows, or a column
            whose groups stay together.
        id: A column to return as it was written.
        cluster: A cluster from `ctr.cluster.connect`, whose workers train the folds.

    Returns:
        The model and the out-of-fold predictions.

    Raises:
        DataError: As for `train`, or if there are too few rows, groups or times for the folds.
        SettingError: As for `train`, or if folds by time have no time column.
    """
    job = Job.of(spec, label)
    threads = threads or default_threads()
    if folds < 2:
        raise SettingError(f"folds must be at least 2, not {folds}")
    log = Log.open(data, job.settings, threads, job.given_memory).with_unlabelled(unlabelled, job.settings)
    if log.schema.time or log.schema.names("integer"):  # the folds must all read the same columns
        log = revised(log, load(log, job, threads), job) or log
    log = replace(log, is_schema_final=True)
    schema = log.schema
    by_time = by in ("time", schema.time)
    if by_time and not schema.time:
        raise SettingError("folds by time need a time column; name it with `columns.time`")
    group = None if by_time or by in ("label", schema.label) else by
    keep = list(dict.fromkeys(filter(None, (group, id))))
    outline = _Outline.of(
        log.source.rows(schema, labelled=True, grouped=True, keep=keep, threads=threads), schema, job
    )
    rows = outline.rows
    if schema.converted_at and schema.as_of is None:  # a fold's own rows may end earlier
        log = replace(log, schema=replace(schema, as_of=time_taken(times_in(rows))))
    fold = _time_folds(rows, folds) if by_time else _random_folds(outline, folds, group, job.settings.seed)
    grouped = group or schema.group
    if len(np.unique(fold)) < folds + by_time:
        kind = "distinct times" if by_time else f"values of {grouped!r}" if grouped else "rows"
        raise DataError(f"there are too few {kind} for {folds} folds")

    job = _alike_in_every_fold(job, schema, outline.sample, by_time)
    parallel = cluster or LocalBackend(threads)
    models: list[Model] = []
    probabilities: dict[str, Array] = defaultdict(partial(np.full, len(fold), np.nan))
    weight = rows.weights.copy()
    progress.next_step_takes(0.6 if by_time else 1)
    with progress.step("Training folds", folds) as advance:
        calls = [(log, job, fold, number, by_time) for number in range(folds)]
        for number, (model, table, fold_weight) in enumerate(parallel.run(_fit_fold, calls)):
            weight[fold == number] = fold_weight
            if number == 0:
                logging.getLogger("ctr").info(f"Plan of the first fold: {model.summary.plan}")
            for name, column in zip([*model.stack_weights, "stack"], table.T, strict=True):
                probabilities[name][fold == number] = column
            if not by_time:
                models.append(model)
            advance(1)
    if by_time:  # the folds' models are stale
        progress.next_step_takes(1)
        with progress.step("Training on all the rows"):
            models = list(parallel.run(_fit_all, [(log, job)]))

    counted = (
        originals(outline.hashes, rows.labels, outline.copied) if outline.copied else np.ones(len(fold), bool)
    )
    how = "by time" if by_time else f"keeping each {grouped!r} whole" if grouped else "stratified by label"
    summary = replace(
        models[0].summary,
        rows=len(fold),
        positives=round((rows.labels * (rows.weights if schema.impressions else 1)).sum(dtype=float)),
        impressions=round(rows.weights.sum(dtype=float)) if schema.impressions else 0,
        copies=int(np.count_nonzero(~counted)),
        validation=f"out-of-fold predictions of {folds} models, {how}",
    )
    ensembles = [model.ensembles[0] for model in models]
    whole = replace(models[0], ensembles=ensembles, summary=summary, fingerprint=outline.fingerprint)
    scored = counted & (fold != _NO_FOLD)
    # A member that some fold has left out gets no score.
    weights = {
        name: w for name, w in whole.stack_weights.items() if not np.isnan(probabilities[name][scored]).any()
    }
    table = np.column_stack([probabilities[name] for name in (*weights, "stack")])
    whole.summary = with_scores(summary, weights, table[scored], replace(rows, weight=weight).where(scored))
    return FoldResult(whole, fold, probabilities["stack"], rows.text[id] if id else None)


@dataclass(frozen=True)
class _Outline:
    """All the rows without their features, with their hashes and the labels that have copies."""

    rows: Rows
    hashes: Array
    copied: tuple[int, ...]
    fingerprint: Fingerprint
    sample: Rows
    """The first rows, whole."""

    @staticmethod
    def of(chunks: Iterable[Rows], schema: Schema, job: Job) -> "_Outline":
        parts, hashes, sample = list[Rows](), list[Array](), list[Rows]()
        fingerprint = Fingerprint()
        for rows in chunks:
            fingerprint.add(rows)
            hashes.append(row_hashes(rows))
            if sum(map(len, sample)) < sample_size(job, rows):
                sample.append(replace(rows, text={}))
            parts.append(
                replace(rows, keys=rows.keys[:, :0].copy(), numbers=rows.numbers[:, :0].copy(), items=None)
            )
        if not parts:
            raise DataError("there are no rows to train on")
        outline = _Outline(Rows.concat(parts), np.concatenate(hashes), (), fingerprint, Rows.concat(sample))
        if job.settings.columns.impressions:
            return outline
        return replace(
            outline, copied=copied_classes(outline.hashes, outline.rows.labels, outline.sample, schema)
        )


def _alike_in_every_fold(job: Job, schema: Schema, sample: Rows, by_time: bool) -> Job:
    """Fix the features that the folds' models share. A random fold lacks the impressions of the others."""
    features = job.settings.features
    if features.activity and not by_time:
        raise SettingError("features.activity needs every impression, so its folds must be by time")
    if not by_time:
        job = job.fixing({"features.activity": ()})
    if schema.slate and features.compared is None:
        job = job.fixing({"features.compared": columns_that_vary(schema, sample)})
    return job


def _time_folds(rows: Rows, folds: int) -> Array:
    """Return each row's fold. An instant stays whole, so a fold is strictly later than what it learns."""
    time = np.nan_to_num(np.asarray(rows.time), nan=-np.inf)
    starts = np.sort(time)[np.arange(1, folds + 1) * len(time) // (folds + 1)]
    return np.searchsorted(starts, time, side="right") - 1


def _random_folds(outline: _Outline, folds: int, group: str | None, seed: int) -> Array:
    """Return each row's fold. The column `group`, or else the log's groups, or else copies, stay together."""
    from sklearn.model_selection import GroupKFold, StratifiedKFold

    rows = outline.rows
    together = outline.hashes if outline.copied else None
    if group:
        together = np.unique(rows.text[group], return_inverse=True)[1]
    elif rows.group is not None:
        together = group_codes(rows.group)
    splitter = (
        StratifiedKFold(folds, shuffle=True, random_state=seed) if together is None else GroupKFold(folds)
    )
    fold = np.zeros(len(rows), int)
    # With too few rows or groups, all stay in one fold, which the caller refuses.
    with suppress(ValueError), warnings.catch_warnings(action="ignore", category=UserWarning):
        for number, (_, held_out) in enumerate(splitter.split(fold, rows.labels > 0, together)):
            fold[held_out] = number
    return fold


def _fit_all(log: Log, job: Job, threads: int) -> Model:
    backend = LocalBackend(threads)
    loaded = load_checked(log, job, backend)
    return fit(loaded, job, make_plan(loaded.facts(job), job), backend)


def _fit_fold(
    log: Log, job: Job, fold: Array, number: int, by_time: bool, threads: int
) -> tuple[Model, Array, Array]:
    """Return one fold's model, its `predict_members` for the rows of that fold, and those rows' weights."""
    learned = fold < number if by_time else fold != number
    try:
        model = _fit_all(replace(log, select=partial(chosen_rows, is_chosen=learned)), job, threads)
    except DataError as error:
        raise type(error)(f"fold {number}: {error}") from error
    tables, weights = [], []
    for rows in model.with_context(chosen_rows(log.rows(threads), fold == number)):
        tables.append(model.predict_members(rows))
        if model.delay and log.schema.as_of is not None:
            rows = model.delay.weighted(rows, log.schema.as_of, tables[-1][:, -1])
        weights.append(rows.weights)
    return model, np.concatenate(tables), np.concatenate(weights)

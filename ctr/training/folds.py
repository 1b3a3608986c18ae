"""K-fold training: out-of-fold predictions, and a model that averages the fold models."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import default_threads
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError
from ctr.model.model import Model, Summary
from ctr.model.spec import Spec
from ctr.readers import Data, Source
from ctr.schema import Schema
from ctr.training.holdout import score, stratified
from ctr.training.jobs import Jobs, LocalJobs
from ctr.training.schedule import as_spec, fit, open_log

_NO_FOLD = -1


@dataclass(frozen=True)
class FoldResult:
    """The model, and for each input row its fold and the probability from a model that never saw it.

    With folds by time, the earliest rows have no earlier model: their fold is -1 and their probability NaN.
    """

    model: Model
    fold: Array
    probability: Array
    echoed: Array | None = None

    def columns(self) -> list[Array]:
        """The out-of-fold file's columns, with None where there is no prediction."""
        scored = self.fold != _NO_FOLD
        own = [
            np.where(scored, column.astype(object), np.array(None))
            for column in (self.fold, self.probability)
        ]
        return own if self.echoed is None else [self.echoed, *own]


def train_folds(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    folds: int = 5,
    by: str = "label",
    id: str | None = None,
    threads: int | None = None,
    cluster: Jobs | None = None,
) -> FoldResult:
    """Train one model a fold, side by side. `by` is "label" (stratified), "time" or a column of groups.

    Folds by time never learn from the future, so their models are stale; the result's model is then one
    more, trained on all rows.
    """
    spec, threads = as_spec(spec, label), threads or default_threads()
    if folds < 2:
        raise SettingError(f"folds must be at least 2, not {folds}")
    source, schema = open_log(data, spec)
    by_time = by == "time" or by == schema.time
    if by_time and not schema.time:
        raise SettingError("folds by time need a time column; name it with --time")
    group = None if by_time or by in ("label", schema.label) else by
    keep = list(dict.fromkeys(filter(None, (group, id))))
    chunks = source.rows(schema, labelled=True, keep=keep, threads=threads)
    parts = [
        replace(rows, keys=np.empty((len(rows), 0)), numbers=np.empty((len(rows), 0)), items=None)
        for rows in chunks
    ]
    if not parts:
        raise DataError("there are no rows to train on")
    outline = Rows.concat(parts)
    fold = _assign(outline, folds, by_time, group, spec.seed)

    jobs = cluster or LocalJobs(threads)
    calls = [(source, schema, spec, fold, at, by_time) for at in range(folds)]
    models, members = [], np.full((len(fold), len(spec.members) + 1), np.nan)
    with progress.step("Training folds", folds) as advance:
        for at, (model, probabilities) in enumerate(jobs.run(_fit_fold, calls)):
            members[fold == at] = probabilities
            models += [] if by_time else [model]
            advance(1)
    if by_time:
        models = list(jobs.run(_fit_all, [(source, schema, spec)]))
    whole = Model(schema, [model.ensembles[0] for model in models], models[0].summary)
    scored, shares = np.flatnonzero(fold != _NO_FOLD), [*whole.stack_weights.values(), None]
    truth = (outline.labels[scored], outline.weights[scored])
    scores = tuple(
        score(*each, *truth) for each in zip((*spec.members, "stack"), shares, members[scored].T, strict=True)
    )
    positives = int(outline.labels.sum(dtype=int))
    whole.summary = Summary(len(fold), positives, len(scored), scores, whole.summary.coverage)
    return FoldResult(whole, fold, members[:, -1], outline.text[id] if id else None)


def _assign(rows: Rows, folds: int, by_time: bool, group: str | None, seed: int) -> Array:
    random = np.random.default_rng(seed)
    if by_time:
        assert rows.time is not None
        time = np.nan_to_num(rows.time, nan=-np.inf)
        # Rows of one instant stay together, so that a fold is strictly later than what it learns from.
        starts = np.sort(time)[np.arange(1, folds + 1) * len(time) // (folds + 1)]
        fold = np.searchsorted(starts, time, side="right") - 1
    elif group:
        from sklearn.model_selection import GroupKFold

        groups = np.unique(rows.text[group], return_inverse=True)[1]
        fold = np.zeros(len(rows), int)
        if groups.max() + 1 >= folds:
            for at, (_, held_out) in enumerate(GroupKFold(folds).split(groups, groups=groups)):
                fold[held_out] = at
    else:
        order = random.permutation(len(rows))
        fold = stratified(rows.labels[order], folds)[np.argsort(order)]
    if len(np.unique(fold)) < folds + by_time:
        kind = "distinct times" if by_time else f"values of {group!r}" if group else "rows"
        raise DataError(f"there are too few {kind} for {folds} folds")
    return fold


def _fit_all(source: Source, schema: Schema, spec: Spec, threads: int) -> Model:
    return fit(schema, spec, source.rows(schema, labelled=True, threads=threads), threads)


def _fit_fold(
    source: Source, schema: Schema, spec: Spec, fold: Array, at: int, by_time: bool, threads: int
) -> tuple[Model, Array]:
    """One fold's model, and its members' and its own probabilities for the rows that it has not seen."""

    def rows(chosen: Array) -> Iterator[Rows]:
        return _select(source.rows(schema, labelled=True, threads=threads), chosen)

    try:
        model = fit(schema, spec, rows(fold < at if by_time else fold != at), threads)
    except DataError as error:
        raise type(error)(f"fold {at}: {error}") from error
    return model, np.concatenate(list(map(model.predict_members, rows(fold == at))))


def _select(chunks: Iterable[Rows], chosen: Array) -> Iterator[Rows]:
    done = 0
    for rows in chunks:
        mine = np.flatnonzero(chosen[done : done + len(rows)])
        done += len(rows)
        if len(mine):
            yield rows.take(mine)
    if done != len(chosen):
        raise DataError("the data changed while the folds were trained")

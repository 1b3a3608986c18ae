"""K-fold training: out-of-fold predictions, and a model that averages the fold models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import default_threads
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError
from ctr.model.model import Model
from ctr.model.spec import Spec, as_spec
from ctr.readers import Data
from ctr.training.backend import Jobs, LocalBackend
from ctr.training.checks.copies import copied_classes, originals
from ctr.training.loading import Log, sample_rows
from ctr.training.split import stratified
from ctr.training.train import train_on
from ctr.training.validation import group_codes, with_scores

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
    log = Log.open(data, spec)
    schema = log.schema
    by_time = by == "time" or by == schema.time
    if by_time and not schema.time:
        raise SettingError("folds by time need a time column; name it with `columns.time`")
    group = None if by_time or by in ("label", schema.label) else by
    keep = list(dict.fromkeys(filter(None, (group, id))))
    chunks = log.source.rows(schema, labelled=True, grouped=True, keep=keep, threads=threads)
    outline, hashes, copied, fingerprint = _outline(chunks, spec)
    together = hashes if copied else None
    if group:
        together = outline.text[group]
    elif outline.group is not None:
        together = group_codes(outline.group)
    fold = _assign(outline, folds, by_time, together, spec.seed)
    grouped = group or schema.group
    if len(np.unique(fold)) < folds + by_time:
        kind = "distinct times" if by_time else f"values of {grouped!r}" if grouped else "rows"
        raise DataError(f"there are too few {kind} for {folds} folds")

    jobs = cluster or LocalBackend(threads)
    calls = [(log, spec, fold, at, by_time) for at in range(folds)]
    models: list[Model] = []
    probability = np.full(len(fold), np.nan)
    members: dict[str, Array] = defaultdict(partial(np.full, len(fold), np.nan))
    with progress.step("Training folds", folds) as advance:
        for at, (model, probabilities) in enumerate(jobs.run(_fit_fold, calls)):
            probability[fold == at] = probabilities[:, -1]
            for name, own in zip(model.stack_weights, probabilities.T, strict=False):
                members[name][fold == at] = own
            models += [] if by_time else [model]
            advance(1)
    if by_time:
        models = list(jobs.run(_fit_all, [(log, spec)]))
    counted = originals(hashes, outline.labels, copied) if copied else np.ones(len(fold), bool)
    how = "by time" if by_time else f"keeping each {grouped!r} whole" if grouped else "stratified by label"
    summary = replace(
        models[0].summary,
        rows=len(fold),
        positives=round((outline.labels * (outline.weights if schema.impressions else 1)).sum(dtype=float)),
        impressions=round(outline.weights.sum(dtype=float)) if schema.impressions else 0,
        copies=int(np.count_nonzero(~counted)),
        validation=f"out-of-fold predictions of {folds} models, {how}",
    )
    whole = Model(schema, [model.ensembles[0] for model in models], summary, fingerprint=fingerprint)
    scored = counted & (fold != _NO_FOLD)
    # A member that some fold has left out has no score.
    shares = {name: w for name, w in whole.stack_weights.items() if not np.isnan(members[name][scored]).any()}
    table = np.column_stack([*(members[name] for name in shares), probability])
    whole.summary = with_scores(summary, shares, table[scored], outline.where(scored))
    return FoldResult(whole, fold, probability, outline.text[id] if id else None)


def _outline(chunks: Iterable[Rows], spec: Spec) -> tuple[Rows, Array, tuple[int, ...], Fingerprint]:
    """All the rows without their features, their hashes, the labels that have copies, and a fingerprint."""
    parts, hashes, sample, fingerprint = [], [], list[Rows](), Fingerprint()
    for rows in chunks:
        fingerprint.add(rows)
        hashes.append(row_hashes(rows))
        if sum(map(len, sample)) < sample_rows(spec, rows):
            sample.append(replace(rows, text={}))
        parts.append(
            replace(rows, keys=rows.keys[:, :0].copy(), numbers=rows.numbers[:, :0].copy(), items=None)
        )
    if not parts:
        raise DataError("there are no rows to train on")
    outline, all_hashes = Rows.concat(parts), np.concatenate(hashes)
    copied = (
        () if spec.columns.impressions else copied_classes(all_hashes, outline.labels, Rows.concat(sample))
    )
    return outline, all_hashes, copied, fingerprint


def _assign(rows: Rows, folds: int, by_time: bool, together: Array | None, seed: int) -> Array:
    """Each row's fold. Unless folds are by time, rows with the same value of `together` share one."""
    random = np.random.default_rng(seed)
    if by_time:
        assert rows.time is not None
        time = np.nan_to_num(rows.time, nan=-np.inf)
        # Rows of one instant stay together, so that a fold is strictly later than what it learns from.
        starts = np.sort(time)[np.arange(1, folds + 1) * len(time) // (folds + 1)]
        fold = np.searchsorted(starts, time, side="right") - 1
    elif together is not None:
        from sklearn.model_selection import GroupKFold

        groups = np.unique(together, return_inverse=True)[1]
        fold = np.zeros(len(rows), int)
        if groups.max() + 1 >= folds:
            for at, (_, held_out) in enumerate(GroupKFold(folds).split(groups, groups=groups)):
                fold[held_out] = at
    else:
        order = random.permutation(len(rows))
        fold = stratified(rows.labels[order], folds)[np.argsort(order)]
    return fold


def _fit_all(log: Log, spec: Spec, threads: int) -> Model:
    return train_on(log, spec, LocalBackend(threads))


def _fit_fold(log: Log, spec: Spec, fold: Array, at: int, by_time: bool, threads: int) -> tuple[Model, Array]:
    """One fold's model, and its members' and its own probabilities for the rows that it has not seen."""
    try:
        model = _fit_all(
            replace(log, select=partial(_select, chosen=fold < at if by_time else fold != at)), spec, threads
        )
    except DataError as error:
        raise type(error)(f"fold {at}: {error}") from error
    return model, np.concatenate(list(map(model.predict_members, _select(log.rows(threads), fold == at))))


def _select(chunks: Iterable[Rows], chosen: Array) -> Iterator[Rows]:
    done = 0
    for rows in chunks:
        mine = np.flatnonzero(chosen[done : done + len(rows)])
        done += len(rows)
        if len(mine):
            yield rows.take(mine)
    if done != len(chosen):
        raise DataError("the data changed while the folds were trained")

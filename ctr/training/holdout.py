"""Held-out rows: how they are chosen, and what the stacker and the summary make of their scores."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.evaluation import metrics
from ctr.features import Encoded, Encoder
from ctr.members.inputs import with_leaves
from ctr.model.model import Coverage, Score
from ctr.model.spec import Spec
from ctr.model.stacker import Stacker, sigmoid
from ctr.schema import Schema
from ctr.training.fitting import Prepared, prepare

HELD_OUT_SHARE = 0.2
_MOST_FOLDS, _MOST_TIME_FOLDS = 5, 3
_TIME_SHARE = 0.15
_STACKER_FOLDS = 5
_LEAST_OF_A_CLASS = 5


@dataclass(frozen=True)
class Fold:
    """Rows to learn from, and rows that nothing fitted on those has seen."""

    head: Prepared
    tail_rows: Rows
    tail: Encoded


@dataclass(frozen=True)
class HeldOut:
    """The members' logits for rows that none of them had learned from, on the scale that they learn on."""

    logits: Array  # (rows, members)
    label: Array
    weight: Array
    coverage: tuple[Coverage, ...]


def splits(rows: Rows, timed: bool, folds: int) -> list[tuple[Rows, Rows]]:
    """Up to `folds` pairs of head and tail. With time, a tail is later than its head, the latest first."""
    size = len(rows)
    if timed:
        share = _TIME_SHARE if folds > 1 else HELD_OUT_SHARE
        cuts = [size - int(size * share * n) for n in range(min(folds, _MOST_TIME_FOLDS) + 1)]
        pairs = [(rows.span(0, cut), rows.span(cut, end)) for end, cut in pairwise(cuts)]
        # Members that have seen no click score nonsense, and the stacker would then trust none of them.
        if usable := [(head, tail) for head, tail in pairs if has_both_classes(head.labels)]:
            return usable
    fold = stratified(rows.labels, _MOST_FOLDS)
    chosen = [fold == n for n in range(min(folds, _MOST_FOLDS, size))]
    return [(rows.take(np.flatnonzero(~tail)), rows.take(np.flatnonzero(tail))) for tail in chosen]


def has_both_classes(label: Array) -> bool:
    """Whether there are at least a few rows of each."""
    return _LEAST_OF_A_CLASS <= int(np.count_nonzero(label)) <= len(label) - _LEAST_OF_A_CLASS


def stratified(label: Array, folds: int) -> Array:
    """Each row's fold: each class is dealt out in turn."""
    fold = np.empty(len(label), np.int32)
    fold[np.argsort(label, kind="stable")] = np.arange(len(label)) % folds
    return fold


def prepare_fold(schema: Schema, spec: Spec, head: Rows, tail: Rows, threads: int) -> Fold:
    prepared = prepare(schema, spec, head, threads)
    encoded = with_leaves(prepared.encoder.encode(tail), prepared.leaf_forest, spec)
    return Fold(prepared, tail, replace(encoded, weight=tail.weights))


def coverage(encoder: Encoder, rows: Rows, counted: bool = False) -> tuple[Coverage, ...]:
    found = encoder.coverage(rows, counted).items()
    return tuple(Coverage(name, unseen / len(rows), missing / len(rows)) for name, (unseen, missing) in found)


def blend(held_out: HeldOut, spec: Spec, base_logit: float) -> tuple[Stacker, tuple[Score, ...]]:
    """The stacker, and the scores of each member and the stack, all on the true scale.

    The stack's own score comes from stackers that were fitted without the rows that they score.
    """
    shift = math.log(spec.negative_rate)
    logits, label, base = held_out.logits + shift, held_out.label, base_logit + shift
    weight = np.where(label > 0, 1, 1 / spec.negative_rate) * held_out.weight
    stacker = Stacker.fit(logits, label, weight, base)
    stacked, fold = np.empty(len(label)), stratified(label, _STACKER_FOLDS)
    for out in (fold == n for n in range(_STACKER_FOLDS)):
        others = Stacker.fit(logits[~out], label[~out], weight[~out], base, start=stacker)
        stacked[out] = others.predict(logits[out])

    shares = [*stacker.weights.tolist(), None]
    scored = zip((*spec.members, "stack"), shares, map(sigmoid, (*logits.T, stacked)), strict=True)
    return stacker, tuple(score(*each, label, weight) for each in scored)


def score(name: str, share: float | None, probability: Array, label: Array, weight: Array) -> Score:
    rows = (label, probability, weight)
    figures = (metrics.normalized_entropy(*rows), metrics.auc(*rows), metrics.calibration(*rows))
    entropy, auc, calibration = (figure if math.isfinite(figure) else None for figure in figures)
    return Score(name, metrics.log_loss(*rows), entropy, auc, calibration, share)

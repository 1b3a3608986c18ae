"""One round: every lesson starts from the same ensemble, and their changes are merged into the next.

A lesson reads the history as the earlier rounds left it, so no row meets its own label. No function
here changes its arguments, which other tasks are using and Dask may need again.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ctr.cluster.spool import Spool, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.features import Encoded, Encoder, Mode
from ctr.features.merging import HistoryChange, add_history
from ctr.members.mixing import Change, Mixer
from ctr.model.ensemble import Ensemble
from ctr.training.streamed import in_pieces, learn_pass

Changes = dict[str, Change]
"""By the name of the learner, and under `HISTORY` by the group of ids."""

HISTORY = "history"


def run_round(
    cluster: Cluster, ensemble: Future, lessons: Sequence[Future], mixers: dict[str, Mixer], epoch: int
) -> Future:
    """The ensemble after these lessons."""
    starts = zip(cluster.relayed(ensemble), lessons, strict=False)
    changes = cluster.each(study, ((start, lesson, mixers, epoch) for start, lesson in starts))
    return cluster.submit(merged, ensemble, cluster.reduce(total, changes), mixers)


def study(ensemble: Ensemble, lesson: Spool, mixers: dict[str, Mixer], epoch: int) -> Changes:
    """What a lesson adds to the history, and to the learners that have this many epochs."""
    rows = load(lesson)
    changes = {HISTORY: _history(ensemble.encoder, rows)} if ensemble.encoder.has_history else {}
    due = {name: each for name, each in ensemble.learners.items() if each.settings.epochs >= epoch}
    if due:
        own = copy.copy(ensemble)
        own.learners = {name: mixers[name].copy(learner) for name, learner in due.items()}
        learn_pass(own, looked_up(ensemble, rows), epoch, threads=1)
        changes |= {name: mixers[name].change(learner, own.learners[name]) for name, learner in due.items()}
    return changes


def total(*changes: Changes) -> Changes:
    """The sum of the changes of one round."""
    return {
        owner: {part: _sum([each[owner][part] for each in changes]) for part in parts}
        for owner, parts in changes[0].items()
    }


def merged(ensemble: Ensemble, changes: Changes, mixers: dict[str, Mixer]) -> Ensemble:
    after = with_own_history(ensemble)
    for group, change in changes.get(HISTORY, {}).items():
        add_history(after.encoder.tables[group], *change)
    after.learners = {
        name: mixers[name].mixed(learner, changes[name]) if name in changes else learner
        for name, learner in ensemble.learners.items()
    }
    return after


def with_own_history(ensemble: Ensemble) -> Ensemble:
    """A copy that shares everything but the history."""
    twin = copy.copy(ensemble)
    twin.encoder = copy.deepcopy(ensemble.encoder) if ensemble.encoder.has_history else ensemble.encoder
    return twin


def without_history(ensemble: Ensemble) -> Ensemble:
    """The ensemble to start another pass from."""
    twin = with_own_history(ensemble)
    twin.encoder.forget_labels()
    return twin


def looked_up(ensemble: Ensemble, rows: Rows) -> Iterator[Encoded]:
    """Counted rows, encoded in pieces. With a weight of 0 they leave the history as it is."""
    for piece in in_pieces(rows):
        encoded = ensemble.encode(replace(piece, weight=np.zeros(len(piece), NUMBER)), Mode.COUNTED)
        yield replace(encoded, weight=piece.weights)


def _history(encoder: Encoder, rows: Rows) -> Change:
    changes = {group: HistoryChange(table) for group, table in encoder.tables.items()}
    for piece in in_pieces(rows):
        for group, ids in encoder.ids(piece).items():
            changes[group].add(ids, piece.labels, piece.weights)
    return {group: change.sparse() for group, change in changes.items()}


def _sum(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Sparse rows, added up."""
    met = np.zeros(max(own.max(initial=0) for own, _ in parts) + 1, bool)
    for own, _ in parts:
        met[own] = True
    index = np.flatnonzero(met)
    sums = np.zeros((len(index), parts[0][1].shape[1]), NUMBER)
    for own, values in parts:
        sums[np.searchsorted(index, own)] += values
    return index, sums

"""One round: every shard starts from the same ensemble, and their changes are merged into the next.

A shard's rows meet the encoder as the earlier rounds left it, so none meets its own label. No function here
changes its arguments, which other tasks are using and Dask may need again.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ctr._core.state import State
from ctr.cluster.piles import WorkerSpill, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import Rows
from ctr.features import Encoded, Encoder
from ctr.members.inputs import batches_of
from ctr.members.mixing import Change, Mixing, sum_changes
from ctr.model.ensemble import Ensemble
from ctr.training.epochs import fit_epoch
from ctr.training.rehearsal import in_pieces


@dataclass(frozen=True)
class Update:
    """What some shards add to the encoder and to each member. Either may be nothing."""

    encoder: State
    members: dict[str, Change]


def run_round(
    cluster: Cluster, ensemble: Future, examples: Sequence[Future], log: Sequence[Future],
    mixings: dict[str, Mixing], counted: bool,
) -> Future:  # fmt: skip
    """The ensemble once the members in `mixings` have learned `examples`, and its encoder holds `log`."""
    if not (examples or log):
        return ensemble
    starts = zip(cluster.relayed(ensemble), zip_longest(examples, log), strict=False)
    updates = cluster.each(local_update, ((start, *shards, mixings, counted) for start, shards in starts))
    after = cluster.submit(merged, ensemble, cluster.reduce(total, updates, ensemble), mixings, counted)
    # Holding the round's start until it has ended lets Dask resume from there.
    cluster.wait([ensemble, after])
    return after


def local_update(
    ensemble: Ensemble, examples: WorkerSpill | None, log: WorkerSpill | None, mixings: dict[str, Mixing],
    counted: bool,
) -> Update:  # fmt: skip
    members = {}
    if examples and mixings:
        copies = {name: ensemble.members[name].local_copy(mixing) for name, mixing in mixings.items()}
        inputs = {name: ensemble.inputs[name] for name in copies}
        pieces = transformed(ensemble.encoder, load(examples), counted)
        fit_epoch(copies, (batches_of(inputs, ensemble.with_leaves(piece)) for piece in pieces))
        members = {name: ensemble.members[name].change(own, mixings[name]) for name, own in copies.items()}
    # Once rows are counted, all that they add is labels, which reach only the matrix.
    adds = log and (ensemble.encoder.features or not counted)
    return Update(statistics_of(ensemble.encoder, log) if log and adds else {}, members)


def statistics_of(encoder: Encoder, *shards: WorkerSpill) -> State:
    """What these rows add to the encoder."""
    blank = encoder.blank()
    for rows in (rows for shard in shards for rows in shard):
        for piece in in_pieces(rows):
            blank.update(piece)
    return blank.state()


def sum_statistics(encoder: Encoder, *states: State) -> State:
    blank = encoder.blank()
    for state in states:
        blank.merge(state)
    return blank.state()


def total(ensemble: Ensemble, *updates: Update) -> Update:
    states, changes = (
        [each.encoder for each in updates if each.encoder],
        [u.members for u in updates if u.members],
    )
    members = {name: sum_changes([each[name] for each in changes]) for name in (changes or [{}])[0]}
    return Update(sum_statistics(ensemble.encoder, *states) if states else {}, members)


def merged(ensemble: Ensemble, update: Update, mixings: dict[str, Mixing], counted: bool) -> Ensemble:
    after = copy.copy(ensemble)
    if update.encoder:
        after.encoder = ensemble.encoder.copy()
        after.encoder.merge(update.encoder, counted)
    changed = update.members.items()
    after.members = ensemble.members | {n: ensemble.members[n].merged(own, mixings[n]) for n, own in changed}
    return after


def transformed(encoder: Encoder, rows: Rows, counted: bool) -> Iterator[Encoded]:
    return (encoder.transform(piece, counted) for piece in in_pieces(rows))

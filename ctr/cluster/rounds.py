"""One round: every shard starts from the same ensemble, and their changes are merged into the next.

A shard's rows meet the encoder as the earlier rounds left it, so none meets its own label. No function here
changes its arguments, which other tasks are using and Dask may need again.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ctr._core.state import State
from ctr.cluster.piles import WorkerSpill, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import Rows
from ctr.features import Encoded, Encoder
from ctr.members import Member, Mergeable
from ctr.members.inputs import batches_of
from ctr.members.mixing import Change, Mixing, apply_mean_change, mean_change, sum_changes
from ctr.model.ensemble import Ensemble
from ctr.training.epochs import fit_epoch
from ctr.training.schedule import in_pieces


@dataclass(frozen=True)
class Update:
    """What some shards add to the encoder and to each member. Either may be nothing."""

    encoder: State
    members: dict[str, Change]


def run_round(
    cluster: Cluster, ensemble: Future, examples: Sequence[Future], log: Sequence[Future],
    mixings: dict[str, Mixing], counted: bool,
) -> Future:  # fmt: skip
    """Return the ensemble after the members in `mixings` have learned `examples`, and its encoder `log`."""
    if not (examples or log):
        return ensemble
    starts = zip(cluster.relayed(ensemble), zip_longest(examples, log), strict=False)
    updates = cluster.submit_each(
        local_update, ((start, *shards, mixings, counted) for start, shards in starts)
    )
    after = cluster.submit(merged, ensemble, cluster.reduce(total, updates, ensemble), mixings, counted)
    # Holding the round's start until it has ended lets Dask resume from there.
    cluster.wait([ensemble, after])
    return after


def local_update(
    ensemble: Ensemble, examples: WorkerSpill | None, log: WorkerSpill | None, mixings: dict[str, Mixing],
    counted: bool,
) -> Update:  # fmt: skip
    """Return what the members learn from one shard of `examples`, and the encoder from one of `log`."""
    members = {}
    if examples and mixings:
        copies = {name: _local_copy(ensemble.members[name], mixing) for name, mixing in mixings.items()}
        inputs = {name: ensemble.inputs[name] for name in copies}
        pieces = transformed(ensemble.encoder, load(examples), counted)
        fit_epoch(copies, (batches_of(inputs, ensemble.with_leaves(piece)) for piece in pieces))
        members = {name: _change(ensemble.members[name], copies[name], mixings[name]) for name in copies}
    # Once rows are counted, all that they add is labels, which reach only the matrix.
    adds = log and (ensemble.encoder.features or not counted)
    return Update(statistics_of(ensemble.encoder, log) if log and adds else {}, members)


def statistics_of(encoder: Encoder, *shards: WorkerSpill) -> State:
    """Return what the rows of these shards add to the encoder."""
    blank = encoder.blank()
    for rows in (rows for shard in shards for rows in shard):
        for piece in in_pieces(rows):
            blank.update(piece)
    return blank.state()


def sum_statistics(encoder: Encoder, *states: State) -> State:
    """Add up several results of `statistics_of`."""
    blank = encoder.blank()
    for state in states:
        blank.merge(state)
    return blank.state()


def total(ensemble: Ensemble, *updates: Update) -> Update:
    """Add up the updates of several shards."""
    states = [update.encoder for update in updates if update.encoder]
    changes = [update.members for update in updates if update.members]
    members = (
        {name: sum_changes([change[name] for change in changes]) for name in changes[0]} if changes else {}
    )
    return Update(sum_statistics(ensemble.encoder, *states) if states else {}, members)


def merged(ensemble: Ensemble, update: Update, mixings: dict[str, Mixing], counted: bool) -> Ensemble:
    """Return a new ensemble: this one after the total update of a round."""
    after = copy.copy(ensemble)
    if update.encoder:
        after.encoder = ensemble.encoder.copy()
        after.encoder.merge(update.encoder, counted)
    after.members = ensemble.members | {
        name: _merged(ensemble.members[name], change, mixings[name])
        for name, change in update.members.items()
    }
    return after


def transformed(encoder: Encoder, rows: Rows, counted: bool) -> Iterator[Encoded]:
    """Yield the rows' features in pieces, without updating the encoder."""
    return (encoder.transform(piece, counted) for piece in in_pieces(rows))


# A member that is not `Mergeable` has its copies' arrays averaged.


def _local_copy(member: Member, mixing: Mixing) -> Member:
    return member.local_copy(mixing) if isinstance(member, Mergeable) else member.copy()


def _change(member: Member, learned: Any, mixing: Mixing) -> Change:
    if isinstance(member, Mergeable):
        return member.change(learned, mixing)
    return mean_change(member.state(), learned.state())


def _merged(member: Member, change: Change, mixing: Mixing) -> Member:
    if isinstance(member, Mergeable):
        return member.merged(change, mixing)
    after = member.copy()
    apply_mean_change(after.state(), change)
    return after

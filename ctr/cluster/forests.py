"""Grows the trees on rows drawn from every shard."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ctr._core import progress
from ctr.cluster.rounds import looked_up, run_round
from ctr.cluster.shuffle import Shuffled
from ctr.cluster.spool import Spool, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import Rows
from ctr.features import Encoded, Encoder, Mode
from ctr.members.trees import Forest
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.encoding import encode_out_of_fold
from ctr.training.fitting import Prepared, fit_members, grow_member
from ctr.training.streamed import grow_forests, most_tree_rows


def draw_examples(cluster: Cluster, spec: Spec, encoder: Future, rows: Shuffled) -> Future:
    """Build the history, and encode an even sample of the later rounds, whose history is not thin."""
    ensemble = cluster.submit(Ensemble, _trees_only(spec), encoder, {})
    wanted = cluster.result(cluster.submit(most_tree_rows, encoder, spec), "Building history")
    rounds = len(rows.rounds)
    round_rows = max(rows.head_rows / max(rounds, 1), 1)
    # The first round has no history at all.
    first = min(max(int(rounds - wanted / round_rows), 1), rounds // 2)
    share = min(wanted / round_rows / (rounds - first), 1)
    drawn = []
    with progress.step("Building history", rounds) as advance:
        for at, lessons in enumerate(rows.rounds):
            own = cluster.each(_draw, ((ensemble, lesson, share) for lesson in lessons if at >= first))
            start, ensemble = ensemble, run_round(cluster, ensemble, lessons, {}, 1)
            cluster.wait([start, ensemble, *own])
            drawn += own
            advance(1)
    return cluster.submit(_joined, *drawn)


def grow_leaves(spec: Spec, examples: Encoded, threads: int) -> dict[str, Forest]:
    return {"leaves": grow_member("leaves", spec, examples, threads)} if spec.uses_leaves else {}


def grow_members(spec: Spec, examples: Encoded, stop_early: bool, threads: int) -> dict[str, Forest]:
    return grow_forests(_trees_only(spec), examples, stop_early, threads)[1]


def regrow(spec: Spec, encoder: Encoder, rows: Rows, threads: int) -> dict[str, Forest]:
    """The tree members as one machine grows them, for rows that are too few to leave any out."""
    encoder = copy.deepcopy(encoder)
    encoder.forget_labels()
    timed = encoder.schema.time
    encoded = encoder.encode(rows, Mode.COUNTED) if timed else encode_out_of_fold(encoder, rows, spec.seed)
    return fit_members(Prepared(spec, rows, encoder, encoded, None), _trees_only(spec), threads).forests


def _trees_only(spec: Spec) -> Spec:
    return replace(spec, members=spec.tree_members)  # type: ignore[arg-type]


def _draw(ensemble: Ensemble, lesson: Spool, share: float) -> Encoded:
    rows = load(lesson)
    chosen = np.linspace(0, len(rows) - 1, max(round(share * len(rows)), 1)).round().astype(np.int64)
    return _joined(*looked_up(ensemble, rows.take(chosen)))


def _joined(*parts: Encoded) -> Encoded:
    names = ("matrix", "label", "weight")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], blocks={}, **arrays)

"""The order of training on a cluster. The client only plans; rows and tables stay on the workers.

The search and the tree members are the long tasks that cannot be split. Each gets a worker, while the
others count, build the history and teach the learners.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ctr._core import progress
from ctr.cluster import forests
from ctr.cluster.rounds import looked_up, run_round, without_history
from ctr.cluster.shuffle import Shuffled, shuffle
from ctr.cluster.spool import Spool
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.features import Encoder
from ctr.features.merging import merge_counts
from ctr.members.mixing import Mixer
from ctr.members.trees import Forest
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.readers import Data
from ctr.schema import Schema
from ctr.training.encoding import assign_slots, count_ids, plan_encoder
from ctr.training.fitting import with_crosses
from ctr.training.leaks import check_leaks
from ctr.training.schedule import as_spec, finish, fit_in_memory, open_log, settle_on_all, settle_on_sample
from ctr.training.streamed import learn_tail, scaled_up
from ctr.training.tally import Tally

USUAL_SHARDS, MOST_SHARDS = 8, 1024
# With this many times the sample's rows, the search says too little about tree size to wait for it.
_GROWTH_BEYOND_SEARCH = 4
_LEAST_ROWS_TO_SHARD = 30_000  # on fewer, mixing costs accuracy and saves no time
_log = logging.getLogger("ctr")


def train(
    cluster: Cluster,
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    shards: int | None = None,
) -> Model:
    """Like `ctr.train`. `shards` copies of each learner work at once: by default 8, or one a thread."""
    spec, asked = as_spec(spec, label), shards
    shards = max(USUAL_SHARDS, cluster.threads) if asked is None else asked
    if not 1 <= shards <= MOST_SHARDS:
        raise SettingError(f"shards must be from 1 to {MOST_SHARDS}, not {shards}")
    if spec.lock_free:
        raise SettingError("lock_free does not apply on a cluster, where each shard has its own learners")
    source, schema = open_log(data, spec)
    rows = shuffle(cluster, source, schema, spec, shards)
    cluster.result(cluster.submit(check_leaks, schema, spec.columns, rows.sample), "Checking columns")
    if asked is None and rows.sampled_share == 1 and rows.tally.kept_rows < _LEAST_ROWS_TO_SHARD:
        _log.info(f"{rows.tally.kept_rows:,} rows are too few to share out, so one worker trains on them.")
        return cluster.result(
            cluster.at_length(_fit_alone, schema, spec, rows.sample, rows.tally), "Training"
        )
    _log.info(f"Dealt {rows.tally.kept_rows:,} rows to {shards} shards, in {len(rows.rounds)} rounds a pass.")

    search = cluster.at_length(_settle, schema, spec, rows.sample, rows.tally.kept_rows)
    crossed, encoder = _fit_encoder(cluster, schema, spec, rows)
    leaves = members = cluster.share({})
    sized = spec
    if spec.tree_members:
        growth = 1 / rows.sampled_share
        examples = forests.draw_examples(cluster, crossed, encoder, rows)
        large = growth >= _GROWTH_BEYOND_SEARCH
        sized = scaled_up(spec, spec, growth) if large else cluster.result(search, "Tuning members")
        leaves = cluster.at_length(forests.grow_leaves, sized, examples)
        cluster.wait([leaves], "Growing trees")
        stop_early = growth > 1 and spec.is_open("gbdt.trees")
        members = cluster.at_length(forests.grow_members, sized, examples, stop_early)
        del examples
    settled = replace(cluster.result(search, "Tuning members"), features=crossed.features, gbdt=sized.gbdt)
    ensemble = _learn(cluster, settled, cluster.submit(Ensemble, settled, encoder, leaves), rows, shards)
    cluster.wait([members], "Growing trees")
    whole = rows.sample if rows.sampled_share == 1 else None
    return cluster.result(
        cluster.at_length(_finish, ensemble, members, rows.tail, whole, rows.tally), "Stacking"
    )


def _fit_alone(schema: Schema, spec: Spec, rows: Rows, tally: Tally, threads: int) -> Model:
    return finish(schema, *fit_in_memory(schema, spec, rows, threads), tally)


def _settle(schema: Schema, spec: Spec, sample: Rows, rows: int, threads: int) -> Spec:
    if len(sample) < rows:
        return settle_on_sample(schema, spec, sample, rows, threads)
    return settle_on_all(schema, spec, sample, threads)[0] if spec.search else spec


def _fit_encoder(cluster: Cluster, schema: Schema, spec: Spec, rows: Shuffled) -> tuple[Spec, Future]:
    """The spec with its crosses, and an encoder that has counted every row."""
    spec = cluster.result(cluster.submit(with_crosses, schema, spec, rows.sample), "Choosing crosses")
    empty = cluster.submit(
        plan_encoder, schema, spec, rows.sample, rows.tally.kept_rows, rows.tally.base_rate
    )
    counts = cluster.each(_count, ((empty, *filter(None, own)) for own in zip_longest(*rows.rounds)))
    encoder = cluster.submit(_with_slots, cluster.reduce(_merge, counts), spec, rows.tail)
    del counts
    cluster.wait([encoder], "Counting ids")
    return spec, encoder


def _count(empty: Encoder, *lessons: Spool) -> Encoder:
    encoder = copy.deepcopy(empty)
    count_ids(encoder, chain(*lessons), threads=1)
    return encoder


def _merge(first: Encoder, *others: Encoder) -> Encoder:
    encoder = copy.deepcopy(first)
    for other in others:
        for group, table in encoder.tables.items():
            merge_counts(table, other.tables[group])
    return encoder


def _with_slots(counted: Encoder, spec: Spec, tail: Rows) -> Encoder:
    encoder = copy.deepcopy(counted)
    count_ids(encoder, [tail], threads=1)
    assign_slots(encoder, spec)
    return encoder


def _learn(cluster: Cluster, spec: Spec, ensemble: Future, rows: Shuffled, shards: int) -> Future:
    mixers = cluster.result(cluster.submit(_mixers, ensemble, rows.sample, shards), "Making tables")
    passes = max((settings.epochs for settings in spec.learners.values()), default=1)
    for epoch in range(1, passes + 1):
        ensemble = cluster.submit(without_history, ensemble) if epoch > 1 else ensemble
        with progress.step(f"Learning, pass {epoch} of {passes}", len(rows.rounds)) as advance:
            for lessons in rows.rounds:
                # Holding the round's start until the next has ended lets Dask resume from there.
                start, ensemble = ensemble, run_round(cluster, ensemble, lessons, mixers, epoch)
                cluster.wait([start, ensemble])
                advance(1)
    return ensemble


def _mixers(ensemble: Ensemble, sample: Rows, shards: int) -> dict[str, Mixer]:
    encoded = next(looked_up(ensemble, sample.take(np.arange(0, len(sample), len(sample) // 1000 + 1))))
    return {name: Mixer.fitting(feed.batch(encoded), shards) for name, feed in ensemble.feeds.items()}


def _finish(
    mixed: Ensemble, members: dict[str, Forest], tail: Rows, whole: Rows | None, tally: Tally, threads: int
) -> Model:
    """`whole` is all the rows, if they are few."""
    ensemble = copy.copy(mixed)
    ensemble.forests = mixed.forests | members
    if "gbdt" in members and whole is None:
        ensemble.spec = ensemble.spec.settled({"gbdt.trees": len(members["gbdt"])})
    ensemble = ensemble.copy()
    held_out = learn_tail(ensemble, tail, threads)
    if members and whole:
        ensemble.forests |= forests.regrow(mixed.spec, ensemble.encoder, whole, threads)
    return finish(ensemble.encoder.schema, ensemble, held_out, tally)

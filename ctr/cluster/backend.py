"""Training's backend on Dask. The client plans and holds a sample; rows and tables stay on the workers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.state import State
from ctr.cluster import loading
from ctr.cluster.piles import WorkerSpill, load
from ctr.cluster.rounds import run_round, statistics_of, sum_statistics, transformed
from ctr.cluster.shuffle import ShardedDataset
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.base import Dataset, thinned
from ctr.dataset.rows import Rows
from ctr.features import Encoded, Encoder
from ctr.members.mixing import Mixing
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.backend import Passes
from ctr.training.examples import Examples, most_examples
from ctr.training.loading import Loaded, Log
from ctr.training.rehearsal import Rehearsal

_MIXING_ROWS = 1000


@dataclass(frozen=True)
class DaskBackend:
    """A `Backend` whose handles are futures. `shards` copies of a member learn at once."""

    cluster: Cluster
    shards: int

    def load(self, log: Log, spec: Spec) -> Loaded:
        return loading.load(self.cluster, log, spec, self.shards)

    def share(self, value: Any) -> Future:
        return None if value is None else self.cluster.share(value)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.cluster.submit(function, *self.cluster.once_ready(arguments))

    def call_threaded(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.cluster.at_length(function, *self.cluster.once_ready(arguments))

    def modify(self, function: Callable[..., Any], value: Future, *arguments: Any) -> Future:
        return self.call(_on_a_copy, function, value, *arguments)

    def result(self, handle: Future, step: str) -> Any:
        return self.cluster.result(handle, step)

    def count(self, encoder: Future, data: Dataset) -> Future:
        cluster = self.cluster
        counts = cluster.each(statistics_of, ((encoder, *shards) for shards in _sharded(data).by_shard()))
        counted = cluster.submit(_with_statistics, encoder, cluster.reduce(sum_statistics, counts, encoder))
        del counts
        cluster.wait([counted], "Counting ids")
        return counted

    def draw_examples(self, encoder: Future, rehearsal: Rehearsal, spec: Spec, valid: Future) -> Future:
        """An even sample of the later rounds, whose statistics are not thin."""
        cluster, examples = self.cluster, _sharded(rehearsal.examples or rehearsal.log)
        wanted = self.result(self.call(most_examples, encoder, spec), "Encoding rows for the trees")
        from_here = np.cumsum(examples.sizes[::-1])[::-1]
        # The first round has no statistics at all.
        first = min(max(int(np.count_nonzero(from_here >= wanted)) - 1, 1), len(from_here) // 2)
        first = first if from_here[first] else 0
        share = min(wanted / from_here[first], 1)
        ensemble, drawn = (
            self.call(_restarted, self.call(Ensemble, spec, encoder, None), rehearsal.counted),
            [],
        )
        for at, (own, log) in enumerate(_rounds("Encoding rows for the trees", rehearsal)):
            calls = ((ensemble, shard, share, rehearsal.counted) for shard in own if at >= first)
            drawn += cluster.each(_draw, calls)
            ensemble = run_round(cluster, ensemble, [], log, {}, rehearsal.counted)
            cluster.wait(drawn)
        return self.call(_examples, ensemble, valid, *drawn)

    def passes(self, rehearsal: Rehearsal, is_repeated: bool) -> Passes:
        return partial(self._pass, rehearsal)

    def _pass(self, rehearsal: Rehearsal, ensemble: Future, members: tuple[str, ...], step: str) -> Future:
        sample = thinned(rehearsal.log.sample, _MIXING_ROWS / len(rehearsal.log.sample))
        mixings = self.result(self.call(_mixings, ensemble, members, sample, self.shards), "Making tables")
        if not rehearsal.resumes:
            ensemble = self.call(_restarted, ensemble, rehearsal.counted)
        for examples, log in _rounds(step, rehearsal):
            ensemble = run_round(self.cluster, ensemble, examples, log, mixings, rehearsal.counted)
        return ensemble


def _sharded(data: Dataset) -> ShardedDataset:
    assert isinstance(data, ShardedDataset)
    return data


def _rounds(step: str, rehearsal: Rehearsal) -> Iterator[tuple[list[Future], list[Future]]]:
    """For each round: the shards that are transformed, and those that the encoder then takes in."""
    log = _sharded(rehearsal.log).rounds
    with progress.step(step, len(log)) as advance:
        for shards in zip(_sharded(rehearsal.examples or rehearsal.log).rounds, log, strict=True):
            yield shards
            advance(1)


def _on_a_copy(function: Callable[..., Any], value: Any, *arguments: Any) -> Any:
    return function(copy.deepcopy(value), *arguments)


def _with_statistics(encoder: Encoder, statistics: State) -> Encoder:
    encoder = encoder.copy()
    encoder.merge(statistics)
    return encoder


def _restarted(ensemble: Ensemble, counted: bool) -> Ensemble:
    """The ensemble to make a pass from, with its encoder reset."""
    restarted = copy.copy(ensemble)
    restarted.encoder = ensemble.encoder.copy()
    restarted.encoder.reset(counted)
    return restarted


def _draw(ensemble: Ensemble, shard: WorkerSpill, share: float, counted: bool) -> Encoded:
    pieces = transformed(ensemble.encoder, thinned(load(shard), share), counted)
    return Encoded.concat([Encoded({}, piece.matrix, piece.label, piece.weight) for piece in pieces])


def _examples(ensemble: Ensemble, valid: Rows | None, *drawn: Encoded) -> Examples:
    return Examples.of(Encoded.concat(drawn), ensemble.encoder, valid)


def _mixings(ensemble: Ensemble, members: tuple[str, ...], sample: Rows, shards: int) -> dict[str, Mixing]:
    encoded = ensemble.transform(sample)
    return {name: Mixing.fitting(ensemble.inputs[name].batch(encoded), shards) for name in members}

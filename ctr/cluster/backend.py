"""Training's backend on Dask. The client plans and holds a sample; rows and tables stay on the workers."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.state import State
from ctr._core.threads import default_threads
from ctr.cluster import loading
from ctr.cluster.piles import WorkerSpill, load
from ctr.cluster.rounds import run_round, statistics_of, sum_statistics, transformed
from ctr.cluster.shuffle import ShardedDataset
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.base import Dataset, evenly_spaced_sample
from ctr.dataset.rows import Rows
from ctr.features import Encoded, Encoder
from ctr.members import Member
from ctr.members.mixing import Mixing
from ctr.model.ensemble import Ensemble
from ctr.model.settings import Settings
from ctr.training import encoding
from ctr.training.backend import Result, Trainer
from ctr.training.data.loading import Loaded, Log
from ctr.training.data.profile import Profile
from ctr.training.examples import Examples, StoppingRows, fit_batch_members, grow_leaves, most_examples
from ctr.training.job import Job
from ctr.training.schedule import EncodingSchedule

_MIXING_ROWS = 1000  # enough to tell how many tokens a row has


@dataclass(frozen=True)
class DaskBackend:
    """A `Backend` on which `shards` copies of each online member learn at once."""

    cluster: Cluster
    shards: int
    limits: loading.RoundLimits = field(default_factory=loading.RoundLimits)
    threads: int = field(default_factory=default_threads)

    def load(self, log: Log, job: Job) -> Loaded:
        return loading.load(self.cluster, log, job, self.shards, self.limits)

    def start(self, step: str, task: Callable[[int], Result]) -> Callable[[], Result]:
        cluster = self.cluster
        future = cluster.submit_long(_call, *cluster.wait_for_arguments([cluster.share(task)]))
        return partial(cluster.result, future, step)

    def count_ids(self, schedule: EncodingSchedule, settings: Settings, growth: float) -> Trainer:
        return _DaskTrainer(self.cluster, self.shards, schedule, settings, growth)


class _DaskTrainer:
    """A `Trainer` whose encoder, examples and ensemble are futures.

    It encodes the trees' rows as soon as it has counted the ids, while one worker may still be searching.
    """

    def __init__(
        self, cluster: Cluster, shards: int, schedule: EncodingSchedule, settings: Settings, growth: float
    ) -> None:
        self.cluster = cluster
        self.shards = shards
        self.profile = schedule.profile
        self.growth = growth
        rows = _sharded(schedule.log)
        sample = cluster.share(rows.sample)
        empty = self._submit(encoding.empty_encoder, self.profile, settings, sample, rows.size, growth)
        counts = cluster.submit_each(statistics_of, ((empty, *spills) for spills in rows.by_shard()))
        self.encoder = cluster.submit(
            _counted, empty, cluster.reduce(sum_statistics, counts, empty), self.profile
        )
        del counts  # so that the workers free each as soon as it has been summed
        cluster.wait([self.encoder], "Counting ids")
        self.examples = self._draw_examples(schedule, settings) if settings.uses_matrix else None

    def make_tables(self, settings: Settings) -> None:
        encoder = self._submit(_with_slots, self.encoder, self.profile, settings, self.growth)
        leaves = self.cluster.submit_long(
            grow_leaves, settings, *self.cluster.wait_for_arguments([self.examples])
        )
        self.ensemble = self._submit(Ensemble, settings, encoder, leaves)
        self.encoder = None

    def set_members(
        self, settings: Settings, untrained: Sequence[str] = (), fitted: Mapping[str, Member] | None = None
    ) -> None:
        self.ensemble = self._submit(Ensemble.with_members, self.ensemble, settings, tuple(untrained), fitted)

    def learn(
        self, schedule: EncodingSchedule, members: Sequence[str], step: str, will_repeat: bool = False
    ) -> None:
        sample = evenly_spaced_sample(schedule.log.sample, _MIXING_ROWS / len(schedule.log.sample))
        mixings = self.read(
            "Making tables", partial(_mixings, members=members, sample=sample, shards=self.shards)
        )
        if schedule.resets:
            self.ensemble = self._submit(_restarted, self.ensemble, schedule.counted)
        for examples, log in _rounds(step, schedule):
            self.ensemble = run_round(self.cluster, self.ensemble, examples, log, mixings, schedule.counted)

    def fit_batch_members(
        self, settings: Settings, stopping: StoppingRows | None = None
    ) -> dict[str, Member]:
        if not settings.batch_members:
            return {}
        arguments = self.cluster.wait_for_arguments(
            [self.ensemble, settings, self.examples, self.cluster.share(stopping)]
        )
        self.examples = None
        return self.cluster.result(self.cluster.submit_long(fit_batch_members, *arguments), "Growing trees")

    def read(self, step: str, function: Callable[[Ensemble], Result]) -> Result:
        return self.cluster.result(self._submit(function, self.ensemble), step)

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.cluster.submit(function, *self.cluster.wait_for_arguments(arguments))

    def _draw_examples(self, schedule: EncodingSchedule, settings: Settings) -> Future:
        """Draw an even sample of the later rounds, whose statistics are not thin."""
        step = "Encoding rows for the trees"
        wanted = self.cluster.result(self._submit(most_examples, self.encoder, settings), step)
        rows_from = np.cumsum(_sharded(schedule.examples).sizes[::-1])[::-1]  # for each round, from it on
        # The first round has no statistics at all, so it is used only if the others have no rows.
        first = min(max(int(np.count_nonzero(rows_from >= wanted)) - 1, 1), len(rows_from) // 2)
        first = first if rows_from[first] else 0
        share = min(wanted / rows_from[first], 1)
        ensemble = self._submit(
            _restarted, self._submit(Ensemble, settings, self.encoder, None), schedule.counted
        )
        drawn: list[Future] = []
        for number, (examples, log) in enumerate(_rounds(step, schedule)):
            if number >= first:
                drawn += self.cluster.submit_each(
                    _draw, ((ensemble, shard, share, schedule.counted) for shard in examples)
                )
            ensemble = run_round(self.cluster, ensemble, [], log, {}, schedule.counted)
            self.cluster.wait(drawn)
        return self._submit(_examples, *drawn)


def _sharded(data: Dataset) -> ShardedDataset:
    assert isinstance(data, ShardedDataset)
    return data


def _rounds(step: str, schedule: EncodingSchedule) -> Iterator[tuple[list[Future], list[Future]]]:
    """For each round, yield the shards that are encoded, and those that the encoder then takes in."""
    log = _sharded(schedule.labels).rounds
    with progress.step(step, len(log)) as advance:
        for shards in zip(_sharded(schedule.examples).rounds, log, strict=True):
            yield shards
            advance(1)


# These run on the workers. Dask may repeat a task, so none of them changes its arguments.


def _call(task: Callable[[int], Result], threads: int) -> Result:
    return task(threads)


def _counted(empty: Encoder, statistics: State, profile: Profile) -> Encoder:
    encoder = empty.copy()
    encoder.merge(statistics)
    encoding.settle(encoder, profile)
    return encoder


def _with_slots(counted: Encoder, profile: Profile, settings: Settings, growth: float) -> Encoder:
    encoder = counted.copy()
    encoding.assign_slots(encoder, profile, settings, growth)
    return encoder


def _restarted(ensemble: Ensemble, counted: bool) -> Ensemble:
    """Return the ensemble to make a pass from, with its encoder reset."""
    restarted = copy.copy(ensemble)
    restarted.encoder = ensemble.encoder.copy()
    restarted.encoder.reset(counted)
    return restarted


def _draw(ensemble: Ensemble, shard: WorkerSpill, share: float, counted: bool) -> Encoded:
    pieces = transformed(ensemble.encoder, evenly_spaced_sample(load(shard), share), counted)
    return Encoded.concat([Encoded({}, piece.matrix, piece.label, piece.weight) for piece in pieces])


def _examples(*drawn: Encoded) -> Examples:
    return Examples(Encoded.concat(drawn))


def _mixings(ensemble: Ensemble, members: Sequence[str], sample: Rows, shards: int) -> dict[str, Mixing]:
    encoded = ensemble.transform(sample)
    return {name: Mixing.for_batch(ensemble.inputs[name].batch(encoded), shards) for name in members}

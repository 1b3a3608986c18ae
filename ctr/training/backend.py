"""Where the work of training is done: the protocols, and this machine. `ctr.cluster` implements them too."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Protocol, TypeVar

import numpy as np

from ctr._core import progress
from ctr._core.threads import PIPELINE_DEPTH, in_background
from ctr.dataset.rows import NUMBER, Array
from ctr.features import Encoded
from ctr.members import Member
from ctr.members.inputs import batches_of
from ctr.model.ensemble import Ensemble
from ctr.model.settings import Settings
from ctr.training import encoding
from ctr.training.data.loading import Loaded, Log, load
from ctr.training.epochs import fit_epoch, in_order
from ctr.training.examples import Examples, StoppingRows, draw_evenly, fit_batch_members, grow_leaves
from ctr.training.job import Job
from ctr.training.schedule import EncodingSchedule, count_ids, encode_all, encode_pass

Result = TypeVar("Result")

_KEPT_SHARE = 0.1  # of the memory budget, for encoded rows that are kept between passes


class Trainer(Protocol):
    """A model in training, wherever its backend keeps the tables. `step` names a call in the progress bar."""

    def make_tables(self, settings: Settings) -> None:
        """Give the counted ids their slots, encode rows for the trees, and grow the leaf trees."""

    def set_members(
        self, settings: Settings, untrained: Sequence[str] = (), fitted: Mapping[str, Member] | None = None
    ) -> None:
        """Replace the ensemble with the one that `Ensemble.with_members` returns."""

    def learn(
        self, schedule: EncodingSchedule, members: Sequence[str], step: str, will_repeat: bool = False
    ) -> None:
        """Make one pass with these members, after which the encoder holds the rows.

        With `will_repeat`, more passes of the same schedule follow, which need no input that this one lacks.
        """

    def fit_batch_members(
        self, settings: Settings, stopping: StoppingRows | None = None
    ) -> dict[str, Member]:
        """Fit the members that are not online. This is done once, and frees the rows that they learn from."""

    def read(self, step: str, function: Callable[[Ensemble], Result]) -> Result:
        """Return a function of the ensemble, which it must not change."""


class Backend(Protocol):
    """Does the work of training, on this machine or on a cluster."""

    @property
    def threads(self) -> int:
        """The threads for work that stays on this machine."""

    def load(self, log: Log, job: Job) -> Loaded:
        """Read a log into a dataset."""

    def start(self, step: str, task: Callable[[int], Result]) -> Callable[[], Result]:
        """Start a task that takes a number of threads. Return a function that waits for its result."""

    def count_ids(self, schedule: EncodingSchedule, settings: Settings, growth: float) -> Trainer:
        """Begin a model by counting the ids of the schedule's rows, with room for `growth` times as many."""


class Parallel(Protocol):
    """Runs independent fits, such as folds and trials."""

    def run(self, function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> Iterator[Result]:
        """Yield `function(*call, threads)` for each call in order, with as many threads as each can have."""


@dataclass(frozen=True)
class LocalBackend:
    """A `Backend`, and a `Parallel`, on this machine's threads."""

    threads: int

    def load(self, log: Log, job: Job) -> Loaded:
        return load(log, job, self.threads)

    def start(self, step: str, task: Callable[[int], Result]) -> Callable[[], Result]:
        result = task(self.threads)
        return lambda: result

    def count_ids(self, schedule: EncodingSchedule, settings: Settings, growth: float) -> Trainer:
        return _LocalTrainer(schedule, settings, growth, self.threads)

    def run(self, function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> Iterator[Result]:
        import joblib

        at_once = min(self.threads, len(calls))
        tasks = (joblib.delayed(function)(*call, self.threads // at_once) for call in calls)
        return joblib.Parallel(at_once, prefer="threads", return_as="generator")(tasks)


class _LocalTrainer:
    """Rows in memory are encoded once, for the trees and the learners alike.

    Other rows are encoded again for each pass, unless their tokens fit in memory. Encoded rows that are kept
    are shuffled for each pass after the first.
    """

    kept: list[Encoded]
    """The encoded rows of the present schedule, if they are kept."""
    left_out: set[str]
    """What `kept` lacks of "leaves" and "matrix", because the members of its pass did not take that."""
    passes: int
    """The passes that have been made with the present schedule."""

    def __init__(self, schedule: EncodingSchedule, settings: Settings, growth: float, threads: int) -> None:
        self.growth = growth
        self.threads = threads
        self.examples: Examples | None = None
        self.random = np.random.default_rng(settings.seed)
        self._follow(schedule)
        rows = schedule.log
        # An estimate of the ids from a file's first rows runs high, and the rarest may as well go.
        size = rows.size if rows.rereadable else rows.size // 2
        self.encoder = encoding.empty_encoder(schedule.profile, settings, rows.sample, size, growth)
        if rows.rereadable:
            with progress.step("Counting ids"):
                encoding.settle(count_ids(self.encoder, rows, threads), schedule.profile)

    def make_tables(self, settings: Settings) -> None:
        schedule = self.schedule
        encoder = self.encoder
        if schedule.log.rereadable:
            encoding.assign_slots(encoder, schedule.profile, settings, self.growth)
        else:
            encoding.open_slots(encoder, settings)
        if schedule.log.in_memory:
            self.kept = [encode_all(encoder, schedule)]
            self.examples = Examples.of_all(self.kept[0], encoder, schedule)
        elif settings.uses_matrix:
            with progress.step("Encoding rows for the trees", schedule.log.size) as advance:
                pieces = _counted(encode_pass(encoder, schedule), advance)
                self.examples = draw_evenly(pieces, schedule.log.size, encoder, settings)
        self.ensemble = Ensemble(settings, encoder, grow_leaves(settings, self.examples, self.threads))
        self.kept = [self.ensemble.with_leaves(piece) for piece in self.kept]

    def set_members(
        self, settings: Settings, untrained: Sequence[str] = (), fitted: Mapping[str, Member] | None = None
    ) -> None:
        self.ensemble = self.ensemble.with_members(settings, untrained, fitted)

    def learn(
        self, schedule: EncodingSchedule, members: Sequence[str], step: str, will_repeat: bool = False
    ) -> None:
        if schedule is not self.schedule:
            self._follow(schedule)
        ensemble = self.ensemble
        inputs = {name: ensemble.inputs[name] for name in members}
        taken = [each.inputs for each in inputs.values()]
        unused = {part for part in ("leaves", "matrix") if not any(getattr(each, part) for each in taken)}
        if not self.left_out <= unused:
            self.kept = []
        pieces = self.kept or self._encoded(unused, will_repeat)
        orders: Iterable[Array | None] = repeat(None)
        # A large causal log keeps its order, so that the learners meet its latest rows last.
        if self.kept and self.passes and (schedule.log.in_memory or not schedule.profile.causal):
            pieces = [self.kept[number] for number in self.random.permutation(len(self.kept))]
            orders = map(self.random.permutation, map(len, pieces))
        self.passes += 1
        learners = {name: ensemble.members[name] for name in members}
        with progress.step(step, schedule.log.size) as advance:
            ordered = zip(_counted(pieces, advance), orders, strict=False)
            blocks = (
                block for piece, order in ordered for block in in_order(batches_of(inputs, piece), order)
            )
            fit_epoch(learners, blocks, self.threads, ensemble.settings.lock_free)

    def fit_batch_members(
        self, settings: Settings, stopping: StoppingRows | None = None
    ) -> dict[str, Member]:
        examples, self.examples = self.examples, None
        self.kept = []
        return fit_batch_members(self.ensemble, settings, examples, stopping, self.threads)

    def read(self, step: str, function: Callable[[Ensemble], Result]) -> Result:
        return function(self.ensemble)

    def _follow(self, schedule: EncodingSchedule) -> None:
        self.schedule = schedule
        self.kept = []
        self.left_out = set()
        self.passes = 0

    def _encoded(self, left_out: set[str], keeps: bool) -> Iterator[Encoded]:
        """Yield the pieces of one pass. With `keeps`, they are kept if they fit in their share of memory."""
        ensemble = self.ensemble
        bytes_per_row = _KEPT_SHARE * ensemble.settings.memory_bytes / self.schedule.log.size
        kept: list[Encoded] = []
        for piece in in_background(
            encode_pass(ensemble.encoder, self.schedule), self.threads, PIPELINE_DEPTH
        ):
            if "leaves" not in left_out:
                piece = ensemble.with_leaves(piece)
            if "matrix" in left_out:
                piece = replace(piece, matrix=np.empty((len(piece), 0), NUMBER))
            keeps = keeps and piece.nbytes <= bytes_per_row * len(piece)
            kept = [*kept, piece] if keeps else []
            yield piece
        self.kept = kept
        self.left_out = left_out


def _counted(pieces: Iterable[Encoded], advance: progress.Advance) -> Iterator[Encoded]:
    """Yield the pieces, and report the rows of each once it has been taken."""
    for piece in pieces:
        yield piece
        advance(len(piece))

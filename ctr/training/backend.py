"""Where the work of training is done: the protocol, and this machine. `ctr.cluster` has the other kind."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Protocol, TypeAlias

import numpy as np

from ctr._core import progress
from ctr._core.threads import in_background
from ctr.dataset.base import Dataset
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.features import Encoded, Encoder
from ctr.members.inputs import batches_of
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.epochs import epoch_orders, fit_epoch, in_order
from ctr.training.examples import Examples, draw_evenly, most_examples
from ctr.training.loading import Loaded, Log, load
from ctr.training.rehearsal import Rehearsal, count, encode_all, encode_pass

Handle: TypeAlias = Any
"""A value where the backend keeps it. It may stand for that value in the arguments of any call."""
Passes: TypeAlias = Callable[[Handle, tuple[str, ...], str], Handle]
"""From an ensemble to its successor, whose named members have made one more pass, and whose encoder holds the
rows. The last argument names the step. No later pass may need an input that the first did not."""

_KEPT_SHARE = 0.1  # of the memory budget


class Jobs(Protocol):
    """Runs independent fits, such as folds and trials."""

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        """`function(*call, threads)` for each call, in order, with as many threads as each can have."""


class Backend(Protocol):
    """A handle that is passed to a method that returns its successor must not be used again."""

    def load(self, log: Log, spec: Spec) -> Loaded: ...

    def share(self, value: Any) -> Handle: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        """`function(*arguments)`, which changes none of them."""

    def call_threaded(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        """The same for a long task, which takes the number of threads last."""

    def modify(self, function: Callable[..., Any], value: Handle, *arguments: Any) -> Handle:
        """`function(value, *arguments)`, which may change `value`."""

    def result(self, handle: Handle, step: str) -> Any:
        """Wait for a value, showing the name of this step, and fetch it."""

    def count(self, encoder: Handle, data: Dataset) -> Handle:
        """The encoder after a first pass over the rows."""

    def draw_examples(self, encoder: Handle, rehearsal: Rehearsal, spec: Spec, valid: Handle) -> Handle:
        """`Examples` from a sample of the rows. The encoder keeps its counts."""

    def passes(self, rehearsal: Rehearsal, is_repeated: bool) -> Passes:
        """For passes over these rows by one encoder. A rehearsal that resumes cannot be repeated."""


@dataclass(frozen=True)
class LocalBackend:
    """Handles are the values themselves."""

    threads: int

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        from joblib import Parallel, delayed

        jobs = min(self.threads, len(calls))
        tasks = (delayed(function)(*call, self.threads // jobs) for call in calls)
        return Parallel(jobs, prefer="threads", return_as="generator")(tasks)

    def load(self, log: Log, spec: Spec) -> Loaded:
        return load(log, spec, self.threads)

    def share(self, value: Any) -> Any:
        return value

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def call_threaded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments, self.threads)

    def modify(self, function: Callable[..., Any], value: Any, *arguments: Any) -> Any:
        return function(value, *arguments)

    def result(self, handle: Any, step: str) -> Any:
        return handle

    def count(self, encoder: Encoder, data: Dataset) -> Encoder:
        with progress.step("Counting ids"):
            return count(encoder, data, self.threads)

    def draw_examples(
        self, encoder: Encoder, rehearsal: Rehearsal, spec: Spec, valid: Rows | None
    ) -> Examples:
        pieces = _reported("Encoding rows for the trees", encode_pass(encoder, rehearsal), rehearsal)
        drawn = draw_evenly(pieces, rehearsal.log.size, most_examples(encoder, spec))
        return Examples.of(drawn, encoder, valid)

    def passes(self, rehearsal: Rehearsal, is_repeated: bool) -> Passes:
        return _LocalPasses(rehearsal, is_repeated, self.threads)


class _LocalPasses:
    """Rows in memory are encoded once, and shuffled afresh for each pass. Others keep their order, and are
    encoded again unless their tokens fit in memory."""

    def __init__(self, rehearsal: Rehearsal, is_repeated: bool, threads: int) -> None:
        self.rehearsal, self.is_repeated, self.threads = rehearsal, is_repeated, threads
        self.kept: list[Encoded] = []
        self.orders: Iterator[Array | None] = repeat(None)

    def __call__(self, ensemble: Ensemble, members: tuple[str, ...], step: str) -> Ensemble:
        log, spec = self.rehearsal.log, ensemble.settings
        if log.in_memory and not self.kept:
            self.kept = [ensemble.with_leaves(encode_all(ensemble.encoder, self.rehearsal, spec.seed))]
            self.orders = epoch_orders(log.size, spec.seed)
        inputs, order = {name: ensemble.inputs[name] for name in members}, next(self.orders)
        pieces = _reported(step, self.kept or self._encoded(ensemble, members), self.rehearsal)
        batches = (batches_of(inputs, piece) for piece in pieces)
        ordered = (block for each in batches for block in in_order(each, order))
        fit_epoch({name: ensemble.members[name] for name in members}, ordered, self.threads, spec.lock_free)
        return ensemble

    def _encoded(self, ensemble: Ensemble, members: tuple[str, ...]) -> Iterator[Encoded]:
        """One pass, which is kept if it will be repeated and fits."""
        taken = [ensemble.inputs[name].inputs for name in members]
        row_bytes, kept = (
            _KEPT_SHARE * ensemble.settings.memory_bytes / self.rehearsal.log.size,
            list[Encoded](),
        )
        for piece in in_background(encode_pass(ensemble.encoder, self.rehearsal), self.threads):
            piece = ensemble.with_leaves(piece) if any(each.leaves for each in taken) else piece
            if not any(each.matrix for each in taken):
                piece = replace(piece, matrix=np.empty((len(piece), 0), NUMBER))
            self.is_repeated &= piece.nbytes <= row_bytes * len(piece)
            kept = [*kept, piece] if self.is_repeated else []
            yield piece
        self.kept = kept


def _reported(step: str, pieces: Iterable[Encoded], rehearsal: Rehearsal) -> Iterator[Encoded]:
    with progress.step(step, rehearsal.log.size) as advance:
        for piece in pieces:
            yield piece
            advance(len(piece))

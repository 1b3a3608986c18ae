"""Where the work of training is done: the protocol, and this machine. `ctr.cluster` has the other kind."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ctr._core import progress
from ctr._core.threads import in_background
from ctr.dataset.base import Dataset
from ctr.dataset.rows import Batch, Rows
from ctr.features import Encoded, Encoder
from ctr.members.inputs import batches_of
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.epochs import due, epoch_count, epoch_orders, fit_epoch, in_order
from ctr.training.examples import Examples, draw_evenly, most_examples
from ctr.training.loading import Loaded, Log, load
from ctr.training.rehearsal import Rehearsal, count, encode_all, encode_pass

Handle: TypeAlias = Any
"""A value where the backend keeps it. It may stand for that value in the arguments of any call."""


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

    def fit_epochs(self, ensemble: Handle, rehearsal: Rehearsal) -> Handle:
        """The ensemble once its online members have made their passes, and its encoder holds the rows."""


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

    def fit_epochs(self, ensemble: Ensemble, rehearsal: Rehearsal) -> Ensemble:
        passes = epoch_count(ensemble.members)
        batches = self._in_memory if rehearsal.log.in_memory else self._streamed
        for epoch, pieces in zip(range(1, passes + 1), batches(ensemble, rehearsal, passes), strict=True):
            with progress.step(f"Learning, pass {epoch} of {passes}"):
                fit_epoch(due(ensemble.members, epoch), pieces, self.threads, ensemble.spec.lock_free)
        return ensemble

    def _in_memory(
        self, ensemble: Ensemble, rehearsal: Rehearsal, passes: int
    ) -> Iterator[Iterable[dict[str, Batch]]]:
        """For each pass, its pieces. Rows are encoded once, and shuffled afresh."""
        encoded = encode_all(ensemble.encoder, rehearsal, ensemble.spec.seed)
        batches = _batches(ensemble, encoded, 1)
        for epoch, order in zip(
            range(1, passes + 1), epoch_orders(len(encoded), ensemble.spec.seed), strict=False
        ):
            yield [{name: in_order(batches[name], order) for name in due(ensemble.members, epoch)}]

    def _streamed(
        self, ensemble: Ensemble, rehearsal: Rehearsal, passes: int
    ) -> Iterator[Iterable[dict[str, Batch]]]:
        """For each pass, its pieces. Rows are encoded again each time, from the same start."""
        for epoch in range(1, passes + 1):
            encoder = (
                copy.deepcopy(ensemble.encoder) if rehearsal.resumes and epoch < passes else ensemble.encoder
            )
            pieces = in_background(encode_pass(encoder, rehearsal), self.threads)
            yield (_batches(ensemble, piece, epoch) for piece in _reported("Rows", pieces, rehearsal))


def _batches(ensemble: Ensemble, encoded: Encoded, epoch: int) -> dict[str, Batch]:
    inputs = {name: ensemble.inputs[name] for name in due(ensemble.members, epoch)}
    return batches_of(inputs, ensemble.with_leaves(encoded))


def _reported(step: str, pieces: Iterable[Encoded], rehearsal: Rehearsal) -> Iterator[Encoded]:
    with progress.step(step, rehearsal.log.size) as advance:
        for piece in pieces:
            yield piece
            advance(len(piece))

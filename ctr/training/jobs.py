"""Where independent fits, such as folds and trials, are run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Jobs(Protocol):
    """`ctr.cluster.Cluster` is the other kind."""

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        """`function(*call, threads)` for each call, in order, with as many threads as each can have."""


@dataclass(frozen=True)
class LocalJobs:
    """Shares this machine's threads among the calls, through joblib."""

    threads: int

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        from joblib import Parallel, delayed

        jobs = min(self.threads, len(calls))
        tasks = (delayed(function)(*call, self.threads // jobs) for call in calls)
        return Parallel(jobs, prefer="threads", return_as="generator")(tasks)

"""The rows under evaluation, without their scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.metrics.estimates import MIN_POSITIVES

# Per-row arithmetic runs on this many rows at a time: it stays in cache, and needs no memory per row.
CHUNK = 1 << 16

PerRow = Callable[[slice], np.ndarray]
"""Computes a value for each row of a chunk."""


@dataclass(frozen=True)
class Sample:
    """Labels and weights, and which rows may depend on each other."""

    label: np.ndarray  # (rows,) bool
    weight: np.ndarray | None = None  # (rows,) float, above 0
    cluster: np.ndarray | None = None  # (rows,) integer codes from 0, with no gaps

    def __len__(self) -> int:
        return len(self.label)

    @cached_property
    def positives(self) -> int:
        return int(np.count_nonzero(self.label))

    @cached_property
    def mass(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum(dtype=np.float64))

    @cached_property
    def click_rate(self) -> float:
        return 1.0 if self.positives == len(self) else self.mean(lambda part: self.label[part])

    @cached_property
    def units(self) -> int:
        """The number of independent observations."""
        return len(self) if self.cluster is None else int(self.cluster.max()) + 1

    @cached_property
    def too_few(self) -> bool:
        """Whether either class has too few independent observations to support a claim."""
        if min(self.positives, len(self) - self.positives) < MIN_POSITIVES:
            return True
        return self.cluster is not None and any(
            np.count_nonzero(np.bincount(self.cluster[chosen])) < MIN_POSITIVES
            for chosen in (self.label, ~self.label)
        )

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK) for start in range(0, len(self), CHUNK))

    def weighted(self, values: PerRow, part: slice) -> np.ndarray:
        plain = np.asarray(values(part), np.float64)
        return plain if self.weight is None else plain * self.weight[part]

    def mean(self, values: PerRow) -> float:
        return sum(float(self.weighted(values, part).sum()) for part in self.chunks()) / self.mass

    def totals(self, code: PerRow, size: int, values: PerRow | None = None) -> np.ndarray:
        """The weighted sum of `values`, or the weight alone, for each code below `size`."""
        totals = np.zeros(size)
        for part in self.chunks():
            ones = 1.0 if self.weight is None else self.weight[part].astype(np.float64)
            np.add.at(totals, code(part), ones if values is None else self.weighted(values, part))
        return totals

    def take(self, index: np.ndarray) -> "Sample":
        return Sample(
            self.label[index],
            None if self.weight is None else self.weight[index],
            None if self.cluster is None else np.unique(self.cluster[index], return_inverse=True)[1],
        )


def partition(codes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each code that occurs, with its rows in order. Codes of 16 bits or fewer sort in linear time."""
    order = np.argsort(codes, kind="stable")
    start = 0
    for code, count in enumerate(np.bincount(codes)):
        if count:
            yield code, order[start : start + count]
            start += count

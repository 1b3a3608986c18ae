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
class Outcomes:
    """Labels and weights, and which rows may depend on each other."""

    label: np.ndarray  # (rows,) bool
    weight: np.ndarray | None = None  # (rows,) float, above 0
    cluster: np.ndarray | None = None  # (rows,) integer codes from 0, with no gaps
    are_counts: bool = False
    """Whether a weight counts separate impressions, which are each an observation."""

    @staticmethod
    def of_rates(
        rate: np.ndarray, weight: np.ndarray, cluster: np.ndarray | None = None, are_counts: bool = False
    ) -> tuple["Outcomes", np.ndarray]:
        """A row for the clicks and one for the other impressions, where there are any; and the row of `rate`
        that each is from. Labels of 0 and 1 thus stay as they are."""
        clicks = weight.astype(np.float64) * rate
        if are_counts:  # a rate has been rounded to float32
            clicks = np.where(np.abs(clicks - clicks.round()) < 1e-6 * clicks, clicks.round(), clicks)
        parts = np.column_stack((weight - clicks, clicks))
        source, side = np.nonzero(parts > 0)
        codes = None if cluster is None else np.unique(cluster[source], return_inverse=True)[1]
        return Outcomes(side == 1, parts[source, side], codes, are_counts), source

    def __len__(self) -> int:
        return len(self.label)

    @property
    def impressions(self) -> int:
        return round(self.mass) if self.are_counts else len(self)

    @cached_property
    def positives(self) -> int:
        if self.are_counts and self.weight is not None:
            return round(float(self.weight[self.label].sum(dtype=np.float64)))
        return int(np.count_nonzero(self.label))

    @cached_property
    def mass(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum(dtype=np.float64))

    @cached_property
    def click_rate(self) -> float:
        return 1.0 if self.label.all() else self.mean(lambda part: self.label[part])

    @cached_property
    def units(self) -> int:
        """The number of independent observations."""
        return self.impressions if self.cluster is None else int(self.cluster.max()) + 1

    @cached_property
    def too_few(self) -> bool:
        """Whether either class has too few independent observations to support a claim."""
        if min(self.positives, self.impressions - self.positives) < MIN_POSITIVES:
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

    def take(self, index: np.ndarray) -> "Outcomes":
        return Outcomes(
            self.label[index],
            None if self.weight is None else self.weight[index],
            None if self.cluster is None else np.unique(self.cluster[index], return_inverse=True)[1],
            self.are_counts,
        )


def partition(codes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each code that occurs, with its rows in order. Codes of 16 bits or fewer sort in linear time."""
    order = np.argsort(codes, kind="stable")
    start = 0
    for code, count in enumerate(np.bincount(codes)):
        if count:
            yield code, order[start : start + count]
            start += count

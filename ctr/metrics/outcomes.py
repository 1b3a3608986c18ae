"""The labels, weights and clusters of the rows under evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.metrics.estimates import MIN_POSITIVES

# Per-row arithmetic runs on this many rows at a time, so that temporary arrays are small and stay in cache.
CHUNK = 1 << 16

PerRow = Callable[[slice], np.ndarray]
"""A function that computes one value for each row of a chunk."""


@dataclass(frozen=True)
class Outcomes:
    """What happened in each row, apart from any model's scores.

    Attributes:
        label: Whether each row is positive, as booleans.
        weight: Each row's weight, above 0. None if all rows weigh the same.
        cluster: Each row's cluster, as integer codes from 0 with no gaps. Rows of one cluster may depend
            on each other. None if all rows are independent.
        are_counts: Whether a weight is a number of impressions, each of which is a separate observation.
            Otherwise it is a sampling weight.
    """

    label: np.ndarray
    weight: np.ndarray | None = None
    cluster: np.ndarray | None = None
    are_counts: bool = False

    @staticmethod
    def of_rates(
        rate: np.ndarray, weight: np.ndarray, cluster: np.ndarray | None = None, are_counts: bool = False
    ) -> tuple["Outcomes", np.ndarray]:
        """Build outcomes from rows whose labels are click rates.

        Each row becomes a negative row that weighs its non-clicks and a positive row that weighs its clicks.
        Rows of weight 0 are dropped, so a label of 0 or 1 still gives one row.

        Returns:
            The outcomes, and for each of their rows the position in `rate` that it came from.
        """
        clicks = weight.astype(np.float64) * rate
        if are_counts:  # recover whole numbers of clicks from rates that were rounded to float32
            clicks = np.where(np.abs(clicks - clicks.round()) < 1e-6 * clicks, clicks.round(), clicks)
        class_weights = np.column_stack((weight - clicks, clicks))
        origin, label = np.nonzero(class_weights > 0)
        codes = None if cluster is None else np.unique(cluster[origin], return_inverse=True)[1]
        return Outcomes(label == 1, class_weights[origin, label], codes, are_counts), origin

    def __len__(self) -> int:
        return len(self.label)

    @property
    def impressions(self) -> int:
        """The number of rows, or the sum of the weights if they are counts."""
        return round(self.total_weight) if self.are_counts else len(self)

    @cached_property
    def positives(self) -> int:
        """The number of positive impressions."""
        if self.are_counts and self.weight is not None:
            return round(float(self.weight[self.label].sum(dtype=np.float64)))
        return int(np.count_nonzero(self.label))

    @cached_property
    def total_weight(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum(dtype=np.float64))

    @cached_property
    def click_rate(self) -> float:
        """The weighted share of positive rows."""
        return 1.0 if self.label.all() else self.mean(lambda chunk: self.label[chunk])

    @cached_property
    def units(self) -> int:
        """The number of independent observations: clusters if there are any, and otherwise impressions."""
        return self.impressions if self.cluster is None else int(self.cluster.max()) + 1

    @cached_property
    def too_few(self) -> bool:
        """Whether either class has too few independent observations for a confidence interval."""
        if min(self.positives, self.impressions - self.positives) < MIN_POSITIVES:
            return True
        return self.cluster is not None and any(
            np.count_nonzero(np.bincount(self.cluster[in_class])) < MIN_POSITIVES
            for in_class in (self.label, ~self.label)
        )

    def chunks(self) -> Iterator[slice]:
        """Return consecutive slices of at most `CHUNK` rows that cover all the rows."""
        return (slice(start, start + CHUNK) for start in range(0, len(self), CHUNK))

    def weighted(self, values: PerRow, chunk: slice) -> np.ndarray:
        """Return value times weight for each row of a chunk."""
        unweighted = np.asarray(values(chunk), np.float64)
        return unweighted if self.weight is None else unweighted * self.weight[chunk]

    def mean(self, values: PerRow) -> float:
        """Return the weighted mean of `values` over all rows."""
        return sum(float(self.weighted(values, chunk).sum()) for chunk in self.chunks()) / self.total_weight

    def totals(self, code: PerRow, size: int, values: PerRow | None = None) -> np.ndarray:
        """Return the weighted sum of `values` for each code below `size`. With no `values`, sum weights."""
        totals = np.zeros(size)
        for chunk in self.chunks():
            weight = 1.0 if self.weight is None else self.weight[chunk].astype(np.float64)
            np.add.at(totals, code(chunk), weight if values is None else self.weighted(values, chunk))
        return totals

    def take(self, index: np.ndarray) -> "Outcomes":
        """Return the rows that `index` selects, with their clusters renumbered from 0."""
        return Outcomes(
            self.label[index],
            None if self.weight is None else self.weight[index],
            None if self.cluster is None else np.unique(self.cluster[index], return_inverse=True)[1],
            self.are_counts,
        )


def partition(codes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each code that occurs, with the positions of its rows in ascending order.

    This takes linear time for codes of 16 bits or fewer, which numpy sorts by radix.
    """
    order = np.argsort(codes, kind="stable")
    start = 0
    for code, count in enumerate(np.bincount(codes)):
        if count:
            yield code, order[start : start + count]
            start += count

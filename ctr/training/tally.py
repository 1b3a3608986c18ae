"""Counts of the rows that training reads, and negative down-sampling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import NUMBER, Rows
from ctr.errors import DataError
from ctr.model.spec import Spec


@dataclass
class Tally:
    """Counts the rows as they pass, and drops those that training does without."""

    spec: Spec
    rows: int = 0
    positives: int = 0
    kept_rows: int = 0
    weight: float = 0.0
    click_weight: float = 0.0

    @property
    def weight_unit(self) -> float:
        return self.weight / self.kept_rows

    @property
    def base_rate(self) -> float:
        """The click rate of the rows that are kept."""
        return (self.click_weight / self.weight_unit + 0.5) / (self.kept_rows + 1)

    def kept(self, chunks: Iterable[Rows], stream: int = 0) -> Iterator[Rows]:
        """The rows without those of weight 0, and with negatives down-sampled."""
        random = np.random.default_rng((self.spec.seed, stream, 1))
        for rows in chunks:
            self.rows += len(rows)
            self.positives += int(np.count_nonzero(rows.labels))
            keep = rows.weights > 0
            if self.spec.negative_rate < 1:
                keep &= (rows.labels > 0) | (random.random(len(rows), NUMBER) < self.spec.negative_rate)
            rows = rows if keep.all() else rows.take(np.flatnonzero(keep))
            self.kept_rows += len(rows)
            self.weight += float(rows.weights.sum(dtype=np.float64))
            self.click_weight += float((rows.weights * rows.labels).sum(dtype=np.float64))
            if len(rows):
                yield rows

    def check(self) -> None:
        if not self.rows:
            raise DataError("there are no rows to train on")
        if self.positives in (0, self.rows):
            raise DataError(
                f"every row has the label {int(self.positives > 0)}: one class, and training needs both"
            )
        if not 0 < self.click_weight < self.weight:
            raise DataError(
                "only one class is left after zero weights and down-sampling; training needs both"
            )

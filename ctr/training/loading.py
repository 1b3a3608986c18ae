"""From a source to a dataset: counting the rows, down-sampling them, and putting them in order."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np

from ctr._core import progress
from ctr.dataset.base import Dataset
from ctr.dataset.fingerprint import Fingerprint, Overlap
from ctr.dataset.order import ranked
from ctr.dataset.rows import NUMBER, Rows
from ctr.dataset.stored import Budget, StoredDataset
from ctr.errors import DataError, SettingError
from ctr.features.target_encoding import ITEM_STATISTICS
from ctr.model.position import PositionEffects
from ctr.model.spec import Spec
from ctr.readers import Data, Source, describe, open_source
from ctr.schema import Schema

_ROWS_SHARE = 0.2  # of the memory budget; the rest of the rows go to disk
# The sample has one cell (a column of a row) for this many bytes of the budget, within these row counts.
_BYTES_PER_CELL, _LEAST_CELLS = 256, 1 << 19
_LEAST_SAMPLE, _MOST_SAMPLE = 2_000, 200_000
_MOST_FIRST_SHARE = 0.25


@dataclass(frozen=True)
class Log:
    """A source of labelled rows, and the schema to read it by."""

    source: Source
    schema: Schema
    select: Callable[[Iterator[Rows]], Iterator[Rows]] | None = None
    """Stands between the source and training, to leave rows out or to give them labels."""
    labelled: bool = True
    """False if it is `select` that gives the labels."""

    @staticmethod
    def open(data: Data, spec: Spec) -> "Log":
        """Infer the schema, and report it."""
        source = open_source(data, spec.reading)
        schema = source.infer(spec.columns)
        logging.getLogger("ctr").info(describe(schema))
        if any(path.lower().endswith(".sql") for path in source.paths):
            logging.getLogger("ctr").info(
                "The model does not keep the query. Every row that it scores must bring the columns above."
            )
        return Log(source, schema)

    def rows(self, threads: int = 1, advance: progress.Advance | None = None) -> Iterator[Rows]:
        chunks = self.source.rows(
            self.schema, labelled=self.labelled, grouped=True, threads=threads, progress=advance
        )
        return self.select(chunks) if self.select else chunks


@dataclass
class LabelStatistics:
    """Counts of the rows that were read, and sums over those that were kept."""

    rows: int = 0
    positives: int = 0
    kept_rows: int = 0
    weight: float = 0.0
    click_weight: float = 0.0
    are_counts: bool = False
    """Whether weights are numbers of impressions, whose scale matters."""
    fingerprint: Fingerprint = field(default_factory=Fingerprint, compare=False)

    @property
    def weight_unit(self) -> float:
        return 1.0 if self.are_counts else self.weight / self.kept_rows

    @property
    def base_rate(self) -> float:
        """The click rate of the rows that were kept."""
        return (self.click_weight / self.weight_unit + 0.5) / (
            (self.weight if self.are_counts else self.kept_rows) + 1
        )

    def kept(self, chunks: Iterable[Rows], spec: Spec, shard: int = 0) -> Iterator[Rows]:
        """Count the rows as they pass; drop those of weight 0, and down-sample the negatives."""
        random = np.random.default_rng((spec.seed, shard, 1))
        self.are_counts, first_bytes = bool(spec.columns.impressions), 0
        for rows in chunks:
            if self.rows < _LEAST_SAMPLE:
                first_bytes += rows.span(0, _LEAST_SAMPLE - self.rows).nbytes
                _check_width(first_bytes, min(self.rows + len(rows), _LEAST_SAMPLE), spec)
            self.rows += len(rows)
            self.positives += int(np.count_nonzero(rows.labels))
            self.fingerprint.add(rows)
            keep = rows.weights > 0
            if spec.negative_rate < 1:
                keep &= (rows.labels > 0) | (random.random(len(rows), NUMBER) < spec.negative_rate)
            rows = rows.where(keep)
            self.kept_rows += len(rows)
            self.weight += float(rows.weights.sum(dtype=np.float64))
            self.click_weight += float((rows.weights * rows.labels).sum(dtype=np.float64))
            if len(rows):
                yield rows

    def add(self, other: "LabelStatistics") -> None:
        for name in ("rows", "positives", "kept_rows", "weight", "click_weight"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.are_counts |= other.are_counts
        self.fingerprint.merge(other.fingerprint)

    def check(self) -> None:
        if not self.rows:
            raise DataError("there are no rows to train on")
        if self.positives in (0, self.rows) and not self.are_counts:
            raise DataError(
                f"every row has the label {int(self.positives > 0)}: one class, and training needs both"
            )
        if self.are_counts and not 0 < self.click_weight < self.weight:
            raise DataError("none or all of the impressions were clicked, and training needs both kinds")
        if not 0 < self.click_weight < self.weight:
            raise DataError(
                "only one class is left after zero weights and down-sampling; training needs both"
            )


@dataclass(frozen=True)
class Loaded:
    """A log as training takes it. Weights have been divided by their mean, unless they count impressions."""

    schema: Schema
    data: Dataset
    statistics: LabelStatistics
    base_rate: float
    copies: int = 0
    """How many rows were left out for being copies."""
    positions: PositionEffects | None = None
    """The effects of slots, which the rows' weights have taken out."""

    def with_rows(self, data: Dataset) -> "Loaded":
        weight, click_weight = np.sum(list(data.map(_weights)), axis=0).tolist()
        return replace(self, data=data, base_rate=(click_weight + 0.5) / (weight + 1))


def load(log: Log, spec: Spec, threads: int) -> Loaded:
    """Read a log once, into a dataset on this machine."""
    statistics = LabelStatistics()
    data = _stored(log, spec, statistics, threads)
    statistics.check()
    assert data
    data = data.mapped(partial(in_weight_units, unit=statistics.weight_unit))
    return Loaded(log.schema, data, statistics, statistics.base_rate)


def load_validation(log: Log, spec: Spec, training: Fingerprint, threads: int) -> tuple[Rows, Overlap]:
    """A sample of the user's validation rows, weighted as members expect; and their overlap with training."""
    matcher = training.matcher()

    def matched(chunks: Iterator[Rows]) -> Iterator[Rows]:
        for rows in log.select(chunks) if log.select else chunks:
            matcher.add(rows)
            yield rows

    data = _stored(replace(log, select=matched), replace(spec, negative_rate=1.0), LabelStatistics(), threads)
    if data is None or not 0 < data.sample.labels.mean(dtype=np.float64) < 1:
        raise DataError("the rows of `valid` must hold both classes")
    rows = data.sample
    weight = rows.weights / NUMBER(1 if log.schema.impressions else rows.weights.mean(dtype=np.float64))
    share = np.where(rows.labels > 0, NUMBER(1), NUMBER(spec.negative_rate))
    return replace(rows, weight=weight * share), matcher.overlap()


def in_weight_units(rows: Rows, unit: float) -> Rows:
    return rows if rows.weight is None and unit == 1 else replace(rows, weight=rows.weights / NUMBER(unit))


def sample_rows(spec: Spec, rows: Rows) -> int:
    """How many rows like these the search may hold in memory."""
    affordable = max(spec.memory_bytes / _BYTES_PER_CELL, _LEAST_CELLS) * len(rows) / cells(spec, rows)
    return int(min(max(affordable, _LEAST_SAMPLE), _MOST_SAMPLE))


def cells(spec: Spec, rows: Rows) -> int:
    """The size of some rows, which budgets go by: keys, numbers and items, and what items cost the trees."""
    count = rows.keys.size + rows.numbers.size
    if rows.items and len(rows.items.key):
        count += len(rows.items.key)
        if spec.uses_matrix:  # which has about two features for each cell
            single = min(spec.features.item_columns, len(np.unique(rows.items.key[:100_000])))
            count += len(rows) * (single + len(ITEM_STATISTICS) * (int(rows.items.column.max()) + 1)) // 2
    return max(count, len(rows))


def click_rate(rows: Rows) -> float:
    """The weighted share of clicks, kept off 0 and 1 by half a row."""
    weights = rows.weights.astype(np.float64)
    return float(((weights * rows.labels).sum() + 0.5) / (weights.sum() + 1))


def _weights(rows: Rows) -> tuple[float, float]:
    weights = rows.weights.astype(np.float64)
    return float(weights.sum()), float((weights * rows.labels).sum())


def _check_width(nbytes: int, rows: int, spec: Spec) -> None:
    """Refuse rows so wide that even the smallest sample, and its tokens, would not fit."""
    if nbytes > _MOST_FIRST_SHARE * spec.memory_bytes:
        raise SettingError(
            f"the first {rows:,} rows take {nbytes / 2**20:,.0f} MB, and training on them takes several "
            "times "
            f"that, more than `memory` {spec.memory}. Raise it, or shorten the rows' lists"
        )


def _stored(log: Log, spec: Spec, statistics: LabelStatistics, threads: int) -> StoredDataset | None:
    (random,) = np.random.default_rng(spec.seed).spawn(1)
    with progress.step("Reading", log.source.size) as advance:
        chunks = statistics.kept(log.rows(threads, advance), spec)
        if (first := next(chunks, None)) is None:
            return None
        budget = Budget(int(_ROWS_SHARE * spec.memory_bytes), sample_rows(spec, first), threads)
        ordered = (ranked(rows, random.random(len(rows)), spec.seed) for rows in chain([first], chunks))
        return StoredDataset.build(ordered, budget)

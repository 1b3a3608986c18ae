"""From a source to a dataset: counting the rows, sampling the negatives, and putting them in order."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from ctr._core import progress
from ctr._core.durations import seconds
from ctr.dataset.base import Dataset
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.order import ranked, shuffling
from ctr.dataset.rows import NUMBER, Rows
from ctr.dataset.stored import Budget, StoredDataset
from ctr.errors import DataError, SettingError
from ctr.features.activity import Activity
from ctr.features.id_tables import IdTable
from ctr.features.target_encoding import ITEM_STATISTICS
from ctr.model.conversions.delay import time_taken, times_in
from ctr.model.monotone import MonotoneCurve
from ctr.model.offsets import PeriodOffset, without_offsets
from ctr.model.position import PositionEffects
from ctr.model.settings import Settings
from ctr.model.summary import Conversions
from ctr.readers import Data, Source, describe, open_source
from ctr.readers.formats.query import limit_queries
from ctr.readers.inference.description import report
from ctr.readers.inference.names import Hint
from ctr.readers.rows.conversions import read_as_of
from ctr.schema import Decision, Schema
from ctr.training.data.age_weights import AgeWeights
from ctr.training.data.density import dense_ids
from ctr.training.data.frequencies import check_countable
from ctr.training.data.profile import Profile
from ctr.training.job import Job
from ctr.training.plan import LogFacts, rows_in_memory

_WIDEST_SHARE = 0.25  # of the memory budget, for the fewest rows that are ever held in memory
_log = logging.getLogger("ctr")


@dataclass(frozen=True)
class Log:
    """A source of labelled rows, and the schema to read it by."""

    source: Source
    schema: Schema
    select: Callable[[Iterator[Rows]], Iterator[Rows]] | None = None
    """Stands between the source and training, to leave rows out or to give them labels."""
    labelled: bool = True
    """False if it is `select` that gives the labels."""
    is_schema_final: bool = False
    """Whether the schema has been revised by the loaded rows."""
    unlabelled: Source | None = None
    """Rows that will be scored, whose ids are counted together with the log's."""

    @staticmethod
    def open(data: Data, settings: Settings, threads: int | None = None, memory: int | None = None) -> "Log":
        """Open the data, infer its schema, and report that. `threads` and `memory` limit any query."""
        source = open_source(data, settings.reading)
        limit_queries(source.parts, threads, memory)
        schema = with_time_limits(source.infer(settings.columns), settings)
        _log.info(describe(schema), extra={"names_settings": True})
        if any(path.lower().endswith(".sql") for path in source.paths):
            _log.info(
                "The model does not keep the query. Every row that it scores must bring the columns above."
            )
        for name in () if schema.propensity else filter(Hint.PROPENSITY.is_in, schema.names("number")):
            _log.info(
                f"{name!r} is a feature, so scoring will need it. If it is the chance that the row had of "
                "being shown, name it with `columns.propensity`.",
                extra={"names_settings": True},
            )
        return Log(source, schema)

    def with_unlabelled(self, unlabelled: Data | None, settings: Settings) -> "Log":
        """Return the log with the rows that will be scored, if the user has given any."""
        if unlabelled is None:
            return self
        check_countable(self.source, self.schema, settings)
        return replace(self, unlabelled=open_source(unlabelled, settings.reading))

    def validation_log(self, valid: Data | None, settings: Settings) -> "Log | None":
        """Open the user's validation rows, if any, with this log's schema. They need no group column."""
        if valid is None:
            return None
        return Log(open_source(valid, settings.reading), replace(self.schema, group=None))

    def rows(self, threads: int = 1, advance: progress.Advance | None = None) -> Iterator[Rows]:
        """Read the rows in chunks, and tell `advance` of the bytes that have been read."""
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
        """What weights are divided by."""
        return 1.0 if self.are_counts else self.weight / self.kept_rows

    @property
    def base_rate(self) -> float:
        """The click rate of the rows that were kept."""
        weight = self.weight if self.are_counts else self.kept_rows
        return _smoothed_rate(self.click_weight / self.weight_unit, weight)

    def kept(self, chunks: Iterable[Rows], job: Job, shard: int = 0) -> Iterator[Rows]:
        """Count the rows as they pass, drop those of weight 0, and sample the negatives."""
        settings = job.settings
        random = np.random.default_rng((settings.seed, shard, 1))
        self.are_counts = bool(settings.columns.impressions)
        fewest = job.thresholds.least_rows_in_memory
        first_bytes = 0
        for rows in chunks:
            if settings.columns.converted_at and rows.label_time is None:
                raise DataError(f"some of the files lack the column {settings.columns.converted_at!r}")
            if self.rows < fewest:
                first_bytes += rows.span(0, fewest - self.rows).nbytes
                _check_width(first_bytes, min(self.rows + len(rows), fewest), settings)
            self.rows += len(rows)
            self.positives += int(np.count_nonzero(rows.labels))
            self.fingerprint.add(rows)
            keep = rows.weights > 0
            if settings.negative_rate < 1:
                keep &= (rows.labels > 0) | (random.random(len(rows), NUMBER) < settings.negative_rate)
            rows = rows.where(keep)
            self.kept_rows += len(rows)
            self.weight += float(rows.weights.sum(dtype=np.float64))
            self.click_weight += float((rows.weights * rows.labels).sum(dtype=np.float64))
            if len(rows):
                yield rows

    def add(self, other: "LabelStatistics") -> None:
        """Add the statistics of other rows."""
        for name in ("rows", "positives", "kept_rows", "weight", "click_weight"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.are_counts |= other.are_counts
        self.fingerprint.merge(other.fingerprint)

    def check(self) -> None:
        """Raise `DataError` unless the rows that were kept hold both classes."""
        if not self.rows:
            raise DataError("there are no rows to train on")
        if 0 < self.click_weight < self.weight:
            return
        if self.are_counts:
            raise DataError("none or all of the impressions were clicked, and training needs both kinds")
        if self.positives in (0, self.rows):
            label = int(self.positives > 0)
            raise DataError(f"every row has the label {label}: one class, and training needs both")
        raise DataError("only one class is left after zero weights and down-sampling; training needs both")


@dataclass(frozen=True)
class Loaded:
    """A log as training takes it. Weights have been divided by their mean, unless they count impressions."""

    schema: Schema
    data: Dataset
    statistics: LabelStatistics
    base_rate: float
    named_crosses: tuple[tuple[str, ...], ...]
    copies: int = 0
    """How many rows were left out for being copies."""
    positions: PositionEffects | None = None
    """The effects of position, which have been taken out of the rows' weights."""
    curves: tuple[MonotoneCurve, ...] = ()
    """The effects of monotone numbers, which have been taken out likewise, and which scoring adds back."""
    offset: PeriodOffset | None = None
    """The effects of periods, which are treated as `curves` are."""
    id_rows: tuple[str, Rows] | None = None
    """If most rows of an export have an id of their own: its column, and the rows with their real counts."""
    valid: Rows | None = None
    """The user's own validation rows."""
    activity: Activity | None = None
    """The counters of recent activity after all the rows, once the rows have their features."""
    age_weights: AgeWeights | None = None
    """If conversions come late: what has weighted the rows for their age."""
    conversions: Conversions | None = None
    id_tables: tuple[IdTable, ...] = ()
    """The frequencies of ids, and what their co-occurrence says of them."""

    @cached_property
    def profile(self) -> Profile:
        """What the log's times and groups mean for training."""
        profile = Profile.of(self.schema, self.data.sample, self.base_rate, self.named_crosses)
        return replace(profile, id_tables=self.id_tables)

    def facts(self, job: Job) -> LogFacts:
        """Measure what the plan depends on."""
        data = self.data
        dense = dense_ids(self.schema, data.sample, data.size, job.thresholds) if job.settings.search else ()
        return LogFacts(
            data.size,
            len(data.sample),
            cells(job.settings, data.sample),
            is_timed=self.profile.timed,
            is_read_once=not data.rereadable,
            has_validation_rows=self.valid is not None,
            dense_ids=dense,
        )

    def with_decision(self, decision: Decision) -> "Loaded":
        """Report a decision, and return a copy whose schema records it."""
        report([decision])
        return replace(self, schema=self.schema.with_decisions([decision]))

    def with_rows(self, data: Dataset) -> "Loaded":
        """Return a copy with other rows, and their base rate."""
        click_weight, weight = np.sum(list(data.map(_weight_sums)), axis=0).tolist()
        return replace(self, data=data, base_rate=_smoothed_rate(click_weight, weight))


def with_time_limits(schema: Schema, settings: Settings) -> Schema:
    """Return the schema with the `horizon` and the `as_of` of the settings, by which labels are read."""
    horizon = None if settings.horizon is None else seconds(settings.horizon)
    return replace(schema, horizon=horizon, as_of=read_as_of(settings.as_of, schema))


def load(log: Log, job: Job, threads: int) -> Loaded:
    """Read a log once, into a dataset on this machine."""
    statistics = LabelStatistics()
    data = _stored(log, job, statistics, threads)
    statistics.check()
    assert data
    data = data.mapped(partial(in_weight_units, unit=statistics.weight_unit))
    return Loaded(log.schema, data, statistics, statistics.base_rate, job.settings.features.crosses)


def load_validation(log: Log, training: Loaded, job: Job, threads: int) -> Rows:
    """Return a sample of the user's validation rows, weighted as the training rows are."""
    matcher = training.statistics.fingerprint.matcher()

    def matched(chunks: Iterator[Rows]) -> Iterator[Rows]:
        for rows in log.select(chunks) if log.select else chunks:
            matcher.add(rows)
            yield rows

    data = _stored(
        replace(log, select=matched), job.fixing({"negative_rate": 1.0}), LabelStatistics(), threads
    )
    if data is None or not 0 < data.sample.labels.mean(dtype=np.float64) < 1:
        raise DataError("the rows of `valid` must hold both classes")
    overlap = matcher.overlap()
    if overlap.verdict != "none":
        raise DataError(
            f"about {overlap.share:.0%} of the rows of `valid` are training rows, which would make the model "
            "overconfident. Leave them out of one or the other"
        )
    rows = data.draw_slates(len(data.sample)) if log.schema.slate else data.sample
    weight = rows.weights / NUMBER(1 if log.schema.impressions else rows.weights.mean(dtype=np.float64))
    rows = replace(
        rows, weight=weight * np.where(rows.labels > 0, NUMBER(1), NUMBER(job.settings.negative_rate))
    )
    if training.age_weights and rows.label_time is not None:
        as_of = log.schema.as_of or time_taken(np.concatenate(list(map(times_in, data.chunks()))))
        rows = training.age_weights.applied(rows, as_of)
    rows = training.positions.debiased(rows) if training.positions else rows
    return without_offsets(rows, (*training.curves, *filter(None, [training.offset])))


def in_weight_units(rows: Rows, unit: float) -> Rows:
    """Return the rows with their weights divided by `unit`."""
    return rows if rows.weight is None and unit == 1 else replace(rows, weight=rows.weights / NUMBER(unit))


def sample_size(job: Job, rows: Rows) -> int:
    """Return how many rows like these are held in memory."""
    return rows_in_memory(cells(job.settings, rows) / len(rows), job)


def cells(settings: Settings, rows: Rows) -> int:
    """Return the size that budgets go by: the rows' keys, numbers and items, and what items cost trees."""
    count = rows.keys.size + rows.numbers.size
    if rows.items and len(rows.items.key):
        count += len(rows.items.key)
        if settings.uses_matrix:  # which has about two features for each cell
            single = min(settings.features.item_columns, len(np.unique(rows.items.key[:100_000])))
            count += len(rows) * (single + len(ITEM_STATISTICS) * (int(rows.items.column.max()) + 1)) // 2
    return max(count, len(rows))


def click_rate(rows: Rows) -> float:
    """Return the rows' weighted share of clicks, which is never 0 or 1."""
    return _smoothed_rate(*_weight_sums(rows))


def _smoothed_rate(click_weight: float, weight: float) -> float:
    return (click_weight + 0.5) / (weight + 1)


def _weight_sums(rows: Rows) -> tuple[float, float]:
    weights = rows.weights.astype(np.float64)
    return float((weights * rows.labels).sum()), float(weights.sum())


def _check_width(nbytes: int, rows: int, settings: Settings) -> None:
    """Refuse rows so wide that even the smallest sample, and its tokens, would not fit."""
    if nbytes > _WIDEST_SHARE * settings.memory_bytes:
        raise SettingError(
            f"the first {rows:,} rows take {nbytes / 2**20:,.0f} MB, and training on them takes "
            f"several times that, more than `memory` {settings.memory}. Raise it, or shorten the rows' lists"
        )


def _stored(log: Log, job: Job, statistics: LabelStatistics, threads: int) -> StoredDataset | None:
    seed = job.settings.seed
    random = shuffling(seed)
    with progress.step("Reading", log.source.size) as advance:
        chunks = statistics.kept(log.rows(threads, advance), job)
        first = next(chunks, None)
        if first is None:
            return None
        stored_bytes = int(job.thresholds.stored_share * job.settings.memory_bytes)
        ordered = (ranked(rows, random.random(len(rows)), seed) for rows in chain([first], chunks))
        return StoredDataset.build(ordered, Budget(stored_bytes, sample_size(job, first), threads))

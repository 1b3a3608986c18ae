"""The path of an event: the joiner, the filter of known rows, the guard, and then the model.

No result depends on how the events fall into batches.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError
from ctr.model.model import Model
from ctr.streaming.guard import Guard, GuardNotes, Withheld
from ctr.streaming.joiner import Events, Joiner
from ctr.streaming.known import KnownRows
from ctr.streaming.refresh import Refresher, RefreshNotes
from ctr.streaming.reports import Meter, Report
from ctr.streaming.settings import StreamSettings

# The join key is refused if, among a stream's first impressions, both too many and too great a share have
# the id of a different impression.
_FIRST_IMPRESSIONS = 100_000
_MOST_AMBIGUOUS = 20
_MOST_AMBIGUOUS_SHARE = 0.02


@dataclass
class PipelineNotes:
    """The part of a pipeline's state that is not arrays. Checkpoints store it."""

    total: Meter
    """The metrics of all the rows learned."""
    recent: Meter
    """The metrics of the rows since the last `metrics` report."""
    latest: dict[str, int | float | None]
    """The figures of the last `metrics` report."""
    start_time: float | None
    """Rows before this time are skipped. The stream's first run sets it."""
    early_rows: int
    """How many rows were skipped for that reason."""
    guard: GuardNotes | None
    """None starts a new guard."""
    refresh: RefreshNotes | None
    """None starts a new cycle of challengers, if the settings allow any."""

    @staticmethod
    def new(settings: StreamSettings) -> "PipelineNotes":
        """Return the notes of a stream that has read nothing."""
        return PipelineNotes(
            Meter(),
            Meter(),
            latest={},
            start_time=settings.start_time,
            early_rows=0,
            guard=None,
            refresh=None,
        )


class Pipeline:
    """Teaches `model` the events that it is fed, going on from `notes` and `arrays`.

    It changes `model` and `notes` in place. `known_rows` is the fingerprint of the model that the stream
    began with; the rows that it recognises are skipped.
    """

    def __init__(
        self, model: Model, known_rows: Fingerprint | None, settings: StreamSettings, notes: PipelineNotes,
        arrays: State, withheld: Withheld, threads: int, report: Callable[[Report], None],
    ) -> None:  # fmt: skip
        if settings.refresh_rows and not model.settings.batch_members:
            raise SettingError("`refresh_rows` regrows trees, and this model has none")
        if settings.start_time is not None and not (model.schema.time or settings.window):
            raise SettingError("`start` names a time, and the model has no time column; use latest")
        self.model = model
        self.settings = settings
        self.notes = notes
        self._on_report = report
        self._pool = ThreadPoolExecutor(threads) if threads > 1 and len(model.settings.members) > 1 else None
        for ensemble in model.ensembles:
            half_life = settings.half_life or ensemble.settings.half_life
            ensemble.settings = replace(ensemble.settings, half_life=half_life)
        # Learned rows are added to the model's fingerprint, which must not change `known_rows`.
        model.fingerprint = copy.deepcopy(model.fingerprint)

        self._known = KnownRows(known_rows, part(arrays, "known"))
        self.guard = Guard(model, withheld, notes.guard, part(arrays, "guard"))
        self.joiner = None
        if settings.window:
            self.joiner = Joiner(
                settings.window, settings.lateness, settings.max_pending, part(arrays, "joiner")
            )
        self._refresher = None
        if settings.refresh_rows != 0:
            self._refresher = Refresher(model, settings, threads, notes.refresh, part(arrays, "refresh"))
        # The guard and the refresher keep their notes current, in place.
        notes.guard = self.guard.notes
        notes.refresh = self._refresher.notes if self._refresher else None

    @property
    def rows_learned(self) -> int:
        """The rows learned over all runs of the stream."""
        return self.notes.total.rows

    def apply_guard_settings(self) -> None:
        """Act on what the operator has decided about the guard since the last run."""
        if not self.settings.guard:
            self._learn(self.guard.release_all())
        if self.settings.accept:
            self._learn(self.guard.accept(self.settings.accept))
        if self.settings.accept_rate:
            self._learn(self.guard.accept_rate(self.settings.accept_rate))

    def feed(self, arrived: Rows | Events | None) -> None:
        """Take labelled rows, or impressions and clicks, and learn whatever they make ready."""
        if isinstance(arrived, Events):
            assert self.joiner
            arrived = self.joiner.join(arrived)
            self._check_join_key(self.joiner.counts)
        if arrived:
            self._learn(self._admit(arrived))

    def flush(self) -> None:
        """Decide on the waiting rows, once the source has ended. Windows close only with `complete`."""
        if self.joiner and self.settings.complete:
            self.feed(self.joiner.flush())
        rows = self._known.presumed_new()
        self._known.waiting.clear()
        if self.settings.guard:
            self._learn(self.guard.flush(rows))
        elif rows:
            self._learn_rows(rows)

    def preview(self) -> Model:
        """Return the model as it would be after the waiting rows that look sound. Nothing is changed."""
        rows = self._known.presumed_new()
        if self.settings.guard:
            rows = self.guard.presumed_sound(rows)
        if not rows:
            return self.model
        model = replace(self.model.copy(), fingerprint=copy.deepcopy(self.model.fingerprint))
        _learn_and_remember(model, rows, self._pool)
        return model

    def take_waiting_rows(self) -> list[Rows]:
        """Remove and return the labelled rows that wait in memory, oldest first."""
        waiting = self.guard.drain()
        if self._known.waiting:
            waiting.append(self._known.waiting.pop())
        return waiting

    def status(self) -> dict[str, Any]:
        """Return the pipeline's figures for the summary and status.json."""
        return {
            **self.notes.total.figures(),
            "holding": self.guard.reason,
            "withheld": self.guard.withheld,
            "waiting": self.guard.waiting + len(self._known.waiting),
            "skipped": self._known.skipped + self.notes.early_rows,
            **(self.joiner.counts if self.joiner else {}),
        }

    def state(self) -> State:
        """Return the arrays that a restart needs, besides the model's."""
        arrays = {"guard": self.guard.state(), "known": self._known.state()}
        if self.joiner:
            arrays["joiner"] = self.joiner.state()
        if self._refresher:
            arrays["refresh"] = self._refresher.state()
        return nest(arrays)

    def report(self, report: Report) -> None:
        """Pass a report on, with the number of rows learned so far among its figures."""
        self._on_report(replace(report, figures={"learned": self.rows_learned, **report.figures}))

    def _check_join_key(self, counts: dict[str, int]) -> None:
        ambiguous = counts["ambiguous_impressions"]
        impressions = counts["impressions"]
        most_ambiguous = max(_MOST_AMBIGUOUS, _MOST_AMBIGUOUS_SHARE * impressions)
        if impressions <= _FIRST_IMPRESSIONS and ambiguous > most_ambiguous:
            raise DataError(
                f"{ambiguous:,} of {impressions:,} impressions share their {self.settings.id!r} with a "
                "different one, so a click could be for either. "
                "Give `id` the columns that name one ad shown, as in request_id,ad_id"
            )

    def _admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """Yield the rows that pass the start time, the filter of known rows and the guard, with reports."""
        if self.notes.start_time is not None and rows.time is not None:
            is_early = rows.time < self.notes.start_time
            self.notes.early_rows += int(np.count_nonzero(is_early))
            rows = rows.where(~is_early)
        for item in self._known.admit(rows):
            if isinstance(item, Rows) and self.settings.guard:
                yield from self.guard.admit(item)
            else:
                yield item

    def _learn(self, items: Iterable[Rows | Report]) -> None:
        for item in items:
            if isinstance(item, Rows):
                self._learn_rows(item)
            else:
                self.report(item)

    def _learn_rows(self, rows: Rows) -> None:
        """Learn rows in pieces, each of which ends where a report or a step of the refresher is due."""
        notes = self.notes
        start = 0
        while start < len(rows):
            size = max(self.settings.report_rows - notes.recent.rows, 1)
            if self._refresher:
                size = min(size, self._refresher.rows_to_next_step)
            piece = rows.span(start, start + size)
            start += len(piece)
            probability = _learn_and_remember(self.model, piece, self._pool)
            notes.total.add(piece, probability)
            notes.recent.add(piece, probability)
            if notes.recent.rows >= self.settings.report_rows:
                self._report_metrics()
            if self._refresher and (report := self._refresher.observe(piece, probability, self._pool)):
                self.report(report)

    def _report_metrics(self) -> None:
        recent = self.notes.recent
        self.notes.recent = Meter()
        self.notes.latest = recent.figures()
        self.report(Report("metrics", f"{self.rows_learned:,} rows: {recent}", self.notes.latest))


def _learn_and_remember(model: Model, rows: Rows, pool: Executor | None) -> Array:
    """Learn rows, and add them to the model's fingerprint so that no later stream teaches them again."""
    if model.fingerprint:
        model.fingerprint.add(rows if model.schema.time else replace(rows, time=None))
    return model.learn_rows(rows, pool)

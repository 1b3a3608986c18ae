"""The path of an event. An impression is served and counted when it arrives, and learned when it has a label.

    impressions and clicks:  order of time -> served -> joiner -> filter of known rows -> guard -> learned
    labelled rows:           filter of known rows -> order of time -> served -> delay -> guard -> learned

First of all, the events that a file repeats from earlier files are dropped. Rows that may yet convert are
weighted for their age just before the guard: joined ones by `Ripening`, which also adds their later
corrections, and labelled ones by `LogClock`.

No result depends on how the events fall into batches.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from ctr._core.durations import in_words
from ctr._core.state import State, nest, part
from ctr.dataset.known import KnownRows
from ctr.dataset.order import mixed_order, order_within_requests
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError, suggest
from ctr.features.slates import without_oversized_slates
from ctr.model.conversions.log_clock import LogClock
from ctr.model.conversions.ripening import Ripening, default_horizon
from ctr.model.conversions.segment_store import SegmentStore
from ctr.model.label_delay import LabelDelay
from ctr.model.model import Model
from ctr.streaming.event_order import EventOrder
from ctr.streaming.guard import Guard, GuardNotes, Referee, Verdict, Withheld
from ctr.streaming.intake import ImpressionIntake
from ctr.streaming.joiner import Events, Joiner
from ctr.streaming.overlaps import Overlaps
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
    clicks_at_reports: list[tuple[int, int]] = field(default_factory=list)
    """The joiner's clicks, and its late or orphan ones, at each of the last two `metrics` reports."""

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

    It changes `model` and `notes` in place. `first` is the model that the stream began with; the rows that
    its fingerprint recognises are skipped. With `has_many_files`, so are the rows that a file repeats from
    earlier ones.
    """

    def __init__(
        self, model: Model, first: Model, settings: StreamSettings, notes: PipelineNotes,
        arrays: State, withheld: Withheld, segments: SegmentStore, threads: int,
        report: Callable[[Report], None], has_many_files: bool,
    ) -> None:  # fmt: skip
        if settings.refresh_rows and not model.settings.batch_members:
            raise SettingError("`refresh_rows` regrows trees, and this model has none")
        if settings.start_time is not None and not (model.schema.time or settings.window):
            raise SettingError("`start` names a time, and the model has no time column; use latest")
        if settings.delay and not model.schema.time:
            raise SettingError("`delay` needs a model with a time column")
        for name in settings.accepted_columns:
            if name not in model.schema.feature_names:
                hint = suggest(name, model.schema.feature_names)
                raise SettingError(
                    f"`accept_column` names {name!r}, which is no feature of the model; {hint}"
                )
        self.model = model
        self.settings = settings
        self.notes = notes
        self._on_report = report
        self._pool = ThreadPoolExecutor(threads) if threads > 1 and len(model.settings.members) > 1 else None
        for ensemble in model.ensembles:
            half_life = settings.half_life or ensemble.settings.half_life
            ensemble.settings = replace(ensemble.settings, half_life=half_life)
        # Learned rows are added to the model's fingerprint, which must not change that of `first`.
        model.fingerprint = copy.deepcopy(model.fingerprint)

        self._known = KnownRows(first.fingerprint, part(arrays, "known"))
        self.guard = Guard(model, withheld, notes.guard, part(arrays, "guard"))
        kind: Any = Events if settings.window else Rows
        self._has_many_files = has_many_files
        self._overlaps: Overlaps[Any] = Overlaps(
            kind, bool(model.schema.impressions), part(arrays, "overlaps")
        )
        self._order: EventOrder[Any] = EventOrder(kind, settings.lateness, part(arrays, "order"))
        self._ripening = _ripening(model, first, settings, segments, part(arrays, "ripening"))
        self._clock = LogClock(model, part(arrays, "clock"))
        self.joiner = None
        self._intake = None
        self._delay = LabelDelay(model, settings.delay, part(arrays, "delay"))
        if settings.window:
            self.joiner = Joiner(
                settings.window, settings.lateness, settings.max_pending, part(arrays, "joiner")
            )
            self._intake = ImpressionIntake(model, self.joiner, self._ripening, part(arrays, "intake"))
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

    @property
    def updates(self) -> int:
        """The rows learned and their later corrections, over all runs of the stream."""
        return self.notes.total.rows + self.notes.total.corrections

    @property
    def first_segment(self) -> int:
        """The number of the oldest segment of ripening rows that is still needed."""
        return self._ripening.first_segment if self._ripening else 0

    def apply_guard_settings(self) -> None:
        """Act on what the operator has decided about the guard since the last run."""
        if not self.settings.guard:
            self._learn(self.guard.release_all())
        if self.settings.accept:
            self._learn(self.guard.accept(self.settings.accept))
        if self.settings.accept_rate:
            self._learn(self.guard.accept_rate(self.settings.accept_rate))

    def feed(self, arrived: Rows | Events, begins_file: bool) -> None:
        """Take labelled rows, or impressions and clicks, and learn whatever they make ready.

        With `begins_file`, they are the first of a file, which may repeat the events of earlier files.
        """
        may_repeat = self._has_many_files and arrived.time is not None
        for new in self._overlaps.admit(arrived, begins_file) if may_repeat else [arrived]:
            self.feed_new(new)

    def feed_new(self, arrived: Rows | Events) -> None:
        """Like `feed`, for events that repeat no earlier file."""
        if isinstance(arrived, Rows):
            self._learn(self._admit(arrived))
        elif self.model.schema.slate or (arrived.partition is not None and not self._has_many_files):
            # The joiner waits for each partition, and sorting could split a slate.
            for events in (*self._order.drain(), arrived):
                self._join(events)
        else:
            for events in self._order.admit(arrived):
                self._join(events)

    def flush(self) -> None:
        """Decide on the waiting rows, once the source has ended. Windows close only with `complete`."""
        for new in self._overlaps.drain():
            self.feed_new(new)
        if self._intake is not None:
            for events in self._order.drain():
                self._join(events)
            for rows in self._intake.drain():
                self._learn(self._admit(rows))
            if self.settings.complete and (rows_left := self._intake.joiner.flush()):
                self._learn(self._admit(rows_left))
        if presumed_new := self._known.presumed_new():
            self._learn(self._passed_on(presumed_new))
        self._known.waiting.clear()
        for rows in self._order.drain():
            self._learn(self._delayed(rows))
        for rows in self._delay.drain():
            self._learn(self._ripened(_with_requests_mixed(rows)))
        for rows in self._ripening.drain() if self._ripening else ():
            self._learn(self._guarded(rows))
        if self.settings.guard:
            self._learn(self.guard.flush())

    def preview(self) -> Model:
        """Return the model as it would be after the waiting rows that look sound. Nothing is changed."""
        sorting = [] if self.joiner else self._order.held()
        held = [*self._delay.held(), *sorting, *self._held_by_filters()]
        if self.model.schema.slate:
            held = list(map(without_oversized_slates, held))
        encoder = self.model.ensembles[0].encoder
        held = [encoder.with_context(rows) for rows in held]
        rows = _with_requests_mixed(Rows.concat(held)) if held else None
        if rows:
            rows = (self._ripening or self._clock).preview(rows)
        if self.settings.guard:
            rows = self.guard.presumed_sound(rows)
        if not rows:
            return self.model
        model = self.model.copy()
        _learn_and_remember(model, self._with_step_mixed(rows), self._pool)
        return model

    def verdict(self, model: Model, reference: Model) -> Verdict:
        """Return whether `model` may be published, by its scores and the `reference`'s on recent rows."""
        guard = self.guard
        is_holding = guard.notes.hold is not None
        rows = guard.recent.rows(guard.held(), is_holding)
        if not (rows and self.settings.guard):
            return Verdict()
        earlier = self.notes.clicks_at_reports[0] if len(self.notes.clicks_at_reports) > 1 else (0, 0)
        clicks, unmatched = (now - then for now, then in zip(self._click_counts(), earlier, strict=True))
        trusted = tuple(self.settings.accepted_columns)
        unmatched_share = unmatched / max(clicks, 1)
        referee = Referee(reference, rows, guard.notes.real_rate, trusted, unmatched_share, is_holding)
        return referee.verdict(model)

    def take_waiting_rows(self) -> list[Rows]:
        """Remove and return the labelled rows that wait in memory, oldest first, as they were read.

        Those that have been learned and wait for conversions go to disk, where any model can read them.
        """
        if self._ripening:
            self._ripening.store_rows()
        waiting = [*self.guard.drain(), *self._delay.drain()]
        if self._intake is None:
            waiting += [*self._order.drain(), *self._overlaps.drain()]
        if self._known.waiting:
            waiting.append(self._known.waiting.pop())
        if self._intake is not None:
            waiting += self._intake.drain()
        return [rows.as_read() for rows in waiting]

    def status(self) -> dict[str, Any]:
        """Return the pipeline's figures for the summary and status.json."""
        return {
            **self.notes.total.figures(),
            "holding": self.guard.reason,
            "withheld": self.guard.withheld,
            "waiting": self.guard.waiting
            + len(self._known.waiting)
            + len(self._delay)
            + len(self._order)
            + len(self._overlaps)
            + len(self._intake or ()),
            "skipped": self._known.skipped + self._overlaps.skipped + self.notes.early_rows,
            **(self.joiner.counts if self.joiner else {}),
            # To the joiner, every conversion after its window is late or an orphan.
            **({"late_clicks": 0, **self._ripening.counts} if self._ripening else {}),
        }

    def state(self) -> State:
        """Return the arrays that a restart needs, besides the model's."""
        arrays = {"guard": self.guard.state(), "known": self._known.state(), "delay": self._delay.state()}
        arrays |= {
            "order": self._order.state(),
            "overlaps": self._overlaps.state(),
            "clock": self._clock.state(),
        }
        if self._intake is not None:
            arrays |= {"joiner": self._intake.joiner.state(), "intake": self._intake.state()}
        if self._ripening:
            arrays["ripening"] = self._ripening.state()
        if self._refresher:
            arrays["refresh"] = self._refresher.state()
        return nest(arrays)

    def report(self, report: Report) -> None:
        """Pass a report on, with the number of rows learned so far among its figures."""
        self._on_report(replace(report, figures={"learned": self.rows_learned, **report.figures}))

    def _join(self, events: Events) -> None:
        assert self._intake is not None
        for rows in self._intake.admit(events):
            self._check_join_key(self._intake.joiner.counts)
            self._learn(self._admit(rows))
        self._check_join_key(self._intake.joiner.counts)

    def _click_counts(self) -> tuple[int, int]:
        """Return how many clicks the joiner has had, and how many of them were late or had no impression.

        With a horizon, that shows only a horizon later, and so says nothing of the latest rows.
        """
        if self._ripening or not self.joiner:
            return 0, 0
        counts = self.joiner.counts
        return counts["clicks"], counts["late_clicks"] + counts["orphan_clicks"]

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

    def _held_by_filters(self) -> list[Rows]:
        """Return the rows that the filter of known rows would pass, of those in it and before it."""
        closed = self._intake.held() if self._intake is not None else []
        known = copy.deepcopy(self._known) if closed else self._known
        passed = [item for rows in closed for item in known.admit(self._from_start_time(rows))]
        return [rows for rows in (*passed, known.presumed_new()) if isinstance(rows, Rows) and rows]

    def _from_start_time(self, rows: Rows) -> Rows:
        if self.notes.start_time is None or rows.time is None:
            return rows
        return rows.where(~(rows.time < self.notes.start_time))

    def _admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """Yield the rows that pass the start time and all that follows it, with reports."""
        in_time = self._from_start_time(rows)
        self.notes.early_rows += len(rows) - len(in_time)
        for item in self._known.admit(in_time):
            if isinstance(item, Rows):
                yield from self._passed_on(item)
            else:
                yield Report("skip", "Skipping rows that the model has learned before.")

    def _passed_on(self, rows: Rows) -> Iterator[Rows | Report]:
        """Take new rows to the guard. Unless they have been joined, they are ordered and delayed first."""
        if self.joiner:
            yield from self._ripened(rows)
            return
        is_sortable = rows.time is not None and not self.model.schema.slate
        for ordered in self._order.admit(rows) if is_sortable else [rows]:
            yield from self._delayed(ordered)

    def _delayed(self, rows: Rows) -> Iterator[Rows | Report]:
        for due in self._delay.admit(rows):
            yield from self._ripened(_with_requests_mixed(due))

    def _ripened(self, rows: Rows) -> Iterator[Rows | Report]:
        for each in self._ripening.admit(rows) if self._ripening else [self._clock.admit(rows)]:
            yield from self._guarded(each)

    def _guarded(self, rows: Rows) -> Iterator[Rows | Report]:
        return self.guard.admit(rows) if self.settings.guard else iter([rows])

    def _learn(self, items: Iterable[Rows | Report]) -> None:
        for item in items:
            if isinstance(item, Rows):
                self._learn_rows(self._with_step_mixed(item))
                if self.settings.guard:
                    self.guard.recent.add_learned(item)
            else:
                self.report(item)

    def _with_step_mixed(self, rows: Rows) -> Rows:
        """Mix rows with no time that are sorted by label. Only the guard cuts them alike in every run."""
        if rows.has_requests or not self.settings.guard:
            return rows
        return rows.reordered(mixed_order(rows.labels))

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
            if self._refresher and (report := self._refresher.observe(piece, self._pool)):
                self.report(report)

    def _report_metrics(self) -> None:
        recent = self.notes.recent
        self.notes.recent = Meter()
        self.notes.latest = recent.figures()
        self.notes.clicks_at_reports = [*self.notes.clicks_at_reports[-1:], self._click_counts()]
        self.report(Report("metrics", f"{self.rows_learned:,} rows: {recent}", self.notes.latest))


def _ripening(
    model: Model, first: Model, settings: StreamSettings, store: SegmentStore, state: State
) -> Ripening | None:
    """Keep to the horizon that a stream has had so far, or else take the given one, or else the model's."""
    horizon = settings.horizon or default_horizon(model)
    if not (settings.window and (state or horizon > settings.window)):
        return None
    ripening = Ripening(model, first, settings.window, horizon, store, state)
    if settings.horizon not in (None, ripening.horizon):
        raise SettingError(
            f"this stream's `horizon` is {in_words(ripening.horizon)}. Keep to it, or use a new `state`"
        )
    return ripening


def _with_requests_mixed(rows: Rows) -> Rows:
    return rows.reordered(order_within_requests(rows))


def _learn_and_remember(model: Model, rows: Rows, pool: Executor | None) -> Array:
    """Learn rows, and add them to the model's fingerprint so that no later stream teaches them again."""
    model.remember(rows)
    return model.learn_rows(rows, pool)

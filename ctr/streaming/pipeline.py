"""The path of an event: joiner, known rows, guard, model. Nothing depends on how events fall into batches."""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ctr._core.state import nest, part
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Rows
from ctr.errors import DataError, SettingError
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.streaming.guard import Guard, Withheld
from ctr.streaming.joiner import Events, Joiner
from ctr.streaming.known import KnownRows
from ctr.streaming.refresh import Refresher
from ctr.streaming.reports import Meter, Report
from ctr.streaming.settings import StreamSettings

# Among a stream's first impressions, so many with a shared id show that the key is wrong.
_FIRST_IMPRESSIONS, _LEAST_SHARED, _MOST_SHARED_SHARE = 100_000, 20, 0.02


class Pipeline:
    """Has `model` learn, going on from what `saved` holds. `known` is of the rows that it began with."""

    def __init__(
        self, model: Model, known: Fingerprint | None, settings: StreamSettings, saved: Attachment,
        withheld: Withheld, threads: int, report: Callable[[Report], None],
    ) -> None:  # fmt: skip
        self.model, self.settings, self._report = model, settings, report
        self._pool = ThreadPoolExecutor(threads) if threads > 1 and len(model.settings.members) > 1 else None
        notes, arrays = saved.notes, saved.arrays
        if settings.refresh_rows and not model.settings.batch_members:
            raise SettingError("`refresh_rows` regrows trees, and this model has none")
        if settings.start_time is not None and not (model.schema.time or settings.window):
            raise SettingError("`start` names a time, and the model has no time column; use latest")
        for ensemble in model.ensembles:
            ensemble.settings = replace(
                ensemble.settings, half_life=settings.half_life or ensemble.settings.half_life
            )
        model.fingerprint = copy.deepcopy(model.fingerprint)  # it takes in the rows that are learned
        self.total, self._recent = (Meter(**notes.get(name, {})) for name in ("total", "recent"))
        self.latest: dict[str, Any] = notes.get("latest", {})
        """The figures of the last full report."""
        self._start_time, self._early = notes.get("start_time", settings.start_time), notes.get("early", 0)
        self._known = KnownRows(known, part(arrays, "known"))
        self.guard = Guard(model, withheld, notes.get("guard"), part(arrays, "guard"))
        self.joiner = self._refresher = None
        if settings.window:
            self.joiner = Joiner(
                settings.window, settings.lateness, settings.max_pending, part(arrays, "joiner")
            )
        if settings.refresh_rows != 0:
            self._refresher = Refresher(
                model, settings, threads, notes.get("refresh", {}), part(arrays, "refresh")
            )

    def apply_guard_settings(self) -> None:
        """Act on what the operator has decided since the last run."""
        if not self.settings.guard:
            self._learn(self.guard.trust())
        if self.settings.accept:
            self._learn(self.guard.accept(self.settings.accept))
        if self.settings.accept_rate:
            self._learn(self.guard.accept_rate(self.settings.accept_rate))

    def feed(self, arrived: Rows | Events | None) -> None:
        if isinstance(arrived, Events):
            assert self.joiner
            arrived = self.joiner.join(arrived)
            self._check_ids(self.joiner.counts)
        if arrived:
            self._learn(self._admitted(arrived))

    def flush(self) -> None:
        """The source has ended: decide on the rows that wait. Only a `complete` log's windows are closed."""
        if self.joiner and self.settings.complete:
            self.feed(self.joiner.flush())
        rows = self._known.presumed_new()
        self._known.waiting.keep_last(0)
        self._learn(self.guard.flush(rows) if self.settings.guard else [rows] if rows else [])

    def preview(self) -> Model:
        """The model with the rows that only wait for the next step. Changes nothing."""
        rows = self._known.presumed_new()
        rows = self.guard.presumed_good(rows) if self.settings.guard else rows
        if not rows:
            return self.model
        model = replace(self.model.copy(), fingerprint=copy.deepcopy(self.model.fingerprint))
        _learn_for_good(model, rows, self._pool)
        return model

    def unlearned(self) -> list[Rows]:
        """Remove the labelled rows that wait in memory."""
        return [*self.guard.drain(), *([self._known.waiting.pop()] if self._known.waiting else [])]

    def status(self) -> dict[str, Any]:
        return {
            **self.total.figures(),
            "holding": self.guard.reason,
            "withheld": self.guard.withheld,
            "waiting": self.guard.waiting + len(self._known.waiting),
            "skipped": self._known.skipped + self._early,
            **(self.joiner.counts if self.joiner else {}),
        }

    def attachment(self) -> Attachment:
        """All that goes on from one event to the next, besides the model."""
        notes: dict[str, Any] = {
            "total": asdict(self.total),
            "recent": asdict(self._recent),
            "latest": self.latest,
        }
        notes |= {"guard": self.guard.notes(), "start_time": self._start_time, "early": self._early}
        arrays = {"guard": self.guard.state(), "known": self._known.state()}
        if self.joiner:
            arrays["joiner"] = self.joiner.state()
        if self._refresher:
            notes["refresh"], arrays["refresh"] = self._refresher.notes(), self._refresher.state()
        return Attachment(notes, nest(arrays))

    def tell(self, report: Report) -> None:
        self._report(replace(report, figures={"learned": self.total.rows, **report.figures}))

    def _check_ids(self, counts: dict[str, int]) -> None:
        shared, shown = counts["ambiguous_impressions"], counts["impressions"]
        if shown <= _FIRST_IMPRESSIONS and shared > max(_LEAST_SHARED, _MOST_SHARED_SHARE * shown):
            raise DataError(
                f"{shared:,} of {shown:,} impressions share their {self.settings.id!r} with a different one, "
                "so a "
                "click could be for either. Give `id` the columns that name one ad shown, as in "
                "request_id,ad_id"
            )

    def _admitted(self, rows: Rows) -> Iterator[Rows | Report]:
        if self._start_time is not None and rows.time is not None:
            is_early = rows.time < self._start_time
            rows, self._early = rows.where(~is_early), self._early + int(np.count_nonzero(is_early))
        for item in self._known.admit(rows):
            yield from self.guard.admit(item) if isinstance(item, Rows) and self.settings.guard else [item]

    def _learn(self, items: Iterable[Rows | Report]) -> None:
        for item in items:
            if isinstance(item, Rows):
                self._learn_rows(item)
            else:
                self.tell(item)

    def _learn_rows(self, rows: Rows) -> None:
        start, refresher = 0, self._refresher
        while start < len(rows):
            size = max(self.settings.report_rows - self._recent.rows, 1)
            piece = rows.span(start, start + (min(size, refresher.rows_to_next_step) if refresher else size))
            start += len(piece)
            probability = _learn_for_good(self.model, piece, self._pool)
            self.total.add(piece, probability)
            self._recent.add(piece, probability)
            if self._recent.rows >= self.settings.report_rows:
                recent, self._recent = self._recent, Meter()
                self.latest = recent.figures()
                self.tell(Report("metrics", f"{self.total.rows:,} rows: {recent}", self.latest))
            if refresher and (report := refresher.observe(piece, probability, self._pool)):
                self.tell(report)


def _learn_for_good(model: Model, rows: Rows, pool: Executor | None) -> np.ndarray:
    """Learn rows, and have the fingerprint remember them, so that no later stream teaches them again."""
    if model.fingerprint:
        model.fingerprint.add(rows if model.schema.time else replace(rows, time=None))
    return model.learn_rows(rows, pool)

"""The path of an event: joiner, guard, model. Nothing here depends on how events fall into batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from ctr._core.state import nest, part
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.streaming.guard import Guard, Watch
from ctr.streaming.joiner import Events, Joiner
from ctr.streaming.refresh import Refresher
from ctr.streaming.reports import Meter, Report
from ctr.streaming.settings import REFRESH_ROWS, StreamSettings


class Pipeline:
    """Has `model` learn, going on from what `saved` holds. `first` is the model as the stream began."""

    def __init__(
        self, first: Model, model: Model, settings: StreamSettings, saved: Attachment, threads: int,
        report: Callable[[Report], None],
    ) -> None:  # fmt: skip
        self.model, self.settings, self._report = model, settings, report
        notes, arrays = saved.notes, saved.arrays
        if settings.refresh_rows and not model.spec.batch_members:
            raise SettingError("`refresh_rows` regrows trees, and this model has none")
        for ensemble in model.ensembles:
            ensemble.spec = replace(ensemble.spec, half_life=settings.half_life or ensemble.spec.half_life)
        self.total, self._recent = (Meter(**notes.get(name, {})) for name in ("total", "recent"))
        self._guard = Guard(
            first, Watch(**notes["guard"]) if "guard" in notes else None, part(arrays, "guard")
        )
        self._joiner = self._refresher = None
        if settings.window:
            self._joiner = Joiner(
                settings.window, settings.max_pending, settings.guard, part(arrays, "joiner")
            )
        period = REFRESH_ROWS if settings.refresh_rows is None else settings.refresh_rows
        if period and model.spec.batch_members:
            self._refresher = Refresher(
                model, period, threads, notes.get("refresh", {}), part(arrays, "refresh")
            )

    def apply_guard_settings(self) -> None:
        """Act on what the operator has decided since the last run."""
        if not self.settings.guard:
            self._learn(self._guard.flush(trusting=True))
        elif self.settings.accept_rate:
            self._learn(self._guard.accept(self.settings.accept_rate))

    def feed(self, arrived: Rows | Events) -> None:
        if isinstance(arrived, Rows):
            self._learn(self._guarded([arrived]))
        else:
            assert self._joiner
            self._learn(self._guarded(self._joiner.join(arrived)))

    def flush(self) -> None:
        """The source has ended: close every window, and decide on the rows that wait for the guard."""
        if self._joiner:
            self._learn(self._guarded(self._joiner.flush()))
        self._learn(self._guard.flush())

    def preview(self) -> Model:
        """The model with the rows that only wait for the guard's next step. Changes nothing."""
        rows = self._guard.presumed_good()
        if rows is None:
            return self.model
        model = self.model.copy()
        model.learn_rows(rows)
        return model

    def status(self) -> dict[str, Any]:
        joiner, guard = self._joiner, self._guard
        return {
            **self.total.figures(),
            "holding": (joiner and joiner.reason) or guard.watch.reason,
            "withheld": guard.watch.withheld,
            "waiting": guard.waiting,
            **(joiner.counts if joiner else {}),
        }

    def attachment(self) -> Attachment:
        """All that goes on from one event to the next, besides the model."""
        notes = {
            "total": asdict(self.total),
            "recent": asdict(self._recent),
            "guard": asdict(self._guard.watch),
        }
        arrays = {"guard": self._guard.state()}
        if self._joiner:
            arrays["joiner"] = self._joiner.state()
        if self._refresher:
            notes["refresh"], arrays["refresh"] = self._refresher.notes(), self._refresher.state()
        return Attachment(notes, nest(arrays))

    def _guarded(self, items: Iterable[Rows | Report]) -> Iterator[Rows | Report]:
        for item in items:
            yield from self._guard.admit(item) if self.settings.guard and isinstance(item, Rows) else [item]

    def _learn(self, items: Iterable[Rows | Report]) -> None:
        run: Any
        for are_rows, run in groupby(items, lambda item: isinstance(item, Rows)):
            if are_rows:  # joined, since the model is quicker on long runs than on the guard's steps
                self._learn_rows(Rows.concat(list(run)))
            else:
                for report in run:
                    self._tell(report)

    def _learn_rows(self, rows: Rows) -> None:
        start, refresher = 0, self._refresher
        while start < len(rows):
            size = max(self.settings.report_rows - self._recent.rows, 1)
            piece = rows.span(start, start + (min(size, refresher.rows_to_next_step) if refresher else size))
            start += len(piece)
            probability = self.model.learn_rows(piece)
            self.total.add(piece, probability)
            self._recent.add(piece, probability)
            if self._recent.rows >= self.settings.report_rows:
                recent, self._recent = self._recent, Meter()
                self._tell(Report("metrics", f"{self.total.rows:,} rows: {recent}", recent.figures()))
            if refresher and (report := refresher.observe(piece, probability)):
                self._tell(report)

    def _tell(self, report: Report) -> None:
        self._report(replace(report, figures={"learned": self.total.rows, **report.figures}))

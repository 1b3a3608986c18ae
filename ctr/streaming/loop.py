"""The stream's loop: read, learn, checkpoint, publish."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from threading import Event
from typing import Any

import numpy as np

from ctr._core.output import StrPath
from ctr._core.threads import default_threads
from ctr.errors import CTRError, SettingError
from ctr.model import store
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.schema import ReadOptions
from ctr.streaming.decoding import Decoder, Faults
from ctr.streaming.folder import DEAD_LETTERS, REPORTS, StateFolder
from ctr.streaming.handover import handed_over, unlearned_by
from ctr.streaming.joiner import COUNTS
from ctr.streaming.monitor import serving_metrics
from ctr.streaming.pipeline import Pipeline
from ctr.streaming.reports import Report
from ctr.streaming.schedule import Schedule
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources import Records, open_stream

_log = logging.getLogger("ctr")

_BATCH_RECORDS = 8192
_BAD_EVENTS_LOGGED = 5
_STATUS_SECONDS = 10


def stream(
    model: StrPath,
    source: StrPath,
    state: StrPath,
    settings: StreamSettings | None = None,
    reading: ReadOptions | None = None,
    *,
    threads: int | None = None,
    report: Callable[[Report], None] = lambda report: None,
    stop: Event | None = None,
) -> Report:
    """Keep the model in the file `model` learning from `source`, until that ends or `stop` is set.

    The current model is `model.ctr` in the folder `state`. Returns the summary.
    """
    folder, first = StateFolder(state), store.load(model)
    first.require_learning()
    if folder.overwrites(model):
        raise SettingError(
            f"{model}: the stream overwrites this file. To go on, give the model that it began with; "
            "to go back to one of its own, see ctr rollback"
        )
    with open(model, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    settings, reading = settings or StreamSettings(), reading or ReadOptions()
    with folder.locked(), ExitStack() as stack:
        run = _Run(first, digest, source, folder, settings, reading, threads or default_threads(), report)
        if settings.metrics_port is not None:
            stack.enter_context(
                serving_metrics(settings.metrics_host, settings.metrics_port, lambda: run.status)
            )
        return run.until(stop or Event())


def _stored_join(window: float | None, **columns: str | None) -> str | None:
    """The join's settings as checkpoints hold them. This text is a stored format, and must not change."""
    if not window:
        return None
    return f"{window:g}s" + "".join(f", --{name} {column}" for name, column in columns.items())


def _described_join(stored: str | None) -> str:
    """What `_stored_join` wrote, for a message."""
    if stored is None:
        return "without `window`"
    window, *columns = re.split(r", --(\w+) ", stored)
    settings = [("window", window), *zip(columns[::2], columns[1::2], strict=True)]
    return "with " + ", ".join(f"`{name}={value!r}`" for name, value in settings)


class _Run:
    def __init__(
        self, first: Model, digest: str, source: StrPath, folder: StateFolder, settings: StreamSettings,
        reading: ReadOptions, threads: int, report: Callable[[Report], None],
    ) -> None:  # fmt: skip
        self.folder, self.settings, self.reading, self.report = folder, settings, reading, report
        self.first, self.where, self.threads = first, os.fspath(source), threads
        join = _stored_join(settings.window, id=settings.id, time=Decoder(first, reading, settings).time)
        self.origin = {"model": digest, "window": join}
        self.schedule = Schedule(settings.checkpoint_rows)
        self.version, self.status_at = folder.versions.current(), time.monotonic()
        self.published_at = folder.model.stat().st_mtime if folder.model.exists() else None
        model, saved = self._resume() or (first.copy(), Attachment({}, {}))
        self.counts = {"events": 0, "bad_events": 0, "bad_files": 0, "lost_events": 0} | saved.notes.get(
            "counts", {}
        )
        self.event_time: float | None = saved.notes.get("event_time")
        self.is_new, self.is_adopting = not saved.notes, saved.notes.get("origin", self.origin) != self.origin
        self.published = self.version.rows if self.version and not self.is_new else None
        """The rows that the stream had learned when it published the served model."""
        self._assemble(model, saved)
        folder.rewind(saved)
        self.files = self.pipeline.guard.files
        self.at_start = self._figures()
        self.warned = self.at_start.copy()
        self.status = self._status()

    def until(self, stop: Event) -> Report:
        if not self.is_new:
            _log.info(f"Going on after {self.counts['events']:,} events.")
        elif self.settings.starts_at_end:
            self.source.skip_to_end()
        elif self.first.fingerprint is None and self.settings.start_time is None:
            _log.warning(
                "This model is of format version 1, and cannot recognise its training rows. If the source "
                "holds them, begin after them with `start`."
            )
        self._roll_back()
        if self.is_adopting:
            self._adopt()
        elif self.is_new:
            self._checkpoint()
        self.pipeline.apply_guard_settings()
        if reason := self.pipeline.guard.reason:
            _log.warning(f"The guard is holding. {reason}")
        while (ended := self._read(stop)) is None:
            self._roll_back()
        self._checkpoint(publish=not ended, preview=True)
        if ended:
            # After the checkpoint, so that if the source grows, the next run goes on as if it had not ended.
            self.pipeline.flush()
            self._publish(self.pipeline.model)
        return self._summary()

    def _assemble(self, model: Model, saved: Attachment) -> None:
        self.decoder = Decoder(model, self.reading, self.settings)
        self.source = open_stream(
            self.where, self.settings, self.decoder.parser, saved.notes.get("source"), self.folder.path
        )
        self.pipeline = Pipeline(
            model,
            self.first.fingerprint,
            self.settings,
            saved,
            self.folder.withheld,
            self.threads,
            self._tell,
        )

    def _resume(self) -> tuple[Model, Attachment] | None:
        checkpoint = self.folder.load()
        if checkpoint is None:
            return None
        notes, path = checkpoint[1].notes, self.folder.path
        if not (notes["counts"]["events"] or notes.get("began_at_end")):  # A false start binds it to nothing.
            self.folder.rewind(checkpoint[1])
            return None
        if notes["origin"]["model"] != self.origin["model"] and not self.settings.adopt:
            raise SettingError(
                f"{path}: this stream began with another model. Give that one to go on, "
                "or add `adopt` to hand the stream over to this one"
            )
        if (window := notes["origin"]["window"]) != self.origin["window"]:
            raise SettingError(
                f"{path}: this stream runs {_described_join(window)}. Keep to that, or stream from "
                f"{self.folder.model} with a new `state` folder and `start='latest'`"
            )
        return checkpoint

    def _adopt(self) -> None:
        """Go on with the model that this run was given. The rows that wait are new to it, or are skipped."""
        old, waiting = self.pipeline.model.schema, self.pipeline.unlearned()
        self._hand_over(self.first.copy())
        self.pipeline.tell(Report("adopt", "Going on with the new model, from the same place."))
        for rows in waiting:
            self.pipeline.feed(unlearned_by(self.first, rows, old))
        self._checkpoint(is_final=True)

    def _roll_back(self) -> None:
        """Take up a request of `ctr rollback`, if there is one. The rows that wait may be bad, and are
        dropped."""
        versions = self.folder.versions
        with versions.locked():
            if not versions.request.exists():
                return
            self._hand_over(store.load(versions.request))
            self.version = versions.current()
            number = self.version and self.version.number
            self.pipeline.tell(Report("rollback", f"Going on from version {number}.", {"version": number}))
            self._checkpoint(publish=False, is_final=True)
            self.is_adopting = False
            self.published = self.pipeline.total.rows
            versions.request.unlink()

    def _hand_over(self, model: Model) -> None:
        source, old = self.source, self.pipeline.model.schema
        if not source.may_reopen and self.counts["events"] > self.at_start["events"] and old != model.schema:
            raise CTRError(
                "that version reads other columns, so a pipe cannot go on with it: start the stream again"
            )
        self._assemble(model, handed_over(self._attachment(), old, model.schema))
        self.source = self.source if source.may_reopen or old != model.schema else source
        self.published = None

    def _read(self, stop: Event) -> bool | None:
        """Whether the source ended, rather than the stream being stopped; `None` if a rollback is asked
        for."""
        size, previewed = min(self.settings.checkpoint_rows or _BATCH_RECORDS, _BATCH_RECORDS), False
        with closing(self.source.batches(size)) as batches:
            while not (stop.is_set() and self.source.may_stop):
                if self.folder.versions.request.exists():
                    if self.source.may_reopen:
                        return None
                    self._roll_back()
                try:
                    batch = next(batches)
                except StopIteration:
                    return True
                except CTRError:
                    # The source failed between batches, so all that is learned is whole.
                    self._checkpoint(preview=True)
                    raise
                if batch:
                    self._take(batch)
                    previewed = False
                if not previewed and self.schedule.is_due(is_idle=not batch):
                    previewed = not batch
                    self._checkpoint(preview=previewed)
                self.status = self._status()
                if time.monotonic() - self.status_at > _STATUS_SECONDS and not self.schedule.unsaved:
                    self._write_status()
        return False

    def _take(self, batch: Records) -> None:
        decode = self.decoder.events if self.settings.window else self.decoder.rows
        arrived, faults = decode(batch)
        if faults:
            self._set_aside(batch, faults)
        self.pipeline.feed(arrived)
        self.counts["events"] += batch.count
        self.schedule.unsaved += batch.count
        if arrived.time is not None and len(latest := arrived.time[np.isfinite(arrived.time)][-15:]):
            self.event_time = float(np.median(latest))

    def _set_aside(self, batch: Records, faults: Faults) -> None:
        places = batch.places()
        letters = [
            {"at": places[at], "reason": reason, "record": batch.written(at).decode(errors="surrogateescape")}
            for at, reason in faults
        ]
        self.folder.append(DEAD_LETTERS, letters)
        logged = self.counts["bad_events"] - self.at_start["bad_events"]
        for letter in letters[: max(_BAD_EVENTS_LOGGED - logged, 0)]:
            _log.warning(f"Set aside {letter['at']}: {letter['reason']}")
        self.counts["bad_events"] += len(letters)

    def _tell(self, report: Report) -> None:
        self.folder.append(REPORTS, [report.to_dict()])
        self.report(report)

    def _attachment(self) -> Attachment:
        self.counts["lost_events"] += self.source.take_lost()
        if damaged := self.source.take_damaged():
            self.folder.append(DEAD_LETTERS, damaged)
            self.counts["bad_files"] += len(damaged)
        own = self.pipeline.attachment()
        notes = {"origin": self.origin, "counts": self.counts, "source": self.source.bookmark()}
        notes |= {"event_time": self.event_time, "began_at_end": self.settings.starts_at_end}
        return Attachment(own.notes | notes, own.arrays)

    def _checkpoint(self, publish: bool = True, preview: bool = False, is_final: bool = False) -> None:
        started, folder = time.monotonic(), self.folder
        folder.save(self.pipeline.model, self._attachment(), is_final)
        # The checkpoint before may need its own withheld rows.
        earlier, self.files = self.files, self.pipeline.guard.files
        folder.withheld.keep_only(earlier | self.files)
        written = folder.checkpoint.stat().st_size
        if publish and self._publish(self.pipeline.preview() if preview else self.pipeline.model):
            written += folder.model.stat().st_size
        self.schedule.saved(started, written)

    def _publish(self, model: Model) -> bool:
        """Whether the model was new, and was written."""
        ahead = model.ensembles[0].rows_learned - self.pipeline.model.ensembles[0].rows_learned
        rows = self.pipeline.total.rows + ahead
        if is_written := rows != self.published and self.folder.versions.publish(
            model, rows, self.settings.compact
        ):
            self.published, self.published_at = rows, time.time()
            self.version = self.folder.versions.current()
        self._write_status()
        return is_written

    def _write_status(self) -> None:
        status = self.status = self._status()
        self.folder.write_status(status)
        self.status_at = time.monotonic()
        advice = {
            "bad_events": f"bad events are in {self.folder.path / DEAD_LETTERS}",
            "overflow_impressions": "impressions were left out for want of room; raise `max_pending`",
            "misdated_impressions": "impressions were dated far in the future, and were left out",
            "late_impressions": "impressions came after their windows had closed, and were left out",
            "ambiguous_impressions": "impressions shared their id with a different one, and were left out",
        }
        for name, text in advice.items():
            if status.get(name, 0) > 2 * self.warned.get(name, 0):
                self.warned[name] = status[name]
                _log.warning(f"{status[name]:,} {text}.")

    def _figures(self) -> dict[str, Any]:
        return self.counts | self.pipeline.status()

    def _status(self) -> dict[str, Any]:
        now, joiner = time.time(), self.pipeline.joiner
        return self._figures() | {
            "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds"),
            "position": self.source.place(),
            "event_time": self.event_time,
            "lag_seconds": self.event_time and now - self.event_time,
            "lag_events": self.source.lag,
            "click_lag_seconds": joiner and joiner.click_lag,
            "version": self.version and self.version.number,
            "published_at": self.published_at,
            "latest": self.pipeline.latest,
        }

    def _summary(self) -> Report:
        status = self._figures()
        new = status["events"] - self.at_start["events"]
        counted = (
            "bad_events",
            "bad_files",
            "lost_events",
            "skipped",
            "withheld",
            "waiting",
            "pending",
            *COUNTS[2:],
        )
        counts = ", ".join(
            f"{name.replace('_', ' ')} {status[name]:,}" for name in counted if status.get(name)
        )
        is_open = status.get("pending") and not self.settings.follow
        message = (
            f"Read {new:,} new events. Learned {status['rows']:,} rows in all: {self.pipeline.total}."
            + (f" {counts.capitalize()}." if counts else "")
            + (" If no more clicks will come, `complete` closes the open windows." if is_open else "")
            + (" The guard is holding." if status["holding"] else "")
            + f" The model is {self.folder.model}"
        )
        return Report("summary", message, status | {"new_events": new})

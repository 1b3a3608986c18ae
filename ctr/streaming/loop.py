"""The stream's main loop: read, learn, checkpoint, publish."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from datetime import UTC, datetime
from threading import Event
from typing import Any, Literal

from ctr._core.output import StrPath
from ctr._core.state import State, nest
from ctr._core.threads import default_threads
from ctr.dataset.order import stream_time
from ctr.errors import CTRError, SettingError
from ctr.model import store
from ctr.model.fresh_counts import write_fresh_counts
from ctr.model.model import Model
from ctr.schema import ReadOptions
from ctr.streaming.bookmarks import FilesBookmark
from ctr.streaming.checkpoint import (
    Checkpoint,
    CheckpointNotes,
    EventCounts,
    JoinSettings,
    Origin,
    refusing_malformed,
)
from ctr.streaming.decoding import Decoder
from ctr.streaming.event_order import new_order_state
from ctr.streaming.folder import DEAD_LETTERS, REPORTS, StateFolder
from ctr.streaming.handover import hand_over, rows_for_new_model
from ctr.streaming.joiner import ANOMALY_COUNTS
from ctr.streaming.monitor import serving_metrics
from ctr.streaming.pipeline import Pipeline, PipelineNotes
from ctr.streaming.publisher import Publisher
from ctr.streaming.reports import Report
from ctr.streaming.schedule import Schedule
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources import Records, open_stream
from ctr.streaming.sources.base import Faults

_log = logging.getLogger("ctr")

_BATCH_RECORDS = 8192
_BAD_EVENTS_LOGGED = 5  # in each run; all of them go to the dead letters
_STATUS_SECONDS = 10
_COUNTS_SECONDS = 2
# The summary's message gives these counts where they are not zero.
_SUMMARY_COUNTS = (
    "bad_events", "bad_files", "lost_events", "skipped", "withheld", "waiting", "pending", "ripening",
    "late_positives", "other_events", *ANOMALY_COUNTS,
)  # fmt: skip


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
    """Keep a model learning from a source of events, until the source ends or `stop` is set.

    Each row is scored when it arrives, and learned when its label has come. The current model is published
    as `model.ctr` in the state folder. After a crash, the same call resumes from the last checkpoint, and
    ends with the same model as an unbroken run, unless the source is a pipe. See docs/streaming.md.

    Args:
        model: The file of the model to begin with. It is never changed. Give the same file on every run,
            unless `settings.adopt` is set.
        source: A file, folder, glob or named pipe; `-` for standard input; or a `kafka://`, `redis://` or
            `rediss://` URL.
        state: The folder for checkpoints, published models and journals. It is created if need be.
        settings: The stream's options. By default, labelled rows are learned up to the source's end.
        reading: How the records are written. By default, that is worked out from the first ones.
        threads: How many threads to use; by default, one a core. The model does not depend on it.
        report: Called with each report as it is made, but not with the summary.
        stop: An event that another thread or a signal handler may set. The stream then checkpoints,
            publishes and returns.

    Returns:
        The summary. Its `figures` cover all runs on this folder, except `new_events`, which counts this
        run's. `figures["holding"]` says why the guard is withholding rows or the model, or is None.

    Raises:
        SettingError: If the settings do not suit the model or the source, or if the folder belongs to
            another model, source or join.
        DataError: If the source cannot be read for this model, or no longer holds what was read from it.
        ModelFileError: If the model or the checkpoint cannot be read.
        CTRError: If the model can only score, another stream is running on the folder, or a broker cannot
            be reached.
    """
    folder = StateFolder(state)
    first = store.load(model)
    first.require_learning()
    if folder.overwrites(model):
        raise SettingError(
            f"{model}: the stream overwrites this file. To go on, give the model that it began with; "
            "to go back to one of its own, see ctr rollback"
        )
    with open(model, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    settings = settings or StreamSettings()
    reading = reading or ReadOptions()
    with folder.locked(), ExitStack() as stack:
        run = _Run(first, digest, source, folder, settings, reading, threads or default_threads(), report)
        if settings.metrics_port is not None:
            stack.enter_context(
                serving_metrics(settings.metrics_host, settings.metrics_port, lambda: run.status)
            )
        return run.until(stop or Event())


class _Run:
    """One run of a stream on a locked state folder. `first` is the model that the caller gave."""

    def __init__(
        self, first: Model, digest: str, source: StrPath, folder: StateFolder, settings: StreamSettings,
        reading: ReadOptions, threads: int, report: Callable[[Report], None],
    ) -> None:  # fmt: skip
        self.first = first
        self.source_address = os.fspath(source)
        self.folder = folder
        self.settings = settings
        self.reading = reading
        self.threads = threads
        self.on_report = report
        self.origin = Origin(digest, JoinSettings.of(settings, Decoder(first, reading, settings).time_column))
        self.schedule = Schedule(settings.checkpoint_rows)
        self.status_written_at = time.monotonic()
        self.counts_written_at = time.monotonic()
        self.has_fresh_counts = False
        """Whether events have come since the counts of impressions were last written."""

        checkpoint = self._checkpoint_to_resume()
        self.is_new = checkpoint is None
        self.bound_origin = checkpoint.notes.origin if checkpoint else self.origin
        """What the folder is bound to. It differs from this run's `origin` until the model is adopted."""
        self.began_at_end = checkpoint.notes.began_at_end if checkpoint else settings.starts_at_end
        self.counts = checkpoint.notes.counts if checkpoint else EventCounts()
        self.event_time = checkpoint.notes.event_time if checkpoint else None
        self.publisher = Publisher(folder.versions, first, settings.compact, checkpoint is not None)
        self._assemble(checkpoint)
        if checkpoint:
            folder.rewind_journals(checkpoint.notes)

        self.withheld_files = self.pipeline.guard.files
        """The files of withheld rows that the latest checkpoint refers to."""
        self.first_segment = self.pipeline.first_segment
        """The oldest segment of ripening rows that the latest checkpoint refers to."""
        self.counts_at_start = replace(self.counts)
        self.figures_last_warned = self._figures()
        self.status = self._status()

    def until(self, stop: Event) -> Report:
        """Learn until the source ends or `stop` is set, and return the summary."""
        self._begin()
        while (outcome := self._read(stop)) == "rollback":
            self._roll_back_if_asked()
        has_ended = outcome == "ended"
        self._checkpoint(publish=not has_ended, preview=True)
        if has_ended:
            # After the checkpoint, so that if the source grows, the next run goes on as if it had not ended.
            self.pipeline.flush()
            self._publish(self.pipeline.model)
        return self._summary()

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        """Return the folder's checkpoint, after checking that it belongs to this run's model and join."""
        checkpoint = self.folder.load(self.settings)
        if checkpoint is None:
            return None
        notes = checkpoint.notes
        # Ignore a checkpoint that has consumed no events, so that a mistaken first run can be corrected.
        if not (notes.counts.events or notes.began_at_end):
            self.folder.rewind_journals(notes)
            return None
        if notes.origin.model_sha256 != self.origin.model_sha256 and not self.settings.adopt:
            raise SettingError(
                f"{self.folder.path}: this stream began with another model. Give that one to go on, "
                "or add `adopt` to hand the stream over to this one"
            )
        if notes.origin.join != self.origin.join:
            join = f"with {notes.origin.join}" if notes.origin.join else "without `window`"
            raise SettingError(
                f"{self.folder.path}: this stream runs {join}. Keep to that, or stream from "
                f"{self.folder.model} with a new `state` folder and `start='latest'`"
            )
        return checkpoint

    def _assemble(self, checkpoint: Checkpoint | None) -> None:
        """Build the decoder, source and pipeline from a checkpoint, or else for a new stream."""
        model = checkpoint.model if checkpoint else self.first.copy()
        bookmark = checkpoint.notes.source if checkpoint else None
        notes = checkpoint.notes.pipeline if checkpoint else PipelineNotes.new(self.settings)
        self.decoder = Decoder(model, self.reading, self.settings)
        self.source = open_stream(
            self.source_address, self.settings, self.decoder.parser, bookmark, self.folder.path
        )
        with refusing_malformed(self.folder.checkpoint) if checkpoint else nullcontext():
            self.pipeline = Pipeline(
                model,
                self.first,
                self.settings,
                notes,
                checkpoint.arrays if checkpoint else self._new_arrays(),
                self.folder.withheld,
                self.folder.ripening,
                self.threads,
                self._report,
                self._has_many_files,
            )

    @property
    def _has_many_files(self) -> bool:
        return isinstance(self.source.bookmark, FilesBookmark) and not os.path.isfile(self.source.name)

    def _new_arrays(self) -> State:
        """The files of a folder may overlap in time. Unless they are live, waiting to see costs nothing."""
        wait = self.settings.lateness if self._has_many_files and not self.settings.follow else 0
        return nest({"order": new_order_state(wait)})

    def _begin(self) -> None:
        """Find the place to start from, and act on what the operator has asked for since the last run."""
        if not self.is_new:
            _log.info(f"Going on after {self.counts.events:,} events.")
        elif self.settings.starts_at_end:
            self.source.skip_to_end()
        elif self.first.fingerprint is None and self.settings.start_time is None:
            _log.warning(
                "This model has no fingerprint of its training rows, so it cannot recognise them. "
                "If the source holds them, begin after them with `start`."
            )
        self._roll_back_if_asked()
        if self.bound_origin != self.origin:
            self._adopt()
        elif self.is_new:
            self._checkpoint()
        self.pipeline.apply_guard_settings()
        if reason := self.pipeline.guard.reason:
            _log.warning(f"The guard is holding. {reason}")

    def _adopt(self) -> None:
        """Switch to the model that this run was given, and pass it the waiting rows that it has not seen."""
        old_schema = self.pipeline.model.schema
        model = self.first.copy()
        waiting = [rows_for_new_model(model, rows, old_schema) for rows in self.pipeline.take_waiting_rows()]
        if self.settings.window:  # they came before the open windows, so they are counted before those
            waiting = [model.serve(rows, self.first.last_shown) for rows in waiting]
        self._switch_to(model, self.first.last_shown)
        self.bound_origin = self.origin
        self.pipeline.report(Report("adopt", "Going on with the new model, from the same place."))
        for rows in waiting:
            self.pipeline.feed_new(rows)
        self._checkpoint(is_final=True)

    def _roll_back_if_asked(self) -> None:
        """Switch to the version that `ctr rollback` has chosen. Waiting rows may be bad, and are dropped."""
        versions = self.folder.versions
        with versions.locked():
            if not versions.request.exists():
                return
            self.pipeline.take_waiting_rows()
            model = store.load(versions.request)
            self._switch_to(model, model.last_shown)
            self.publisher.note_served(self.pipeline.updates)
            number = self.publisher.version and self.publisher.version.number
            self.pipeline.report(Report("rollback", f"Going on from version {number}.", {"version": number}))
            self._checkpoint(publish=False, is_final=True)
            versions.request.unlink()

    def _switch_to(self, model: Model, counted_until: float) -> None:
        """Go on with another model, from the same place in the source and with the same open windows.

        The model came with the impressions up to the time `counted_until`.
        """
        old_source = self.source
        has_same_columns = model.schema == self.pipeline.model.schema
        has_read = self.counts.events > self.counts_at_start.events
        if not old_source.may_reopen and has_read and not has_same_columns:
            raise CTRError(
                "that version reads other columns, so a pipe cannot go on with it: start the stream again"
            )
        self._assemble(hand_over(self._snapshot(), model, counted_until))
        if not old_source.may_reopen and has_same_columns:
            self.source = old_source
        self.publisher.forget()

    def _read(self, stop: Event) -> Literal["ended", "stopped", "rollback"]:
        """Learn from the source and checkpoint on schedule. Return why the reading came to an end."""
        size = min(self.settings.checkpoint_rows or _BATCH_RECORDS, _BATCH_RECORDS)
        is_saved_while_idle = False
        with closing(self.source.batches(size)) as batches:
            while not (stop.is_set() and self.source.may_stop):
                if self.folder.versions.request.exists():
                    if self.source.may_reopen:
                        return "rollback"
                    self._roll_back_if_asked()
                try:
                    batch = next(batches)
                except StopIteration:
                    return "ended"
                except CTRError:
                    # The source failed between batches, so the state is consistent and can be saved.
                    self._checkpoint(preview=True)
                    raise
                is_idle = batch is None
                if batch is not None:
                    self._learn_batch(batch)
                    is_saved_while_idle = False
                if not is_saved_while_idle and self.schedule.is_due(is_idle):
                    self._checkpoint(preview=is_idle)
                    is_saved_while_idle = is_idle
                if self.has_fresh_counts and time.monotonic() - self.counts_written_at > _COUNTS_SECONDS:
                    self._write_fresh_counts()
                self.status = self._status()
                if time.monotonic() - self.status_written_at > _STATUS_SECONDS and not self.schedule.unsaved:
                    self._write_status()
        return "stopped"

    def _learn_batch(self, batch: Records) -> None:
        decode = self.decoder.events if self.settings.window else self.decoder.rows
        arrived, faults = decode(batch)
        if faults:
            self._write_dead_letters(batch, faults)
        self.pipeline.feed(arrived, batch.begins_file)
        self.has_fresh_counts = True
        self.counts.events += batch.count
        self.counts.other_events += batch.count - len(arrived) - len(faults) if self.settings.window else 0
        self.schedule.unsaved += batch.count
        if arrived.time is not None:
            self.event_time = stream_time(arrived.time) or self.event_time

    def _write_dead_letters(self, batch: Records, faults: Faults) -> None:
        places = batch.places()
        letters = [
            {
                "at": places[index],
                "reason": reason,
                "record": batch.text_of(index).decode(errors="surrogateescape"),
            }
            for index, reason in faults
        ]
        self.folder.append(DEAD_LETTERS, letters)
        logged = self.counts.bad_events - self.counts_at_start.bad_events
        for letter in letters[: max(_BAD_EVENTS_LOGGED - logged, 0)]:
            _log.warning(f"Set aside {letter['at']}: {letter['reason']}")
        self.counts.bad_events += len(letters)

    def _report(self, report: Report) -> None:
        self.folder.append(REPORTS, [report.to_dict()])
        self.on_report(report)

    def _snapshot(self) -> Checkpoint:
        """Count the losses that the source has found, and return the present state. Nothing is copied."""
        self.counts.lost_events += self.source.take_lost()
        if damaged := self.source.take_damaged():
            self.folder.append(DEAD_LETTERS, damaged)
            self.counts.bad_files += len(damaged)
        notes = CheckpointNotes(
            origin=self.bound_origin,
            counts=self.counts,
            source=self.source.bookmark,
            pipeline=self.pipeline.notes,
            event_time=self.event_time,
            began_at_end=self.began_at_end,
        )
        return Checkpoint(self.pipeline.model, notes, self.pipeline.state())

    def _checkpoint(self, publish: bool = True, preview: bool = False, is_final: bool = False) -> None:
        """Save the stream's state, and then publish the model.

        With `preview`, the published model also learns the rows that are only waiting for their step to fill.
        `is_final` is as in `StateFolder.save`.
        """
        started = time.monotonic()
        folder = self.folder
        folder.save(self._snapshot(), is_final)
        # A restart may fall back to the checkpoint before, so its withheld and ripening rows stay too.
        earlier_files = self.withheld_files
        self.withheld_files = self.pipeline.guard.files
        folder.withheld.keep_only(earlier_files | self.withheld_files)
        folder.ripening.delete_before(self.first_segment)
        self.first_segment = self.pipeline.first_segment
        bytes_written = folder.checkpoint.stat().st_size
        if publish and self._publish(self.pipeline.preview() if preview else self.pipeline.model):
            bytes_written += folder.model.stat().st_size
        self.schedule.saved(started, bytes_written)

    def _publish(self, model: Model) -> bool:
        """Offer a model to the publisher, and return whether it was written."""
        is_written = self.publisher.publish(model, self.pipeline)
        self._write_fresh_counts()
        self._write_status()
        return is_written

    def _write_fresh_counts(self) -> None:
        """Give servers the impressions that have been counted since the model was published."""
        activity = self.pipeline.model.ensembles[0].encoder.activity
        if activity and self.folder.model.exists():
            write_fresh_counts(activity, self.folder.model)
        self.counts_written_at = time.monotonic()
        self.has_fresh_counts = False

    def _write_status(self) -> None:
        """Write status.json, and warn of each count of lost rows that has doubled since its last warning."""
        self.status = self._status()
        self.folder.write_status(self.status)
        self.status_written_at = time.monotonic()
        warnings = {
            "bad_events": f"bad events are in {self.folder.path / DEAD_LETTERS}",
            "overflow_impressions": "impressions were left out for want of room; raise `max_pending`",
            "misdated_impressions": "impressions were dated far in the future, and were left out",
            "late_impressions": "impressions came after their windows had closed, and were left out",
            "ambiguous_impressions": "impressions shared their id with a different one, and were left out",
        }
        for name, text in warnings.items():
            count = self.status.get(name, 0)
            if count > 2 * self.figures_last_warned.get(name, 0):
                self.figures_last_warned[name] = count
                _log.warning(f"{count:,} {text}.")

    def _figures(self) -> dict[str, Any]:
        """Return the figures of the summary."""
        verdict = self.publisher.verdict
        figures = asdict(self.counts) | self.pipeline.status()
        figures["holding"] = figures["holding"] or verdict.objection
        return figures | {"reference_calibration": verdict.reference_calibration}

    def _status(self) -> dict[str, Any]:
        """Return the contents of status.json."""
        now = time.time()
        joiner = self.pipeline.joiner
        return self._figures() | {
            "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds"),
            "position": self.source.describe_position(),
            "event_time": self.event_time,
            "lag_seconds": self.event_time and now - self.event_time,
            "lag_events": self.source.lag,
            "click_lag_seconds": joiner.click_lag if joiner else None,
            "version": self.publisher.version and self.publisher.version.number,
            "published_at": self.publisher.time,
            "latest": self.pipeline.notes.latest,
        }

    def _summary(self) -> Report:
        figures = self._figures()
        new_events = self.counts.events - self.counts_at_start.events
        sentences = [
            f"Read {new_events:,} new events.",
            f"Learned {figures['rows']:,} rows in all: {self.pipeline.notes.total}.",
        ]
        counts = [
            f"{name.replace('_', ' ')} {figures[name]:,}" for name in _SUMMARY_COUNTS if figures.get(name)
        ]
        if counts:
            sentences.append(", ".join(counts).capitalize() + ".")
        if figures.get("late_clicks") and figures["holding"]:
            sentences.append("If many clicks are meant to come after their windows, `horizon` counts them.")
        if figures.get("pending") and not self.settings.follow:
            sentences.append("If no more clicks will come, `complete` closes the open windows.")
        if figures["holding"]:
            sentences.append("The guard is holding.")
        sentences.append(f"The model is {self.folder.model}")
        return Report("summary", " ".join(sentences), figures | {"new_events": new_events})

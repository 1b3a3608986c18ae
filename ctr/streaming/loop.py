"""The stream's loop: read, learn, checkpoint, publish."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import closing
from threading import Event
from typing import Any

from ctr._core.output import StrPath
from ctr._core.threads import default_threads
from ctr.errors import CTRError, SettingError
from ctr.model import store
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.schema import ReadOptions
from ctr.streaming.decoding import Decoder, Faults
from ctr.streaming.folder import DEAD_LETTERS, REPORTS, StateFolder
from ctr.streaming.joiner import COUNTS
from ctr.streaming.pipeline import Pipeline
from ctr.streaming.reports import Report
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources import Records, open_stream

_log = logging.getLogger("ctr")
_BATCH_RECORDS = 8192
_BAD_EVENTS_LOGGED = 5
# Checkpoints by the wall clock: when the source is idle, and when it is not. They change no learning.
_IDLE_SECONDS, _BUSY_SECONDS = 2.0, 60.0
_SECONDS_PER_SAVING_SECOND = 10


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
    if any(own.exists() and own.samefile(model) for own in (folder.model, folder.checkpoint)):
        raise SettingError(
            f"{model}: the stream overwrites this file. To go on, give the model that it began with; "
            "to begin again from this one, give `state` a new folder"
        )
    with open(model, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    settings, reading = settings or StreamSettings(), reading or ReadOptions()
    with folder.locked():
        run = _Run(first, digest, source, folder, settings, reading, threads or default_threads(), report)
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
        self.folder, self.settings, self.report = folder, settings, report
        self.decoder = Decoder(first, reading, settings)
        join = _stored_join(settings.window, id=settings.id, time=self.decoder.time)
        self.origin = {"model": digest, "window": join}
        model, saved = self._resume() or (first.copy(), Attachment({}, {}))
        self.counts: dict[str, int] = saved.notes.get(
            "counts", {"events": 0, "bad_events": 0, "lost_events": 0}
        )
        self.source = open_stream(
            os.fspath(source), settings, self.decoder.parser, saved.notes.get("source"), folder.path
        )
        self.pipeline = Pipeline(first, model, settings, saved, threads, self._tell)
        folder.rewind(saved)
        self.at_start = self._status()
        self.warned = self.at_start.copy()
        self.unsaved, self.saved_at, self.saving_took = 0, time.monotonic(), 0.0
        self.published: tuple[int, int] | None = None

    def until(self, stop: Event) -> Report:
        if self.counts["events"]:
            _log.info(f"Going on after {self.counts['events']:,} events.")
        else:
            self._checkpoint()
        self.pipeline.apply_guard_settings()
        if reason := self.pipeline.status()["holding"]:
            _log.warning(f"The guard is holding. {reason}")
        ended = self._read(stop)
        self._checkpoint(publish=not ended, preview=True)
        if ended:
            # After the checkpoint, so that if the source grows, the next run goes on as if it had not ended.
            self.pipeline.flush()
            self._publish(self.pipeline.model)
        return self._summary()

    def _resume(self) -> tuple[Model, Attachment] | None:
        checkpoint = self.folder.load()
        if checkpoint is None:
            return None
        notes, path = checkpoint[1].notes, self.folder.path
        if not notes["counts"]["events"]:  # A false start binds the folder to nothing.
            self.folder.rewind(checkpoint[1])
            return None
        if notes["origin"]["model"] != self.origin["model"]:
            raise SettingError(
                f"{path}: this stream began with another model. Give that one to go on, "
                "or give `state` a new folder to begin with this one"
            )
        if (window := notes["origin"]["window"]) != self.origin["window"]:
            raise SettingError(
                f"{path}: this stream runs {_described_join(window)}. "
                f"Keep to that, or stream from {self.folder.model} with a new `state` folder"
            )
        return checkpoint

    def _read(self, stop: Event) -> bool:
        """Whether the source ended, rather than the stream being stopped."""
        size, previewed = min(self.settings.checkpoint_rows, _BATCH_RECORDS), False
        with closing(self.source.batches(size)) as batches:
            while not (stop.is_set() and self.source.may_stop):
                try:
                    batch = next(batches)
                except StopIteration:
                    return True
                except CTRError:
                    self._checkpoint()  # The source failed between batches, so all that is learned is whole.
                    raise
                if batch:
                    self._take(batch)
                    previewed = False
                waited = time.monotonic() - self.saved_at
                due = max(
                    _BUSY_SECONDS if batch else _IDLE_SECONDS, _SECONDS_PER_SAVING_SECOND * self.saving_took
                )
                if self.unsaved >= self.settings.checkpoint_rows or (waited >= due and not previewed):
                    previewed = not batch
                    self._checkpoint(preview=previewed)
        return False

    def _take(self, batch: Records) -> None:
        decode = self.decoder.events if self.settings.window else self.decoder.rows
        arrived, faults = decode(batch)
        if faults:
            self._set_aside(batch, faults)
        self.pipeline.feed(arrived)
        self.counts["events"] += batch.count
        self.unsaved += batch.count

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

    def _checkpoint(self, publish: bool = True, preview: bool = False) -> None:
        started = time.monotonic()
        self.counts["lost_events"] += self.source.take_lost()
        attachment = self.pipeline.attachment()
        notes = {"origin": self.origin, "counts": self.counts, "source": self.source.bookmark()}
        self.folder.save(self.pipeline.model, Attachment(attachment.notes | notes, attachment.arrays))
        if publish:
            self._publish(self.pipeline.preview() if preview else self.pipeline.model)
        self.unsaved, self.saved_at = 0, time.monotonic()
        self.saving_took = self.saved_at - started

    def _publish(self, model: Model) -> None:
        version = (self.pipeline.total.rows, model.ensembles[0].rows_learned)
        if version != self.published:
            store.save(model, self.folder.model)
            self.published = version
        status = self._status()
        self.folder.write_status(status)
        advice = {
            "bad_events": f"bad events are in {self.folder.path / DEAD_LETTERS}",
            "overflow_impressions": "impressions were left out for want of room; raise `max_pending`",
            "misdated_impressions": "impressions were dated far in the future, and were left out",
            "late_impressions": "impressions came after their windows had closed, and were left out",
        }
        for name, text in advice.items():
            if status.get(name, 0) > 2 * self.warned.get(name, 0):
                self.warned[name] = status[name]
                _log.warning(f"{status[name]:,} {text}.")

    def _status(self) -> dict[str, Any]:
        return self.counts | self.pipeline.status()

    def _summary(self) -> Report:
        status = self._status()
        new = status["events"] - self.at_start["events"]
        counted = ("bad_events", "lost_events", "withheld", "waiting", "pending", *COUNTS[2:])
        counts = ", ".join(
            f"{name.replace('_', ' ')} {status[name]:,}" for name in counted if status.get(name)
        )
        message = (
            f"Read {new:,} new events. Learned {status['rows']:,} rows in all: {self.pipeline.total}."
            + (f" {counts.capitalize()}." if counts else "")
            + (" The guard is holding." if status["holding"] else "")
            + f" The model is {self.folder.model}"
        )
        return Report("summary", message, status | {"new_events": new})

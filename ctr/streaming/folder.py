"""A stream's state folder, which has one writer at a time. See docs/streaming.md for its files."""

import fcntl
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctr._core.output import StrPath, atomic_write
from ctr.errors import CTRError, ModelFileError
from ctr.model import fresh_counts
from ctr.model.conversions.segment_store import SegmentStore
from ctr.streaming import versions
from ctr.streaming.checkpoint import (
    Checkpoint,
    CheckpointNotes,
    DamagedCheckpointError,
    read_checkpoint,
    write_checkpoint,
)
from ctr.streaming.guard import Withheld
from ctr.streaming.settings import StreamSettings

REPORTS = "metrics.jsonl"
DEAD_LETTERS = "dead-letters.jsonl"
_JOURNALS = (REPORTS, DEAD_LETTERS)
_CHECKPOINT = "checkpoint.ctr"
_PREVIOUS = "checkpoint-before.ctr"
_DAMAGED = "checkpoint-damaged.ctr"
_STATUS = "status.json"
_LOCK = "lock"
_WITHHELD = "withheld"
_RIPENING = "ripening.sqlite"
RESERVED_NAMES = (
    _CHECKPOINT, _PREVIOUS, _DAMAGED, _STATUS, _LOCK, REPORTS, DEAD_LETTERS, _WITHHELD,
    fresh_counts.FILE_NAME, versions.MODEL, versions.COMPACT, versions.REQUEST, versions.FOLDER,
    versions.LOCK, _RIPENING, f"{_RIPENING}-journal",
)  # fmt: skip
"""Every file and subfolder that a stream may write in its state folder."""


class StateFolder:
    """The files of one stream: checkpoints, published models, journals, and the rows that wait on disk."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.versions = versions.Versions(path)
        self.withheld = Withheld(self.path / _WITHHELD)
        self.ripening = SegmentStore(self.path / _RIPENING)
        self.model = self.versions.model
        self.checkpoint = self.path / _CHECKPOINT
        self._previous = self.path / _PREVIOUS

    def overwrites(self, path: StrPath) -> bool:
        """Return whether a stream on this folder may replace or remove the file at `path`."""
        file = Path(path).resolve()
        return any((self.path / name).resolve() in (file, file.parent) for name in RESERVED_NAMES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create and lock the folder, and remove the partial files that a crash has left.

        The system drops the lock when its process dies, so a lock is never stale.
        """
        if self.path.exists() and not self.path.is_dir():
            raise CTRError(f"{self.path}: `state` must name a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / _LOCK, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CTRError(
                    f"{self.path}: another stream is running on this state folder; stop it, or use another"
                ) from None
            for pattern in (*(f".{name}.*" for name in RESERVED_NAMES), f"{versions.FOLDER}/.*"):
                for unfinished in self.path.glob(f"{pattern}.partial"):
                    unfinished.unlink(missing_ok=True)
            with closing(self.ripening):
                yield

    def load(self, settings: StreamSettings) -> Checkpoint | None:
        """Return the latest checkpoint that is whole, or None if the folder is new.

        A damaged checkpoint gives way to the one before, from which the same events are read again. One that
        is whole but newer or malformed is an error, and stays where it is.
        """
        if not (self.checkpoint.exists() or self._previous.exists()):
            self._check_unused()
            return None
        try:
            return read_checkpoint(self.checkpoint, settings)
        except DamagedCheckpointError as error:
            try:
                previous = read_checkpoint(self._previous, settings)
            except DamagedCheckpointError:
                raise ModelFileError(
                    f"{error}. Restore it, or stream from {self.model} with a new `state` folder and "
                    "`start='latest'`, so that no row is learned again"
                ) from error
            logging.getLogger("ctr").warning(f"{error}. Going on from the checkpoint before.")
            if self.checkpoint.exists():
                self.checkpoint.replace(self.path / _DAMAGED)
            return previous

    def rewind_journals(self, notes: CheckpointNotes) -> None:
        """Cut from the journals the lines that came after a checkpoint, since they will be written again."""
        for name in _JOURNALS:
            journal = self.path / name
            if name in notes.journals and journal.exists() and journal.stat().st_size > notes.journals[name]:
                os.truncate(journal, notes.journals[name])

    def save(self, checkpoint: Checkpoint, is_final: bool = False) -> None:
        """Write a checkpoint, and keep the last one as the fallback.

        With `is_final`, the fallback is replaced too, so that a change of model can never be undone.
        """
        self.ripening.commit()
        if self.checkpoint.exists():
            versions.link_atomically(self.checkpoint, self._previous)
        journals = {name: self._synced_size(name) for name in _JOURNALS}
        checkpoint = replace(checkpoint, notes=replace(checkpoint.notes, journals=journals))
        write_checkpoint(checkpoint, self.checkpoint)
        if is_final:
            write_checkpoint(checkpoint, self._previous)

    def append(self, journal: str, entries: Iterable[dict[str, Any]]) -> None:
        """Add JSON lines to a journal. The file is opened each time, so that it may be rotated."""
        with open(self.path / journal, "a", encoding="ascii") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def write_status(self, status: dict[str, Any]) -> None:
        with atomic_write(self.path / _STATUS) as file:
            file.write(json.dumps(status, indent=2).encode() + b"\n")

    def _check_unused(self) -> None:
        """Refuse a folder that has no checkpoint, yet holds files that a stream would overwrite."""
        for name in (versions.MODEL, versions.FOLDER, _STATUS, REPORTS, DEAD_LETTERS, _WITHHELD):
            if (self.path / name).exists():
                raise CTRError(
                    f"{self.path}: it holds {name} but no checkpoint, and a stream would overwrite that; "
                    "give `state` a new folder"
                )

    def _synced_size(self, journal: str) -> int:
        """Flush a journal to disk, and return its size in bytes."""
        try:
            with open(self.path / journal, "rb") as file:
                os.fsync(file.fileno())
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return 0

"""A stream's state folder, which has one writer at a time. See docs/streaming.md for its files."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ctr._core.output import StrPath, atomic_write
from ctr.errors import CTRError, ModelFileError
from ctr.model import store
from ctr.model.model import Model
from ctr.model.store import Attachment

_VERSION = 1
OWN_FILES = ("model.ctr", "checkpoint.ctr", "status.json", "lock", "metrics.jsonl", "dead-letters.jsonl")
_MODEL, _CHECKPOINT, _STATUS, _LOCK, REPORTS, DEAD_LETTERS = OWN_FILES


class StateFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.model, self.checkpoint = self.path / _MODEL, self.path / _CHECKPOINT

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so none is ever stale."""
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
            for name in (_MODEL, _CHECKPOINT, _STATUS):
                for unfinished in self.path.glob(f".{name}.*.partial"):
                    unfinished.unlink()
            yield

    def load(self) -> tuple[Model, Attachment] | None:
        """The latest checkpoint, if there is one."""
        if not self.checkpoint.exists():
            for name in (_MODEL, _STATUS, REPORTS, DEAD_LETTERS):
                if (self.path / name).exists():
                    raise CTRError(
                        f"{self.path}: it holds {name} but no checkpoint, and a stream would overwrite "
                        "that; give `state` a new folder"
                    )
            return None
        try:
            model, saved = store.load_with_attachment(self.checkpoint)
            if saved is None or saved.notes.get("version") != _VERSION:
                raise ModelFileError(f"{self.checkpoint}: this is not a checkpoint that this release reads")
        except ModelFileError as error:
            advice = f"Restore it, or stream from {self.model} with a new `state` folder"
            raise ModelFileError(f"{error}. {advice}") from error
        return model, saved

    def rewind(self, saved: Attachment) -> None:
        """Cut from the journals what came after this checkpoint, since it will be written again."""
        for name, size in saved.notes.get("journals", {}).items():
            if (journal := self.path / name).exists() and journal.stat().st_size > size:
                os.truncate(journal, size)

    def save(self, model: Model, attachment: Attachment) -> None:
        journals = {name: self._synced_size(name) for name in (REPORTS, DEAD_LETTERS)}
        notes = attachment.notes | {"version": _VERSION, "journals": journals}
        store.save(model, self.checkpoint, Attachment(notes, attachment.arrays))

    def append(self, journal: str, entries: Iterable[dict[str, Any]]) -> None:
        # Opened each time, so that the file may be rotated.
        with open(self.path / journal, "a", encoding="ascii") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def write_status(self, status: dict[str, Any]) -> None:
        with atomic_write(self.path / _STATUS) as file:
            file.write(json.dumps(status, indent=2).encode() + b"\n")

    def _synced_size(self, journal: str) -> int:
        try:
            with open(self.path / journal, "rb") as file:
                os.fsync(file.fileno())
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return 0

"""A stream's state folder, which has one writer at a time. See docs/streaming.md for its files."""

import fcntl
import json
import logging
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
from ctr.streaming import versions
from ctr.streaming.guard import Withheld
from ctr.streaming.migration import from_version_1

_VERSION = 2
_CHECKPOINT, _PREVIOUS, _STATUS, _LOCK = "checkpoint.ctr", "checkpoint-before.ctr", "status.json", "lock"
REPORTS, DEAD_LETTERS, _WITHHELD = "metrics.jsonl", "dead-letters.jsonl", "withheld"
OWN_NAMES = (
    _CHECKPOINT, _PREVIOUS, _STATUS, _LOCK, REPORTS, DEAD_LETTERS, _WITHHELD,
    versions.MODEL, versions.COMPACT, versions.REQUEST, versions.FOLDER, versions.LOCK,
)  # fmt: skip


class StateFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.versions, self.withheld = versions.Versions(path), Withheld(self.path / _WITHHELD)
        self.model, self.checkpoint, self._previous = (
            self.versions.model,
            self.path / _CHECKPOINT,
            self.path / _PREVIOUS,
        )

    def overwrites(self, path: StrPath) -> bool:
        """Whether a stream on this folder may replace or remove that file."""
        own = Path(path).resolve()
        return any((self.path / name).resolve() in (own, own.parent) for name in OWN_NAMES)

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
            for pattern in (*(f".{name}.*" for name in OWN_NAMES), f"{versions.FOLDER}/.*"):
                for unfinished in self.path.glob(f"{pattern}.partial"):
                    unfinished.unlink(missing_ok=True)
            yield

    def load(self) -> tuple[Model, Attachment] | None:
        """The latest checkpoint that is whole, if there is any. From an older one, the same events follow."""
        if not (self.checkpoint.exists() or self._previous.exists()):
            for name in (versions.MODEL, versions.FOLDER, _STATUS, REPORTS, DEAD_LETTERS, _WITHHELD):
                if (self.path / name).exists():
                    raise CTRError(
                        f"{self.path}: it holds {name} but no checkpoint, and a stream would overwrite "
                        "that; give `state` a new folder"
                    )
            return None
        try:
            return _read(self.checkpoint)
        except ModelFileError as error:
            try:
                found = _read(self._previous)
            except ModelFileError:
                raise ModelFileError(
                    f"{error}. Restore it, or stream from {self.model} with a new `state` folder and "
                    "`start='latest'`, so that no row is learned again"
                ) from error
            logging.getLogger("ctr").warning(f"{error}. Going on from the checkpoint before.")
            self.checkpoint.unlink(missing_ok=True)
            return found

    def rewind(self, saved: Attachment) -> None:
        """Cut from the journals what came after this checkpoint, since it will be written again."""
        for name, size in saved.notes.get("journals", {}).items():
            if (journal := self.path / name).exists() and journal.stat().st_size > size:
                os.truncate(journal, size)

    def save(self, model: Model, attachment: Attachment, is_final: bool = False) -> None:
        """`is_final` leaves no way back to the checkpoint before, as a hand-over must."""
        if self.checkpoint.exists():
            versions.linked(self.checkpoint, self._previous)
        journals = {name: self._synced_size(name) for name in (REPORTS, DEAD_LETTERS)}
        notes = attachment.notes | {"version": _VERSION, "journals": journals}
        store.save(model, self.checkpoint, Attachment(notes, attachment.arrays))
        if is_final:
            store.save(model, self._previous, Attachment(notes, attachment.arrays))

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


def _read(path: Path) -> tuple[Model, Attachment]:
    model, saved = store.load_with_attachment(path)
    if saved is None or saved.notes.get("version") not in (1, _VERSION):
        raise ModelFileError(f"{path}: this is not a checkpoint that this release reads")
    return model, from_version_1(model, saved) if saved.notes["version"] == 1 else saved

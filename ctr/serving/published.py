"""The model in a file that another process replaces, or overwrites, from time to time."""

import json
import mmap
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from ctr._core.output import StrPath
from ctr.errors import ModelFileError
from ctr.model import container, store
from ctr.model.model import Model
from ctr.serving.calls import Call, Refusal, parse
from ctr.serving.description import example_row

# The fault may have been ours, such as a lack of memory, or the callers', so a file gets further chances.
_RETRY_SECONDS = 10
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Mapped:
    """A model whose arrays lie in a file that every process shares."""

    model: Model
    memory: mmap.mmap | None
    version: int
    loaded_at: float

    @staticmethod
    def of(snapshot: BinaryIO, version: int, loaded_at: float, is_verified: bool) -> "Mapped":
        """It has scored some rows, so that no request waits for a compiler or an import."""
        snapshot.seek(0)
        contents = container.mapped(snapshot, is_verified)
        model = store.from_contents(contents, scoring_only=True)[0]
        warm_up(model)
        return Mapped(model, contents.memory, version, loaded_at)

    def release(self) -> None:
        """Give back its pages, to make room for another model. Those that are needed again return."""
        if self.memory:
            self.memory.madvise(mmap.MADV_DONTNEED)


class Published:
    """Takes private copies of the file, since a mapped file that shrinks would kill its readers."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self._seen, self._tried_at = self._stamp(), time.monotonic()

    def is_due(self, was_refused: bool) -> bool:
        return self._stamp() != self._seen or (
            was_refused and time.monotonic() > self._tried_at + _RETRY_SECONDS
        )

    def snapshot(self) -> BinaryIO:
        self._seen, self._tried_at = self._stamp(), time.monotonic()
        with open(self.path, "rb") as file:
            copy = _unnamed_file()
            try:
                shutil.copyfileobj(file, copy, _COPY_BYTES)
                copy.flush()
            except OSError as error:
                with suppress(OSError):
                    copy.close()
                raise ModelFileError(f"cannot copy it to the temporary folder: {error.strerror}") from error
        return copy

    def _stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = os.stat(self.path)
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None


def _unnamed_file() -> BinaryIO:
    try:
        return tempfile.TemporaryFile()
    except FileNotFoundError:  # a container with no folder to write in
        return open(os.memfd_create("model"), "w+b")


def warm_up(model: Model) -> None:
    row = example_row(model.schema)
    many, own = [row, dict.fromkeys(row)] * 16, {name: row[name] for name in list(row)[::2]}
    for call in (Call([row]), Call(many), Call([own, dict.fromkeys(own)] * 16, row)):
        scored = call.score(model)
        if not ((scored.probabilities > 0) & (scored.probabilities < 1)).all():
            raise ModelFileError("the model gives scores that are not probabilities")
    model.ensembles[0].encoder.coverage(scored.sample())
    parse("predict", json.dumps({"rows": [{"a": 1}] * 300}).encode())
    # Rarer spellings and error messages have kernels of their own.
    for odd in ("1,234.5", "1736121600", "6 Jan 2025 10:00", "?"):
        with suppress(Refusal):
            Call([dict.fromkeys(row, odd)]).score(model)

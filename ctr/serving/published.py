"""Watches a model file that another process replaces or overwrites, and maps copies of it into memory."""

import json
import mmap
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

from ctr._core.output import StrPath
from ctr.errors import ModelFileError
from ctr.model import container, store
from ctr.model.choosing import ChoiceRule
from ctr.model.model import Model, joint_version
from ctr.schema import Schema
from ctr.serving.calls import Call, Refusal, parse
from ctr.serving.description import example_row

# A refused file is tried again this often, because the cause may have been a lack of memory, or the rows that
# callers were sending, rather than the file.
_RETRY_SECONDS = 10
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class MappedModel:
    """A model whose arrays are memory-mapped from a file that all the server's processes share.

    Attributes:
        model: The model, loaded only to score.
        memory: The mapping that holds the arrays.
        version: How many models the server has loaded, counting this one.
        loaded_at: When the model was loaded, in epoch seconds.
    """

    model: Model
    memory: mmap.mmap | None
    version: int
    loaded_at: float

    @staticmethod
    def of(snapshot: BinaryIO, version: int, loaded_at: float, is_verified: bool) -> "MappedModel":
        """Map the model in a file that never changes, and warm it up. `is_verified` skips the checksum."""
        snapshot.seek(0)
        contents = container.mapped(snapshot, is_verified)
        model = store.from_contents(contents, scoring_only=True)[0]
        warm_up(model)
        return MappedModel(model, contents.memory, version, loaded_at)

    def release(self) -> None:
        """Drop the model's pages from memory, to make room for another. They are read again when needed."""
        if self.memory:
            self.memory.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class ServedModels:
    """The models whose probabilities are multiplied: the main one, and any that `times` has added."""

    parts: tuple[MappedModel, ...]

    @property
    def main(self) -> MappedModel:
        """The first model, whose columns the metrics describe."""
        return self.parts[0]

    @cached_property
    def models(self) -> tuple[Model, ...]:
        return tuple(part.model for part in self.parts)

    @property
    def schemas(self) -> list[Schema]:
        return [model.schema for model in self.models]

    @cached_property
    def version(self) -> str:
        """What a reply calls these models."""
        return joint_version(self.models)

    def with_part(self, index: int, part: MappedModel) -> "ServedModels":
        """Return these models with one of them replaced."""
        return ServedModels((*self.parts[:index], part, *self.parts[index + 1 :]))


class PublishedFile:
    """A model file that the server watches.

    Only private copies of it are mapped, because a mapped file that shrinks kills the processes that read it.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.reload_error: str | None = None
        """Why the file is not the model being served, or None if it is."""
        self._last_stamp = self._stamp()
        self._tried_at = time.monotonic()

    def should_reload(self) -> bool:
        """Return whether the file has changed since the last snapshot, or is due for another try."""
        if self._stamp() != self._last_stamp:
            return True
        return bool(self.reload_error) and time.monotonic() > self._tried_at + _RETRY_SECONDS

    def snapshot(self) -> BinaryIO:
        """Return a copy of the file, as an open temporary file with no name."""
        self._last_stamp = self._stamp()
        self._tried_at = time.monotonic()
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
        """Return values that change whenever the file does, or None if it cannot be found."""
        with suppress(OSError):
            status = os.stat(self.path)
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None


def _unnamed_file() -> BinaryIO:
    try:
        return tempfile.TemporaryFile()
    except FileNotFoundError:  # there is no writable temporary folder, as in a read-only container
        return open(os.memfd_create("model"), "w+b")


def warm_up(model: Model) -> None:
    """Score made-up requests of every kind, so that no real request waits for a compiler or an import.

    Raise `ModelFileError` if the scores are not probabilities.
    """
    row = example_row(model.schema)
    candidate = {name: row[name] for name in list(row)[::2]}
    # In each batch, every other row has only missing values.
    rows = [row, dict.fromkeys(row)] * 16
    candidates = [candidate, dict.fromkeys(candidate)] * 16
    for call in (Call([row]), Call(rows), Call(candidates, context=row)):
        scored = call.score(model)
        if not ((scored.probabilities > 0) & (scored.probabilities < 1)).all():
            raise ModelFileError("the model gives scores that are not probabilities")
    model.ensembles[0].encoder.coverage(scored.sample())
    ChoiceRule(value="bid", temperature=1.0).choose(scored.probabilities[:1], {}, [{"bid": 1}], "")
    parse("predict", json.dumps({"rows": [{"a": 1}] * 300}).encode())  # long enough to be decoded lazily
    # Rarer spellings and error messages have kernels of their own.
    for value in ("1,234.5", "1736121600", "6 Jan 2025 10:00", "?"):
        with suppress(Refusal):
            Call([dict.fromkeys(row, value)]).score(model)

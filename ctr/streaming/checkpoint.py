"""A stream's checkpoint: a model file that also holds all that a restart needs. See docs/model-file.md.

The notes are stored as JSON under their field names. A change to any record within them needs a new
`VERSION`, and a step in `ctr.streaming.migration`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ctr._core.state import State
from ctr.errors import CTRError, ModelFileError
from ctr.model import container, store
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.streaming.bookmarks import AnyBookmark
from ctr.streaming.migration import migrate
from ctr.streaming.pipeline import PipelineNotes
from ctr.streaming.settings import StreamSettings

VERSION = 3


class DamagedCheckpointError(ModelFileError):
    """A checkpoint whose bytes are missing, truncated or altered, so that no release could read it."""


@dataclass(frozen=True)
class JoinSettings:
    """The settings of the click join, which may not change in a stream's life."""

    window: float
    """In seconds, to six significant digits."""
    id: str
    time: str
    row_event: str = StreamSettings.row_event
    positive_event: str = StreamSettings.positive_event

    @staticmethod
    def of(settings: StreamSettings, time_column: str) -> "JoinSettings | None":
        """Return the join that these settings ask for, or None if the stream reads labelled rows."""
        if not settings.window:
            return None
        return JoinSettings(float(f"{settings.window:g}"), settings.id, time_column, *settings.event_names)

    def __str__(self) -> str:
        return (
            f"`window='{self.window:g}s'`, `id={self.id!r}`, `time={self.time!r}`, "
            f"`row_event={self.row_event!r}`, `positive_event={self.positive_event!r}`"
        )


@dataclass(frozen=True)
class Origin:
    """The model and the join that a state folder is bound to."""

    model_sha256: str
    join: JoinSettings | None


@dataclass
class EventCounts:
    """What a stream has read from its source, over all its runs."""

    events: int = 0
    bad_events: int = 0
    bad_files: int = 0
    lost_events: int = 0
    other_events: int = 0
    """Those of a step of the funnel that the model does not use, such as conversions for a click model."""


@dataclass(frozen=True)
class CheckpointNotes:
    """The part of a stream's state that is not arrays."""

    origin: Origin
    counts: EventCounts
    source: AnyBookmark
    pipeline: PipelineNotes
    event_time: float | None
    """The time of the latest events, in epoch seconds."""
    began_at_end: bool
    """Whether the first run had `start='latest'`, so that the position matters before any event."""
    journals: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each journal, by file name, when the checkpoint was written."""


@dataclass(frozen=True)
class Checkpoint:
    """A model, and the state of the stream that is teaching it."""

    model: Model
    notes: CheckpointNotes
    arrays: State
    """The arrays of the pipeline, such as open windows and rows that wait for the guard."""


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint atomically, in the present version."""
    notes = {"version": VERSION} | msgspec.to_builtins(checkpoint.notes)
    store.save(checkpoint.model, path, Attachment(notes, checkpoint.arrays))


def read_checkpoint(path: Path, settings: StreamSettings) -> Checkpoint:
    """Read a checkpoint of this or an earlier version, for a run with these settings.

    Raises:
        DamagedCheckpointError: If the file is missing, truncated or altered.
        CTRError: If the system cannot read the file.
        ModelFileError: If the file is whole, but is newer than this release or is malformed.
    """
    contents = _read_contents(path)
    with store.blaming_file(path):
        model, saved = store.from_contents(contents, scoring_only=False)
    version = saved.notes.get("version") if saved and isinstance(saved.notes, dict) else None
    if saved is None or not isinstance(version, int) or version < 1:
        raise ModelFileError(f"{path}: this is not a checkpoint that this release reads")
    if version > VERSION:
        raise ModelFileError(
            f"{path}: the checkpoint has version {version}, and this release reads versions 1 to {VERSION}; "
            "upgrade ctr-stack"
        )
    with refusing_malformed(path):
        saved = migrate(model, saved, settings)
        return Checkpoint(model, msgspec.convert(saved.notes, CheckpointNotes), saved.arrays)


@contextmanager
def refusing_malformed(path: Path) -> Iterator[None]:
    """Turn a failure to restore stored state into an error that names the checkpoint."""
    try:
        yield
    except (msgspec.ValidationError, ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, CTRError) and not isinstance(error, ModelFileError):
            raise  # a mistake in the settings, not in the file
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).replace("`", "")
        raise ModelFileError(
            f"{path}: the checkpoint is malformed: {reason}. Restore it, or move it away to go on from the "
            "checkpoint before"
        ) from error


def _read_contents(path: Path) -> container.Contents:
    try:
        with store.blaming_file(path), open(path, "rb") as file:
            return container.read(file)
    except container.UnknownFormatError:
        raise
    except ModelFileError as error:
        if isinstance(error.__cause__, OSError) and path.exists():  # It may be readable again in a moment.
            raise CTRError(str(error)) from error
        raise DamagedCheckpointError(str(error)) from error

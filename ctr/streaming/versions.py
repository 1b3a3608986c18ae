"""The published models of a state folder, and rolling back to an earlier one."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ctr._core.output import StrPath
from ctr.errors import CTRError, SettingError
from ctr.model import store
from ctr.model.compaction import compact
from ctr.model.model import Model

MODEL = "model.ctr"
COMPACT = "compact.ctr"
REQUEST = "rollback.ctr"  # the version that a rollback has chosen, until the stream takes it up
FOLDER = "versions"
LOCK = "publish.lock"
_FILE_NAME = re.compile(r"(?P<number>\d+)-(?P<rows>\d+)(?P<undone>-undone)?\.ctr")
# The latest two versions that are multiples of each of these are kept, so older ones grow sparser.
_SPACINGS = (1, 2, 8, 32, 128, 512)


@dataclass(frozen=True)
class Version:
    """One model that a stream has published.

    Attributes:
        number: Its place in the order of publishing.
        rows: How many rows the stream had learned when it was published. Each correction counts as one.
        is_undone: Whether a rollback had gone back past it when it was listed.
        path: Its file when it was listed. A rollback renames the files whose `is_undone` it changes.
    """

    number: int
    rows: int
    is_undone: bool
    path: Path

    @property
    def time(self) -> float:
        """When it was published, in epoch seconds."""
        return self.path.stat().st_mtime


class Versions:
    """The published models of a state folder.

    `model.ctr` is a hard link to the served version's file, so publishing writes a model only once.
    """

    def __init__(self, state: StrPath) -> None:
        self.state = Path(state)
        self.model = self.state / MODEL
        self.compact = self.state / COMPACT
        self.request = self.state / REQUEST
        self.folder = self.state / FOLDER

    def all(self) -> list[Version]:
        """Return the versions that are kept, oldest first."""
        versions = [
            Version(int(match["number"]), int(match["rows"]), bool(match["undone"]), path)
            for path in self.folder.glob("*.ctr")
            if (match := _FILE_NAME.fullmatch(path.name))
        ]
        return sorted(versions, key=lambda version: version.number)

    def current(self) -> Version | None:
        """Return the served version: the latest that no rollback has undone."""
        return next((version for version in reversed(self.all()) if not version.is_undone), None)

    def publish(self, model: Model, rows: int, with_compact: bool) -> bool:
        """Serve a model as the next version. Return False, and serve nothing, if a rollback is waiting."""
        self.folder.mkdir(exist_ok=True)
        draft = self.folder / "draft"
        compact_draft = self.folder / "compact-draft"
        store.save(model, draft)
        # Once there is a compact model, a server may be following it, so it is never left to go stale.
        has_compact = with_compact or self.compact.exists()
        if has_compact:
            store.save(compact(model), compact_draft)
        with self.locked():
            if self.request.exists():
                return False
            versions = self.all()
            served = self.current()
            if not versions and self.model.exists():
                # The served model has no version, and would be lost. Keep it as version 0.
                link_atomically(self.model, self._path(0, 0))
            number = versions[-1].number + 1 if versions else 1
            link_atomically(draft.replace(self._path(number, rows)), self.model)
            if has_compact:
                compact_draft.replace(self.compact)
            kept = {number // spacing * spacing - back for spacing in _SPACINGS for back in (0, spacing)}
            kept.add(served.number if served else 0)
            for version in versions:
                if version.number not in kept:
                    version.path.unlink()
        return True

    def roll_back(self, to: int | None) -> Version:
        """Serve an earlier version now, and leave a request that the stream go on from it."""
        if not self.folder.is_dir():
            raise CTRError(f"{self.state}: no stream has published a model there")
        with self.locked():
            versions = self.all()
            chosen = self._choose(versions, to)
            model = store.load(chosen.path)  # refuses a damaged file
            link_atomically(chosen.path, self.request)
            link_atomically(chosen.path, self.model)
            if self.compact.exists():
                store.save(compact(model), self.compact)
            for version in versions:
                is_undone = version.number > chosen.number or (version.is_undone and version != chosen)
                version.path.replace(self._path(version.number, version.rows, is_undone))
        return chosen

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for the lock that keeps publishing and rolling back apart, and hold it."""
        with open(self.state / LOCK, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _choose(self, versions: list[Version], number: int | None) -> Version:
        """Return the version of this number, or by default the one before the served version."""
        if number is None:
            candidates = [version for version in versions if not version.is_undone][:-1]
        else:
            candidates = [version for version in versions if version.number == number]
        if not candidates:
            wanted = "earlier version" if number is None else f"version {number}"
            numbers = ", ".join(str(version.number) for version in versions)
            raise SettingError(f"{self.state}: there is no {wanted}; there are {numbers}")
        return candidates[-1]

    def _path(self, number: int, rows: int, is_undone: bool = False) -> Path:
        suffix = "-undone" if is_undone else ""
        return self.folder / f"{number}-{rows}{suffix}.ctr"


def link_atomically(source: Path, target: Path) -> None:
    """Replace `target`, in one step, with a hard link to `source` or else a copy of it."""
    temporary = target.with_name(f".{target.name}.link.partial")
    temporary.unlink(missing_ok=True)
    try:
        os.link(source, temporary)
    except OSError:  # a file system without hard links
        shutil.copy2(source, temporary)
    temporary.replace(target)
    temporary.unlink(missing_ok=True)  # renaming leaves it in place if the two were already one file


def rollback(state: StrPath, to: int | None = None) -> Version:
    """Serve an earlier version of a stream's model, and have the stream go on from it.

    The folder's `model.ctr` is replaced at once. A running stream takes the version up between two batches,
    and a stopped one on its next run. The rows that were read since that version are not learned again.

    Args:
        state: The stream's state folder.
        to: The number of the version. By default, the one before the served version.

    Returns:
        The chosen version, with its `number` and the `rows` that the stream had learned by then.

    Raises:
        SettingError: If the folder does not keep such a version.
        ModelFileError: If the version's file is damaged.
        CTRError: If no stream has published a model in the folder.
    """
    return Versions(state).roll_back(to)

"""The published models of a state folder, and the way back to an earlier one."""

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

MODEL, REQUEST, FOLDER, LOCK = "model.ctr", "rollback.ctr", "versions", "publish.lock"
COMPACT = "compact.ctr"
_NAME = re.compile(r"(\d+)-(\d+)(-undone)?\.ctr")
# The latest two versions that are multiples of each of these are kept, so older ones grow sparser.
_SPACINGS = (1, 2, 8, 32, 128, 512)


@dataclass(frozen=True)
class Version:
    number: int
    rows: int
    """How many the stream had learned."""
    is_undone: bool
    """Whether a rollback has gone back past it."""
    path: Path

    @property
    def time(self) -> float:
        return self.path.stat().st_mtime


class Versions:
    """`model.ctr` is a second name of one version's file, so publishing writes it once."""

    def __init__(self, state: StrPath) -> None:
        self.state = Path(state)
        self.model, self.request, self.folder = (self.state / name for name in (MODEL, REQUEST, FOLDER))
        self.compact = self.state / COMPACT

    def all(self) -> list[Version]:
        found = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("*.ctr"))
        versions = [Version(int(name[1]), int(name[2]), bool(name[3]), path) for name, path in found if name]
        return sorted(versions, key=lambda version: version.number)

    def current(self) -> Version | None:
        return next((version for version in reversed(self.all()) if not version.is_undone), None)

    def publish(self, model: Model, rows: int, with_compact: bool = False) -> bool:
        """Unless a rollback is waiting to be taken up. Returns whether it did."""
        self.folder.mkdir(exist_ok=True)
        draft = self.folder / "draft"
        store.save(model, draft)
        # Once there is a compact model, a server may be following it, so it is never left to go stale.
        if has_compact := with_compact or self.compact.exists():
            store.save(compact(model), self.folder / "compact-draft")
        with self.locked():
            if self.request.exists():
                return False
            versions, served = self.all(), self.current()
            if not versions and self.model.exists():  # from a release that kept none
                linked(self.model, self.folder / "0-0.ctr")
            number = versions[-1].number + 1 if versions else 1
            linked(draft.replace(self.folder / f"{number}-{rows}.ctr"), self.model)
            if has_compact:
                (self.folder / "compact-draft").replace(self.compact)
            kept = {number // step * step - back for step in _SPACINGS for back in (0, step)}
            kept.add(served.number if served else 0)
            for version in versions:
                if version.number not in kept:
                    version.path.unlink()
        return True

    def roll_back(self, to: int | None = None) -> Version:
        """Serve an earlier version now, and ask the stream to go on from it, whether or not it is running."""
        if not self.folder.is_dir():
            raise CTRError(f"{self.state}: no stream has published a model there")
        with self.locked():
            versions = self.all()
            choices = [each for each in versions if not each.is_undone][:-1] if to is None else versions
            chosen = next((each for each in reversed(choices) if to in (None, each.number)), None)
            if chosen is None:
                wanted = "earlier version" if to is None else f"version {to}"
                numbers = ", ".join(str(each.number) for each in versions)
                raise SettingError(f"{self.state}: there is no {wanted}; there are {numbers}")
            model = store.load(chosen.path)  # refuses a damaged file
            linked(chosen.path, self.request)
            linked(chosen.path, self.model)
            if self.compact.exists():
                store.save(compact(model), self.compact)
            for each in versions:
                is_undone = each.number > chosen.number or (each.is_undone and each != chosen)
                each.path.replace(self.folder / f"{each.number}-{each.rows}{'-undone' * is_undone}.ctr")
        return chosen

    @contextmanager
    def locked(self) -> Iterator[None]:
        with open(self.state / LOCK, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def linked(source: Path, target: Path) -> None:
    """Make `target` the same file as `source`, in one step."""
    temporary = target.with_name(f".{target.name}.link.partial")
    temporary.unlink(missing_ok=True)
    try:
        os.link(source, temporary)
    except OSError:  # a file system without hard links
        shutil.copy2(source, temporary)
    temporary.replace(target)
    temporary.unlink(missing_ok=True)  # it stays if the two were one file already


def rollback(state: StrPath, to: int | None = None) -> Version:
    """Serve and go on from an earlier version of a stream's model; by default, the one before."""
    return Versions(state).roll_back(to)

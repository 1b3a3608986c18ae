"""Keep withheld rows on disk, so that a hold of any length loses none."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ctr._core.output import atomic_write
from ctr.dataset.rows import Rows
from ctr.errors import CTRError


class Withheld:
    """A folder of withheld rows, with a file for each part of a hold.

    A run that is repeated after a crash writes the same files again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, name: str, rows: Rows) -> None:
        """Write rows to the file of this name, atomically."""
        self.folder.mkdir(exist_ok=True)
        with atomic_write(self.folder / name) as file:
            np.savez(file, **rows.state())  # type: ignore[arg-type]

    def read(self, names: Iterable[str]) -> Iterator[Rows]:
        """Yield the rows of each of these files that still exists."""
        from zipfile import BadZipFile

        for name in names:
            try:
                with np.load(self.folder / name) as arrays:
                    rows = Rows.from_state(dict(arrays))
            except FileNotFoundError:  # an operator has freed the space
                continue
            except (BadZipFile, ValueError, EOFError) as error:
                raise CTRError(
                    f"{self.folder / name}: these withheld rows are damaged; delete the file"
                ) from error
            yield rows

    def keep_only(self, names: set[str]) -> None:
        """Delete every file but these."""
        for path in self.folder.glob("*"):
            if path.name not in names:
                path.unlink()

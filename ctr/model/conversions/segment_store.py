"""Keeps the rows that wait for conversions on disk, in SQLite.

Rows are stored in numbered segments, which never change. Each visit to a segment adds a record of which of
its rows have converted so far. Nothing is updated, so a run that goes on from an earlier checkpoint finds all
that the checkpoint needs, and simply writes the later records again.
"""

import sqlite3
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.errors import CTRError

_SETUP = """
PRAGMA page_size = 16384;
PRAGMA cache_size = -8192;
CREATE TABLE IF NOT EXISTS layouts (id INTEGER PRIMARY KEY, description BLOB);
CREATE TABLE IF NOT EXISTS segments (number INTEGER PRIMARY KEY, layout INTEGER, crc INTEGER, rows BLOB);
CREATE TABLE IF NOT EXISTS visits (
    segment INTEGER, visit INTEGER, converted BLOB, PRIMARY KEY (segment, visit)
) WITHOUT ROWID;
"""
_Arrays = dict[str, tuple[str, tuple[int, ...], bytearray]]  # the type, shape and bytes of each


class SegmentStore:
    """A database at `path`, which is made when it is first used. With no path, it is temporary."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    def add_layout(self, description: bytes) -> int:
        """Keep a description of how a model lays rows out, and return its id."""
        layout = zlib.crc32(description)
        self._run("INSERT OR IGNORE INTO layouts VALUES (?, ?)", layout, description)
        return layout

    def layout(self, layout: int) -> bytes:
        """Return the description that has this id."""
        return bytes(self._run("SELECT description FROM layouts WHERE id = ?", layout)[0])

    def write(self, number: int, layout: int, rows: Rows) -> None:
        """Keep rows as the segment of this number."""
        arrays = {name: (each.dtype.str, each.shape, each.tobytes()) for name, each in rows.state().items()}
        packed = msgspec.msgpack.encode(arrays)
        self._run("REPLACE INTO segments VALUES (?, ?, ?, ?)", number, layout, zlib.crc32(packed), packed)

    def read(self, number: int) -> tuple[int, Rows] | None:
        """Return a segment's layout and rows, or None if the file has been deleted since it was written."""
        found = self._run("SELECT layout, crc, rows FROM segments WHERE number = ?", number)
        if found is None:
            return None
        layout, checksum, packed = found
        if zlib.crc32(packed) != checksum:
            raise self._error("some are damaged")
        arrays = msgspec.msgpack.decode(packed, type=_Arrays)
        state = {name: np.frombuffer(raw, kind).reshape(shape) for name, (kind, shape, raw) in arrays.items()}
        return layout, Rows.from_state(state)

    def write_visit(self, number: int, visit: int, converted: Array) -> None:
        """Record which rows of a segment had converted by this visit."""
        self._run("REPLACE INTO visits VALUES (?, ?, ?)", number, visit, np.packbits(converted).tobytes())

    def read_visit(self, number: int, visit: int, rows: int) -> Array | None:
        """Return what `write_visit` was given for a segment of so many `rows`, or None if it is gone."""
        found = self._run("SELECT converted FROM visits WHERE segment = ? AND visit = ?", number, visit)
        return found and np.unpackbits(np.frombuffer(found[0], np.uint8), count=rows).astype(bool)

    def delete_before(self, number: int) -> None:
        """Free the space of the segments before this one, for later ones to use."""
        if self._is_open:
            self._run("DELETE FROM segments WHERE number < ?", number)
            self._run("DELETE FROM visits WHERE segment < ?", number)

    def commit(self) -> None:
        """Make all that has been written last through a crash."""
        if self._is_open and self._database.in_transaction:
            self._run("COMMIT")

    def close(self) -> None:
        """Close the database, and discard whatever has not been committed."""
        if self._is_open:
            self._database.close()
            del self._database

    @property
    def _is_open(self) -> bool:
        return "_database" in vars(self)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path or "")
        database.executescript(_SETUP)
        return database

    def _run(self, statement: str, *values: Any) -> Any:
        """Run a statement, and return its first row."""
        try:
            return self._database.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:  # such as a full disk, which is no fault of the file
            raise CTRError(f"{self.path or 'the temporary folder'}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise self._error(str(error)) from error

    def _error(self, reason: str) -> CTRError:
        return CTRError(
            f"{self.path}: cannot read the rows that wait for conversions: {reason}. Restore the file, or "
            "delete it to go on without their corrections"
        )

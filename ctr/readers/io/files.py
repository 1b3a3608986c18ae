"""Finding files, and opening them as plain bytes."""

import glob
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from ctr.errors import DamagedFileError, DataError, suggest

STDIN = "-"
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSED = {*_CODECS, ".xz", ".zip"}
# A query is run only if it is named itself.
_SIDE_FILES = (".query", ".weight", ".init", ".crc", ".md", ".sql")


@dataclass(frozen=True)
class File:
    """A local path, standard input, or a path on one of pyarrow's file systems."""

    name: str
    path: str
    size: int | None
    """None for a pipe, which can be read only once."""
    system: Any = None

    @property
    def compression(self) -> str | None:
        suffix = PurePath(self.path).suffix.lower()
        return suffix if suffix in _COMPRESSED else None

    @property
    def suffix(self) -> str:
        """The extension under any compression."""
        return PurePath(PurePath(self.path).stem if self.compression else self.path).suffix.lower()

    def open(self) -> Any:
        if self.system:
            return self.system.open_input_file(self.path)
        return io.BufferedReader(_Borrowed(sys.stdin.buffer)) if self.path == STDIN else open(self.path, "rb")

    @contextmanager
    def unpacked(self) -> Iterator[tuple[Any, Any]]:
        """The decompressed bytes, and the stored ones under them."""
        try:
            with ExitStack() as stack:
                stored = stack.enter_context(self.open())
                yield stack.enter_context(self._decompress(stored)), stored
        except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedFileError(
                f"it cannot be read: {getattr(error, 'strerror', None) or error}"
            ) from error

    def _decompress(self, stored: Any) -> Any:
        if self.compression == ".xz":
            return lzma.open(stored)
        if self.compression == ".zip":
            archive = zipfile.ZipFile(stored)
            members = [name for name in archive.namelist() if not name.endswith("/") and _is_data(name)]
            if len(members) != 1:
                raise DataError(
                    f"the archive holds {len(members)} files: unpack it, and name the ones to read"
                )
            try:
                return archive.open(members[0])
            except RuntimeError as error:  # a password, or an unsupported method
                raise DataError(f"the archive cannot be opened ({error}): unpack it first") from error
        if self.compression:
            import pyarrow as pa

            return pa.CompressedInputStream(stored, _CODECS[self.compression])
        return stored


class _Borrowed(io.RawIOBase):
    """A stream that stays open when we are done with it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.stream.readinto(buffer)


def find_files(where: str | os.PathLike[str]) -> list[File]:
    """The files that a path, folder, glob or URL stands for, in the order of their names."""
    name = os.fspath(where)
    if name == STDIN:
        return [File("standard input", STDIN, None)]
    if "://" in name:
        return _remote_files(name)
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return [File(str(path), os.path.abspath(path), path.stat().st_size if path.is_file() else None)]
    if not (path.exists() or glob.has_magic(name)):
        beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        hint = suggest(path.name, beside)
        raise DataError(f"{name}: there is no such file" + (f"; {hint}" if hint.endswith("?") else ""))
    from pyarrow import fs

    # A file that links lead to in several ways is read once.
    files: dict[str, File] = {}
    for found, size in _listing(fs.LocalFileSystem(), os.path.abspath(path), name):
        shown = found if path.is_absolute() else os.path.relpath(found)
        files.setdefault(os.path.realpath(found), File(shown, found, size))
    if not files:
        raise DataError(f"{name}: there are no data files there")
    return list(files.values())


def _listing(system: Any, path: str, name: str) -> list[tuple[str, int]]:
    """The path and size of each data file in a folder or glob, on any of pyarrow's file systems."""
    from fsspec.implementations.arrow import ArrowFSWrapper

    tree, parts = ArrowFSWrapper(system, skip_instance_cache=True), PurePosixPath(path).parts
    try:
        if tree.isdir(path):
            fixed, found = len(parts), tree.find(path, detail=True)
        else:
            fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))
            found = tree.glob(path, detail=True)
        # The pattern may itself name a hidden folder.
        below = {each: [p for p in PurePosixPath(each).parts[fixed:] if p not in parts] for each in found}
        files = [each for each in found if found[each]["type"] == "file" and _is_data("/".join(below[each]))]
        for folder in {folder for each in files for folder in PurePosixPath(each).parents}:
            if len(folder.parts) >= fixed and tree.isdir(str(folder / "_delta_log")):
                raise DataError(
                    f"{name}: it is a Delta table, whose folder keeps removed rows too. Read it by a .sql "
                    "file "
                    "with delta_scan, or in Python pass "
                    "DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()"
                )
    except OSError as error:
        raise DataError(f"{name}: it cannot be listed: {error}") from None
    return [(each, found[each]["size"]) for each in sorted(files, key=_natural_order)]


def _is_data(path: str | PurePath) -> bool:
    """Not hidden, nor a marker such as Spark's _SUCCESS, nor a side file."""
    hidden = any(part.startswith((".", "_")) for part in PurePath(path).parts)
    return not hidden and not str(path).endswith(_SIDE_FILES)


def _natural_order(path: object) -> str:
    """Puts day_2 before day_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _remote_files(url: str) -> list[File]:
    import pyarrow as pa
    from pyarrow import fs

    # Messages leave out the user, password and query of a URL.
    scheme, name = url.partition("://")[0], re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
    if scheme in ("http", "https"):
        raise DataError(f"{name}: download the file first, or pipe it in and give - as its name")
    try:
        system, path = fs.FileSystem.from_uri(url)
        found = _listing(system, path.rstrip("/"), name)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name}: {str(error).replace(url, name)}") from None
    if not found:
        raise DataError(f"{name}: there is no such file")
    return [File(f"{scheme}://{each}", each, size, system) for each, size in found]

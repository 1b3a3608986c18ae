"""Finds local and remote files, and opens them as decompressed bytes."""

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
from urllib.parse import quote, unquote

from ctr.errors import DamagedFileError, DataError, suggest

STDIN = "-"
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSED = {*_CODECS, ".xz", ".zip"}
# Files that a folder or glob leaves out. A .sql query is run only if the user names that very file.
_NOT_DATA_SUFFIXES = (".query", ".weight", ".init", ".crc", ".md", ".sql")


@dataclass(frozen=True)
class File:
    """A local path, standard input, or a path on one of pyarrow's file systems."""

    name: str
    """What messages call the file."""
    path: str
    size: int | None
    """The stored bytes; None for a pipe, which can be read only once."""
    system: Any = None
    """The pyarrow file system, or None for a local file."""

    @property
    def compression(self) -> str | None:
        """The extension that names the compression, such as .gz, or None if there is none."""
        suffix = PurePath(self.path).suffix.lower()
        return suffix if suffix in _COMPRESSED else None

    @property
    def suffix(self) -> str:
        """The extension before that of any compression: .csv for both log.csv and log.csv.gz."""
        return PurePath(PurePath(self.path).stem if self.compression else self.path).suffix.lower()

    def open(self) -> Any:
        """Open the bytes as they are stored."""
        if self.system:
            return self.system.open_input_file(self.path)
        if self.path == STDIN:
            return io.BufferedReader(_BorrowedStream(sys.stdin.buffer))
        return open(self.path, "rb")

    @contextmanager
    def unpacked(self) -> Iterator[tuple[Any, Any]]:
        """Open the file, giving a stream of decompressed bytes and the stream of stored bytes below it."""
        try:
            with ExitStack() as stack:
                stored = stack.enter_context(self.open())
                yield stack.enter_context(self._decompress(stored)), stored
        except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DamagedFileError(f"it cannot be read: {reason}") from error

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


class _BorrowedStream(io.RawIOBase):
    """A wrapper that can be closed without closing the stream that it reads."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.stream.readinto(buffer)


def find_files(where: str | os.PathLike[str]) -> list[File]:
    """Return the files that a path, folder, glob or URL stands for, in the order of their names."""
    name = os.fspath(where)
    if name == STDIN:
        return [File("standard input", STDIN, None)]
    if "://" in name:
        return _remote_files(name)
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return [File(str(path), os.path.abspath(path), path.stat().st_size if path.is_file() else None)]
    if not (path.exists() or glob.has_magic(name)):
        can_list = os.access(path.parent, os.R_OK) and path.parent.is_dir()
        hint = suggest(path.name, os.listdir(path.parent) if can_list else [])
        raise DataError(f"{name}: there is no such file" + (f"; {hint}" if hint.endswith("?") else ""))
    from pyarrow import fs

    # A file that links lead to in several ways is read once.
    files: dict[str, File] = {}
    for file_path, size in _list_data_files(fs.LocalFileSystem(), os.path.abspath(path), name):
        shown = file_path if path.is_absolute() else os.path.relpath(file_path)
        files.setdefault(os.path.realpath(file_path), File(shown, file_path, size))
    if not files:
        raise DataError(f"{name}: there are no data files there")
    return list(files.values())


def _list_data_files(system: Any, path: str, name: str) -> list[tuple[str, int]]:
    """Return the path and size of each data file in a folder or glob, on any of pyarrow's file systems."""
    from fsspec.implementations.arrow import ArrowFSWrapper

    tree = ArrowFSWrapper(system, skip_instance_cache=True)
    parts = PurePosixPath(path).parts
    try:
        # `root_depth` counts the parts of the path before any wildcard.
        if tree.isdir(path):
            root_depth = len(parts)
            entries = tree.find(path, detail=True)
        else:
            root_depth = next((depth for depth, part in enumerate(parts) if glob.has_magic(part)), len(parts))
            entries = tree.glob(path, detail=True)
        files = []
        for entry, details in entries.items():
            # A hidden folder is allowed if the pattern itself names it.
            unnamed = [part for part in PurePosixPath(entry).parts[root_depth:] if part not in parts]
            if details["type"] == "file" and _is_data("/".join(unnamed)):
                files.append(entry)
        # A folder or glob may begin inside a table, at a partition. A file that is named is read as asked.
        table_depth = root_depth
        while files != [path] and table_depth > 1 and "=" in parts[table_depth - 1]:
            table_depth -= 1
        for folder in {folder for file in files for folder in PurePosixPath(file).parents}:
            if len(folder.parts) >= table_depth and tree.isdir(str(folder / "_delta_log")):
                raise DataError(
                    f"{name}: it is a Delta table, whose folder keeps removed rows too. "
                    "Read it by a .sql file with delta_scan, or in Python pass "
                    "DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()"
                )
    except OSError as error:
        raise DataError(f"{name}: it cannot be listed: {error}") from None
    return [(file, entries[file]["size"]) for file in sorted(files, key=_natural_order)]


def _is_data(path: str | PurePath) -> bool:
    """Return False for a hidden file, a marker such as Spark's _SUCCESS, or a side file."""
    hidden = any(part.startswith((".", "_")) for part in PurePath(path).parts)
    return not hidden and not str(path).endswith(_NOT_DATA_SUFFIXES)


def _natural_order(path: object) -> str:
    """Return a sort key that puts day_2 before day_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _remote_files(url: str) -> list[File]:
    import pyarrow as pa
    from pyarrow import fs

    scheme = url.partition("://")[0]
    # Messages leave out the user, password and query of a URL.
    name = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
    if scheme in ("http", "https"):
        raise DataError(f"{name}: download the file first, or pipe it in and give - as its name")
    try:
        # Arrow decodes a URL's path, but Hive's folders have escapes in their very names: site=x%2Fy.
        escaped = re.sub(r"(://[^/?]*)([^?]*)", lambda found: found[1] + quote(found[2]), url, count=1)
        system, path = fs.FileSystem.from_uri(escaped)
        path = path.rstrip("/")
        files = _list_data_files(system, path, name)
        if not files and unquote(path) != path:
            files = _list_data_files(system, unquote(path), name)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name}: {str(error).replace(url, name)}") from None
    if not files:
        raise DataError(f"{name}: there is no such file")
    return [File(f"{scheme}://{file}", file, size, system) for file, size in files]

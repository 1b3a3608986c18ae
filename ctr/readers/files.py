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
from pathlib import Path, PurePath
from typing import Any

from ctr.errors import DataError, suggest

STDIN = "-"
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSED = {*_CODECS, ".xz", ".zip"}
_SIDE_FILES = (".query", ".weight", ".init", ".crc", ".md")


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
            raise DataError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from error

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
    if path.is_dir():
        paths = [inner for inner in path.rglob("*") if inner.is_file() and _is_data(inner.relative_to(path))]
    elif path.exists():
        paths = [path]
    elif glob.has_magic(name):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        paths = [match for match in matches if match.is_file() and _is_data(match.name)]
    else:
        beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        hint = suggest(path.name, beside)
        raise DataError(f"{name}: there is no such file" + (f"; {hint}" if hint.endswith("?") else ""))
    if not paths:
        raise DataError(f"{name}: there are no data files there")
    return [
        File(str(path), os.path.abspath(path), path.stat().st_size if path.is_file() else None)
        for path in sorted(paths, key=_natural_order)
    ]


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
        folder = path[: path.index("*")].rpartition("/")[0] if "*" in path else path
        found = [system.get_file_info(folder)]
        if found[0].type == fs.FileType.Directory:
            found = system.get_file_info(fs.FileSelector(folder, recursive=True))
            found = [info for info in found if _is_data(info.path[len(folder) :])]
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name}: {str(error).replace(url, name)}") from None
    files = [
        File(f"{scheme}://{info.path}", info.path, info.size, system)
        for info in found
        if info.is_file and (folder == path or PurePath(info.path).match(path))
    ]
    if not files:
        raise DataError(f"{name}: there is no such file")
    return sorted(files, key=lambda file: _natural_order(file.path))

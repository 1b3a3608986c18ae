"""Safe file output: checks on an output's path, atomic writes, and errors about temporary files."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ctr.errors import CTRError

StrPath = str | os.PathLike[str]


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    target = Path(path)
    if target.is_dir():
        raise CTRError(f"{target}: the output is a folder; name a file")
    if not target.parent.is_dir():
        raise CTRError(f"{target}: the folder {target.parent} does not exist")
    # A pipe or device is written in place. Anything else needs a temporary file beside it.
    needs_folder = target.is_file() or not target.exists()
    if needs_folder and not os.access(Path(os.path.realpath(path)).parent, os.W_OK):
        raise CTRError(f"{target}: its folder cannot be written to")
    if target.is_file() and any(os.path.exists(source) and target.samefile(source) for source in inputs):
        raise CTRError(f"{target}: the output is also an input; choose another name")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path`, and rename it to `path` when the block ends.

    On any failure, the old file stays as it was and the temporary one is removed.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise CTRError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_space(folder: StrPath | None = None, setting: str = "TMPDIR") -> Iterator[None]:
    """Turn a failure to write temporary rows in `folder` into a `CTRError` that suggests a fix.

    `setting` names the option or environment variable that chooses the folder.
    """
    try:
        yield
    except OSError as error:
        raise CTRError(
            f"cannot keep the rows in {folder or tempfile.gettempdir()}: {error.strerror}. "
            f"Free some space, or set {setting} to a larger disk"
        ) from error

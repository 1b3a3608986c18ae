"""The decorator for compiled kernels, and where their machine code is cached.

numba checks a cached kernel against its own source file alone. So a kernel calls only kernels of
the same file and the intrinsics of `ctr._core.simd`, whose text is part of the cache folder's name.
"""

import logging
import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
# Lets LLVM reorder sums and fuse multiplications, yet keeps NaN and infinity working.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel(function: Function) -> Function:
    """Compile on first call, with exact IEEE arithmetic, no GIL and no bounds checks."""
    return _compile(function, fastmath=False)


def fast_kernel(function: Function) -> Function:
    """Like `kernel`, with the freedom to vectorise floating-point sums."""
    return _compile(function, fastmath=_FAST_MATH)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is pasted into its callers, which spares the reference counting of its arrays."""
    return numba.njit(inline="always", error_model="numpy")(function)


def _compile(function: Function, fastmath: bool | set[str]) -> Function:
    folder = cache_folder()
    # numba reads the folder when it decorates; other users of numba keep their own.
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiler = numba.njit(cache=folder is not None, nogil=True, fastmath=fastmath, error_model="numpy")
        return cast(Function, compiler(function))
    finally:
        numba.config.CACHE_DIR = usual


def _cache_roots() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR)
    yield _PACKAGE / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ctr")
    if hasattr(os, "getuid"):
        private = Path(tempfile.gettempdir(), f"ctr-{os.getuid()}")
        with suppress(OSError):
            private.mkdir(mode=0o700, exist_ok=True)
            status = private.lstat()
            # The cache holds code, so nobody else may be able to write to it.
            if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
                yield private


@cache
def cache_folder() -> Path | None:
    shared = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "simd.py"))
    name = f"kernels-{zlib.crc32(shared):08x}" + ("-checked" if numba.config.BOUNDSCHECK else "")
    for root in _cache_roots():
        with suppress(OSError):
            (root / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
            return root / name
    return None


class _CompileNotice(event.Listener):
    said = False

    def on_start(self, started: event.Event) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("ctr."):
            self.said = True
            logging.getLogger("ctr").info("Compiling kernels for this machine; later runs reuse them.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())

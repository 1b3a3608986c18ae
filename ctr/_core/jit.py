"""The decorators that compile kernels with numba, and the folder that caches their machine code.

numba recompiles a cached kernel only when the file that defines it changes. A kernel may therefore call
only kernels of the same file and the intrinsics of `ctr._core.simd`. The intrinsics are safe because the
cache folder's name holds a checksum of that module and of this one: editing either starts a new cache.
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
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from ctr import __version__

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
# Lets LLVM reorder sums and fuse multiplications, yet keeps NaN and infinity working.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel(function: Function) -> Function:
    """Compile a function on its first call, with exact IEEE arithmetic, no GIL and no bounds checks."""
    return _compile(function, fastmath=False)


def fast_kernel(function: Function) -> Function:
    """Compile a function as `kernel` does, but let the compiler reorder and vectorise floating-point sums."""
    return _compile(function, fastmath=_FAST_MATH)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper into each kernel that calls it, which avoids reference counting on its arrays."""
    return numba.njit(inline="always", error_model="numpy")(function)


def _compile(function: Function, fastmath: bool | set[str]) -> Function:
    compiled: Any = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    if folder := cache_folder():
        compiled._cache = _KernelCache(function, folder)  # as `cache=True` does with numba's own class
    return cast(Function, compiled)


class _KernelCache(FunctionCache):
    """A kernel's machine code in our folder, which is loaded without setting up numba's compiler.

    numba would first import all that it can compile, and SciPy's BLAS. That takes a fifth of a second, and
    machine code needs only the runtime. If a kernel must be compiled after all, numba sets itself up then.
    """

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        # numba reads this global setting here. Restore it, so that other users of numba are unaffected.
        previous_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = previous_folder

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _cache_roots() -> Iterator[Path]:
    """Yield the folders under which the cache may be kept, in order of preference."""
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
    """Return the first writable cache folder, creating it if needed, or None if there is none."""
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "simd.py"))
    name = f"kernels-{zlib.crc32(sources):08x}" + ("-checked" if numba.config.BOUNDSCHECK else "")
    for root in _cache_roots():
        with suppress(OSError):
            (root / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
            return root / name
    return None


class _CompileNotice(event.Listener):
    """Explains the wait when our kernels first compile. A file in the cache records that this was said."""

    is_done = False

    def on_start(self, started: event.Event) -> None:
        log = logging.getLogger("ctr")
        is_ours = started.data["dispatcher"].py_func.__module__.startswith("ctr.")
        if self.is_done or not is_ours or not log.isEnabledFor(logging.INFO):
            return
        self.is_done = True
        if folder := cache_folder():
            record = folder / f"announced-{__version__}"
            if record.exists():
                return
            with suppress(OSError):
                record.touch()
        log.info("Compiling kernels. Each command does this once; ctr compile does it for all of them.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())

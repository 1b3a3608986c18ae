"""The model in a file that another process replaces from time to time."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ctr._core.output import StrPath
from ctr.errors import DataError, ModelFileError
from ctr.model.model import Model
from ctr.model.store import load
from ctr.serving.description import example_row
from ctr.serving.scoring import probabilities

_log = logging.getLogger("ctr")
_POLL_SECONDS = 0.2
# The fault may have been ours, such as a lack of memory, so a refused file gets further chances.
_RETRY_SECONDS = 30


class Published:
    """`model` is always whole and warm. A request reads it once, so a swap never splits one."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self._seen, self._tried_at = self._stamp(), time.monotonic()
        self.model = _ready(path)
        self.version, self.loaded_at = 1, time.time()
        self.problem: str | None = None
        """Why the file is not the model being served."""

    def refresh(self) -> None:
        """Load the file if it has changed."""
        stamp = self._stamp()
        retry = self.problem and time.monotonic() > self._tried_at + _RETRY_SECONDS
        if stamp == self._seen and not retry:
            return
        self._seen, self._tried_at = stamp, time.monotonic()
        try:
            model = _ready(self.path)
        except Exception as error:  # whatever is wrong with the new model, the old one still works
            problem = str(error) or type(error).__name__
            if problem != self.problem:
                _log.warning(f"still serving version {self.version}: {problem}")
            self.problem = problem
            return
        if new := example_row(model.schema).keys() - example_row(self.model.schema).keys():
            _log.warning(f"the new model needs further fields: {', '.join(map(repr, sorted(new)))}")
        self.model, self.loaded_at, self.problem = model, time.time(), None
        self.version += 1
        _log.info(f"Loaded version {self.version} of {self.path}")

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Keep refreshing, on another thread."""
        stop = threading.Event()

        def follow() -> None:
            while not stop.wait(_POLL_SECONDS):
                self.refresh()

        thread = threading.Thread(target=follow)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = os.stat(self.path)
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None


def _ready(path: StrPath) -> Model:
    """A model whose kernels have all run, so that no request waits for a compiler or an import."""
    model = load(path)
    row = example_row(model.schema)
    for rows in ([row], [row, dict.fromkeys(row)]):
        if not all(0 < probability < 1 for probability in probabilities(model, rows)):
            raise ModelFileError(f"{path}: the model gives scores that are not probabilities")
    # Rarer spellings and error messages have kernels of their own.
    for odd in ("1,234.5", "1736121600", "6 Jan 2025 10:00", "?"):
        with suppress(DataError):
            probabilities(model, [dict.fromkeys(row, odd)])
    return model

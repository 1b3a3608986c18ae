"""Cuts an input into shards that workers read for themselves."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ctr.cluster.workers import Cluster
from ctr.errors import DataError
from ctr.readers import Source

_SKIPS_LOGGED = 5
_log = logging.getLogger("ctr")


def cut(cluster: Cluster, source: Source, least: int, most_bytes: int) -> list[Source]:
    """About `least` shards, or as many as keep each under `most_bytes`. They hold the rows in order."""
    for path in (path for path in source.paths if path.startswith(("/dev/stdin", "/dev/fd/"))):
        raise DataError(f"{path} means another file to each worker; give the file's own path")
    if source.size is None:  # tables in memory; or a pipe, which this refuses
        return source.shards(least)
    count = max(least, -(-source.size // most_bytes))
    # Text is scanned for the ends of records, so the workers cut each file.
    calls = [
        (Source([part], source.options), -(-count * (part.size or 0) // max(source.size, 1)) or 1)
        for part in source.parts
    ]
    files = cluster.results(cluster.each(Source.shards, calls), "Cutting files")
    shards: dict[int, Source] = {}
    done = 0.0
    for stretch in (stretch for file in files for stretch in file):
        size = stretch.size or 0
        at = int((done + size / 2) / max(source.size, 1) * count)
        shards.setdefault(at, Source([], source.options)).parts += stretch.parts
        done += size
    return list(shards.values())


@dataclass
class Skips:
    """The bad rows that shards left out. The user is at the client, so it is told of them there."""

    rows: int = 0
    messages: list[str] = field(default_factory=list)

    def add(self, other: "Skips") -> None:
        self.rows += other.rows
        self.messages = [*self.messages, *other.messages][:_SKIPS_LOGGED]

    def report(self) -> None:
        for message in self.messages:
            _log.warning(message)
        if self.rows:
            _log.warning(f"Skipped {self.rows:,} bad {'row' if self.rows == 1 else 'rows'}.")


@contextmanager
def noting_skips(shard: Source) -> Iterator[Skips]:
    """Collect, rather than log, what this thread says of skipped rows while it reads `shard`."""
    skips, thread = Skips(), threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.thread != thread or not message.startswith("Skip"):
            return True
        skips.messages += [message] if message.startswith("Skipping") else []
        return False

    _log.addFilter(passes)
    try:
        yield skips
    finally:
        _log.removeFilter(passes)
    skips.rows = shard.skipped

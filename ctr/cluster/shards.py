"""Cuts an input into shards that workers read for themselves."""

from ctr.cluster.workers import Cluster
from ctr.errors import DataError
from ctr.readers import Source


def cut(cluster: Cluster, source: Source, least: int, most_bytes: int) -> list[Source]:
    """About `least` shards, or as many as keep each under `most_bytes`. They hold the rows in order.

    They are quiet: the user is at the client, which gathers their `skips` and reports them.
    """
    for path in (path for path in source.paths if path.startswith(("/dev/stdin", "/dev/fd/"))):
        raise DataError(f"{path} means another file to each worker; give the file's own path")
    if source.size is None:  # tables in memory; or a pipe, which this refuses
        return Source(source.parts, source.options, quiet=True).shards(least)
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
        shards.setdefault(at, Source([], source.options, quiet=True)).parts += stretch.parts
        done += size
    return list(shards.values())

"""Cuts an input into shards that workers read for themselves."""

from itertools import chain

from ctr.cluster.workers import Cluster
from ctr.errors import DataError
from ctr.readers import Source


def cut_into_shards(cluster: Cluster, source: Source, least: int, most_bytes: int) -> list[Source]:
    """Cut `source` into consecutive shards: about `least`, or more to keep each to about `most_bytes`.

    The shards log nothing, because the user is at the client, which gathers their `skips` and reports them.
    """
    for path in source.paths:
        if path.startswith(("/dev/stdin", "/dev/fd/")):
            raise DataError(f"{path} means another file to each worker; give the file's own path")
    if source.size is None:  # tables in memory; or a pipe, which `Source.shards` refuses
        return Source(source.parts, source.options, quiet=True).shards(least)
    count = max(least, -(-source.size // most_bytes))
    total_bytes = max(source.size, 1)

    # Cutting text means scanning it for the ends of records, so the workers do it, a file to each task.
    calls = []
    for part in source.parts:
        pieces = -(-count * (part.size or 0) // total_bytes)
        calls.append((Source([part], source.options), pieces or 1))
    files = cluster.results(cluster.submit_each(Source.shards, calls), "Cutting files")

    # Each piece joins the shard that its midpoint falls in, so that small files share a shard.
    shards: dict[int, Source] = {}
    bytes_before = 0.0
    for piece in chain.from_iterable(files):
        size = piece.size or 0
        number = int((bytes_before + size / 2) / total_bytes * count)
        shards.setdefault(number, Source([], source.options, quiet=True)).parts += piece.parts
        bytes_before += size
    return list(shards.values())

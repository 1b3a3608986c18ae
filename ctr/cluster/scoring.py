"""Scores an input shard by shard."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ctr._core import progress
from ctr.cluster.shards import cut
from ctr.cluster.workers import Cluster
from ctr.dataset.rows import Array, Rows
from ctr.model.model import Model
from ctr.readers import Data, Skips, Source, open_source
from ctr.schema import ReadOptions, Schema

if TYPE_CHECKING:
    from ctr.evaluation.summary import Evaluation

Result = TypeVar("Result")
# Small, since the client holds a few shards' results at a time.
_SHARD_BYTES = 32 << 20


def predict(cluster: Cluster, model: Model, data: Data, reading: ReadOptions | None = None) -> Array:
    """What `model.predict` gives, from the workers."""
    source = open_source(data, reading or ReadOptions())
    return np.concatenate([np.empty(0), *map_rows(cluster, model.predict_rows, source, model.schema)])


def evaluate(cluster: Cluster, model: Model, data: Data, **options: Any) -> "Evaluation":
    """`ctr.evaluation.evaluate_model`, with its options. The client keeps only a few bytes a row."""
    from ctr.evaluation.models import evaluate_model, some
    from ctr.evaluation.scoring import Scores, score_source

    def on_workers(source: Source, models: list[Model], columns: Any, threads: int | None) -> Scores:
        work = partial(score_source, models=models, columns=columns)
        return some(Scores.concat(map_shards(cluster, work, source)), source)

    return evaluate_model(model, data, scorer=on_workers, **options)


def map_rows(
    cluster: Cluster,
    work: Callable[[Rows], Result],
    source: Source,
    schema: Schema,
    *,
    labelled: bool = False,
    keep: Sequence[str] = (),
) -> Iterator[Result]:
    """`work` on each chunk of `source.rows`, in order. It is pickled, and sent to each worker once."""
    each = partial(_map_chunks, work, schema=schema, labelled=labelled, keep=keep)
    return chain.from_iterable(map_shards(cluster, each, source))


def map_shards(cluster: Cluster, work: Callable[[Source], Result], source: Source) -> Iterator[Result]:
    """`work` on consecutive shards of `source`, in order."""
    shards, shared = cut(cluster, source, 2 * cluster.threads, _SHARD_BYTES), cluster.share(work)
    skips = Skips()
    with progress.step("Scoring", len(shards)) as advance:
        for result, skipped in cluster.stream(_map_shard, ((shared, shard) for shard in shards)):
            skips.add(skipped)
            yield result
            advance(1)
    source.skips = skips
    skips.report()


def _map_shard(work: Callable[[Source], Result], shard: Source) -> tuple[Result, Skips]:
    result = work(shard)
    return result, shard.skips


def _map_chunks(work: Callable[[Rows], Result], shard: Source, **reading: Any) -> list[Result]:
    return list(map(work, shard.rows(**reading)))

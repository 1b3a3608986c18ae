"""Prediction and evaluation on a cluster, whose workers each read and score shards of the input."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ctr._core import progress
from ctr.cluster.shards import cut_into_shards
from ctr.cluster.workers import Cluster
from ctr.dataset.rows import Array, Rows
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.readers import Data, Skips, Source, open_source
from ctr.schema import ReadOptions, Schema

if TYPE_CHECKING:
    from ctr.evaluation.summary import Evaluation

Result = TypeVar("Result")
# Shards are small, since the client holds the results of several at a time.
_SHARD_BYTES = 32 << 20


def predict(cluster: Cluster, model: Model, data: Data, reading: ReadOptions | None = None) -> Array:
    """Return the same probabilities as `model.predict`, computed on the workers.

    Args:
        cluster: The cluster, from `connect` or `Cluster(client)`.
        model: The model to score with.
        data: Paths, a data frame or a list of dicts. A path must name the same file on every worker.
        reading: How to read the data, where the defaults do not suit it.

    Returns:
        Each row's click probability, of shape (rows,), in the order of the input.

    Raises:
        DataError: If the data cannot be read, or comes from a pipe.
    """
    check_shardable([model])
    source = open_source(data, reading or ReadOptions())
    return np.concatenate([np.empty(0), *map_rows(cluster, model.predict_rows, source, model.schema)])


def evaluate(cluster: Cluster, model: Model, data: Data, **options: Any) -> "Evaluation":
    """Evaluate a model on labelled rows, which the workers score. The client keeps a few bytes for each row.

    Args:
        cluster: The cluster, from `connect` or `Cluster(client)`.
        model: The model to evaluate.
        data: Paths, a data frame or a list of dicts. A path must name the same file on every worker.
        **options: The keyword options of `ctr.evaluation.evaluate_model`, such as `against`, `label`, `by`
            and `group`.

    Returns:
        The same evaluation as `evaluate_model` gives on one machine.

    Raises:
        DataError: If the data cannot be read, comes from a pipe, or has no rows.
        SettingError: If the options do not go together.
    """
    from ctr.evaluation.models import evaluate_model, require_rows
    from ctr.evaluation.scoring import Scores, score_source

    def on_workers(source: Source, models: list[Model], columns: Any, threads: int | None) -> Scores:
        check_shardable(models, columns.live)
        work = partial(score_source, models=models, columns=columns)
        return require_rows(Scores.concat(map_shards(cluster, work, source)), source)

    return evaluate_model(model, data, scorer=on_workers, **options)


def check_shardable(models: Sequence[Model], live: bool = False) -> None:
    """Raise `SettingError` if a row's score depends on other rows, which another worker may have."""
    if live:
        raise SettingError("`live` counts through the rows in order, so it does not go with `cluster`")
    if any(model.schema.slate for model in models):
        raise SettingError("a model that compares slates needs each whole, so score it without `cluster`")


def map_rows(
    cluster: Cluster,
    work: Callable[[Rows], Result],
    source: Source,
    schema: Schema,
    *,
    labelled: bool = False,
    keep: Sequence[str] = (),
) -> Iterator[Result]:
    """Apply a function to each chunk of parsed rows, on the workers.

    Nothing runs until the result is iterated, and the workers keep only a few shards ahead of the caller.

    Args:
        cluster: The cluster, from `connect` or `Cluster(client)`.
        work: The function, such as `model.predict_rows`. It is pickled and sent to each worker once.
        source: The input, from `ctr.readers.open_source`.
        schema: The columns to parse, such as `model.schema`.
        labelled: Whether to read the labels too.
        keep: The columns whose original text `work` needs, in `rows.text`.

    Returns:
        An iterator over the result for each chunk, in the order of the input.

    Raises:
        DataError: During iteration, if the data cannot be read or comes from a pipe.
    """
    work_on_shard = partial(_map_chunks, work, schema=schema, labelled=labelled, keep=keep)
    return chain.from_iterable(map_shards(cluster, work_on_shard, source))


def map_shards(cluster: Cluster, work: Callable[[Source], Result], source: Source) -> Iterator[Result]:
    """Yield `work(shard)` for consecutive shards of `source`, in order; then report any skipped rows."""
    shards = cut_into_shards(cluster, source, 2 * cluster.threads, _SHARD_BYTES)
    shared = cluster.share(work)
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

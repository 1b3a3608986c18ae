"""Scores an input shard by shard."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ctr import progress
from ctr.cluster.shards import Skips, cut, noting_skips
from ctr.cluster.workers import Cluster
from ctr.model import Model
from ctr.readers import Data, Source, open_source
from ctr.rows import Array, Rows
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


def evaluate(
    cluster: Cluster,
    model: Model,
    data: Data,
    *,
    against: Model | None = None,
    label: str | None = None,
    name: str = "model",
    against_name: str = "baseline",
    reading: ReadOptions | None = None,
    **options: Any,
) -> "Evaluation":
    """What `ctr.evaluation.evaluate_model` gives. Workers score; the client keeps a few bytes a row."""
    from ctr.evaluation.models import Breakdown, model_details, some, weight_notes
    from ctr.evaluation.scoring import Scores, score_source

    source, breakdown = open_source(data, reading or ReadOptions()), Breakdown(**options)
    columns = breakdown.columns(source, model, label or model.schema.label)
    work = partial(score_source, models=[model, against] if against else [model], columns=columns)
    scores = some(Scores.concat(map_shards(cluster, work, source)), source)
    result = breakdown.evaluate(scores, [name, against_name], **model_details(model, scores))
    notes = weight_notes(model, columns, scores, breakdown.unweighted)
    if against and against.schema.label.casefold() != model.schema.label.casefold():
        notes.append(
            f"{against_name} was trained on {against.schema.label!r}, but is judged on {columns.label!r}."
        )
    return replace(result, notes=(*result.notes, *notes))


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
    source.skipped = skips.rows
    skips.report()


def _map_shard(work: Callable[[Source], Result], shard: Source) -> tuple[Result, Skips]:
    with noting_skips(shard) as skips:
        result = work(shard)
    return result, skips


def _map_chunks(work: Callable[[Rows], Result], shard: Source, **reading: Any) -> list[Result]:
    return list(map(work, shard.rows(**reading)))

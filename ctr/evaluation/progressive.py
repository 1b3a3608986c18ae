"""Progressive validation: each row is scored, and learned only once its label would have been known."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.durations import seconds
from ctr._core.threads import default_threads, ordered_map
from ctr.dataset.base import Cursor, Dataset
from ctr.dataset.batches import at_places
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill
from ctr.errors import SettingError
from ctr.evaluation.inputs import Coded
from ctr.evaluation.models import Breakdown, model_details, some, weight_notes
from ctr.evaluation.reading import Chunk, ExtraColumns, read_chunks
from ctr.evaluation.scoring import Scores, score_chunk
from ctr.evaluation.summary import Age, Evaluation, Replay
from ctr.model.model import Model
from ctr.readers import Data, Source, open_source
from ctr.schema import ReadOptions

SLACK = 0.05
"""A label may wait this share of the delay longer, so that rows go through in batches."""
_STRETCHES = 10
_POSITION = "Rows replayed"


def replay(
    model: Model,
    data: Data,
    *,
    label: str | None = None,
    delay: float | str | timedelta | None = None,
    reading: ReadOptions | None = None,
    threads: int | None = None,
    **options: Any,
) -> Replay:
    """What learning from a log as it came would have gained over leaving the model alone.

    Rows go in time order if they have times, and otherwise as given. `model` is not changed.
    `options` are the fields of `Breakdown`; weights are the model's own, as in a stream.
    """
    source, breakdown = open_source(data, reading or ReadOptions()), Breakdown(**options)
    if breakdown.weight:
        raise SettingError("a replay learns with the model's own weight column, and takes no other")
    columns = breakdown.columns(source, model, label)
    wait = 0.0 if delay is None else seconds(delay)
    if wait and not columns.time:
        raise SettingError("`delay` needs a time column: give `time`")
    spill = Spill()
    scores = some(Scores.concat(_frozen(model, source, columns, threads, spill)), source)
    if scores.time is not None and np.isnan(scores.time).all():
        if wait or breakdown.time or breakdown.every is not None:
            raise SettingError(f"the time column {columns.time!r} is empty")
        scores = replace(scores, time=None)
    order, online = _order(scores), scores.probabilities[0].copy()
    places = np.full(len(online), len(order))  # rows that are not replayed come last
    places[order] = np.arange(len(order))
    ordered = at_places(spill, places, model.settings.memory_bytes)
    time = None if scores.time is None else scores.time[order]
    online[order] = _online(model.copy(), ordered, len(order), time, wait)

    details, learned = model_details(model, scores), scores.are_training_rows
    frozen = replace(breakdown.evaluate(scores, ["frozen"], **details), training_rows=learned)
    both = replace(scores, probabilities=[online, *scores.probabilities])
    stretches = {} if scores.time is not None else {_POSITION: _stretches(len(online))}
    result = breakdown.evaluate(both, ["online", "frozen"], more_slices=stretches, shift=details["shift"])
    notes = [*weight_notes(model, columns, scores, breakdown.unweighted), *_notes(scores.label, order, wait)]
    result = replace(result, notes=(*result.notes, *notes), training_rows=learned)
    assert result.comparison
    gap = result.comparison.differences["log_loss"]
    gain = -gap.value / frozen.log_loss
    return Replay(result.comparison.verdict, gain, gap, wait, tuple(_decay(result)), result, frozen)


def steps(time: Array, delay: float) -> Iterator[tuple[int, int]]:
    """For ascending times: how many rows to have learned, and then how many to have scored.

    No label is learned early, and none is more than `SLACK` of the delay late.
    """
    scored = 0
    while scored < len(time):
        due = min(int(np.searchsorted(time, time[scored] - delay, "right")), scored)
        # A batch lasts until the next label is due, and for the slack at least.
        end = max(time[due] + delay, time[scored] + delay * SLACK)
        scored = max(int(np.searchsorted(time, end)), scored + 1)
        yield due, scored


def _frozen(
    model: Model, source: Source, columns: ExtraColumns, threads: int | None, spill: Spill
) -> Iterator[Scores]:
    """Score the log with the model as it is, and keep the rows for learning."""
    threads = threads or default_threads()

    def kept(chunk: Chunk) -> Chunk:
        spill.append(replace(chunk.rows[0], label=chunk.values.label, weight=chunk.values.weight))
        return chunk

    chunks = map(kept, read_chunks(source, [model.schema], columns, threads))
    return ordered_map(partial(score_chunk, [model], columns), chunks, threads)


def _order(scores: Scores) -> Array:
    """The rows to replay. One with no time has no place among the others, and could leak the future."""
    if scores.time is None:
        return np.arange(len(scores.label))
    return np.argsort(scores.time, kind="stable")[: np.count_nonzero(~np.isnan(scores.time))]


def _online(model: Model, data: Dataset, size: int, time: Array | None, delay: float) -> Array:
    """The probability of each of the first `size` rows, whose ranks are their places, as the model learns."""
    online, learning = [np.empty(0)], Cursor(data.chunks())
    with progress.step("Replaying", size) as advance:

        def score(call: Callable[[Rows], Array], chunks: Iterator[Rows]) -> None:
            for rows in chunks:
                online.append(call(rows))
                advance(len(rows))

        if time is None or not delay:
            score(model.learn_rows, learning.before(size))
        else:
            scoring = Cursor(data.chunks())
            for due, ready in steps(time, delay):
                for rows in learning.before(due):
                    model.learn_rows(rows)
                score(model.predict_rows, scoring.before(ready))
    return np.concatenate(online)


def _stretches(rows: int) -> Coded:
    """Equal runs of rows, which stand in for windows where there is no time."""
    size = -(-rows // _STRETCHES)
    names = [f"{start + 1:,} to {min(start + size, rows):,}" for start in range(0, rows, size)]
    return Coded(np.repeat(np.arange(len(names), dtype=np.int8), size)[:rows], names)


def _decay(online: Evaluation) -> Iterator[Age]:
    before = 0
    for one in online.windows or online.slices[_POSITION]:
        if one.start is not None and math.isnan(one.start):
            continue
        assert one.against
        assert one.log_loss_difference
        age = math.nan if one.start is None else one.start - (online.windows[0].start or 0)
        yield Age(
            age,
            before,
            one.rows,
            one.positives,
            one.against.log_loss,
            one.against.normalized_entropy,
            one.log_loss,
            one.log_loss_difference,
        )
        before += one.rows


def _notes(label: Array, order: Array, delay: float) -> Iterator[str]:
    if untimed := len(label) - len(order):
        yield f"Rows with no time keep the frozen model's score, and are not learned: {untimed:,}."
    if not delay:
        yield "Each label is learned at once. Real clicks take a while to arrive; `delay` allows for that."
        ordered, rate = label[order], label[order].mean()
        expected = 2 * rate * (1 - rate) * len(order)
        if expected > 100 and np.count_nonzero(ordered[1:] != ordered[:-1]) < expected / 2:
            yield "Equal labels come in long runs, as if the log were sorted by them. That flatters learning."

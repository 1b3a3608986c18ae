"""Progressive validation: each row is scored, and learned only once its label would have been known."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.durations import seconds
from ctr._core.threads import default_threads, ordered_map
from ctr.dataset.base import Cursor, Dataset
from ctr.dataset.batches import in_given_order
from ctr.dataset.requests import outline, serving_order, whole_requests
from ctr.dataset.rows import Array, Rows
from ctr.dataset.spill import Spill
from ctr.errors import SettingError
from ctr.evaluation.inputs import Coded
from ctr.evaluation.models import Breakdown, model_details, require_rows, weight_notes
from ctr.evaluation.reading import EvaluationChunk, ExtraColumns, read_chunks
from ctr.evaluation.scoring import Scores, score_chunk, with_context
from ctr.evaluation.summary import DecayPoint, Evaluation, Replay
from ctr.evaluation.young_rows import allowing_for_age
from ctr.model.conversions.ripening import Ripening, awaiting_conversions, default_horizon
from ctr.model.conversions.segment_store import SegmentStore
from ctr.model.label_delay import LabelDelay
from ctr.model.model import Model
from ctr.readers import Data, Source, open_source
from ctr.schema import ReadOptions

_BATCH_ROWS = 8192
# A log with no times has no windows, so it is cut into this many slices by position, under this title.
_POSITION_SLICES = 10
_POSITION_TITLE = "Rows replayed"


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
    """Measure what a model would gain by learning from a log as it arrives.

    An online copy of the model scores each row and learns it later, and is compared with the frozen model.
    Rows are replayed in time order if they have times, and otherwise in the order given. In a log with
    times, a row that has none keeps its frozen score and is not learned. If the rows have the model's times
    of conversions, each is corrected as it ripens, as in a stream, and young rows count for less.

    Args:
        model: The model to start from. It is not changed.
        data: Labelled rows that the model has not learned from: paths, a frame or a list of dicts.
        label: The label column, if its name differs from that in training.
        delay: How long a label takes to be known: seconds, a timedelta, or text such as "30m". Needs a time
            column. By default, a request is learned as soon as it has been scored, as by `Model.learn`.
        reading: Options for reading files.
        threads: The number of threads that read the rows and score them with the frozen model. The default
            depends on the available cores.
        **options: The options of `evaluate_model`, except `weight`: as in a stream, weights come from the
            model's weight column.

    Returns:
        The evaluations of the online and frozen models, and how their difference changes along the log.

    Raises:
        DataError: If there are no rows, or a column is absent or holds a bad value.
        SettingError: If `weight` is given, `delay` or `every` has no times to go by, or another option is
            invalid.
        ScoringOnlyError: If the model cannot learn, because it is compact or was loaded only to score.
    """
    source = open_source(data, reading or ReadOptions())
    breakdown = Breakdown(**options).with_requests_of(model, source)
    if breakdown.weight:
        raise SettingError("a replay learns with the model's own weight column, and takes no other")
    columns = breakdown.columns(source, model, label)
    delay_seconds = 0.0 if delay is None else seconds(delay)
    if delay_seconds and not columns.time:
        raise SettingError("`delay` needs a time column: give `time`")

    spill = Spill()
    scores = require_rows(Scores.concat(_score_frozen(model, source, columns, threads, spill)), source)
    if scores.time is not None and np.isnan(scores.time).all():
        if delay_seconds or breakdown.time or breakdown.every is not None:
            raise SettingError(f"the time column {columns.time!r} is empty")
        scores = replace(scores, time=None)

    row_count = len(scores.label)
    order = _replay_order(model, scores, spill)
    places = np.full(row_count, len(order))  # rows that are not replayed come last
    places[order] = np.arange(len(order))
    ordered = in_given_order(spill, places, model.settings.memory_bytes)
    time = None if scores.time is None else scores.time[order]
    online_probabilities = scores.probabilities[0].copy()
    horizon = default_horizon(model) if columns.converted_at else 0.0
    online_probabilities[order] = _score_online(
        model.copy(), ordered, len(order), time, delay_seconds, horizon
    )

    notes = weight_notes(model, columns, scores, breakdown.unweighted)
    scores = replace(scores, probabilities=[online_probabilities, *scores.probabilities])
    scores, age_notes = allowing_for_age(scores, model, columns.as_of)
    notes += [*age_notes, *_notes(scores.label, order, is_learned_at_once=not (delay_seconds or horizon))]
    details = model_details(model, scores)
    are_training_rows = scores.are_training_rows
    frozen = breakdown.evaluate(
        replace(scores, probabilities=scores.probabilities[1:]), ["frozen"], **details
    )
    frozen = replace(frozen, training_rows=are_training_rows)
    online = breakdown.evaluate(
        scores,
        ["online", "frozen"],
        more_slices={_POSITION_TITLE: _position_slices(row_count)} if scores.time is None else {},
        shift=details["shift"],
    )
    online = replace(online, notes=(*online.notes, *notes), training_rows=are_training_rows)
    assert online.comparison
    difference = online.comparison.differences["log_loss"]
    return Replay(
        verdict=online.comparison.verdict,
        gain=-difference.value / frozen.log_loss,
        difference=difference,
        delay_seconds=delay_seconds,
        decay=tuple(_decay(online)),
        online=online,
        frozen=frozen,
    )


def _score_frozen(
    model: Model, source: Source, columns: ExtraColumns, threads: int | None, spill: Spill
) -> Iterator[Scores]:
    """Score the log with the unchanged model, and append the labelled rows to `spill` to be learned later."""
    threads = threads or default_threads()

    def spilled(chunk: EvaluationChunk) -> EvaluationChunk:
        spill.append(replace(chunk.rows[0].as_read(), label=chunk.values.label, weight=chunk.values.weight))
        return chunk

    chunks = map(spilled, with_context(read_chunks(source, [model], columns, threads), [model], False))
    return ordered_map(partial(score_chunk, [model], columns), chunks, threads)


def _replay_order(model: Model, scores: Scores, spill: Spill) -> Array:
    """Return the positions of the rows to replay, in order.

    In a log with times, rows that have none are left out, because learning them could leak the future.
    """
    request = outline(spill)[2] if model.schema.has_brief_requests or scores.time is None else None
    order = serving_order(len(scores.label), scores.time, request)
    return order if scores.time is None else order[~np.isnan(scores.time[order])]


def _score_online(
    model: Model, data: Dataset, size: int, time: Array | None, delay: float, horizon: float
) -> Array:
    """Let the model learn the first `size` rows, and return the probability that it served each with.

    The rank of each row of `data` must be its position. With a `horizon`, the rows have times of conversions.
    """
    chunks = (rows for chunk in Cursor(data.chunks()).before(size) for rows in chunk.chunks(_BATCH_ROWS))
    if time is not None:  # it may come from another column than the model's
        chunks = (replace(rows, time=time[rows.ranks.astype(np.int64)]) for rows in chunks)
    if horizon > delay:
        served = _learn_as_ripening(model, chunks, delay, horizon)
    elif delay:
        served = map(LabelDelay(model, delay, {}).serve_and_learn, whole_requests(chunks))
    else:
        served = map(model.learn_requests, whole_requests(chunks))
    probabilities = [np.empty(0)]
    with progress.step("Replaying", size) as advance:
        for probability in served:
            probabilities.append(probability)
            advance(len(probability))
    return np.concatenate(probabilities)


def _learn_as_ripening(model: Model, chunks: Iterable[Rows], delay: float, horizon: float) -> Iterator[Array]:
    """Learn rows and their corrections, and yield the probabilities that the rows were served with."""
    with closing(SegmentStore()) as segments:
        ripening = Ripening(model, model, delay, horizon, segments, {})
        for due in _when_due(map(awaiting_conversions, chunks), LabelDelay(model, delay, {})):
            for rows in ripening.admit(due):
                model.learn_requests(rows)
            segments.delete_before(ripening.first_segment)
            yield np.asarray(due.served)


def _when_due(chunks: Iterable[Rows], queue: LabelDelay) -> Iterator[Rows]:
    for rows in chunks:
        yield from queue.admit(rows)
    yield from queue.drain()


def _position_slices(rows: int) -> Coded:
    """Return a column that divides the rows into equal consecutive runs."""
    size = math.ceil(rows / _POSITION_SLICES)
    names = [f"{start + 1:,} to {min(start + size, rows):,}" for start in range(0, rows, size)]
    return Coded(np.repeat(np.arange(len(names), dtype=np.int8), size)[:rows], names)


def _decay(online: Evaluation) -> Iterator[DecayPoint]:
    """Yield both models' losses in each window of time, or in each run of rows if there are no times."""
    rows_before = 0
    for window in online.windows or online.slices[_POSITION_TITLE]:
        if window.start is not None and math.isnan(window.start):  # the rows that have no time
            continue
        assert window.against
        assert window.log_loss_difference
        yield DecayPoint(
            age_seconds=math.nan if window.start is None else window.start - (online.windows[0].start or 0),
            age_rows=rows_before,
            rows=window.rows,
            positives=window.positives,
            frozen_log_loss=window.against.log_loss,
            frozen_normalized_entropy=window.against.normalized_entropy,
            online_log_loss=window.log_loss,
            difference=window.log_loss_difference,
        )
        rows_before += window.rows


def _notes(label: Array, order: Array, is_learned_at_once: bool) -> Iterator[str]:
    """Yield sentences about rows that were not replayed, and about anything that flatters learning."""
    if untimed := len(label) - len(order):
        yield f"Rows with no time keep the frozen model's score, and are not learned: {untimed:,}."
    if is_learned_at_once:
        yield "Each label is learned at once. Real clicks take a while to arrive; `delay` allows for that."
        ordered = label[order]
        rate = ordered.mean()
        # In a random order, this many rows would have a different label from the row before.
        expected_changes = 2 * rate * (1 - rate) * len(order)
        if expected_changes > 100 and np.count_nonzero(ordered[1:] != ordered[:-1]) < expected_changes / 2:
            yield "Equal labels come in long runs, as if the log were sorted by them. That flatters learning."

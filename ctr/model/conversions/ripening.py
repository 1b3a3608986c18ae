"""Teaches a row when its short window closes, and corrects it as it ripens. Streams and replays share this.

At any time, a row of ripeness F has counted for F of a row, in both classes. So the model is never biased,
not even for a new ad, or in a stream's first days. See `ctr.model.conversions.delay` for the terms.

- When its window closes, a row is learned with the weight that training would give it at that age.
- It then waits on disk, and is visited at ages that grow geometrically up to the horizon. If it has converted
  since the last visit, it is learned as a positive. Otherwise it is learned as a negative with a chance of
  the ripeness that it has gained, weighted by its chance of never converting.

ES-DFM (Yang et al. 2021) adds only the late positives, and so is right only once the traffic is steady.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import CLOCK_EVENTS, stream_time, uniform
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.model.conversions.delay import LONG_AGO, chance_of_never, label_weights, rough_rates
from ctr.model.conversions.measured_delay import MeasuredDelay
from ctr.model.conversions.segment_store import SegmentStore
from ctr.model.conversions.unclaimed import Unclaimed
from ctr.model.migration import schema_from_header, schema_to_header
from ctr.model.model import Model
from ctr.readers.rows.layouts import in_layout_of

# A conversion is learned when its row is at most this many times as old. Every visit reads the row from disk.
_AGE_RATIO = 1.3
_FIRST_VISIT = 1 / 2000  # of the horizon, at the earliest, so that there are at most 30 visits
# A segment is stored, and a round of visits is made, after this many rows or this share of the horizon.
_SEGMENT_ROWS = 1024
_SEGMENT_SPAN = 1 / 200
_MOST_DUE = 16  # segments that get the same visit in one round, which bounds a round's memory
_SALT = 0xA6E


class Ripening:
    """Turns rows whose windows have closed into the rows to learn. An empty `state` starts with none waiting.

    A row that may yet convert has a `Rows.join_id`. Its conversion comes through `add_conversions`, or else
    the row has it as `Rows.label_time`. Any other row passes as it is. `window` and `horizon` are in seconds.
    `first` is the model that learning began with, which `MeasuredDelay` needs.
    """

    def __init__(
        self, model: Model, first: Model, window: float, horizon: float, store: SegmentStore, state: State
    ) -> None:
        self._model = model
        self._first = first if first.reads_like(model) else model
        self._store = store
        state = state or _new_state(window, horizon)
        self._ages = checked(state, "ages", np.float64, None)
        # For each visit, the number of the segment that gets it next. Visit 0 is the storing of the segment.
        self._next: list[int] = checked(state, "next", np.int64, len(self._ages)).tolist()
        ensure(len(self._next) > 1 and sorted(self._next) == self._next[::-1], "the visits are out of order")
        # The time and the rows of each segment that still waits.
        waiting = self._next[0] - self._next[-1]
        self._segments: list[list[float]] = checked(state, "segments", np.float64, waiting, 2).tolist()
        self._stored_at, self._ripe_until = checked(state, "marks", np.float64, 2).tolist()
        self._latest_conversions = checked(state, "latest_conversions", np.float64, None)
        self._late_positives, self._orphans = checked(state, "counts", np.int64, 2).tolist()
        self._unstored = Backlog(part(state, "unstored"))
        self._unclaimed = Unclaimed(part(state, "unclaimed"))
        self._measured = MeasuredDelay(len(self._ages), part(state, "measured"))
        self._trained_curves = _curves_at(model, self._ages)
        self._layout = store.add_layout(_layout_of(model))
        self._has_warned_of_loss = False

    @property
    def horizon(self) -> float:
        """The seconds for which rows wait. A `state` keeps the one that it began with."""
        return float(self._ages[-1])

    @property
    def first_segment(self) -> int:
        """The number of the oldest segment that is still needed."""
        return self._next[-1]

    @property
    def counts(self) -> dict[str, int]:
        """The rows that wait, the conversions that came after their windows, and those that found no row."""
        return {
            "ripening": int(sum(rows for _, rows in self._segments)) + len(self._unstored),
            "late_positives": self._late_positives,
            "orphan_clicks": self._orphans,
        }

    def add_conversions(self, ids: Array, times: Array) -> None:
        """Take conversions, by their rows' `Rows.join_id`. They may be early, late or repeated."""
        self._unclaimed.add(ids, times)
        self._latest_conversions = np.append(self._latest_conversions, times)[-CLOCK_EVENTS:]

    def admit(self, rows: Rows) -> Iterator[Rows]:
        """Take served rows whose windows have closed, and yield them and any corrections that fall due."""
        if rows.join_id is None:
            yield rows
            return
        for piece in self._labelled_at_window(rows).chunks(_SEGMENT_ROWS):
            waiting = piece.where(np.asarray(piece.join_id) != 0)
            if not (self._model.delay or self._measured.has_seen_horizon):
                self._measure(0, waiting, waiting.labels, self._first.predict_rows(waiting))
            yield self.preview(piece)
            if waiting:
                self._unstored.append(waiting)
                time = stream_time(waiting.time) or 0.0
                span = abs(time - self._stored_at)
                if len(self._unstored) >= _SEGMENT_ROWS or span >= _SEGMENT_SPAN * self._ages[-1]:
                    self.store_rows()
                    yield from self._round(time + self._ages[0])

    def preview(self, rows: Rows) -> Rows:
        """Return rows as they are learned when their windows close, and change nothing."""
        if rows.join_id is None:
            return rows
        rows = self._labelled_at_window(rows)
        ripeness = np.where(rows.join_id == 0, 1.0, self._ripeness(rows, 0))
        weight = rows.weights * label_weights(rows.labels, ripeness, rough_rates(rows))
        return replace(rows, weight=weight.astype(NUMBER), join_id=None, label_time=None)

    def drain(self) -> Iterator[Rows]:
        """Yield all the corrections that are due by the latest event, because no more will come."""
        self.store_rows()
        now = max(self._stored_at + self._ages[0], stream_time(self._latest_conversions) or LONG_AGO)
        while any(self._is_due(visit, now) for visit in range(1, len(self._ages))):
            yield from self._round(now)

    def store_rows(self) -> None:
        """Move the rows that wait in memory to disk."""
        if self._unstored:
            rows = self._unstored.pop()
            self._store.write(self._next[0], self._layout, rows)
            self._store.write_visit(self._next[0], 0, rows.labels > 0)
            self._stored_at = stream_time(rows.time) or 0.0
            self._segments.append([self._stored_at, len(rows)])
            self._next[0] += 1

    def state(self) -> State:
        """Return the arrays that a restart needs, besides what the store has committed."""
        waiting = {"unstored": self._unstored.state(), "unclaimed": self._unclaimed.state()}
        return nest(waiting | {"measured": self._measured.state()}) | {
            "ages": self._ages,
            "next": np.array(self._next, np.int64),
            "segments": np.array(self._segments, np.float64).reshape(-1, 2),
            "marks": np.array([self._stored_at, self._ripe_until]),
            "latest_conversions": self._latest_conversions,
            "counts": np.array([self._late_positives, self._orphans], np.int64),
        }

    def _labelled_at_window(self, rows: Rows) -> Rows:
        """Give rows weights, and hide any conversion that a row brings along and that is after its window."""
        rows = self._model.with_weights(rows)
        if rows.label_time is None:
            return rows
        is_late = rows.label_time - rows.time > self._ages[0]
        return replace(rows, label=np.where(is_late, NUMBER(0), rows.labels))

    def _round(self, now: float) -> Iterator[Rows]:
        """Make the visits that are due, and yield their corrections, mixed together."""
        self._unclaimed.gather()
        found = []
        for visit in range(1, len(self._ages)):
            for _ in range(_MOST_DUE):
                if not self._is_due(visit, now):
                    break
                found.append(self._visit(visit, now))
                self._next[visit] += 1
                if visit == len(self._ages) - 1:
                    self._ripe_until = min(self._segments.pop(0)[0], now)
        self._orphans += self._unclaimed.release(self._ripe_until - self._ages[0], now)
        if parts := [rows for rows in found if rows]:
            rows = Rows.concat(parts)
            rows = rows.take(np.argsort(np.asarray(rows.join_id), kind="stable"))
            time = np.full(len(rows), now - self._ages[0])  # that of the latest rows to be learned
            yield replace(
                rows, time=time, is_label_only=np.ones(len(rows), KEY), join_id=None, label_time=None
            )

    def _time_of_next(self, visit: int) -> float:
        return self._segments[self._next[visit] - self.first_segment][0]

    def _is_due(self, visit: int, now: float) -> bool:
        """A segment from the far future is due too, or it would hold up all those after it."""
        if self._next[visit] == self._next[visit - 1]:
            return False
        return not -self._ages[-1] <= now - self._time_of_next(visit) < self._ages[visit]

    def _visit(self, visit: int, now: float) -> Rows | None:
        """Return the corrections to the next segment that is due for this visit."""
        number = self._next[visit]
        stored = self._store.read(number)
        if stored is None and not self._has_warned_of_loss:
            self._has_warned_of_loss = True
            logging.getLogger("ctr").warning(f"{self._store.path} lacks some rows, so they go uncorrected.")
        if stored is None or self._time_of_next(visit) > now:
            return None
        rows = self._for_this_model(*stored)
        had_converted = self._store.read_visit(number, visit - 1, len(rows))
        if had_converted is None:
            return None
        ids, time = np.asarray(rows.join_id), np.asarray(rows.time)
        latest = np.minimum(time + self._ages[visit], now)
        if rows.label_time is None:
            has_converted = had_converted | self._unclaimed.claim(ids, time - self._ages[0], latest)
        else:
            has_converted = had_converted | (rows.label_time <= latest)
        self._store.write_visit(number, visit, has_converted)
        is_positive = has_converted & ~had_converted
        self._late_positives += int(np.count_nonzero(is_positive))
        self._measure(visit, rows, is_positive, had_converted)

        # A row has one draw for all its visits, so it is learned as a negative at most once more.
        before, after = self._ripeness(rows, [visit - 1, visit]).T
        draw = uniform(ids, _SALT)
        is_negative = ~has_converted & (before <= draw) & (draw < after)
        weight = rows.weights * np.where(is_positive, 1, chance_of_never(after, rough_rates(rows)))
        corrected = replace(rows, label=is_positive.astype(NUMBER), weight=weight.astype(NUMBER))
        return corrected.where(is_positive | is_negative)

    def _for_this_model(self, layout: int, rows: Rows) -> Rows:
        """Return stored rows as they are, or with this model's columns and features if those differ."""
        if layout == self._layout:
            return rows
        schema = schema_from_header(msgspec.json.decode(self._store.layout(layout))["schema"])
        moved = in_layout_of(rows.as_read(), schema, self._model.schema)
        return replace(self._model.ensembles[0].encoder.with_context(moved), served=rows.served)

    def _ripeness(self, rows: Rows, visits: int | list[int]) -> Array:
        """Return each row's ripeness at a visit, or a column for each of several."""
        if self._model.delay is None:
            return self._measured.curve[None, visits][np.zeros(len(rows), np.int64)]
        return self._trained_curves[:, visits][self._model.delay.curve_of(rows)]

    def _measure(self, visit: int, rows: Rows, found: Array, compared_with: Array) -> None:
        weight = rows.weights.astype(np.float64) / self._model.ensembles[0].weight_unit
        self._measured.add(visit, (weight * found).sum(), (weight * compared_with).sum())


def default_horizon(model: Model) -> float:
    """Return the seconds within which a model's conversions count, or 0 if it has plain labels."""
    return (model.schema.horizon or model.delay.longest) if model.delay else 0.0


def awaiting_conversions(rows: Rows) -> Rows:
    """Mark labelled rows that bring their conversions' times along, so that `Ripening` holds those back."""
    if rows.label_time is None or rows.time is None:
        return rows
    has_time = ~np.isnan(rows.time)
    return replace(rows, join_id=np.where(has_time, np.maximum(row_hashes(rows), 1), 0))


def _new_state(window: float, horizon: float) -> State:
    first = min(max(window * _AGE_RATIO, horizon * _FIRST_VISIT), horizon)
    visits = math.ceil(math.log(horizon / first, _AGE_RATIO)) + 1
    return {
        "ages": np.append(window, np.geomspace(first, horizon, visits)),
        "next": np.zeros(visits + 1, np.int64),
        "segments": np.empty((0, 2)),
        "marks": np.full(2, LONG_AGO),
        "latest_conversions": np.empty(0),
        "counts": np.zeros(2, np.int64),
    }


def _curves_at(model: Model, ages: Array) -> Array:
    """Return each curve of the model's delay at these ages, as a share of the conversions by the last."""
    if model.delay is None:
        return np.empty((0, len(ages)))
    every_curve = np.arange(len(model.delay.curves))
    curves = np.column_stack([model.delay.ripeness(every_curve, age) for age in ages])
    return np.asarray(curves / curves[:, -1:])


def _layout_of(model: Model) -> bytes:
    """Describe what `Model.reads_like` compares, in a form that can be stored beside the rows."""
    return msgspec.json.encode(
        {"schema": schema_to_header(model.schema), "features": model.settings.features}
    )

"""The block that tells the trees how out of date a row's counts and rates are.

A high count means a popular article while the counts are fresh, and an old one two days later. With this
feature, one model serves both a stream and a file that is scored next week.
"""

import numpy as np

from ctr._core.state import State, checked
from ctr.dataset.rows import Array, Rows
from ctr.features.block import Block, Context, Feature, register_block


@register_block
class Staleness(Block):
    """The block whose one feature is the seconds between a row and the last row that the encoder has added.

    The feature is capped at `features.lag`, the most that training rows were out of date.
    """

    name = "staleness"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        schema = context.schema
        self.lag = context.settings.lag or 0.0
        # The time must be an input column. One that only orders the training rows may be absent in scoring.
        if context.has_matrix and self.lag and schema.time in schema.names("time"):
            self.features = ((str(schema.time), "staleness"),)
        self.last_time = np.empty(0)  # empty before the first row

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        last_time = self.last_time if len(self.last_time) else np.nan
        self._write(_times(rows) - last_time, matrix[:, start])

    def update(self, rows: Rows, counted: bool) -> None:
        times = _times(rows)
        self.last_time = np.append(self.last_time, times[np.isfinite(times)][-1:])[-1:]

    def transform_then_update(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        # Compare each time with the last known one before it. The leading NaN serves where there is none.
        times = np.concatenate(([np.nan], self.last_time, _times(rows)))
        last_known = np.maximum.accumulate(np.arange(len(times)) * np.isfinite(times))
        gaps = times[1:] - times[last_known[:-1]]
        self._write(gaps[len(self.last_time) :], matrix[:, start])
        self.update(rows, counted)

    def reset(self, counted: bool) -> None:
        self.last_time = np.empty(0)

    def merge(self, change: State, counted: bool) -> None:
        self.last_time = np.sort(np.append(self.last_time, change["last_time"]))[-1:]

    def state(self) -> State:
        return {"last_time": self.last_time}

    def load(self, state: State) -> None:
        self.last_time = checked(state, "last_time", np.float64, None)[-1:]

    def _write(self, gaps: Array, feature: Array) -> None:
        """Write the absolute `gaps` into `feature`. One that is unknown or too long becomes the lag."""
        feature[:] = np.fmin(np.abs(gaps), self.lag)


def _times(rows: Rows) -> Array:
    return np.full(len(rows), np.nan) if rows.time is None else rows.time

"""Weights a stream's labelled rows for their age, when nothing says when their log was taken."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctr._core.state import State, checked
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.model.conversions.delay import LONG_AGO, rough_rates
from ctr.model.model import Model

# One conversion in this many is later than all of those before it. An absurd time lasts as long.
_REMEMBERED = 200


class LogClock:
    """Takes each row as it stood at the latest of the conversions that came before it in the stream.

    The log was taken no earlier than that. So a file that was written on the day, which lacks the slow
    conversions, teaches the same rate as one that was written a month later. A row's own conversion has no
    say in its clock, which would favour positives; if it is later than the clock, it has not come yet.
    """

    def __init__(self, model: Model, state: State) -> None:
        self._model = model
        self._latest = (
            checked(state, "latest", np.float64, _REMEMBERED) if state else np.full(_REMEMBERED, LONG_AGO)
        )

    def admit(self, rows: Rows) -> Rows:
        """Return the next served rows as they are to be learned."""
        weighted = self.preview(rows)
        self._latest = self._with_conversions_of(rows)[-_REMEMBERED:]
        return weighted

    def preview(self, rows: Rows) -> Rows:
        """Return what `admit` would, and change nothing."""
        if self._model.delay is None or rows.label_time is None or rows.time is None:
            return rows
        clocks = sliding_window_view(self._with_conversions_of(rows), _REMEMBERED).max(axis=1)
        has_converted = ~np.isnan(rows.label_time)
        as_of = np.maximum(clocks[np.cumsum(has_converted) - has_converted], rows.time)
        rows = replace(rows, label=np.where(rows.label_time > as_of, NUMBER(0), rows.labels))
        return self._model.delay.weighted(self._model.with_weights(rows), as_of, rough_rates(rows))

    def state(self) -> State:
        return {"latest": self._latest}

    def _with_conversions_of(self, rows: Rows) -> Array:
        times = np.empty(0) if rows.label_time is None else rows.label_time
        return np.append(self._latest, times[~np.isnan(times)])

"""Measures the delay in a stream, for a model that was trained on plain labels and so has none."""

import numpy as np

from ctr._core.state import State, checked
from ctr.dataset.rows import Array
from ctr.model.conversions.delay import curves_of


class MeasuredDelay:
    """The chain ladder method, on the conversions that each of so many `visits` to a row has found.

    Visit 0 is the close of the row's window. Until some row has had its last visit, the stream cannot show
    how many conversions take longer. They are then taken to make up what a frozen model expected. A model
    that learns would not do: it comes to expect whatever this curve implies, so errors would add up.
    """

    def __init__(self, visits: int, state: State) -> None:
        sums = checked(state, "sums", np.float64, 2, visits).copy() if state else np.zeros((2, visits))
        self._found: Array = sums[0]
        self._compared_with: Array = sums[1]

    @property
    def has_seen_horizon(self) -> bool:
        """Whether some conversion's row has had its last visit."""
        return bool(self._compared_with[-1])

    def add(self, visit: int, found: float, compared_with: float) -> None:
        """Count the conversions that a visit `found`.

        They are `compared_with` those that the same rows had before; or at visit 0, with the expected ones.
        """
        self._found[visit] += found
        self._compared_with[visit] += compared_with

    @property
    def curve(self) -> Array:
        """The share of conversions that have come by each visit."""
        curve = curves_of((self._found / np.maximum(self._compared_with, 1))[None, 1:])[0]
        if self.has_seen_horizon:
            return np.asarray(curve)
        share_in_window = (self._found[0] + 1) / (self._compared_with[0] + 1)
        return np.asarray(curve * min(share_in_window / curve[0], 1))

    def state(self) -> State:
        return {"sums": np.stack([self._found, self._compared_with])}

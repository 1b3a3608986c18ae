"""Newton's method with lower bounds, for a convex function of a few variables.

Every training needs this, and importing `scipy.optimize` takes a fifth of a second and 30 MB.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_MOST_STEPS = 200
_MOST_HALVINGS = 60
_TOLERANCE = 1e-12  # a change of this share of the function's value may be mere rounding


def minimum_above(
    lowest: Array,
    start: Array,
    function: Callable[[Array], float],
    gradient_and_hessian: Callable[[Array], tuple[Array, Array]],
) -> Array:
    """Return the point at or above `lowest` where a strictly convex function is least.

    >>> centre = np.array([2.0, -1.0])
    >>> def distance(point):
    ...     return np.square(point - centre).sum() / 2
    >>> minimum_above(np.zeros(2), np.ones(2), distance, lambda point: (point - centre, np.eye(2)))
    array([2., 0.])
    """
    point = np.maximum(start, lowest)
    value = function(point)
    for _ in range(_MOST_STEPS):
        gradient, hessian = gradient_and_hessian(point)
        step = _newton_step(gradient, hessian, point <= lowest)
        rounding = _TOLERANCE * abs(value)
        if -gradient @ step <= rounding:
            return np.maximum(point + step, lowest)
        # The share of the step at which each variable would reach its bound. The step ends at the first.
        to_bound = np.divide(lowest - point, step, out=np.full(len(step), np.inf), where=step < 0)
        for share in min(to_bound.min(), 1) / 2.0 ** np.arange(_MOST_HALVINGS):
            moved = np.where(to_bound <= share, lowest, point + share * step)
            if (moved_value := function(moved)) <= value + rounding:
                point, value = moved, moved_value
                break
    return point


def _newton_step(gradient: Array, hessian: Array, is_at_bound: Array) -> Array:
    """Return Newton's step in the variables that it does not push through their bounds."""
    is_free = ~is_at_bound | (gradient < 0)
    while True:
        step = np.zeros(len(gradient))
        step[is_free] = -np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
        is_blocked = is_at_bound & (step < 0)
        if not is_blocked.any():
            return step
        is_free &= ~is_blocked

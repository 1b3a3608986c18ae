"""Finds the columns of a log that belong to the action, as an ad's price does, and not to the request.

Left as it was logged, such a column would tell a model which action the log had chosen. A request's columns
may go with the action too, because the logging policy looked at them. But they do not once the rows are
weighted by their inverse propensities, which makes the log like one of random choices.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ctr.dataset.rows import Array

ROWS_AN_ACTION = 200
"""The rows of each action that are sampled. In so many, chance gives an association of about 0.01."""
# An association is 0 for a column of the request, 1 for one that never varies within an action, and a half
# if every action has had two values for equally long.
_LEAST_ASSOCIATION = 0.2


def sampling_weights(action: Array, propensity: Array, priority: Array) -> Array:
    """Return each sampled row's weight among those of its action, which add up to 1.

    The sample has the rows of each action with the lowest `priority`, a uniform draw times the propensity. It
    keeps the rare rows that explored, which this allows for (Duffield, Lund and Thorup 2007).
    """
    by_action = pd.Series(priority).groupby(action)
    cut_off = by_action.transform("max").where(by_action.transform("size") == ROWS_AN_ACTION, np.inf)
    weight = 1 / cut_off.clip(upper=propensity)
    return np.asarray(weight / weight.groupby(action).transform("sum"))


def attributes_among(names: Iterable[str], cells: pd.DataFrame, action: Array, weight: Array) -> list[str]:
    """Return those of the columns of sampled `cells` that belong to the action."""
    return [
        name for name in names if _association(cells[name].to_numpy(), action, weight) > _LEAST_ASSOCIATION
    ]


def _association(value: Array, action: Array, weight: Array) -> float:
    """Return the share of two rows' chance to differ that goes if they have the same action."""
    shares = pd.Series(weight).groupby([action, value]).sum()  # of each value within each action
    actions = len(np.unique(action))
    squares = (shares**2).sum()
    with_itself = (weight**2).sum()
    if actions < 2 or actions - with_itself < 1e-9:
        return 0.0
    within = (squares - with_itself) / (actions - with_itself)
    between = ((shares.groupby(level=1).sum() ** 2).sum() - squares) / (actions * (actions - 1))
    return float((within - between) / max(1 - between, 1e-6))

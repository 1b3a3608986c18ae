"""Finds the figures that an ad platform has worked out from the clicks of an export's rows."""

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.readers.inference.names import Hint
from ctr.schema import Roles, Schema
from ctr.training.checks.leaks import LeakError, is_declared

_ROUNDING = 0.06  # the relative error of a click rate in a platform's export
_NEARLY_ALL = 0.98
_SIGNIFICANCE = 1e-12
_CORRELATION_BY_CHANCE = 3  # standard errors


def check_count_leaks(schema: Schema, roles: Roles, rows: Rows) -> None:
    """Raise `LeakError` for the figures that a platform works out from the clicks, such as CTR and cost."""
    leaks = [
        name
        for name, values in zip(schema.names("number", "integer"), rows.numbers.T, strict=False)
        if not is_declared(name, roles) and _follows_clicks(name, values, rows)
    ]
    if leaks:
        raise LeakError(
            f"{', '.join(map(repr, leaks))} probably followed from the clicks, and would give them away. "
            f"Leave that out with `columns.ignore={[*roles.ignore, *leaks]!r}`; "
            "declare what is known before the impressions with `columns.numeric`"
        )


def _follows_clicks(name: str, values: Array, rows: Rows) -> bool:
    """Whether a column restates the click rate, or is set only where there are clicks."""
    clicked = rows.labels > 0
    is_set = np.nan_to_num(values) != 0
    rate = rows.labels[clicked].astype(np.float64)
    restates = (np.isclose(values[clicked], scale * rate, _ROUNDING, 5e-5 * scale) for scale in (1, 100))
    rates_differ = len(np.unique(rate)) > 10 and rate.std() > 3 * _ROUNDING * rate.mean()
    if rates_differ and any(matches.mean() >= _NEARLY_ALL for matches in restates):
        return True
    if not is_set.any():
        return False
    # An honest feature too may rise with the clicks, or be set on a few rows that all have some.
    is_named_as_outcome = Hint.OUTCOME.is_in(name) and not Hint.KNOWN_BEFORE.is_in(name)
    if is_named_as_outcome and (clicked[is_set].mean() >= _NEARLY_ALL or _rises_with_clicks(values, rows)):
        return True
    if not clicked[is_set].all():
        return False
    # Large rows have clicks anyway, and a column may well be set on those alone: compare rows of like size.
    size = np.unique(np.log2(rows.weights).round(), return_inverse=True)[1]
    with_clicks = np.bincount(size, clicked) / np.bincount(size)
    return bool(np.log(with_clicks[size[is_set]]).sum() < np.log(_SIGNIFICANCE))


def _rises_with_clicks(values: Array, rows: Rows) -> bool:
    """Whether a column's amount for each impression is correlated with the click rate, beyond chance."""
    amounts = np.nan_to_num(values, posinf=0, neginf=0) / rows.weights
    is_high = amounts > np.median(amounts)
    if not (is_high.any() and np.ptp(rows.labels)):
        return False
    return bool(np.corrcoef(is_high, rows.labels)[0, 1] > _CORRELATION_BY_CHANCE / np.sqrt(len(rows)))

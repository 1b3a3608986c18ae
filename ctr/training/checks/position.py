"""Estimates the effect of each slot apart from all else, and takes it out of the training rows."""

import logging
import warnings
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.metrics.outcomes import Outcomes
from ctr.model.offsets import LARGEST_EFFECT
from ctr.model.position import PositionEffects
from ctr.readers.values.cells import Cells
from ctr.training.data.loading import Loaded
from ctr.training.data.one_hots import ID_VARIANCE, one_hots, rows_to_regress

_MOST_SLOTS = 1000
# The prior variance of a slot's effect is wide, so that nothing else is credited with it.
_SLOT_VARIANCE = 4.0
_SLOTS_SHOWN = 10


def without_position_effects(loaded: Loaded) -> Loaded:
    """Estimate the effect of each position, report it, and reweight the rows to take it out."""
    sample = loaded.data.sample
    assert sample.position is not None
    if (slots := len(np.unique(sample.position))) > _MOST_SLOTS:
        raise DataError(
            f"the position column {loaded.schema.position!r} has {slots:,} values, and the limit is "
            f"{_MOST_SLOTS:,}; it should name the slot in which an ad was shown"
        )
    positions = fit_effects(rows_to_regress(sample), loaded.base_rate)
    _report(positions)
    return replace(loaded.with_rows(loaded.data.reordered(positions.debiased)), positions=positions)


def fit_effects(rows: Rows, base_rate: float) -> PositionEffects:
    """Estimate the slots' effects by a logistic regression on the slot and every column together.

    A slot's own click rate would overstate its effect, since a ranker puts good ads on top.
    """
    from scipy import optimize, sparse, special
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    assert rows.position is not None
    keys, slot = np.unique(rows.position, return_inverse=True)
    scale = (_SLOT_VARIANCE / ID_VARIANCE) ** 0.5
    row = np.arange(len(rows))
    blocks = [sparse.csr_array((np.full(len(rows), scale), (row, slot))), *one_hots(rows)]
    sample, source = Outcomes.of_rates(rows.labels, rows.weights)
    if sample.label.all() or not sample.label.any():
        return PositionEffects(keys, np.zeros(len(keys)), base_rate)
    matrix = sparse.hstack(blocks, "csr")[source]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(C=ID_VARIANCE, solver="newton-cg", tol=1e-6, max_iter=30)
        fitted.fit(matrix, sample.label, sample_weight=sample.weight)
    effects = scale * fitted.coef_[0, : len(keys)]
    rest = fitted.decision_function(matrix) - effects[slot[source]]

    def surplus(effect: float) -> float:
        """The click rate if all rows had this one effect, less the real one."""
        return np.average(special.expit(rest + effect), weights=sample.weight) - sample.click_rate

    average = optimize.brentq(surplus, -50, 50)
    return PositionEffects(
        keys, np.clip(effects - average, -LARGEST_EFFECT, LARGEST_EFFECT).round(6), base_rate
    )


def _report(positions: PositionEffects) -> None:
    """Log the effects. Only slots that are small numbers can be named, since rows keep no text."""
    keys = Cells.of(list(map(str, range(_SLOTS_SHOWN + 1)))).keys()[:, 0]
    odds = zip(np.exp(positions.of(keys)), np.isin(keys, positions.keys), strict=True)
    if named := [f"{slot}: {ratio:.2f}" for slot, (ratio, is_known) in enumerate(odds) if is_known]:
        logging.getLogger("ctr").info(
            f"Odds of a click by position, against the average: {', '.join(named)}."
        )

"""Tree refresh: a challenger with new trees replaces the model if it predicts new rows better.

Each cycle ends with two stretches of rows. At the start of the first, the model is copied. At its end,
trees are grown on it, and the copy learns it with those trees. The copy's encoder is as it was when the
rows arrived, so no row meets its own label, and none is learned twice. On the second stretch, the trial,
both models predict each row and then learn it.

What new trees gain in the trial measures how fast the world drifts. Unless the user has set them, the length
of the cycle and the model's half-life follow that.
"""

from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Array, Rows
from ctr.metrics.entropy import row_losses
from ctr.model.ensemble import Ensemble, default_half_life
from ctr.model.model import Model
from ctr.model.stacker import Stacker, sigmoid
from ctr.streaming.backlog import Backlog
from ctr.streaming.reports import Meter, Report
from ctr.streaming.settings import StreamSettings
from ctr.training.examples import Examples, fit_batch_members, grow_leaves

_TRIAL_SHARE, _MOST_TRIAL_ROWS = 0.2, 100_000
_LEAST_PERIOD, _MOST_PERIOD = 40_000, 500_000
_UNSEEN_EVERY = 5
_CLEAR_GAIN = 10.0  # in log likelihood; chance gives a refitted blend about half a unit a member
# Trees are grown on as many rows as the model's memory budget affords, within these bounds.
_BYTES_PER_FEATURE, _LEAST_ROWS, _MOST_ROWS = 64, 2_000, 150_000


class Refresher:
    """Watches the rows that `model` learns, in cycles, and may swap its ensembles."""

    def __init__(
        self, model: Model, settings: StreamSettings, threads: int, notes: dict[str, Any], state: State
    ) -> None:
        self.model, self.settings, self.threads = model, settings, threads
        self._longest_half_life: int | None = notes.get("longest_half_life", _tunable_half_life(model))
        first = min(max(model.summary.rows, _LEAST_PERIOD), _MOST_PERIOD)
        self.period: int = settings.refresh_rows or notes.get("period", first)
        if notes.get("period") != self.period:  # a cycle of another length starts afresh
            notes, state = {}, {}
        self._rows: int = notes.get("rows", 0)
        self._trial = [Meter(**meter) for meter in notes.get("trial", [{}, {}])]
        self._recent = Backlog(part(state, "recent"))
        copies = [
            Ensemble.from_state(model.schema, ensemble.spec, arrays)
            for at, ensemble in enumerate(model.ensembles)
            if (arrays := part(state, f"challenger/{at}"))
        ]
        self._challenger = replace(model, ensembles=copies) if copies else None
        self._copy_if_due()

    @property
    def _regrow_at(self) -> int:
        return self.period - min(int(_TRIAL_SHARE * self.period), _MOST_TRIAL_ROWS)

    @property
    def _copy_at(self) -> int:
        return max(self._regrow_at - _affordable_rows(self.model), 0)

    @property
    def rows_to_next_step(self) -> int:
        return min(at for at in (self._copy_at, self._regrow_at, self.period) if at > self._rows) - self._rows

    def observe(self, rows: Rows, probability: Array, pool: Executor | None) -> Report | None:
        """Take at most `rows_to_next_step` rows that the model has just learned, and its predictions."""
        if self._challenger and self._rows < self._regrow_at:
            self._recent.append(rows)
        elif self._challenger:
            self._trial[0].add(rows, probability)
            self._trial[1].add(rows, self._challenger.learn_rows(rows, pool))
        self._rows += len(rows)
        if self._rows == self._regrow_at:
            self._regrow(pool)
        report = self._decide() if self._rows == self.period else None
        self._copy_if_due()
        return report

    def notes(self) -> dict[str, Any]:
        cycle = {"period": self.period, "rows": self._rows, "trial": [asdict(meter) for meter in self._trial]}
        return cycle | {"longest_half_life": self._longest_half_life}

    def state(self) -> State:
        ensembles = self._challenger.ensembles if self._challenger else []
        copies = {f"challenger/{at}": ensemble.state() for at, ensemble in enumerate(ensembles)}
        return nest(copies | {"recent": self._recent.state()})

    def _copy_if_due(self) -> None:
        if self._rows == self._copy_at:
            self._challenger = self.model.copy()

    def _regrow(self, pool: Executor | None) -> None:
        assert self._challenger
        rows, ensembles = self._recent.pop(), self._challenger.ensembles
        # The trees do without some of the later rows, which then show how to blend the members.
        unseen = np.arange(len(rows) // 2, len(rows), _UNSEEN_EVERY)
        if len(np.unique(rows.labels[np.setdiff1d(np.flatnonzero(rows.weights), unseen)])) < 2:
            self._challenger = None
            return
        grown_on = np.setdiff1d(np.arange(len(rows)), unseen)
        for at, (old, live) in enumerate(zip(ensembles, self.model.ensembles, strict=True)):
            encoded = old.encoder.copy().transform_then_update(old.as_sampled(rows))
            examples = Examples.of(encoded.without_tokens(grown_on), old.encoder, None)
            new = ensembles[at] = _regrown(old, examples, at, self.threads)
            logits = new.learn_members(rows, pool)
            new.stacker = deepcopy(live.stacker)
            if self.model.calibration is None:
                _reblend(new, logits[unseen], rows.take(unseen))

    def _decide(self) -> Report:
        challenger, (old, new) = self._challenger, self._trial
        self._rows, self._challenger, self._trial = 0, None, [Meter(), Meter()]
        if challenger is None or not old.sums[0]:
            return Report("refresh", "Kept the trees: the recent rows lack a class.", {"swapped": False})
        swapped = new.log_loss < old.log_loss
        if swapped:
            self.model.ensembles = challenger.ensembles
        self._adapt(is_drifting=(old.log_loss - new.log_loss) * old.rows > _CLEAR_GAIN)
        return Report(
            "refresh",
            f"{'Swapped in new' if swapped else 'Kept the'} trees: on {old.rows:,} unseen rows, log loss was "
            f"{new.log_loss:.5f} with new trees and {old.log_loss:.5f} with the old.",
            {"swapped": swapped, "rows": old.rows, "log_loss": old.log_loss, "new_log_loss": new.log_loss},
        )

    def _adapt(self, is_drifting: bool) -> None:
        if not self.settings.refresh_rows:
            self.period = min(
                max(self.period // 2 if is_drifting else 8 * self.period, _LEAST_PERIOD), _MOST_PERIOD
            )
        if self._longest_half_life and not self.settings.half_life:
            half_life = min(self.period * (1 if is_drifting else 4), self._longest_half_life)
            for ensemble in self.model.ensembles:
                ensemble.spec = replace(ensemble.spec, half_life=half_life)


def _tunable_half_life(model: Model) -> int | None:
    """The model's half-life, unless the user chose it in training."""
    half_life = model.spec.half_life
    return half_life if half_life == default_half_life(model.summary.rows) else None


def _regrown(old: Ensemble, examples: Examples, fold: int, threads: int) -> Ensemble:
    """A copy with new trees. Its leaf weights are blank, so it must learn before it scores well."""
    new, spec = old.copy(), replace(old.spec, bags=1, seed=(old.spec.seed + fold) % 2**31)
    for member in new.members.values():
        member.reset(np.arange(member.layout.leaf_slots))
    new.leaves = grow_leaves(spec, examples, threads)
    new.members |= fit_batch_members(spec, examples, (), None, threads)
    return new


def _reblend(ensemble: Ensemble, logits: Array, rows: Rows) -> None:
    """Fit the blend afresh if the old one clearly does not suit the new trees. It rests on far more rows,
    so a small gain here would be noise."""
    stacker, rows = ensemble.stacker, ensemble.in_training_units(rows)
    weight = rows.weights.astype(np.float64)
    fitted = Stacker.fit(logits, rows.labels, weight, stacker.base)
    old, new = (row_losses(rows.labels, sigmoid(each.predict(logits))) for each in (stacker, fitted))
    if (weight * (old - new)).sum() > _CLEAR_GAIN:
        stacker.coefficients[:] = fitted.coefficients


def _affordable_rows(model: Model) -> int:
    row_bytes = _BYTES_PER_FEATURE * max(len(model.ensembles[0].encoder.features), 1)
    return min(max(model.spec.memory_bytes // row_bytes, _LEAST_ROWS), _MOST_ROWS)

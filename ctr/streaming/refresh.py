"""Keeping up: a challenger with new trees, or another half-life, replaces the model if it predicts better.

Each cycle ends with two stretches of rows. At the start of the first, the model is copied. At its end,
trees are grown on it, and the copy learns it with those trees. The copy's encoder is as it was when the
rows arrived, so no row meets its own label, and none is learned twice. On the second stretch, the trial,
both models predict each row and then learn it.

Under drift, the right half-life gains far more than new trees do, and costs less to try. So short cycles try
a shorter or a longer one, and trees are regrown only in some. A clear win keeps the cycles short.
"""

from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Array, Rows
from ctr.features import Encoded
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
_CHANGES, _HALF_LIVES_A_CYCLE, _LEAST_HALF_LIFE = (1 / 3, 3), 4, 4000
_HALF_LIVES_OF_TREES = 25
_UNSEEN_EVERY = 5
_CLEAR_GAIN = 10.0  # in log likelihood; chance gives a refitted blend about half a unit a member
# Trees are grown on as many rows as the model's memory budget affords, within these bounds.
_BYTES_PER_FEATURE, _LEAST_ROWS, _MOST_ROWS = 64, 2_000, 120_000


class Refresher:
    """Watches the rows that `model` learns, in cycles, and may swap its ensembles."""

    def __init__(
        self, model: Model, settings: StreamSettings, threads: int, notes: dict[str, Any], state: State
    ) -> None:
        self.model, self.settings, self.threads = model, settings, threads
        self._longest_half_life: int | None = notes.get("longest_half_life", _tunable_half_life(model))
        self._turn: int = notes.get("turn", 0)
        self._age: int = notes.get("age", 0)
        """The rows of the cycles since new trees were last tried."""
        first = min(max(model.summary.rows, _LEAST_PERIOD), _MOST_PERIOD)
        self.period: int = settings.refresh_rows or notes.get("period", first)
        if notes.get("period") != self.period:  # a cycle of another length starts afresh
            notes, state = {}, {}
        self._rows: int = notes.get("rows", 0)
        self._trial = [Meter(**meter) for meter in notes.get("trial", [{}, {}])]
        self._recent = Backlog(part(state, "recent"))
        copies = [
            Ensemble.from_state(model.schema, replace(ensemble.settings, half_life=self._half_life), arrays)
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
        if self._rows == self._regrow_at and self._challenger:
            self._regrow(pool)
        report = self._decide() if self._rows == self.period else None
        self._copy_if_due()
        return report

    def notes(self) -> dict[str, Any]:
        cycle = {"period": self.period, "rows": self._rows, "trial": [asdict(meter) for meter in self._trial]}
        return cycle | {"longest_half_life": self._longest_half_life, "turn": self._turn, "age": self._age}

    def state(self) -> State:
        ensembles = self._challenger.ensembles if self._challenger else []
        copies = {f"challenger/{at}": ensemble.state() for at, ensemble in enumerate(ensembles)}
        return nest(copies | {"recent": self._recent.state()})

    def _copy_if_due(self) -> None:
        if self._rows == self._copy_at and (
            self._tries_trees or self._half_life != self.model.settings.half_life
        ):
            self._challenger = self.model.copy()
            for ensemble in self._challenger.ensembles:
                ensemble.settings = replace(ensemble.settings, half_life=self._half_life)

    def _regrow(self, pool: Executor | None) -> None:
        assert self._challenger
        rows, ensembles = self._recent.pop(), self._challenger.ensembles
        if not self._tries_trees:
            self._challenger.learn_rows(rows, pool)
            return
        # The trees do without some of the later rows, which then show how to blend the members.
        unseen = np.arange(len(rows) // 2, len(rows), _UNSEEN_EVERY)
        if len(np.unique(rows.labels[np.setdiff1d(np.flatnonzero(rows.weights), unseen)])) < 2:
            self._challenger = None
            return
        grown_on = np.setdiff1d(np.arange(len(rows)), unseen)
        for at, (old, live) in enumerate(zip(ensembles, self.model.ensembles, strict=True)):
            encoded = _encoded(old, rows)
            examples = Examples.of(encoded.without_tokens(grown_on), old.encoder, None)
            new = ensembles[at] = _regrown(old, examples, at, self.threads)
            logits = new.learn_members(rows, pool)
            new.stacker = deepcopy(live.stacker)
            if self.model.calibration is None:
                _reblend(new, logits[unseen], rows.take(unseen))

    def _decide(self) -> Report | None:
        challenger, (old, new), half_life = self._challenger, self._trial, self._half_life
        with_trees = self._tries_trees
        self._age = 0 if with_trees else self._age + self.period
        self._rows, self._challenger, self._trial = 0, None, [Meter(), Meter()]
        if challenger is None or not old.sums[0]:
            self._next_cycle(has_moved=False)
            report = Report("refresh", "Kept the trees: the recent rows lack a class.", {"swapped": False})
            return report if with_trees else None
        gain, is_other = (old.log_loss - new.log_loss) * old.rows, half_life != self.model.settings.half_life
        # A short trial cannot show what forgetting costs in the long run, so that must win clearly.
        if swapped := gain > (_CLEAR_GAIN if is_other else 0):
            self.model.ensembles = challenger.ensembles
        self._next_cycle(has_moved=swapped and is_other)
        tried = ["new trees"] * with_trees + [f"a half-life of {half_life:,}"] * is_other
        return Report(
            "refresh",
            f"{'Swapped in' if swapped else 'Kept the model against'} {' and '.join(tried)}: on "
            f"{old.rows:,} unseen rows, log loss was {new.log_loss:.5f} against {old.log_loss:.5f}.",
            {"swapped": swapped, "rows": old.rows, "log_loss": old.log_loss, "new_log_loss": new.log_loss}
            | {"half_life": self.model.settings.half_life},
        )

    def _next_cycle(self, has_moved: bool) -> None:
        """`has_moved` says that the half-life has changed, so the next try goes the same way."""
        half_life = self.model.settings.half_life or _MOST_PERIOD
        if not has_moved:
            self._turn = 0 if half_life == self._longest_half_life else 1 - self._turn
        if not self.settings.refresh_rows:
            wanted = _HALF_LIVES_A_CYCLE * half_life if has_moved else 3 * self.period
            self.period = min(max(wanted, _LEAST_PERIOD), _MOST_PERIOD)

    @property
    def _tries_trees(self) -> bool:
        due = min(_HALF_LIVES_OF_TREES * (self.model.settings.half_life or _MOST_PERIOD), _MOST_PERIOD)
        is_due = bool(self.settings.refresh_rows) or self._age + self.period >= due
        return is_due and bool(self.model.settings.batch_members)

    @property
    def _half_life(self) -> int | None:
        """The challenger's. One that is long beside the cycle would make no difference within it."""
        own = self.model.settings.half_life
        if not (own and self._longest_half_life) or self.settings.half_life or self.period < _LEAST_PERIOD:
            return own
        tried = own * _CHANGES[self._turn]
        tried = min(tried, self.period // _HALF_LIVES_A_CYCLE) if tried < own else tried
        return int(min(max(tried, _LEAST_HALF_LIFE), self._longest_half_life))


def _tunable_half_life(model: Model) -> int | None:
    """The model's half-life, unless the user chose it in training."""
    half_life = model.settings.half_life
    return half_life if half_life == default_half_life(model.summary.rows) else None


def _encoded(ensemble: Ensemble, rows: Rows) -> Encoded:
    """The features that the ensemble will give these rows as it learns them, decay and all."""
    encoder, pieces, half_life = ensemble.encoder.copy(), [], ensemble.settings.half_life or np.inf
    for piece in ensemble.as_sampled(rows).chunks(ensemble.maintenance_period()):
        pieces.append(replace(encoder.transform_then_update(piece), tokens={}, numbers=None))
        encoder.decay(0.5 ** (len(piece) / half_life))
    return Encoded.concat(pieces)


def _regrown(old: Ensemble, examples: Examples, fold: int, threads: int) -> Ensemble:
    """A copy with new trees. Its leaf weights are blank, so it must learn before it scores well."""
    new, spec = old.copy(), replace(old.settings, bags=1, seed=(old.settings.seed + fold) % 2**31)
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
    return min(max(model.settings.memory_bytes // row_bytes, _LEAST_ROWS), _MOST_ROWS)

"""Keep up with drift: a challenger with new trees or another half-life replaces the model if it is better.

Each cycle ends with two stretches of rows:

    | ordinary rows | recent rows                 | trial rows                 |
                    ^ the model is copied         ^ the copy gets new trees    ^ the better one is kept

Trees are grown on the recent rows, and the copy then learns those rows with the new trees. The copy's encoder
is as it was when the rows arrived, so no row meets its own label, and none is learned twice.

A published model serves for a while without learning, and may be given fresh counts of impressions or not.
So the trial is between the challenger and the model as both stood when it began. They are scored on all its
rows, both with the activity that each row was served with and with none that is new.

Under drift, the right half-life gains far more than new trees do, and costs less to try. So short cycles try
a shorter or a longer half-life, and only some cycles regrow the trees. A clear win keeps the cycles short.
"""

from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.order import uniform
from ctr.dataset.requests import request_starts, step_starts
from ctr.dataset.rows import Array, Rows
from ctr.features import Encoded
from ctr.metrics.entropy import row_losses
from ctr.model.ensemble import Ensemble, default_half_life
from ctr.model.model import Model
from ctr.model.stacker import Stacker, sigmoid
from ctr.streaming.reports import Report
from ctr.streaming.settings import StreamSettings
from ctr.training.examples import Examples, fit_batch_members, grow_leaves

# The bounds on a cycle's rows, unless the user sets `refresh_rows`.
_LEAST_PERIOD = 40_000
_MOST_PERIOD = 500_000
# The trial is this share of a cycle, up to a limit.
_TRIAL_SHARE = 0.2
_MOST_TRIAL_ROWS = 100_000
# A challenger's half-life is the model's times one of these factors.
_SHORTER = 1 / 3
_LONGER = 3
_LEAST_HALF_LIFE = 4000
_HALF_LIVES_A_CYCLE = 4
_HALF_LIVES_BETWEEN_TREES = 25
# In the later half of the recent rows, one row in this many is held out from the trees.
_HOLD_OUT_EVERY = 5
# Regrown trees must go on serving a frozen model too, so they see this share of the requests as it would.
_STALE_SHARE = 1 / 3
_CLEAR_GAIN = 10.0  # in log likelihood; chance gives a refitted stacker about half a unit a member
# Trees are grown on as many rows as the model's memory budget affords, within these bounds.
_BYTES_PER_FEATURE = 64
_LEAST_TREE_ROWS = 2_000
_MOST_TREE_ROWS = 120_000


@dataclass
class RefreshNotes:
    """The part of a refresher's state that is not arrays. Checkpoints store it."""

    period: int
    """The length of the present cycle, in rows."""
    longest_half_life: int | None
    """The longest half-life to try, or None if the half-life is not to be tuned."""
    tries_longer: bool = False
    """Whether this cycle tries a longer half-life, rather than a shorter one."""
    rows_since_trees: int = 0
    """The rows of the whole cycles since new trees were last tried."""
    rows: int = 0
    """The rows of the present cycle so far."""

    def __post_init__(self) -> None:
        if not 0 <= self.rows < self.period:
            raise ValueError(f"a cycle of {self.period} rows cannot be at row {self.rows}")


class Refresher:
    """Watches the rows that `model` learns, and gives the model a challenger's ensembles if they win."""

    def __init__(
        self, model: Model, settings: StreamSettings, threads: int, notes: RefreshNotes | None, state: State
    ) -> None:
        self.model = model
        self.settings = settings
        self.threads = threads
        self.notes = notes or RefreshNotes(_bounded_period(model.summary.rows), tunable_half_life(model))
        if settings.refresh_rows and settings.refresh_rows != self.notes.period:
            self.notes.period = settings.refresh_rows
            self.notes.rows = 0
            state = {}
        self._recent = Backlog(part(state, "recent"))
        self._challenger = self._restored(state, "challenger", self._challenger_half_life)
        self._incumbent = self._restored(state, "incumbent", model.settings.half_life)
        """The model as it stood when the trial began."""
        if self._challenger and not self._incumbent and self.notes.rows >= self._regrow_at:
            # A checkpoint of version 1 or 2 has no copy of the model, so its trial begins again.
            self._incumbent = model.copy()
            self.notes.rows = self._regrow_at
        self._copy_if_due()

    @property
    def rows_to_next_step(self) -> int:
        """How many rows may be learned before the model is copied, trees are grown or the trial ends."""
        steps = (self._copy_at, self._regrow_at, self.notes.period)
        return min(row for row in steps if row > self.notes.rows) - self.notes.rows

    def observe(self, rows: Rows, pool: Executor | None) -> Report | None:
        """Take rows that the model has just learned. Return the report of any trial.

        There may be at most `rows_to_next_step` rows.
        """
        notes = self.notes
        if self._challenger:
            self._recent.append(rows)
        notes.rows += len(rows)
        if notes.rows == self._regrow_at and self._challenger:
            self._train_challenger(pool)
            self._incumbent = self._challenger and self.model.copy()
        report = self._end_trial(pool) if notes.rows == notes.period else None
        self._copy_if_due()
        return report

    def state(self) -> State:
        """Return the arrays of the trial's two models, and of the recent rows or the trial's."""
        copies = {
            f"{name}/{fold}": ensemble.state()
            for name, model in (("challenger", self._challenger), ("incumbent", self._incumbent))
            for fold, ensemble in enumerate(model.ensembles if model else [])
        }
        return nest(copies | {"recent": self._recent.state()})

    @property
    def _regrow_at(self) -> int:
        """The row of the cycle at which the trial begins."""
        return self.notes.period - min(int(_TRIAL_SHARE * self.notes.period), _MOST_TRIAL_ROWS)

    @property
    def _copy_at(self) -> int:
        """The row of the cycle at which the model is copied."""
        return max(self._regrow_at - _affordable_rows(self.model), 0)

    @property
    def _tries_trees(self) -> bool:
        """Whether this cycle's challenger gets new trees."""
        half_life = self.model.settings.half_life or _MOST_PERIOD
        interval = min(_HALF_LIVES_BETWEEN_TREES * half_life, _MOST_PERIOD)
        is_due = (
            bool(self.settings.refresh_rows) or self.notes.rows_since_trees + self.notes.period >= interval
        )
        return is_due and bool(self.model.settings.batch_members)

    @property
    def _challenger_half_life(self) -> int | None:
        """The half-life that this cycle tries. It is the model's own if none is to be tried."""
        notes = self.notes
        present = self.model.settings.half_life
        if (
            not (present and notes.longest_half_life)
            or self.settings.half_life
            or notes.period < _LEAST_PERIOD
        ):
            return present
        tried: float
        if notes.tries_longer:
            tried = present * _LONGER
        else:
            # A half-life that is long beside the cycle would make no difference within it.
            tried = min(present * _SHORTER, notes.period // _HALF_LIVES_A_CYCLE)
        return int(min(max(tried, _LEAST_HALF_LIFE), notes.longest_half_life))

    def _restored(self, state: State, name: str, half_life: int | None) -> Model | None:
        ensembles = []
        for fold, live in enumerate(self.model.ensembles):
            if arrays := part(state, f"{name}/{fold}"):
                settings = replace(live.settings, half_life=half_life)
                ensembles.append(Ensemble.from_state(self.model.schema, settings, arrays))
        return replace(self.model, ensembles=ensembles) if ensembles else None

    def _copy_if_due(self) -> None:
        """Copy the model as the challenger, if this is the row for it and the cycle has something to try."""
        if self.notes.rows != self._copy_at:
            return
        half_life = self._challenger_half_life
        if self._tries_trees or half_life != self.model.settings.half_life:
            self._challenger = self.model.copy()
            for ensemble in self._challenger.ensembles:
                ensemble.settings = replace(ensemble.settings, half_life=half_life)

    def _train_challenger(self, pool: Executor | None) -> None:
        """Have the challenger learn the recent rows, with new trees if they are due.

        The challenger is dropped if the rows for the trees lack a class.
        """
        assert self._challenger
        rows = self._recent.pop()
        if not self._tries_trees:
            self._challenger.learn_rows(rows, pool)
            return
        # The trees do without some of the later rows, on which the stacker can then be refitted.
        held_out = np.arange(len(rows) // 2, len(rows), _HOLD_OUT_EVERY)
        grown_on = np.setdiff1d(np.arange(len(rows)), held_out)
        with_weight = np.setdiff1d(np.flatnonzero(rows.weights), held_out)
        if len(np.unique(rows.labels[with_weight])) < 2:
            self._challenger = None
            return
        ensembles = self._challenger.ensembles
        for fold, (old, live) in enumerate(zip(ensembles, self.model.ensembles, strict=True)):
            encoded = _encoded_for_trees(old, rows)
            examples = Examples(encoded.without_tokens(grown_on))
            new = _with_new_trees(old, examples, fold, self.threads)
            ensembles[fold] = new
            logits = new.learn(replace(rows, served=None), pool=pool)[:, :-1]
            new.stacker = deepcopy(live.stacker)
            if self.model.calibration is None:
                _refit_stacker(new, logits[held_out], rows.take(held_out))

    def _end_trial(self, pool: Executor | None) -> Report | None:
        """Keep the better of the model and its challenger, begin the next cycle, and return the report."""
        notes = self.notes
        challenger = self._challenger
        incumbent = self._incumbent
        rows = self._recent.pop() if self._recent else None
        half_life = self._challenger_half_life
        tried_trees = self._tries_trees
        tried_half_life = half_life != self.model.settings.half_life

        notes.rows_since_trees = 0 if tried_trees else notes.rows_since_trees + notes.period
        notes.rows = 0
        self._challenger = None
        self._incumbent = None
        if not (challenger and incumbent and rows and rows.weights.any()):
            self._plan_next_cycle(half_life_changed=False)
            if not tried_trees:
                return None
            return Report("refresh", "Kept the trees: the recent rows lack a class.", {"swapped": False})

        _share_activity(challenger, incumbent)
        old_loss, new_loss = _trial_loss(incumbent, rows), _trial_loss(challenger, rows)
        gain = (old_loss - new_loss) * len(rows)
        # A short trial cannot show what forgetting costs in the long run, so a half-life must win clearly.
        swapped = gain > (_CLEAR_GAIN if tried_half_life else 0)
        if swapped:
            challenger.learn_rows(rows, pool)
            _share_activity(challenger, self.model)
            self.model.ensembles = challenger.ensembles
        self._plan_next_cycle(half_life_changed=swapped and tried_half_life)

        tried = []
        if tried_trees:
            tried.append("new trees")
        if tried_half_life:
            tried.append(f"a half-life of {half_life:,}")
        message = (
            f"{'Swapped in' if swapped else 'Kept the model against'} {' and '.join(tried)}: "
            f"on {len(rows):,} unseen rows, log loss was {new_loss:.5f} against {old_loss:.5f}."
        )
        figures = {
            "swapped": swapped,
            "rows": len(rows),
            "log_loss": old_loss,
            "new_log_loss": new_loss,
            "half_life": self.model.settings.half_life,
        }
        return Report("refresh", message, figures)

    def _plan_next_cycle(self, half_life_changed: bool) -> None:
        """If a new half-life won, soon try further the same way. Otherwise try the other way, later."""
        notes = self.notes
        half_life = self.model.settings.half_life or _MOST_PERIOD
        if not half_life_changed:
            notes.tries_longer = half_life != notes.longest_half_life and not notes.tries_longer
        if not self.settings.refresh_rows:
            wanted = _HALF_LIVES_A_CYCLE * half_life if half_life_changed else 3 * notes.period
            notes.period = _bounded_period(wanted)


def tunable_half_life(model: Model) -> int | None:
    """Return the default half-life, the longest to try, or None if the user chose one in training."""
    default = default_half_life(model.summary.rows)
    is_given = model.summary.is_half_life_given
    if is_given is None:  # Files of earlier releases show it only by the value.
        is_given = model.settings.half_life != default
    return None if is_given else default


def _bounded_period(rows: int) -> int:
    return min(max(rows, _LEAST_PERIOD), _MOST_PERIOD)


def _share_activity(model: Model, other: Model) -> None:
    """Give a model the other's counters. A challenger's own lack the impressions since it was copied."""
    model.ensembles[0].encoder.activity = other.ensembles[0].encoder.activity


def _trial_loss(model: Model, rows: Rows) -> float:
    """Return the log loss of a model that learns nothing: with fresh activity, and with its own."""
    ways = [rows] if rows.activity is None else [rows, rows.as_read()]
    losses = np.mean([row_losses(rows.labels, model.predict_rows(way)) for way in ways], axis=0)
    return float(np.average(losses, weights=rows.weights))


def _encoded_for_trees(ensemble: Ensemble, rows: Rows) -> Encoded:
    """Return about the features that the ensemble will give these rows as it learns them, decay included."""
    encoder = ensemble.encoder.copy()
    half_life = ensemble.settings.half_life or np.inf
    rows = ensemble.as_sampled(rows)
    period = ensemble.maintenance_period()
    is_first = request_starts(rows)
    starts = step_starts(is_first, 0) if rows.has_requests else range(period, len(rows), period)
    pieces = []
    for start, stop in pairwise([0, *starts, len(rows)]):
        piece = rows.span(start, stop)
        if rows.has_requests:
            encoded = encoder.transform(piece)
            encoder.update(piece)
        else:
            encoded = encoder.transform_then_update(piece)
        pieces.append(replace(encoded, tokens={}, numbers=None))
        if periods := stop // period - start // period:
            encoder.decay(0.5 ** (periods * period / half_life))
    encoded = Encoded.concat(pieces)
    if rows.activity is not None:
        is_stale = uniform(np.cumsum(is_first)) < _STALE_SHARE
        encoded.matrix[is_stale] = ensemble.encoder.transform(rows.as_read().where(is_stale)).matrix
    return encoded


def _with_new_trees(old: Ensemble, examples: Examples, fold: int, threads: int) -> Ensemble:
    """Return a copy with new trees. Its leaf weights are blank, so it must learn before it scores well."""
    new = old.copy()
    spec = replace(old.settings, bags=1, seed=(old.settings.seed + fold) % 2**31)
    for member in new.members.values():
        member.reset(np.arange(member.layout.leaf_slots))
    new.leaves = grow_leaves(spec, examples, threads)
    new.members |= fit_batch_members(old, spec, examples, None, threads)
    return new


def _refit_stacker(ensemble: Ensemble, logits: Array, rows: Rows) -> None:
    """Refit the stacker on the members' logits for held-out rows, if that gains clearly.

    The old coefficients rest on far more rows, so a small gain here would be noise.
    """
    stacker = ensemble.stacker
    rows = ensemble.in_training_units(rows)
    weight = rows.weights.astype(np.float64)
    refitted = Stacker.fit(logits, rows.labels, weight, stacker.base)
    old_losses = row_losses(rows.labels, sigmoid(stacker.predict(logits)))
    new_losses = row_losses(rows.labels, sigmoid(refitted.predict(logits)))
    if (weight * (old_losses - new_losses)).sum() > _CLEAR_GAIN:
        stacker.coefficients[:] = refitted.coefficients


def _affordable_rows(model: Model) -> int:
    """Return how many recent rows to grow trees on."""
    row_bytes = _BYTES_PER_FEATURE * max(len(model.ensembles[0].encoder.features), 1)
    return min(max(model.settings.memory_bytes // row_bytes, _LEAST_TREE_ROWS), _MOST_TREE_ROWS)

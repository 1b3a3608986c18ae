"""The rule above the guard's alarms: a model is published only if recent rows vouch for it.

The rows are the latest, whether the guard passed or withheld them. They are scored by the
model and by a *reference*, the trusted model that the stream began with. Two things must hold, overall and in
each large slice, for all those rows and for shorter periods of them:

- The model's loss is no higher than the reference's.
- The clicks are about as many as the reference expects. Otherwise a model that has learned lost clicks would
  seem the better one.

A verdict changes nothing that is learned, so it may be asked for at any time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from ctr.dataset.rows import Array, Rows
from ctr.evaluation.summary import DEAD_SHARE
from ctr.metrics.entropy import logit_losses
from ctr.model.model import Model
from ctr.streaming.guard.change import grown_values
from ctr.streaming.guard.faults import LEAST_ALARM_ROWS, WIDEST_SWING, Stretch, UsualTraffic

_SIGNIFICANT = 4  # standard errors; a verdict rests on some hundreds of tests
_MOST_EXCESS = 0.01  # of the reference's loss
_LARGE_SLICE = 0.1  # of the rows
# As shares of the rows. A model that follows a daily swing may rightly be worse on the earlier half alone.
_PERIODS_OF_LOSS = ((0, 1), (1 / 2, 1))
# A model knows which ids are past their peak, so it underrates the older rows that showed them. A fault shows
# in the newest rows too, so at least half of an excess loss must remain there.
_NEWEST = (3 / 4, 1)
# Short periods show lost clicks before the model has learned many of those rows.
_PERIODS_OF_CLICKS = ((0, 1), (0, 1 / 2), (1 / 2, 1), (3 / 4, 1), (7 / 8, 1))
# In log odds. Five real logs stayed within a factor of 1.5 of their references.
_WIDEST_UNFORESEEN_FALL = math.log(2)
_MANY_UNMATCHED = 0.2  # of the clicks
_IF_REAL = "If the change is real, restart with"


@dataclass(frozen=True)
class Verdict:
    """Whether a model may be published."""

    objection: str | None = None
    """Why it may not."""
    reference_calibration: float | None = None
    """The clicks that the reference predicts for the recent rows, over those that they had."""


@dataclass(frozen=True)
class Referee:
    """Judges a model against a reference, on recent rows."""

    reference: Model
    rows: Rows
    accepted_rate: float | None
    """A click rate that the operator or the guard has found to be real."""
    trusted_columns: tuple[str, ...]
    """Columns whose values may lose their clicks."""
    unmatched_share: float
    """The share of the latest clicks that came too late for their impressions, or had none."""
    is_holding: bool
    """Whether the guard is withholding rows."""

    def verdict(self, model: Model) -> Verdict:
        """Return the verdict on `model`, which must read the same columns as the reference."""
        judged = self._judged
        clicks = judged.weight @ judged.label
        calibration = float(judged.weight @ expit(judged.logits) / clicks) if clicks else None
        objection = self._too_few_rows() or self._doubt_of_clicks() or self._higher_loss(model)
        if objection:
            objection = f"The model is not published for now. {objection}"
        return Verdict(objection, calibration)

    @cached_property
    def _judged(self) -> Stretch:
        """The rows, with the reference's logits."""
        return Stretch(self.reference, UsualTraffic.of(self.reference), self.rows)

    @cached_property
    def _slices(self) -> list[tuple[str, Array]]:
        """Each large slice's column and the indices of its rows. The first has all rows, and no column."""
        slices = [("", np.arange(len(self.rows)))]
        names = self.reference.schema.names("category", "integer")
        for name, keys in zip(names, self.rows.keys.T, strict=False):
            values, counts = np.unique(keys, return_counts=True)
            is_large = (counts >= _LARGE_SLICE * len(keys)) & (counts < len(keys))
            slices += [(name, np.flatnonzero(keys == value)) for value in values[is_large]]
        return slices

    def _totals(self, periods: tuple[tuple[float, float], ...], *terms: Array) -> Iterator[tuple[str, Array]]:
        """Yield each slice's column, and its sums with the shape (periods, terms)."""
        stacked = np.column_stack(terms)
        bounds = np.array(periods) * len(stacked)
        for name, rows in self._slices:
            running = np.cumsum(np.vstack([np.zeros(len(terms)), stacked[rows]]), axis=0)
            starts, stops = rows.searchsorted(bounds).T
            yield name, running[stops] - running[starts]

    def _too_few_rows(self) -> str | None:
        """A short stream has the benefit of the doubt, unless its feed has turned out to be broken."""
        if self.is_holding and len(self.rows) < LEAST_ALARM_ROWS:
            return f"Only {len(self.rows):,} rows came before the hold, which is too few to vouch for it"
        return None

    def _higher_loss(self, model: Model) -> str | None:
        judged = self._judged
        loss = judged.weight * logit_losses(judged.label, judged.logits)
        excess = judged.gain(judged.logits, model.logits(self.rows))
        for name, (newest, *periods) in self._totals((_NEWEST, *_PERIODS_OF_LOSS), loss, excess, excess**2):
            newest_loss, newest_excess, _ = newest
            for own_loss, own_excess, squares in periods:
                is_higher = own_excess > max(_MOST_EXCESS * own_loss, _SIGNIFICANT * np.sqrt(squares))
                if is_higher and newest_excess > newest_loss * own_excess / own_loss / 2:
                    where = f"recent rows of one value of {name!r}" if name else "recent rows"
                    return (
                        f"On {where}, its log loss is {own_excess / own_loss:.1%} above that of the model "
                        "that it began as. If rows come out of order, raise `lateness`"
                    )
        return None

    def _doubt_of_clicks(self) -> str | None:
        """Return why the clicks cannot be believed, unless new traffic accounts for that."""
        doubt = self._unlikely_clicks()
        for is_new in grown_values(self._judged).values() if doubt else ():
            is_mostly_new = is_new.mean() > 1 - _LARGE_SLICE
            if not (is_mostly_new or replace(self, rows=self.rows.where(~is_new))._unlikely_clicks()):
                return None
        return doubt

    def _unlikely_clicks(self) -> str | None:
        judged = self._judged
        shift = logit(self.accepted_rate) - logit(expit(judged.logits).mean()) if self.accepted_rate else 0
        terms = (1, judged.label, expit(judged.logits), expit(judged.logits + shift))
        totals = self._totals(_PERIODS_OF_CLICKS, *(judged.weight * term for term in terms))
        cells = ((name, sums) for name, periods in totals for sums in periods)
        for name, (rows, clicks, usual, accepted) in cells:
            expected = usual if abs(usual - clicks) < abs(accepted - clicks) else accepted
            variance = expected * (1 - expected / max(rows, 1)) + 1
            if abs(clicks - expected) <= _SIGNIFICANT * np.sqrt(variance):
                continue
            rate = (clicks + 0.5) / (rows + 1)
            found = f"{clicks:,.0f} clicks, where {expected:,.0f} are expected"
            if not name:
                if cause := self._fault_of_rate(rate, expected / rows):
                    return f"Recent rows have {found}, {cause}. {_IF_REAL} `accept_rate={rate:.3g}`"
            elif clicks < DEAD_SHARE * expected and name not in self.trusted_columns:
                return (
                    f"Recent rows of one value of {name!r} have {found}. Check that its clicks are being "
                    f"logged. {_IF_REAL} `accept_column={name!r}`"
                )
        return None

    def _fault_of_rate(self, rate: float, expected: float) -> str | None:
        """Return what is wrong with a click rate that is not the expected one, or None if nothing is."""
        if rate < expected and self.unmatched_share > _MANY_UNMATCHED:
            return f"and {self.unmatched_share:.0%} of the latest clicks came late or had no impression"
        widest_fall = _WIDEST_UNFORESEEN_FALL if _foresees_nights(self.reference) else WIDEST_SWING
        is_usual = -widest_fall <= logit(rate) - logit(expected) <= WIDEST_SWING
        return None if is_usual else "which no usual swing explains"


def _foresees_nights(model: Model) -> bool:
    """Return whether the model goes by the hour of day, as it does if its training log repeated the hours."""
    names = model.schema.key_names
    unused = {names[position] for position in model.ensembles[0].encoder.unused_keys}
    return f"{model.schema.time}:hour" in set(names) - unused

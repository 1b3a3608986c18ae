"""The ways in which a feed breaks, and each row's evidence for them.

Evidence is a log likelihood ratio: of the row if the feed has the fault, against a sound feed. Its running
sum falls while the feed is sound and rises while it is broken, so the turn says where a fault begins or ends
(Page's CUSUM).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Literal

import numpy as np
from scipy.special import expit, logit

from ctr.dataset.rows import Array, Rows
from ctr.model.model import Model
from ctr.streaming.guard.columns import BUCKETS, Buckets, association

LEAST_SEPARATION = 0.25
"""Below this, an AUC of 0.57, a model has no signal whose loss could be told from chance."""
# Evidence for these shifts in the odds grows once they are under 0.5 or over 2.5 times the usual ones.
_SHIFTS = {"fall": -math.log(5), "rise": math.log(5)}
_SUSPECT_SHIFT = math.log(1.5)
# A sound feed keeps at least about this share of the usual separation.
_SOUND_SHARE = 0.7
_SCREENED_OF_A_CLASS = 48
_MOST_OUTCOMES_OF_A_ROW = 5
# A column is implausible if it explains this share of the label's variance, or if this share of the rarer
# outcome is in buckets that have little else, beyond this log of chance.
_LEAK_VARIANCE, _LEAK_SHARE, _PURITY, _PURE_BEYOND_CHANCE = 0.3, 0.04, 0.9, 10.0
_LEAST_OFFSET = 2.0
_EMPTY, _USUALLY_FILLED, _NEEDED = 0.9, 0.5, 0.9
# The weight of a step in each moving average.
_RECENT, _SETTLED, _SEPARATION = 0.7, 0.02, 0.15
# On a busy feed they also last this long, or they would follow a stall as its delayed clicks die away.
_RECENT_SECONDS, _SETTLED_SECONDS = 1800, 12 * 3600
_WIDEST_SWING = math.log(3)


@dataclass(frozen=True)
class Fault:
    kind: Literal["fall", "rise", "no signal", "leak", "empty"]
    column: int = -1
    offsets: tuple[float, ...] = ()
    """Of a leak: what each of the column's buckets adds to the model's logit."""


LABEL_FAULTS = (Fault("fall"), Fault("rise"), Fault("no signal"))


@dataclass(frozen=True)
class Usual:
    """What sound rows have been like."""

    rate: float
    recent_rate: float
    separation: float
    """How far the model's logits of clicks lie above the others', in deviations."""
    missing: tuple[float, ...] = ()
    """For each column of `Buckets`."""
    steps: int = 0

    @staticmethod
    def of(model: Model) -> "Usual":
        ensemble, summary = model.ensembles[0], model.summary
        rate = float(expit(ensemble.encoder.base_logit + ensemble.shift))
        auc = summary.scores[-1].auc if summary.scores and summary.beats_base_rate is not False else None
        return Usual(rate, rate, math.sqrt(2) * NormalDist().inv_cdf(min(max(auc or 0.5, 0.5), 0.99)))

    def after(self, step: "Stretch", afresh: bool = False) -> "Usual":
        """With these sound rows taken in. `afresh` forgets all but the long-run rate."""
        share, missing = 1 if afresh else _SEPARATION, np.array(self.missing or step.missing)
        separation = self.separation if step.separation is None else step.separation
        rate = self.rate + max(1 / (self.steps + 5), step.share(_SETTLED, _SETTLED_SECONDS)) * (
            step.rate - self.rate
        )
        return Usual(
            _near(rate, step.rate) if afresh else rate,
            step.rate if afresh else self.following(step).recent_rate,
            self.separation + share * (separation - self.separation),
            tuple((missing + share * (step.missing - missing)).tolist()),
            self.steps + 1,
        )

    def following(self, step: "Stretch") -> "Usual":
        """With the recent rate moved towards that of a step. It cannot follow clicks that fade to nothing."""
        recent = self.recent_rate + step.share(_RECENT, _RECENT_SECONDS) * (step.rate - self.recent_rate)
        return replace(self, recent_rate=_near(recent, self.rate))


class Stretch:
    """Rows that the model has not learned. Its `logits` for them are found only if they are needed."""

    def __init__(self, model: Model, usual: Usual, rows: Rows, logits: Array | None = None) -> None:
        self.model, self.usual, self.rows, self._logits = model, usual, rows, logits
        weighted = model.ensembles[0].in_training_units(rows)
        self.label, weight = weighted.labels.astype(np.float64), weighted.weights.astype(np.float64)
        # Each row's weight as evidence, in impressions. One heavy row must be no alarm.
        if model.schema.impressions:
            self.weight = np.minimum(weight, _MOST_OUTCOMES_OF_A_ROW / min(usual.rate, 1 - usual.rate))
        else:
            self.weight = weight * weight.sum() / max(np.square(weight).sum(), 1e-300)
        self.rate = float(((self.weight * self.label).sum() + 0.1) / (self.weight.sum() + 0.2))
        self.buckets = Buckets(model, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, start: int, stop: int | None = None) -> "Stretch":
        stop = len(self) if stop is None else stop
        return Stretch(self.model, self.usual, self.rows.span(start, stop), self.logits[start:stop])

    @property
    def logits(self) -> Array:
        if self._logits is None:
            self._logits = self.model.logits(self.rows)
        return self._logits

    @cached_property
    def missing(self) -> Array:
        return self._tally[0, :, 0] / max(self.weight.sum(), 1e-9)

    @cached_property
    def separation(self) -> float | None:
        """As in `Usual`; without `logits`, from a few rows of each class. `None` if a class is too small."""
        masses = self.weight * self.label, self.weight * (1 - self.label)
        if min(map(np.count_nonzero, masses)) < 10:
            return None
        if self._logits is None:
            shares = (np.arange(_SCREENED_OF_A_CLASS) + 0.5) / _SCREENED_OF_A_CLASS
            drawn = np.concatenate([np.cumsum(mass).searchsorted(shares * mass.sum()) for mass in masses])
            clicks, others = np.split(self.model.logits(self.rows.take(drawn)), 2)
            gap, variance = clicks.mean() - others.mean(), (clicks.var() + others.var()) / 2
        else:
            means = [np.average(self._logits, weights=mass) for mass in masses]
            spreads = [
                np.average((self._logits - m) ** 2, weights=w) for m, w in zip(means, masses, strict=True)
            ]
            gap, variance = means[0] - means[1], sum(spreads) / 2
        return float(gap / math.sqrt(variance + 1e-9))

    def share(self, most: float, seconds: float) -> float:
        """Its weight in a moving average that lasts at least so many seconds."""
        time = self.rows.time
        if time is None or np.isnan(time).any():
            return most
        # Under a coarse clock, most steps seem to take no time.
        return min(2 * float(np.subtract(*np.percentile(time, (75, 25)))) / seconds, most) or most / 10

    def is_rate_near(self, rate: float) -> bool:
        return bool(abs(logit(self.rate) - logit(rate)) < _SUSPECT_SHIFT)

    def looks_sound(self) -> bool:
        """A quick look at the labels, which spares scoring every row. It passes no step that is all
        broken."""
        usual = self.usual
        if not (self.is_rate_near(usual.rate) or self.is_rate_near(usual.recent_rate)):
            return False
        return (
            usual.separation < LEAST_SEPARATION
            or self.separation is None
            or self.separation > usual.separation / 2
        )

    def column_fault(self, before: Rows | None, trusted: list[str]) -> Fault | None:
        """A column that tells too much; or that is empty, though the model needed it on the rows `before`."""
        for column in self._telling_columns():
            if self.buckets.name(column) not in trusted and any(offsets := self._offsets(column)):
                return Fault("leak", column, offsets)
        if before and self.usual.missing:
            for column in np.flatnonzero(
                (self.missing > _EMPTY) & (np.array(self.usual.missing) < _USUALLY_FILLED)
            ).tolist():
                kept = Buckets(self.model, before.where(Buckets(self.model, before).codes[:, column] > 0))
                if len(kept.rows) > 20 and _agreement(self.model, kept.rows, kept.emptied(column)) < _NEEDED:
                    return Fault("empty", column)
        return None

    def evidence(self, fault: Fault) -> Array:
        """Shape (baselines, rows). A click rate is sound if any baseline expects it."""
        if fault.kind in _SHIFTS:
            rates = (np.full(len(self), logit(rate)) for rate in (self.usual.rate, self.usual.recent_rate))
            return np.array([self.gain(own + _SHIFTS[fault.kind], own) for own in (self.logits, *rates)])
        if fault.kind == "leak":
            offsets = np.array(fault.offsets)[self.buckets.codes[:, fault.column]]
            return self.gain(self.logits + offsets, self.logits)[None]
        if fault.kind == "empty":
            return np.where(self.buckets.codes[:, fault.column] == 0, 0.2, -1.8)[None]
        if self.usual.separation < LEAST_SEPARATION:
            return np.full((1, len(self)), -1.0)
        flat = np.full(len(self), logit(self.rate))
        scores = np.clip((self.logits - self.logits.mean()) / (self.logits.std() + 1e-9), -3, 3)
        sound = flat + _SOUND_SHARE * self.usual.separation * scores
        sound += flat - logit(expit(sound).mean())
        return self.gain(flat, sound)[None]

    def gain(self, logits: Array, against: Array) -> Array:
        """How much likelier each row's label is under the first logits."""
        return self.weight * (
            self.label * (logits - against) - np.logaddexp(0, logits) + np.logaddexp(0, against)
        )

    @cached_property
    def _tally(self) -> Array:
        return self.buckets.tally(self.weight, self.label)

    def _telling_columns(self) -> list[int]:
        """The most telling first."""
        rate, total = min(self.rate, 1 - self.rate), self.weight.sum()
        if rate * total < 10:
            return []
        explained, in_pure_buckets = association(self._tally, self.rate, _PURITY, _PURE_BEYOND_CHANCE).T
        is_telling = (explained > _LEAK_VARIANCE * total) | (in_pure_buckets > _LEAK_SHARE * rate * total)
        return sorted(np.flatnonzero(is_telling).tolist(), key=lambda column: -explained[column])

    def _offsets(self, column: int) -> tuple[float, ...]:
        """How far the model is out in each bucket of a column, where that is very far."""
        seen, clicks = self._tally[:, column]
        expected = np.bincount(self.buckets.codes[:, column], self.weight * expit(self.logits), BUCKETS)
        prior = (expected + self.rate) / (seen + 1)
        offsets = logit((clicks + prior) / (seen + 1)) - logit(prior)
        return tuple(np.where(np.abs(offsets) > _LEAST_OFFSET, offsets, 0).tolist())


def turn(evidence: Array) -> tuple[int, float]:
    """The first row of the last stretch that speaks for something, and by how much it does."""
    sums = np.concatenate([[0], np.cumsum(evidence)])
    start = len(sums) - 1 - int(np.argmin(sums[::-1]))
    return start, float(sums[-1] - sums[start])


def onset(stretch: Stretch, fault: Fault) -> tuple[int, float]:
    """The `turn` towards a fault, by the baseline that makes the least of it."""
    return min(map(turn, stretch.evidence(fault)), key=lambda found: found[1])


def recovery(stretch: Stretch, fault: Fault) -> tuple[int, float]:
    """The `turn` away from a fault, by the baseline that makes the most of it."""
    return max(map(turn, -stretch.evidence(fault)), key=lambda found: found[1])


def _near(rate: float, other: float) -> float:
    return float(expit(np.clip(logit(rate), logit(other) - _WIDEST_SWING, logit(other) + _WIDEST_SWING)))


def _agreement(model: Model, rows: Rows, changed: Rows) -> float:
    """The share of the variance of the rows' logits that survives the change."""
    before, after = model.logits(rows), model.logits(changed)
    return float(1 - (after - before).var() / (before.var() + 1e-9))

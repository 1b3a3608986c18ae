"""The ways in which a feed breaks, and each row's evidence for them.

A row's evidence is a log likelihood ratio: of the row if the feed has the fault, against a sound feed. Its
running sum falls while the feed is sound and rises while it is broken, so the sum's lowest point says where a
fault begins. This is Page's CUSUM.

A model's separation is how far its logits for clicks lie above those for other rows, in standard deviations.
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

LEAST_ALARM_ROWS = 900  # shorter bursts are part of real traffic

# Below this separation, an AUC of 0.57, a model has no signal whose loss could be told from chance.
_LEAST_SEPARATION = 0.25
# A sound feed keeps at least about this share of the usual separation.
_SOUND_SHARE = 0.7
# Evidence for these shifts in the log odds grows once the odds are under 0.5 or over 2.5 times the usual.
_SHIFTS = {"fall": -math.log(5), "rise": math.log(5)}
# A step whose log odds are further than this from the usual ones is scored in full.
_SUSPECT_SHIFT = math.log(1.5)
# The quick look at a step scores this many rows of each class.
_SAMPLED_OF_A_CLASS = 48
# A row that counts impressions weighs at most as much as would bring this many of the rarer outcome.
_MOST_OUTCOMES_OF_A_ROW = 5

# A column may be a leak if it explains this share of the label's variance,
_LEAK_VARIANCE = 0.3
# or if this share of the rarer outcome lies in pure buckets, as `association` defines them.
_LEAK_SHARE = 0.04
_PURITY = 0.95
_PURE_BEYOND_CHANCE = 10.0
# It is a leak only if the model's logit is out by this much in some bucket.
_LEAST_OFFSET = 2.0

# A column has gone empty if more than the first share of it is missing, where less than the second is usual.
_EMPTY_SHARE = 0.9
_MOST_USUALLY_MISSING = 0.5
# The model needs a column if less than this share of its logits' variance survives emptying it.
_LEAST_SURVIVING_VARIANCE = 0.9

# The weight of a step in the moving averages: of the recent rate, of the long-run rate, and of the rest.
_RECENT_WEIGHT = 0.7
_LONG_RUN_WEIGHT = 0.02
_SEPARATION_WEIGHT = 0.15
# On a busy feed the rates' averages also last this long, or they would follow a stall as its delayed clicks
# die away.
_RECENT_SECONDS = 1800
_LONG_RUN_SECONDS = 12 * 3600
# The recent and the long-run rate stay within this distance of each other, in log odds.
WIDEST_SWING = math.log(3)


@dataclass(frozen=True)
class Fault:
    """One way in which a feed may be broken.

    The click rate may `fall` or `rise`, or the labels may show `no signal` of the columns. One column may be
    a `leak` of the label, or be `empty`.
    """

    kind: Literal["fall", "rise", "no signal", "leak", "empty"]
    column: int = -1
    """For a fault of one column, its position in `Buckets`."""
    offsets: tuple[float, ...] = ()
    """For a leak, what each of the column's buckets adds to the model's logit."""
    strength: float = 0.0
    """For a leak, the mean evidence of the rows that showed it."""


NO_SIGNAL = Fault("no signal")
LABEL_FAULTS = (Fault("fall"), Fault("rise"), NO_SIGNAL)


@dataclass(frozen=True)
class UsualTraffic:
    """Moving averages of what sound rows have been like."""

    rate: float
    """The click rate in the long run."""
    recent_rate: float
    separation: float
    missing: tuple[float, ...] = ()
    """The share of missing values in each column of `Buckets`. Empty before the first step."""
    steps: int = 0
    trusted_rate: float | None = None
    """The click rate of training, or of the last change that was accepted. Older checkpoints lack it."""

    @staticmethod
    def of(model: Model) -> "UsualTraffic":
        """Return the model's base rate, and the separation that its validation AUC implies."""
        ensemble = model.ensembles[0]
        summary = model.summary
        rate = float(expit(ensemble.encoder.base_logit + ensemble.shift))
        auc = summary.scores[-1].auc if summary.scores and summary.beats_base_rate is not False else None
        # For two normal distributions of equal spread, AUC = Φ(separation / √2).
        separation = math.sqrt(2) * NormalDist().inv_cdf(min(max(auc or 0.5, 0.5), 0.99))
        return UsualTraffic(rate, rate, separation, trusted_rate=rate)

    def after(self, step: "Stretch", afresh: bool = False) -> "UsualTraffic":
        """Return the averages after a step of sound rows. `afresh` forgets all but the long-run rate."""
        rate_weight = max(1 / (self.steps + 5), step.averaging_weight(_LONG_RUN_WEIGHT, _LONG_RUN_SECONDS))
        rate = self.rate + rate_weight * (step.rate - self.rate)
        weight = 1 if afresh else _SEPARATION_WEIGHT
        step_separation = self.separation if step.separation is None else step.separation
        missing = np.array(self.missing or step.missing)
        return UsualTraffic(
            rate=_kept_near(rate, step.rate) if afresh else rate,
            recent_rate=step.rate if afresh else self.with_recent_rate_after(step).recent_rate,
            separation=self.separation + weight * (step_separation - self.separation),
            missing=tuple((missing + weight * (step.missing - missing)).tolist()),
            steps=self.steps + 1,
            trusted_rate=step.rate if afresh else self.trusted_rate,
        )

    def with_recent_rate_after(self, step: "Stretch") -> "UsualTraffic":
        """Return the averages with only the recent rate moved towards a step's.

        It stays near the long-run rate, so that it cannot follow clicks that fade to nothing.
        """
        weight = step.averaging_weight(_RECENT_WEIGHT, _RECENT_SECONDS)
        recent_rate = self.recent_rate + weight * (step.rate - self.recent_rate)
        return replace(self, recent_rate=_kept_near(recent_rate, self.rate))


class Stretch:
    """Consecutive rows that the model has not learned, with the statistics by which the guard judges them.

    Unless `logits` are given, the model scores the rows only when that is needed.
    """

    def __init__(self, model: Model, usual: UsualTraffic, rows: Rows, logits: Array | None = None) -> None:
        self.model = model
        self.usual = usual
        self.rows = rows
        self._logits = logits
        weighted = model.ensembles[0].in_training_units(rows)
        self.label = weighted.labels.astype(np.float64)
        weight = weighted.weights.astype(np.float64)
        # Each row's weight as evidence, in impressions. One heavy row must not set off the alarm.
        if model.schema.impressions:
            self.weight = np.minimum(weight, _MOST_OUTCOMES_OF_A_ROW / min(usual.rate, 1 - usual.rate))
        else:
            # Scaled to add up to the effective sample size.
            self.weight = weight * weight.sum() / max(np.square(weight).sum(), 1e-300)
        self.rate = float(((self.weight * self.label).sum() + 0.1) / (self.weight.sum() + 0.2))
        """The click rate, smoothed so that it is never 0 or 1."""
        self.buckets = Buckets(model, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, start: int, stop: int | None = None) -> "Stretch":
        """Return the rows from `start` to `stop`, or by default to the end."""
        stop = len(self) if stop is None else stop
        return Stretch(self.model, self.usual, self.rows.span(start, stop), self.logits[start:stop])

    @property
    def logits(self) -> Array:
        """The model's logit for each row."""
        if self._logits is None:
            self._logits = self.model.logits(self.rows)
        return self._logits

    @cached_property
    def missing(self) -> Array:
        """The share of missing values in each column of `buckets`."""
        return self._tally[0, :, 0] / max(self.weight.sum(), 1e-9)

    @cached_property
    def separation(self) -> float | None:
        """The model's separation on these rows, or None if a class has too few.

        If the rows have not been scored, it is estimated from an evenly spaced sample of each class.
        """
        class_weights = (self.weight * self.label, self.weight * (1 - self.label))
        if min(map(np.count_nonzero, class_weights)) < 10:
            return None
        if self._logits is None:
            quantiles = (np.arange(_SAMPLED_OF_A_CLASS) + 0.5) / _SAMPLED_OF_A_CLASS
            samples = [np.cumsum(weight).searchsorted(quantiles * weight.sum()) for weight in class_weights]
            clicks, others = np.split(self.model.logits(self.rows.take(np.concatenate(samples))), 2)
            gap = clicks.mean() - others.mean()
            variance = (clicks.var() + others.var()) / 2
        else:
            means = [np.average(self._logits, weights=weight) for weight in class_weights]
            variances = [
                np.average((self._logits - mean) ** 2, weights=weight)
                for mean, weight in zip(means, class_weights, strict=True)
            ]
            gap = means[0] - means[1]
            variance = sum(variances) / 2
        return float(gap / math.sqrt(variance + 1e-9))

    def averaging_weight(self, most: float, seconds: float) -> float:
        """Return these rows' weight in a moving average that lasts at least `seconds`, up to `most`."""
        time = self.rows.time
        if time is None or np.isnan(time).any():
            return most
        late, early = np.percentile(time, (75, 25))
        duration = 2 * float(late - early)
        # Under a coarse clock, most steps seem to take no time. They must still count for something.
        return min(duration / seconds, most) or most / 10

    def is_rate_near(self, rate: float, most_shift: float = _SUSPECT_SHIFT) -> bool:
        return bool(abs(logit(self.rate) - logit(rate)) < most_shift)

    def looks_sound(self) -> bool:
        """Take a quick look at the labels, without scoring every row. No wholly broken step passes."""
        usual = self.usual
        if not (self.is_rate_near(usual.rate) or self.is_rate_near(usual.recent_rate)):
            return False
        return (
            usual.separation < _LEAST_SEPARATION
            or self.separation is None
            or self.separation > usual.separation / 2
        )

    def column_fault(self, earlier: Rows | None, trusted: list[str]) -> Fault | None:
        """Return a column's fault, if these rows show one.

        That is a leak in a column that is not `trusted`, or else an empty column that the model needed on the
        `earlier` rows.
        """
        for column in self._possible_leaks():
            if self.buckets.name(column) not in trusted:
                offsets = self._offsets(column)
                # A new id may just be a very good one, such as a new query's best result.
                if any(offsets) and (column >= self.buckets.id_columns or self._is_pure(column, offsets)):
                    leak = Fault("leak", column, offsets)
                    return replace(leak, strength=max(float(self.evidence(leak).mean()), 0.0))
        if earlier and self.usual.missing:
            is_usually_filled = np.array(self.usual.missing) < _MOST_USUALLY_MISSING
            for column in np.flatnonzero((self.missing > _EMPTY_SHARE) & is_usually_filled).tolist():
                if _needs_column(self.model, earlier, column):
                    return Fault("empty", column)
        return None

    def evidence(self, fault: Fault) -> Array:
        """Return each row's evidence for a fault, with shape (baselines, rows).

        A fall or a rise is measured against the model, the long-run rate and the recent rate. A rise is also
        measured against the trusted rate, because the others follow clicks that fade, and a feed that has
        been mended is no flood. The clicks are sound if any baseline expects them. Other faults have one.
        """
        if fault.kind in _SHIFTS:
            rates = [self.usual.rate, self.usual.recent_rate]
            if fault.kind == "rise" and self.usual.trusted_rate:
                rates.append(self.usual.trusted_rate)
            baselines = (self.logits, *(np.full(len(self), logit(rate)) for rate in rates))
            return np.array([self.gain(baseline + _SHIFTS[fault.kind], baseline) for baseline in baselines])
        if fault.kind == "leak":
            offsets = np.array(fault.offsets)[self.buckets.codes[:, fault.column]]
            return self.gain(self.logits + offsets, self.logits)[None]
        if fault.kind == "empty":
            # The sum rises where more than nine values in ten are missing.
            return np.where(self.buckets.codes[:, fault.column] == 0, 0.2, -1.8)[None]
        return self._evidence_of_no_signal()[None]

    def gain(self, logits: Array, against: Array) -> Array:
        """Return the weighted log likelihood ratio of each row's label: under `logits`, over `against`."""
        return self.weight * (
            self.label * (logits - against) - np.logaddexp(0, logits) + np.logaddexp(0, against)
        )

    @cached_property
    def _tally(self) -> Array:
        return self.buckets.tally(self.weight, self.label)

    def _evidence_of_no_signal(self) -> Array:
        """Compare one click rate for all rows with logits that keep most of the usual separation."""
        if self.usual.separation < _LEAST_SEPARATION:
            return np.full(len(self), -1.0)
        flat = np.full(len(self), logit(self.rate))
        standardised = np.clip((self.logits - self.logits.mean()) / (self.logits.std() + 1e-9), -3, 3)
        sound = flat + _SOUND_SHARE * self.usual.separation * standardised
        sound += flat - logit(expit(sound).mean())  # so that both expect about the same click rate
        return self.gain(flat, sound)

    def _possible_leaks(self) -> list[int]:
        """Return the columns that say implausibly much about the label, those that say most first."""
        rarer_rate = min(self.rate, 1 - self.rate)
        total = self.weight.sum()
        if rarer_rate * total < 10:
            return []
        explained, in_pure_buckets = association(self._tally, self.rate, _PURITY, _PURE_BEYOND_CHANCE).T
        says_much = (explained > _LEAK_VARIANCE * total) | (
            in_pure_buckets > _LEAK_SHARE * rarer_rate * total
        )
        return sorted(np.flatnonzero(says_much).tolist(), key=lambda column: -explained[column])

    def _is_pure(self, column: int, offsets: tuple[float, ...]) -> bool:
        """Return whether the buckets with far too much of the rarer outcome have hardly any other."""
        seen, clicks = self._tally[:, column]
        rare, sign = (clicks, 1) if self.rate < 0.5 else (seen - clicks, -1)
        is_large = seen * -math.log(min(self.rate, 1 - self.rate)) >= _PURE_BEYOND_CHANCE
        is_high = is_large & (sign * np.array(offsets) > 0)
        return bool(rare[is_high].sum() > _PURITY * seen[is_high].sum())

    def _offsets(self, column: int) -> tuple[float, ...]:
        """Return how far the model's logit is out in each bucket of a column, or 0 where that is not far."""
        seen, clicks = self._tally[:, column]
        expected = np.bincount(self.buckets.codes[:, column], self.weight * expit(self.logits), BUCKETS)
        prior = (expected + self.rate) / (seen + 1)
        offsets = logit((clicks + prior) / (seen + 1)) - logit(prior)
        return tuple(np.where(np.abs(offsets) > _LEAST_OFFSET, offsets, 0).tolist())


def change_point(evidence: Array) -> tuple[int, float]:
    """Return the row from which the evidence up to the end is greatest, and the sum of that evidence."""
    sums = np.concatenate([[0], np.cumsum(evidence)])
    start = len(sums) - 1 - int(np.argmin(sums[::-1]))  # the last of the lowest points
    return start, float(sums[-1] - sums[start])


def onset(stretch: Stretch, fault: Fault) -> tuple[int, float]:
    """Return the row at which a fault begins and the evidence for it, by the baseline that gives least."""
    return min(map(change_point, stretch.evidence(fault)), key=lambda point: point[1])


def recovery(stretch: Stretch, fault: Fault) -> tuple[int, float]:
    """Return the row at which a fault ends and the evidence for that, by the baseline that gives most.

    A value that gave the label away may simply vanish, and leave no evidence either way. So a leak also ends
    when rows bring under half of the evidence that they did.
    """
    against = fault.strength / 2 - stretch.evidence(fault)
    return max(map(change_point, against), key=lambda point: point[1])


def _kept_near(rate: float, other: float) -> float:
    """Return `rate`, clipped to within the widest swing of `other`."""
    return float(expit(np.clip(logit(rate), logit(other) - WIDEST_SWING, logit(other) + WIDEST_SWING)))


def _needs_column(model: Model, rows: Rows, column: int) -> bool:
    """Return whether emptying a column would much change the model's logits for the rows that have it."""
    filled = rows.where(Buckets(model, rows).codes[:, column] > 0)
    if len(filled) <= 20:
        return False
    before = model.logits(filled)
    after = model.logits(Buckets(model, filled).emptied(column))
    return float(1 - (after - before).var() / (before.var() + 1e-9)) < _LEAST_SURVIVING_VARIANCE

"""Prepares a log of conversions, in which the label of a young row may still turn positive."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr._core.durations import in_words, moment
from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.order import shuffling, uniform
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.features import Encoder
from ctr.members.ftrl import FTRL
from ctr.members.inputs import MemberInputs
from ctr.model.conversions.delay import ConversionDelay, label_weights, time_taken, times_in
from ctr.model.settings import Settings
from ctr.model.stacker import sigmoid
from ctr.model.summary import Conversions
from ctr.schema import Decision
from ctr.training.data.delay_fit import fit_delay
from ctr.training.data.loading import Loaded
from ctr.training.encoding import linear_model
from ctr.training.schedule import in_pieces

_MOST_CONVERSIONS = 100_000  # that the delay is fitted to
_MOST_PILOT_ROWS = 100_000
_PILOT_STEP_ROWS = 2000
_SALT = 0xDE19


@dataclass(frozen=True)
class AgeWeights:
    """Weights rows for their age. A quick linear model, the pilot, gives the rough rates that this needs."""

    delay: ConversionDelay
    encoder: Encoder
    inputs: MemberInputs
    pilot: FTRL
    shift: float
    """What puts the pilot's logits on the true scale, if negatives were sampled."""

    @staticmethod
    def fit(loaded: Loaded, settings: Settings, delay: ConversionDelay, as_of: float) -> "AgeWeights":
        """Fit the pilot in one pass, in which each row is weighted by the pilot as it stands."""
        rows = evenly_spaced_sample(loaded.data.sample, _MOST_PILOT_ROWS / len(loaded.data.sample))
        rows = rows.take(shuffling(settings.seed).permutation(len(rows)))
        encoder, inputs, pilot = linear_model(loaded.profile, Settings(memory=settings.memory), rows, True)
        weights = AgeWeights(delay, encoder, inputs, pilot, math.log(settings.negative_rate))
        for step in rows.chunks(_PILOT_STEP_ROWS):
            batch = inputs.batch(encoder.transform(step, counted=True))
            probability = sigmoid(pilot.predict(batch) + weights.shift)
            pilot.learn(replace(batch, weight=delay.weighted(step, as_of, probability).weight))
        return weights

    def applied(self, rows: Rows, as_of: float) -> Rows:
        """Return ranked rows with their weights at the time `as_of`, and a time for every label."""
        is_young = as_of - np.asarray(rows.time) < self.delay.longest
        probability = np.zeros(len(rows))  # That of a ripe row makes no difference.
        probability[is_young] = self.probability(rows.where(is_young))
        weighted = self.delay.weighted(rows, as_of, probability)
        return replace(weighted, label_time=self.delay.label_times(rows, as_of))

    def refined(self, rows: Rows, probability: Array, as_of: float) -> Rows:
        """Return rows that `applied` has weighted, with a better `probability` in place of the pilot's."""
        as_of = times_in(rows).max(initial=as_of)  # Validation rows may have been taken later.
        ripeness = self.delay.ripeness(self.delay.curve_of(rows), as_of - np.asarray(rows.time))
        new = label_weights(rows.labels, ripeness, probability)
        old = label_weights(rows.labels, ripeness, self.probability(rows))
        return replace(rows, weight=(rows.weights * new / old).astype(NUMBER))

    def probability(self, rows: Rows) -> Array:
        """Return the pilot's estimate of each row's chance of converting."""
        batches = (self.inputs.batch(self.encoder.transform(piece)) for piece in in_pieces(rows))
        return sigmoid(np.concatenate([np.empty(0), *map(self.pilot.predict, batches)]) + self.shift)


def weighted_for_age(loaded: Loaded, settings: Settings) -> tuple[Loaded, AgeWeights]:
    """Fit the delay, and weight the rows so that every later step aims at their final labels."""
    schema = loaded.schema
    share = _MOST_CONVERSIONS / loaded.statistics.positives
    with progress.step("Fitting the delay"):
        parts, firsts, lasts = zip(*loaded.data.map(partial(_outline, share=share)), strict=True)
        converted = Rows.in_rank_order(parts)
        if not (converted and loaded.profile.timed):
            raise DataError(f"{schema.time!r} has too few times to show how long conversions take")
        as_of = schema.as_of
        if as_of is None:
            as_of = time_taken(np.concatenate([times_in(loaded.data.sample), times_in(converted), lasts]))
        span = as_of - min(firsts)
        if schema.horizon and schema.horizon > span:
            raise DataError(
                f"`horizon` is {in_words(schema.horizon)}, but the oldest row is only {in_words(span)} old, "
                "so the log cannot show how many conversions take that long. Shorten it, or add older rows"
            )
        delay = fit_delay(converted, as_of, schema, loaded.profile.unused)
        weights = AgeWeights.fit(loaded, settings, delay, as_of)
        to_come = _share_to_come(loaded.data.sample, weights, as_of, settings.negative_rate)
        loaded = loaded.with_rows(loaded.data.reordered(partial(weights.applied, as_of=as_of)))
    columns = tuple(levels.name(schema) for levels in delay.columns)
    conversions = Conversions(as_of, schema.horizon or span, to_come, columns)
    loaded = replace(loaded, schema=replace(schema, as_of=None), delay=delay, conversions=conversions)
    loaded = replace(loaded, refine_weights=partial(weights.refined, as_of=as_of))
    return loaded.with_decision(_decision(delay, conversions)), weights


def _outline(rows: Rows, share: float) -> tuple[Rows, float, float]:
    """Return a share of the rows that have converted, the first row's time, and the latest time of all."""
    time = np.asarray(rows.time)
    converted = rows.where((rows.labels > 0) & ~np.isnan(time) & (uniform(rows.ranks, _SALT) < share))
    return converted, float(np.fmin.reduce(time, initial=np.inf)), times_in(rows).max(initial=-np.inf)


def _share_to_come(sample: Rows, weights: AgeWeights, as_of: float, negative_rate: float) -> float:
    """Return the share of the rows' conversions that had not come yet."""
    rows = evenly_spaced_sample(sample, _MOST_PILOT_ROWS / len(sample))
    ripeness = weights.delay.ripeness(weights.delay.curve_of(rows), as_of - np.asarray(rows.time))
    expected = rows.weights * weights.probability(rows) / np.where(rows.labels > 0, 1, negative_rate)
    return float(np.average(1 - ripeness, weights=expected))


def _decision(delay: ConversionDelay, conversions: Conversions) -> Decision:
    value = (
        f"{conversions.share_to_come:.1%} of the positives are yet to come, so young rows count for less. "
        f"Half come within {in_words(delay.quantile(0.5))}, and 90% within {in_words(delay.quantile(0.9))}"
    )
    if conversions.delay_columns:
        value += f". That differs by {' and '.join(conversions.delay_columns)}"
    evidence = f"as of {moment(conversions.as_of)}, within {in_words(conversions.horizon)}"
    return Decision("delay", value, evidence, "`as_of` and `horizon`")

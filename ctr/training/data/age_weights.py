"""Weights the rows of a log of conversions for their age. See `ctr.model.conversions.delay`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.order import shuffling
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.features import Encoder
from ctr.members.ftrl import FTRL
from ctr.members.inputs import MemberInputs
from ctr.model.conversions.delay import ConversionDelay, label_weights, times_in
from ctr.model.settings import Settings
from ctr.model.stacker import sigmoid
from ctr.training.data.profile import Profile
from ctr.training.encoding import linear_model
from ctr.training.schedule import in_pieces

_MOST_PILOT_ROWS = 100_000
_PILOT_STEP_ROWS = 2000


@dataclass(frozen=True)
class AgeWeights:
    """Weights rows for their age. A quick linear model, the pilot, gives the rough rates that this needs."""

    delay: ConversionDelay
    as_of: float
    """When the training log was taken, in epoch seconds."""
    encoder: Encoder
    inputs: MemberInputs
    pilot: FTRL
    negative_rate: float
    """The share of negatives that the pilot's rows had kept."""

    @staticmethod
    def fit(
        sample: Rows, profile: Profile, settings: Settings, delay: ConversionDelay, as_of: float
    ) -> "AgeWeights":
        """Fit the pilot in one pass, in which each row is weighted by the pilot as it stands."""
        rows = evenly_spaced_sample(sample, _MOST_PILOT_ROWS / len(sample))
        rows = rows.take(shuffling(settings.seed).permutation(len(rows)))
        encoder, inputs, pilot = linear_model(profile, Settings(memory=settings.memory), rows, True)
        weights = AgeWeights(delay, as_of, encoder, inputs, pilot, settings.negative_rate)
        for step in rows.chunks(_PILOT_STEP_ROWS):
            batch = inputs.batch(encoder.transform(step, counted=True))
            probability = sigmoid(pilot.predict(batch) + math.log(settings.negative_rate))
            pilot.learn(replace(batch, weight=delay.weighted(step, as_of, probability).weight))
        return weights

    def applied(self, rows: Rows, taken_at: float = -math.inf) -> Rows:
        """Return ranked rows with their weights, and a time for every label.

        Validation rows may have been `taken_at` a later time than the training log.
        """
        as_of = max(taken_at, self.as_of)
        is_young = as_of - np.asarray(rows.time) < self.delay.longest
        probability = np.zeros(len(rows))  # That of a ripe row makes no difference.
        probability[is_young] = self.probability(rows.where(is_young))
        weighted = self.delay.weighted(rows, as_of, probability)
        return replace(weighted, label_time=self.delay.label_times(rows, as_of))

    def reweighting(self, rows: Rows) -> Callable[[Array], Rows]:
        """For rows that `applied` has weighted, return what weights them by better probabilities."""
        ripeness = self._ripeness(rows, times_in(rows).max(initial=self.as_of))
        by_pilot = label_weights(rows.labels, ripeness, self.probability(rows))

        def reweighted(probability: Array) -> Rows:
            weight = rows.weights * label_weights(rows.labels, ripeness, probability) / by_pilot
            return replace(rows, weight=weight.astype(NUMBER))

        return reweighted

    def share_to_come(self, sample: Rows) -> float:
        """Return the share of the conversions that had not come yet, among rows with their own weights."""
        rows = evenly_spaced_sample(sample, _MOST_PILOT_ROWS / len(sample))
        expected = rows.weights * self.probability(rows) / np.where(rows.labels > 0, 1, self.negative_rate)
        return float(np.average(1 - self._ripeness(rows, self.as_of), weights=expected))

    def probability(self, rows: Rows) -> Array:
        """Return the pilot's estimate of each row's chance of converting."""
        batches = (self.inputs.batch(self.encoder.transform(piece)) for piece in in_pieces(rows))
        logits = np.concatenate([np.empty(0), *map(self.pilot.predict, batches)])
        return sigmoid(logits + math.log(self.negative_rate))

    def _ripeness(self, rows: Rows, as_of: float) -> Array:
        return self.delay.ripeness(self.delay.curve_of(rows), as_of - np.asarray(rows.time))

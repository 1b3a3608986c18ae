"""Prepares a log of conversions, in which the label of a young row may still turn positive."""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr._core.durations import in_words, moment
from ctr.dataset.order import uniform
from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.model.conversions.delay import ConversionDelay, time_taken, times_in
from ctr.model.settings import Settings
from ctr.model.summary import Conversions
from ctr.schema import Decision
from ctr.training.data.age_weights import AgeWeights
from ctr.training.data.delay_fit import fit_delay
from ctr.training.data.loading import Loaded

_MOST_CONVERSIONS = 100_000  # that the delay is fitted to
_SALT = 0xDE19


def weighted_for_age(loaded: Loaded, settings: Settings) -> Loaded:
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
        weights = AgeWeights.fit(loaded.data.sample, loaded.profile, settings, delay, as_of)
        to_come = weights.share_to_come(loaded.data.sample)
        loaded = loaded.with_rows(loaded.data.reordered(weights.applied))
    columns = tuple(levels.name(schema) for levels in delay.columns)
    conversions = Conversions(as_of, schema.horizon or span, to_come, columns)
    loaded = replace(loaded, schema=replace(schema, as_of=None), age_weights=weights, conversions=conversions)
    return loaded.with_decision(_decision(delay, conversions))


def _outline(rows: Rows, share: float) -> tuple[Rows, float, float]:
    """Return a share of the rows that have converted, the first row's time, and the latest time of all."""
    time = np.asarray(rows.time)
    converted = rows.where((rows.labels > 0) & ~np.isnan(time) & (uniform(rows.ranks, _SALT) < share))
    return converted, float(np.fmin.reduce(time, initial=np.inf)), times_in(rows).max(initial=-np.inf)


def _decision(delay: ConversionDelay, conversions: Conversions) -> Decision:
    value = (
        f"{conversions.share_to_come:.1%} of the positives are yet to come, so young rows count for less. "
        f"Half come within {in_words(delay.quantile(0.5))}, and 90% within {in_words(delay.quantile(0.9))}"
    )
    if conversions.delay_columns:
        value += f". That differs by {' and '.join(conversions.delay_columns)}"
    evidence = f"as of {moment(conversions.as_of)}, within {in_words(conversions.horizon)}"
    return Decision("delay", value, evidence, "`as_of` and `horizon`")

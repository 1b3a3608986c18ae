"""Logs whose rows count clicks out of impressions: a label is a click rate, and a weight its impressions."""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.order import spread_like
from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, Rows
from ctr.metrics.entropy import log_odds
from ctr.model.ensemble import CHUNK_ROWS, Ensemble
from ctr.model.offsets import LARGEST_EFFECT, IdOffset, without_effect
from ctr.model.stacker import sigmoid
from ctr.schema import Decision
from ctr.training.data.loading import Loaded, click_rate

_MOST_PARTS = 8
_ROWS_IN_PARTS = 100_000
_MOSTLY_SINGLE = 0.5
_VARIANCE_STEPS = 5
_NEWTON_STEPS = 20
_LONGEST_STEP = LARGEST_EFFECT / _NEWTON_STEPS


def prepared_counts(loaded: Loaded, seed: int) -> Loaded:
    """Prepare an export with no times or groups, so that its validation rows are like those to be scored.

    If its ids recur, further impressions of the same ids are what a model will meet, so each row's are dealt
    at random among several rows. If most rows have an id of their own, a scored row may well have a new one.
    The members then learn whole rows, and `id_offset` afterwards adds what is known of each id.
    """
    data = loaded.data
    sample = data.sample
    if sample.time is not None or sample.group is not None or not data.in_memory:
        return loaded
    columns = zip(loaded.schema.names("category", "integer"), sample.keys.T, strict=False)
    singles = {name: np.count_nonzero(np.unique(keys, return_counts=True)[1] == 1) for name, keys in columns}
    if max(singles.values(), default=0) > _MOSTLY_SINGLE * len(sample):
        return _with_whole_rows(loaded, max(singles, key=singles.__getitem__))
    parts = min(_ROWS_IN_PARTS // data.size, _MOST_PARTS)
    if parts <= 1:
        return loaded
    return loaded.with_rows(data.reordered(partial(_dealt, parts=parts, places=sample.ranks, seed=seed)))


def _with_whole_rows(loaded: Loaded, name: str) -> Loaded:
    """Weigh each row by what it tells of new ids: however many impressions it has, it is only one id."""
    rows = loaded.data.sample
    rate = loaded.base_rate
    variance = _variance_between_rows(rows, np.full(len(rows), rate))
    overdispersion = rate * (1 - rate) * variance
    # Large rows may have another click rate than small ones, and the model's must be that of all impressions.
    shift = log_odds(click_rate(_tempered(rows, overdispersion, 0, rate))) - log_odds(rate)
    tempered = loaded.data.reordered(
        partial(_tempered, overdispersion=overdispersion, shift=shift, rate=rate)
    )
    decision = Decision(
        "new ids",
        name,
        "most rows have one of their own, so validation meets new ones, and a known one keeps its own rate",
        "`columns.group`",
    )
    loaded = replace(loaded.with_rows(tempered), id_rows=(name, rows))
    return loaded.with_decision(decision)


def _tempered(rows: Rows, overdispersion: float, shift: float, rate: float) -> Rows:
    """Return the rows with their effective impressions, and with `shift` taken off their logits."""
    weight = rows.weights / (1 + overdispersion * rows.weights)
    return without_effect(replace(rows, weight=weight), np.full(len(rows), shift), rate)


def id_offset(ensemble: Ensemble, name: str, rows: Rows) -> IdOffset:
    """Return the effect that each id of the column `name` adds to the ensemble's logits for these rows."""
    logits = np.concatenate([ensemble.predict(piece) for piece in rows.chunks(CHUNK_ROWS)])
    variance = max(_variance_between_rows(rows, sigmoid(logits)), 1e-9)
    position = ensemble.encoder.context.schema.key_names.index(name)
    keys, key = np.unique(rows.keys[:, position], return_inverse=True)
    effects = np.zeros(len(keys))
    for _ in range(_NEWTON_STEPS):
        p = sigmoid(logits + effects[key])
        gradient = np.bincount(key, rows.weights * (rows.labels - p)) - effects / variance
        curvature = np.bincount(key, rows.weights * p * (1 - p)) + 1 / variance
        effects += np.clip(gradient / curvature, -_LONGEST_STEP, _LONGEST_STEP)
    effects[keys == MISSING_KEY] = 0
    return IdOffset(position, keys, effects.round(6), ensemble.encoder.context.base_rate)


def _variance_between_rows(rows: Rows, expected: Array) -> float:
    """Return the variance, in logits, by which the rows' rates differ from the `expected` beyond chance.

    This is a weighted method of moments, whose weights depend on its own estimate.
    """
    slope = expected * (1 - expected)
    by_chance = 1 / (rows.weights * slope)
    excess = ((rows.labels - expected) / slope) ** 2 - by_chance
    variance = 1.0
    for _ in range(_VARIANCE_STEPS):
        variance = max(float(np.average(excess, weights=(variance + by_chance) ** -2)), 0)
    return variance


def _dealt(rows: Rows, parts: int, places: Array, seed: int) -> Rows:
    """Split each row's clicks and other impressions into parts, with ranks spread as `places` are."""
    random = np.random.default_rng((seed, *rows.ranks[:1].view(np.uint64)))
    rates = rows.labels.astype(np.float64)
    dealt = []
    for whole in (rows.weights * rates, rows.weights * (1 - rates)):
        units = np.ceil(whole * (1 - 1e-6)).astype(np.int64)
        shares = random.multinomial(units, np.full(parts, 1 / parts)) / np.maximum(units, 1)[:, None]
        dealt.append((whole[:, None] * shares).ravel())
    clicks, others = dealt
    impressions = clicks + others
    kept = np.flatnonzero(impressions)
    return replace(
        rows.take(kept // parts),
        label=(clicks[kept] / impressions[kept]).astype(NUMBER),
        weight=impressions[kept].astype(NUMBER),
        rank=spread_like(places, random.random(len(kept))),
    )

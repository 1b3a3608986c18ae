"""Logs whose rows count clicks out of impressions: a label is a click rate, and a weight its impressions."""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.readers.inference.names import mentions
from ctr.schema import Roles, Schema
from ctr.training.checks.leaks import LeakError, is_declared
from ctr.training.data.loading import Loaded

_MOST_PARTS = 8
_ROWS_IN_PARTS = 100_000
_MOSTLY_SINGLE = 0.5
_OUTCOMES = (
    r"ctr|clicks?|cost|spend|spent|e?cp[acmv]|conv|conversions?|cvr|revenue|roas|interactions?|results?"
)
_KNOWN_BEFORE = r"max|bid|target|budget|cap|hist.*|past|prev.*|prior|last|lag.*|expected|pred.*"
_ROUNDING = 0.06  # the relative error of a click rate in a platform's export
_NEARLY_ALL = 0.98
_SIGNIFICANCE = 1e-12


def in_parts(loaded: Loaded, seed: int) -> Loaded:
    """Deal each row's impressions at random among several rows, as far as that is cheap or needed.

    Without time or groups, further impressions of the same rows are what a model will meet. If an ad's only
    row were held out whole, validation would find its id useless, and so would the trees.
    """
    data = loaded.data
    sample = data.sample
    if sample.time is not None or sample.group is not None:
        return loaded
    singles = (np.count_nonzero(np.unique(keys, return_counts=True)[1] == 1) for keys in sample.keys.T)
    least = 2 if data.in_memory and max(singles, default=0) > _MOSTLY_SINGLE * len(sample) else 1
    parts = min(max(_ROWS_IN_PARTS // data.size, least), _MOST_PARTS)
    if parts == 1:
        return loaded
    return loaded.with_rows(data.reordered(partial(_dealt, parts=parts, places=sample.ranks, seed=seed)))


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
        rank=np.interp(random.random(len(kept)), np.linspace(0, 1, len(places)), places),
    )


def check_count_leaks(schema: Schema, roles: Roles, rows: Rows) -> None:
    """Raise `LeakError` for the figures that a platform works out from the clicks, such as CTR and cost."""
    leaks = [
        name
        for name, values in zip(schema.names("number", "integer"), rows.numbers.T, strict=False)
        if not is_declared(name, roles)
        and (
            (mentions(name, _OUTCOMES) and not mentions(name, _KNOWN_BEFORE)) or _follows_clicks(values, rows)
        )
    ]
    if leaks:
        raise LeakError(
            f"{', '.join(map(repr, leaks))} probably followed from the clicks, and would give them away. "
            f"Leave that out with `columns.ignore={[*roles.ignore, *leaks]!r}`; "
            "declare what is known before the impressions with `columns.numeric`"
        )


def _follows_clicks(values: Array, rows: Rows) -> bool:
    """Whether a column restates the click rate, or is set only where there are clicks."""
    clicked = rows.labels > 0
    is_set = np.nan_to_num(values) != 0
    rate = rows.labels[clicked].astype(np.float64)
    restates = (np.isclose(values[clicked], scale * rate, _ROUNDING, 5e-5 * scale) for scale in (1, 100))
    rates_differ = len(np.unique(rate)) > 10 and rate.std() > 3 * _ROUNDING * rate.mean()
    if rates_differ and any(matches.mean() >= _NEARLY_ALL for matches in restates):
        return True
    if not is_set.any() or not clicked[is_set].all():
        return False
    # Large rows have clicks anyway, and a column may well be set on those alone: compare rows of like size.
    size = np.unique(np.log2(rows.weights).round(), return_inverse=True)[1]
    with_clicks = np.bincount(size, clicked) / np.bincount(size)
    return bool(np.log(with_clicks[size[is_set]]).sum() < np.log(_SIGNIFICANCE))

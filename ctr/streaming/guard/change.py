"""Tells a changed world from a broken feed: familiar traffic behaves as before, or the signal comes back."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from ctr._core.state import State, restore
from ctr.dataset.rows import FIELD, KEY, NUMBER, SLOT, Array, Batch, offsets_of
from ctr.features.bins import find_bins
from ctr.features.columns import ColumnsBlock
from ctr.members import Layout
from ctr.members.ftrl import FTRL
from ctr.streaming.guard.faults import Fault, Stretch

_SLOTS, _MOST_PAIRED, _COARSE_BINS = 1 << 17, 10, 4
_SETTINGS = replace(FTRL.defaults, inputs="raw", alpha=0.1, l1=0.5)
# A value has grown if it has this share of the rows, and this many times its share of all that were learned.
_LEAST_SHARE, _GROWTH = 0.01, 1.7
_SURE = 15.0  # a log likelihood ratio


class Shadow:
    """A linear model that starts from nothing and learns the withheld rows. Wrong labels teach it nothing.

    It is small, so a hold costs no second copy of the model, and it has no old effects to unlearn.
    """

    def __init__(self, state: State) -> None:
        self._learner = FTRL(_SETTINGS, Layout(_SLOTS))
        if state:
            restore(self._learner.state(), state)

    def learn(self, stretch: Stretch, rate: float) -> Array:
        """How much likelier it made each row's label than the click rate did, before it learned that row."""
        rows, self._learner.layout = stretch.rows, Layout(_SLOTS, base_logit=float(logit(rate)))
        values = _values(stretch)
        row, column = np.divmod(np.arange(values.size), max(values.shape[1], 1))
        key = values.ravel()
        if items := rows.items:
            row = np.append(row, np.repeat(np.arange(len(rows)), np.diff(items.offsets)))
            column, key = np.append(column, -1 - items.column), np.append(key, items.key)
        order, lengths = np.argsort(row, kind="stable"), np.bincount(row, minlength=len(rows))
        slot = ((key + column.astype(KEY) * KEY(0x85EBCA6B)) * KEY(0x9E3779B1) >> 15).astype(SLOT)[order]
        value = np.repeat(np.minimum(6 / np.sqrt(np.maximum(lengths, 1)), 1), lengths).astype(NUMBER)
        outcome = stretch.label.astype(NUMBER), stretch.weight.astype(NUMBER)
        logits = self._learner.learn(
            Batch(offsets_of(lengths), np.zeros(len(slot), FIELD), slot, value, *outcome)
        )
        return stretch.gain(logits, np.full(len(rows), logit(stretch.rate)))

    def state(self) -> State:
        return self._learner.state()


def _values(stretch: Stretch) -> Array:
    """Each row's keys and its numbers' bins; and if there are few, each pair of them, more coarsely."""
    keys, block = stretch.rows.keys[:, : stretch.buckets.keys], _columns_block(stretch)
    bins = find_bins(stretch.rows.numbers, block.edges) if block else keys[:, :0]
    coarse = np.concatenate([keys, bins * KEY(_COARSE_BINS) // (bins.max(axis=0) + KEY(1))], axis=1)
    left, right = np.triu_indices(coarse.shape[1] if coarse.shape[1] <= _MOST_PAIRED else 0, 1)
    return np.concatenate([keys, bins, coarse[:, left] * KEY(0x2545F491) + coarse[:, right]], axis=1)


def _columns_block(stretch: Stretch) -> ColumnsBlock | None:
    block = stretch.model.ensembles[0].encoder.blocks.get(ColumnsBlock.name)
    return block if isinstance(block, ColumnsBlock) else None


def grown_values(stretch: Stretch) -> dict[str, Array]:
    """For each column of ids, the rows whose value is new or has grown. The most changed column is first."""
    block, rows = _columns_block(stretch), stretch.rows
    if block is None:
        return {}
    counts = block.vocabulary.counts_of(block.ids(rows)).reshape(rows.keys.shape)
    usual, found = counts / max(block.rows_counted[1:].sum(), 1), {}
    for column in range(stretch.buckets.keys):
        _, index, sizes = np.unique(rows.keys[:, column], return_inverse=True, return_counts=True)
        share = sizes[index] / len(rows)
        has_grown = (share > _LEAST_SHARE) & (share > _GROWTH * usual[:, column])
        found[stretch.buckets.name(column)] = has_grown | (usual[:, column] == 0)
    expected = {each.column: each.unseen for each in stretch.model.summary.coverage}
    change = {name: grown.mean() - expected.get(name, 0) for name, grown in found.items()}
    return {name: found[name] for name in sorted(found, key=lambda name: -change[name]) if change[name] > 0.1}


def new_traffic(stretch: Stretch, fault: Fault) -> str | None:
    """A column whose new values account for the fault, since the rest of the rows are surely sound."""
    for name, grown in grown_values(stretch).items():
        if not grown.all():
            familiar = Stretch(
                stretch.model, stretch.usual, stretch.rows.where(~grown), stretch.logits[~grown]
            )
            if familiar.evidence(fault)[0].sum() < -_SURE:
                return name
    return None

"""Tell a real change from a broken feed: familiar traffic behaves as before, or a new signal appears."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from ctr._core.state import State, restore
from ctr.dataset.rows import FIELD, KEY, NUMBER, SLOT, Array, Batch, offsets_of
from ctr.features.bins import find_bins
from ctr.members import Layout
from ctr.members.ftrl import FTRL
from ctr.streaming.guard.columns import columns_block
from ctr.streaming.guard.faults import Fault, Stretch

_SHADOW_SLOTS = 1 << 17
_SHADOW_SETTINGS = replace(FTRL.defaults, inputs="raw", alpha=0.1, l1=0.5)
# With at most this many columns, the shadow model also takes each pair of them, with numbers in coarse bins.
_MOST_PAIRED_COLUMNS = 10
_COARSE_BINS = 4
# A value has grown if it has this share of the rows, and this many times its share of all that were learned.
_LEAST_SHARE = 0.01
_GROWTH = 1.7
_SURELY_SOUND = 15.0  # a log likelihood ratio against the fault


class ShadowModel:
    """A linear model that starts from nothing and learns the withheld rows. Wrong labels teach it nothing.

    It is small, so a hold costs no second copy of the model, and it has no old effects to unlearn.
    """

    def __init__(self, state: State) -> None:
        self._learner = FTRL(_SHADOW_SETTINGS, Layout(_SHADOW_SLOTS))
        if state:
            restore(self._learner.state(), state)

    def learn(self, stretch: Stretch, rate: float) -> Array:
        """Learn rows, with `rate` as the base rate, and return the gain on each from before it was learned.

        A row's gain is the log likelihood ratio of its label: this model against the rows' own click rate.
        """
        self._learner.layout = Layout(_SHADOW_SLOTS, base_logit=float(logit(rate)))
        logits = self._learner.learn(_hashed_tokens(stretch))
        return stretch.gain(logits, np.full(len(stretch), logit(stretch.rate)))

    def state(self) -> State:
        return self._learner.state()


def grown_values(stretch: Stretch) -> dict[str, Array]:
    """Return, for each id column that has changed much, which rows have a value that is new or has grown.

    The most changed column comes first.
    """
    block = columns_block(stretch.model)
    if block is None:
        return {}
    rows = stretch.rows
    counts = block.vocabulary.counts_of(block.ids(rows)).reshape(rows.keys.shape)
    usual_share = counts / block.rows_behind_counts
    grown = {}
    for column in range(stretch.buckets.id_columns):
        _, value_of_row, sizes = np.unique(rows.keys[:, column], return_inverse=True, return_counts=True)
        share = sizes[value_of_row] / len(rows)
        has_grown = (share > _LEAST_SHARE) & (share > _GROWTH * usual_share[:, column])
        grown[stretch.buckets.name(column)] = has_grown | (usual_share[:, column] == 0)
    usually_unseen = {coverage.column: coverage.unseen for coverage in stretch.model.summary.coverage}
    change = {name: is_grown.mean() - usually_unseen.get(name, 0) for name, is_grown in grown.items()}
    return {name: grown[name] for name in sorted(grown, key=lambda name: -change[name]) if change[name] > 0.1}


def column_of_new_traffic(stretch: Stretch, fault: Fault) -> str | None:
    """Return a column whose new values account for the fault, in that the other rows are surely sound."""
    for name, is_grown in grown_values(stretch).items():
        if not is_grown.all():
            rows = stretch.rows.where(~is_grown)
            familiar = Stretch(stretch.model, stretch.usual, rows, stretch.logits[~is_grown])
            if familiar.evidence(fault)[0].sum() < -_SURELY_SOUND:
                return name
    return None


def _hashed_tokens(stretch: Stretch) -> Batch:
    """Return the shadow model's input: a token for each cell and list item, hashed to one of its slots."""
    rows = stretch.rows
    keys = _cell_keys(stretch)
    row, column = np.divmod(np.arange(keys.size), max(keys.shape[1], 1))
    key = keys.ravel()
    if items := rows.items:
        row = np.append(row, np.repeat(np.arange(len(rows)), np.diff(items.offsets)))
        column = np.append(column, -1 - items.column)
        key = np.append(key, items.key)
    by_row = np.argsort(row, kind="stable")
    lengths = np.bincount(row, minlength=len(rows))
    # The top 17 bits of the hash are the slot.
    slot = ((key + column.astype(KEY) * KEY(0x85EBCA6B)) * KEY(0x9E3779B1) >> 15).astype(SLOT)[by_row]
    # A row of many tokens is scaled down, to a length of at most 6.
    value = np.repeat(np.minimum(6 / np.sqrt(np.maximum(lengths, 1)), 1), lengths).astype(NUMBER)
    label = stretch.label.astype(NUMBER)
    weight = stretch.weight.astype(NUMBER)
    return Batch(offsets_of(lengths), np.zeros(len(slot), FIELD), slot, value, label, weight)


def _cell_keys(stretch: Stretch) -> Array:
    """Return each row's ids and binned numbers, and if there are few, a key for each pair of them."""
    ids = stretch.rows.keys[:, : stretch.buckets.id_columns]
    block = columns_block(stretch.model)
    bins = find_bins(stretch.rows.numbers, block.edges) if block else ids[:, :0]
    coarse = np.concatenate([ids, bins * KEY(_COARSE_BINS) // (bins.max(axis=0) + KEY(1))], axis=1)
    paired_columns = coarse.shape[1] if coarse.shape[1] <= _MOST_PAIRED_COLUMNS else 0
    left, right = np.triu_indices(paired_columns, 1)
    return np.concatenate([ids, bins, coarse[:, left] * KEY(0x2545F491) + coarse[:, right]], axis=1)

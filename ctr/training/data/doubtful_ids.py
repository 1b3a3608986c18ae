"""Trains for ids that may or may not come again.

Without time, nothing tells the id of a request, which later rows never share, from a keyword, which they do.
So some of the ids are treated as groups, whose rows meet the id as new, and the others as ordinary ids.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr.dataset.order import spread_like, uniform
from ctr.dataset.rows import KEY, MISSING_KEY, Array, Rows
from ctr.readers.inference.groups import could_be_groups
from ctr.schema import Decision
from ctr.training.data.loading import Loaded

# With half, synthetic sessions did within 0.3% of naming them as the group, and keywords lost 0.1%.
_GROUPED_SHARE = 0.5
_MOST_REQUEST_ROWS = 100  # Nine rows in ten must have an id with no more rows than this.
_ENOUGH_SINGLES = 0.02  # If this share of the rows have an id of their own, the model already meets new ids.
_SALT = 0x1D5


def with_some_groups(loaded: Loaded) -> Loaded:
    """Make groups of some ids of the coarsest column that may hold requests or sessions, if there is one."""
    data = loaded.data
    schema = loaded.schema
    counts = {}
    share = len(data.sample) / data.size
    for position, name in enumerate(schema.names("category", "integer")):
        if not _are_small(_sizes(data.sample.keys[:, position]), share):
            continue
        # A sample of rows splits the ids, so draw whole ids.
        sizes = _sizes(np.concatenate(list(data.map(partial(_lowest_keys, position=position, share=share)))))
        has_singles = np.count_nonzero(sizes == 1) >= _ENOUGH_SINGLES * sizes.sum()
        if could_be_groups(sizes, len(data.sample)) and not has_singles:
            counts[name] = len(sizes)
    if not counts:
        return loaded
    name = min(counts, key=counts.__getitem__)
    data = data.reordered(
        partial(_partly_grouped, position=schema.key_names.index(name), ranks=data.sample.ranks)
    )
    evidence = "with no time, nothing shows whether its ids come again, so some rows meet them as new"
    return replace(loaded, data=data).with_decision(Decision("new ids", name, evidence, "`columns.group`"))


def _sizes(keys: Array) -> Array:
    return np.unique(keys[keys != MISSING_KEY], return_counts=True)[1]


def _are_small(sizes: Array, sampled_share: float) -> bool:
    """Return whether ids have no more rows than requests do, given their rows in a sample of the log."""
    # Each of the other rows of a row's id is in the sample only by chance.
    is_large = 1 + (sizes - 1) / sampled_share > _MOST_REQUEST_ROWS
    return bool(len(sizes) and sizes[is_large].sum() <= 0.1 * sizes.sum())


def _lowest_keys(rows: Rows, position: int, share: float) -> Array:
    keys = rows.keys[:, position]
    return keys[keys < share * 2.0**32]


def _partly_grouped(rows: Rows, position: int, ranks: Array) -> Rows:
    """The rows of a group share one rank, so that no hold-out splits it. Those are spread as `ranks` are."""
    keys = rows.keys[:, position]
    group = np.where(uniform(keys, _SALT) < _GROUPED_SHARE, keys, KEY(MISSING_KEY))
    group_rank = spread_like(ranks, uniform(group))
    return replace(rows, group=group, rank=np.where(group == MISSING_KEY, rows.ranks, group_rank))

"""Tells from a model's counts whether some rows are among those that it has learned from."""

from copy import deepcopy

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.features import Encoder, Mode
from ctr.features.ids import Ids, IdTable, too_few_unseen
from ctr.model.ensemble import Ensemble

_LEAST_EVIDENCE = 10
# One label hardly moves the rate of a commoner id, and its float32 sums are too coarse to compare.
_RARE_COUNT = 100
# A new row whose ids are all known is often a returning user's. In real logs, its label differs from the
# earlier one's only about half as often as that of a row with unseen ids.
_LEAST_DIFFERING = 0.4
_MOST_ECHOES = 4
_SURE = 3  # standard errors


def remember(encoder: Encoder, rows: Rows, weight: Array) -> None:
    """Add the rows' labels to the history of the ids that the model has."""
    for group, ids in encoder.ids(rows).items():
        encoder.tables[group].look_up(ids, Mode.COUNTED, rows.labels, weight, 0)


class Overlap:
    """Evidence of whether some rows are those that a model has learned from."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.recounted = ensemble, deepcopy(ensemble.encoder)
        self.recounted.forget_labels()
        self.novelty = {group: table.novelty() for group, table in ensemble.encoder.tables.items()}
        self.rows = self.clicks = self.unseen = 0
        self.expected_unseen = 0.0
        self.echoes = np.zeros((2, _MOST_ECHOES, 2, 2))
        """Rows with ids that the model saw once: by whether they have an unseen id too, by how many such ids
        they have, by the label of one of those sightings, and by their own."""

    def add(self, rows: Rows) -> None:
        rows = rows if rows.weights.all() else rows.take(np.flatnonzero(rows.weights))
        self.rows += len(rows)
        is_new, echoes, echo = np.zeros((3, len(rows)), int)
        for group, ids in self.recounted.ids(rows).items():
            table = self.ensemble.encoder.tables[group]
            novelty = self.novelty[group][_columns(ids, table)]
            counts, seen, clicks = table.look_up(ids, Mode.FROZEN, None, None, 0)[1].T
            row = np.repeat(np.arange(len(rows)), np.diff(ids.offsets))
            unseen, once = (counts == 0) & ~np.isnan(novelty), (counts <= 1) & (seen > 0)
            is_new[row[unseen]], echo[row[once]] = 1, 2 * clicks[once] > seen[once]
            echoes += np.bincount(row[once], minlength=len(rows))
            self.unseen += int(np.count_nonzero(unseen))
            self.expected_unseen += float(np.nansum(novelty))
        if rows.label is not None:
            self.clicks += int(np.count_nonzero(rows.label))
            cell = (is_new, np.minimum(echoes, _MOST_ECHOES) - 1, echo, rows.label.astype(int))
            np.add.at(self.echoes, tuple(each[echoes > 0] for each in cell), 1)
            remember(self.recounted, rows, self.ensemble.as_sampled(rows).weights)

    def is_contained(self) -> bool:
        """Whether all are training rows: they use up the history of some ids, and overdraw that of none."""
        surplus = self._surplus(_RARE_COUNT)
        used_up = np.count_nonzero(~surplus.any(axis=1))
        familiar = self.unseen <= self.expected_unseen / 100  # even a roomy table loses the odd id
        return bool(familiar and surplus.max(initial=0) <= 0 and used_up >= _LEAST_EVIDENCE)

    def is_large(self) -> bool:
        """Whether most are training rows, or nearly all the training rows are among them."""
        if too_few_unseen(self.unseen, self.expected_unseen):
            return True
        covered = self._surplus(2).min(axis=1) >= 0
        return bool(len(covered) >= 2 * _LEAST_EVIDENCE and covered.mean() > 0.98)

    def is_partial(self) -> bool:
        """Whether a few are training rows. Such a row has no unseen id, and the ids that the model saw once
        repeat its label; rows that are surely new show how often chance and real effects do that.
        """
        # The more such ids a row has, the less likely it is to be new without any unseen one.
        doubtful, new = self.echoes[0, ::-1].cumsum(axis=0), self.echoes[1].sum(axis=0)
        rows, others = doubtful.sum(axis=2), new.sum(axis=1) + 1
        least = _LEAST_DIFFERING * (new[[0, 1], [1, 0]] + 0.5) / others
        variance = (rows * (1 + _LEAST_DIFFERING * rows / others)) @ (least * (1 - least))
        return bool((doubtful[:, 0, 1] + doubtful[:, 1, 0] < rows @ least - _SURE * variance**0.5).any())

    def _surplus(self, most: int) -> Array:
        """For each id counted at most so often: these rows' clicks and non-clicks, less the model's."""
        parts = []
        for group, table in self.ensemble.encoder.tables.items():
            rare = (table.counts > 0) & (table.counts <= most)
            given, known = (each.outcomes(rare) for each in (self.recounted.tables[group], table))
            rounding = 1e-4 * known.sum(axis=1, keepdims=True)
            parts.append(np.where(abs(given - known) <= rounding, 0, given - known))
        return np.concatenate(parts)


def _columns(ids: Ids, table: IdTable) -> Array:
    return np.tile(np.arange(table.columns), len(ids.offsets) - 1) if ids.column is None else ids.column

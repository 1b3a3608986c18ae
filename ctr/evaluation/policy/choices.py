"""Scores every action for each logged row, and keeps only what the estimates need of a model's choice."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctr.dataset.rows import KEY, Array
from ctr.errors import DataError
from ctr.evaluation.policy.actions import Actions, action_keys
from ctr.model.model import Model
from ctr.readers.io.partitions import SideBySide
from ctr.readers.parts import Header
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.values.cells import CellTable

IMPORTANCE, LOGGED_REWARD, CHOSEN_REWARD = range(3)
"""The numbers that are kept for each row and model. `ctr.metrics.policy.Policy` explains them."""
_ROWS_AT_A_TIME = 16_384  # logged rows times actions, which bounds memory


class ChoiceReader:
    """Finds what each model would have chosen for the rows of one input.

    A model chooses the action with the highest probability, or any of several equal ones with equal chances.
    The first model is the reward model for all. `readers` are those of the models for the input's own rows.
    """

    def __init__(self, actions: Actions, models: Sequence[Model], readers: Sequence[RowReader]) -> None:
        self._actions = actions
        self._models = models
        header = readers[0].header
        self._action = header.position(actions.action, role="action column")
        self._propensity = header.position(actions.propensity, role="propensity column")
        # The actions' columns go before the input's, and hide those of the same names.
        names = (actions.action, *actions.attributes)
        hidden = {header.find(name, names) for name in names}
        visible = ("" if position in hidden else name for position, name in enumerate(header.names))
        joined = Header((*names, *visible))
        self._readers = [RowReader(each.schema, joined, labelled=False, has_totals=False) for each in readers]
        for reader, own in zip(self._readers, readers, strict=True):
            reader.orders = own.orders

    def read(self, reading: ColumnReader, bad_rows: Sequence[int]) -> Array:
        """Return an array of shape (rows, models, 3). Rows that are or prove to be bad get zeros."""
        table = reading.table
        propensity = reading.propensity(self._propensity)
        keys = action_keys(
            table, self._action, self._actions.action, [model.schema for model in self._models]
        )
        logged = self._actions.keys[:-1].searchsorted(keys)
        is_unknown = self._actions.keys[logged] != keys
        reading.refuse(is_unknown, self._action, "{} is not among the candidates", "label")
        good = np.setdiff1d(np.arange(len(table)), [*bad_rows, *(row.position for row in reading.faults)])

        choices = np.zeros((len(table), len(self._models), 3))
        step = max(_ROWS_AT_A_TIME // len(self._actions.keys), 1)
        for start in range(0, len(good), step):
            rows = good[start : start + step]
            probabilities = self._probabilities(table, rows)
            is_best = probabilities == probabilities.max(axis=2, keepdims=True)
            chances = is_best / is_best.sum(axis=2, keepdims=True)
            at_logged = np.arange(len(rows)), logged[rows]
            rewards = probabilities[0]
            for number, chance in enumerate(chances):
                choices[rows, number, IMPORTANCE] = chance[at_logged] / propensity[rows]
                choices[rows, number, LOGGED_REWARD] = rewards[at_logged]
                choices[rows, number, CHOSEN_REWARD] = (chance * rewards).sum(axis=1)
        return choices

    def _probabilities(self, table: CellTable, rows: Array) -> Array:
        """Return an array of shape (models, rows, actions). A row's actions are one slate, as in `rank`."""
        count = len(self._actions.keys)
        actions = self._actions.cells.take(np.tile(np.arange(count), len(rows)))
        table = SideBySide(actions, table.take(rows.repeat(count)))
        request = np.arange(1, len(rows) + 1, dtype=KEY).repeat(count)
        probabilities = []
        for model, reader in zip(self._models, self._readers, strict=True):
            parsed, faults = reader.convert(table)
            if faults:  # Each input was checked by itself, but they may differ in the order of day and month.
                raise DataError(f"a candidate does not fit this input: {faults[0].reason}")
            probabilities.append(model.predict_rows(replace(parsed, request=request)))
        return np.reshape(probabilities, (len(self._models), len(rows), count))

"""The actions that a model may choose among, each with the columns that go with it, such as an ad's price."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core import progress
from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError, SettingError, suggest
from ctr.readers import Data, Source, open_source
from ctr.readers.parts import BadRow, Header, InputPart
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.source import with_later_columns
from ctr.readers.values.cells import POINT, Cells, CellTable
from ctr.schema import Schema

MOST_ACTIONS = 10_000
"""Every row is scored once for each action."""


@dataclass(frozen=True)
class ActionColumns:
    """Some columns from one input, with a row of `cells` for each action."""

    names: tuple[str, ...]
    cells: Cells


@dataclass(frozen=True)
class Actions:
    """What off-policy evaluation needs to know besides the models.

    Attributes:
        action: The log's column of actions.
        propensity: Its column of the chances that they had.
        keys: The key of each action, ascending.
        columns: The cells that replace those of a logged row, to make it a row of another action. The first
            column of all is `action`.
    """

    action: str
    propensity: str
    keys: Array
    columns: tuple[ActionColumns, ...]

    @property
    def attributes(self) -> tuple[str, ...]:
        """The other columns that go with an action."""
        return tuple(name for group in self.columns for name in group.names)[1:]

    def name(self, index: int) -> str:
        """Return an action as it was written."""
        return self.columns[0].cells.take(np.array([index])).texts()[0]


def find_actions(
    log: Source,
    schemas: Sequence[Schema],
    action: str,
    propensity: str,
    candidates: Data | None,
    threads: int,
) -> Actions:
    """Return the actions of the table of `candidates`, or else those of the log.

    A feature goes with the action if that table has it, or if the log never gives one action two values of
    it. Left as it was logged, such a feature would tell the model which action the log had chosen.
    """
    features = list(dict.fromkeys(name for schema in schemas for name in schema.feature_names))
    action = next((name for name in features if name.casefold() == action.strip().casefold()), action)
    others = [name for name in features if name != action]
    for name in others:
        if name.casefold() == propensity.strip().casefold():
            raise SettingError(
                f"the model reads {name!r} as a feature, which an action that was not shown lacks. "
                "Train it with `columns.propensity`"
            )
    if candidates is None:
        if log.has_pipe:
            raise SettingError("a pipe cannot be read twice to find its actions; give `candidates`")
        found = _Catalogue.of(log, schemas, action, others, threads)
        keys = found.keys
        columns = [found.columns(keys, [action, *found.attributes])]
    else:
        source = open_source(candidates)
        header = source.first_header(schemas[0], features)
        given = [name for name in others if header.find(name, features) is not None]
        found = _Catalogue.of(source, schemas, action, given, threads)
        if clashing := [name for name in given if name not in found.fixed]:
            raise DataError(
                f"{source.parts[0].name}: an action is listed twice, with two values of {clashing[0]!r}"
            )
        keys = found.keys
        columns = [found.columns(keys, [action, *given])]
        if not log.has_pipe:
            logged = _Catalogue.of(
                log, schemas, action, [name for name in others if name not in given], threads
            )
            columns += [logged.columns(keys, logged.attributes)] if logged.attributes else []
    actions = Actions(action, propensity, keys, tuple(columns))
    for schema in schemas:
        if not {action, *actions.attributes}.intersection(schema.feature_names):
            hint = suggest(action, schema.feature_names)
            raise SettingError(f"a model that does not read {action!r} cannot choose it; {hint}")
    return actions


class _Catalogue:
    """Collects an input's distinct actions, and finds the columns that never vary within an action.

    Attributes:
        fixed: Those columns, so far.
    """

    def __init__(self, action: str, others: Sequence[str]) -> None:
        self.action = action
        self.fixed = list(others)
        self._decimal = POINT
        # For each action's key, the key and the text of each column in its first row.
        self._first_keys: dict[int, dict[str, int]] = {}
        self._first_texts: dict[int, dict[str, str]] = {}

    @staticmethod
    def of(
        source: Source, schemas: Sequence[Schema], action: str, others: Sequence[str], threads: int
    ) -> "_Catalogue":
        catalogue = _Catalogue(action, others)
        with progress.step("Finding the actions", source.size) as advance:
            for positions, table in _tables(source, schemas, [action, *others], threads, advance):
                catalogue.add(positions, table)
        if not len(catalogue.keys):
            raise DataError(f"{source.parts[0].name}: there are no rows")
        return catalogue

    @property
    def keys(self) -> Array:
        return np.array(sorted(self._first_keys), np.uint32)

    @property
    def attributes(self) -> list[str]:
        """The fixed columns that differ between actions."""
        return [name for name in self.fixed if len({keys[name] for keys in self._first_keys.values()}) > 1]

    def add(self, positions: dict[str, int], table: CellTable) -> None:
        """Take in some rows, in which the columns are at these `positions`."""
        names = [self.action, *self.fixed]
        keys = table.keys(np.array([positions[name] for name in names]))
        actions, first_rows, action_of_row = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        new_rows = first_rows[~np.isin(actions, self.keys)]
        if len(self._first_keys) + len(new_rows) > MOST_ACTIONS:
            raise DataError(f"{self.action!r} has over {MOST_ACTIONS:,} values, the limit for actions")
        if len(new_rows):
            new_cells = [table.column(positions[name]).take(new_rows) for name in names]
            self._decimal = new_cells[0].decimal
            for row_keys, *texts in zip(keys[new_rows].tolist(), *map(Cells.texts, new_cells), strict=True):
                self._first_keys[row_keys[0]] = dict(zip(names, row_keys, strict=True))
                self._first_texts[row_keys[0]] = dict(zip(names, texts, strict=True))
        expected = np.array([[self._first_keys[key][name] for name in names] for key in actions.tolist()])
        is_fixed = (keys == expected[action_of_row]).all(axis=0)
        self.fixed = [name for name, stays in zip(self.fixed, is_fixed[1:], strict=True) if stays]

    def columns(self, keys: Array, names: Sequence[str]) -> ActionColumns:
        """Return these columns for the actions of these `keys`. An action that was not seen has no values."""
        texts = [self._first_texts.get(key, {}).get(name, "") for key in keys.tolist() for name in names]
        return ActionColumns(tuple(names), Cells.of(texts, len(names), self._decimal))


_Table = tuple[dict[str, int], CellTable]  # the position of each column that is wanted, and some rows


def _tables(
    source: Source, schemas: Sequence[Schema], names: list[str], threads: int, advance: progress.Advance
) -> Iterator[_Table]:
    """Yield the cells of a source. The first of `names` is the action, which must not be empty."""

    def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[_Table, list[BadRow]]]]:
        header = with_later_columns(part, part.header(schemas[0]), names, schemas)
        positions = {names[0]: header.position(names[0], role="action column")}
        positions |= {name: header.position(name, names) for name in names[1:]}

        def convert(table: CellTable) -> tuple[_Table, list[BadRow]]:
            reading = ColumnReader(table, header)
            if schemas[0].impressions:
                counts = map(header.find, (schemas[0].label, schemas[0].impressions))
                reading.note_totals([position for position in counts if position is not None])
            is_empty = table.keys(np.array([positions[names[0]]]))[:, 0] == MISSING_KEY
            reading.refuse(is_empty, positions[names[0]], "the action is empty")
            return (positions, table), reading.faults

        return header, convert

    quiet = Source(source.parts, source.options, quiet=True)  # scoring reports any rows that are skipped
    has_totals = bool(schemas[0].impressions)
    return quiet.converted(
        prepare, lambda rows, kept: (rows[0], rows[1].take(kept)), threads, advance, has_totals
    )

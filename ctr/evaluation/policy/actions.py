"""The actions that a model may choose among, each with the columns that go with it, such as an ad's price."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ctr._core import progress
from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError, SettingError, suggest
from ctr.evaluation.policy.attributes import ROWS_AN_ACTION, attributes_among, sampling_weights
from ctr.readers import Source
from ctr.readers.parts import BadRow, Header, InputPart
from ctr.readers.rows.column_reader import ColumnReader
from ctr.readers.rows.row_reader import RowReader
from ctr.readers.source import top_rows, with_later_columns
from ctr.readers.values.cells import FRACTION, GROUPED, WHOLE, Cells, CellTable
from ctr.schema import Schema

MOST_ACTIONS = 10_000
"""Every row is scored once for each action."""


@dataclass(frozen=True)
class Actions:
    """What off-policy evaluation needs to know besides the models.

    Attributes:
        action: The log's column of actions.
        propensity: Its column of the chances that they had.
        attributes: The other columns that belong to the action.
        keys: The key of each action, ascending.
        cells: A row for each action: the action itself, and then its `attributes`.
    """

    action: str
    propensity: str
    attributes: tuple[str, ...]
    keys: Array
    cells: Cells


def find_actions(
    log: Source,
    schemas: Sequence[Schema],
    action: str,
    propensity: str,
    candidates: Source | None,
    threads: int,
) -> Actions:
    """Return the actions of the table of `candidates`, or else those of the log.

    A feature belongs to the action if that table has it, or if the log shows so. From the log, each action
    takes its commonest value.
    """
    features = list(dict.fromkeys(name for schema in schemas for name in schema.feature_names))
    in_any_case = {name.casefold(): name for name in features}
    if name := in_any_case.get(propensity.strip().casefold()):
        raise SettingError(
            f"the model reads {name!r} as a feature, which an action that was not shown lacks. "
            "Train it with `columns.propensity`"
        )
    action = in_any_case.get(action.strip().casefold(), action)
    others = [name for name in features if name != action]
    if candidates is None:
        if log.has_pipe:
            raise SettingError("a pipe cannot be read twice to find its actions; give `candidates`")
        table = _logged_actions(log, schemas, [action, *others], propensity, threads)
    else:
        table = _listed_actions(candidates, schemas, action, others)
        if not log.has_pipe:
            unlisted = [name for name in others if name not in table]
            logged = _logged_actions(log, schemas, [action, *unlisted], propensity, threads)
            table = table.join(logged.drop(columns=action)).fillna("")
    for schema in schemas:
        if table.columns.intersection(schema.feature_names).empty:
            hint = suggest(action, schema.feature_names)
            raise SettingError(f"a model that does not read {action!r} cannot choose it; {hint}")
    cells = Cells.of(table.to_numpy().ravel().tolist(), len(table.columns))
    return Actions(action, propensity, tuple(table.columns[1:]), table.index.to_numpy(np.uint32), cells)


def plain_texts(cells: Cells, name: str, schemas: Sequence[Schema]) -> list[str]:
    """Return a column's cells as text. If models read it as numbers, 6,50 and 6.5 get the same spelling."""
    texts = cells.texts()
    if any(name in schema.names("number", "integer") for schema in schemas):
        parsed = cells.numbers()
        for row, (form, number) in enumerate(zip(parsed.form.flat, parsed.double.flat, strict=True)):
            # Other whole numbers stay as they are, so that long ids keep their digits.
            if form in (FRACTION, GROUPED) or (form == WHOLE and "," in texts[row]):
                texts[row] = str(number)
    return texts


def action_keys(table: CellTable, position: int, name: str, schemas: Sequence[Schema]) -> Array:
    """Return the key of each row's action."""
    return Cells.of(plain_texts(table.column(position), name, schemas)).keys()[:, 0]


def _listed_actions(
    source: Source, schemas: Sequence[Schema], action: str, others: Sequence[str]
) -> pd.DataFrame:
    """Return a table of candidates as text, by the actions' keys."""
    name = source.parts[0].name
    header = source.first_header(schemas[0], others)
    positions = {column: header.find(column, others) for column in (action, *others)}
    given = [column for column in others if positions[column] is not None]
    sample = _sample(source, schemas, [action, *given], None, threads=1)
    used = {header.names[position] for position in positions.values() if position is not None}
    if unused := [column for column in header.stored.names if column not in used and not header.fields]:
        logging.getLogger("ctr").warning(f"{name}: no model reads {', '.join(map(repr, unused[:12]))}.")
    table = sample.cells.set_axis(sample.action).drop_duplicates()
    if table.index.has_duplicates:
        repeated = table[action][table.index.duplicated()].iloc[0]
        raise DataError(f"{name}: the action {repeated!r} is listed twice, with different values")
    return table.sort_index()


def _logged_actions(
    log: Source, schemas: Sequence[Schema], names: list[str], propensity: str, threads: int
) -> pd.DataFrame:
    """Return the log's actions as text, by their keys, with the other `names` that belong to them."""
    sample = _sample(log, schemas, names, propensity, threads)
    weight = sampling_weights(sample.action, sample.propensity, sample.priority)
    kept = [names[0], *attributes_among(names[1:], sample.cells, sample.action, weight)]
    return sample.cells[kept].groupby(sample.action).agg(lambda texts: texts.mode().iloc[0])


class _SampledRows(NamedTuple):
    """Some rows: their cells as text, their actions' keys, and what `sampling_weights` takes."""

    cells: pd.DataFrame
    action: Array
    propensity: Array
    priority: Array

    def take(self, rows: Array) -> "_SampledRows":
        return _SampledRows(
            self.cells.iloc[rows], self.action[rows], self.propensity[rows], self.priority[rows]
        )

    def joined(self, other: "_SampledRows") -> "_SampledRows":
        """Return the rows of both that have the lowest priorities within their actions."""
        arrays = map(np.append, self[1:], other[1:])
        both = _SampledRows(pd.concat([self.cells, other.cells]), *arrays)
        place = pd.Series(both.priority).groupby(both.action).rank(method="first")
        return both.take(np.flatnonzero(place <= ROWS_AN_ACTION))


def _sample(
    source: Source, schemas: Sequence[Schema], names: list[str], propensity: str | None, threads: int
) -> _SampledRows:
    """Sample the good rows of each action, which is the first of the columns `names`."""

    def prepare(part: InputPart) -> tuple[Header, Callable[[CellTable], tuple[_SampledRows, list[BadRow]]]]:
        needed = [*names, propensity] if propensity else names
        header = with_later_columns(part, part.header(schemas[0]), needed, schemas)
        positions = [header.position(names[0], role="action column")]
        positions += [header.position(name, names) for name in names[1:]]
        chances = header.position(propensity, role="propensity column") if propensity else None
        readers = [RowReader(schema.restricted_to(names), header, labelled=False) for schema in schemas]
        for reader in readers:
            reader.settle_date_order(source.options.date_order, lambda: top_rows(part, header))

        def convert(table: CellTable) -> tuple[_SampledRows, list[BadRow]]:
            faults = [fault for reader in readers for fault in reader.convert(table)[1]]
            reading = ColumnReader(table, header)
            keys = action_keys(table, positions[0], names[0], schemas)
            reading.refuse(keys == MISSING_KEY, positions[0], "the action is empty", "label")
            chance = np.ones(len(table)) if chances is None else reading.propensity(chances)
            columns = zip(names, map(table.column, positions), strict=True)
            texts = pd.DataFrame(
                {name: plain_texts(cells, name, schemas) for name, cells in columns}, dtype=object
            )
            return _SampledRows(texts, keys, chance, priority=chance), faults + reading.faults

        return header, convert

    random = np.random.default_rng(0)
    sample = None
    quiet = Source(source.parts, source.options, quiet=True)  # scoring reports any rows that are skipped
    with progress.step("Finding the actions", source.size) as advance:
        has_totals = bool(schemas[0].impressions)
        for rows in quiet.converted(prepare, _SampledRows.take, threads, advance, has_totals):
            rows = rows._replace(priority=rows.priority * random.random(len(rows.action)))
            sample = rows.joined(rows.take(np.arange(0)) if sample is None else sample)
            if len(np.unique(sample.action)) > MOST_ACTIONS:
                raise DataError(f"{names[0]!r} has over {MOST_ACTIONS:,} values, the limit for actions")
    if sample is None:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return sample

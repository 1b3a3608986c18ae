"""Infers the kind of each column from its values. In doubt, the reading that keeps more wins."""

import logging
import re
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import SettingError
from ctr.readers.inference.address_kinds import address_parts
from ctr.readers.inference.amount_kinds import (
    FEW_VALUES,
    MOST_MARKERS,
    are_markers,
    are_versions,
    is_marker,
    may_be_quantities,
    quantity_column,
)
from ctr.readers.inference.clocks import find_clock
from ctr.readers.inference.compound_kinds import (
    MOSTLY,
    compound_column,
    has_fractions,
    list_column,
    text_column,
    vector_column,
)
from ctr.readers.inference.integers import is_counter, is_quantity, size_matters
from ctr.readers.inference.names import Hint, is_pandas_index
from ctr.readers.inference.sample import CellSample, is_native
from ctr.readers.parts import quoted
from ctr.readers.values.cells import AMBIGUOUS, CODE, COMMA, EMPTY, FRACTION, GROUPED, TEXT, TRUTH, Cells
from ctr.readers.values.times import read_times
from ctr.readers.values.vectors import read_number_lists
from ctr.schema import Column, Decision, Kind, Part

_FEWEST_ROWS_FOR_IDS = 200  # In fewer rows, no column is taken for a row id.
_MOST_REPEATED = 0.01  # the share of rows whose row id may come twice, as retries cause
# Beyond this a float loses digits, so a larger number is written in full only as an id.
_LARGEST_AMOUNT = 2.0**53
_NUMERIC_BATCH = 32  # how many columns of numbers are parsed together
_LOOKS_LIKE_TIME = re.compile(
    r"\d\d?[-/.:]\d|\d{8}[T ]|\d[A-Z][A-Za-z]{2}\d{4}|\d[-/ ,]+[A-Za-z]{3}|[A-Za-z]{3}\.? \d"
)

_SEVERAL_VALUES = "cells that hold several values"
_NEVER_RECURS = "no value recurs"
# The options that a user who disagrees with each kind is likeliest to want.
_OVERRIDES: dict[Kind, str] = {
    "category": "`columns.numeric` or `columns.text`",
    "integer": "`columns.categorical` or `columns.numeric`",
    "ignore": "`columns.categorical` or `columns.numeric`",
}

_log = logging.getLogger("ctr")


class InferredColumn(NamedTuple):
    """A column, and the evidence for its kind. That is empty if the user has declared the kind."""

    column: Column
    evidence: str = ""

    @property
    def decision(self) -> Decision:
        column = self.column
        return Decision(
            column.kind, column.name, self.evidence, _OVERRIDES.get(column.kind, "`columns.categorical`")
        )


@dataclass(frozen=True)
class KindInference:
    """Infers the kind and the spelling of the columns of a sample."""

    sample: CellSample
    labels: Array
    """A label for each row of the sample; NaN where it is unknown."""
    decimal: Literal[".", ","] | None
    """The decimal mark that the user gave, if any."""
    has_counts: bool
    """Whether a row stands for many impressions, so that an id may well have just one row."""

    def columns(
        self, positions: list[int], declared: dict[str, Kind], time: str | None
    ) -> list[InferredColumn]:
        """Return the columns at these positions, given the kinds and the `time` that the user declared."""
        names = self.sample.header.names
        columns = {}
        numeric = []
        for position in positions:
            name = names[position]
            kind = declared.get(name)
            if name == time:
                columns[position] = InferredColumn(self._declared_time(position, name, kind))
            elif kind:
                columns[position] = InferredColumn(self._declared_column(position, name, kind))
            elif inferred := self._infer_from_text(position, name):
                columns[position] = inferred
            else:
                numeric.append(position)
        for first in range(0, len(numeric), _NUMERIC_BATCH):
            batch = numeric[first : first + _NUMERIC_BATCH]
            for position, values, form in zip(batch, *self.sample.numbers(batch), strict=True):
                columns[position] = self._infer_from_numbers(position, names[position], values, form)
        return [columns[position] for position in positions]

    def _declared_time(self, position: int, name: str, kind: Kind | None) -> Column:
        if kind not in (None, "ignore"):
            raise SettingError(f"column {name!r} is given to `columns.time`, so it cannot also be a {kind}")
        values = self.sample.values(position)
        clock = find_clock(name, values)[0] if np.isfinite(values).any() else "calendar"
        return Column(name, kind or "time", clock=clock)

    def _declared_column(self, position: int, name: str, kind: Kind) -> Column:
        """Infer how the cells of a column are written, when the user has given its kind."""
        sample = self.sample
        if kind == "vector":
            for table, positions in sample.tables:
                lists = read_number_lists(table, positions[position])
                if len(lists.values):
                    return vector_column(name, lists)
            return Column(name, kind)
        if kind == "list":
            return list_column(name, sample.examples(position).texts(), declared=True) or Column(name, kind)
        if kind not in ("category", "number"):
            return Column(name, kind)
        if kind == "category":
            cells = sample.examples(position)
            if len(cells) and _is_time(name, cells):
                return Column(name, kind, clock="calendar", spelling="date")
        texts = self._non_numbers(position)
        quantity = quantity_column(name, texts, self._decimal_mark(position)) if texts else None
        if kind == "category":
            if quantity and quantity.spelling in ("duration", "interval"):
                return Column(name, kind, spelling=quantity.spelling)
            return Column(name, kind)
        if quantity:
            return replace(quantity, kind=kind, markers=tuple(sorted(filter(is_marker, texts))))
        # In a column that is declared to be numbers, a sign such as ? marks a missing value, but a word is a
        # mistake.
        signs = sorted(text for text in texts if not re.search(r"\w", text))
        return Column(name, kind, markers=tuple(signs[:MOST_MARKERS]))

    def _infer_from_text(self, position: int, name: str) -> InferredColumn | None:
        """Infer a column from the text of some cells. Return None if it is mostly plain numbers."""
        table, positions = self.sample.tables[0]
        if table.number_lists(positions[position]):
            lists = read_number_lists(table, positions[position])
            if has_fractions(lists):
                return InferredColumn(vector_column(name, lists), _SEVERAL_VALUES)
        cells = self.sample.examples(position)
        if is_native(cells).any():
            column = compound_column(name, cells.texts())
            return InferredColumn(column, _SEVERAL_VALUES) if column else None

        form = cells.numbers().form[:, 0]
        are_plain_numbers = (form <= CODE).all()
        if are_plain_numbers and not (form == FRACTION).any():
            return None
        texts = cells.texts()
        if np.isin(form, (GROUPED, AMBIGUOUS)).any() and not (form == TEXT).any():
            # 101,102,103 may be a list. It is numbers if some cell has a shorter first group, as 1,102 has,
            # or a mark other than a comma.
            if any(re.search(r"^\s*-?\d\d?,|[.\xa0\u202f]", text) for text in texts):
                return None
        elif not are_plain_numbers and _is_time(name, cells):
            return InferredColumn(Column(name, "time", clock="calendar"), "written as dates")
        if are_versions(name, set(map(str.strip, texts))):
            return InferredColumn(Column(name, "integer", spelling="version"), "written as versions")
        if are_plain_numbers:
            return None
        if parts := address_parts(self.sample, position, texts):
            return self._addresses(position, name, texts, parts)

        non_numbers = set(map(str.strip, compress(texts, np.isin(form, (TEXT, TRUTH)).tolist())))
        if non_numbers and are_markers(non_numbers) and len(set(texts)) > FEW_VALUES:
            return None
        has_decorated_digits = any(re.search(r"\d\W|\W\d|\d[a-zA-Z]", text) for text in non_numbers)
        if has_decorated_digits and may_be_quantities(name, non_numbers):
            column = quantity_column(name, self._non_numbers(position), self._decimal_mark(position))
            if column:
                return InferredColumn(column, "numbers that are all written in one way")
        if column := compound_column(name, texts):
            return InferredColumn(column, _SEVERAL_VALUES)
        if (form < TRUTH).mean() >= MOSTLY:
            return None
        return self._words_or_ids(position, name, texts)

    def _addresses(
        self, position: int, name: str, texts: list[str], parts: tuple[Part, ...]
    ) -> InferredColumn:
        """Return a column that is read as these parts, and as any other text if that is of use."""
        column = replace(self._words_or_ids(position, name, texts).column, parts=parts)
        if column.kind == "ignore":
            return InferredColumn(column.without_own_ids(), "addresses that recur only in part")
        return InferredColumn(column, "addresses that share parts")

    def _words_or_ids(self, position: int, name: str, texts: list[str]) -> InferredColumn:
        joined = "".join(texts)
        if not (joined.isascii() and joined.isalnum()):
            _, counts = np.unique(self.sample.keys(position), return_counts=True)
            if column := text_column(name, texts, np.count_nonzero(counts == 1) / counts.sum()):
                # With counts, a phrase is also what tells one row of the export from another.
                column = replace(column, kind="category", has_words=True) if self.has_counts else column
                return InferredColumn(column, "phrases whose words recur")
        return self._category_or_row_id(position, name, "text")

    def _infer_from_numbers(self, position: int, name: str, values: Array, form: Array) -> InferredColumn:
        """Infer a column that is mostly plain numbers, from the value and the form of every cell."""
        form_counts = np.bincount(form, minlength=TEXT + 1)
        filled = len(form) - form_counts[EMPTY]
        text_cells = form_counts[TEXT] + form_counts[TRUTH]
        if is_pandas_index(name) and not form_counts[FRACTION]:
            return InferredColumn(Column(name, "ignore"), "the index of a pandas frame")
        if not filled:
            return InferredColumn(Column(name, "integer"), "empty")
        finite = values[np.isfinite(values)]
        clock, may_be_times = find_clock(name, finite)
        may_be_times = may_be_times and text_cells <= 0.01 * filled
        if may_be_times and Hint.TIME.is_in(name) and not Hint.ID.ends(name):
            return InferredColumn(Column(name, "time", clock=clock), "digits that fit a clock, and the name")

        texts = self._non_numbers(position) if text_cells else set()
        if text_cells > (1 - MOSTLY) * filled and not are_markers(texts):
            return self._category_or_row_id(position, name, "text")
        if (finite != np.floor(finite)).any() or form_counts[AMBIGUOUS]:
            inferred = InferredColumn(Column(name, "number"), "fractions")
        elif form_counts[CODE] > 0.01 * filled or np.mean(np.abs(finite) >= _LARGEST_AMOUNT) > 0.1:
            inferred = self._category_or_row_id(position, name, "too long for amounts, or zero-padded")
        else:
            inferred = self._infer_from_whole_numbers(position, name, values)
        if may_be_times:
            _log.warning(
                f"Column {name!r} is not read as times, though its digits would fit. Only a name can tell "
                "them from other numbers: rename it, or give it to `columns.time`."
            )
        if not text_cells or inferred.column.kind not in ("number", "integer"):
            return inferred
        if inferred.column.kind == "number" and are_markers(texts):
            inferred = inferred._replace(column=Column(name, "number", markers=tuple(sorted(texts))))
            read_as = "a missing value"
        else:
            inferred = InferredColumn(Column(name, "integer"), "numbers with some text")
            read_as = "a category with no number"
        _log.warning(
            f"Column {name!r} holds numbers, and text such as {quoted(min(texts))} "
            f"in {text_cells:,} of {len(form):,} rows. The text is read as {read_as}."
        )
        return inferred

    def _infer_from_whole_numbers(self, position: int, name: str, values: Array) -> InferredColumn:
        if self._never_recurs(position, name):
            if is_counter(values):
                return InferredColumn(Column(name, "ignore"), "numbers the rows")
            # Row ids that are given out in turn may rise with the click rate, as a clock would.
            is_in_turn = (np.diff(values) > 0).mean() > MOSTLY
            if Hint.ID.ends(name) and (is_in_turn or not size_matters(values, self.labels)):
                return InferredColumn(Column(name, "ignore"), f"named as ids, and {_NEVER_RECURS}")
        if is_quantity(values, self.labels):
            return InferredColumn(Column(name, "number"), "whole numbers whose click rate changes smoothly")
        return InferredColumn(Column(name, "integer"), "may be ids or amounts, so used as both")

    def _category_or_row_id(self, position: int, name: str, evidence: str) -> InferredColumn:
        """Return a column of ids as a category, or as ignored if no id occurs twice."""
        if self._never_recurs(position, name):
            return InferredColumn(Column(name, "ignore"), _NEVER_RECURS)
        return InferredColumn(Column(name, "category"), evidence)

    def _never_recurs(self, position: int, name: str) -> bool:
        """Return whether every row has a value of its own. With counts, such a row is many impressions."""
        first_keys = next(self.sample.cells(position)).keys()
        is_repetitive = len(first_keys) >= _FEWEST_ROWS_FOR_IDS and 2 * len(np.unique(first_keys)) < len(
            first_keys
        )
        if self.has_counts or is_repetitive:  # a quick test that spares most columns the rest
            return False
        keys = self.sample.keys(position)
        if len(keys) < _FEWEST_ROWS_FOR_IDS or (keys == MISSING_KEY).any():
            return False
        repeats = int(np.count_nonzero(np.diff(np.sort(keys)) == 0))
        by_chance = 3 * len(keys) ** 2 / 2**33  # a bound on the collisions of distinct values' 32-bit hashes
        share = self.sample.share
        if share is not None:  # A sample shows a repeat only if it holds both rows.
            return repeats <= by_chance + _MOST_REPEATED * share * len(keys)
        # The rest of the data is unknown, and may list the same users again.
        if Hint.LASTING_ID.is_in(name):
            return False
        return repeats <= (_MOST_REPEATED * len(keys) if Hint.ID.ends(name) else by_chance + 5)

    def _non_numbers(self, position: int) -> set[str]:
        """Return the distinct cells of a column that are neither numbers nor missing, in the whole sample."""
        _, forms = self.sample.numbers([position])
        return set(self.sample.texts(position, np.isin(forms[0], (TEXT, TRUTH))))

    def _decimal_mark(self, position: int) -> Literal[".", ","] | None:
        """Return the user's decimal mark, or else a comma if the file was found to use that."""
        if self.decimal:
            return self.decimal
        return "," if next(self.sample.cells(position)).decimal == COMMA else None


def _is_time(name: str, cells: Cells) -> bool:
    """Return whether most of the first cells are times written as text."""
    first_cells = cells.take(np.arange(min(len(cells), 50)))
    texts = first_cells.texts()
    if sum(bool(_LOOKS_LIKE_TIME.search(text)) for text in texts) < MOSTLY * len(texts):
        return False
    times = read_times(first_cells)
    is_time = (np.isfinite(times.dmy) | np.isfinite(times.mdy)) & (first_cells.numbers().form[:, 0] == TEXT)
    # 10.2.11 is more often a version than a date.
    like_versions = all(re.fullmatch(r"\s*\d+\.\d+\.\d\d?\s*", text) for text in texts)
    return is_time.mean() >= MOSTLY and (not like_versions or Hint.TIME.is_in(name))

"""Infers the kind of each column from its values and its name. docs/data.md gives the rules in short."""

import logging
import re
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import SettingError
from ctr.readers.inference.amount_kinds import (
    FEW_VALUES,
    MOST_MARKERS,
    are_markers,
    are_versions,
    is_marker,
    may_be_quantities,
    quantity_column,
)
from ctr.readers.inference.compound_kinds import (
    MOSTLY,
    compound_column,
    has_fractions,
    list_column,
    text_column,
    vector_column,
)
from ctr.readers.inference.first_rows import FirstRows, is_native
from ctr.readers.inference.groups import LONG_LIVED_WORDS, SHORT_LIVED_WORDS
from ctr.readers.inference.integers import is_quantity
from ctr.readers.inference.names import mentions, named_as_id, named_as_time, words
from ctr.readers.parts import quoted
from ctr.readers.values.cells import AMBIGUOUS, CODE, COMMA, EMPTY, FRACTION, GROUPED, TEXT, TRUTH, Cells
from ctr.readers.values.times import find_clock, read_times
from ctr.readers.values.vectors import read_number_lists
from ctr.schema import Column, Kind

_FEWEST_ROWS_FOR_IDS = 200  # In fewer rows, no column is taken for a row id.
_NUMERIC_BATCH = 32  # how many columns of numbers are parsed together
_PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
# If a column's name has only these words, it is ignored as a row id without a warning.
_ROW_ID_WORDS = (
    rf"id|uid|uuid|guid|idx|index|key|no|nr|number|row(id)?|record|event|log|bid(id)?|{SHORT_LIVED_WORDS}"
)
_LOOKS_LIKE_TIME = re.compile(
    r"\d\d?[-/.:]\d|\d{8}[T ]|\d[A-Z][A-Za-z]{2}\d{4}|\d[-/ ,]+[A-Za-z]{3}|[A-Za-z]{3}\.? \d"
)

_log = logging.getLogger("ctr")


@dataclass(frozen=True)
class KindInference:
    """Infers the kind and the spelling of the columns of a sample."""

    sample: FirstRows
    labels: Array
    """A label for each row of the sample; NaN where it is unknown."""
    decimal: Literal[".", ","] | None
    """The decimal mark that the user gave, if any."""
    has_counts: bool
    """Whether a row stands for many impressions, so that an id may well have just one row."""

    def columns(self, positions: list[int], declared: dict[str, Kind], time: str | None) -> list[Column]:
        """Return the columns at these positions, given the kinds and the `time` that the user declared."""
        names = self.sample.header.names
        columns = {}
        numeric = []
        for position in positions:
            name = names[position]
            kind = declared.get(name)
            if name == time:
                columns[position] = self._declared_time(position, name, kind)
            elif kind:
                columns[position] = self._declared_column(position, name, kind)
            elif column := self._infer_from_text(position, name):
                columns[position] = column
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

    def _infer_from_text(self, position: int, name: str) -> Column | None:
        """Infer a column from the text of some cells. Return None if it is mostly plain numbers."""
        table, positions = self.sample.tables[0]
        if table.number_lists(positions[position]):
            lists = read_number_lists(table, positions[position])
            if has_fractions(lists):
                return vector_column(name, lists)
        cells = self.sample.examples(position)
        if is_native(cells).any():
            return compound_column(name, cells.texts())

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
            return Column(name, "time", clock="calendar")
        if are_versions(name, set(map(str.strip, texts))):
            return Column(name, "integer", spelling="version")
        if are_plain_numbers:
            return None

        non_numbers = set(map(str.strip, compress(texts, np.isin(form, (TEXT, TRUTH)).tolist())))
        if non_numbers and are_markers(non_numbers) and len(set(texts)) > FEW_VALUES:
            return None
        has_decorated_digits = any(re.search(r"\d\W|\W\d|\d[a-zA-Z]", text) for text in non_numbers)
        if has_decorated_digits and may_be_quantities(name, non_numbers):
            column = quantity_column(name, self._non_numbers(position), self._decimal_mark(position))
            if column:
                return column
        if column := compound_column(name, texts):
            return column
        if (form < TRUTH).mean() >= MOSTLY:
            return None

        joined = "".join(texts)
        if not (joined.isascii() and joined.isalnum()):
            _, counts = np.unique(self.sample.keys(position), return_counts=True)
            if column := text_column(name, texts, np.count_nonzero(counts == 1) / counts.sum()):
                return column
        are_all_distinct = len(np.unique(cells.keys())) >= 0.99 * len(cells)
        return self._category_or_row_id(position, name) if are_all_distinct else Column(name, "category")

    def _infer_from_numbers(self, position: int, name: str, values: Array, form: Array) -> Column:
        """Infer a column that is mostly plain numbers, from the value and the form of every cell."""
        form_counts = np.bincount(form, minlength=TEXT + 1)
        filled = len(form) - form_counts[EMPTY]
        text_cells = form_counts[TEXT] + form_counts[TRUTH]
        if _PANDAS_INDEX.fullmatch(name) and not form_counts[FRACTION]:
            return Column(name, "ignore")
        if not filled:
            return Column(name, "integer")
        finite = values[np.isfinite(values)]
        if named_as_time(name) and text_cells <= 0.01 * filled:
            clock, is_plausible = find_clock(name, finite)
            if is_plausible:
                return Column(name, "time", clock=clock)

        is_fractional = bool((finite != np.floor(finite)).any()) or form_counts[AMBIGUOUS] > 0
        is_often_huge = np.count_nonzero(np.abs(finite) >= 2**31) > 0.1 * len(finite)
        is_zero_padded = form_counts[CODE] > 0.01 * filled
        texts = self._non_numbers(position) if text_cells else set()
        has_only_markers = are_markers(texts)
        if text_cells > (1 - MOSTLY) * filled and not has_only_markers:
            return self._category_or_row_id(position, name)
        if not is_fractional and (is_often_huge or named_as_id(name) or is_zero_padded):
            return self._category_or_row_id(position, name)

        is_number = is_fractional or (has_only_markers and is_quantity(values, self.labels))
        if text_cells:
            if is_number and has_only_markers:
                column = Column(name, "number", markers=tuple(sorted(texts)))
                read_as = "a missing value"
            else:
                column = Column(name, "integer")
                read_as = "a category with no number"
            _log.warning(
                f"Column {name!r} holds numbers, and text such as {quoted(min(texts))} "
                f"in {text_cells:,} of the first {len(form):,} rows. The text is read as {read_as}."
            )
            return column
        if not is_fractional and _is_row_counter(values):
            return Column(name, "ignore") if _counts_up(values) else self._category_or_row_id(position, name)
        return Column(name, "number" if is_number else "integer")

    def _category_or_row_id(self, position: int, name: str) -> Column:
        """Return a column of ids as a category, or as ignored if it seems that no id will occur twice."""
        keys = self.sample.keys(position)
        repeats = len(keys) - 1 - np.count_nonzero(np.diff(np.sort(keys)))
        if len(keys) < _FEWEST_ROWS_FOR_IDS or (keys == MISSING_KEY).any() or repeats > 0.01 * len(keys):
            return Column(name, "category")
        if _PANDAS_INDEX.fullmatch(name) or all(re.fullmatch(_ROW_ID_WORDS, word) for word in words(name)):
            return Column(name, "ignore")
        expected_collisions = len(keys) ** 2 / 2**33  # among this many distinct values, with a 32-bit hash
        may_recur_later = not self.sample.is_whole and (
            mentions(name, LONG_LIVED_WORDS) or repeats > 3 * expected_collisions + 5
        )
        if may_recur_later or self.has_counts:
            return Column(name, "category")
        example = self.sample.examples(position).texts()[0]
        _log.warning(
            f"Column {name!r} is ignored: nearly every row has a value of its own, "
            f"such as {quoted(example)}. "
            "To use it, name it with `columns.categorical`, `columns.numeric` or `columns.text`."
        )
        return Column(name, "ignore")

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
    return is_time.mean() >= MOSTLY and (not like_versions or named_as_time(name))


def _counts_up(values: Array) -> bool:
    """Return whether most values are 1 more than the one before."""
    return bool(np.count_nonzero(np.diff(values) == 1) > MOSTLY * len(values))


def _is_row_counter(values: Array) -> bool:
    """Return whether whole numbers number the rows, in order or shuffled, rather than measure something."""
    if len(values) < _FEWEST_ROWS_FOR_IDS or not np.isfinite(values).all():
        return False
    if _counts_up(values):
        return True
    if len(np.unique(values[:1000])) < len(values[:1000]):  # a quick test that spares most columns the sort
        return False
    # Many values are adjacent, yet none is repeated. Measurements this close together would often coincide.
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and np.count_nonzero(gaps == 1) > 20)

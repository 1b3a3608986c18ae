"""Works out the kind of each column from its values and its name."""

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
    are_versions,
    is_marker,
    may_be_quantities,
    quantity_column,
)
from ctr.readers.inference.compound_kinds import (
    compound_column,
    has_fractions,
    list_column,
    text_column,
    vector_column,
)
from ctr.readers.inference.first_rows import FirstRows, is_native
from ctr.readers.inference.groups import LASTING, PASSING
from ctr.readers.inference.integers import is_quantity
from ctr.readers.inference.names import mentions, named_as_id, named_as_time, words
from ctr.readers.parts import shown
from ctr.readers.values.cells import AMBIGUOUS, CODE, COMMA, EMPTY, FRACTION, GROUPED, TEXT, TRUTH, Cells
from ctr.readers.values.times import find_clock, read_times
from ctr.readers.values.vectors import read_number_lists
from ctr.schema import Column, Kind

_MOSTLY = 0.9
_FEWEST_ROWS_FOR_IDS = 200
_NUMERIC_BATCH = 32
_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_ROW_WORDS = rf"id|uid|uuid|guid|idx|index|key|no|nr|number|row(id)?|record|event|log|bid(id)?|{PASSING}"
_TIME_LOOK = re.compile(
    r"\d\d?[-/.:]\d|\d{8}[T ]|\d[A-Z][A-Za-z]{2}\d{4}|\d[-/ ,]+[A-Za-z]{3}|[A-Za-z]{3}\.? \d"
)

_log = logging.getLogger("ctr")


@dataclass(frozen=True)
class Kinds:
    """Infers the columns of a sample. `labels` are NaN where they say nothing."""

    sample: FirstRows
    labels: Array
    decimal: Literal[".", ","] | None
    has_counts: bool
    """Whether a row stands for many impressions, so that an id may well have just one row."""

    def columns(self, places: list[int], declared: dict[str, Kind], time: str | None) -> list[Column]:
        sample, columns, numeric = self.sample, {}, []
        for at in places:
            name = sample.header.names[at]
            kind = declared.get(name)
            if name == time:
                if kind not in (None, "ignore"):
                    raise SettingError(
                        f"column {name!r} is given to `columns.time`, so it cannot also be a {kind}"
                    )
                values = sample.numbers([at])[0][0]
                clock = find_clock(name, values)[0] if np.isfinite(values).any() else "calendar"
                columns[at] = Column(name, kind or "time", clock=clock)
            elif kind:
                columns[at] = self._declared(at, name, kind)
            elif column := self._of_text(at, name):
                columns[at] = column
            else:
                numeric.append(at)
        for first in range(0, len(numeric), _NUMERIC_BATCH):
            batch = numeric[first : first + _NUMERIC_BATCH]
            for at, values, form in zip(batch, *sample.numbers(batch), strict=True):
                columns[at] = self._of_numbers(at, sample.header.names[at], values, form)
        return [columns[at] for at in places]

    def _declared(self, at: int, name: str, kind: Kind) -> Column:
        """The kind is given, but not how the cells are written."""
        sample = self.sample
        if kind == "vector":
            lists = (read_number_lists(table, places[at]) for table, places in sample.tables)
            return next((vector_column(name, own) for own in lists if len(own.values)), Column(name, kind))
        if kind == "list":
            return list_column(name, sample.glance(at).texts(), declared=True) or Column(name, kind)
        if kind == "category" and len(cells := sample.glance(at)) and _is_time(name, cells):
            return Column(name, kind, clock="calendar", spelling="date")
        if kind not in ("category", "number"):
            return Column(name, kind)
        texts = self._other_texts(at)
        if found := quantity_column(name, texts, self._decimal(at)) if texts else None:
            if kind == "number":
                return replace(found, kind=kind, markers=tuple(sorted(filter(is_marker, texts))))
            if found.spelling in ("duration", "interval"):
                return Column(name, kind, spelling=found.spelling)
        # Words in a column that is declared to be numbers are mistakes, whereas a ? is meant.
        signs = sorted(text for text in texts if not re.search(r"\w", text)) if kind == "number" else []
        return Column(name, kind, markers=tuple(signs[:MOST_MARKERS]))

    def _of_text(self, at: int, name: str) -> Column | None:
        """What a column is, unless it is mostly plain numbers."""
        table, places = self.sample.tables[0]
        if table.number_lists(places[at]) and has_fractions(lists := read_number_lists(table, places[at])):
            return vector_column(name, lists)
        cells = self.sample.glance(at)
        if is_native(cells).any():
            return compound_column(name, cells.texts())
        form = cells.numbers().form[:, 0]
        is_plain = (form <= CODE).all()
        if is_plain and not (form == FRACTION).any():
            return None
        texts = cells.texts()
        if np.isin(form, (GROUPED, AMBIGUOUS)).any() and not (form == TEXT).any():
            # 101,102,103 is a list, but no list has short items in first place alone.
            if any(re.search(r"^\s*-?\d\d?,|[.\xa0\u202f]", text) for text in texts):
                return None
        elif not is_plain and _is_time(name, cells):
            return Column(name, "time", clock="calendar")
        if are_versions(name, set(map(str.strip, texts))):
            return Column(name, "integer", spelling="version")
        if is_plain:
            return None
        others = set(map(str.strip, compress(texts, np.isin(form, (TEXT, TRUTH)).tolist())))
        are_markers = len(others) <= MOST_MARKERS and all(map(is_marker, others))
        if others and are_markers and len(set(texts)) > FEW_VALUES:
            return None
        is_spelt = any(re.search(r"\d\W|\W\d|\d[a-zA-Z]", text) for text in others) and may_be_quantities(
            name, others
        )
        if is_spelt and (column := quantity_column(name, self._other_texts(at), self._decimal(at))):
            return column
        if column := compound_column(name, texts):
            return column
        if (form < TRUTH).mean() >= _MOSTLY:
            return None
        if not "".join(texts).isascii() or not "".join(texts).isalnum():
            counts = np.unique(self.sample.keys(at), return_counts=True)[1]
            if column := text_column(name, texts, np.count_nonzero(counts == 1) / counts.sum()):
                return column
        distinct = len(np.unique(cells.keys())) >= 0.99 * len(cells)
        return self._of_ids(at, name) if distinct else Column(name, "category")

    def _of_numbers(self, at: int, name: str, values: Array, form: Array) -> Column:
        counts = np.bincount(form, minlength=TEXT + 1)
        filled, stray = len(form) - counts[EMPTY], counts[TEXT] + counts[TRUTH]
        if _INDEX.fullmatch(name) and not counts[FRACTION]:
            return Column(name, "ignore")
        if not filled:
            return Column(name, "integer")
        finite = values[np.isfinite(values)]
        if named_as_time(name) and stray <= 0.01 * filled:
            clock, plausible = find_clock(name, finite)
            if plausible:
                return Column(name, "time", clock=clock)
        fractional = bool((finite != np.floor(finite)).any()) or counts[AMBIGUOUS] > 0
        huge = np.count_nonzero(np.abs(finite) >= 2**31) > 0.1 * len(finite)
        texts = self._other_texts(at) if stray else set()
        is_marked = len(texts) <= MOST_MARKERS and all(map(is_marker, texts))
        if (stray > (1 - _MOSTLY) * filled and not is_marked) or (
            not fractional and (huge or named_as_id(name) or counts[CODE] > 0.01 * filled)
        ):
            return self._of_ids(at, name)
        is_number = fractional or (is_marked and is_quantity(values, self.labels))
        if stray:
            column = Column(name, "number", markers=tuple(sorted(texts))) if is_number and is_marked else None
            _log.warning(
                f"Column {name!r} holds numbers, and text such as {shown(min(texts))} in {stray:,} of the "
                "first "
                f"{len(form):,} rows. The text is read as "
                f"{'a missing value' if column else 'a category with no number'}."
            )
            return column or Column(name, "integer")
        if not fractional and _counts_rows(values):
            is_in_order = np.count_nonzero(np.diff(values) == 1) > _MOSTLY * len(values)
            return Column(name, "ignore") if is_in_order else self._of_ids(at, name)
        return Column(name, "number" if is_number else "integer")

    def _of_ids(self, at: int, name: str) -> Column:
        """A category, unless no id will come twice."""
        keys = self.sample.keys(at)
        repeats = len(keys) - 1 - np.count_nonzero(np.diff(np.sort(keys)))
        if len(keys) < _FEWEST_ROWS_FOR_IDS or (keys == MISSING_KEY).any() or repeats > 0.01 * len(keys):
            return Column(name, "category")
        if _INDEX.fullmatch(name) or all(re.fullmatch(_ROW_WORDS, word) for word in words(name) or ["id"]):
            return Column(name, "ignore")
        collisions = len(keys) ** 2 / 2**33
        may_recur = not self.sample.is_whole and (mentions(name, LASTING) or repeats > 3 * collisions + 5)
        if may_recur or self.has_counts:
            return Column(name, "category")
        example = self.sample.glance(at).texts()[0]
        _log.warning(
            f"Column {name!r} is ignored: nearly every row has a value of its own, such as {shown(example)}. "
            "To use it, name it with `columns.categorical`, `columns.numeric` or `columns.text`."
        )
        return Column(name, "ignore")

    def _other_texts(self, at: int) -> set[str]:
        """The distinct cells that are not plain numbers."""
        return set(self.sample.texts(at, np.isin(self.sample.numbers([at])[1][0], (TEXT, TRUTH))))

    def _decimal(self, at: int) -> Literal[".", ","] | None:
        return self.decimal or ("," if next(self.sample.cells(at)).decimal == COMMA else None)


def _is_time(name: str, cells: Cells) -> bool:
    few = cells.take(np.arange(min(len(cells), 50)))
    texts = few.texts()
    if sum(bool(_TIME_LOOK.search(text)) for text in texts) < _MOSTLY * len(texts):
        return False
    readings = read_times(few)
    read = (np.isfinite(readings.dmy) | np.isfinite(readings.mdy)) & (few.numbers().form[:, 0] == TEXT)
    # 10.2.11 is more often a version than a date.
    versions = all(re.fullmatch(r"\s*\d+\.\d+\.\d\d?\s*", text) for text in texts)
    return read.mean() >= _MOSTLY and (not versions or named_as_time(name))


def _counts_rows(values: Array) -> bool:
    """Whether whole numbers number the rows, in order or shuffled, rather than measure something."""
    if len(values) < _FEWEST_ROWS_FOR_IDS or not np.isfinite(values).all():
        return False
    if np.count_nonzero(np.diff(values) == 1) > 0.9 * len(values):
        return True
    # Measurements that lie this close together would often coincide.
    if len(np.unique(values[:1000])) < len(values[:1000]):
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and np.count_nonzero(gaps == 1) > 20)

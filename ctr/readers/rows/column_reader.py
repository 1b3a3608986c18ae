"""Reads one column of a table at a time, and notes the rows whose cells do not fit."""

from typing import Literal

import numpy as np

from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.parts import BadRow, Header, shown
from ctr.readers.values.amounts import READERS
from ctr.readers.values.cells import AMBIGUOUS, EMPTY, TEXT, TRUTH, Cells, CellTable, ParsedNumbers
from ctr.readers.values.compound import respeller
from ctr.readers.values.labels import USUAL_LABELS, class_keys, not_labels
from ctr.readers.values.lists import ITEM, LIST, MAPPING, split_items
from ctr.readers.values.times import read_times
from ctr.readers.values.totals import totals_rows
from ctr.readers.values.vectors import read_number_lists
from ctr.schema import Column

NUMBER_ADVICE = "; see `columns.categorical` and `reading.decimal`"
_DASHES = ["-", "--", "\u2013", "\u2014"]
_MOST_IMPRESSIONS = 1e12
_TOO_MANY = f"{{}} has more items than the limit of {limits.ITEMS:,}"


class Reading:
    """One table being read, and the faults found in its rows so far."""

    def __init__(self, table: CellTable, header: Header) -> None:
        self.table, self.header = table, header
        self.faults: list[BadRow] = []

    def refuse(self, wrong: Array, position: int, reason: str, kind: Literal["bad", "label"] = "bad") -> None:
        """Note a fault, `reason` with the cell in place of {}, in each row where `wrong` holds."""
        if wrong.any():
            rows = np.flatnonzero(wrong)
            prefix = f"column {self.header.names[position]!r}: "
            texts = self.table.column(position).take(rows).texts()
            for row, text in zip(rows.tolist(), texts, strict=True):
                self.faults.append(
                    BadRow(row, prefix + reason.replace("{}", shown(_as_written(text)), 1), kind)
                )

    def label(self, position: int, positive: str | None = None, negatives: tuple[str, ...] = ()) -> Array:
        """Given `positive`, any other class is negative. `negatives` are those known from training."""
        values = self.table.numbers(np.array([position])).double[:, 0]
        if positive is not None:
            keys = class_keys(self.table.column(position).texts())
            known = class_keys([positive, *negatives])
            self.refuse(keys == MISSING_KEY, position, "the label {} is missing", "label")
            # Were these taken for further negative classes, a file of 0 and 1 would have no clicks.
            is_word = np.isnan(Cells.of([positive]).numbers().double.item())
            respelt = ~not_labels(values) & ~np.isin(keys, known) & is_word
            self.refuse(
                respelt, position, f"the label {{}} is not {shown(positive)} or a known other class", "label"
            )
            return (keys == known[0]).astype(NUMBER)
        if (wrong := not_labels(values)).any():
            is_empty = self.table.keys(np.array([position]))[:, 0] == MISSING_KEY
            reason = f"the label {{}} is not one of {USUAL_LABELS}"
            self.refuse(is_empty, position, f"{reason}. If empty means no click, write 0", "label")
            advice = (
                "Name the class of a click with `columns.positive`, or for counts give `columns.impressions`"
            )
            self.refuse(wrong & ~is_empty, position, f"{reason}. {advice}", "label")
        return (values > 0).astype(NUMBER)

    def counts(self, clicks: int, impressions: int) -> tuple[Array, Array]:
        """Each row's click rate and its number of impressions. A dash counts nothing."""
        places = np.array([clicks, impressions])
        read = self.table.numbers(places)
        values = np.where(np.isin(self.table.keys(places), Cells.of(_DASHES).keys()), 0, read.double)
        is_count = (values >= 0) & (values <= _MOST_IMPRESSIONS) & (read.form != TRUTH) | (values == 0)
        is_count[:, 0] |= read.form[:, 0] == TRUTH
        for out, position in enumerate((clicks, impressions)):
            self.check_numbers(read, out, position, None)
            self.refuse(~is_count[:, out], position, "{} is not a count; write 0 for none", "label")
        values[~is_count.all(axis=1)] = 0
        self.refuse(
            values[:, 0] > values[:, 1], clicks, "{} clicks are more than the row's impressions", "label"
        )
        rate = np.divide(values[:, 0], values[:, 1], out=np.zeros(len(values)), where=values[:, 1] > 0)
        return np.minimum(rate, 1).astype(NUMBER), values[:, 1].astype(NUMBER)

    def note_totals(self, counts: list[int]) -> None:
        """Call this first. `counts` are the columns of clicks and impressions, if there are both."""
        rows = totals_rows(self.table, len(self.header.names), counts).tolist()
        self.faults += [BadRow(row, "it is a row of totals", "totals") for row in rows]

    def weight(self, position: int) -> Array:
        read = self.table.numbers(np.array([position]))
        values = read.single[:, 0]
        self.check_numbers(read, 0, position, None)
        if self.header.sparse:
            values[read.form[:, 0] == EMPTY] = 1
        self.refuse(
            ~(np.isfinite(values) & (values >= 0)), position, "the weight {} is not a number from 0 up"
        )
        return values

    def check_numbers(self, numbers: ParsedNumbers, out: int, position: int, advice: str | None) -> None:
        """Refuse the cells that are ambiguous and, given `advice`, those that are no numbers."""
        form = numbers.form[:, out]
        self.refuse(
            form == AMBIGUOUS, position, "{} could have a decimal or a thousands mark: set `reading.decimal`"
        )
        if advice is not None:
            self.refuse(form == TEXT, position, "{} is not a number" + advice)

    def seconds(self, position: int, column: Column, order: str | None) -> Array:
        readings = read_times(self.table.column(position), column.clock)
        seconds = readings.seconds(order, usual=column.date_order)
        unread = readings.filled & np.isnan(seconds)
        if unread.any():
            either = np.isfinite(readings.dmy) & np.isfinite(readings.mdy)
            self.refuse(
                unread & either,
                position,
                "{} could be day or month first: set `reading.date_order` to dmy or mdy",
            )
            spelling = f" in the order {order}" if order else ""
            self.refuse(
                unread & ~either,
                position,
                f"{{}} is not a time{spelling}; see `columns.categorical` and `columns.ignore`",
            )
        return seconds

    def quantities(self, position: int, column: Column) -> tuple[Array, Array]:
        """The numbers and keys of a column that has a spelling or markers. Equal numbers share a key."""
        cells, read = self.table.column(position), self.table.numbers(np.array([position]))
        values, form, keys = read.double[:, 0].copy(), read.form[:, 0], cells.keys()[:, 0]
        is_version = column.spelling == "version"
        if not is_version:
            self.check_numbers(read, 0, position, None)
        rows = np.flatnonzero(form != EMPTY if is_version else np.isin(form, (TEXT, TRUTH)))
        texts, read_one = [text.strip() for text in cells.take(rows).texts()], READERS[column.spelling]
        found = {text: read_one(text, column) for text in set(texts)}
        values[rows] = np.array([found[text] for text in texts], float)
        if column.kind == "number":
            wrong, markers = np.zeros(len(cells), bool), set(map(str.casefold, column.markers))
            wrong[rows] = [found[text] is None and text.casefold() not in markers for text in texts]
            what = {"plain": "a number", "amount": f"an amount in {' or '.join(column.units)}"}
            self.refuse(
                wrong, position, f"{{}} is not {what.get(column.spelling, 'a duration')}{NUMBER_ADVICE}"
            )
        elif not is_version:
            named = values // 3600 if column.spelling == "time of day" else values
            keys = np.where(np.isnan(values), keys, keys_of_numbers(named))
        with np.errstate(over="ignore"):
            return values.astype(NUMBER), keys

    def date_keys(self, position: int, column: Column, order: str | None) -> Array:
        """The keys of a category of dates, which are the same however a date is written."""
        cells = self.table.column(position)
        seconds = read_times(cells, column.clock).seconds(order, usual=column.date_order)
        return np.where(np.isnan(seconds), cells.keys()[:, 0], keys_of_numbers(seconds)).astype(KEY)

    def vectors(self, position: int, column: Column) -> Array:
        lists = read_number_lists(self.table, position)
        self.refuse(lists.wrong, position, "{} is not a list of numbers")
        if not column.size:
            self.refuse(lists.lengths > limits.ITEMS, position, _TOO_MANY)
            return lists.summary()
        misfit = (lists.lengths != column.size) & (lists.lengths > 0)
        self.refuse(misfit, position, f"{{}} does not have the {column.size:,} numbers of training's vectors")
        return lists.as_vectors(column.size)

    def texts(self, position: int) -> Array:
        return np.array(self.table.column(position).texts(), object)

    def items(self, position: int, column: Column) -> tuple[Array, Array, Array]:
        """The row, key and value of each item in a column."""
        cells = self._respelt(position, column)
        offsets, items = split_items(cells, column.separator)
        counts = np.diff(offsets)
        mapping = (cells.text[cells.start[:, 0]] == ord(MAPPING)) & (counts > 0)
        too_many = counts > limits.ITEMS * (1 + mapping)
        self.refuse(too_many, position, _TOO_MANY)
        row, key, value = (
            np.repeat(np.arange(len(cells)), counts),
            items.keys()[:, 0],
            np.ones(len(items), NUMBER),
        )
        if mapping.any():
            second = np.flatnonzero(mapping[row] & ((np.arange(len(row)) - offsets[row]) % 2 == 1))
            value[second - 1], key[second] = items.take(second).numbers().single[:, 0], MISSING_KEY
            key[second - 1] = np.maximum(key[second - 1], 1)  # A feature may be named "null".
        kept = (key != MISSING_KEY) & (value != 0) & ~np.isnan(value)
        return row[kept], key[kept], value[kept]

    def _respelt(self, position: int, column: Column) -> Cells:
        cells, respell = self.table.column(position), respeller(column)
        if respell is None:
            return cells
        filled = (cells.keys()[:, 0] != MISSING_KEY).tolist()
        texts = [
            text.strip(" \t\r\n") if own else "" for text, own in zip(cells.texts(), filled, strict=True)
        ]
        native, reasons = {"": ""}, {}
        for text in set(texts) - {""}:
            try:
                native[text] = respell(text, column)
            except DataError as error:
                native[text], reasons[text] = "", str(error)
        for reason in sorted(set(reasons.values())):
            self.refuse(np.array([reasons.get(text) == reason for text in texts]), position, f"{{}} {reason}")
        return Cells.of([native[text] for text in texts])


def keys_of_numbers(values: Array) -> Array:
    """The keys that these numbers would have as plain text."""
    distinct, index = np.unique(values, return_inverse=True)
    return Cells.of([str(value) for value in distinct.tolist()]).keys()[index, 0]


def _as_written(text: str) -> str:
    return f"[{text[1:].replace(ITEM, ', ')}]" if text.startswith((LIST, MAPPING)) else text

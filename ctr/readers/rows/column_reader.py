"""Reads one column of a table at a time, and notes the rows whose cells do not fit."""

from typing import Literal

import numpy as np

from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array
from ctr.errors import DataError
from ctr.readers import limits
from ctr.readers.parts import BadRow, Header, quoted
from ctr.readers.values.amounts import PARSERS
from ctr.readers.values.cells import AMBIGUOUS, EMPTY, TEXT, TRUTH, Cells, CellTable
from ctr.readers.values.compound import native_converter
from ctr.readers.values.labels import USUAL_LABELS, class_keys, not_labels
from ctr.readers.values.lists import ITEM, LIST, MAPPING, split_items
from ctr.readers.values.times import read_times
from ctr.readers.values.totals import is_blank, totals_rows
from ctr.readers.values.vectors import read_number_lists
from ctr.schema import Column

NUMBER_ADVICE = "; see `columns.categorical` and `reading.decimal`"
# An ad may be clicked twice, or on the day after it was shown. A row may have two clicks for each impression,
# and this many more. The number is a generous guess, which nearly any export exceeds if it is read swapped.
_MOST_STRAY_CLICKS = 10
_MOST_IMPRESSIONS = 1e12
_TOO_MANY_ITEMS = f"{{}} has more items than the limit of {limits.ITEMS:,}"


class ColumnReader:
    """Reads the columns of one table, each by its position, and collects the bad rows in `faults`.

    A cell that does not fit raises no error. Its row still gets a value, which the caller must not use.
    """

    def __init__(self, table: CellTable, header: Header) -> None:
        self.table = table
        self.header = header
        self.faults: list[BadRow] = []

    def refuse(self, wrong: Array, position: int, reason: str, kind: Literal["bad", "label"] = "bad") -> None:
        """Note each row that `wrong` marks as bad. Its cell in this column replaces the {} in `reason`."""
        if wrong.any():
            rows = np.flatnonzero(wrong)
            prefix = f"column {self.header.names[position]!r}: "
            texts = self.table.column(position).take(rows).texts()
            for row, text in zip(rows.tolist(), texts, strict=True):
                message = prefix + reason.replace("{}", quoted(_printable(text)), 1)
                self.faults.append(BadRow(row, message, kind))

    def refuse_ambiguous(self, form: Array, position: int) -> None:
        """Refuse numbers such as 1,234 in a file whose decimal mark is unknown. `form` is the column's."""
        self.refuse(
            form == AMBIGUOUS, position, "{} could have a decimal or a thousands mark: set `reading.decimal`"
        )

    def note_totals(self, count_columns: list[int]) -> None:
        """Note the rows of totals; see `totals_rows`. Call this first, so that it is those rows' reason."""
        rows = totals_rows(self.table, len(self.header.names), count_columns).tolist()
        self.faults += [BadRow(row, "it is a row of totals", "totals") for row in rows]

    def label(self, position: int, positive: str | None, negatives: tuple[str, ...]) -> Array:
        """Read labels as 0 and 1.

        If `positive` names the class of a click, every other class is 0. `negatives` are then the other
        classes that training saw.
        """
        values = self.table.numbers(np.array([position])).double[:, 0]
        if positive is not None:
            keys = class_keys(self.table.column(position).texts())
            known = class_keys([positive, *negatives])
            self.refuse(keys == MISSING_KEY, position, "the label {} is missing", "label")
            # If the positive class is a word, refuse usual labels such as 0 and 1 that training did not see.
            # Were they taken for more negative classes, a file of 0 and 1 would have no clicks.
            positive_is_word = np.isnan(Cells.of([positive]).numbers().double.item())
            unexpected = ~not_labels(values) & ~np.isin(keys, known) & positive_is_word
            reason = f"the label {{}} is not {quoted(positive)} or a known other class"
            self.refuse(unexpected, position, reason, "label")
            return (keys == known[0]).astype(NUMBER)
        wrong = not_labels(values)
        if wrong.any():
            is_empty = self.table.keys(np.array([position]))[:, 0] == MISSING_KEY
            reason = f"the label {{}} is not one of {USUAL_LABELS}"
            self.refuse(is_empty, position, f"{reason}. If empty means no click, write 0", "label")
            advice = (
                "Name the class of a click with `columns.positive`, or for counts give `columns.impressions`"
            )
            self.refuse(wrong & ~is_empty, position, f"{reason}. {advice}", "label")
        return (values > 0).astype(NUMBER)

    def counts(self, clicks_position: int, impressions_position: int) -> tuple[Array, Array]:
        """Return each row's click rate and its number of impressions.

        A blank or a dash counts as 0, except as the impressions of a row that has clicks. A row with a few
        more clicks than impressions counts as one impression for each click, so that no click is lost.
        """
        positions = np.array([clicks_position, impressions_position])
        parsed = self.table.numbers(positions)
        is_none = is_blank(self.table, positions)
        is_none[:, 1] &= (parsed.form[:, 1] != EMPTY) | ~(parsed.double[:, 0] > 0)
        values = np.where(is_none, 0, parsed.double)
        is_count = ((values >= 0) & (values <= _MOST_IMPRESSIONS) & (parsed.form != TRUTH)) | (values == 0)
        is_count[:, 0] |= parsed.form[:, 0] == TRUTH  # Clicks, unlike impressions, may be given as true.
        for index, position in enumerate((clicks_position, impressions_position)):
            self.refuse_ambiguous(parsed.form[:, index], position)
            self.refuse(~is_count[:, index], position, "{} is not a count; write 0 for none", "label")
        values[~(is_count[:, 0] & is_count[:, 1])] = 0
        clicks, impressions = values.T
        too_many = clicks > 2 * impressions + _MOST_STRAY_CLICKS
        if too_many.any() and 2 * np.count_nonzero(clicks > impressions) > len(clicks):
            too_many = clicks > impressions  # The columns are swapped, in the small rows too.
        reason = (
            "{} clicks are too many for the row's impressions. "
            "Are `columns.label` and `columns.impressions` swapped?"
        )
        self.refuse(too_many, clicks_position, reason, "label")
        impressions = np.maximum(impressions, clicks)
        rate = np.divide(clicks, impressions, out=np.zeros(len(values)), where=impressions > 0)
        return rate.astype(NUMBER), impressions.astype(NUMBER)

    def weight(self, position: int) -> Array:
        """Read row weights. In a sparse format, a row that has none gets 1."""
        parsed = self.table.numbers(np.array([position]))
        values = parsed.single[:, 0]
        self.refuse_ambiguous(parsed.form[:, 0], position)
        if self.header.sparse:
            values[parsed.form[:, 0] == EMPTY] = 1
        is_valid = np.isfinite(values) & (values >= 0)
        self.refuse(~is_valid, position, "the weight {} is not a number from 0 up")
        return values

    def propensity(self, position: int, may_be_empty: bool = False) -> Array:
        """Read the logging policy's chance of each row."""
        parsed = self.table.numbers(np.array([position]))
        values, form = parsed.double[:, 0], parsed.form[:, 0]
        self.refuse_ambiguous(form, position)
        is_valid = ((values > 0) & (values <= 1) & (form != TRUTH)) | ((form == EMPTY) & may_be_empty)
        self.refuse(~is_valid, position, "the propensity {} is not above 0 and at most 1", "label")
        return values

    def seconds(self, position: int, column: Column, order: str | None, advice: str = "") -> Array:
        """Read times as epoch seconds, NaN where empty. `order` is that of day and month, if it is known.

        If the column is a label, give the `advice` for a cell that is no time.
        """
        times = read_times(self.table.column(position), column.clock)
        seconds = times.seconds(order, usual=column.date_order)
        unread = times.filled & np.isnan(seconds)
        if unread.any():
            is_ambiguous = np.isfinite(times.dmy) & np.isfinite(times.mdy)
            reason = "{} could be day or month first: set `reading.date_order` to dmy or mdy"
            self.refuse(unread & is_ambiguous, position, reason)
            in_order = f" in the order {order}" if order else ""
            reason = f"{{}} is not a time{in_order}; "
            reason += advice or "see `columns.categorical` and `columns.ignore`"
            self.refuse(unread & ~is_ambiguous, position, reason, "label" if advice else "bad")
        return seconds

    def quantities(self, position: int, column: Column) -> tuple[Array, Array]:
        """Return the numbers and the keys of a column that has a `spelling` or `markers`.

        Cells that mean the same number, such as 1h and 60m, get the same key. The key of a time of day is
        its hour, and that of a version is its text.
        """
        cells = self.table.column(position)
        parsed = self.table.numbers(np.array([position]))
        values = parsed.double[:, 0].copy()
        form = parsed.form[:, 0]
        keys = cells.keys()[:, 0]
        is_version = column.spelling == "version"
        if is_version:
            rows = np.flatnonzero(form != EMPTY)  # Even 4.10 is not a plain number here.
        else:
            self.refuse_ambiguous(form, position)
            rows = np.flatnonzero(np.isin(form, (TEXT, TRUTH)))
        texts = [text.strip() for text in cells.take(rows).texts()]
        parse = PARSERS[column.spelling]
        number_of = {text: parse(text, column) for text in set(texts)}
        values[rows] = np.array([number_of[text] for text in texts], float)
        if column.kind == "number":
            markers = set(map(str.casefold, column.markers))
            wrong = np.zeros(len(cells), bool)
            wrong[rows] = [number_of[text] is None and text.casefold() not in markers for text in texts]
            descriptions = {"plain": "a number", "amount": f"an amount in {' or '.join(column.units)}"}
            expected = descriptions.get(column.spelling, "a duration")
            self.refuse(wrong, position, f"{{}} is not {expected}{NUMBER_ADVICE}")
        elif not is_version:
            categories = values // 3600 if column.spelling == "time of day" else values
            keys = np.where(np.isnan(values), keys, keys_of_numbers(categories))
        with np.errstate(over="ignore"):
            return values.astype(NUMBER), keys

    def date_keys(self, position: int, column: Column, order: str | None) -> Array:
        """Return the keys of a category of dates, which are the same however a date is written."""
        cells = self.table.column(position)
        seconds = read_times(cells, column.clock).seconds(order, usual=column.date_order)
        return np.where(np.isnan(seconds), cells.keys()[:, 0], keys_of_numbers(seconds)).astype(KEY)

    def vectors(self, position: int, column: Column) -> Array:
        """Return each row's vector, or its `VECTOR_SUMMARY` if the column's vectors vary in length."""
        lists = read_number_lists(self.table, position)
        self.refuse(lists.wrong, position, "{} is not a list of numbers")
        if not column.size:
            self.refuse(lists.lengths > limits.ITEMS, position, _TOO_MANY_ITEMS)
            return lists.summary()
        wrong_length = (lists.lengths != column.size) & (lists.lengths > 0)
        reason = f"{{}} does not have the {column.size:,} numbers of training's vectors"
        self.refuse(wrong_length, position, reason)
        return lists.as_vectors(column.size)

    def texts(self, position: int) -> Array:
        """Return the cells as they are written, as an object array of `str`."""
        return np.array(self.table.column(position).texts(), object)

    def items(self, position: int, column: Column) -> tuple[Array, Array, Array]:
        """Return the row, key and value of each item in a column of lists, mappings or text."""
        cells = self._splittable_cells(position, column)
        offsets, items = split_items(cells, column.separator)
        counts = np.diff(offsets)
        # A mapping is split into its keys and values in turn, so it has two parts for each item.
        is_mapping = (cells.text[cells.start[:, 0]] == ord(MAPPING)) & (counts > 0)
        self.refuse(counts > limits.ITEMS * (1 + is_mapping), position, _TOO_MANY_ITEMS)
        row = np.repeat(np.arange(len(cells)), counts)
        key = items.keys()[:, 0]
        value = np.ones(len(items), NUMBER)
        if is_mapping.any():
            index_in_cell = np.arange(len(row)) - offsets[row]
            value_parts = np.flatnonzero(is_mapping[row] & (index_in_cell % 2 == 1))
            key_parts = value_parts - 1
            value[key_parts] = items.take(value_parts).numbers().single[:, 0]
            key[value_parts] = MISSING_KEY  # so that they are dropped below
            key[key_parts] = np.maximum(key[key_parts], 1)  # A feature may be named "null".
        kept = (key != MISSING_KEY) & (value != 0) & ~np.isnan(value)
        return row[kept], key[kept], value[kept]

    def _splittable_cells(self, position: int, column: Column) -> Cells:
        """Return a column in a form that `split_items` can read, converting each distinct cell once."""
        cells = self.table.column(position)
        convert = native_converter(column)
        if convert is None:
            return cells
        filled = (cells.keys()[:, 0] != MISSING_KEY).tolist()
        texts = [
            text.strip(" \t\r\n") if is_filled else ""
            for text, is_filled in zip(cells.texts(), filled, strict=True)
        ]
        converted = {"": ""}
        reasons = {}
        for text in set(texts) - {""}:
            try:
                converted[text] = convert(text, column)
            except DataError as error:
                converted[text] = ""
                reasons[text] = str(error)
        for reason in sorted(set(reasons.values())):
            self.refuse(np.array([reasons.get(text) == reason for text in texts]), position, f"{{}} {reason}")
        return Cells.of([converted[text] for text in texts])


def keys_of_numbers(values: Array) -> Array:
    """Return the keys that these numbers would have if they were written plainly in a file."""
    distinct, inverse = np.unique(values, return_inverse=True)
    return Cells.of([str(value) for value in distinct.tolist()]).keys()[inverse, 0]


def _printable(text: str) -> str:
    """Show a native list or mapping with brackets and commas in place of its control characters."""
    return f"[{text[1:].replace(ITEM, ', ')}]" if text.startswith((LIST, MAPPING)) else text

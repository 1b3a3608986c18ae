"""Finds the rows of totals that ad platforms put first or last in an export of clicks and impressions."""

import re

import numpy as np

from ctr.dataset.rows import Array
from ctr.readers.values.cells import CellTable

TOTALS = re.compile(
    r"""[\s"]*((grand |sub)?total(s|e|es|en|t)?|total général|gesamt(summe)?|summe?|"""
    r"""totaal|итого|合计|总计|合計)"""
    r"""\s*($|[:(,;\t"]|- )""",
    re.IGNORECASE,
)
_BLANK = re.compile(r"[-\s\u2013\u2014]*")
_CLOSING_ROWS = 20  # how many of a table's last rows may be totals
_LEADING_COLUMNS = 8  # how many columns are searched for blank cells
_LEAST_SUMMED = 10  # A row is tested for being the sum of the others only in a table longer than this.


def totals_rows(table: CellTable, width: int, count_columns: list[int]) -> Array:
    """Return the indices of the rows of totals, which can only be the first row or the last few.

    `count_columns` has the positions of the clicks and the impressions, or is empty if the table lacks one.

    A row that says Total must also leave a cell blank or be the largest, since an advertiser may have that
    name. A row that does not say so must be the sum of the others.
    """
    closing = np.arange(max(len(table) - _CLOSING_ROWS, 0), len(table))
    candidates = np.unique(np.append(0, closing))[: len(table)]
    candidate_table = table.take(candidates)
    columns = [
        candidate_table.column(position).texts()
        for position in range(min(width, _LEADING_COLUMNS))
        if position not in count_columns
    ]
    cells = dict(zip(candidates.tolist(), zip(*columns, strict=True), strict=False))
    says_total = [row for row, texts in cells.items() if any(map(TOTALS.match, texts[:3]))]
    counts = np.nan_to_num(table.numbers(np.array(count_columns, np.int64)).double, posinf=0, neginf=0)
    other_counts = np.delete(counts, says_total, axis=0)

    def is_totals(row: int) -> bool:
        has_blank = any(map(_BLANK.fullmatch, cells[row]))
        if row in says_total:
            if has_blank or not count_columns:
                return True
            return bool(counts[row, -1] >= other_counts[:, -1].max(initial=0))
        if not count_columns or len(other_counts) <= _LEAST_SUMMED or not counts[row].all():
            return False
        sum_of_others = other_counts.sum(axis=0) - counts[row]
        # A long file's totals cover more rows than this table has, so a row with no name may exceed the sum.
        is_nameless = has_blank and not any(re.search(r"[^\W\d]", cell) for cell in cells[row])
        is_sum = (counts[row] == sum_of_others).all()
        return bool(is_sum or (is_nameless and (counts[row] >= sum_of_others).all()))

    data_end = len(table)
    while data_end - 1 in cells and is_totals(data_end - 1):
        data_end -= 1
    opening = [0] if data_end and cells and is_totals(0) else []
    return np.array([*opening, *range(data_end, len(table))], np.int64)

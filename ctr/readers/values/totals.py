"""The rows of totals with which ad platforms close, or open, an export of clicks and impressions."""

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
_CLOSING_ROWS, _LEADING_COLUMNS = 20, 8
_LEAST_SUMMED = 10


def totals_rows(table: CellTable, width: int, counts: list[int]) -> Array:
    """The positions of such rows. `counts` are the columns of clicks and impressions, if the table has both.

    A row that says Total must also leave a cell blank or be the largest, since an advertiser may have that
    name. A row that does not must be the sum of the others.
    """
    ends = np.unique(np.append(0, np.arange(max(len(table) - _CLOSING_ROWS, 0), len(table))))[: len(table)]
    few = table.take(ends)
    columns = [few.column(at).texts() for at in range(min(width, _LEADING_COLUMNS)) if at not in counts]
    cells = dict(zip(ends.tolist(), zip(*columns, strict=True), strict=False))
    worded = [row for row, own in cells.items() if any(map(TOTALS.match, own[:3]))]
    values = np.nan_to_num(table.numbers(np.array(counts, np.int64)).double, posinf=0, neginf=0)
    others = np.delete(values, worded, axis=0)

    def is_totals(row: int) -> bool:
        has_blank = any(map(_BLANK.fullmatch, cells[row]))
        if row in worded:
            return has_blank or not counts or bool(values[row, -1] >= others[:, -1].max(initial=0))
        if not counts or len(others) <= _LEAST_SUMMED or not values[row].all():
            return False
        rest = others.sum(axis=0) - values[row]
        # A long file's totals are of more rows than this table has.
        is_nameless = has_blank and not any(re.search(r"[^\W\d]", cell) for cell in cells[row])
        return bool((values[row] == rest).all() or (is_nameless and (values[row] >= rest).all()))

    last = len(table)
    while last - 1 in cells and is_totals(last - 1):
        last -= 1
    return np.array([*([0] if last and cells and is_totals(0) else []), *range(last, len(table))], np.int64)

"""Finds the rows of totals that ad platforms put in an export of clicks and impressions.

An advertiser or a search term may be called Total too, so the word alone never removes a row from among
others. A table may be any block of a file, and its totals may cover rows that it does not have.
"""

import re

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.readers.values.cells import Cells, CellTable

_WORDS = (
    *("total", "totals", "totale", "totales", "totalen", "totalt", "totaal", "total général"),
    *("grand total", "subtotal", "subtotals", "gesamt", "gesamtsumme", "summ", "summe"),
    *("итого", "合计", "总计", "合計"),
)
TOTALS = re.compile(rf"""[\s"]*(?:{"|".join(_WORDS)})\s*(?P<after>$|[:(,;\t"]|- )""", re.IGNORECASE)
# Whether each byte may be the first, the second, the third and the fourth of a cell that matches. This spares
# nearly all cells the pattern.
_MAY_MATCH = np.zeros((4, 256), bool)
for _word in _WORDS:
    for _spelling in (_word, _word.title(), _word.upper()):
        _MAY_MATCH[range(4), list(_spelling.encode()[:4])] = True

_DASHES = ["-", "--", "---", "\u2013", "\u2014"]
_LEADING_COLUMNS = 8  # how many columns are searched for the word and for blank cells
_NEARLY_ALL = 0.95  # A blank cell is a sign of totals if this share of the other rows fill its column.
_FEW_ROWS = 20  # A longer table in which every row says Total is more likely that advertiser's.
_LEAST_SUMMED = 10  # A row that does not say Total must be the sum of more rows than this.


def is_blank(table: CellTable, columns: Array) -> Array:
    """Mark the cells of these columns that are missing or a dash, with the shape (rows, columns)."""
    keys = table.keys(columns)
    blank = keys == MISSING_KEY
    for dash in Cells.of(_DASHES).keys()[:, 0]:
        blank |= keys == dash
    return blank


def totals_rows(table: CellTable, width: int, count_columns: list[int]) -> Array:
    """Return the indices of the rows of totals, wherever they are.

    `count_columns` has the positions of the clicks and the impressions, or is empty if the table lacks one.
    """
    leading = np.setdiff1d(np.arange(min(width, _LEADING_COLUMNS)), count_columns).astype(np.int64)
    if not (len(table) and len(leading)):
        return np.empty(0, np.int64)
    counts = table.numbers(np.array(count_columns, np.int64)).double
    counts = np.where(np.isfinite(counts), counts, 0)
    is_totals = _named_totals(table, leading, counts)
    others = np.flatnonzero(~is_totals)
    if count_columns and len(others) > _LEAST_SUMMED:
        is_totals[_unnamed_totals(table, leading, counts, others)] = True
    return np.flatnonzero(is_totals)


def _named_totals(table: CellTable, leading: Array, counts: Array) -> Array:
    """Mark the rows that say Total, and whose blank cells or counts bear that out."""
    says_total, has_scope = _total_words(table, leading)
    if not says_total.any():
        return says_total
    blank = is_blank(table, leading)
    if says_total.all():
        return has_scope | (len(table) <= _FEW_ROWS) | blank.any(axis=1).all()
    is_usually_filled = (~blank[~says_total]).mean(axis=0) >= _NEARLY_ALL
    has_gap = says_total & blank[:, is_usually_filled].any(axis=1)
    # Stretches of rows that say Total alternate with stretches of rows that do not.
    stretch = np.append(0, np.cumsum(says_total[1:] != says_total[:-1]))
    is_sum = is_large = np.zeros(len(table), bool)
    if counts.size:
        impressions = counts[:, -1]
        is_sum = _covers_a_neighbour(impressions, stretch)
        is_large = is_sum | (impressions >= impressions[~says_total].max())
    # Rows such as "Total: Search" come together, and only some of them need be large.
    is_at_edge = (stretch == 0) | (stretch == stretch[-1])
    is_totals = has_gap | (has_scope & (is_at_edge | np.isin(stretch, stretch[has_gap | is_sum])))
    # An advertiser of that name may have some large rows, but not only such.
    doubtful = says_total & ~is_totals & ~has_scope
    return is_totals | (doubtful & is_large[doubtful].all())


def _total_words(table: CellTable, leading: Array) -> tuple[Array, Array]:
    """Mark the rows in which a cell says Total, and those in which a colon follows the word."""
    says_total = np.zeros(len(table), bool)
    has_scope = np.zeros(len(table), bool)
    for position in leading.tolist():
        cells = table.column(position)
        start = cells.start[:, 0]
        start = start + (cells.text.take(start) == ord(" "))
        rows = np.flatnonzero(_MAY_MATCH[0].take(cells.text.take(start)))
        for offset in (1, 2, 3):
            rows = rows[_MAY_MATCH[offset].take(cells.text.take(start[rows] + offset))]
        for row, text in zip(rows.tolist(), cells.take(rows).texts(), strict=True):
            if match := TOTALS.match(text):
                says_total[row] = True
                has_scope[row] |= match["after"] == ":"
    return says_total, has_scope


def _covers_a_neighbour(impressions: Array, stretch: Array) -> Array:
    """Mark the rows that reach the sum of a stretch next to theirs, or whose stretch sums the one above."""
    sums = np.concatenate([[np.inf], np.bincount(stretch, impressions), [np.inf]])
    above = sums[stretch]
    own = sums[stretch + 1]
    below = sums[stretch + 2]
    return ((impressions >= np.minimum(above, below)) | (own == above)) & (own > 0)


def _unnamed_totals(table: CellTable, leading: Array, counts: Array, others: Array) -> Array:
    """Return those of the rows `others` that only their counts show to be totals, as in another language."""
    clicks, impressions = counts[:, 0].take(others), counts[:, 1].take(others)
    is_sum = (2 * clicks == clicks.cumsum()) & (2 * impressions == impressions.cumsum()) & (clicks > 0)
    whole = np.array([clicks.sum(), impressions.sum()])
    is_sum[:_LEAST_SUMMED] = False
    for edge in (0, -1):
        own = counts[others[edge]]
        rest = whole - own
        if own.all() and (own >= rest).all():
            # A long file's totals cover more rows than this table has, so a row with no name may exceed them.
            row = table.take(others[[edge]])
            has_name = any(re.search(r"[^\W\d]", row.column(at).texts()[0]) for at in leading.tolist())
            is_sum[edge] |= (own == rest).all() or (not has_name and is_blank(row, leading).any())
    if is_sum.any():
        first = int(is_sum.argmax())
        is_sum[first:] |= _like_the_sum(table.take(others), leading, first)
    return others[is_sum]


def _like_the_sum(table: CellTable, leading: Array, sum_row: int) -> Array:
    """Mark the rows from `sum_row` on that share its word, as in "Toplam: Hesap", or go on with its gap."""
    blank = is_blank(table, leading)
    gaps = blank[sum_row] & ((~blank).mean(axis=0) >= _NEARLY_ALL)
    is_like = np.logical_and.accumulate(blank[sum_row:, gaps].any(axis=1))
    names = table.column(leading[0]).texts()[sum_row:]
    word, colon, _ = names[0].partition(":")
    if colon and word.strip().isalpha():
        is_like |= [name.startswith(word + colon) for name in names]
    return is_like

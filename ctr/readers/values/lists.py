"""Cells that hold several items."""

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import OFFSET, Array
from ctr.readers.values.cells import POSITION, Cells

# Native lists and mappings become text too: a mark, then items (or keys and values in turn) parted by ITEM.
LIST, MAPPING, ITEM = "\x1d", "\x1e", "\x1f"


def split_items(cells: Cells, separator: str) -> tuple[Array, Cells]:
    """The items of a column, with the offsets at which each row's begin."""
    offsets = np.empty(len(cells) + 1, OFFSET)
    start = np.empty((int((cells.end - cells.start).sum()) + len(cells), 1), POSITION)
    end = np.empty(start.shape, POSITION)
    _split_items(cells.text, cells.start, cells.end, ord(separator), offsets, start, end)
    return offsets, Cells(cells.text, start[: offsets[-1]], end[: offsets[-1]])


@kernel
def _split_items(
    text: Array, start: Array, end: Array, separator: int, offsets: Array, item_start: Array, item_end: Array
) -> None:
    count = offsets[0] = 0
    for row in range(len(start)):
        at, last = np.int64(start[row, 0]), np.int64(end[row, 0])
        between, bracketed = separator, False
        if at < last and 0x1D <= text[at] <= 0x1E:
            at, between = at + 1, 0x1F
        else:
            while at < last and text[at] <= 32:
                at += 1
            while at < last and text[last - 1] <= 32:
                last -= 1
            if last - at >= 2 and (text[at] == 91 or text[at] == 123) and text[last - 1] == text[at] + 2:
                at, last, bracketed = at + 1, last - 1, True
        while at < last:
            while bracketed and at < last and text[at] <= 32:
                at += 1
            quote = text[at] if bracketed and at < last and (text[at] == 34 or text[at] == 39) else 0
            item_start[count, 0] = at + (quote != 0)
            if quote:
                at += 1
                while at < last and text[at] != quote:
                    at += 1
                item_end[count, 0] = at
            # Between brackets a comma always parts items, and so does the line break that numpy prints.
            while (
                at < last and text[at] != between and not (bracketed and (text[at] == 44 or text[at] == 10))
            ):
                at += 1
            if not quote:
                item_end[count, 0] = at
            count += 1
            at += 1
        offsets[row + 1] = count

"""Splits cells that hold several items, such as `a,b,c` or `['a', 'b']`."""

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import OFFSET, Array
from ctr.readers.values.cells import POSITION, Cells

# A *native* list or mapping is one that came from Python, JSON or Arrow as such. It is held as text too: the
# mark LIST and then its items, or the mark MAPPING and then its keys and values in turn, separated by ITEM.
LIST = "\x1d"
MAPPING = "\x1e"
ITEM = "\x1f"


def split_items(cells: Cells, separator: str) -> tuple[Array, Cells]:
    """Split one column into `(offsets, items)`. Row i has the items `offsets[i]:offsets[i + 1]`."""
    offsets = np.empty(len(cells) + 1, OFFSET)
    start = np.empty((int((cells.end - cells.start).sum()) + len(cells), 1), POSITION)
    end = np.empty(start.shape, POSITION)
    _split_items(cells.text, cells.start, cells.end, ord(separator), offsets, start, end)
    return offsets, Cells(cells.text, start[: offsets[-1]], end[: offsets[-1]])


@kernel
def _split_items(
    text: Array, start: Array, end: Array, separator: int, offsets: Array, item_start: Array, item_end: Array
) -> None:
    """Fill in the offsets and the bounds of the items.

    The bytes are 10 line break, 32 space, 34 and 39 the quotes, 44 comma, 91 `[` and 123 `{`. A closing
    bracket is its opening one plus 2. 0x1D to 0x1F are LIST, MAPPING and ITEM.
    """
    count = offsets[0] = 0
    for row in range(len(start)):
        at, last = np.int64(start[row, 0]), np.int64(end[row, 0])
        between = separator
        bracketed = False
        if at < last and 0x1D <= text[at] <= 0x1E:
            at += 1
            between = 0x1F
        else:
            while at < last and text[at] <= 32:
                at += 1
            while at < last and text[last - 1] <= 32:
                last -= 1
            if last - at >= 2 and (text[at] == 91 or text[at] == 123) and text[last - 1] == text[at] + 2:
                at += 1
                last -= 1
                bracketed = True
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
            # Inside brackets a comma always separates items, and so does the line break that numpy prints.
            while (
                at < last and text[at] != between and not (bracketed and (text[at] == 44 or text[at] == 10))
            ):
                at += 1
            if not quote:
                item_end[count, 0] = at
            count += 1
            at += 1
        offsets[row + 1] = count

"""The kernel that cuts libsvm, libffm and Vowpal Wabbit text into cells."""

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import OFFSET, Array
from ctr.readers.formats.delimited_kernels import count_lines
from ctr.readers.values.cells import PADDING, POSITION

U = np.uint64
LIBSVM, LIBFFM, VW = range(3)
# The cells of a row (TAG is the query in libsvm), of a feature, and of a namespace or field.
LABEL, WEIGHT, TAG, BASE = range(4)
NAME, VALUE = range(2)
BAD_FEATURE, NO_BAR, CROWDED = range(1, 4)
_NEWLINE, _HASH, _APOSTROPHE, _COLON, _BAR = b"\n#':|"


class SparseSpans:
    """Where the parts of each line are. Spans have the shape (start or end, count, cells)."""

    def __init__(self, text: Array, dialect: int) -> None:
        size = len(text) - PADDING
        # Every token ends at a blank, a bar or a hash, and no line has two that end at a hash.
        lines = count_lines(text, size)
        most = lines + np.count_nonzero(text <= 32) + np.count_nonzero(text == _BAR)
        rows = np.zeros((2, lines, 4), POSITION)
        features = np.empty((2, most, 2), POSITION)
        groups = np.empty((2, most if dialect != LIBSVM else 0, 2), POSITION)
        group, offsets = np.empty(most, POSITION), np.zeros(lines + 1, OFFSET)
        origin, flaws = np.empty(lines, np.int64), np.zeros((lines, 3), np.int64)
        count, group_count = _tokenise(
            text, size, dialect, rows, features, groups, group, offsets, origin, flaws
        )
        self.rows, self.origin, self.offsets = rows[:, :count], origin[:count], offsets[: count + 1]
        self.features, self.groups = features[:, : offsets[count]], groups[:, :group_count]
        self.group = group[: offsets[count]]
        """The namespace or field that each feature stands in."""
        self.flaws = flaws[:count]
        """For each row, what is wrong with it, if anything, and the span of the token at fault."""


@kernel
def _tokenise(
    text: Array,
    size: int,
    dialect: int,
    rows: Array,
    features: Array,
    groups: Array,
    group: Array,
    offsets: Array,
    origin: Array,
    flaws: Array,
) -> tuple[int, int]:
    # Closures, because a helper that is passed an array counts references, which doubles the time here.
    def digits_end(at: int) -> int:
        while 48 <= text[U(at)] <= 57:
            at += 1
        return at

    def unpadded(first: int, last: int) -> int:
        """Where a name starts. One of digits alone is a number, so 05 is 5."""
        if text[U(first)] == 48 and digits_end(first) == last:
            while first < last - 1 and text[U(first)] == 48:
                first += 1
        return first

    def mark_row(row: int, cell: int, first: int, last: int) -> None:
        rows[0, U(row), cell], rows[1, U(row), cell] = first, last

    def mark_group(index: int, cell: int, first: int, last: int) -> None:
        groups[0, U(index), cell], groups[1, U(index), cell] = first, last

    def mark_feature(index: int, cell: int, first: int, last: int) -> None:
        features[0, U(index), cell], features[1, U(index), cell] = first, last

    at = row = count = group_count = 0
    stop = _BAR if dialect == VW else _HASH
    while at < size:
        origin[row], tokens, barred = at, 0, False
        while text[U(at)] != _NEWLINE:
            if text[U(at)] <= 32:
                at += 1
                continue
            if dialect != VW and text[U(at)] == _HASH:
                while text[U(at)] != _NEWLINE:
                    at += 1
                break
            opens = text[U(at)] == _BAR and dialect == VW
            at += opens
            first, colon, colons = at, at, 0
            while text[U(at)] > 32 and text[U(at)] != stop:
                if text[U(at)] == _COLON:
                    colon, colons = (colon if colons and dialect == VW else at), colons + 1
                at += 1
            name_end, value, flaw = (colon, colon + 1, 0) if colons else (at, at, 0)
            tokens += 1
            if opens:
                mark_group(group_count, NAME, first, name_end)
                mark_group(group_count, VALUE, value, at)
                group_count, barred = group_count + 1, True
                flaw = BAD_FEATURE if colons > 1 else 0
            elif dialect == VW and not barred:
                tagged = text[first] == _APOSTROPHE
                if tagged or text[at] == _BAR:
                    mark_row(row, TAG, first + tagged, at)
                elif tokens <= 3 and rows[1, row, TAG] == 0:
                    mark_row(row, BASE if tokens == 3 else tokens - 1, first, at)
                else:
                    flaw = CROWDED
            elif dialect != VW and tokens == 1 and not colons:
                mark_row(row, LABEL, first, at)
            elif dialect != VW and name_end == first + 3 and text[first] == 113 and text[first + 1] == 105:
                mark_row(row, TAG, value, at)
                flaw = 0 if colons and text[first + 2] == 100 else BAD_FEATURE
            else:
                name = first
                valid = colons <= 1 or dialect == VW
                if dialect == LIBFFM:
                    name = digits_end(first) + 1
                    valid = colons == 2 and name > first + 1 and text[U(name - 1)] == _COLON
                    mark_group(group_count, NAME, unpadded(first, name - 1), name - 1)
                    mark_group(group_count, VALUE, at, at)
                    group_count += 1
                if dialect != VW:
                    valid &= colons > 0 and digits_end(name) == name_end
                if valid and name < name_end and not (colons and value == at):
                    mark_feature(count, NAME, unpadded(name, name_end), name_end)
                    mark_feature(count, VALUE, value, at)
                    group[U(count)] = group_count - 1
                    count += 1
                else:
                    flaw = BAD_FEATURE
            if flaw and not flaws[row, 0]:
                flaws[row, 0], flaws[row, 1], flaws[row, 2] = flaw, first, at
        at += 1
        if tokens:
            if dialect == VW and not barred:
                flaws[row, 0] = NO_BAR
            row += 1
            offsets[row] = count
    return row, group_count

"""The kernel that splits libsvm, libffm and Vowpal Wabbit text into cells.

A *group* is a namespace of Vowpal Wabbit or a field of libffm. In the kernel, `at` is the position of the
next byte to read, and `U(i)` is an unsigned index. Bytes up to 32 are blanks, 48 to 57 are the digits, and
113, 105 and 100 spell `qid`.
"""

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import OFFSET, Array
from ctr.readers.formats.delimited_kernels import count_lines
from ctr.readers.values.cells import PADDING, POSITION

U = np.uint64
LIBSVM, LIBFFM, VW = range(3)
# The cells of a row. In libsvm and libffm, TAG holds the query.
LABEL, WEIGHT, TAG, BASE = range(4)
# The cells of a feature or a group.
NAME, VALUE = range(2)
# What can be wrong with a line. 0 means nothing.
BAD_FEATURE, NO_BAR, TOO_MUCH_BEFORE_BAR = range(1, 4)
_NEWLINE, _HASH, _APOSTROPHE, _COLON, _BAR = b"\n#':|"


class SparseSpans:
    """The positions of the tokens in padded text of a sparse format.

    Attributes:
        rows, features, groups: The bounds of their cells, each of shape (2, count, cells). The first axis
            has the starts and then the ends.
        origin: The first byte of each row.
        offsets: Row i has the features `offsets[i]:offsets[i + 1]`.
        group: For each feature, the index of the group that it is in.
        flaws: For each row, what is wrong with it, if anything, and the start and end of the token at fault.
    """

    def __init__(self, text: Array, dialect: int) -> None:
        size = len(text) - PADDING
        lines = count_lines(text, size)
        # Every token ends at a blank, a bar or a hash, and no line has two that end at a hash.
        most_tokens = lines + np.count_nonzero(text <= 32) + np.count_nonzero(text == _BAR)
        rows = np.zeros((2, lines, 4), POSITION)
        features = np.empty((2, most_tokens, 2), POSITION)
        groups = np.empty((2, most_tokens if dialect != LIBSVM else 0, 2), POSITION)
        group = np.empty(most_tokens, POSITION)
        offsets = np.zeros(lines + 1, OFFSET)
        origin = np.empty(lines, np.int64)
        flaws = np.zeros((lines, 3), np.int64)
        row_count, group_count = _tokenise(
            text, size, dialect, rows, features, groups, group, offsets, origin, flaws
        )
        feature_count = offsets[row_count]
        self.rows = rows[:, :row_count]
        self.features = features[:, :feature_count]
        self.groups = groups[:, :group_count]
        self.origin = origin[:row_count]
        self.offsets = offsets[: row_count + 1]
        self.group = group[:feature_count]
        self.flaws = flaws[:row_count]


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
    """Fill the arrays of `SparseSpans`, and return the numbers of rows and of groups."""

    # These helpers are closures because passing an array to a function counts references, which doubles
    # the time here.
    def digits_end(at: int) -> int:
        while 48 <= text[U(at)] <= 57:
            at += 1
        return at

    def after_zeros(first: int, last: int) -> int:
        """Return where a name starts. A name of digits alone loses its leading zeros, so 05 is 5."""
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
        origin[row] = at
        tokens = 0
        seen_bar = False
        while text[U(at)] != _NEWLINE:
            if text[U(at)] <= 32:
                at += 1
                continue
            if dialect != VW and text[U(at)] == _HASH:
                while text[U(at)] != _NEWLINE:
                    at += 1
                break
            opens_namespace = text[U(at)] == _BAR and dialect == VW
            at += opens_namespace
            first = at
            colon = at  # The value follows the token's first colon in Vowpal Wabbit, and otherwise its last.
            colons = 0
            while text[U(at)] > 32 and text[U(at)] != stop:
                if text[U(at)] == _COLON:
                    colon = colon if colons and dialect == VW else at
                    colons += 1
                at += 1
            name_end, value = (colon, colon + 1) if colons else (at, at)
            flaw = 0
            tokens += 1
            if opens_namespace:
                mark_group(group_count, NAME, first, name_end)
                mark_group(group_count, VALUE, value, at)
                group_count += 1
                seen_bar = True
                flaw = BAD_FEATURE if colons > 1 else 0
            elif dialect == VW and not seen_bar:
                tagged = text[first] == _APOSTROPHE
                if tagged or text[at] == _BAR:
                    mark_row(row, TAG, first + tagged, at)
                elif tokens <= 3 and rows[1, row, TAG] == 0:
                    mark_row(row, BASE if tokens == 3 else tokens - 1, first, at)
                else:
                    flaw = TOO_MUCH_BEFORE_BAR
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
                    mark_group(group_count, NAME, after_zeros(first, name - 1), name - 1)
                    mark_group(group_count, VALUE, at, at)
                    group_count += 1
                if dialect != VW:
                    valid &= colons > 0 and digits_end(name) == name_end
                if valid and name < name_end and not (colons and value == at):
                    mark_feature(count, NAME, after_zeros(name, name_end), name_end)
                    mark_feature(count, VALUE, value, at)
                    group[U(count)] = group_count - 1
                    count += 1
                else:
                    flaw = BAD_FEATURE
            if flaw and not flaws[row, 0]:
                flaws[row, 0] = flaw
                flaws[row, 1], flaws[row, 2] = first, at
        at += 1
        if tokens:
            if dialect == VW and not seen_bar:
                flaws[row, 0] = NO_BAR
            row += 1
            offsets[row] = count
    return row, group_count

"""Formats batches of tokens as lines of libffm, libsvm or Vowpal Wabbit text."""

from dataclasses import replace
from typing import Literal

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import NUMBER, OFFSET, SLOT, Array, Batch

Format = Literal["libffm", "libsvm", "vw"]

_SPACE, _COLON, _BAR, _NEWLINE, _ZERO, _ONE = b" :|\n01"
_TOKEN_BYTES = 25  # two numbers of ten digits, the marks between them, and a value of 1


def as_text(batch: Batch, format: Format) -> memoryview:
    """Return one line for each row, with feature indices counted from 1.

    For Vowpal Wabbit, each token's field must be the character code of its namespace's letter.
    """
    if format == "libsvm":
        batch = _sorted_by_slot(batch)
    prefix_offsets, prefixes = _line_prefixes(batch, format)
    value_offsets, values = _strings(batch.value[batch.value != 1])
    text = np.empty(len(prefixes) + len(values) + _TOKEN_BYTES * (len(batch) + len(batch.slot)), np.uint8)
    size = _write_lines(
        batch.offsets, batch.field, batch.slot, batch.value, prefix_offsets, prefixes, value_offsets, values,
        format == "libffm", format == "vw", text,
    )  # fmt: skip
    return text[:size].data


def _sorted_by_slot(batch: Batch) -> Batch:
    """Return the batch with each row's slots ascending and repeated slots summed, as libsvm demands."""
    from scipy.sparse import csr_array

    shape = len(batch), int(batch.slot.max(initial=0)) + 1
    matrix = csr_array((batch.value, batch.slot, batch.offsets), shape, copy=True)
    matrix.sum_duplicates()
    return replace(
        batch, offsets=matrix.indptr.astype(OFFSET), slot=matrix.indices.astype(SLOT), value=matrix.data
    )


def _line_prefixes(batch: Batch, format: Format) -> tuple[Array, Array]:
    """Return the text before each row's features, as `_strings`: the label, and for Vowpal Wabbit any weight.

    libffm and libsvm need a label even where none is known, so they get 0.
    """
    if format != "vw":
        return _strings(np.zeros(len(batch), NUMBER) if batch.label is None else batch.label)
    if batch.label is None:
        return _strings(np.full(len(batch), ""))
    weights = [] if batch.weight is None or (batch.weight == 1).all() else [batch.weight]
    return _strings(2 * batch.label - 1, *weights)


def _strings(*columns: Array) -> tuple[Array, Array]:
    """Return the offsets and bytes of each row's values, in their shortest form and with spaces between."""
    import pyarrow as pa
    import pyarrow.compute as pc

    joined = pc.binary_join_element_wise(*(pa.array(column).cast(pa.string()) for column in columns), " ")
    _, offsets, text = joined.buffers()
    return np.frombuffer(offsets, np.int32).copy(), np.frombuffer(text, np.uint8).copy()


@inline
def _put_number(text: Array, position: int, number: int) -> int:
    """Write a non-negative integer in decimal at `position`, and return the position after it."""
    rest = np.uint32(number)
    digits = 1
    for power in (10, 100, 1000, 10**4, 10**5, 10**6, 10**7, 10**8, 10**9):
        digits += number >= power
    for place in range(digits):
        text[np.uint64(position + digits - 1 - place)] = _ZERO + rest % np.uint32(10)
        rest = np.uint32(rest // np.uint32(10))
    return position + digits


@inline
def _put_string(text: Array, position: int, offsets: Array, strings: Array, index: int) -> int:
    """Copy string number `index` to `position`, and return the position after it."""
    for source in range(offsets[index], offsets[index + 1]):
        text[position] = strings[source]
        position += 1
    return position


@kernel
def _write_lines(
    offsets: Array, field: Array, slot: Array, value: Array, prefix_offsets: Array, prefixes: Array,
    value_offsets: Array, values: Array, fields: bool, namespaces: bool, text: Array,
) -> int:  # fmt: skip
    """Write the rows into `text`, and return the number of bytes written.

    `values` holds the text of each value other than 1, in order. `fields` asks for libffm's `field:` before
    each index, and `namespaces` for Vowpal Wabbit's `|letter` before each run of tokens of one field.
    """
    end = next_value = 0
    for row in range(len(offsets) - 1):
        end = _put_string(text, end, prefix_offsets, prefixes, row)
        namespace = -1
        for t in range(offsets[row], offsets[row + 1]):
            text[end] = _SPACE
            end += 1
            if namespaces and field[t] != namespace:
                namespace = field[t]
                text[end], text[end + 1], text[end + 2] = _BAR, namespace, _SPACE
                end += 3
            if fields:
                end = _put_number(text, end, field[t]) + 1
                text[end - 1] = _COLON
            end = _put_number(text, end, slot[t] + 1)
            if value[t] != 1:
                text[end] = _COLON
                end = _put_string(text, end + 1, value_offsets, values, next_value)
                next_value += 1
            elif not namespaces:
                text[end], text[end + 1] = _COLON, _ONE
                end += 2
        if namespaces and namespace < 0:  # without a bar, the label would be read as a feature
            text[end], text[end + 1] = _SPACE, _BAR
            end += 2
        text[end] = _NEWLINE
        end += 1
    return end

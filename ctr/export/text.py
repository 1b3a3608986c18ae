"""Batches of tokens as lines of libffm, libsvm or Vowpal Wabbit text."""

from dataclasses import replace
from typing import Literal

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import NUMBER, OFFSET, SLOT, Array, Batch

Format = Literal["libffm", "libsvm", "vw"]

_SPACE, _COLON, _BAR, _NEWLINE, _ZERO, _ONE = b" :|\n01"
_TOKEN_BYTES = 25  # two numbers of ten digits, the marks between them, and a value of 1


def as_text(batch: Batch, format: Format) -> memoryview:
    """One line a row, with indices from 1. For Vowpal Wabbit, each field is the letter of a namespace."""
    batch = _ascending(batch) if format == "libsvm" else batch
    heads, values = _heads(batch, format), _strings(batch.value[batch.value != 1])
    text = np.empty(len(heads[1]) + len(values[1]) + _TOKEN_BYTES * (len(batch) + len(batch.slot)), np.uint8)
    tokens = (batch.offsets, batch.field, batch.slot, batch.value)
    return text[: _write_lines(*tokens, *heads, *values, format == "libffm", format == "vw", text)].data


def _ascending(batch: Batch) -> Batch:
    """Each row's slots in order and once each, as libsvm demands."""
    from scipy.sparse import csr_array

    shape = len(batch), int(batch.slot.max(initial=0)) + 1
    matrix = csr_array((batch.value, batch.slot, batch.offsets), shape, copy=True)
    matrix.sum_duplicates()
    slots, offsets = matrix.indices.astype(SLOT), matrix.indptr.astype(OFFSET)
    return replace(batch, offsets=offsets, slot=slots, value=matrix.data)


def _heads(batch: Batch, format: Format) -> tuple[Array, Array]:
    """What stands before each row's features. libffm and libsvm want a label even where none is known."""
    if format != "vw":
        return _strings(np.zeros(len(batch), NUMBER) if batch.label is None else batch.label)
    if batch.label is None:
        return _strings(np.full(len(batch), ""))
    weights = [] if batch.weight is None or (batch.weight == 1).all() else [batch.weight]
    return _strings(2 * batch.label - 1, *weights)


def _strings(*columns: Array) -> tuple[Array, Array]:
    """The offsets and bytes of each row's values, in their shortest spelling and with spaces between."""
    import pyarrow as pa
    import pyarrow.compute as pc

    joined = pc.binary_join_element_wise(*(pa.array(column).cast(pa.string()) for column in columns), " ")
    _, offsets, text = joined.buffers()
    return np.frombuffer(offsets, np.int32).copy(), np.frombuffer(text, np.uint8).copy()


@inline
def _put_number(text: Array, at: int, number: int) -> int:
    rest, digits = np.uint32(number), 1
    for power in (10, 100, 1000, 10**4, 10**5, 10**6, 10**7, 10**8, 10**9):
        digits += number >= power
    for place in range(digits):
        text[np.uint64(at + digits - 1 - place)] = _ZERO + rest % np.uint32(10)
        rest = np.uint32(rest // np.uint32(10))
    return at + digits


@inline
def _put_string(text: Array, at: int, offsets: Array, strings: Array, which: int) -> int:
    for source in range(offsets[which], offsets[which + 1]):
        text[at] = strings[source]
        at += 1
    return at


@kernel
def _write_lines(
    offsets: Array, field: Array, slot: Array, value: Array, head_offsets: Array, heads: Array,
    value_offsets: Array, values: Array, fields: bool, namespaces: bool, text: Array,
) -> int:  # fmt: skip
    at = spelt = 0
    for row in range(len(offsets) - 1):
        at, namespace = _put_string(text, at, head_offsets, heads, row), -1
        for t in range(offsets[row], offsets[row + 1]):
            text[at] = _SPACE
            at += 1
            if namespaces and field[t] != namespace:
                namespace = field[t]
                text[at], text[at + 1], text[at + 2] = _BAR, namespace, _SPACE
                at += 3
            if fields:
                at = _put_number(text, at, field[t]) + 1
                text[at - 1] = _COLON
            at = _put_number(text, at, slot[t] + 1)
            if value[t] != 1:
                text[at] = _COLON
                at, spelt = _put_string(text, at + 1, value_offsets, values, spelt), spelt + 1
            elif not namespaces:
                text[at], text[at + 1] = _COLON, _ONE
                at += 2
        if namespaces and namespace < 0:  # without a bar, the label would be read as a feature
            text[at], text[at + 1] = _SPACE, _BAR
            at += 2
        text[at] = _NEWLINE
        at += 1
    return at

"""Short ways to read data and compare rows."""

import numpy as np

from ctr.dataset.rows import Rows
from ctr.readers import open_source
from ctr.readers.values.cells import Cells
from ctr.schema import Column, ReadOptions, Roles, Schema


def schema_of(**kinds):
    return Schema(tuple(Column(name, kind) for name, kind in kinds.items()), "click")


def infer(data, label="click", options=None, **roles):
    return open_source(data, options or ReadOptions()).infer(Roles(label=label, **roles))


def read(data, schema=None, *, labelled=True, keep=(), threads=1, **options):
    source = open_source(data, ReadOptions(**options))
    schema = schema or source.infer(Roles(label="click"))
    return Rows.concat(list(source.rows(schema, labelled=labelled, keep=keep, threads=threads)))


def keys_of(*texts):
    return Cells.of(list(texts)).keys()[:, 0].tolist()


def items_of(rows):
    """Each row's (column, key, value) triples."""
    items = rows.items
    triples = list(zip(items.column.tolist(), items.key.tolist(), items.value.tolist(), strict=True))
    return [triples[items.offsets[row] : items.offsets[row + 1]] for row in range(len(rows))]


def assert_same(rows, expected):
    assert rows.state().keys() == expected.state().keys()
    for name, array in expected.state().items():
        np.testing.assert_array_equal(rows.state()[name], array, err_msg=name, strict=True)
        assert rows.state()[name].flags.c_contiguous, name
        assert rows.state()[name].flags.writeable, name

"""Tells Dask how large our results are, since it places tasks and limits transfers by size."""

from ctr.dataset.rows import Rows
from ctr.errors import require
from ctr.features import Encoded, Encoder
from ctr.model.ensemble import Ensemble

sizeof = require("dask.sizeof", "dask").sizeof


@sizeof.register((Ensemble, Encoder, Rows))
def _state_bytes(value: Ensemble | Encoder | Rows) -> int:
    return sum(array.nbytes for array in value.state().values())


@sizeof.register(Encoded)
def _matrix_bytes(value: Encoded) -> int:
    return value.matrix.nbytes

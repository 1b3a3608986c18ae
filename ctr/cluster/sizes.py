"""Registers estimates of our objects' sizes with Dask, which uses them to place tasks and limit transfers.

Importing this module is enough. Each estimate counts only the object's largest arrays.
"""

from ctr.cluster.rounds import Update
from ctr.dataset.rows import Rows
from ctr.errors import require
from ctr.features import Encoded, Encoder
from ctr.model.ensemble import Ensemble
from ctr.training.examples import Examples

sizeof = require("dask.sizeof", "dask").sizeof


@sizeof.register(Encoder)
def _encoder_bytes(value: Encoder) -> int:
    return value.vocabulary_bytes


@sizeof.register(Ensemble)
def _ensemble_bytes(value: Ensemble) -> int:
    return sizeof(value.encoder) + sum(sizeof(member.state()) for member in value.members.values())


@sizeof.register(Update)
def _update_bytes(value: Update) -> int:
    return sizeof(value.encoder) + sizeof(value.members)


@sizeof.register(Rows)
def _rows_bytes(value: Rows) -> int:
    return value.nbytes


@sizeof.register(Encoded)
def _encoded_bytes(value: Encoded) -> int:
    return value.matrix.nbytes


@sizeof.register(Examples)
def _examples_bytes(value: Examples) -> int:
    return sizeof(value.encoded)

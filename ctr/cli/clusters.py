"""The options of the commands that can run on a Dask cluster."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ctr.cluster import Cluster

Address = Annotated[
    str | None,
    Option(
        "--cluster",
        metavar="ADDRESS",
        help="Work on the Dask scheduler at this address; local starts a worker for each of --threads.",
    ),
]
Shards = Annotated[
    int | None,
    Option(
        min=1, metavar="N", help="Copies of each learner on --cluster. Default: 8, or one a worker thread."
    ),
]


def optional_cluster(address: str | None, threads: int | None) -> "AbstractContextManager[Cluster | None]":
    """Return a context manager that connects to the cluster that --cluster names, or else gives None."""
    if address is None:
        return nullcontext()
    from ctr.cluster import connect

    return connect(address, threads)

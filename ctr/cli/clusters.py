"""The options of the commands that can run on a Dask cluster."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

from ctr.cli.help import Section, option

if TYPE_CHECKING:
    from ctr.cluster import Cluster

Address = Annotated[
    str | None,
    option(
        "--cluster ADDRESS",
        Section.RESOURCES,
        "The address of a Dask scheduler, or local to start a worker for each thread.",
    ),
]
Shards = Annotated[
    int | None,
    option(
        "--shards N",
        Section.RESOURCES,
        "Copies of each learner on the cluster. Default: 8, or its threads if they are more.",
        min=1,
    ),
]


def optional_cluster(address: str | None, threads: int | None) -> "AbstractContextManager[Cluster | None]":
    """Return a context manager that connects to the cluster that --cluster names, or else gives None."""
    if address is None:
        return nullcontext()
    from ctr.cluster import connect

    return connect(address, threads)

"""Training and scoring on a Dask cluster. See docs/cluster.md."""

from ctr.cluster import sizes  # noqa: F401  # workers import this package with their first task
from ctr.cluster.scoring import evaluate, map_rows, predict
from ctr.cluster.training import train
from ctr.cluster.workers import Cluster, connect

__all__ = ["Cluster", "connect", "evaluate", "map_rows", "predict", "train"]

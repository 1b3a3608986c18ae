"""Training and scoring on a Dask cluster. See docs/cluster.md."""

from ctr.cluster.scoring import map_rows, predict
from ctr.cluster.training import train
from ctr.cluster.workers import Cluster, connect

__all__ = ["Cluster", "connect", "map_rows", "predict", "train"]

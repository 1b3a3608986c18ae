"""The settings of an ensemble of trees."""

from dataclasses import dataclass
from typing import Literal

from ctr._core.checking import between
from ctr.members.member import MemberSettings

Objective = Literal["logistic", "squared", "multiclass", "gbrank", "lambdarank"]


@dataclass(frozen=True)
class TreeSettings(MemberSettings):
    kind: Literal["gbdt", "forest", "adaboost"] = "gbdt"
    trees: int = between(300, 1, 100_000)
    leaves: int = between(16, 2, 65_536)
    learning_rate: float = between(0.05, 1e-6, 10)
    min_rows: int = between(20, 1)
    row_sample: float = between(1.0, 1e-3, 1)
    column_sample: float = between(1.0, 1e-3, 1)
    l1: float = between(0.0, 0)
    l2: float = between(0.0, 0)
    bins: int = between(255, 2, 65_535)
    random_splits: bool = False

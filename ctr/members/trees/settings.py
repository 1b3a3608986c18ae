"""The settings of an ensemble of trees."""

from dataclasses import dataclass
from typing import Literal

from ctr._core.checking import between
from ctr.members.member import MemberSettings

Objective = Literal["logistic", "squared", "multiclass", "gbrank", "lambdarank"]


@dataclass(frozen=True)
class TreeSettings(MemberSettings):
    """The settings of a `gbdt`, `forest` or `adaboost` member, or of the trees that give leaf tokens.

    Attributes:
        kind: Gradient boosting, a random forest or Gentle AdaBoost.
        trees: The number of rounds. A round adds one tree, or one for each class of a multiclass objective.
        leaves: The largest number of leaves in a tree.
        learning_rate: The factor by which boosting shrinks each tree. A random forest ignores it.
        min_rows: The smallest number of rows in a leaf.
        row_sample: The share of rows that each tree is grown on. For a random forest, 1 means the share of
            distinct rows in a bootstrap sample, about 63%.
        column_sample: The share of features that each tree may use; in a random forest, each split.
        l1: The L1 penalty on leaf values.
        l2: The L2 penalty on leaf values.
        bins: The largest number of histogram bins for a feature.
        random_splits: Whether to try only one random threshold for each feature, as extra trees do.
    """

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

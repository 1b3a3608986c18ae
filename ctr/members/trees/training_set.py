"""Validates the rows, labels, weights and groups that trees are grown on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr.errors import DataError, SettingError
from ctr.members.trees.forest import as_matrix
from ctr.members.trees.settings import Objective
from ctr.metrics.entropy import logit_losses

RANKING = ("gbrank", "lambdarank")
# LightGBM's limits for ranking. GBRank has the same limit on a group's rows, since its cost is their square.
_MOST_GRADE = 30
_MOST_GROUP_ROWS = 10_000
_MOST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class TreeTrainingSet:
    """Validated rows. For ranking, each group's rows are adjacent, and `sizes` has the size of each group."""

    X: Any
    y: np.ndarray
    weight: np.ndarray | None
    sizes: np.ndarray | None

    def log_loss(self, logits: np.ndarray) -> float:
        """Return the rows' mean log loss, given a logit for each."""
        return float(np.average(logit_losses(self.y, logits), weights=self.weight))


def training_set(
    objective: Objective, X: Any, y: Any, weight: Any = None, groups: Any = None
) -> TreeTrainingSet:
    """Check the data against the objective, and return it in the form that LightGBM takes."""
    X = as_matrix(X)
    if 0 in X.shape:
        raise DataError(f"trees need at least one row and one feature, but X has the shape {X.shape}")
    y = _checked_numbers(y, "label", X.shape[0])
    _check_labels(y, objective)
    if weight is not None:
        weight = _checked_numbers(weight, "weight", len(y))
        _refuse_rows(weight, weight < 0, "weights cannot be negative")
        if not weight.any():
            raise DataError("all the weights are zero")
    if objective not in RANKING:
        if groups is not None:
            raise SettingError(f"groups are for the objectives gbrank and lambdarank, not for {objective}")
        return TreeTrainingSet(X, y, weight, None)
    order, sizes = _order_by_group(groups, len(y), objective)
    return TreeTrainingSet(X[order], y[order], None if weight is None else weight[order], sizes)


def _checked_numbers(values: Any, name: str, rows: int) -> np.ndarray:
    """Return `values` as float64, checking that there is one for each row and that float32 can hold them."""
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name}s must be numbers: {error}") from None
    if numbers.shape != (rows,):
        raise DataError(f"expected one {name} for each of {rows} rows, not the shape {numbers.shape}")
    _refuse_rows(numbers, ~(np.abs(numbers) <= _MOST_NUMBER), f"{name}s must be finite in float32")
    return numbers


def _refuse_rows(values: np.ndarray, wrong: np.ndarray, rule: str) -> None:
    """If any row is marked `wrong`, raise an error that states the rule and names the first such row."""
    if wrong.any():
        raise DataError(f"{rule}, but row {wrong.argmax() + 1} has {values[wrong.argmax()]:g}")


def _check_labels(y: np.ndarray, objective: Objective) -> None:
    if objective == "logistic":
        _refuse_rows(
            y, (y < 0) | (y > 1), "the logistic objective needs labels 0 and 1, or click rates between"
        )
    elif objective == "multiclass":
        _refuse_rows(
            y, (y < 0) | (y % 1 != 0), "the multiclass objective needs classes numbered 0, 1, 2, ..."
        )
    elif objective == "lambdarank":
        wrong = y[(y < 0) | (y % 1 != 0) | (y > _MOST_GRADE)]
        if len(wrong):
            raise DataError(
                f"lambdarank, unlike gbrank, needs whole grades from 0 to {_MOST_GRADE}, not {wrong[0]:g}"
            )


def _order_by_group(groups: Any, rows: int, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """Return the row order that makes each group's rows adjacent, and the groups' sizes."""
    if groups is None or np.shape(groups) != (rows,):
        raise DataError(
            f"{objective} needs groups: the id of the query or request of each of the {rows} rows"
        )
    ids, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if sizes.max() > _MOST_GROUP_ROWS:
        raise DataError(
            f"group {ids[sizes.argmax()]} has {sizes.max():,} rows, and the limit is {_MOST_GROUP_ROWS:,}; "
            "a group should be one query or request"
        )
    return np.argsort(group, kind="stable"), sizes

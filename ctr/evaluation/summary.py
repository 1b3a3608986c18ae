"""What an evaluation found, as plain frozen records. An undefined number is NaN here and null in JSON."""

import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from ctr.metrics.estimates import Bin, Difference, Estimate, RankingCurve, Verdict

Bias = Literal["over", "under", "none", "too few"]
_DEAD_SHARE = 0.1


@dataclass(frozen=True)
class Scored:
    """Holds metrics by name. `result.auc` is short for `result.metrics["auc"].value`."""

    metrics: dict[str, Estimate]

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(f"{type(self).__name__} has no {name!r}")
        return self.metrics[name].value


@dataclass(frozen=True)
class Slice(Scored):
    """The rows that share a value or a time window.

    Each interval stands alone. `bias` and `verdict` are corrected for the number of slices tested.
    """

    value: str
    rows: int
    positives: int
    click_rate: float
    predicted_rate: float
    too_few: bool
    bias: Bias = "too few"
    """Whether the model predicts more clicks than happened (`over`) or fewer (`under`)."""
    against: Scored | None = None
    log_loss_difference: Difference | None = None
    verdict: Verdict | None = None
    start: float | None = None
    """Where a time window starts, in epoch seconds."""

    @property
    def is_dead(self) -> bool:
        """Whether it has hardly any of its predicted clicks, as when they are not being logged."""
        return self.bias == "over" and self.click_rate < _DEAD_SHARE * self.predicted_rate


@dataclass(frozen=True)
class Comparison:
    """This model beside another."""

    verdict: Verdict
    differences: dict[str, Difference]
    against: "Evaluation"
    worse: tuple[str, ...] = ()
    """The metrics behind a verdict of `worse`."""


@dataclass(frozen=True)
class MemberEvaluation(Scored):
    """One member of a stack. The difference is its log loss minus the stack's."""

    name: str
    stack_weight: float
    log_loss_difference: Difference


@dataclass(frozen=True)
class Shift:
    """A column's shares of unseen and missing values, in these rows and in training. NaN where unknown."""

    column: str
    unseen: float = math.nan
    missing: float = math.nan
    training_unseen: float = math.nan
    training_missing: float = math.nan

    @property
    def change(self) -> float:
        """The larger of the rise in unseen values and the move, either way, in missing ones."""
        unseen, missing = np.nan_to_num(
            [self.unseen - np.nan_to_num(self.training_unseen), self.missing - self.training_missing]
        )
        return float(max(unseen, abs(missing)))


class Result:
    """A record that can be written as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data that strict JSON can hold. Each metric is a number, with its interval in `intervals`."""
        return _plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


@dataclass(frozen=True)
class Evaluation(Scored, Result):
    """The result of `evaluate`."""

    name: str
    rows: int
    positives: int
    click_rate: float
    too_few: bool
    clusters: int | None = None
    groups: int | None = None
    k: int | None = None
    """The depth of NDCG."""
    notes: tuple[str, ...] = ()
    training_rows: bool = False
    """Whether the rows look like those that the model learned from, which would flatter it."""
    judged: tuple[str, ...] = ()
    """The metrics that a verdict was asked to rest on, if any."""
    comparison: Comparison | None = None
    bins: tuple[Bin, ...] = field(default=(), repr=False)
    slices: dict[str, tuple[Slice, ...]] = field(default_factory=dict, repr=False)
    windows: tuple[Slice, ...] = field(default=(), repr=False)
    members: tuple[MemberEvaluation, ...] = field(default=(), repr=False)
    importance: dict[str, float] = field(default_factory=dict, repr=False)
    shift: tuple[Shift, ...] = field(default=(), repr=False)
    curve: RankingCurve | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Age:
    """One stretch of a replay. Age counts from the start of the first stretch."""

    age_seconds: float
    age_rows: int
    rows: int
    positives: int
    frozen_log_loss: float
    frozen_normalized_entropy: float
    online_log_loss: float
    difference: Difference
    """Online log loss minus frozen. It falls as the frozen model decays, however hard the rows are."""


@dataclass(frozen=True)
class Replay(Result):
    """The result of `replay`."""

    verdict: Verdict
    """Online against frozen."""
    gain: float
    """The share of the frozen model's log loss that learning saves."""
    difference: Difference
    """Online log loss minus frozen."""
    delay_seconds: float
    decay: tuple[Age, ...] = field(repr=False)
    online: Evaluation = field(repr=False)
    frozen: Evaluation = field(repr=False)


def _plain(item: Any) -> Any:
    if is_dataclass(item):
        parts = {part.name: getattr(item, part.name) for part in fields(item) if part.name != "curve"}
        metrics = parts.pop("metrics", None)
        if metrics is not None:
            counts = {name: parts[name] for name in ("name", "value", "rows", "positives") if name in parts}
            values = {name: metric.value for name, metric in metrics.items()}
            ends = {name: (m.low, m.high) if m.has_interval else None for name, m in metrics.items()}
            parts = counts | values | {"intervals": ends} | parts
        return _plain(parts)
    if isinstance(item, dict):
        return {name: _plain(value) for name, value in item.items()}
    if isinstance(item, tuple):
        return [_plain(value) for value in item]
    if isinstance(item, np.generic):
        item = item.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item

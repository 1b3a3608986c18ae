"""The results of an evaluation, as frozen records. An undefined number is NaN here, and null in JSON."""

import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from ctr.metrics.estimates import CalibrationBin, Difference, Estimate, RankingCurve, Verdict

Bias = Literal["over", "under", "none", "too few"]
# A slice is dead if it has less than this share of its predicted clicks.
DEAD_SHARE = 0.1


@dataclass(frozen=True)
class NamedMetrics:
    """A set of metrics whose values are also attributes: `result.auc` is `result.metrics["auc"].value`.

    Attributes:
        metrics: Each metric's value and interval, by name.
    """

    metrics: dict[str, Estimate]

    def __getattr__(self, name: str) -> float:
        # `self.metrics` would recurse while the object is being unpickled and has no fields yet.
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(f"{type(self).__name__} has no {name!r}")
        return self.metrics[name].value


@dataclass(frozen=True)
class Slice(NamedMetrics):
    """The metrics of the rows that share a column's value, or a window of time.

    `bias` and `verdict` are corrected for the number of slices tested. The intervals are not.

    Attributes:
        metrics: "log_loss", "normalized_entropy", "auc" and "calibration", each with its interval.
        value: The slice's name: a value, a range of numbers, or the start of a window.
        rows: The number of rows.
        positives: The number of positive rows.
        click_rate: The weighted share of positive rows.
        predicted_rate: The weighted mean of the probabilities.
        too_few: Whether there are too few positives, negatives or clusters for intervals.
        bias: "over" or "under" if the model predicts significantly more or fewer clicks than happened.
            Otherwise "none", or "too few" if there is too little data to say.
        stands_out: Whether that bias is the slice's own, and more than its share of a bias in all the rows.
        against: In a comparison, the baseline's log loss and normalized entropy on these rows.
        log_loss_difference: In a comparison, the model's log loss minus the baseline's.
        verdict: In a comparison, whether the model's log loss is significantly better or worse.
        start: For a window, its start in epoch seconds; NaN for the rows that have no time.
    """

    value: str
    rows: int
    positives: int
    click_rate: float
    predicted_rate: float
    too_few: bool
    bias: Bias = "too few"
    against: NamedMetrics | None = None
    log_loss_difference: Difference | None = None
    verdict: Verdict | None = None
    start: float | None = None
    stands_out: bool = False

    @property
    def is_dead(self) -> bool:
        """Whether hardly any of the predicted clicks happened, as when clicks are not being logged."""
        return self.bias == "over" and self.click_rate < DEAD_SHARE * self.predicted_rate


@dataclass(frozen=True)
class Comparison:
    """A paired comparison of a model with a baseline.

    Attributes:
        verdict: "better", "worse" or "tie"; or "too few" if there is too little data for intervals.
        differences: The model's value minus the baseline's, for each metric except the calibration error.
        against: The baseline's evaluation, without slices or windows.
        worse: The metrics that caused a verdict of "worse".
    """

    verdict: Verdict
    differences: dict[str, Difference]
    against: "Evaluation"
    worse: tuple[str, ...] = ()


@dataclass(frozen=True)
class MemberEvaluation(NamedMetrics):
    """The metrics of one member of a stacked model.

    Attributes:
        metrics: "log_loss", "normalized_entropy", "auc" and "calibration", each with its interval.
        name: The member's name.
        stack_weight: The member's weight in the stack.
        log_loss_difference: The member's log loss minus the stack's.
    """

    name: str
    stack_weight: float
    log_loss_difference: Difference


@dataclass(frozen=True)
class Shift:
    """How often a column's values are unseen or missing, now and in training. An unknown share is NaN.

    Attributes:
        column: The column's name.
        unseen: The share of the evaluated rows whose value the model has not seen.
        missing: The share of the evaluated rows that have no value.
        training_unseen: The share of unseen values in training's validation rows.
        training_missing: The share of missing values in training's validation rows.
    """

    column: str
    unseen: float = math.nan
    missing: float = math.nan
    training_unseen: float = math.nan
    training_missing: float = math.nan

    @property
    def change(self) -> float:
        """The larger of the rise in the unseen share and the absolute change in the missing share."""
        unseen_rise = np.nan_to_num(self.unseen - np.nan_to_num(self.training_unseen))
        missing_change = np.nan_to_num(self.missing - self.training_missing)
        return float(max(unseen_rise, abs(missing_change)))


@dataclass(frozen=True)
class PolicyEstimates:
    """The click rate that a log would have had if a model had chosen its actions.

    Attributes:
        ips: The inverse propensity estimate.
        snips: The self-normalised estimate. It is undefined if the model never chose as the log did.
        dr: The doubly robust estimate. It is undefined if the reward model has learned the rows.
        effective_rows: How many rows of the model's own log would tell as much.
        mean_importance: The mean importance weight, which is about 1 if the estimates can be trusted.
    """

    ips: Estimate
    snips: Estimate
    dr: Estimate
    effective_rows: float
    mean_importance: float


@dataclass(frozen=True)
class PolicyEvaluation(PolicyEstimates):
    """A model's `PolicyEstimates`, compared with a baseline model's or else with the log's own click rate.

    Attributes:
        ips, snips, dr, effective_rows, mean_importance: See `PolicyEstimates`.
        logged: The log's own click rate.
        verdict: "better", "worse" or "tie"; or None if the log cannot tell.
        difference: The doubly robust estimate minus the baseline's, if there is a verdict.
        obstacle: If there is no verdict, why not.
        against: The baseline model's estimates, if `against` was given.
        action: The column that the model chose.
        attributes: The other columns that changed with the action.
        candidates: The number of actions that it chose among.
    """

    logged: Estimate
    verdict: Verdict | None
    difference: Difference
    obstacle: str | None
    against: PolicyEstimates | None
    action: str
    attributes: tuple[str, ...]
    candidates: int


class JsonResult:
    """A base class for dataclasses that can be written as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to plain data that strict JSON can hold.

        Returns:
            Nested dicts and lists, with None for undefined numbers. Each metric is a number under its name,
            and its interval is under "intervals". The points of the ROC and lift curves are left out.
        """
        return _to_plain_data(self)

    def to_json(self) -> str:
        """Convert the result to JSON.

        Returns:
            The data of `to_dict`, as indented text.
        """
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


@dataclass(frozen=True, repr=False)
class Evaluation(NamedMetrics, JsonResult):
    """The result of `evaluate`, `evaluate_model` or `evaluate_scores`.

    Each metric's value is also an attribute: `result.auc` is `result.metrics["auc"].value`.

    Attributes:
        metrics: Each metric's value and 95% interval, by name: "log_loss", "normalized_entropy", "auc",
            "calibration", "pr_auc", "brier", "lift" and "calibration_error"; and with groups,
            "grouped_auc", "ndcg" and "mrr". An undefined number is NaN.
        name: The model's name.
        rows: The number of rows, or of impressions if the rows held counts.
        positives: The number of positive rows, or of clicks if the rows held counts.
        click_rate: The weighted share of positives.
        too_few: Whether there are too few positives, negatives or clusters for intervals.
        clusters: The number of clusters that the intervals allow for, if `unit` or `group` was given.
        groups: The number of groups, if `group` was given.
        k: The depth of NDCG, if `group` was given.
        notes: Sentences that help to interpret the result, such as why a metric is undefined.
        training_rows: Whether the rows look like the model's training rows, which would flatter it.
        judged: The metrics that the `metric` option named for the verdict, if any.
        comparison: The comparison with a baseline, if `against` was given.
        policy: What the model would earn by choosing, if `action` was given.
        bins: The calibration bins, from the lowest scores to the highest.
        slices: The slices of each `by` column.
        windows: The windows of time that have rows, in order.
        members: The metrics of each member, for a stack of several.
        importance: Each column's share of the model's importance, largest first.
        shift: Each column's shift since training, largest first.
        curve: The points of the ROC and lift curves, or None if there is only one class.
    """

    name: str
    rows: int
    positives: int
    click_rate: float
    too_few: bool
    clusters: int | None = None
    groups: int | None = None
    k: int | None = None
    notes: tuple[str, ...] = ()
    training_rows: bool = False
    judged: tuple[str, ...] = ()
    comparison: Comparison | None = None
    policy: PolicyEvaluation | None = None
    bins: tuple[CalibrationBin, ...] = ()
    slices: dict[str, tuple[Slice, ...]] = field(default_factory=dict)
    windows: tuple[Slice, ...] = ()
    members: tuple[MemberEvaluation, ...] = ()
    importance: dict[str, float] = field(default_factory=dict)
    shift: tuple[Shift, ...] = ()
    curve: RankingCurve | None = None

    def __repr__(self) -> str:
        text = f"log_loss={self.log_loss:.5f}, auc={self.auc:.4f}, calibration={self.calibration:.3f}"
        if self.comparison:
            text += f"; against {self.comparison.against.name!r}: {self.comparison.verdict}"
        return f"Evaluation({self.name!r} on {self.rows:,} rows: {text})"

    def _repr_html_(self) -> str:
        from ctr.evaluation.report.notebook import render_notebook

        return render_notebook(self)


@dataclass(frozen=True)
class DecayPoint:
    """The losses of the frozen and online models in one window of a replay.

    Attributes:
        age_seconds: The time from the start of the first window to that of this one; NaN with no times.
        age_rows: The number of rows in the earlier windows.
        rows: The number of rows in this window.
        positives: The number of positive rows in this window.
        frozen_log_loss: The log loss of the model that does not learn.
        frozen_normalized_entropy: The normalized entropy of the model that does not learn.
        online_log_loss: The log loss of the model that learns.
        difference: Online log loss minus frozen. It falls as the frozen model goes stale, however hard the
            window's rows are to predict.
    """

    age_seconds: float
    age_rows: int
    rows: int
    positives: int
    frozen_log_loss: float
    frozen_normalized_entropy: float
    online_log_loss: float
    difference: Difference


@dataclass(frozen=True, repr=False)
class Replay(JsonResult):
    """The result of `replay`, which compares an online model that learns with a frozen one that does not.

    Attributes:
        verdict: The verdict on the online model against the frozen one.
        gain: The share of the frozen model's log loss that learning saves.
        difference: Online log loss minus frozen, with its paired interval.
        delay_seconds: How long each label waited before it could be learned.
        decay: Both models' losses in each window of time, or in each tenth of a log that has no times.
        online: The evaluation of the online model, with the frozen one as its baseline.
        frozen: The evaluation of the frozen model.
    """

    verdict: Verdict
    gain: float
    difference: Difference
    delay_seconds: float
    decay: tuple[DecayPoint, ...]
    online: Evaluation
    frozen: Evaluation

    def __repr__(self) -> str:
        return f"Replay({self.online.rows:,} rows: verdict={self.verdict!r}, gain={self.gain:.4f})"

    def _repr_html_(self) -> str:
        return self.online._repr_html_()


def _to_plain_data(item: Any) -> Any:
    """Convert a result, or any part of one, to dicts, lists and Python scalars."""
    if is_dataclass(item):
        entries = {entry.name: getattr(item, entry.name) for entry in fields(item) if entry.name != "curve"}
        metrics = entries.pop("metrics", None)
        if metrics is not None:
            # The keys come in this order: the name and counts, the metrics, their intervals, and the rest.
            leading = {key: entries[key] for key in ("name", "value", "rows", "positives") if key in entries}
            values = {name: metric.value for name, metric in metrics.items()}
            intervals = {
                name: (metric.low, metric.high) if metric.has_interval else None
                for name, metric in metrics.items()
            }
            entries = leading | values | {"intervals": intervals} | entries
        return _to_plain_data(entries)
    if isinstance(item, dict):
        return {name: _to_plain_data(value) for name, value in item.items()}
    if isinstance(item, tuple):
        return [_to_plain_data(value) for value in item]
    if isinstance(item, np.generic):
        item = item.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item

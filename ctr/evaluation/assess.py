"""The `evaluate` function, which turns columns of labels and scores into an `Evaluation`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctr._core import progress
from ctr.errors import SettingError
from ctr.evaluation import gate, inputs, slices
from ctr.evaluation.inputs import Coded
from ctr.evaluation.summary import Comparison, Evaluation, MemberEvaluation, Shift
from ctr.metrics import grouped, losses
from ctr.metrics.estimates import MIN_POSITIVES, CalibrationBin, Estimate
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.metrics.reliability import reliability

ColumnLike = ArrayLike | str
"""A column's values, or its name in a frame."""
CategoriesLike = ColumnLike | Coded


def evaluate(
    labels: ColumnLike,
    scores: ColumnLike,
    *,
    data: Any = None,
    weight: ColumnLike | None = None,
    impressions: ColumnLike | None = None,
    against: ColumnLike | None = None,
    group: CategoriesLike | None = None,
    unit: CategoriesLike | None = None,
    by: CategoriesLike | list[str] | Mapping[str, CategoriesLike] | None = None,
    time: ColumnLike | None = None,
    every: float | str | timedelta | None = None,
    k: int | None = None,
    metric: str | Sequence[str] = (),
    name: str | None = None,
    against_name: str | None = None,
    members: Mapping[str, tuple[ColumnLike, float]] | None = None,
    importance: Mapping[str, float] | None = None,
    shift: Iterable[Shift] = (),
) -> Evaluation:
    """Measure click probabilities against what happened, with 95% confidence intervals.

    Each column is an array or series with one value for each row, or the name of a column of `data`.

    Args:
        labels: The outcome of each row: 0/1, -1/1, true/false or yes/no.
        scores: The predicted probability of the positive class.
        data: A pandas or polars frame, an Arrow table or stream, or a dict of arrays, in which names are
            looked up.
        weight: Sampling or importance weights. Only their ratios matter. Rows of weight 0 are left out.
        impressions: The number of impressions that each row stands for. `labels` then holds numbers of
            clicks, and the result is as if each impression were a row. Excludes `weight` and `group`.
        against: A baseline's probabilities for the same rows. Adds a paired comparison.
        group: The user or request of each row. Adds grouped AUC, NDCG@`k` and MRR.
        unit: The cluster of each row. The intervals allow for dependence between the rows of a cluster.
            Defaults to `group`.
        by: Columns to slice the rows by: one column, a list of names in `data`, a frame, or a mapping from
            titles to columns.
        time: The time of each row, as datetimes, epoch seconds or text. Adds metrics in windows of time.
        every: The length of the windows: seconds, a timedelta, or text such as "6h". Needs `time`. The
            default is a round length that leaves most windows enough clicks.
        k: The depth of NDCG, 10 by default. Needs `group`.
        metric: The metric or metrics that a comparison's verdict rests on: "log_loss",
            "normalized_entropy", "brier", "auc", "pr_auc", "lift", "grouped_auc", "ndcg" or "mrr". By
            default, log loss is judged, and AUC and NDCG must not be worse. If only ranking metrics are
            named, `scores` and `against` may be any finite numbers.
        name: What to call the model. Defaults to the name of the `scores` column, or "model".
        against_name: What to call the baseline. Defaults to the name of the `against` column, or "baseline".
        members: For a stacked model, each member's probabilities and stack weight, by name.
        importance: Each column's share of the model's importance. It is only sorted and reported.
        shift: Each column's shift since training. It is only sorted and reported.

    Returns:
        The metrics with their intervals, and the comparison, slices and windows that were asked for.

    Raises:
        DataError: If there are no rows, or a column is absent, has the wrong length or holds a bad value.
        SettingError: If an option is invalid, or needs or excludes another.

    >>> rng = np.random.default_rng(0)
    >>> truth = rng.beta(1, 9, 5000)
    >>> result = evaluate(rng.random(5000) < truth, truth, against=np.full(5000, 0.1))
    >>> result.comparison.verdict
    'better'
    >>> result.metrics["auc"].low < result.auc < result.metrics["auc"].high
    True
    """
    if every is not None and time is None:
        raise SettingError(inputs.EVERY_NEEDS_TIME)
    if k is not None and group is None:
        raise SettingError(inputs.K_NEEDS_GROUP)
    if impressions is not None and (weight is not None or group is not None):
        raise SettingError(inputs.NOT_WITH_IMPRESSIONS)
    if k is None and group is not None:
        k = grouped.DEFAULT_K

    data = inputs.table(data)
    if impressions is None:
        checked = _CheckedInputs.of_labels(data, labels, weight)
    else:
        checked = _CheckedInputs.of_counts(data, labels, impressions)
    judged = gate.checked_metrics(metric, group is not None)
    read_scores = checked.numbers if gate.needs_only_order(judged) else checked.probabilities
    score = read_scores(scores, "scores")
    baseline_score = None if against is None else read_scores(against, "against")
    is_raw = _is_raw(score) or (baseline_score is not None and _is_raw(baseline_score))
    groups = checked.id_codes(group, "group")
    outcomes = checked.outcomes(groups if unit is None else checked.id_codes(unit, "unit"))
    slicings = {
        title: slices.by_column(title, column, outcomes.label) for title, column in checked.slice_columns(by)
    }
    windows = [] if time is None else [slices.by_time(checked.seconds(time), every, outcomes.positives)]

    with progress.step("Evaluating"):
        name = name or inputs.column(data, scores, "model")[1]
        result, statistics = _measure(name, outcomes, score, groups, k, is_raw)
        comparison = None
        if baseline_score is not None:
            against_name = against_name or inputs.column(data, against, "baseline")[1]
            if against_name == name:
                against_name += " (baseline)"
            baseline, baseline_statistics = _measure(
                against_name, outcomes, baseline_score, groups, k, is_raw
            )
            comparison = _compare(
                statistics, baseline_statistics, checked.with_given_counts(baseline), judged
            )
            del baseline_statistics
        loss = statistics["log_loss"]
        del statistics  # they hold each row's rank: free that memory before the slices are sorted
        sliced = slices.evaluate_slices(
            outcomes,
            score,
            baseline_score,
            [*slicings.values(), *windows],
            is_raw,
            result.metrics["calibration"],
        )
        return replace(
            checked.with_given_counts(result),
            judged=judged,
            comparison=comparison,
            slices=dict(zip(slicings, sliced, strict=False)),
            windows=sliced[-1] if windows else (),
            members=tuple(
                _measure_member(member, checked.probabilities(member_scores, member), stack_weight, loss)
                for member, (member_scores, stack_weight) in (members or {}).items()
            ),
            importance=dict(sorted((importance or {}).items(), key=lambda pair: -pair[1])),
            shift=tuple(sorted(shift, key=lambda column: -column.change)),
        )


@dataclass(frozen=True)
class _CheckedInputs:
    """The caller's labels and weights, with methods that read and check further columns of the same rows.

    Attributes:
        data: The frame in which column names are looked up, if any.
        label: The label of every given row.
        weight: The weight of every given row, if any.
        kept: The index that is applied to every column. It leaves out rows of weight 0. For counts, it
            selects a row twice if the row has both clicks and non-clicks.
        counts: The outcomes, if the caller gave counts of clicks and impressions.
    """

    data: Any
    label: np.ndarray
    weight: np.ndarray | None
    kept: np.ndarray | slice
    counts: Outcomes | None = None

    @staticmethod
    def of_counts(data: Any, clicks: ColumnLike, impressions: ColumnLike) -> "_CheckedInputs":
        values, clicks_name = inputs.column(data, clicks, "labels")
        clicked = inputs.numbers(values, clicks_name, rows=None, low=0)
        values, impressions_name = inputs.column(data, impressions, "impressions")
        shown = inputs.weights(values, len(clicked), impressions_name)
        assert shown is not None
        # No row may have more clicks than impressions.
        inputs.numbers(shown - clicked, f"{impressions_name} less {clicks_name}", rows=None, low=0)
        counts, kept = Outcomes.of_rates(clicked / np.where(shown > 0, shown, 1.0), shown, are_counts=True)
        return _CheckedInputs(data, clicked > 0, shown, kept, counts)

    @staticmethod
    def of_labels(data: Any, labels: ColumnLike, weight: ColumnLike | None) -> "_CheckedInputs":
        label = inputs.labels(*inputs.column(data, labels, "labels"))
        values, name = inputs.column(data, weight, "weight")
        weights = inputs.weights(values, len(label), name)
        kept = slice(None) if weights is None or weights.all() else weights > 0
        return _CheckedInputs(data, label, weights, kept)

    def outcomes(self, cluster: np.ndarray | None) -> Outcomes:
        """Return the outcomes of the kept rows, given their clusters."""
        if self.counts:
            return replace(self.counts, cluster=cluster)
        weight = None if self.weight is None else self.weight[self.kept]
        return Outcomes(self.label[self.kept], weight, cluster)

    def probabilities(self, given: ColumnLike, role: str) -> np.ndarray:
        return inputs.probabilities(*inputs.column(self.data, given, role), len(self.label))[self.kept]

    def numbers(self, given: ColumnLike, role: str) -> np.ndarray:
        return inputs.numbers(*inputs.column(self.data, given, role), len(self.label))[self.kept]

    def seconds(self, given: ColumnLike) -> np.ndarray:
        return inputs.seconds(*inputs.column(self.data, given, "time"), len(self.label))[self.kept]

    def id_codes(self, given: CategoriesLike | None, role: str) -> np.ndarray | None:
        """Return a column of groups or clusters as codes from 0 with no gaps, or None if none is given."""
        if given is None:
            return None
        codes = inputs.id_codes(*inputs.column(self.data, given, role), len(self.label))
        return inputs.without_gaps(codes[self.kept])

    def slice_columns(self, by: Any) -> Iterator[tuple[str, Coded]]:
        """Yield the title and values of each column in `by`, in any of the forms that `evaluate` takes."""
        columns: Mapping[str, Any]
        if by is None:
            columns = {}
        elif isinstance(by, list | tuple) and (self.data is not None or not by):
            columns = {name: name for name in by}
        elif hasattr(by, "columns"):
            columns = {str(name): by[name] for name in getattr(by, "column_names", by.columns)}
        elif isinstance(by, Mapping):
            columns = by
        else:
            columns = {inputs.column(self.data, by, "by")[1]: by}
        for title, given in columns.items():
            column = inputs.coded(inputs.column(self.data, given, "by")[0], title, len(self.label))
            yield title, replace(column, codes=column.codes[self.kept])

    def with_given_counts(self, result: Evaluation) -> Evaluation:
        """Return `result` with any rows of weight 0 added back to its counts, and a note about them."""
        if isinstance(self.kept, slice) or self.counts:
            return result
        note = f"Rows of weight 0 are left out of every metric and slice: {len(self.label) - result.rows:,}."
        return replace(
            result, rows=len(self.label), positives=int(self.label.sum()), notes=(*result.notes, note)
        )


def _is_raw(score: np.ndarray) -> bool:
    """Return whether the scores are raw, which means that they are not all probabilities."""
    return bool(score.min() < 0 or score.max() > 1)


def _measure(
    name: str, outcomes: Outcomes, score: np.ndarray, group: np.ndarray | None, k: int | None, is_raw: bool
) -> tuple[Evaluation, dict[str, Statistic]]:
    """Return one model's overall evaluation, and the statistics that a paired comparison needs.

    If the scores are raw, the metrics that need probabilities are undefined.
    """
    bins: tuple[CalibrationBin, ...]
    if is_raw:
        bins = ()
        calibration_error = Estimate()
        loss = calibration = brier = Statistic(outcomes)
    else:
        bins, calibration_error = reliability(outcomes, score)
        loss = losses.log_loss(outcomes, score)
        calibration = losses.calibration(outcomes, score)
        brier = losses.brier(outcomes, score)
    within_groups = {} if group is None or k is None else grouped.statistics(outcomes, score, group, k)
    ranking = Ranking(outcomes, score)
    statistics = {
        "log_loss": loss,
        "normalized_entropy": losses.normalized_entropy(loss),
        "auc": ranking.auc(),
        "calibration": calibration,
        "pr_auc": ranking.pr_auc(),
        "brier": brier,
        "lift": ranking.lift(),
        **within_groups,
    }
    metrics = {metric: statistic.estimate() for metric, statistic in statistics.items()}
    metrics["calibration_error"] = calibration_error
    result = Evaluation(
        metrics=metrics,
        name=name,
        rows=outcomes.impressions,
        positives=outcomes.positives,
        click_rate=outcomes.click_rate,
        too_few=outcomes.too_few,
        clusters=None if outcomes.cluster is None else outcomes.units,
        groups=None if group is None else int(group.max()) + 1,
        k=k,
        notes=tuple(_notes(outcomes, score, is_raw)),
        bins=bins,
        curve=ranking.curve(),
    )
    return result, statistics


def _compare(
    ours: dict[str, Statistic], theirs: dict[str, Statistic], baseline: Evaluation, judged: Sequence[str]
) -> Comparison:
    differences = {metric: statistic.minus(theirs[metric]) for metric, statistic in ours.items()}
    verdict, worse = gate.judge(differences, judged)
    return Comparison(verdict, differences, baseline, worse)


def _measure_member(
    name: str, score: np.ndarray, stack_weight: float, stack_loss: Statistic
) -> MemberEvaluation:
    loss = losses.log_loss(stack_loss.outcomes, score)
    return MemberEvaluation(
        slices.main_metrics(loss, score), name, float(stack_weight), loss.minus(stack_loss)
    )


def _notes(outcomes: Outcomes, score: np.ndarray, is_raw: bool) -> Iterator[str]:
    """Yield sentences that explain undefined metrics, absent intervals and clipped losses."""
    if outcomes.positives in (0, outcomes.impressions):
        kind = "positive" if outcomes.positives else "negative"
        yield f"Every row is {kind}, so the metrics that need both classes are undefined."
    elif outcomes.too_few:
        units = "rows" if outcomes.cluster is None else "clusters"
        yield f"Intervals need at least {MIN_POSITIVES} {units} with positives, and as many with negatives."
    if is_raw:
        yield "The scores are not all probabilities, so only their order is measured."
    elif wrong := np.count_nonzero(np.where(outcomes.label, score == 0, score == 1)):
        yield f"Scores of exactly 0 or 1 that proved wrong: {wrong:,}. Each counts as a log loss of 36."

"""`evaluate`: from labels and scores to the whole summary."""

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
from ctr.metrics.estimates import MIN_POSITIVES, Estimate
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.metrics.reliability import reliability

Column = ArrayLike | str
Categories = Column | Coded


def evaluate(
    labels: Column,
    scores: Column,
    *,
    data: Any = None,
    weight: Column | None = None,
    impressions: Column | None = None,
    against: Column | None = None,
    group: Categories | None = None,
    unit: Categories | None = None,
    by: Categories | list[str] | Mapping[str, Categories] | None = None,
    time: Column | None = None,
    every: float | str | timedelta | None = None,
    k: int | None = None,
    metric: str | Sequence[str] = (),
    name: str | None = None,
    against_name: str | None = None,
    members: Mapping[str, tuple[Column, float]] | None = None,
    importance: Mapping[str, float] | None = None,
    shift: Iterable[Shift] = (),
) -> Evaluation:
    """Measure click probabilities against what happened, with 95% intervals.

    Each column is an array, a series, or the name of a column of `data`.

    Args:
        labels: 0/1, -1/1, true/false or yes/no.
        scores: Probabilities of the positive class.
        data: A pandas or polars frame, an Arrow table, or a dict of arrays.
        weight: Sampling or importance weights. Only their ratios matter.
        impressions: With these, `labels` count clicks. The result is that of one row for each impression.
        against: Another model's probabilities, for a paired comparison.
        group: The user or request of each row. Adds grouped AUC, NDCG@`k` (default 10) and MRR.
        metric: What the verdict rests on. If these need only an order, scores may be any numbers.
        unit: Rows that share this value may depend on each other. Defaults to `group`.
        by: Columns to slice by: one, a list of names, or a mapping from titles to columns.
        time: Each row's time, for metrics in windows.
        every: The windows' length: seconds, a timedelta, or text such as "6h". By default, a round one.
        name, against_name: What to call the two models. By default, their columns' names.
        members: For a stack, each member's probabilities and its weight in the stack.
        importance, shift: Each column's share of importance, and its shift since training, to be reported.

    >>> rng = np.random.default_rng(0)
    >>> truth = rng.beta(1, 9, 5000)
    >>> result = evaluate(rng.random(5000) < truth, truth, against=np.full(5000, 0.1))
    >>> result.comparison.verdict
    'better'
    >>> result.metrics["auc"].low < result.auc < result.metrics["auc"].high
    True
    """
    if every is not None and time is None:
        raise SettingError("`every` needs a time column: give `time`")
    if k is not None and group is None:
        raise SettingError("`k` is the depth of NDCG, which needs a group: give `group`")
    if impressions is not None and (weight is not None or group is not None):
        raise SettingError("`weight` and `group` need a row for each impression, not counts of `impressions`")
    table = (
        _CheckedInputs.read(data, labels, weight)
        if impressions is None
        else _CheckedInputs.of_counts(data, labels, impressions)
    )
    judged = gate.checked_metrics(metric, group is not None)
    read = table.numbers if gate.needs_only_order(judged) else table.scores
    score, rival = read(scores, "scores"), None if against is None else read(against, "against")
    is_raw = any(each.min() < 0 or each.max() > 1 for each in (score, rival) if each is not None)
    groups = table.identities(group, "group")
    sample = table.sample(groups if unit is None else table.identities(unit, "unit"))
    splits = {title: slices.by_column(title, values, sample.label) for title, values in table.slicings(by)}
    windows = [] if time is None else [slices.by_time(table.seconds(time), every, sample.positives)]
    k = grouped.DEFAULT_K if k is None and group is not None else k

    with progress.step("Evaluating"):
        name = name or inputs.column(data, scores, "model")[1]
        result, ours = _measure(name, sample, score, groups, k, is_raw)
        comparison = None
        if rival is not None:
            against_name = against_name or inputs.column(data, against, "baseline")[1]
            against_name += " (baseline)" if against_name == name else ""
            comparison = _compare(
                table, ours, *_measure(against_name, sample, rival, groups, k, is_raw), judged
            )
        loss = ours["log_loss"]
        del ours  # frees the ranks, before slices sort again
        sliced = slices.evaluate_slices(sample, score, rival, [*splits.values(), *windows], is_raw)
        return replace(
            table.counted(result),
            judged=judged,
            comparison=comparison,
            slices=dict(zip(splits, sliced, strict=False)),
            windows=sliced[-1] if windows else (),
            members=tuple(
                _member(title, table.scores(values, title), share, loss)
                for title, (values, share) in (members or {}).items()
            ),
            importance=dict(sorted((importance or {}).items(), key=lambda pair: -pair[1])),
            shift=tuple(sorted(shift, key=lambda column: -column.change)),
        )


@dataclass(frozen=True)
class _CheckedInputs:
    """Reads and checks the caller's columns, leaving out rows of weight 0."""

    data: Any
    label: np.ndarray
    weight: np.ndarray | None
    kept: np.ndarray | slice
    counts: Outcomes | None = None
    """Of a table of clicks and impressions, whose rows `kept` may name twice."""

    @staticmethod
    def of_counts(data: Any, clicks: Column, impressions: Column) -> "_CheckedInputs":
        values, name = inputs.column(data, clicks, "labels")
        clicked = inputs.numbers(values, name, None, 0)
        values, other = inputs.column(data, impressions, "impressions")
        shown = inputs.weights(values, len(clicked), other)
        assert shown is not None
        inputs.numbers(shown - clicked, f"{other} less {name}", None, 0)
        counts, kept = Outcomes.of_rates(clicked / np.where(shown > 0, shown, 1.0), shown, are_counts=True)
        return _CheckedInputs(data, clicked > 0, shown, kept, counts)

    @staticmethod
    def read(data: Any, labels: Column, weight: Column | None) -> "_CheckedInputs":
        label = inputs.labels(*inputs.column(data, labels, "labels"))
        values, name = inputs.column(data, weight, "weight")
        weights = inputs.weights(values, len(label), name)
        return _CheckedInputs(
            data, label, weights, slice(None) if weights is None or weights.all() else weights > 0
        )

    def sample(self, cluster: np.ndarray | None) -> Outcomes:
        if self.counts:
            return replace(self.counts, cluster=cluster)
        return Outcomes(
            self.label[self.kept], None if self.weight is None else self.weight[self.kept], cluster
        )

    def scores(self, given: Column, role: str) -> np.ndarray:
        return inputs.probabilities(*inputs.column(self.data, given, role), len(self.label))[self.kept]

    def numbers(self, given: Column, role: str) -> np.ndarray:
        return inputs.numbers(*inputs.column(self.data, given, role), len(self.label))[self.kept]

    def seconds(self, given: Column) -> np.ndarray:
        return inputs.seconds(*inputs.column(self.data, given, "time"), len(self.label))[self.kept]

    def identities(self, given: Categories | None, role: str) -> np.ndarray | None:
        if given is None:
            return None
        codes = inputs.identities(*inputs.column(self.data, given, role), len(self.label))
        return inputs.without_gaps(codes[self.kept])

    def slicings(self, by: Any) -> Iterator[tuple[str, Coded]]:
        if isinstance(by, list | tuple) and (self.data is not None or not by):
            by = {name: name for name in by}
        elif hasattr(by, "columns"):
            by = {str(name): by[name] for name in getattr(by, "column_names", by.columns)}
        elif not isinstance(by, Mapping):
            by = {} if by is None else {inputs.column(self.data, by, "by")[1]: by}
        for title, given in by.items():
            found = inputs.coded(inputs.column(self.data, given, "by")[0], title, len(self.label))
            yield title, replace(found, codes=found.codes[self.kept])

    def counted(self, result: Evaluation) -> Evaluation:
        """With the counts of the rows as they were given."""
        if isinstance(self.kept, slice) or self.counts:
            return result
        note = f"Rows of weight 0 are left out of every metric and slice: {len(self.label) - result.rows:,}."
        return replace(
            result, rows=len(self.label), positives=int(self.label.sum()), notes=(*result.notes, note)
        )


def _measure(
    name: str, sample: Outcomes, score: np.ndarray, group: np.ndarray | None, k: int | None, is_raw: bool
) -> tuple[Evaluation, dict[str, Statistic]]:
    """Of raw scores, the metrics that need probabilities are undefined."""
    bins, error = ((), Estimate()) if is_raw else reliability(sample, score)
    within = {} if group is None or k is None else grouped.statistics(sample, score, group, k)
    ranking, of_probabilities = Ranking(sample, score), (losses.log_loss, losses.calibration, losses.brier)
    loss, calibration, brier = (
        Statistic(sample) if is_raw else each(sample, score) for each in of_probabilities
    )
    statistics = {
        "log_loss": loss,
        "normalized_entropy": losses.normalized_entropy(loss),
        "auc": ranking.auc(),
        "calibration": calibration,
        "pr_auc": ranking.pr_auc(),
        "brier": brier,
        "lift": ranking.lift(),
    } | within
    result = Evaluation(
        {metric: statistic.estimate() for metric, statistic in statistics.items()}
        | {"calibration_error": error},
        name,
        sample.impressions,
        sample.positives,
        sample.click_rate,
        sample.too_few,
        clusters=None if sample.cluster is None else sample.units,
        groups=None if group is None else int(group.max()) + 1,
        k=k,
        notes=tuple(_notes(sample, score, is_raw)),
        bins=bins,
        curve=ranking.curve(),
    )
    return result, statistics


def _compare(
    table: _CheckedInputs,
    ours: dict[str, Statistic],
    other: Evaluation,
    theirs: dict[str, Statistic],
    judged: Sequence[str],
) -> Comparison:
    differences = {metric: statistic.minus(theirs[metric]) for metric, statistic in ours.items()}
    verdict, worse = gate.judge(differences, judged)
    return Comparison(verdict, differences, table.counted(other), worse)


def _member(name: str, score: np.ndarray, stack_weight: float, stack_loss: Statistic) -> MemberEvaluation:
    loss = losses.log_loss(stack_loss.sample, score)
    return MemberEvaluation(
        slices.main_metrics(loss, score), name, float(stack_weight), loss.minus(stack_loss)
    )


def _notes(sample: Outcomes, score: np.ndarray, is_raw: bool) -> Iterator[str]:
    if sample.positives in (0, sample.impressions):
        kind = "positive" if sample.positives else "negative"
        yield f"Every row is {kind}, so the metrics that need both classes are undefined."
    elif sample.too_few:
        units = "rows" if sample.cluster is None else "clusters"
        yield f"Intervals need at least {MIN_POSITIVES} {units} with positives, and as many with negatives."
    if is_raw:
        yield "The scores are not all probabilities, so only their order is measured."
    elif certain := np.count_nonzero(np.where(sample.label, score == 0, score == 1)):
        yield f"Scores of exactly 0 or 1 that proved wrong: {certain:,}. Each counts as a log loss of 36."

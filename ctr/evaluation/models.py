"""Evaluates and recalibrates models on files or frames, and evaluates files of other tools' scores."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from ctr._core.checking import converted
from ctr._core.durations import seconds
from ctr._core.threads import default_threads
from ctr.errors import DataError, SettingError
from ctr.evaluation import gate, inputs, metrics
from ctr.evaluation.assess import evaluate
from ctr.evaluation.inputs import Coded
from ctr.evaluation.policy.actions import find_actions
from ctr.evaluation.policy.verdict import evaluate_policy
from ctr.evaluation.reading import ExtraColumns, available_columns
from ctr.evaluation.recalibration import Method, apply_recalibration, fit_recalibration
from ctr.evaluation.scoring import Scores, score_source
from ctr.evaluation.summary import Evaluation, Shift
from ctr.evaluation.young_rows import allowing_for_age
from ctr.metrics.outcomes import Outcomes
from ctr.model.model import Model
from ctr.readers import Data, Source, open_source
from ctr.readers.rows.conversions import read_as_of
from ctr.schema import ReadOptions

_log = logging.getLogger("ctr")


@dataclass(frozen=True)
class Breakdown:
    """How to divide, weigh and judge rows: the options of `evaluate_model`, `evaluate_scores` and `replay`.

    Attributes:
        by: The column or columns to slice the rows by. They need not be features.
        group: The column that holds the user or request. Adds grouped AUC, NDCG@`k` and MRR. Defaults to
            the model's requests, if the data has them; an empty name means none.
        k: The depth of NDCG, 10 by default. Needs `group`.
        metric: The metric or metrics that a comparison's verdict rests on. By default, log loss is judged,
            and AUC and NDCG must not be worse.
        unit: The column that holds each row's cluster, within which rows may depend on each other.
            Defaults to `group`, or if that is not given, to the model's group.
        time: The time column, for metrics in windows. Defaults to the model's, if the data has it.
        every: The length of the windows: seconds, a timedelta, or text such as "6h".
        weight: The column of weights. Defaults to the model's, if the data has it.
        unweighted: Whether to ignore the model's weight column.
        impressions: The column of impressions, if the label is a number of clicks. Defaults to the model's,
            if the data has it.
        positive: The label's positive class. Defaults to the model's.
        as_of: When a log of conversions was taken. Defaults to its latest time.
    """

    by: str | Sequence[str] = ()
    group: str | None = None
    k: int | None = None
    metric: str | Sequence[str] = ()
    unit: str | None = None
    time: str | None = None
    every: float | str | timedelta | None = None
    weight: str | None = None
    unweighted: bool = False
    impressions: str | None = None
    positive: str | None = None
    as_of: str | float | datetime | None = None

    def with_requests_of(self, model: Model, source: Source) -> "Breakdown":
        """Return a copy that goes by the model's requests and groups, unless the caller has chosen."""
        schema = model.schema
        if self.group is not None or self.impressions or schema.impressions:
            return self
        request, coarser = available_columns(source, schema, [schema.request, schema.group])
        return replace(self, group=request or coarser, unit=self.unit or coarser)

    def columns(self, source: Source, model: Model | None, label: str | None) -> ExtraColumns:
        """Return the columns to read. Options that cannot apply raise here, before any row is scored."""
        if self.k is not None and not self.group:
            raise SettingError(inputs.K_NEEDS_GROUP)
        if self.weight and self.unweighted:
            raise SettingError("give `weight` or `unweighted`, not both")
        columns = ExtraColumns(
            label=label or (model.schema.label if model else ""),
            weight=self.weight,
            time=self.time,
            by=tuple(dict.fromkeys([self.by] if isinstance(self.by, str) else self.by)),
            identities=tuple(name for name in (self.group, self.unit) if name),
            impressions=self.impressions,
            positive=self.positive,
            are_raw=gate.needs_only_order(gate.checked_metrics(self.metric, bool(self.group))),
        )
        if model:
            columns = columns.with_model_defaults(source, model.schema, weighted=not self.unweighted)
        if self.as_of is not None:
            if not (model and columns.converted_at):
                raise SettingError("`as_of` needs a model and rows that have the times of conversions")
            columns = replace(
                columns, as_of=read_as_of(converted(self.as_of, str | float, "as_of"), model.schema)
            )
        if columns.impressions and (self.weight or self.group):
            raise SettingError(inputs.NOT_WITH_IMPRESSIONS)
        if self.every is not None:
            seconds(self.every)  # raises if it is not a length of time
            if not columns.time:
                raise SettingError(inputs.EVERY_NEEDS_TIME)
        return columns

    def evaluate(
        self, scores: Scores, names: Sequence[str], more_slices: Mapping[str, Coded] = {}, **details: Any
    ) -> Evaluation:
        """Evaluate the first array of `scores.probabilities`, against the second if there is one.

        `names` are the names of those arrays. `details` are passed on to the function `evaluate`.
        """
        probabilities, *baselines = scores.probabilities
        return evaluate(
            scores.label * scores.weight if scores.are_counts else scores.label,
            probabilities,
            name=names[0],
            against=baselines[0] if baselines else None,
            against_name=names[-1],
            group=scores.id_column(self.group) if self.group else None,
            k=self.k,
            metric=self.metric,
            unit=scores.id_column(self.unit) if self.unit else None,
            by={name: scores.slice_column(name) for name in scores.by} | dict(more_slices),
            time=None if scores.time is None else _as_datetimes(scores.time),
            every=self.every,
            weight=None if scores.are_counts else scores.weight,
            impressions=scores.weight if scores.are_counts else None,
            **details,
        )


def evaluate_model(
    model: Model,
    data: Data,
    *,
    against: Model | None = None,
    label: str | None = None,
    name: str = "model",
    against_name: str = "baseline",
    reading: ReadOptions | None = None,
    threads: int | None = None,
    live: bool = False,
    action: str | None = None,
    propensity: str | None = None,
    candidates: Data | None = None,
    scorer: Callable[..., Scores] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a model on labelled rows that it has not learned from.

    The data is read once, and only a few numbers are kept for each row.

    Args:
        model: The model to evaluate.
        data: Paths, a frame or a list of dicts.
        against: A baseline model for a paired comparison. It may read other columns than `model` does.
        label: The label column, if its name differs from that in training.
        name: What to call `model` in the result.
        against_name: What to call `against` in the result.
        reading: Options for reading files.
        threads: The number of threads that read and score. The default depends on the available cores.
        live: Whether the rows follow the model's own in time, and each should see the impressions before it.
        action: The column that says what the log showed, such as the ad. With it, the result's `policy` has
            the click rate that the log would have had if the model had chosen.
        propensity: The column of the chance that each logged action had. Defaults to the model's.
        candidates: A table with a row for each action that the model may choose, with the column `action`
            and any features that go with it. By default, the log's own actions.
        scorer: A replacement for `score_locally`, with the same arguments, that scores the rows elsewhere,
            such as on a cluster.
        **options: How to divide, weigh and judge the rows. `by`, `group`, `unit`, `time`, `weight` and
            `impressions` name columns, and mean what they do in `evaluate`, as do `k`, `every` and `metric`.
            `positive` is the label's positive class. The model's requests and its time, weight and
            impressions columns are used by default if the data has them; `unweighted=True` ignores weights.
            If the rows have the model's times of conversions, young rows count for less; `as_of` says when
            the log was taken.

    Returns:
        The evaluation, with the metrics of each member, and the importance and shift of each column.

    Raises:
        DataError: If there are no rows, or a column is absent or holds a bad value.
        SettingError: If an option is invalid, or needs or excludes another.
    """
    source = open_source(data, reading or ReadOptions())
    breakdown = Breakdown(**options).with_requests_of(model, source)
    columns = replace(breakdown.columns(source, model, label), live=live)
    models = [model, against] if against else [model]
    if action:
        propensity = propensity or model.schema.propensity
        if not propensity:
            raise SettingError("`action` needs the chance that each logged action had; give `propensity`")
        if live:
            raise SettingError("`live` counts the actions that were logged, so it does not go with `action`")
        schemas = [each.schema for each in models]
        spelling = ReadOptions(encoding=source.options.encoding, date_order=source.options.date_order)
        listed = None if candidates is None else open_source(candidates, spelling)
        actions = find_actions(source, schemas, action, propensity, listed, threads or default_threads())
        columns = replace(columns, actions=actions)
    elif propensity or candidates is not None:
        raise SettingError(
            "`propensity` and `candidates` need the column that the model would choose: `action`"
        )
    scores = (scorer or score_locally)(source, models, columns, threads)
    notes = weight_notes(model, columns, scores, breakdown.unweighted)
    scores, age_notes = allowing_for_age(scores, model, columns.as_of)
    notes += age_notes
    result = breakdown.evaluate(scores, [name, against_name], **model_details(model, scores))
    if against and against.schema.label.casefold() != model.schema.label.casefold():
        notes.append(
            f"{against_name} was trained on {against.schema.label!r}, but is judged on {columns.label!r}."
        )
    if columns.actions:
        unit = breakdown.unit or breakdown.group
        result = replace(result, policy=evaluate_policy(scores, columns.actions, [name, against_name], unit))
    return replace(result, notes=(*result.notes, *notes), training_rows=scores.are_training_rows)


def evaluate_scores(
    data: Data,
    label: str,
    score: str,
    *,
    against: str | None = None,
    reading: ReadOptions | None = None,
    threads: int | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a column of probabilities that any tool has written.

    The data is read once, and only a few numbers are kept for each row.

    Args:
        data: Paths, a frame or a list of dicts.
        label: The label column.
        score: The column of probabilities. It may hold any numbers if `metric` names only ranking metrics.
        against: A baseline's column of probabilities, for a paired comparison.
        reading: Options for reading files.
        threads: The number of threads that read. The default depends on the available cores.
        **options: How to divide, weigh and judge the rows. `by`, `group`, `unit`, `time`, `weight` and
            `impressions` name columns, and mean what they do in `evaluate`, as do `k`, `every` and `metric`.
            `positive` is the label's positive class.

    Returns:
        The evaluation, in which the models are named after their columns.

    Raises:
        DataError: If there are no rows, or a column is absent or holds a bad value.
        SettingError: If the label is also named as a score, or an option is invalid, or needs or excludes
            another.
    """
    source = open_source(data, reading or ReadOptions())
    breakdown = Breakdown(**options)
    names = (score, against) if against else (score,)
    if label.strip().casefold() in (name.strip().casefold() for name in names):
        raise SettingError(f"{label!r} cannot be both the label and a score")
    columns = replace(breakdown.columns(source, None, label), scores=names)
    return breakdown.evaluate(score_locally(source, [], columns, threads), names)


def recalibrate(
    model: Model,
    data: Data,
    method: Method = "platt",
    *,
    label: str | None = None,
    weight: str | None = None,
    unweighted: bool = False,
    assume_new: bool = False,
    as_of: str | float | datetime | None = None,
    reading: ReadOptions | None = None,
    threads: int | None = None,
) -> Model:
    """Return a copy of a model whose probabilities are corrected to fit fresh labelled rows.

    The correction keeps the order of the scores, and replaces any earlier recalibration.

    Args:
        model: The model to correct. It is not changed.
        data: Rows that the model has not learned from: paths, a frame or a list of dicts.
        method: "platt" fits a straight line in logits. "isotonic" fits any increasing shape, and needs more
            clicks.
        label: The label column, if its name differs from that in training.
        weight: The column of weights. Defaults to the model's, if the data has it.
        unweighted: Whether to ignore the model's weight column.
        assume_new: Whether to go on even if the rows look like the model's training rows.
        as_of: When a log of conversions was taken. Defaults to its latest time.
        reading: Options for reading files.
        threads: The number of threads that read and score. The default depends on the available cores.

    Returns:
        The recalibrated model.

    Raises:
        DataError: If the rows look like the training rows, have fewer than 10 of either class, or cannot be
            read.
        SettingError: If `method` is unknown, or `weight` conflicts with `unweighted` or with counts of
            impressions.
    """
    source = open_source(data, reading or ReadOptions())
    uncalibrated = replace(model, calibration=None)
    columns = Breakdown(weight=weight, unweighted=unweighted, as_of=as_of).columns(source, model, label)
    scores = score_locally(source, [uncalibrated], columns, threads)
    if not assume_new and scores.are_training_rows:
        raise DataError(
            "these look like the model's training rows, and recalibrating on those would make it "
            "overconfident. Give other rows, or `assume_new=True` if it has never seen these"
        )
    if not assume_new and model.fingerprint is None:
        _log.warning(
            "This model keeps no fingerprint of its training rows, so it cannot recognise them. "
            "Be sure that these are others."
        )
    scores, notes = allowing_for_age(scores, model, columns.as_of)
    for note in notes:
        _log.info(note)
    before = scores.probabilities[0]
    labels = scores.label
    weights = scores.weight
    if scores.are_counts and weights is not None:
        outcomes, origin = Outcomes.of_rates(labels, weights, are_counts=True)
        before = before[origin]
        labels = outcomes.label
        weights = outcomes.weight
    knots = fit_recalibration(labels, before, method, weight=weights, are_counts=scores.are_counts)
    after = apply_recalibration(before, knots)
    ratio_before = metrics.calibration(labels, before, weights)
    ratio_after = metrics.calibration(labels, after, weights)
    loss_before = metrics.log_loss(labels, before, weights)
    loss_after = metrics.log_loss(labels, after, weights)
    _log.info(
        f"On these {len(scores.label):,} rows, "
        f"calibration goes from {ratio_before:.3f} to {ratio_after:.3f}, "
        f"and log loss from {loss_before:.5f} to {loss_after:.5f}."
    )
    return replace(uncalibrated.copy(), calibration=np.stack(knots))


def score_locally(
    source: Source, models: Sequence[Model], columns: ExtraColumns, threads: int | None
) -> Scores:
    """Score a source with each model in this process. Raise `DataError` if it has no rows."""
    return require_rows(score_source(source, models, columns, threads or default_threads()), source)


def require_rows(scores: Scores | None, source: Source) -> Scores:
    """Return `scores`, or raise `DataError` if it is None, which means that `source` had no rows."""
    if scores is None:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return scores


def model_details(model: Model, scores: Scores) -> dict[str, Any]:
    """Return the `members`, `importance` and `shift` arguments of `evaluate` for a model."""
    in_training = {entry.column: (entry.unseen, entry.missing) for entry in model.summary.coverage}
    return {
        "members": {
            name: (probabilities, model.stack_weights[name]) for name, probabilities in scores.members.items()
        },
        "importance": model.explanation().importance(),
        "shift": [
            Shift(name, *(counts / len(scores.label)).tolist(), *in_training.get(name, ()))
            for name, counts in scores.coverage.items()
        ],
    }


def weight_notes(model: Model, columns: ExtraColumns, scores: Scores, unweighted: bool) -> list[str]:
    """Return a note on how the rows were weighted, if one is needed.

    Weights change every figure, and the user may not expect them if they come from the model's schema.
    """
    if scores.are_counts:
        return [f"Each of the impressions in {columns.impressions!r} counts as a row."]
    if scores.weight is not None and scores.weight.min() < scores.weight.max():
        return [f"Rows are weighted by {columns.weight!r}."]
    if model.schema.weight and not columns.weight and not unweighted:
        return [f"The model's weight column {model.schema.weight!r} is absent, so all rows count alike."]
    return []


def _as_datetimes(time: np.ndarray) -> np.ndarray:
    """Convert epoch seconds to datetimes, so that `evaluate` does not guess their unit a second time."""
    return (time * 1e6).astype("datetime64[us]")

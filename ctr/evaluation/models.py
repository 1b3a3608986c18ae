"""Evaluating and recalibrating models on data, and evaluating files of other tools' scores."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from ctr._core.durations import seconds
from ctr._core.threads import default_threads
from ctr.errors import DataError, SettingError
from ctr.evaluation import gate, metrics
from ctr.evaluation.assess import evaluate
from ctr.evaluation.inputs import Coded
from ctr.evaluation.reading import ExtraColumns
from ctr.evaluation.recalibration import Method, apply_recalibration, fit_recalibration
from ctr.evaluation.scoring import Scores, score_source
from ctr.evaluation.summary import Evaluation, Shift
from ctr.metrics.outcomes import Outcomes
from ctr.model.model import Model
from ctr.readers import Data, Source, open_source
from ctr.schema import ReadOptions


@dataclass(frozen=True)
class Breakdown:
    """How to divide and weigh the rows. These are the keyword options of every function here."""

    by: str | Sequence[str] = ()
    """Columns to slice by."""
    group: str | None = None
    """The user or request. Adds grouped AUC, NDCG@`k` and MRR."""
    k: int | None = None
    metric: str | Sequence[str] = ()
    """What a verdict rests on. By default log loss, and the ranking must not be worse."""
    unit: str | None = None
    """Rows that share this column's value may depend on each other. Defaults to `group`."""
    time: str | None = None
    """Defaults to the model's time column, if the data has it."""
    every: float | str | timedelta | None = None
    """The length of the windows of time."""
    weight: str | None = None
    """Defaults to the model's weight column, if the data has it."""
    unweighted: bool = False
    impressions: str | None = None
    """The label counts clicks out of this column. Defaults to the model's, if the data has it."""
    positive: str | None = None
    """The label's positive class. Defaults to the model's."""

    def columns(self, source: Source, model: Model | None, label: str | None) -> ExtraColumns:
        """What to read. Options that cannot apply are refused here, before any row is scored."""
        if self.k is not None and not self.group:
            raise SettingError("`k` is the depth of NDCG, which needs a group: give `group`")
        if self.weight and self.unweighted:
            raise SettingError("give `weight` or `unweighted`, not both")
        by = tuple(dict.fromkeys([self.by] if isinstance(self.by, str) else self.by))
        identities = tuple(filter(None, (self.group, self.unit)))
        label = label or (model.schema.label if model else "")
        columns = ExtraColumns(
            label,
            self.weight,
            self.time,
            by=by,
            identities=identities,
            impressions=self.impressions,
            positive=self.positive,
            are_raw=gate.needs_only_order(gate.checked_metrics(self.metric, bool(self.group))),
        )
        columns = columns.completed(source, model.schema, not self.unweighted) if model else columns
        if columns.impressions and (self.weight or self.group):
            raise SettingError(
                "`weight` and `group` need a row for each impression, not counts of `impressions`"
            )
        if self.every is not None:
            seconds(self.every)
            if not columns.time:
                raise SettingError("`every` needs a time column: give `time`")
        return columns

    def evaluate(
        self, scores: Scores, names: Sequence[str], more_slices: Mapping[str, Coded] = {}, **more: Any
    ) -> Evaluation:
        """The first of `scores.probabilities`, against the second if there is one."""
        ours, *rival = scores.probabilities
        return evaluate(
            scores.label * scores.weight if scores.are_counts else scores.label,
            ours,
            name=names[0],
            against=rival[0] if rival else None,
            against_name=names[-1],
            group=scores.identity(self.group) if self.group else None,
            k=self.k,
            metric=self.metric,
            unit=scores.identity(self.unit) if self.unit else None,
            by={name: scores.slicing(name) for name in scores.by} | dict(more_slices),
            time=None if scores.time is None else _as_dates(scores.time),
            every=self.every,
            weight=None if scores.are_counts else scores.weight,
            impressions=scores.weight if scores.are_counts else None,
            **more,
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
    scorer: Callable[..., Scores] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a model on labelled rows that it has not learned from, with members, importance and shift.

    `data` is paths, a frame or a list of dicts, and is read once. `options` are the fields of `Breakdown`.
    `label` is for data that calls the label something else than training did. `scorer` stands in for
    `scored`, to have the rows scored elsewhere.
    """
    source, breakdown = open_source(data, reading or ReadOptions()), Breakdown(**options)
    columns = breakdown.columns(source, model, label)
    scores = (scorer or scored)(source, [model, against] if against else [model], columns, threads)
    result = breakdown.evaluate(scores, [name, against_name], **model_details(model, scores))
    notes = weight_notes(model, columns, scores, breakdown.unweighted)
    if against and against.schema.label.casefold() != model.schema.label.casefold():
        notes.append(
            f"{against_name} was trained on {against.schema.label!r}, but is judged on {columns.label!r}."
        )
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
    """Measure a column of probabilities in files of any size. `options` are the fields of `Breakdown`."""
    source, breakdown = open_source(data, reading or ReadOptions()), Breakdown(**options)
    names = (score, against) if against else (score,)
    if label.strip().casefold() in (name.strip().casefold() for name in names):
        raise SettingError(f"{label!r} cannot be both the label and a score")
    columns = replace(breakdown.columns(source, None, label), scores=names)
    return breakdown.evaluate(scored(source, [], columns, threads), names)


def recalibrate(
    model: Model,
    data: Data,
    method: Method = "platt",
    *,
    label: str | None = None,
    weight: str | None = None,
    unweighted: bool = False,
    assume_new: bool = False,
    reading: ReadOptions | None = None,
    threads: int | None = None,
) -> Model:
    """A copy of the model whose probabilities fit these fresh rows. An earlier recalibration is replaced."""
    source, plain = open_source(data, reading or ReadOptions()), replace(model, calibration=None)
    columns = Breakdown(weight=weight, unweighted=unweighted).columns(source, model, label)
    scores = scored(source, [plain], columns, threads)
    if not assume_new and scores.are_training_rows:
        raise DataError(
            "these look like the model's training rows, and recalibrating on those would make it "
            "overconfident. Give other rows, or `assume_new=True` if it has never seen these"
        )
    if not assume_new and model.fingerprint is None:
        logging.getLogger("ctr").warning(
            "This model is of format version 1, and cannot recognise its training rows. "
            "Be sure that these are others."
        )
    before, clicked, weights = scores.probabilities[0], scores.label, scores.weight
    if scores.are_counts and weights is not None:
        counts, rows = Outcomes.of_rates(clicked, weights, are_counts=True)
        before, clicked, weights = before[rows], counts.label, counts.weight
    knots = fit_recalibration(clicked, before, method, weight=weights, are_counts=scores.are_counts)
    both = (before, apply_recalibration(before, knots))
    ratios, losses = (
        [measure(clicked, each, weights) for each in both]
        for measure in (metrics.calibration, metrics.log_loss)
    )
    logging.getLogger("ctr").info(
        f"On these {len(scores.label):,} rows, calibration goes from {ratios[0]:.3f} to {ratios[1]:.3f}, "
        f"and log loss from {losses[0]:.5f} to {losses[1]:.5f}."
    )
    return replace(plain.copy(), calibration=np.stack(knots))


def scored(source: Source, models: Sequence[Model], columns: ExtraColumns, threads: int | None) -> Scores:
    return some(score_source(source, models, columns, threads or default_threads()), source)


def some(scores: Scores | None, source: Source) -> Scores:
    if scores is None:
        raise DataError(f"{source.parts[0].name}: there are no rows")
    return scores


def model_details(model: Model, scores: Scores) -> dict[str, Any]:
    """The arguments of `evaluate` that only a model of ours can give."""
    trained = {one.column: (one.unseen, one.missing) for one in model.summary.coverage}
    return {
        "members": {name: (alone, model.stack_weights[name]) for name, alone in scores.members.items()},
        "importance": model.explanation().importance(),
        "shift": [
            Shift(name, *(counts / len(scores.label)).tolist(), *trained.get(name, ()))
            for name, counts in scores.coverage.items()
        ],
    }


def weight_notes(model: Model, columns: ExtraColumns, scores: Scores, unweighted: bool) -> list[str]:
    """Weights change every figure, and may come from the model rather than from an option."""
    if scores.are_counts:
        return [f"Each of the impressions in {columns.impressions!r} counts as a row."]
    if scores.weight is not None and scores.weight.min() < scores.weight.max():
        return [f"Rows are weighted by {columns.weight!r}."]
    if model.schema.weight and not columns.weight and not unweighted:
        return [f"The model's weight column {model.schema.weight!r} is absent, so all rows count alike."]
    return []


def _as_dates(time: np.ndarray) -> np.ndarray:
    """The reader has settled what these seconds mean, so they must not be guessed at again."""
    return (time * 1e6).astype("datetime64[us]")

"""A trained model: what `ctr.train` and `ctr.load` return."""

import copy
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ctr._core.rereading import Rereadable
from ctr._core.threads import default_threads, ordered_map
from ctr.dataset.batches import in_learning_order
from ctr.dataset.candidates import Candidates
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.order import NO_TIME, order_within_requests
from ctr.dataset.requests import whole_requests
from ctr.dataset.rows import NUMBER, Array, Rows, chosen_rows
from ctr.errors import DataError, ScoringOnlyError, SettingError
from ctr.features.slates import without_oversized_slates
from ctr.model.choosing import Choice, ChoiceRule
from ctr.model.conversions.delay import ConversionDelay, time_taken, times_in
from ctr.model.ensemble import CHUNK_ROWS, Ensemble
from ctr.model.explanation import Explanation
from ctr.model.file_context import needs_whole_file, with_file_context
from ctr.model.input_drift import warn_of_input_drift
from ctr.model.new_rows import which_are_new
from ctr.model.settings import Settings
from ctr.model.spec import Spec
from ctr.model.stacker import sigmoid
from ctr.model.summary import Summary
from ctr.model.uncertainty import logit_variance
from ctr.readers import Data, from_candidates, from_records, open_source
from ctr.readers.rows.absent_fields import refuse_absent_fields
from ctr.schema import ReadOptions, Schema

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(eq=False, repr=False)
class Model:
    """A trained model, which gives each row its click probability and can go on learning.

    Get one from `ctr.train` or `ctr.load`. Its methods match the columns of their input by name, and ignore
    any others. A row's score does not depend on the other rows of its batch, unless the model was trained
    with `columns.slate` or you ask for `live`.

    Attributes:
        schema: The columns that the model reads, and their kinds.
        ensembles: The fitted pipeline. K-fold training gives one for each fold, whose logits are averaged.
        summary: The plan, the validation scores and what else training measured.
        calibration: After recalibration, a piecewise-linear map from logit to logit, of shape (2, knots).
        fingerprint: A sketch that recognises the training rows, if the model keeps one.
        delay: How long conversions take, if the model was trained with `columns.converted_at`.
    """

    schema: Schema
    ensembles: list[Ensemble]
    summary: Summary
    calibration: Array | None = None
    fingerprint: Fingerprint | None = None
    delay: ConversionDelay | None = None

    def __repr__(self) -> str:
        return f"Model({', '.join(self.stack_weights)}; trained on {self.summary.rows:,} rows)"

    def _repr_html_(self) -> str:
        table = self.summary.closing_table()
        what = (
            f"Model {self.version} of {self.schema.label!r}, from {len(self.schema.feature_names):,} columns"
        )
        learned = int(self.ensembles[0].rows_learned)
        return table.html(
            what, f"{table.title}.", f"It has since learned {learned:,} more." if learned else ""
        )

    @property
    def spec(self) -> Spec:
        """The settings that training chose. Training from this spec tunes none of them."""
        return Spec.of_model(self.settings)

    @property
    def settings(self) -> Settings:
        """The values of `spec`. After K-fold training, they are the first fold's."""
        return self.ensembles[0].settings

    @property
    def stack_weights(self) -> dict[str, float]:
        """Each member's present weight in the stack. After K-fold training, the mean over the folds."""
        weights: dict[str, float] = {}
        for ensemble in self.ensembles:
            members = ensemble.settings.members
            for name, weight in zip(members, ensemble.stacker.weights.tolist(), strict=True):
                weights[name] = weights.get(name, 0.0) + weight / len(self.ensembles)
        return weights

    @property
    def version(self) -> str:
        """Twelve hex digits that tell this model from others. They change whenever it learns."""
        parts = [ensemble.signature() for ensemble in self.ensembles]
        parts += [] if self.calibration is None else [self.calibration.tobytes()]
        return hashlib.blake2b(b"".join(parts), digest_size=6).hexdigest()

    @property
    def is_compact(self) -> bool:
        """Whether the model came from `ctr.compact`, and so can only score."""
        return self.ensembles[0].is_compact

    def require_learning(self) -> None:
        """Raise `ScoringOnlyError` if this model is compact, or was loaded only to score."""
        if self.ensembles[0].encoder.context.scoring_only:
            raise ScoringOnlyError

    def predict(
        self,
        data: Data,
        reading: ReadOptions | None = None,
        threads: int | None = None,
        *,
        live: bool = False,
    ) -> Array:
        """Return each row's click probability.

        Args:
            data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
            reading: How to read the data, where the defaults do not suit it.
            threads: By default one for each core. The result does not depend on it.
            live: Whether the rows follow the model's own in time, and each should see the impressions
                before it. No label is read, and the model is not changed.

        Returns:
            The probabilities, of shape (rows,), in the order of the input and strictly between 0 and 1.

        Raises:
            SettingError: If `live` is given, and the model has no time column.
            DataError: If the data cannot be read, or lacks a column that the model uses.
        """
        threads = threads or default_threads()
        chunks = self.with_context(self.read(data, reading, threads=threads), live)
        return _joined(ordered_map(self.predict_rows, chunks, threads))

    def predict_one(self, row: Mapping[str, Any]) -> float:
        """Return one row's click probability. This is quicker than `predict` on a list of one.

        Args:
            row: The row's values by column name. `None` is a missing value.

        Raises:
            DataError: If the row lacks a column that the model uses, or a value cannot be read.
        """
        try:
            return sigmoid(self.logits(from_records([row], self.schema, labelled=False))).item()
        except DataError:
            refuse_absent_fields([row], None, [self.schema])
            raise

    def rank(self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]) -> Array:
        """Score the candidates of one request. What they share is computed only once.

        Args:
            context: The values that the candidates share, such as the user's, by column name.
            candidates: Each candidate's own values. It takes from `context` those that it lacks. A model
                that was trained with `columns.slate` takes them as one slate.

        Returns:
            The probability of each candidate, of shape (candidates,), in the order given.

        Raises:
            DataError: If a column that the model uses is in neither, or a value cannot be read.
        """
        if hasattr(candidates, "columns"):
            raise DataError("candidates must be a list of dicts, such as a frame's to_dict('records')")
        if not len(candidates):
            return np.empty(0)
        try:
            return self.rank_candidates(from_candidates(context, candidates, self.schema))
        except DataError:
            refuse_absent_fields(candidates, context, [self.schema])
            raise

    def choose(
        self,
        context: Mapping[str, Any],
        candidates: Sequence[Mapping[str, Any]],
        *,
        value: str | None = None,
        top: int | None = None,
        explore: Mapping[str, float] | None = None,
        seed: int | str | None = None,
        times: "Model | None" = None,
    ) -> Choice:
        """Choose which candidates of one request to show. A candidate's score is probability times value.

        Args:
            context: The values that the candidates share, as in `rank`.
            candidates: Each candidate's own values, as in `rank`.
            value: The field that says what a candidate's click is worth, such as its bid. By default all
                are worth the same.
            top: How many to choose. By default all are put in order.
            explore: By default each place goes to the best candidate left. With `{"epsilon": e}`, it goes
                to a random one with chance e. With `{"temperature": t}`, chances are in proportion to
                `score ** (1 / t)`.
            seed: Makes the draws repeatable. It must differ between requests, as a request's id does, or
                the propensities are not true. By default the draws are fresh.
            times: A second model, such as one of conversions, whose probabilities multiply this one's.

        Returns:
            The probabilities, the chosen candidates, the chance of each choice, and the model's version.

        Raises:
            DataError: If a field is in neither the context nor a candidate, or a value cannot be read.
            SettingError: If an option has the wrong type or is out of range.
        """
        rule = ChoiceRule.of(value, top, explore, seed)
        if not isinstance(times, Model | None):
            raise SettingError(f"times must be a model, such as `ctr.load` returns, not {times!r:.80}")
        models = (self, times) if times else (self,)
        try:
            probabilities = reduce(np.multiply, (model.rank(context, candidates) for model in models))
            return rule.choose(probabilities, context, candidates, joint_version(models))
        except DataError:
            schemas = [model.schema for model in models]
            refuse_absent_fields(candidates, context, schemas, value)
            raise

    def learn(self, data: Data, reading: ReadOptions | None = None) -> Array:
        """Learn from labelled rows in order, which changes this model.

        All the rows are read first, so a bad one leaves the model as it was. Rows that are sorted by label
        are learned in order of time, or else shuffled. Rows that the model has learned before, and copies,
        are only scored. If the rows have times of conversions, the young ones count for less, as in training.

        Args:
            data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
            reading: How to read the data, where the defaults do not suit it.

        Returns:
            The probability that each row had before its request was learned, in the order of the input.

        Raises:
            DataError: If the data cannot be read, or lacks the label or a column that the model uses.
            ScoringOnlyError: If the model is compact, or was loaded only to score.
        """
        return self.learn_chunks(self.read(data, reading, labelled=True))

    def explain(
        self, data: Data, reading: ReadOptions | None = None, threads: int | None = None
    ) -> "DataFrame":
        """Share out each row's logit among its columns.

        Args:
            data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
            reading: How to read the data, where the defaults do not suit it.
            threads: By default one for each core. The result does not depend on it.

        Returns:
            A frame with a line for each row: its `probability`, and then `base` and a part for each column,
            which add up to its logit.

        Raises:
            DataError: If the data cannot be read, or lacks a column that the model uses.
        """
        from pandas import DataFrame

        threads = threads or default_threads()
        explanation = self.explanation()
        lines = ordered_map(
            explanation.of, self.with_context(self.read(data, reading, threads=threads)), threads
        )
        table = np.concatenate([np.empty((0, len(explanation.header))), *lines])
        index = data.index if isinstance(data, DataFrame) and len(data) == len(table) else None
        return DataFrame(table, columns=explanation.header, index=index)

    def explanation(self) -> Explanation:
        """Return an object that explains parsed rows. It is valid until the model learns more."""
        version = self.version
        kept = _explanations.get(self)
        if kept is None or kept[0] != version:
            kept = _explanations[self] = version, Explanation(self.ensembles, self.calibration)
        return kept[1]

    def uncertainty(self, data: Data, reading: ReadOptions | None = None) -> Array:
        """Return how unsure the model is of each row. That falls as it sees more of the row's ids.

        Args:
            data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
            reading: How to read the data, where the defaults do not suit it.

        Returns:
            Half the width of each probability's 68% credible interval, of shape (rows,).

        Raises:
            DataError: If the data cannot be read, or lacks a column that the model uses.
        """
        return _joined(map(self.uncertainty_rows, self.with_context(self.read(data, reading))))

    def copy(self) -> "Model":
        """Return a model that learns without changing this one."""
        ensembles = [ensemble.copy() for ensemble in self.ensembles]
        return replace(self, ensembles=ensembles, fingerprint=copy.deepcopy(self.fingerprint))

    def read(
        self, data: Data, reading: ReadOptions | None = None, labelled: bool = False, threads: int = 1
    ) -> Iterator[Rows]:
        """Parse data for the methods that take `Rows`.

        Args:
            data: A path, glob or folder, a list of them, a pandas or polars frame, or a list of dicts.
            reading: How to read the data, where the defaults do not suit it.
            labelled: Whether to read the labels too.
            threads: How many threads parse.

        Returns:
            An iterator over chunks of rows, in the order of the input.
        """
        source = open_source(data, reading or ReadOptions())
        return self.watched(source.rows(self.schema, labelled=labelled, threads=threads))

    def watched(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        """Yield the same `chunks`, and warn if a column of the first one is unlike what training had."""
        for number, rows in enumerate(chunks):
            if number == 0:
                warn_of_input_drift(self.ensembles[0].encoder, self.summary, rows)
            yield rows

    def with_context(self, chunks: Iterable[Rows], live: bool = False) -> Iterator[Rows]:
        """Return the `chunks` with the features that depend on other chunks. `live` is as in `predict`."""
        encoder = self.ensembles[0].encoder
        if not needs_whole_file(encoder, live):
            return iter(chunks)
        return with_file_context(encoder, Rereadable(chunks).__iter__, live, self.settings.memory_bytes)

    @property
    def last_shown(self) -> float:
        """The epoch seconds of the latest impression in the model's recent activity, if it counts any."""
        activity = self.ensembles[0].encoder.activity
        return activity.last_shown if activity else NO_TIME

    def serve(self, rows: Rows, counted_until: float | None = None) -> Rows:
        """Score parsed rows as they arrive, and count them as impressions.

        Args:
            rows: Rows in order of arrival, which hold whole slates. They need no labels.
            counted_until: Rows up to these epoch seconds have been counted before, and are not again. By
                default all are counted.

        Returns:
            The rows with their features and probabilities of this moment, for `learn_rows` to learn later.
        """
        if not len(rows):
            return rows
        if self.schema.slate:
            rows = without_oversized_slates(rows)
        counting = True if counted_until is None else rows.later_than(counted_until)
        rows = self.ensembles[0].encoder.with_context(rows, counting)
        return replace(rows, served=self.predict_rows(rows))

    def predict_rows(self, rows: Rows) -> Array:
        """Return `predict` for `rows` that are already parsed. Threads may call it at the same time."""
        return sigmoid(_joined(map(self.logits, self._pieces(rows))))

    def rank_candidates(self, candidates: Candidates) -> Array:
        """Return `rank` for `candidates` that are already parsed."""
        if self.schema.slate:
            rows = self.ensembles[0].encoder.with_context(candidates.rows)
            candidates = replace(candidates, rows=rows)
        logits = []
        for start in range(0, len(candidates), CHUNK_ROWS):
            piece = candidates.span(start, start + CHUNK_ROWS)
            logits.append(self.combine_logits([ensemble.rank(piece) for ensemble in self.ensembles]))
        return sigmoid(_joined(logits))

    def learn_chunks(self, chunks: Iterable[Rows]) -> Array:
        """Do what `learn` does, for `chunks` of rows that are already parsed."""
        self.require_learning()
        chunks = Rereadable(chunks)
        is_new = which_are_new(chunks, self.fingerprint, self.schema)
        probability = np.empty(len(is_new))
        if not is_new.all():
            logging.getLogger("ctr").warning(
                f"{np.count_nonzero(~is_new):,} of {len(is_new):,} rows have been learned before or are "
                "copies, so they are only scored."
            )
            probability[~is_new] = _joined(
                map(self.predict_rows, self.with_context(chosen_rows(chunks, ~is_new)))
            )
        settings = self.settings
        new_rows = self._weighted_for_age(chosen_rows(chunks, is_new), chunks)
        ordered, places = in_learning_order(
            new_rows, settings.memory_bytes, settings.seed, self.schema.has_brief_requests
        )
        probability[is_new] = _joined(map(self.learn_requests, whole_requests(ordered)))[places]
        for rows in chosen_rows(chunks, is_new):
            self.remember(rows)
        return probability

    def reads_like(self, other: "Model") -> bool:
        """Return whether rows that were parsed and served for the `other` model suit this one too."""
        return (self.schema, self.settings.features) == (other.schema, other.settings.features)

    def with_weights(self, rows: Rows) -> Rows:
        """Return `rows` with weights. If they have none, each gets that of a typical row of training."""
        typical = NUMBER(self.ensembles[0].weight_unit)
        return replace(rows, weight=rows.weights * typical) if rows.weight is None else rows

    def remember(self, rows: Rows) -> None:
        """Add learned `rows` to the fingerprint, so that they are not learned again."""
        if self.fingerprint and (rows := rows.where(rows.are_impressions)):
            self.fingerprint.add(rows if self.schema.time else replace(rows, time=None))

    def learn_requests(self, rows: Rows) -> Array:
        """Do what `learn_rows` does for `rows` of whole requests, but mix any that is sorted by label."""
        order = order_within_requests(rows)
        return self.learn_rows(rows.reordered(order))[np.argsort(order)]

    def learn_rows(self, rows: Rows, pool: Executor | None = None) -> Array:
        """Learn from parsed rows in exactly this order.

        Args:
            rows: Labelled rows, such as a chunk from `read`.
            pool: Threads on which the members may learn side by side.

        Returns:
            The probability that each row had when it was served, or else before its request was learned.
        """
        self.require_learning()
        logits = [ensemble.learn(rows, self.calibration, pool)[:, -1] for ensemble in self.ensembles]
        probability = sigmoid(self.combine_logits(logits))
        return (
            probability if rows.served is None else np.where(np.isnan(rows.served), probability, rows.served)
        )

    def uncertainty_rows(self, rows: Rows) -> Array:
        """Return `uncertainty` for `rows` that are already parsed."""
        row_weight = self.summary.impressions / self.summary.rows if self.summary.impressions else 1.0
        variances = [
            logit_variance(each.encoder, each.id_variances, rows, row_weight) for each in self.ensembles
        ]
        deviation = np.sqrt(np.mean(variances, axis=0))
        logits = _joined(map(self.logits, self._pieces(rows)))
        return (sigmoid(logits + deviation) - sigmoid(logits - deviation)) / 2

    def predict_members(self, rows: Rows) -> Array:
        """Score parsed `rows` with each member alone, in the order of `stack_weights`, and then the stack.

        Returns:
            The probabilities, of shape (rows, members + 1).
        """
        parts = []
        for piece in self._pieces(rows):
            by_member: dict[str, list[Array]] = {}
            stacks = []
            for ensemble in self.ensembles:
                logits = ensemble.member_logits(ensemble.transform(piece))
                stacks.append(ensemble.with_offset(ensemble.stacker.predict(logits), piece))
                logits = ensemble.with_offset(logits, piece)
                for name, column in zip(ensemble.settings.members, logits.T, strict=True):
                    by_member.setdefault(name, []).append(column)
            means = [np.mean(folds, axis=0) for folds in by_member.values()]
            parts.append(np.column_stack((*means, self.combine_logits(stacks))))
        return sigmoid(np.concatenate(parts))

    def logits(self, rows: Rows) -> Array:
        """Return the logits of parsed `rows`, after any recalibration."""
        return self.combine_logits([ensemble.predict(rows) for ensemble in self.ensembles])

    def combine_logits(self, logits: list[Array]) -> Array:
        """Average the `logits` that each ensemble gives some rows, and recalibrate the mean."""
        mean = logits[0] if len(logits) == 1 else sum(logits[1:], logits[0]) / len(logits)
        return mean if self.calibration is None else np.interp(mean, *self.calibration)

    def _weighted_for_age(self, chunks: Iterable[Rows], log: Iterable[Rows]) -> Iterable[Rows]:
        """Weight rows that have times of conversions, for their age at the latest time of their `log`."""
        delay = self.delay
        if delay is None:
            return chunks
        as_of = time_taken(_joined(times_in(rows) for rows in log if rows.label_time is not None))

        def weighted(rows: Rows) -> Rows:
            if rows.label_time is None:
                return rows
            return delay.weighted(self.with_weights(rows), as_of, self.predict_rows(rows))

        return map(weighted, chunks)

    def _pieces(self, rows: Rows) -> Iterator[Rows]:
        """Cut rows into pieces to score, once their slates have been compared."""
        if self.schema.slate:
            rows = self.ensembles[0].encoder.with_context(rows)
        return rows.chunks(CHUNK_ROWS)


# Each model's latest explanation, with its version. Making one reads every slot, which costs more than
# explaining a thousand rows. It is not an attribute, so that it is never copied or pickled with the model.
_explanations: WeakKeyDictionary[Model, tuple[str, Explanation]] = WeakKeyDictionary()


def joint_version(models: Iterable[Model]) -> str:
    """Return the version of the product of these models' probabilities."""
    return "*".join(model.version for model in models)


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0), *parts])

"""A trained model: what `ctr.train` and `ctr.load` return."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ctr._core.threads import default_threads, ordered_map
from ctr.dataset.batches import in_learning_order
from ctr.dataset.candidates import Candidates
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, ScoringOnlyError, SettingError
from ctr.members.inputs import batches_of
from ctr.members.protocols import HasUncertainty
from ctr.model.ensemble import Ensemble
from ctr.model.explanation import Explanation
from ctr.model.input_drift import warn_of_input_drift
from ctr.model.settings import Settings
from ctr.model.spec import Spec
from ctr.model.stacker import sigmoid
from ctr.model.summary import Summary
from ctr.readers import Data, from_candidates, from_records, open_source
from ctr.schema import ReadOptions, Schema

if TYPE_CHECKING:
    from pandas import DataFrame

# Rows scored at a time: few enough for their tokens to stay in the processor's cache.
CHUNK_ROWS = 4096


@dataclass(eq=False, repr=False)
class Model:
    """Gives each row its click probability, and goes on learning.

    `data` is a path or several, a pandas or polars frame, or a list of dicts. Columns match by name.
    """

    schema: Schema
    ensembles: list[Ensemble]
    """One; after K-fold training, one a fold, and their logits are averaged."""
    summary: Summary
    calibration: Array | None = None
    """Shape (2, knots): a piecewise-linear map from logit to logit, applied last."""
    fingerprint: Fingerprint | None = None
    """Recognises the training rows. Models of format version 1 have none."""

    def __repr__(self) -> str:
        return f"Model({', '.join(self.stack_weights)}; trained on {self.summary.rows:,} rows)"

    @property
    def spec(self) -> Spec:
        """The settings, as training resolved them."""
        return Spec.of_model(self.settings)

    @property
    def settings(self) -> Settings:
        """The values of `spec`. After K-fold training, they are the first fold's."""
        return self.ensembles[0].settings

    @property
    def stack_weights(self) -> dict[str, float]:
        """Each member's present weight in the stack; with folds, which may differ in members, the mean."""
        weights: dict[str, float] = {}
        for ensemble in self.ensembles:
            for name, weight in zip(
                ensemble.settings.members, ensemble.stacker.weights.tolist(), strict=True
            ):
                weights[name] = weights.get(name, 0.0) + weight / len(self.ensembles)
        return weights

    @property
    def is_compact(self) -> bool:
        return self.ensembles[0].is_compact

    def require_learning(self) -> None:
        """Raise if this model can only score."""
        if self.ensembles[0].encoder.context.scoring_only:
            raise ScoringOnlyError

    def predict(self, data: Data, reading: ReadOptions | None = None, threads: int | None = None) -> Array:
        """One probability a row, in order, strictly between 0 and 1."""
        threads = threads or default_threads()
        return _joined(ordered_map(self.predict_rows, self.read(data, reading, threads=threads), threads))

    def predict_one(self, row: Mapping[str, Any]) -> float:
        """The probability for one row, by the quickest path. `None` is a missing value."""
        return sigmoid(self.logits(from_records([row], self.schema, labelled=False))).item()

    def rank(self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]) -> Array:
        """The probability of each candidate, in order. It takes from `context` the fields that it lacks."""
        if hasattr(candidates, "columns"):
            raise DataError("candidates must be a list of dicts, such as a frame's to_dict('records')")
        if not len(candidates):
            return np.empty(0)
        return self.rank_candidates(from_candidates(context, candidates, self.schema))

    def learn(self, data: Data, reading: ReadOptions | None = None) -> Array:
        """Learn from labelled rows in order, and return the probability that each had just before.

        All are read first, so a bad one leaves the model as it was. Rows that are sorted by label are
        learned in order of time, or else shuffled.
        """
        return self.learn_chunks(self.read(data, reading, labelled=True))

    def explain(
        self, data: Data, reading: ReadOptions | None = None, threads: int | None = None
    ) -> "DataFrame":
        """A line a row: `probability`, then `base` and each column's part, which add up to its logit."""
        from pandas import DataFrame

        explanation, threads = self.explanation(), threads or default_threads()
        lines = ordered_map(explanation.of, self.read(data, reading, threads=threads), threads)
        table = np.concatenate([np.empty((0, len(explanation.header))), *lines])
        return DataFrame(
            table,
            columns=explanation.header,
            index=data.index if isinstance(data, DataFrame) and len(data) == len(table) else None,
        )

    def explanation(self) -> Explanation:
        """For rows that are already parsed. It holds until the model learns more."""
        return Explanation(self.ensembles, self.calibration)

    def uncertainty(self, data: Data, reading: ReadOptions | None = None) -> Array:
        """The probit member's doubt about each row: half its 68% credible interval for the probability."""
        return _joined(map(self.uncertainty_rows, self.read(data, reading)))

    def copy(self) -> "Model":
        """A model that learns without changing this one."""
        return replace(self, ensembles=[ensemble.copy() for ensemble in self.ensembles])

    def read(
        self, data: Data, reading: ReadOptions | None = None, labelled: bool = False, threads: int = 1
    ) -> Iterator[Rows]:
        """`data` as chunks of `Rows` for this model."""
        source = open_source(data, reading or ReadOptions())
        return self.watched(source.rows(self.schema, labelled=labelled, threads=threads))

    def watched(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        """The same chunks, with a warning if a column of the first is not what training had."""
        for at, rows in enumerate(chunks):
            if not at:
                warn_of_input_drift(self.ensembles[0].encoder, self.summary, rows)
            yield rows

    def predict_rows(self, rows: Rows) -> Array:
        """`predict` for rows that are already parsed. Threads may call it at the same time."""
        return sigmoid(_joined(map(self.logits, rows.chunks(CHUNK_ROWS))))

    def rank_candidates(self, candidates: Candidates) -> Array:
        """`rank` for candidates that are already parsed."""
        pieces = (
            candidates.span(start, start + CHUNK_ROWS) for start in range(0, len(candidates), CHUNK_ROWS)
        )
        return sigmoid(
            _joined(self._blend([each.rank(piece) for each in self.ensembles]) for piece in pieces)
        )

    def learn_chunks(self, chunks: Iterable[Rows]) -> Array:
        """`learn` for rows that are already parsed."""
        self.require_learning()
        ordered, places = in_learning_order(chunks, self.settings.memory_bytes, self.settings.seed)
        return _joined(map(self.learn_rows, ordered))[places]

    def learn_rows(self, rows: Rows, pool: Executor | None = None) -> Array:
        """Learn from parsed rows in exactly this order, and return the probability that each had before."""
        self.require_learning()
        logits = (
            self._blend([ensemble.learn(piece, self.calibration, pool) for ensemble in self.ensembles])
            for piece in rows.chunks(CHUNK_ROWS)
        )
        return sigmoid(_joined(logits))

    def uncertainty_rows(self, rows: Rows) -> Array:
        """From the first member that has any."""

        def spread(ensemble: Ensemble) -> Array:
            for name, batch in batches_of(ensemble.inputs, ensemble.transform(rows)).items():
                member = ensemble.members[name]
                if isinstance(member, HasUncertainty):
                    half_widths = member.uncertainty(batch, ensemble.shift)
                    if half_widths is not None:
                        return half_widths
            raise SettingError("uncertainty comes from a member such as probit; train with one")

        return np.mean([spread(ensemble) for ensemble in self.ensembles], axis=0)

    def predict_members(self, rows: Rows) -> Array:
        """Shape (rows, members + 1): each of `stack_weights` alone, then `predict_rows`."""
        parts = []
        for piece in rows.chunks(CHUNK_ROWS):
            members = [ensemble.member_logits(ensemble.transform(piece)) for ensemble in self.ensembles]
            stacks = [each.stacker.predict(own) for each, own in zip(self.ensembles, members, strict=True)]
            alone: dict[str, list[Array]] = {}
            for ensemble, own in zip(self.ensembles, members, strict=True):
                for name, logits in zip(ensemble.settings.members, own.T, strict=True):
                    alone.setdefault(name, []).append(logits)
            parts.append(
                np.column_stack((*(np.mean(own, axis=0) for own in alone.values()), self._blend(stacks)))
            )
        return sigmoid(np.concatenate(parts))

    def logits(self, rows: Rows) -> Array:
        return self._blend([ensemble.predict(rows) for ensemble in self.ensembles])

    def _blend(self, logits: list[Array]) -> Array:
        """The model's logits from those of its ensembles."""
        mean = logits[0] if len(logits) == 1 else sum(logits[1:], logits[0]) / len(logits)
        return mean if self.calibration is None else np.interp(mean, *self.calibration)


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0), *parts])

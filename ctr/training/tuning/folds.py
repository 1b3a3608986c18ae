"""The folds of a search: encoding their rows, and evaluating members on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core.threads import share_threads
from ctr.dataset.label_times import labels_known_until
from ctr.dataset.rows import Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded, Encoder
from ctr.members import MEMBERS, Inputs, Member
from ctr.members.inputs import MemberInputs
from ctr.model.ensemble import Ensemble
from ctr.model.settings import Settings
from ctr.training.data.profile import Profile
from ctr.training.examples import Examples, as_batch, fit_batch_member, grow_leaves
from ctr.training.schedule import EncodingSchedule, encode_all
from ctr.training.stacking import REPORTED_ROWS
from ctr.training.tuning.evaluator import Candidate, FoldBatches, FoldEvaluator
from ctr.training.tuning.trials import Scorer, Trial

_CURVE_POINTS = 20
_MORE_ROUNDS = 1.15  # the final model has more rows to learn from than a trial


@dataclass(frozen=True)
class Fold:
    """Encoded training rows, and validation rows that nothing fitted on those has seen."""

    ensemble: Ensemble
    """An encoder and leaf trees, with no members."""
    train: Encoded
    valid: Encoded
    scorer: Scorer

    @staticmethod
    def of(encoder: Encoder, profile: Profile, settings: Settings, train: Rows, valid: Rows) -> "Fold":
        """Encode both sets of rows with an encoder that has counted `train`. The fold has no leaves yet."""
        log = StoredDataset.of(train)
        schedule = EncodingSchedule(log, profile, settings.features.lag, settings.seed)
        if train.label_time is not None:
            schedule = replace(schedule, arriving=schedule.labels.split(labels_known_until(train, valid))[0])
        encoded = encode_all(encoder, schedule)
        ensemble = Ensemble(settings, encoder, None)
        return Fold(ensemble, encoded, encoder.transform(valid), Scorer.of(valid, settings.metric))

    def with_leaves(self, settings: Settings, threads: int) -> "Fold":
        """Return the fold with the leaf trees of these settings."""
        ensemble = Ensemble(
            settings, self.ensemble.encoder, grow_leaves(settings, Examples(self.train), threads)
        )
        return Fold(ensemble, ensemble.with_leaves(self.train), ensemble.with_leaves(self.valid), self.scorer)

    def batches(self, inputs: Inputs) -> FoldBatches:
        """Return the rows as a member with these inputs takes them."""
        ensemble = self.ensemble
        taken = MemberInputs(inputs, ensemble.encoder, ensemble.settings.leaves, ensemble.rules)
        return FoldBatches(taken.layout, taken.batch(self.train), taken.batch(self.valid))

    def online_evaluator(self) -> FoldEvaluator:
        """Return an evaluator of online members on this fold alone."""
        return FoldEvaluator(lambda inputs: [self.batches(inputs)], self.scorer, self.ensemble.settings.seed)


@dataclass(frozen=True)
class BatchEvaluator:
    """An `Evaluator` of batch members, such as trees, which stop early by themselves."""

    folds: Sequence[Fold]
    scorer: Scorer
    threads: int

    def run(self, candidates: Sequence[Candidate]) -> list[Trial]:
        return [self._trial(candidate) for candidate in candidates]

    def _trial(self, candidate: Candidate) -> Trial:
        settings = candidate.settings
        tuning = MEMBERS[settings.kind].tuning
        stopping = tuning.early_stopping if candidate.stops_early else None
        longest = (
            replace(settings, **{stopping.setting: tuning.most_rounds(settings)}) if stopping else settings
        )

        def fit(fold: Fold, threads: int) -> Member:
            valid = fold.scorer.validation(as_batch(fold.valid)) if stopping else None
            ensemble = fold.ensemble
            return fit_batch_member(
                longest, ensemble.settings, ensemble.encoder, Examples(fold.train), valid, threads
            )

        fitted = share_threads(fit, self.folds, len(self.folds), self.threads)
        logits = [
            member.predict(as_batch(fold.valid)) for member, fold in zip(fitted, self.folds, strict=True)
        ]
        if stopping:
            rounds = np.mean([getattr(member.settings, stopping.setting) for member in fitted])
            settings = with_more_rounds(replace(settings, **{stopping.setting: round(rounds)}))
        trial = self.scorer.trial(settings, np.concatenate(logits))
        return replace(trial, curve=_tree_curve(fitted[0], self.folds[0]))


def with_more_rounds(settings: Any) -> Any:
    """Return the table of a batch member that has stopped early, with the rounds for all the rows."""
    stopping = MEMBERS[settings.kind].tuning.early_stopping
    assert stopping
    rounds = math.ceil(_MORE_ROUNDS * getattr(settings, stopping.setting))
    return replace(settings, **{stopping.setting: rounds})


def _tree_curve(member: Member, fold: Fold) -> tuple[tuple[int, float], ...]:
    if not member.forest:
        return ()
    stages = np.unique(np.linspace(1, len(member.forest), _CURVE_POINTS).astype(int))
    rows = slice(None, None, 2 * len(fold.valid) // REPORTED_ROWS + 1)
    scorer = Scorer(fold.scorer.label[rows], fold.scorer.weight[rows])
    scores = member.forest.staged_scores(fold.valid.matrix[rows], stages)
    return tuple(zip(stages.tolist(), map(scorer.log_loss, scores.T), strict=True))

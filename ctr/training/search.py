"""Self-tuning: resolves the tunable settings of each member on validation rows.

Budgets count rows and passes, never seconds, so that a busy machine trains the same model.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map, share_threads
from ctr.dataset.rows import Array, Batch, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded
from ctr.members import Layout, Member
from ctr.members.inputs import MemberInputs
from ctr.members.trees.members import Trees
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.coordinate_search import CoordinateSearch, EpochSearch, Scorer, Trial
from ctr.training.encoding import fit_encoder, with_crosses
from ctr.training.examples import Examples, as_batch, fit_batch_member, grow_leaves
from ctr.training.loading import cells, click_rate
from ctr.training.profile import Profile
from ctr.training.rehearsal import Rehearsal, encode_all
from ctr.training.split import Folds, folds, has_both_classes
from ctr.training.validation import Predictions, coverage

# Tokens that each online member's search may learn from, at a linear model's cost.
_TOKEN_BUDGET = 150_000_000
# Cells (rows times columns) that all folds together, and all bags together, may have.
_FOLD_CELLS, _BAG_CELLS = 2_500_000, 4_000_000
_MOST_BAGS = 4
_MORE_ROUNDS = 1.15  # the final model has more rows to learn from than a fold
_LEAST_ROWS_TO_VALIDATE = 10


@dataclass(frozen=True)
class Searched:
    """A spec with its tunable settings resolved, and the validation logits of the members under it."""

    spec: Spec
    predictions: Predictions | None


@dataclass(frozen=True)
class Fold:
    """Training rows, and validation rows that nothing fitted on those has seen, both encoded."""

    ensemble: Ensemble
    """With no members."""
    train: Encoded
    valid: Encoded

    @property
    def examples(self) -> Examples:
        return Examples(self.train, Layout.of_matrix(self.ensemble.encoder), self.valid)


def search(
    profile: Profile, spec: Spec, sample: Rows, size: int, given: Rows | None, threads: int
) -> Searched:
    """The settings for `size` rows, of which `sample` is in memory. `given` are validation rows."""
    is_whole = len(sample) == size
    sized = _for_size(spec, sample) if is_whole else spec
    if len(sample) < _LEAST_ROWS_TO_VALIDATE or not (spec.search or (is_whole and given is None)):
        return Searched(sized, None)
    most = max(_FOLD_CELLS // cells(spec, sample), 1) if spec.search else 1
    chosen = folds(sample, profile, most) if given is None else Folds([(sample, given)])
    found = search_folds(profile, sized, chosen, threads)
    return found if is_whole else Searched(for_more_rows(spec, found.spec, size / len(sample)), None)


def search_folds(profile: Profile, spec: Spec, chosen: Folds, threads: int) -> Searched:
    valid = Rows.concat([rows for _, rows in chosen.pairs])
    # On one class, a search would only learn to be sure of it. Spare slots would slow every trial.
    lean = spec.resolved(
        {"search": spec.search and has_both_classes(valid.labels), "features.headroom": 0, "bags": 1}
    )
    with progress.step("Preparing validation rows"):
        prepared = share_threads(
            lambda pair, each: _prepare(profile, lean, *pair, each), chosen.pairs, len(chosen.pairs), threads
        )
    best: dict[str, Trial] = {}
    with progress.step("Tuning members", len(spec.members)) as advance:
        for name in spec.batch_members:
            best[name] = _run(
                _BatchSearch(name, lean, Scorer(valid.labels, valid.weights), prepared, threads)
            )
            advance(1)
        scorer = Scorer(valid.labels, valid.weights, best[spec.batch_members[0]].logits if best else None)
        searches = [_OnlineSearch(name, lean, scorer, prepared) for name in spec.online_members]
        searches.sort(key=lambda each: -each.token_cost)  # the slowest starts first
        for each, trial in zip(searches, ordered_map(_run, searches, threads), strict=True):
            best[each.name] = trial
            advance(1)
    logits = np.column_stack([best[name].logits for name in spec.members])
    unseen = coverage(prepared[0].ensemble.encoder, chosen.pairs[0][1])
    resolved = spec.with_settings({name: trial.settings for name, trial in best.items()})
    return Searched(resolved, Predictions(logits, valid, unseen, chosen.description))


def for_more_rows(spec: Spec, searched: Spec, growth: float) -> Spec:
    """Settings found on a sample, for `growth` times as many rows. `spec` says which are tunable."""
    changes = {
        name: spec.kind_of(name).for_more_rows(searched.settings_of(name), growth) for name in spec.members
    }
    return searched.resolved(_tunable(spec, changes))


def stopping_early(spec: Spec) -> tuple[str, ...]:
    """The members whose number of rounds is left to early stopping."""
    settings = {name: spec.kind_of(name).early_stopping for name in spec.members}
    return tuple(name for name, own in settings.items() if own and spec.is_tunable(f"{name}.{own.setting}"))


def _for_size(spec: Spec, rows: Rows) -> Spec:
    """The tunable settings that follow from the size of the data alone."""
    changes = {name: spec.kind_of(name).for_few_rows(len(rows)) for name in spec.members}
    sized = _tunable(spec, changes | {"leaves": Trees.for_few_rows(len(rows))})
    if spec.is_tunable("bags") and any(spec.kind_of(name).takes_bags for name in spec.members):
        sized["bags"] = min(max(_BAG_CELLS // cells(spec, rows), 1), _MOST_BAGS)
    return spec.resolved(sized)


def _tunable(spec: Spec, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
    changes = {f"{table}.{name}": value for table, own in tables.items() for name, value in own.items()}
    return {name: value for name, value in changes.items() if spec.is_tunable(name)}


def _prepare(profile: Profile, spec: Spec, train: Rows, valid: Rows, threads: int) -> Fold:
    profile = replace(profile, base_rate=click_rate(train))
    spec = with_crosses(profile, spec, train)
    encoder = fit_encoder(profile, spec, train)
    rehearsal = Rehearsal.of(StoredDataset.of(train), profile, spec.features.lag, spec.seed)
    encoded = encode_all(encoder, rehearsal, spec.seed)
    ensemble = Ensemble(spec, encoder, grow_leaves(spec, Examples.of(encoded, encoder, None), threads))
    return Fold(ensemble, ensemble.with_leaves(encoded), ensemble.transform(valid))


def _run(member_search: CoordinateSearch) -> Trial:
    member_search.start(member_search.spec.settings_of(member_search.name))
    member_search.kind.search(member_search)
    return member_search.best_trial


class _BatchSearch(CoordinateSearch):
    def __init__(self, name: str, spec: Spec, scorer: Scorer, prepared: list[Fold], threads: int) -> None:
        super().__init__(name, spec, scorer, math.inf)
        self.prepared, self.threads = prepared, threads

    def attempt(self, settings: Any) -> Trial:
        stopping = self.stopping
        longest = replace(settings, **{stopping.setting: stopping.most}) if stopping else settings
        spec = self.spec.with_settings({self.name: longest})

        def fit(fold: Fold, threads: int) -> tuple[Any, Array]:
            member = fit_batch_member(self.name, spec, fold.examples, bool(stopping), threads)
            return member.settings, member.predict(as_batch(fold.valid))

        fitted, logits = zip(
            *share_threads(fit, self.prepared, len(self.prepared), self.threads), strict=True
        )
        if stopping:
            rounds = np.mean([getattr(each, stopping.setting) for each in fitted])
            settings = replace(settings, **{stopping.setting: math.ceil(_MORE_ROUNDS * rounds)})
        return self.scorer.trial(settings, list(logits))


class _OnlineSearch(EpochSearch):
    def __init__(self, name: str, spec: Spec, scorer: Scorer, prepared: list[Fold]) -> None:
        super().__init__(name, spec, scorer, _TOKEN_BUDGET)
        self.prepared = prepared
        layout = prepared[0].ensemble.inputs[name].layout
        self.fields, self.token_cost = layout.fields, self.kind.token_cost(layout)
        self._latest: tuple[Any, list[tuple[MemberInputs, Batch, Batch]]] = None, []

    def folds(self, settings: Any) -> tuple[list[tuple[Member, Batch, Batch]], float]:
        if (taken := self.kind.inputs(settings)) != self._latest[0]:
            self._latest = taken, []
            for fold in self.prepared:
                inputs = MemberInputs(taken, fold.ensemble.encoder, self.spec.leaves, fold.ensemble.rules)
                self._latest[1].append((inputs, inputs.batch(fold.train), inputs.batch(fold.valid)))
        made = self._latest[1]
        cost = sum(max(len(train.slot), len(train)) for _, train, _ in made) * self.token_cost
        return [(self.kind(settings, own.layout, self.spec.seed), *pair) for own, *pair in made], cost  # type: ignore[misc]

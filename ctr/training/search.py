"""Self-tuning: resolves the tunable settings of each member on validation rows.

Budgets count rows and passes, never seconds, so that a busy machine trains the same model.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map, share_threads
from ctr.dataset.base import thinned
from ctr.dataset.rows import Batch, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded
from ctr.members import Layout, Member
from ctr.members.inputs import MemberInputs
from ctr.members.search_space import Density
from ctr.members.trees.members import Trees
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.coordinate_search import CoordinateSearch, EpochSearch
from ctr.training.encoding import fit_encoder, with_crosses
from ctr.training.examples import Examples, as_batch, fit_batch_member, grow_leaves
from ctr.training.lineup import with_likely_members
from ctr.training.loading import cells, click_rate
from ctr.training.profile import Profile
from ctr.training.rehearsal import Rehearsal, encode_all
from ctr.training.scoring import Scorer, Trial
from ctr.training.split import Folds, folds, has_both_classes
from ctr.training.validation import Predictions, coverage

# Tokens that each online member's search may learn from, at a linear model's cost.
_TOKEN_BUDGET, _DENSE_TOKEN_BUDGET = 150_000_000, 400_000_000
_MOST_SAMPLED_ROWS = 100_000
# Cells (rows times columns) that all folds together, and all bags together, may have.
_FOLD_CELLS, _BAG_CELLS = 2_500_000, 4_000_000
_MOST_BAGS = 4
_CURVE_POINTS, _CURVE_ROWS = 20, 5000
_MORE_ROUNDS = 1.15  # the final model has more rows to learn from than a fold
_LEAST_ROWS_TO_VALIDATE = 10
# On splits of three real logs, this did better than 30 trees, than 300, and than trees of 40 leaves.
_MORE_LEAVES = {"leaves.trees": 100, "leaves.learning_rate": 0.08}
_MORE_LEAVES_ERRORS = 2  # they slow every later trial and every score, so they must win clearly


@dataclass(frozen=True)
class Searched:
    """A spec with its tunable settings resolved, and the validation logits of the members under it."""

    spec: Spec
    predictions: Predictions | None
    trials: dict[str, Trial] = field(default_factory=dict)


@dataclass(frozen=True)
class Fold:
    """Training rows, and validation rows that nothing fitted on those has seen, both encoded."""

    ensemble: Ensemble
    """With no members."""
    train: Encoded
    valid: Encoded
    scorer: Scorer

    @property
    def examples(self) -> Examples:
        return Examples(self.train, Layout.of_matrix(self.ensemble.encoder), self.valid)

    def with_new_leaves(self, spec: Spec, threads: int) -> "Fold":
        ensemble = Ensemble(spec, self.ensemble.encoder, grow_leaves(spec, self.examples, threads))
        return Fold(ensemble, ensemble.with_leaves(self.train), ensemble.with_leaves(self.valid), self.scorer)


def search(
    profile: Profile, spec: Spec, sample: Rows, size: int, given: Rows | None, density: Density | None,
    threads: int,
) -> Searched:  # fmt: skip
    """The settings for `size` rows, of which `sample` is in memory. `given` are validation rows.

    Only a search of all the rows makes use of their `density`, and may add members or leaves.
    """
    is_whole = len(sample) == size
    if len(sample) < _LEAST_ROWS_TO_VALIDATE or not (spec.search or (is_whole and given is None)):
        return Searched(_for_size(spec, sample) if is_whole else spec, None)
    sample = sample if is_whole else thinned(sample, _MOST_SAMPLED_ROWS / len(sample))
    most = max(_FOLD_CELLS // cells(spec, sample), 1) if spec.search else 1
    chosen = folds(sample, profile, most) if given is None else Folds([(sample, given)])
    if is_whole:
        sized, density = with_likely_members(_for_size(spec, sample), density, size)
        return search_folds(profile, sized, chosen, threads, spec, density, tries_more_leaves=True)
    found = search_folds(profile, spec, chosen, threads)
    return Searched(for_more_rows(spec, found.spec, size / len(sample)), None, found.trials)


def search_folds(
    profile: Profile, spec: Spec, chosen: Folds, threads: int, asked: Spec | None = None,
    density: Density | None = None, tries_more_leaves: bool = False,
) -> Searched:  # fmt: skip
    """Start from the settings in `spec`, and change those that `asked`, by default the same, leaves open."""
    valid = Rows.concat([rows for _, rows in chosen.pairs])
    # On one class, a search would only learn to be sure of it. Spare slots would slow every trial.
    asked = replace(asked or spec, search=spec.search and has_both_classes(valid.labels))
    lean = spec.resolved({"search": asked.search, "features.headroom": 0, "bags": 1})
    with progress.step("Preparing validation rows"):
        prepared = share_threads(
            lambda pair, each: _prepare(profile, lean, *pair, each), chosen.pairs, len(chosen.pairs), threads
        )
    best: dict[str, Trial] = {}
    with progress.step("Tuning members", len(spec.members)) as advance:
        for name in spec.batch_members:
            best[name] = _run(
                _BatchSearch(name, lean, asked, Scorer.of(valid, spec.metric), prepared, threads)
            )
            advance(1)
        scorer = Scorer.of(valid, spec.metric, best[spec.batch_members[0]].logits if best else None)
        if tries_more_leaves and (more := _more_leaves(lean, asked, scorer, prepared, threads)):
            spec, lean, prepared = spec.resolved(_MORE_LEAVES), lean.resolved(_MORE_LEAVES), more
        searches = [
            _OnlineSearch(name, lean, asked, scorer, prepared, density) for name in spec.online_members
        ]
        searches.sort(key=lambda each: -each.token_cost)  # the slowest starts first
        for each, trial in zip(searches, ordered_map(_run, searches, threads), strict=True):
            best[each.name] = trial
            advance(1)
    logits = {name: trial.logits for name, trial in best.items()}
    unseen = coverage(prepared[0].ensemble, chosen.pairs[0][1])
    resolved = spec.with_settings({name: trial.settings for name, trial in best.items()})
    return Searched(resolved, Predictions(logits, valid, unseen, chosen.description), best)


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
    kinds, impressions = {name: spec.kind_of(name) for name in spec.members}, float(rows.weights.mean())
    changes = {name: kind.for_rows(len(rows)) | kind.for_counts(impressions) for name, kind in kinds.items()}
    sized = _tunable(spec, changes | {"leaves": Trees.for_rows(len(rows))})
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
    fold = Fold(
        Ensemble(spec, encoder, None), encoded, encoder.transform(valid), Scorer.of(valid, spec.metric)
    )
    return fold.with_new_leaves(spec, threads)


def _more_leaves(
    spec: Spec, asked: Spec, scorer: Scorer, prepared: list[Fold], threads: int
) -> list[Fold] | None:
    """The folds with more leaf trees, if the first learner that takes leaves does better on those."""
    takers = [name for name in spec.online_members if spec.uses_leaves and spec.inputs_of(name).leaves]
    if not (takers and spec.leaves.kind == "gbdt" and all(map(asked.is_tunable, _MORE_LEAVES))):
        return None
    larger = spec.resolved(_MORE_LEAVES)
    more = share_threads(
        lambda fold, each: fold.with_new_leaves(larger, each), prepared, len(prepared), threads
    )

    def attempt(choice: tuple[Spec, list[Fold]]) -> Trial:
        own, own_folds = choice
        return _OnlineSearch(takers[0], own, asked, scorer, own_folds, None).attempt(
            own.settings_of(takers[0])
        )

    with_few, with_more = ordered_map(attempt, [(spec, prepared), (larger, more)], threads)
    return more if with_more.beats(with_few, errors=_MORE_LEAVES_ERRORS) else None


def _run(member_search: CoordinateSearch) -> Trial:
    member_search.start(member_search.spec.settings_of(member_search.name))
    member_search.kind.search(member_search)
    return member_search.best_trial


class _BatchSearch(CoordinateSearch):
    def __init__(
        self, name: str, spec: Spec, asked: Spec, scorer: Scorer, prepared: list[Fold], threads: int
    ) -> None:
        super().__init__(name, spec, asked, scorer, math.inf)
        self.prepared, self.threads = prepared, threads

    def attempt(self, settings: Any) -> Trial:
        stopping = self.stopping
        longest = (
            replace(settings, **{stopping.setting: self.kind.most_rounds(settings)}) if stopping else settings
        )
        spec = self.spec.with_settings({self.name: longest})

        def fit(fold: Fold, threads: int) -> Member:
            return fit_batch_member(
                self.name, spec, fold.examples, fold.scorer if stopping else None, threads
            )

        fitted = share_threads(fit, self.prepared, len(self.prepared), self.threads)
        logits = [
            member.predict(as_batch(fold.valid)) for member, fold in zip(fitted, self.prepared, strict=True)
        ]
        if stopping:
            rounds = np.mean([getattr(each.settings, stopping.setting) for each in fitted])
            settings = replace(settings, **{stopping.setting: math.ceil(_MORE_ROUNDS * rounds)})
        return replace(self.scorer.trial(settings, logits), curve=_tree_curve(fitted[0], self.prepared[0]))


def _tree_curve(member: Member, fold: Fold) -> tuple[tuple[int, float], ...]:
    if not member.forest:
        return ()
    stages = np.unique(np.linspace(1, len(member.forest), _CURVE_POINTS).astype(int))
    rows = slice(None, None, len(fold.valid) // _CURVE_ROWS + 1)
    scorer = Scorer(fold.scorer.label[rows], fold.scorer.weight[rows])
    scores = member.forest.staged_scores(fold.valid.matrix[rows], stages)
    return tuple(zip(stages.tolist(), map(scorer.log_loss, scores.T), strict=True))


class _OnlineSearch(EpochSearch):
    def __init__(
        self,
        name: str,
        spec: Spec,
        asked: Spec,
        scorer: Scorer,
        prepared: list[Fold],
        density: Density | None,
    ) -> None:
        super().__init__(name, spec, asked, scorer, _DENSE_TOKEN_BUDGET if density else _TOKEN_BUDGET)
        self.prepared, self.density = prepared, density
        layout = prepared[0].ensemble.inputs[name].layout
        self.fields, self.token_cost = layout.fields, self.kind.token_cost(spec.settings_of(name), layout)
        self._latest: tuple[Any, list[tuple[MemberInputs, Batch, Batch]]] = None, []

    def folds(self, settings: Any) -> tuple[list[tuple[Member, Batch, Batch]], float]:
        if (taken := self.kind.inputs(settings)) != self._latest[0]:
            self._latest = taken, []
            for fold in self.prepared:
                inputs = MemberInputs(taken, fold.ensemble.encoder, self.spec.leaves, fold.ensemble.rules)
                self._latest[1].append((inputs, inputs.batch(fold.train), inputs.batch(fold.valid)))
        made = self._latest[1]
        tokens = sum(max(len(train.slot), len(train)) for _, train, _ in made)
        cost = tokens * self.kind.token_cost(settings, made[0][0].layout)
        return [(self.kind(settings, own.layout, self.spec.seed), *pair) for own, *pair in made], cost  # type: ignore[misc]

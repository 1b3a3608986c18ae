"""Training's own search: tunes each member on folds of the rows that are in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ctr._core import progress
from ctr._core.threads import ordered_map, share_threads
from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import FeatureSettings
from ctr.features.crosses import plain_numbers
from ctr.members.trees.tuning import TreeTuning
from ctr.members.tuning import Density
from ctr.model.plan import Plan
from ctr.model.settings import Settings
from ctr.model.summary import LearningCurve
from ctr.training.context import RowContext
from ctr.training.data.loading import click_rate
from ctr.training.data.profile import Profile
from ctr.training.data.split import has_both_classes, split_folds
from ctr.training.encoding import fit_encoder, with_crosses
from ctr.training.further_members import with_further_members
from ctr.training.job import Job
from ctr.training.stacking import Predictions, coverage
from ctr.training.tuning.evaluator import FoldEvaluator
from ctr.training.tuning.folds import BatchEvaluator, Fold
from ctr.training.tuning.member_search import MemberSearch
from ctr.training.tuning.presets import for_more_rows, for_quick_run, usual_settings, with_shorter_tree_steps
from ctr.training.tuning.trials import CLEAR_WIN, Scorer, Trial

# On splits of three real logs, this did better than 30 trees, than 300, and than trees of 40 leaves.
_MORE_LEAVES = {"leaves.trees": 100, "leaves.learning_rate": 0.08}
FOR_TRIALS = {"features.headroom": 0, "bags": 1}
"""Spare slots and further bags would only slow a trial."""


@dataclass(frozen=True)
class SearchTask:
    """All that settings are chosen from. Of the `size` training rows, `sample` is in memory."""

    profile: Profile
    job: Job
    plan: Plan
    sample: Rows
    size: int
    valid: Rows | None = None
    """The user's own validation rows, which take the place of folds."""
    context: RowContext = field(default_factory=RowContext)

    @property
    def density(self) -> Density | None:
        """What members are told of a dense log. If `fm_ids` has the ids, no other member is given them."""
        if not self.plan.dense_ids:
            return None
        ids = () if "fm_ids" in self.plan.added_members else self.plan.dense_ids
        return Density(ids, bool(len(plain_numbers(self.profile.schema))))

    def split(self, rows: Rows, folds: int) -> tuple[list[tuple[Rows, Rows]], str]:
        """Return pairs of training and validation rows, and how they were made, in words."""
        if self.valid is not None:
            return [(rows, self.valid)], ""
        pairs, description = split_folds(rows, self.profile, folds, self.job.thresholds.latest_share)
        # In any other regime the rows are a sample, and keep the features that they have.
        if self.plan.regime == "in memory":
            pairs = [
                (train, self.context.validation_rows(valid, StoredDataset.of(train)))
                for train, valid in pairs
            ]
        return pairs, description


@dataclass(frozen=True)
class SearchResult:
    """The settings as they have been chosen so far, with the evidence."""

    settings: Settings
    trials: dict[str, Trial] = field(default_factory=dict)
    """Each member's best."""
    predictions: Predictions | None = None
    """Present once every member has been validated with these settings."""

    def with_features(self, features: FeatureSettings) -> "SearchResult":
        return replace(self, settings=replace(self.settings, features=features))

    def curves(self) -> tuple[LearningCurve, ...]:
        online = self.settings.online_members
        return tuple(
            LearningCurve(name, "epochs" if name in online else "trees", *zip(*trial.curve, strict=True))
            for name, trial in sorted(self.trials.items())
            if trial.curve and name in self.settings.members
        )


def choose_features(task: SearchTask, lag: float | None, threads: int) -> FeatureSettings:
    """Return the feature settings of the final model: the lag, the crosses and the plan's bins.

    It takes `threads` as every task of a backend does, but uses one.
    """
    features = with_crosses(task.profile, task.job, _starting_settings(task, lag), task.sample)
    return replace(features, bins=task.plan.bins)


def search_settings(task: SearchTask, lag: float | None, threads: int) -> SearchResult:
    """Tune the members on all the rows if they are in memory; otherwise on a sample, and extrapolate."""
    plan = task.plan
    settings = _starting_settings(task, lag)
    if plan.regime == "in memory":
        settings = with_further_members(_for_size(settings, task), plan)
        settings = with_shorter_tree_steps(settings, task.job, plan)
        if not plan.search_rows and plan.validation != "folds":
            return SearchResult(settings)
        result = _search_folds(task, settings, task.sample, threads)
        return result if plan.validation == "folds" else replace(result, predictions=None)
    if not plan.search_rows:
        return SearchResult(with_further_members(usual_settings(settings, task.job, plan), plan))
    sample = evenly_spaced_sample(task.sample, plan.search_rows / len(task.sample))
    result = _search_folds(task, settings, sample, threads)
    settings = for_more_rows(result.settings, task.job, task.size / len(sample))
    return SearchResult(with_further_members(settings, plan), result.trials)


def _starting_settings(task: SearchTask, lag: float | None) -> Settings:
    plan = task.plan
    job = task.job
    settings = job.settings if job.thresholds.tries_settings else for_quick_run(job.settings, job)
    return settings.changed({"features.lag": lag, "features.auto_crosses": plan.crosses, "bags": plan.bags})


def _for_size(settings: Settings, task: SearchTask) -> Settings:
    """Apply the changes that follow from the size of a log in memory alone."""
    tunings = {name: settings.kind_of(name).tuning for name in settings.members} | {"leaves": TreeTuning()}
    mean_weight = float(task.sample.weights.mean())
    changes = {name: tuning.for_size(task.size, mean_weight) for name, tuning in tunings.items()}
    return settings.changed(task.job.tunable(changes))


def _search_folds(task: SearchTask, settings: Settings, rows: Rows, threads: int) -> SearchResult:
    """Tune the batch members, and then each online member to complement the first of those."""
    pairs, description = task.split(rows, task.plan.folds)
    valid = Rows.concat([valid for _, valid in pairs])
    if not has_both_classes(valid.labels):  # a search would only learn to be sure of the one class
        task = replace(task, job=task.job.fixing({"search": False}))
    lean = settings.changed(FOR_TRIALS)
    progress.next_step_takes(0.08)
    with progress.step("Preparing validation rows"):
        folds = share_threads(lambda pair, each: _encode(task, lean, *pair, each), pairs, len(pairs), threads)
    trials: dict[str, Trial] = {}
    progress.next_step_takes(0.55 if task.plan.regime == "in memory" else 0.18)
    with progress.step("Tuning members", len(settings.members)) as advance:
        for name in settings.batch_members:
            evaluator = BatchEvaluator(folds, Scorer.of(valid, settings.metric), threads)
            trials[name] = _finished(MemberSearch(name, lean, task.job, evaluator))
            advance(1)
        partner = trials[settings.batch_members[0]].logits if trials else None
        scorer = Scorer.of(valid, settings.metric, partner)
        larger = _with_more_leaves(task, folds, scorer, threads)
        if larger:
            settings, folds = settings.changed(_MORE_LEAVES), larger

        def slowest_first(name: str) -> float:
            layout = folds[0].ensemble.inputs[name].layout
            return -settings.kind_of(name).tuning.token_cost(settings.of_member(name), layout)

        def tuned(name: str) -> Trial:
            trial = _finished(_online_search(name, task, folds, scorer))
            advance(1)
            return trial

        names = sorted(settings.online_members, key=slowest_first)
        trials |= zip(names, ordered_map(tuned, names, threads), strict=True)
    logits = {name: trial.logits for name, trial in trials.items()}
    has_live_copies = bool(task.context.new_counters) and task.plan.regime == "in memory"
    predictions = Predictions(
        logits, valid, coverage(folds[0].ensemble, pairs[0][1]), description, has_live_copies
    )
    return SearchResult(
        settings.changed({name: trial.settings for name, trial in trials.items()}), trials, predictions
    )


def _encode(task: SearchTask, settings: Settings, train: Rows, valid: Rows, threads: int) -> Fold:
    """Each fold chooses its own crosses, so that its validation rows have no say in them."""
    profile = replace(task.profile, base_rate=click_rate(train))
    settings = replace(settings, features=with_crosses(profile, task.job, settings, train))
    fold = Fold.of(fit_encoder(profile, settings, train), profile, settings, train, valid)
    return fold.with_leaves(settings, threads)


def _with_more_leaves(task: SearchTask, folds: list[Fold], scorer: Scorer, threads: int) -> list[Fold] | None:
    """Return the folds with more leaf trees, if the first learner that takes leaves is clearly better so."""
    settings = folds[0].ensemble.settings
    takers = [name for name in settings.online_members if settings.inputs_of(name).leaves]
    is_open = settings.leaves.kind == "gbdt" and all(map(task.job.is_tunable, _MORE_LEAVES))
    is_searched = task.plan.regime == "in memory" and task.plan.search_tokens
    if not (is_searched and settings.uses_leaves and takers and is_open):
        return None
    more = settings.changed(_MORE_LEAVES)
    larger = share_threads(lambda fold, each: fold.with_leaves(more, each), folds, len(folds), threads)
    with_few, with_more = ordered_map(
        lambda choice: _online_search(takers[0], task, choice, scorer).best_trial, [folds, larger], threads
    )
    return larger if with_more.beats(with_few, CLEAR_WIN) else None


def _online_search(name: str, task: SearchTask, folds: Sequence[Fold], scorer: Scorer) -> MemberSearch:
    ensemble = folds[0].ensemble
    settings = ensemble.settings
    # In a sample every id is rarer, so only a search of all the rows can tell that embeddings pay.
    density = task.density if task.plan.regime == "in memory" else None
    evaluator = FoldEvaluator(
        lambda inputs: [fold.batches(inputs) for fold in folds], scorer, settings.seed, bool(density)
    )
    fields = ensemble.inputs[name].layout.fields
    return MemberSearch(name, settings, task.job, evaluator, task.plan.search_tokens, density, fields)


def _finished(search: MemberSearch) -> Trial:
    search.kind.tuning.search(search)
    return search.best_trial

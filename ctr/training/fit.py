"""The one order of training, for any plan on any backend."""

from dataclasses import replace
from functools import cache, partial

from ctr._core import progress
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Rows
from ctr.model.ensemble import Ensemble, default_half_life
from ctr.model.model import Model
from ctr.model.plan import Plan
from ctr.model.settings import Settings
from ctr.model.summary import Summary
from ctr.training import encoding
from ctr.training.backend import Backend, Trainer
from ctr.training.context import with_context
from ctr.training.data.co_occurrence import with_co_occurrence
from ctr.training.data.counts import id_offset
from ctr.training.data.id_variances import id_variances
from ctr.training.data.loading import Loaded
from ctr.training.data.split import split_rows
from ctr.training.examples import StoppingRows
from ctr.training.job import Job
from ctr.training.schedule import EncodingSchedule
from ctr.training.stacking import (
    Predictions,
    blended,
    coverage,
    stack,
    validation_logits,
    with_refined_weights,
)
from ctr.training.tuning.folds import with_more_rounds
from ctr.training.tuning.lag import choose_lag
from ctr.training.tuning.member_selection import without_idle_members
from ctr.training.tuning.race import race
from ctr.training.tuning.search import FOR_TRIALS, SearchResult, SearchTask, choose_features, search_settings
from ctr.training.tuning.slate_gain import suggest_slates
from ctr.training.tuning.trials import Scorer

# For the progress bar. On real logs, a bag of the final trees took as long as 1 to 5 of the learners' passes.
_PASSES_OF_TREES = 3


def fit(loaded: Loaded, job: Job, plan: Plan, backend: Backend) -> Model:
    """Train a model on loaded rows, as the plan says."""
    loaded, job = with_co_occurrence(loaded, job, plan)
    loaded, job, context = with_context(loaded, job)
    split = split_rows(loaded, plan)
    validation_rows = cache(lambda: context.validation_rows(split.validation_rows(), split.train))
    given = None if loaded.valid is None else validation_rows()
    task = SearchTask(loaded.profile, job, plan, split.train.sample, split.train.size, given, context)

    # Choose the features and the members' settings on rows in memory. A cluster counts ids meanwhile.
    lag = backend.start("Choosing the lag", partial(choose_lag, task))()
    wait_for_search = backend.start("Tuning members", partial(search_settings, task, lag))
    features = backend.start("Choosing crosses", partial(choose_features, task, lag))()
    early_labels, later_labels = split.arriving
    schedule = EncodingSchedule(split.train, loaded.profile, lag, job.settings.seed, arriving=early_labels)
    trainer = backend.count_ids(schedule, replace(job.settings, features=features), split.growth)
    chosen = without_idle_members(wait_for_search().with_features(features), task)
    trainer.make_tables(chosen.settings)

    # As after folds, training starts afresh on all the rows once a race has scored those that it held out.
    if plan.regime == "race":
        chosen = race(trainer, schedule, chosen, task, validation_rows())
    if plan.refits:
        chosen = _fit_trees_and_validate(trainer, chosen, task, validation_rows(), split.description)
        schedule = replace(schedule, log=loaded.data, arriving=None)
        trainer = backend.count_ids(schedule, chosen.settings, growth=1)
        trainer.make_tables(chosen.settings)

    # Fit the online members, and then the others to complement them. Any held-out rows are learned last.
    _fit_online_members(trainer, schedule, chosen.settings)
    if chosen.predictions or plan.validation == "none":
        progress.next_step_takes(0.95)
        trainer.set_members(chosen.settings, fitted=trainer.fit_batch_members(chosen.settings))
    else:
        chosen = _fit_trees_and_validate(trainer, chosen, task, validation_rows(), split.description)
        if split.held_out:
            rest = replace(schedule, log=split.held_out, follows=True, arriving=later_labels)
            trainer.learn(rest, chosen.settings.online_members, "Learning the validation rows")
    return _finish(trainer.read("Stacking", lambda ensemble: ensemble), chosen, loaded, plan)


def _fit_online_members(trainer: Trainer, schedule: EncodingSchedule, settings: Settings) -> None:
    """Make every pass of untrained online members. There is at least one, which fills the encoder."""
    epochs = {name: settings.of_member(name).epochs for name in settings.online_members}
    passes = max(epochs.values(), default=1)
    trainer.set_members(settings, untrained=settings.online_members)
    later_work = _PASSES_OF_TREES * settings.bags * len(settings.batch_members)
    for epoch in range(1, passes + 1):
        progress.next_step_takes(1 / (passes - epoch + 1 + later_work))
        due = tuple(name for name in epochs if epochs[name] >= epoch)
        trainer.learn(schedule, due, f"Learning, pass {epoch} of {passes}", will_repeat=passes > 1)


def _fit_trees_and_validate(
    trainer: Trainer, chosen: SearchResult, task: SearchTask, rows: Rows, description: str
) -> SearchResult:
    """Fit the batch members, which stop when they no longer help the online ones. Score all on `rows`.

    The members that get no weight in the stack are then left out.
    """
    settings = chosen.settings
    step = "Scoring validation rows"
    is_trial = task.plan.refits
    if is_trial:
        logits = {name: chosen.trials[name].logits for name in settings.online_members}
    else:
        logits = trainer.read(step, partial(validation_logits, rows=rows, members=settings.online_members))
    scorer = Scorer.of(rows, settings.metric, partner=blended(logits, rows, task.profile.base_logit))
    stopping = tuple(name for name in settings.batch_members if task.job.stops_early(name, settings))
    progress.next_step_takes(0.15 if is_trial else 0.9)
    fitted = trainer.fit_batch_members(
        settings.changed(FOR_TRIALS) if is_trial else settings, StoppingRows(stopping, rows, scorer)
    )
    settings = settings.changed({name: member.settings for name, member in fitted.items()})
    trainer.set_members(settings, fitted=fitted)
    logits |= trainer.read(step, partial(validation_logits, rows=rows, members=settings.batch_members))
    unseen = trainer.read(step, partial(coverage, rows=rows))
    predictions = Predictions(logits, rows, unseen, description, bool(task.context.new_counters))
    if is_trial:
        settings = settings.changed({name: with_more_rounds(settings.of_member(name)) for name in stopping})
    chosen = without_idle_members(SearchResult(settings, chosen.trials, predictions), task)
    trainer.set_members(chosen.settings)
    return chosen


def _finish(ensemble: Ensemble, chosen: SearchResult, loaded: Loaded, plan: Plan) -> Model:
    """Fit the stacker and write the summary. The settings and fingerprint become what loading gives."""
    statistics = loaded.statistics
    half_life = chosen.settings.half_life or default_half_life(statistics.rows)
    # The model's spec must serve to train on a later log, which was taken at another time.
    settings = Settings().changed(chosen.settings.to_dict() | {"half_life": half_life, "as_of": None})
    ensemble.settings = settings
    ensemble.encoder.activity = loaded.activity
    ensemble.encoder = encoding.without_rare(encoding.trimmed(ensemble.encoder, settings))
    ensemble.weight_unit = statistics.weight_unit
    ensemble.positions = loaded.positions
    summary = Summary(
        statistics.rows,
        round(statistics.click_weight) if statistics.are_counts else statistics.positives,
        validation="too few rows",
        copies=loaded.copies,
        impressions=round(statistics.weight) if statistics.are_counts else 0,
        curves=chosen.curves(),
        plan=plan,
        request=loaded.schema.request,
        is_half_life_given=chosen.settings.half_life is not None,
        conversions=loaded.conversions,
    )
    if predictions := chosen.predictions:
        base_logit = ensemble.encoder.base_logit
        if loaded.age_weights and predictions.rows.label_time is not None:
            predictions = with_refined_weights(predictions, settings, base_logit, loaded.age_weights)
        ensemble.stacker, summary = stack(predictions, settings, base_logit, summary, loaded.curves)
        suggest_slates(loaded.schema, predictions, ensemble.stacker, settings)
    ensemble.offset = id_offset(ensemble, *loaded.id_rows) if loaded.id_rows else loaded.offset
    ensemble.curves = loaded.curves  # only now, since `id_rows` have had them taken out
    ensemble.id_variances = id_variances(loaded.data.sample)
    fingerprint = Fingerprint.from_state(statistics.fingerprint.state())
    delay = loaded.age_weights.delay if loaded.age_weights else None
    return Model(loaded.schema, [ensemble], summary, fingerprint=fingerprint, delay=delay)

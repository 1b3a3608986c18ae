"""The one order of training, for any dataset on any backend."""

from dataclasses import dataclass, replace

from ctr.dataset.base import Dataset
from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Array, Rows
from ctr.members import Member
from ctr.members.search_space import Density
from ctr.model.ensemble import Ensemble, default_half_life, untrained
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.model.summary import LearningCurve, Summary
from ctr.training import encoding, race
from ctr.training.backend import Backend, Handle
from ctr.training.density import density_of
from ctr.training.examples import Examples, fit_batch_members, grow_leaves
from ctr.training.lag import with_lag
from ctr.training.lineup import with_likely_members, without_idle_members
from ctr.training.loading import Loaded
from ctr.training.profile import Profile
from ctr.training.rehearsal import Rehearsal
from ctr.training.scoring import Scorer, Trial
from ctr.training.search import search, stopping_early
from ctr.training.split import Split, split
from ctr.training.validation import Predictions, blended, coverage, stack, validation_logits


@dataclass(frozen=True)
class _Prepared:
    """All that comes before the members."""

    spec: Spec
    ensemble: Handle
    """An encoder and leaves."""
    examples: Handle
    rehearsal: Rehearsal
    density: Density | None
    predictions: Predictions | None
    """Those of the search, if it had all the rows."""
    trials: dict[str, Trial]


def fit(loaded: Loaded, asked: Spec, backend: Backend, given: Rows | None = None) -> Model:
    """`asked` has been through `as_spec`. `given` are the user's own validation rows."""
    profile = Profile.of(loaded.schema, loaded.data.sample, loaded.base_rate, asked.features.crosses)
    chosen = split(loaded.data, profile, given, asked)
    prepared = _prepare(chosen, given, profile, asked, backend)
    spec, ensemble, predictions = prepared.spec, prepared.ensemble, prepared.predictions

    trials = prepared.trials
    # The online members, or after a race only their settings; then the others, to complement them.
    is_raced, scorer, logits = race.pays(chosen.train, prepared.density, asked), None, dict[str, Array]()
    if is_raced and chosen.scored:
        passes = backend.passes(prepared.rehearsal, is_repeated=True)
        racing = race.Race(backend, passes, ensemble, spec, asked, chosen.scored())
        winners = racing.run(prepared.density, chosen.train.size)
        spec, trials = (
            spec.with_settings({name: own.settings for name, own in winners.items()}),
            trials | winners,
        )
        ensemble, logits = racing.ensemble, {name: own.logits for name, own in winners.items()}
        del racing, passes
    else:
        ensemble = _fit_online_members(ensemble, spec, prepared.rehearsal, backend)
    if chosen.scored:
        valid = chosen.scored()
        shared = backend.share(valid)
        logits = logits or _logits(ensemble, shared, spec.online_members, backend)
        scorer = Scorer.of(valid, spec.metric, blended(logits, valid, profile.base_logit))
    fitting = backend.call_threaded(fit_batch_members, spec, prepared.examples, stopping_early(asked), scorer)
    batch_members = backend.result(fitting, "Growing trees")
    spec = spec.with_settings({name: member.settings for name, member in batch_members.items()})
    del prepared
    if chosen.scored:
        ensemble = backend.call(_with_members, ensemble, spec, batch_members)
        logits |= _logits(ensemble, shared, spec.batch_members, backend)
        unseen = backend.result(backend.call(coverage, ensemble, shared), "Scoring validation rows")
        predictions = Predictions(logits, valid, unseen, chosen.description)
        spec = without_idle_members(spec, asked, predictions, profile.base_logit)

    # The validation rows are learned last; after a race, the winners learn all the rows from the start.
    ensemble = backend.call(_with_members, ensemble, spec, batch_members)
    if chosen.held_out:
        rest = _rehearsal(chosen.held_out, profile, spec, resumes=True)
        learners = () if is_raced else spec.online_members
        ensemble = backend.passes(rest, is_repeated=False)(ensemble, learners, "Learning the validation rows")
    if is_raced:
        ensemble = _fit_online_members(ensemble, spec, _rehearsal(loaded.data, profile, spec), backend)
        ensemble = backend.call(_with_members, ensemble, spec, batch_members)
    return _finish(backend.result(ensemble, "Stacking"), predictions, trials, loaded)


def _prepare(
    chosen: Split,
    given: Rows | None,
    profile: Profile,
    asked: Spec,
    backend: Backend,
) -> _Prepared:
    """The search is scored on the `given` rows if there are any. On a cluster, ids are counted meanwhile."""
    if chosen.scored and chosen.train.in_memory:
        given = chosen.scored()
    train, sample, given = chosen.train, backend.share(chosen.train.sample), backend.share(given)
    density = density_of(profile.schema, train.sample, train.size) if asked.search else None
    growth = 1 + chosen.held_out.size / train.size if chosen.held_out else 1.0
    spec = backend.result(backend.call_threaded(with_lag, profile, asked, sample, given), "Choosing the lag")
    searching = backend.call_threaded(search, profile, spec, sample, train.size, given, density)
    spec = backend.result(backend.call(encoding.with_crosses, profile, spec, sample), "Choosing crosses")
    spec = spec if train.in_memory else encoding.with_more_bins(spec, train.size)
    rehearsal = _rehearsal(train, profile, spec)

    # An estimate of the ids from a file's first rows runs high, and its rarest may as well go.
    planned = train.size if train.rereadable else train.size // 2
    encoder = backend.call(encoding.plan_encoder, profile, spec, sample, planned, growth)
    if train.rereadable:
        encoder = backend.modify(encoding.settled, backend.count(encoder, train), profile)
    examples = None
    if spec.uses_matrix:
        valid = backend.share(chosen.scored() if chosen.scored else None)
        if train.in_memory:
            examples = backend.call(Examples.of_all, encoder, sample, profile, spec, valid)
        else:
            examples = backend.draw_examples(encoder, rehearsal, spec, valid)

    searched = backend.result(searching, "Tuning members")
    spec = replace(searched.spec, features=spec.features)
    if not train.in_memory:
        spec, density = with_likely_members(spec, density, train.size)
    elif searched.predictions and not chosen.scored:
        spec = without_idle_members(spec, asked, searched.predictions, profile.base_logit)
    if train.rereadable:
        encoder = backend.modify(encoding.assign_slots, encoder, profile, spec, growth)
    else:
        encoder = backend.modify(encoding.open_slots, encoder, spec)
    ensemble = backend.call(Ensemble, spec, encoder, backend.call_threaded(grow_leaves, spec, examples))
    return _Prepared(spec, ensemble, examples, rehearsal, density, searched.predictions, searched.trials)


def _rehearsal(rows: Dataset, profile: Profile, spec: Spec, resumes: bool = False) -> Rehearsal:
    return Rehearsal.of(rows, profile, spec.features.lag, spec.seed, resumes)


def _fit_online_members(ensemble: Handle, spec: Spec, rehearsal: Rehearsal, backend: Backend) -> Handle:
    """New members, after their passes. There is at least one pass, which fills the encoder."""
    epochs = {name: spec.settings_of(name).epochs for name in spec.online_members}
    most = max(epochs.values(), default=1)
    ensemble, passes = backend.call(untrained, ensemble, spec), backend.passes(rehearsal, most > 1)
    for epoch in range(1, most + 1):
        due = tuple(name for name, own in epochs.items() if own >= epoch)
        ensemble = passes(ensemble, due, f"Learning, pass {epoch} of {most}")
    return ensemble


def _logits(ensemble: Handle, valid: Handle, members: tuple[str, ...], backend: Backend) -> dict[str, Array]:
    return backend.result(
        backend.call(validation_logits, ensemble, valid, members), "Scoring validation rows"
    )


def _with_members(ensemble: Ensemble, spec: Spec, members: dict[str, Member]) -> Ensemble:
    """An ensemble of `spec`, with those of its members that the two have between them."""
    whole, known = untrained(ensemble, spec, ()), ensemble.members | members
    whole.leaves = whole.leaves if spec.uses_leaves else None
    whole.members = {name: known[name] for name in spec.members if name in known}
    return whole


def _finish(
    ensemble: Ensemble, predictions: Predictions | None, trials: dict[str, Trial], loaded: Loaded
) -> Model:
    """Fit the stacker, and write the summary."""
    statistics, spec = loaded.statistics, ensemble.settings
    ensemble.encoder = encoding.without_rare(encoding.trimmed(ensemble.encoder, spec))
    ensemble.weight_unit, ensemble.positions = statistics.weight_unit, loaded.positions
    half_life = spec.half_life or default_half_life(statistics.rows)
    ensemble.settings = spec.resolved({"half_life": half_life}).final()
    summary = Summary(statistics.rows, statistics.positives, validation="too few rows", copies=loaded.copies)
    if statistics.are_counts:
        summary = replace(
            summary, positives=round(statistics.click_weight), impressions=round(statistics.weight)
        )
    if predictions:
        ensemble.stacker, summary = stack(predictions, spec, ensemble.encoder.base_logit, summary)
    curves = (
        LearningCurve(
            name,
            "epochs" if name in spec.online_members else "trees",
            *map(tuple, zip(*trial.curve, strict=True)),
        )
        for name, trial in sorted(trials.items())
        if trial.curve and name in spec.members
    )
    summary = replace(summary, curves=tuple(curves))
    fingerprint = Fingerprint.from_state(statistics.fingerprint.state())  # as it will be loaded
    return Model(loaded.schema, [ensemble], summary, fingerprint=fingerprint)

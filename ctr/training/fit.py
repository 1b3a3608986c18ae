"""The one order of training, for any dataset on any backend."""

import copy
from dataclasses import replace

from ctr.dataset.fingerprint import Fingerprint
from ctr.dataset.rows import Rows
from ctr.features import Encoder
from ctr.members import Member
from ctr.members.trees import Forest
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.model.summary import Summary
from ctr.training import encoding
from ctr.training.backend import Backend, Handle
from ctr.training.examples import Examples, fit_batch_members, grow_leaves
from ctr.training.lag import with_lag
from ctr.training.loading import Loaded
from ctr.training.profile import Profile
from ctr.training.rehearsal import Rehearsal
from ctr.training.search import search, stopping_early
from ctr.training.split import Split, split
from ctr.training.validation import Predictions, predict_validation, stack

_LEAST_HALF_LIFE = 1_000_000


def fit(loaded: Loaded, spec: Spec, backend: Backend, given: Rows | None = None) -> Model:
    """`spec` has been through `as_spec`. `given` are the user's own validation rows."""
    profile = Profile.of(loaded.schema, loaded.data.sample, loaded.base_rate, spec.features.crosses)
    chosen = split(loaded.data, profile, given)
    # Rows that are read once show which are the last only at their end.
    valid = chosen.scored() if chosen.scored and chosen.train.rereadable else None
    ensemble, spec, predictions = _fit_ensemble(chosen, given, valid, profile, spec, backend)
    if chosen.scored:
        scoring = backend.call(
            predict_validation, ensemble, backend.share(chosen.scored()), chosen.description
        )
        predictions = backend.result(scoring, "Scoring validation rows")
    if chosen.held_out:
        rest = Rehearsal.of(chosen.held_out, profile, spec.features.lag, spec.seed, resumes=True)
        ensemble = backend.fit_epochs(ensemble, rest)
    return _finish(backend.result(ensemble, "Stacking"), predictions, loaded)


def _fit_ensemble(
    chosen: Split, given: Rows | None, valid: Rows | None, profile: Profile, spec: Spec, backend: Backend
) -> tuple[Handle, Spec, Predictions | None]:
    """An ensemble of the training rows with no stacker, its spec, and its search's predictions, if any.

    The search is scored on the `given` rows if there are any, and trees stop early on `valid`.
    On a cluster, the search runs while ids are counted, and the trees grow while the learners learn.
    """
    train, sample, given = chosen.train, backend.share(chosen.train.sample), backend.share(given)
    growth = 1 + chosen.held_out.size / train.size if chosen.held_out else 1.0
    stopping = stopping_early(spec)
    spec = backend.result(backend.call_threaded(with_lag, profile, spec, sample, given), "Choosing the lag")
    searching = backend.call_threaded(search, profile, spec, sample, train.size, given)
    spec = backend.result(backend.call(encoding.with_crosses, profile, spec, sample), "Choosing crosses")
    rehearsal = Rehearsal.of(train, profile, spec.features.lag, spec.seed)

    # An estimate of the ids from a file's first rows runs high, and its rarest may as well go.
    planned = train.size if train.rereadable else train.size // 2
    encoder = backend.call(encoding.plan_encoder, profile, spec, sample, planned, growth)
    if train.rereadable:
        encoder = backend.modify(encoding.settled, backend.count(encoder, train), profile)
    examples = None
    if spec.uses_matrix and train.in_memory:
        examples = backend.call(Examples.of_all, encoder, sample, profile, spec, backend.share(valid))
    elif spec.uses_matrix:
        examples = backend.draw_examples(encoder, rehearsal, spec, backend.share(valid))

    searched = backend.result(searching, "Tuning members")
    spec = replace(searched.spec, features=spec.features)
    if train.rereadable:
        encoder = backend.modify(encoding.assign_slots, encoder, profile, spec, growth)
    else:
        encoder = backend.modify(encoding.open_slots, encoder, spec)
    leaves = backend.call_threaded(grow_leaves, spec, examples)
    batch_members = backend.call_threaded(fit_batch_members, spec, examples, stopping)
    del examples
    ensemble = backend.fit_epochs(backend.call(_untrained, spec, encoder, leaves), rehearsal)
    return backend.call(_with_members, ensemble, batch_members), spec, searched.predictions


def _untrained(spec: Spec, encoder: Encoder, leaves: Forest | None) -> Ensemble:
    ensemble = Ensemble(spec, encoder, leaves)
    ensemble.members = {name: ensemble.new_member(name) for name in spec.online_members}
    return ensemble


def _with_members(ensemble: Ensemble, members: dict[str, Member]) -> Ensemble:
    whole = copy.copy(ensemble)
    whole.members = ensemble.members | members
    whole.spec = ensemble.spec.with_settings({name: member.settings for name, member in members.items()})
    return whole


def _finish(ensemble: Ensemble, predictions: Predictions | None, loaded: Loaded) -> Model:
    """Fit the stacker, and write the summary."""
    statistics, spec = loaded.statistics, ensemble.spec
    encoding.without_rare(ensemble.encoder)
    ensemble.weight_unit = statistics.weight_unit
    half_life = spec.half_life or max(statistics.rows, _LEAST_HALF_LIFE)
    ensemble.spec = spec.resolved({"half_life": half_life}).final()
    summary = Summary(statistics.rows, statistics.positives, validation="too few rows", copies=loaded.copies)
    if predictions:
        ensemble.stacker, summary = stack(predictions, spec, ensemble.encoder.base_logit, summary)
    fingerprint = Fingerprint.from_state(statistics.fingerprint.state())  # as it will be loaded
    return Model(loaded.schema, [ensemble], summary, fingerprint=fingerprint)

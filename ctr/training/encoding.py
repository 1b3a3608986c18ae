"""Fits the encoder: chooses crosses, sizes the vocabularies to the budget, and gives ids slots."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.dataset.stored import StoredDataset
from ctr.errors import SettingError
from ctr.features import Context, Encoder, FeatureSettings
from ctr.features.bins import fit_edges
from ctr.features.columns import column_names
from ctr.features.cross_search import choose_crosses
from ctr.features.crosses import Crosses, column_codes, plain_numbers
from ctr.features.encoder import unused_positions, with_columns_emptied
from ctr.features.vocabulary import LOAD_FACTOR, Vocabulary
from ctr.members.ftrl import FTRL
from ctr.members.inputs import MemberInputs, TokenRules
from ctr.model.settings import Settings
from ctr.training.data.profile import Profile
from ctr.training.job import Job
from ctr.training.schedule import count_ids

# Shares of the memory budget. The rest is for parsed rows, the samples and chunks in flight.
VOCABULARY_SHARE = 0.3
LEARNER_SHARE = 0.25
_LARGE_VOCABULARY = 1 << 21
_SCREENED_LOAD_FACTOR = 0.6  # of a table that holds only ids with slots, once every slot is taken
# Room for a stream to learn new ids, even after training on a few rows.
_SPARE_ENTRIES = 1 << 16
_SPARE_SLOT_BYTES = 2 << 20
_MOST_SPARE_SLOTS = 1 << 14
_LEAST_SLOTS = 1024
# In a causal log, an id is singled out in advance only if it is so common that a few labels cannot be why.
_LEAST_CAUSAL_COUNT = 20


def with_crosses(profile: Profile, job: Job, settings: Settings, rows: Rows) -> FeatureSettings:
    """Return the feature settings, with the crosses that help most on these rows added to the user's."""
    features = settings.features
    is_wanted = job.settings.search or "features.auto_crosses" in job.overrides
    if not (features.auto_crosses and settings.uses_crosses and is_wanted):
        return replace(features, auto_crosses=0)
    # Crosses are chosen to explain what a linear model leaves over.
    logits = linear_logits(profile, settings, rows, counts_first=True)
    schema = profile.schema
    names = column_names(schema)
    usable = with_columns_emptied(rows, *unused_positions(schema, profile.unused))
    codes = column_codes(usable, fit_edges(usable.numbers, features.bins), plain_numbers(schema))
    codes[:, [name == schema.group for name in names]] = MISSING_KEY
    chosen = choose_crosses(codes, rows.labels, rows.weights, logits, features.auto_crosses)
    crosses = [tuple(names[column] for column in cross) for cross in chosen]
    added = [cross for cross in crosses if set(cross) not in map(set, features.crosses)]
    return replace(features, crosses=(*features.crosses, *added), auto_crosses=0)


def linear_logits(profile: Profile, settings: Settings, rows: Rows, counts_first: bool) -> Array:
    """Return the logit that a linear model gives each row, just before it learns that row.

    With `counts_first`, an id that recurs has its own weight from its first row on. Otherwise it earns one.
    """
    encoder, inputs, learner = linear_model(profile, settings, rows, counts_first)
    encoded = encoder.transform(rows, counted=True) if counts_first else encoder.transform_then_update(rows)
    return learner.learn(inputs.batch(encoded))


def linear_model(
    profile: Profile, settings: Settings, rows: Rows, counts_first: bool
) -> tuple[Encoder, MemberInputs, FTRL]:
    """Return the parts of an untrained linear model for these rows. `counts_first` is as above."""
    linear = Settings(members=("ftrl",), memory=settings.memory, features=settings.features)
    linear = linear.changed({"ftrl.inputs": "raw"})
    if counts_first:
        unordered = replace(profile, timed=False, schema=replace(profile.schema, group=None))
        encoder = fit_encoder(unordered, linear, rows)
    else:
        encoder = empty_encoder(profile, linear, rows, len(rows))
        open_slots(encoder, linear)
    inputs = MemberInputs(linear.inputs_of("ftrl"), encoder, linear.leaves, TokenRules())
    return encoder, inputs, FTRL(linear.of_member("ftrl"), inputs.layout)


def fit_encoder(profile: Profile, settings: Settings, rows: Rows) -> Encoder:
    """Return an encoder that has counted these rows and given their ids slots: all of the steps below."""
    encoder = count_ids(empty_encoder(profile, settings, rows, len(rows)), StoredDataset.of(rows))
    settle(encoder, profile)
    assign_slots(encoder, profile, settings)
    return encoder


def empty_encoder(
    profile: Profile, settings: Settings, sample: Rows, size: int, growth: float = 1
) -> Encoder:
    """Return an encoder with room for the ids of `size` rows like `sample`, times `growth`."""
    features = settings.features
    has_sums = settings.uses_matrix
    context = Context(profile.schema, features, has_sums, profile.base_rate, id_tables=profile.id_tables)
    encoder = Encoder.fit(context, sample, size, profile.unused)
    # The usual load leaves room for the default headroom; more than that enlarges the vocabularies too.
    roominess = max((1 + features.headroom) / (1 + FeatureSettings.headroom), 1)
    wanted = [
        (block.expected_ids * growth / LOAD_FACTOR + _SPARE_ENTRIES / max(len(block.id_columns), 1))
        * roominess
        for block in encoder.id_blocks
    ]
    entries = VOCABULARY_SHARE * settings.memory_bytes / Vocabulary.entry_bytes(has_sums)
    cap = fair_cap(np.concatenate([[], *wanted]), entries)
    for block, sizes in zip(encoder.id_blocks, wanted, strict=True):
        block.vocabulary = Vocabulary.empty(np.minimum(sizes, cap), has_sums, features.min_count)
    return encoder


def settle(encoder: Encoder, profile: Profile) -> None:
    """Once the ids are counted, fix the features that depend on which of them are common."""
    min_count = encoder.context.settings.min_count
    encoder.settle(max(min_count, _LEAST_CAUSAL_COUNT) if profile.causal else min_count)


def assign_slots(encoder: Encoder, profile: Profile, settings: Settings, growth: float = 1) -> None:
    """Give slots to the counted ids that are frequent enough, or to as many of the commonest as fit.

    There are spare slots for `growth` times as many ids, and for the headroom beyond that.
    """
    frequent = [block.vocabulary.count_frequent() for block in encoder.id_blocks]
    affordable = _affordable_slots(encoder, settings, frequent, growth)
    for block, (used, slots) in zip(encoder.id_blocks, affordable, strict=True):
        block.vocabulary.assign_slots(used, slots)
    if not profile.causal:
        without_rare(encoder)


def open_slots(encoder: Encoder, settings: Settings) -> None:
    """Give an encoder that has counted nothing slots for ids to earn. Most ids of a log come only once."""
    expected = [int(len(block.vocabulary.entries) * LOAD_FACTOR / 2) for block in encoder.id_blocks]
    affordable = _affordable_slots(encoder, settings, expected, 1)
    for block, (_, slots) in zip(encoder.id_blocks, affordable, strict=True):
        vocabulary = block.vocabulary
        if _needs_no_rare_ids(vocabulary) and vocabulary.min_count > 1:
            sizes = np.diff(vocabulary.starts)
            sizes = np.minimum(sizes, fair_cap(sizes, slots / _SCREENED_LOAD_FACTOR))
            block.vocabulary = Vocabulary.empty(sizes, False, vocabulary.min_count)
            block.vocabulary.screen(True)
        block.vocabulary.assign_slots(0, slots)


def without_rare(encoder: Encoder) -> Encoder:
    """Shrink each vocabulary that needs no rare ids, unless it has kept them out all along."""
    for block in encoder.id_blocks:
        vocabulary = block.vocabulary
        if len(vocabulary.sightings):
            vocabulary.screen(False)
        elif _needs_no_rare_ids(vocabulary):
            block.vocabulary = vocabulary.without_rare(_SPARE_ENTRIES + int(vocabulary.free[0] / LOAD_FACTOR))
    return encoder


def _needs_no_rare_ids(vocabulary: Vocabulary) -> bool:
    """With no target encoding, ids with no slot serve nothing, and in a large table they cost much."""
    return not vocabulary.has_sums and len(vocabulary.entries) > _LARGE_VOCABULARY


def trimmed(encoder: Encoder, settings: Settings) -> Encoder:
    """Return the encoder without the matrix or the crosses, if the members that took them were left out."""
    context = encoder.context
    if (context.has_matrix, context.settings) == (settings.uses_matrix, settings.features):
        return encoder
    for block in () if settings.uses_matrix else encoder.id_blocks:
        block.vocabulary = block.vocabulary.without_sums()
    state = encoder.state()
    if not settings.uses_crosses:
        state = {name: state[name] for name in state if not name.startswith(f"blocks/{Crosses.name}/")}
    return Encoder.from_state(context.schema, settings.features, settings.uses_matrix, state)


def _affordable_slots(
    encoder: Encoder, settings: Settings, wanted: list[int], growth: float
) -> list[tuple[int, int]]:
    """For each block of ids, return how many of its `wanted` ids can have slots, and its slots in all."""
    costs, fixed_bytes = _slot_costs(encoder, settings)
    cost = np.maximum([costs[block.name] for block in encoder.id_blocks], 1)
    budget = LEARNER_SHARE * settings.memory_bytes
    slots_per_id = growth * (1 + settings.features.headroom)
    has_ids = np.array([bool(block.id_columns) for block in encoder.id_blocks], int)
    ids = has_ids * wanted
    spare = has_ids * np.minimum(_SPARE_SLOT_BYTES // cost, _MOST_SPARE_SLOTS)
    least = fixed_bytes + (np.minimum(ids, _LEAST_SLOTS) * slots_per_id + spare) @ cost
    if least > budget:
        raise SettingError(
            f"the learners' tables need at least {least / 2**20:,.0f} MB, and get {LEARNER_SHARE:.0%} of "
            f"`memory` {settings.memory}; raise it, or lower the members' factors or features.headroom"
        )
    cap = fair_cap(ids * slots_per_id * cost, budget - fixed_bytes - spare @ cost)
    used = np.minimum(ids, cap / slots_per_id / cost).astype(int)
    return list(zip(used.tolist(), (used * slots_per_id + spare).astype(int).tolist(), strict=True))


def fair_cap(requests: Array, budget: float) -> float:
    """Return the largest cap at which the capped `requests` fit in `budget`; infinite if they all fit."""
    for met, request in enumerate(np.sort(requests)):
        if request * (len(requests) - met) > budget:
            return budget / (len(requests) - met)
        budget -= request
    return np.inf


def _slot_costs(encoder: Encoder, settings: Settings) -> tuple[dict[str, int], int]:
    """Return the bytes that a slot of each block costs over all members, and those of the slots so far."""
    costs = dict.fromkeys(encoder.blocks, 0)
    fixed_bytes = 0
    for name in settings.online_members:
        # Whether a learner takes leaves may be tunable, and must not change which ids have slots.
        taken = replace(settings.inputs_of(name), leaves=True)
        inputs = MemberInputs(taken, encoder, settings.leaves, TokenRules())
        cost = settings.kind_of(name).slot_bytes(settings.of_member(name), inputs.layout)
        fixed_bytes += cost * inputs.layout.slots
        for block in inputs.placements.keys() & costs.keys():
            costs[block] += cost
    return costs, fixed_bytes

"""Fits the encoder: chooses crosses, sizes the vocabularies to the budget, and gives ids slots."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.dataset.stored import StoredDataset
from ctr.errors import SettingError
from ctr.features import Context, Encoder
from ctr.features.bins import fit_edges
from ctr.features.columns import column_names
from ctr.features.cross_search import choose_crosses
from ctr.features.crosses import Crosses, column_codes, plain_numbers
from ctr.features.vocabulary import LOAD, Vocabulary
from ctr.members.ftrl import FTRL
from ctr.members.inputs import MemberInputs, TokenRules
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.training.profile import Profile
from ctr.training.rehearsal import count

# Shares of the memory budget. The rest is for parsed rows, the samples and chunks in flight.
VOCABULARY_SHARE, LEARNER_SHARE = 0.3, 0.25
_LARGE_VOCABULARY = 1 << 21
# Room for a stream to learn new ids, even after training on a few rows.
_SPARE_ENTRIES = 1 << 16
_SPARE_SLOT_BYTES, _MOST_SPARE_SLOTS = 2 << 20, 1 << 14
_LEAST_SLOTS = 1024
_ROWS_OF_USUAL_BINS, _MOST_BINS = 40_000, 64
# In a causal log, an id is singled out in advance only if it is so common that a few labels cannot be why.
_LEAST_CAUSAL_COUNT = 20


def with_crosses(profile: Profile, spec: Spec, rows: Rows) -> Spec:
    """The spec with the automatic crosses added to those that the user has named."""
    features, schema = spec.features, profile.schema
    if features.auto_crosses and spec.uses_crosses and (spec.search or spec.is_set("features.auto_crosses")):
        linear = Spec(members=(FTRL.defaults.kind,), memory=spec.memory, features=features)
        linear = linear.resolved({FTRL.defaults.kind: {"inputs": "raw"}})
        shuffled = replace(profile, timed=False, schema=replace(schema, group=None))
        probe = Ensemble(linear, fit_encoder(shuffled, linear, rows), None)
        ((name, inputs),) = probe.inputs.items()
        logits = probe.new_member(name).learn(inputs.batch(probe.encoder.transform(rows, counted=True)))
        names, usable = column_names(schema), probe.encoder.usable(rows)
        codes = column_codes(usable, fit_edges(usable.numbers, features.bins), plain_numbers(schema))
        codes[:, [name == schema.group for name in names]] = MISSING_KEY
        found = choose_crosses(codes, rows.labels, rows.weights, logits, features.auto_crosses)
        named = [set(cross) for cross in features.crosses]
        added = (tuple(names[at] for at in cross) for cross in found)
        features = replace(features, crosses=(*features.crosses, *(c for c in added if set(c) not in named)))
    return replace(spec, features=replace(features, auto_crosses=0))


def with_more_bins(spec: Spec, rows: int) -> Spec:
    """For a large log. As in any histogram, the best number of bins grows as the cube root of the rows."""
    bins = min(round(spec.features.bins * max(rows / _ROWS_OF_USUAL_BINS, 1) ** (1 / 3)), _MOST_BINS)
    return spec.resolved({"features.bins": bins}) if spec.is_tunable("features.bins") else spec


def fit_encoder(profile: Profile, spec: Spec, rows: Rows) -> Encoder:
    """All the steps below, for rows that are in memory."""
    encoder = count(plan_encoder(profile, spec, rows, len(rows)), StoredDataset.of(rows))
    return assign_slots(settled(encoder, profile), profile, spec)


def plan_encoder(profile: Profile, spec: Spec, sample: Rows, size: int, growth: float = 1) -> Encoder:
    """An encoder with empty vocabularies for `size` rows like `sample`, and `growth` times their ids."""
    context = Context(profile.schema, spec.features, spec.uses_matrix, profile.base_rate)
    encoder = Encoder.fit(context, sample, size, profile.unused)
    # The usual load leaves room for the default headroom; more than that enlarges the vocabularies too.
    roominess = max((1 + spec.features.headroom) / 1.25, 1)
    wanted = [
        (block.expected_ids * growth / LOAD + _SPARE_ENTRIES / max(len(block.id_columns), 1)) * roominess
        for block in encoder.id_blocks
    ]
    entries = VOCABULARY_SHARE * spec.memory_bytes / Vocabulary.entry_bytes(spec.uses_matrix)
    cap = _fair_cap(np.concatenate([[], *wanted]), entries)
    for block, sizes in zip(encoder.id_blocks, wanted, strict=True):
        block.vocabulary = Vocabulary.empty(np.minimum(sizes, cap), spec.uses_matrix, spec.features.min_count)
    return encoder


def settled(encoder: Encoder, profile: Profile) -> Encoder:
    """A counted encoder, with the features fixed that depend on which ids are common."""
    min_count = encoder.context.settings.min_count
    encoder.settle(max(min_count, _LEAST_CAUSAL_COUNT) if profile.causal else min_count)
    return encoder


def assign_slots(encoder: Encoder, profile: Profile, spec: Spec, growth: float = 1) -> Encoder:
    """A counted encoder, with slots for the ids that are frequent enough, or for the commonest of them.

    There are spare slots for `growth` times as many ids, and for the spec's headroom beyond that.
    """
    frequent = [block.vocabulary.frequent() for block in encoder.id_blocks]
    for block, (used, slots) in zip(
        encoder.id_blocks, _affordable(encoder, spec, frequent, growth), strict=True
    ):
        block.vocabulary.assign_slots(used, slots)
    return encoder if profile.causal else without_rare(encoder)


def open_slots(encoder: Encoder, spec: Spec) -> Encoder:
    """An encoder that has counted nothing, with slots for ids to earn. Most ids of a log come only once."""
    expected = [int(len(block.vocabulary.entries) * LOAD / 2) for block in encoder.id_blocks]
    for block, (_, slots) in zip(encoder.id_blocks, _affordable(encoder, spec, expected, 1), strict=True):
        block.vocabulary.assign_slots(0, slots)
    return encoder


def without_rare(encoder: Encoder) -> Encoder:
    """Shrink each large vocabulary that has no target encoding, where ids with no slot serve nothing."""
    for block in encoder.id_blocks:
        vocabulary = block.vocabulary
        if not vocabulary.has_sums and len(vocabulary.entries) > _LARGE_VOCABULARY:
            block.vocabulary = vocabulary.without_rare(_SPARE_ENTRIES + int(vocabulary.free[0] / LOAD))
    return encoder


def trimmed(encoder: Encoder, spec: Spec) -> Encoder:
    """The encoder without the matrix or the crosses, if the members that took them have been left out."""
    context = encoder.context
    if (context.has_matrix, context.settings) == (spec.uses_matrix, spec.features):
        return encoder
    for block in () if spec.uses_matrix else encoder.id_blocks:
        block.vocabulary = block.vocabulary.without_sums()
    state, crosses = encoder.state(), f"blocks/{Crosses.name}/"
    if not spec.uses_crosses:
        state = {name: array for name, array in state.items() if not name.startswith(crosses)}
    return Encoder.from_state(context.schema, spec.features, spec.uses_matrix, state)


def _affordable(encoder: Encoder, spec: Spec, wanted: list[int], growth: float) -> list[tuple[int, int]]:
    """For each block of ids: how many of its `wanted` ids can have slots, and its slots in all."""
    costs, fixed = _slot_costs(encoder, spec)
    budget, room = LEARNER_SHARE * spec.memory_bytes, growth * (1 + spec.features.headroom)
    has_ids = np.array([bool(block.id_columns) for block in encoder.id_blocks], int)
    ids, cost = has_ids * wanted, np.maximum([costs[block.name] for block in encoder.id_blocks], 1)
    spare = has_ids * np.minimum(_SPARE_SLOT_BYTES // cost, _MOST_SPARE_SLOTS)
    least = fixed + (np.minimum(ids, _LEAST_SLOTS) * room + spare) @ cost
    if least > budget:
        raise SettingError(
            f"the learners' tables need at least {least / 2**20:,.0f} MB, and get {LEARNER_SHARE:.0%} of "
            f"`memory` {spec.memory}; raise it, or lower the members' factors or features.headroom"
        )
    cap = _fair_cap(ids * room * cost, budget - fixed - spare @ cost)
    used = np.minimum(ids, cap / room / cost).astype(int)
    return list(zip(used.tolist(), (used * room + spare).astype(int).tolist(), strict=True))


def _fair_cap(requests: Array, budget: float) -> float:
    """The largest cap at which the capped `requests` sum to at most `budget`; infinite if all fit."""
    for met, request in enumerate(np.sort(requests)):
        if request * (len(requests) - met) > budget:
            return budget / (len(requests) - met)
        budget -= request
    return np.inf


def _slot_costs(encoder: Encoder, spec: Spec) -> tuple[dict[str, int], int]:
    """The bytes that one slot of each block costs over all members, and the bytes of the slots so far."""
    costs, fixed = dict.fromkeys(encoder.blocks, 0), 0
    for name in spec.online_members:
        # Whether a learner takes leaves may be tunable, and must not change which ids have slots.
        inputs = MemberInputs(replace(spec.inputs_of(name), leaves=True), encoder, spec.leaves, TokenRules())
        cost = spec.kind_of(name).slot_bytes(spec.settings_of(name), inputs.layout)
        fixed += cost * inputs.layout.slots
        for block in inputs.placements.keys() & costs.keys():
            costs[block] += cost
    return costs, fixed

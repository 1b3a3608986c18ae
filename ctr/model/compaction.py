"""Makes a model for scoring only. Its trees, counts, click rates and linear weights stay exact.

Each slot's factors get 8 bits, 4 or none, by what they would lose and how many rows have the slot. The price
of a byte is as high as leaves the logits of made-up rows, drawn from those counts, all but unchanged.
"""

import math
from dataclasses import replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Batch
from ctr.features.id_block import IdBlock
from ctr.features.packed import PackedVocabulary
from ctr.members.compact import DROPPED, Compact, compact_state, squared_errors
from ctr.members.inputs import LEAVES
from ctr.members.learner import Learner
from ctr.metrics.entropy import entropy
from ctr.model.ensemble import COMPACT, Ensemble
from ctr.model.model import Model
from ctr.model.stacker import sigmoid
from ctr.model.token_shares import token_shares

# The share by which all of an ensemble's members together may be expected to raise its log loss.
_MOST_LOSS = 2e-4
_PROBE_ROWS, _PROBE_TOKENS, _TRIALS = 2000, 100_000, 9
_PRICES = (1e-8, 1e2)
_BYTES = np.array([0, 0.5, 1], NUMBER)  # of a factor in each tier


def compact(model: Model) -> Model:
    """A much smaller model that scores almost alike, and cannot learn."""
    if model.is_compact:
        return model
    scores = model.summary.scores
    loss = scores[-1].log_loss if scores else None
    return replace(model, ensembles=[_compacted(ensemble, loss) for ensemble in model.ensembles])


def _compacted(ensemble: Ensemble, log_loss: float | None) -> Ensemble:
    learners = {name: each for name, each in ensemble.members.items() if isinstance(each, Learner)}
    with_factors = [name for name, each in learners.items() if each.scored_factors]
    tiers = {name: np.zeros(each.layout.slots, np.int8) for name, each in learners.items()}
    for name in with_factors:
        tiers[name] = _tiers(ensemble, name, learners[name], _MOST_LOSS / len(with_factors), log_loss)

    arrays, kept = ensemble.state(), dict[str, Array]()
    for block in ensemble.encoder.id_blocks:
        prefix = f"encoder/blocks/{block.name}/vocabulary"
        kept[block.name], stored = _compact_block(ensemble, block, tiers)
        arrays = _replaced(arrays, prefix, stored)
    for name, learner in learners.items():
        slots = [np.empty(0, np.int64)]
        for block_name, place in ensemble.inputs[name].placements.items():
            size = (
                learner.layout.leaf_slots
                if block_name == LEAVES
                else ensemble.encoder.blocks[block_name].slots
            )
            slots.append(place.first_slot + kept.get(block_name, np.arange(size)))
        chosen = np.concatenate(slots)
        arrays = _replaced(arrays, f"members/{name}", compact_state(learner, chosen, tiers[name][chosen]))
    arrays[COMPACT] = np.ones(1, bool)
    return Ensemble.from_state(ensemble.encoder.context.schema, ensemble.settings, arrays)


def _replaced(arrays: State, prefix: str, new: State) -> State:
    old = nest({prefix: part(arrays, prefix)})
    return {name: array for name, array in arrays.items() if name not in old} | nest({prefix: new})


def _compact_block(ensemble: Ensemble, block: IdBlock, tiers: dict[str, Array]) -> tuple[Array, State]:
    """The block's slots that stay, and its vocabulary. Ids whose every weight is zero share one slot."""
    vocabulary, first = block.vocabulary, int(block.pooled_starts[-1])
    if not (vocabulary.has_sums or isinstance(vocabulary, PackedVocabulary)):
        vocabulary = vocabulary.without_rare(0)  # with no trees, an id that has no slot changes nothing
    is_owned, matters = np.zeros((2, vocabulary.slots), bool)
    for column in range(vocabulary.columns):
        is_owned[vocabulary.slot_counts(column)[0]] = True
    for name, member in ensemble.members.items():
        if place := ensemble.inputs[name].placements.get(block.name):
            own = slice(place.first_slot + first, place.first_slot + block.slots)
            if isinstance(member, Learner):
                weights = member.scored_weights()[own]
                matters |= is_owned & (weights.any(axis=1) | (tiers[name][own] != DROPPED))
            else:  # a plug-in keeps its tables as they are
                matters[:] = True
    matters[: vocabulary.pinned] = True
    blank = np.flatnonzero(is_owned & ~matters)[:1]
    new_slots = np.where(matters, matters.cumsum() - 1, np.where(is_owned, matters.sum(), -1))
    packed = PackedVocabulary(vocabulary.state(), vocabulary.columns, vocabulary.has_sums)
    kept = np.concatenate((np.arange(first), first + np.flatnonzero(matters), first + blank))
    return kept, packed.compact_state(new_slots)


def _tiers(
    ensemble: Ensemble, name: str, learner: Learner, most_loss: float, log_loss: float | None
) -> Array:
    """The tier of each slot's factors."""
    assert learner.scored_factors
    shares, probes = _probes(ensemble, name)
    factors = learner.tables[learner.scored_factors]
    errors = squared_errors(factors) * shares[:, None].astype(NUMBER)
    errors /= max(errors[:, DROPPED].sum(), 1e-30) / max(int(np.count_nonzero(shares)), 1)

    used, slots = np.unique(probes.slot, return_inverse=True)
    exact, renumbered = learner.predict(probes), replace(probes, slot=slots.astype(SLOT))
    rate = float(sigmoid(np.array(ensemble.encoder.base_logit + ensemble.shift)))
    weight = ensemble.stacker.weights[ensemble.settings.members.index(name)]
    # To second order, an error in the logit costs p (1 - p) / 2 times its square.
    cost = rate * (1 - rate) / 2 * max(weight, 0.1) ** 2 / min(log_loss or math.inf, entropy(rate))

    low, high = _PRICES
    for _ in range(_TRIALS):
        price = math.sqrt(low * high)
        state = compact_state(learner, used, (errors[used] + price * _BYTES).argmin(axis=1))
        trial = Compact(type(learner), learner.settings, replace(learner.layout, slots=len(used)), state)
        is_close = cost * np.square(trial.predict(renumbered) - exact).mean() <= most_loss
        low, high = (price, high) if is_close else (low, price)
    return (errors + NUMBER(low) * _BYTES).argmin(axis=1)


def _probes(ensemble: Ensemble, name: str) -> tuple[Array, Batch]:
    """How often a row has each of a member's slots; and rows whose columns are drawn one by one."""
    inputs, random = ensemble.inputs[name], np.random.default_rng(0)
    columns = list(token_shares(ensemble, name))
    # A list has several tokens a row, whose values shrink as their number grows.
    draws = [max(round(float(column.shares.sum())), 1) for column in columns]
    rows = min(max(_PROBE_TOKENS // max(sum(draws), 1), 100), _PROBE_ROWS)
    shares, slots = np.zeros(inputs.layout.slots), []
    for column, count in zip(columns, draws, strict=True):
        np.add.at(shares, column.slots, column.shares / count)
        slots.append(random.choice(column.slots, (rows, count), p=column.shares / column.shares.sum()))
    field = np.repeat([column.field for column in columns], draws).astype(FIELD)
    value = np.repeat(
        [column.value / math.sqrt(count) for column, count in zip(columns, draws, strict=True)], draws
    )
    offsets = np.arange(rows + 1, dtype=OFFSET) * len(field)
    tokens = np.tile(field, rows), np.hstack(slots).astype(SLOT).ravel(), np.tile(value, rows).astype(NUMBER)
    return shares, Batch(offsets, *tokens, numbers=np.full((rows, inputs.layout.numbers), np.nan, NUMBER))

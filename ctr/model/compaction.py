"""Shrinks a model for scoring only. Its trees, counts, click rates and linear weights stay exact.

Each slot's factors are stored in one of three tiers: 8 bits, 4 bits, or dropped. A slot takes the tier that
minimises (squared error x how often rows have the slot) + (price x bytes). Bisection finds the highest price
at which the logits of some probe rows, drawn at random from the model's own counts, barely change.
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

# The expected relative rise in an ensemble's log loss that compacting all its members may cause.
_MOST_LOSS = 2e-4
# Limits on the size of the probe rows.
_PROBE_ROWS = 2000
_PROBE_TOKENS = 100_000
# The range in which the price of a byte is sought, and the number of bisection steps.
_PRICES = (1e-8, 1e2)
_TRIALS = 9
# The bytes that one factor takes in each tier: dropped, coarse and fine.
_BYTES = np.array([0, 0.5, 1], NUMBER)


def compact(model: Model) -> Model:
    """Return a much smaller model that gives almost the same scores, but cannot learn.

    The learners' optimiser state is dropped, and their embeddings are rounded to 8 or 4 bits or dropped, as
    far as an expected rise in log loss of about 0.02% allows. Trees, counts, click rates and linear weights
    stay exact.

    Args:
        model: A trained model. It is not changed.

    Returns:
        The compact model, or `model` itself if it is already compact. It can predict, rank, explain and be
        saved, but `learn` raises an error.
    """
    if model.is_compact:
        return model
    scores = model.summary.scores
    loss = scores[-1].log_loss if scores else None
    return replace(model, ensembles=[_compacted(ensemble, loss) for ensemble in model.ensembles])


def _compacted(ensemble: Ensemble, log_loss: float | None) -> Ensemble:
    """Return the compact form of one ensemble. `log_loss` is the model's validation loss, if it has one."""
    learners = {name: member for name, member in ensemble.members.items() if isinstance(member, Learner)}
    with_factors = [name for name, learner in learners.items() if learner.scored_factors]
    tiers = {name: np.zeros(learner.layout.slots, np.int8) for name, learner in learners.items()}
    for name in with_factors:
        tiers[name] = _choose_tiers(ensemble, name, learners[name], _MOST_LOSS / len(with_factors), log_loss)

    arrays = _replaced(ensemble.state(), "open_step", {})
    kept_slots: dict[str, Array] = {}
    for block in ensemble.encoder.id_blocks:
        kept_slots[block.name], vocabulary = _compact_block(ensemble, block, tiers)
        arrays = _replaced(arrays, f"encoder/blocks/{block.name}/vocabulary", vocabulary)
    for name, learner in learners.items():
        slots = [np.empty(0, np.int64)]
        for block_name, place in ensemble.inputs[name].placements.items():
            if block_name == LEAVES:
                size = learner.layout.leaf_slots
            else:
                size = ensemble.encoder.blocks[block_name].slots
            slots.append(place.first_slot + kept_slots.get(block_name, np.arange(size)))
        chosen = np.concatenate(slots)
        arrays = _replaced(arrays, f"members/{name}", compact_state(learner, chosen, tiers[name][chosen]))
    arrays[COMPACT] = np.ones(1, bool)
    # The full model may go on learning, so the compact one must share no array with it.
    arrays = {name: array.copy() for name, array in arrays.items()}
    return Ensemble.from_state(ensemble.encoder.context.schema, ensemble.settings, arrays)


def _replaced(arrays: State, prefix: str, new: State) -> State:
    """Return `arrays` with everything under `prefix` replaced by `new`."""
    old = nest({prefix: part(arrays, prefix)})
    return {name: array for name, array in arrays.items() if name not in old} | nest({prefix: new})


def _compact_block(ensemble: Ensemble, block: IdBlock, tiers: dict[str, Array]) -> tuple[Array, State]:
    """Return the block's slots that are kept, and the state of its renumbered vocabulary.

    Ids whose weights are zero in every learner share one slot.
    """
    vocabulary = block.vocabulary
    first_id = int(block.pooled_starts[-1])
    if not (vocabulary.has_sums or isinstance(vocabulary, PackedVocabulary)):
        vocabulary = vocabulary.without_rare(0)  # with no trees, an id that has no slot changes nothing
    is_owned, matters = np.zeros((2, vocabulary.slots), bool)
    for column in range(vocabulary.columns):
        is_owned[vocabulary.slot_counts(column)[0]] = True
    for name, member in ensemble.members.items():
        if place := ensemble.inputs[name].placements.get(block.name):
            id_slots = slice(place.first_slot + first_id, place.first_slot + block.slots)
            if isinstance(member, Learner):
                weights = member.scored_weights()[id_slots]
                matters |= is_owned & (weights.any(axis=1) | (tiers[name][id_slots] != DROPPED))
            else:  # a plug-in keeps its tables as they are
                matters[:] = True
    matters[: vocabulary.pinned] = True
    shared_zero = np.flatnonzero(is_owned & ~matters)[:1]
    new_slots = np.where(matters, matters.cumsum() - 1, np.where(is_owned, matters.sum(), -1))
    packed = PackedVocabulary(vocabulary.state(), vocabulary.columns, vocabulary.has_sums)
    kept = np.concatenate((np.arange(first_id), first_id + np.flatnonzero(matters), first_id + shared_zero))
    return kept, packed.compact_state(new_slots)


def _choose_tiers(
    ensemble: Ensemble, name: str, learner: Learner, most_loss: float, log_loss: float | None
) -> Array:
    """Return the tier of each slot's factors, for a relative rise in log loss of at most `most_loss`."""
    assert learner.scored_factors
    shares, probes = _probe_rows(ensemble, name)
    factors = learner.tables[learner.scored_factors]
    errors = squared_errors(factors) * shares[:, None].astype(NUMBER)
    errors /= max(errors[:, DROPPED].sum(), 1e-30) / max(int(np.count_nonzero(shares)), 1)

    used, slots = np.unique(probes.slot, return_inverse=True)
    renumbered = replace(probes, slot=slots.astype(SLOT))
    exact = learner.predict(probes)
    rate = float(sigmoid(np.array(ensemble.encoder.base_logit + ensemble.shift)))
    weight = ensemble.stacker.weights[ensemble.settings.members.index(name)]
    # To second order, an error in the logit costs p (1 - p) / 2 times its square.
    cost = rate * (1 - rate) / 2 * max(weight, 0.1) ** 2 / min(log_loss or math.inf, entropy(rate))

    low, high = _PRICES
    for _ in range(_TRIALS):
        price = math.sqrt(low * high)
        state = compact_state(learner, used, (errors[used] + price * _BYTES).argmin(axis=1))
        trial = Compact(type(learner), learner.settings, replace(learner.layout, slots=len(used)), state)
        if cost * np.square(trial.predict(renumbered) - exact).mean() <= most_loss:
            low = price
        else:
            high = price
    return (errors + NUMBER(low) * _BYTES).argmin(axis=1)


def _probe_rows(ensemble: Ensemble, name: str) -> tuple[Array, Batch]:
    """Return how often a row has each of a member's slots, and random rows with those frequencies.

    Each column of the rows is drawn independently of the others.
    """
    inputs = ensemble.inputs[name]
    random = np.random.default_rng(0)
    columns = list(token_shares(ensemble, name))
    # A list has several tokens a row, whose values shrink as their number grows.
    draws = [max(round(float(column.shares.sum())), 1) for column in columns]
    rows = min(max(_PROBE_TOKENS // max(sum(draws), 1), 100), _PROBE_ROWS)
    shares = np.zeros(inputs.layout.slots)
    slots = []
    for column, count in zip(columns, draws, strict=True):
        np.add.at(shares, column.slots, column.shares / count)
        slots.append(random.choice(column.slots, (rows, count), p=column.shares / column.shares.sum()))
    field = np.repeat([column.field for column in columns], draws).astype(FIELD)
    value = np.repeat(
        [column.value / math.sqrt(count) for column, count in zip(columns, draws, strict=True)], draws
    )
    return shares, Batch(
        offsets=np.arange(rows + 1, dtype=OFFSET) * len(field),
        field=np.tile(field, rows),
        slot=np.hstack(slots).astype(SLOT).ravel(),
        value=np.tile(value, rows).astype(NUMBER),
        matrix=np.full((rows, inputs.layout.features), np.nan, NUMBER),
        numbers=np.full((rows, inputs.layout.numbers), np.nan, NUMBER),
    )

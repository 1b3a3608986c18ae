"""The scoring-only form of a learner: no optimiser state, and factors quantised to 8 or 4 bits, or dropped.

To score a block of rows, it unpacks just the slots that they use, and runs the learner's usual kernels.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self, cast

import numpy as np

from ctr._core.jit import fast_kernel, kernel
from ctr._core.memory import aligned
from ctr._core.state import State, checked, ensure, restore
from ctr.dataset.rows import NUMBER, SLOT, Array, Batch
from ctr.errors import ScoringOnlyError
from ctr.members.learner import Learner
from ctr.members.member import Inputs, Layout, Member
from ctr.members.parts import Explainer
from ctr.members.protocols import Explainable, HasEmbeddings

LEVELS = (0, 7, 127)
"""The largest integer code in each tier: dropped, coarse (4 bits) and fine (8 bits)."""
DROPPED, COARSE, FINE = range(3)
_BLOCK_ROWS = 1024
_BLOCK_SLOTS = 8192


class Compact(Member):
    """A learner that can only score, made from the arrays that `compact_state` returns.

    Besides the learner's `scoring_state`, the arrays are these. A learner without factors has only the first.

    - `weights`: the columns of the learner's first table that scoring reads.
    - `fine`: rows of 8-bit codes.
    - `coarse`: rows of 4-bit codes. The low bits hold the first half of a row, and the high bits the second.
    - `scales`: the multiplier of each row's codes, for the fine rows and then the coarse ones.
    - `place`: for each slot, its row's index in `scales` plus 1, or 0 if its factors were dropped.
    """

    def __init__(self, kind: type[Learner], settings: Any, layout: Layout, state: State) -> None:
        super().__init__(settings, layout)
        self._state = state
        # A learner with no slots. Scoring copies it, and gives the copy unpacked tables.
        self._template = kind(settings, replace(layout, slots=0))
        restore(self._template.scoring_state(), state)
        self._weights = checked(state, "weights", NUMBER, layout.slots, kind.scored_columns)
        self._width = kind.widths(settings, layout).get(kind.scored_factors or "", 0)
        if self._width:
            self._fine = checked(state, "fine", np.int8, None, self._width)
            self._coarse = checked(state, "coarse", np.int8, None, self._width // 2)
            self._scales = checked(state, "scales", NUMBER, len(self._fine) + len(self._coarse))
            self._place = checked(state, "place", SLOT, layout.slots)
            inside = self._place.min(initial=0) >= 0 and self._place.max(initial=0) <= len(self._scales)
            ensure(inside, "a slot's factors are outside the table")

    @classmethod
    def inputs(cls, settings: Any) -> Inputs:
        raise NotImplementedError("it takes those of the learner that it was made from")

    def predict(self, batch: Batch) -> Array:
        logits = [np.empty(0)]
        for rows in _blocks(batch):
            learner, (renumbered,) = self._unpacked_for(rows)
            logits.append(learner.predict(renumbered))
        return np.concatenate(logits)

    def rank(self, shared: Batch, own: Batch) -> Array:
        logits = []
        for rows in _blocks(own):
            learner, renumbered = self._unpacked_for(shared, rows)
            logits.append(learner.rank(*renumbered))
        return np.concatenate(logits)

    def learn(self, batch: Batch) -> NoReturn:
        """Raise `ScoringOnlyError`, since learning needs the optimiser state."""
        raise ScoringOnlyError

    def slot_weights(self) -> Array:
        """Return each slot's linear weight."""
        return self._weights[:, 0]

    def embeddings(self) -> Array | None:
        """Return the learner's unpacked `embeddings`, or `None` if its kind has none."""
        if not isinstance(self._template, HasEmbeddings):
            return None
        return cast(HasEmbeddings, self._fully_unpacked()).embeddings()

    def explainer(self, usual: Batch) -> Explainer | None:
        """Return the learner's `explainer`, or `None` if its kind has none."""
        learner = self._fully_unpacked()
        return learner.explainer(usual) if isinstance(learner, Explainable) else None

    def state(self) -> State:
        return self._state

    def copy(self) -> Self:
        return self

    def _unpacked_for(self, *batches: Batch) -> tuple[Learner, list[Batch]]:
        """Return a learner with only the slots that these batches use, and the batches renumbered for it."""
        slots = np.concatenate([batch.slot for batch in batches])
        used = np.empty(len(slots), SLOT)
        count = _renumber(slots, np.zeros(2 << len(slots).bit_length(), SLOT), used)
        boundaries = np.cumsum([len(batch.slot) for batch in batches[:-1]], dtype=np.int64)
        new_slots = np.split(slots, boundaries)
        renumbered = [replace(batch, slot=slot) for batch, slot in zip(batches, new_slots, strict=True)]
        return self._unpacked_slots(used[:count]), renumbered

    def _fully_unpacked(self) -> Learner:
        return self._unpacked_slots(np.arange(self.layout.slots, dtype=SLOT))

    def _unpacked_slots(self, slots: Array) -> Learner:
        """Return a learner whose tables hold just these slots, in this order."""
        learner = copy.copy(self._template)
        learner.tables = {next(iter(learner.tables)): self._weights.take(slots, axis=0)}
        if learner.scored_factors:
            factors = learner.tables[learner.scored_factors] = aligned((len(slots), self._width))
            _unpack(self._place.take(slots), self._scales, self._fine, self._coarse, factors)
        return learner


def compact_state(learner: Learner, slots: Array, tiers: Array) -> State:
    """Return the arrays of a `Compact` that keeps these `slots` of a learner. `tiers` has each one's tier."""
    state = learner.scoring_state() | {"weights": learner.scored_weights()[slots]}
    if learner.scored_factors:
        factors = learner.tables[learner.scored_factors]
        is_fine = tiers == FINE
        is_coarse = tiers == COARSE
        fine_codes, fine_scales = _quantised(factors, slots[is_fine], LEVELS[FINE])
        coarse_codes, coarse_scales = _quantised(factors, slots[is_coarse], LEVELS[COARSE])
        low, high = np.split(coarse_codes, 2, axis=1)
        coarse_place = is_coarse * (len(fine_codes) + is_coarse.cumsum())  # 0 for a dropped slot
        state["fine"] = fine_codes
        state["coarse"] = (high << 4) | (low & 15)
        state["place"] = np.where(is_fine, is_fine.cumsum(), coarse_place).astype(SLOT)
        state["scales"] = np.append(fine_scales, coarse_scales)
    return state


def squared_errors(factors: Array) -> Array:
    """Return the squared quantisation error of each row of factors in each tier, of shape (slots, tiers)."""
    errors = np.empty((len(factors), len(LEVELS)), NUMBER)
    _squared_errors(factors, errors)
    return errors


def _quantised(factors: Array, slots: Array, level: int) -> tuple[Array, Array]:
    """Return these slots' factors as integer codes from -`level` to `level`, and each row's scale."""
    codes = np.empty((len(slots), factors.shape[1]), np.int8)
    scales = np.empty(len(slots), NUMBER)
    for start in range(0, len(slots), _BLOCK_SLOTS):
        part = slice(start, start + _BLOCK_SLOTS)
        rows = factors[slots[part]]
        scales[part] = np.maximum(np.abs(rows).max(axis=1), 1e-20) / level
        codes[part] = np.rint(rows / scales[part, None])
    return codes, scales


def _blocks(batch: Batch) -> Iterator[Batch]:
    return (batch.span(start, start + _BLOCK_ROWS) for start in range(0, len(batch), _BLOCK_ROWS))


@fast_kernel
def _squared_errors(factors: Array, errors: Array) -> None:
    for slot in range(len(factors)):
        largest = NUMBER(1e-20)
        for value in factors[slot]:
            largest = max(largest, abs(value))
        for tier, level in enumerate(LEVELS):
            inverse_scale = NUMBER(level / largest)
            scale = NUMBER(largest / max(level, 1))
            error = NUMBER(0)
            for lane in range(factors.shape[1]):
                lost = factors[slot, lane] - np.rint(factors[slot, lane] * inverse_scale) * scale
                error += lost * lost
            errors[slot, tier] = error


@kernel
def _renumber(slots: Array, table: Array, used: Array) -> int:
    """Collect the distinct `slots` in `used`, replace each slot by its index there, and return their count.

    `table` is scratch space for a hash table with linear probing: zeros, of a length that is a power of two.
    """
    count = 0
    mask = np.uint64(len(table) - 1)
    for t in range(len(slots)):
        bucket = (np.uint64(slots[t]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
        while table[bucket] and used[np.uint64(table[bucket] - 1)] != slots[t]:
            bucket = (bucket + np.uint64(1)) & mask
        if not table[bucket]:
            used[count] = slots[t]
            count += 1
            table[bucket] = count
        slots[t] = table[bucket] - 1
    return count


@fast_kernel
def _unpack(places: Array, scales: Array, fine: Array, coarse: Array, factors: Array) -> None:
    """Decode the row at each of `places` into `factors`, which must start as zeros."""
    half = np.uint64(coarse.shape[1])
    for slot in range(len(places)):
        if not places[slot]:
            continue
        row = np.uint64(places[slot] - 1)
        scale = scales[places[slot] - 1]
        if row < len(fine):
            for lane in range(fine.shape[1]):
                factors[slot, lane] = scale * fine[row, lane]
        else:
            row -= np.uint64(len(fine))
            for lane in range(half):
                factors[slot, lane] = scale * NUMBER(np.int8(coarse[row, lane] << 4) >> 4)
                factors[slot, half + lane] = scale * NUMBER(coarse[row, lane] >> 4)

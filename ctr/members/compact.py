"""A learner without its optimiser state, whose factors take 8 bits, 4 bits or none.

It scores by unpacking the slots that some rows use, and running the learner's own kernels on those.
"""

import copy
from collections.abc import Callable, Iterator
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
from ctr.members.protocols import Explainable, HasEmbeddings, HasUncertainty

LEVELS = (0, 7, 127)
"""The largest code of a row of factors that is dropped, coarse or fine."""
DROPPED, COARSE, FINE = range(3)
_BLOCK_ROWS = 1024
_BLOCK_SLOTS = 8192


class Compact(Member):
    """`place` numbers each slot's factors from 1, the fine rows first; 0 is a row of zeros."""

    def __init__(self, kind: type[Learner], settings: Any, layout: Layout, state: State) -> None:
        super().__init__(settings, layout)
        self._state, self._shell = state, kind(settings, replace(layout, slots=0))
        restore(self._shell.scoring_state(), state)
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
        return self._in_blocks(batch, lambda learner, rows: learner.predict(rows))

    def rank(self, shared: Batch, own: Batch) -> Array:
        logits = []
        for rows in _blocks(own):
            learner, (first, rest) = self.unpacked(shared, rows)
            logits.append(learner.rank(first, rest))
        return np.concatenate(logits)

    def uncertainty(self, batch: Batch, shift: float = 0.0) -> Array | None:
        if not isinstance(self._shell, HasUncertainty):
            return None
        return self._in_blocks(batch, lambda learner, rows: learner.uncertainty(rows, shift))

    def learn(self, batch: Batch) -> NoReturn:
        raise ScoringOnlyError

    def slot_weights(self) -> Array:
        return self._weights[:, 0]

    def embeddings(self) -> Array | None:
        if not isinstance(self._shell, HasEmbeddings):
            return None
        return cast(HasEmbeddings, self._whole()).embeddings()

    def explainer(self, usual: Batch) -> Explainer | None:
        learner = self._whole()
        return learner.explainer(usual) if isinstance(learner, Explainable) else None

    def state(self) -> State:
        return self._state

    def copy(self) -> Self:
        return self

    def unpacked(self, *batches: Batch) -> tuple[Learner, list[Batch]]:
        """A learner with only the slots that these batches use, and the batches renumbered for it."""
        slots = np.concatenate([batch.slot for batch in batches])
        used = np.empty(len(slots), SLOT)
        used = used[: _renumber(slots, np.zeros(2 << len(slots).bit_length(), SLOT), used)]
        own = np.split(slots, np.cumsum([len(batch.slot) for batch in batches[:-1]], dtype=np.int64))
        return self._learner(used), [
            replace(batch, slot=slot) for batch, slot in zip(batches, own, strict=True)
        ]

    def _in_blocks(self, batch: Batch, score: Callable[[Any, Batch], Any]) -> Array:
        scores = [np.empty(0)]
        for rows in _blocks(batch):
            learner, (renumbered,) = self.unpacked(rows)
            scores.append(score(learner, renumbered))
        return np.concatenate(scores)

    def _whole(self) -> Learner:
        return self._learner(np.arange(self.layout.slots, dtype=SLOT))

    def _learner(self, slots: Array) -> Learner:
        learner = copy.copy(self._shell)
        learner.tables = {next(iter(learner.tables)): self._weights.take(slots, axis=0)}
        if learner.scored_factors:
            factors = learner.tables[learner.scored_factors] = aligned((len(slots), self._width))
            _unpack(self._place.take(slots), self._scales, self._fine, self._coarse, factors)
        return learner


def compact_state(learner: Learner, slots: Array, tiers: Array) -> State:
    """The arrays of a `Compact` with these of a learner's slots, and each one's factors in its tier."""
    weights = learner.scored_weights()[slots]
    state = learner.scoring_state() | {"weights": weights}
    if learner.scored_factors:
        factors, fine, coarse = learner.tables[learner.scored_factors], tiers == FINE, tiers == COARSE
        fine_codes, fine_scales = _quantised(factors, slots[fine], LEVELS[FINE])
        codes, scales = _quantised(factors, slots[coarse], LEVELS[COARSE])
        low, high = np.split(codes, 2, axis=1)
        place = np.where(fine, fine.cumsum(), coarse * (len(fine_codes) + coarse.cumsum())).astype(SLOT)
        state |= {"fine": fine_codes, "coarse": high << 4 | low & 15, "place": place}
        state["scales"] = np.append(fine_scales, scales)
    return state


def squared_errors(factors: Array) -> Array:
    """Shape (slots, tiers): what each row of factors would lose in each tier."""
    errors = np.empty((len(factors), len(LEVELS)), NUMBER)
    _squared_errors(factors, errors)
    return errors


def _quantised(factors: Array, slots: Array, level: int) -> tuple[Array, Array]:
    codes, scales = np.empty((len(slots), factors.shape[1]), np.int8), np.empty(len(slots), NUMBER)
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
            steps, step, error = NUMBER(level / largest), NUMBER(largest / max(level, 1)), NUMBER(0)
            for lane in range(factors.shape[1]):
                error += (factors[slot, lane] - np.rint(factors[slot, lane] * steps) * step) ** 2
            errors[slot, tier] = error


@kernel
def _renumber(slots: Array, table: Array, used: Array) -> int:
    """Replace each slot by its place in `used`, the distinct ones. `table` is an empty hash table."""
    count, mask = 0, np.uint64(len(table) - 1)
    for t in range(len(slots)):
        at = np.uint64(slots[t]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32) & mask
        while table[at] and used[np.uint64(table[at] - 1)] != slots[t]:
            at = at + np.uint64(1) & mask
        if not table[at]:
            used[count] = slots[t]
            count += 1
            table[at] = count
        slots[t] = table[at] - 1
    return count


@fast_kernel
def _unpack(places: Array, scales: Array, fine: Array, coarse: Array, factors: Array) -> None:
    half = np.uint64(coarse.shape[1])
    for slot in range(len(places)):
        if not places[slot]:
            continue
        row, scale = np.uint64(places[slot] - 1), scales[places[slot] - 1]
        if row < len(fine):
            for lane in range(fine.shape[1]):
                factors[slot, lane] = scale * fine[row, lane]
        else:
            row -= np.uint64(len(fine))
            for lane in range(half):
                factors[slot, lane] = scale * NUMBER(np.int8(coarse[row, lane] << 4) >> 4)
                factors[slot, half + lane] = scale * NUMBER(coarse[row, lane] >> 4)

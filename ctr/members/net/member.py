"""The `net` member: it learns in minibatches, and predicts with a running average of its weights.

Rows wait in its state until they fill a minibatch, so the result does not depend on how they arrive.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctr._core.checking import between
from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Batch
from ctr.members.adagrad import AdaGrad
from ctr.members.learner import Learner, LearnerSettings, LearnerTuning, round_up
from ctr.members.member import DivergedError, Inputs, Layout, register_member
from ctr.members.mixing import Change, Mixing, WeightGroup, mean_change, take_mean_change
from ctr.members.net import embeddings, layers, numbers
from ctr.members.net.embeddings import CLOCK_PERIOD, FACTOR_SUM, LAST_SEEN, WEIGHT, WEIGHT_SUM
from ctr.members.parts import Explainer, Parts, by_column, linear_explainer, mean_embeddings, row_of_tokens
from ctr.members.tuning import Changes, Density, Dimension

_LANES = 16
_STEPS, _ROWS = range(2)
_BATCH_ROWS = 256
_PATH_STEPS = 4
# Weights are averaged over about this share of the rows so far, and at most this many rows.
_AVERAGED_SHARE, _MOST_AVERAGED_ROWS = 0.25, 250_000
# The decay of an embedding over one pass, and the most for one row. Chosen on splits of MovieLens-1M.
_L2_OF_A_PASS, _MOST_L2 = 16.0, 1e-3


@dataclass(frozen=True)
class NetSettings(LearnerSettings):
    kind: str = "net"
    factors: int = between(16, 1, 1024)
    """The length of an embedding, which is rounded up to a multiple of 16."""
    hidden: int = between(64, 1, 4096)
    """The width of the layers, which is rounded up to a multiple of 32."""
    blocks: int = between(1, 1, 16)
    numbers: bool = False
    """Whether it takes the numbers themselves, beside the tokens of their bins."""
    step: float = between(1.2, 1e-9)
    linear_step: float = between(0.05, 1e-9)
    learning_rate: float = between(0.0015, 1e-9)
    """Adam's, for the layers."""
    l2: float = between(3e-5, 0)
    """The decay of every embedding for each row, whether or not the row has its token."""


class _NetTuning(LearnerTuning):
    search_space = (
        Dimension("l2", 1e-6, 1e-2, factor=3),
        Dimension("step", 0.05, 3.0, factor=2),
        Dimension("learning_rate", 3e-4, 5e-3),
        Dimension("factors", 16, 32),
        Dimension("hidden", 32, 128),
    )
    regulariser = "l2"

    def token_cost(self, settings: NetSettings, layout: Layout) -> float:
        return sum(map(math.prod, _shapes(settings, layout))) / max(layout.fields, 1) / 200

    def dense_starts(self, density: Density) -> list[Changes]:
        return [{"numbers": True}] if density.has_numbers else []

    def for_size(self, rows: int, mean_weight: float) -> Changes:
        return {"l2": min(_L2_OF_A_PASS / rows, _MOST_L2)}

    def for_more_rows(self, settings: NetSettings, growth: float) -> Changes:
        return super().for_more_rows(settings, growth) | {"l2": settings.l2 / growth}


@register_member
class Net(Learner):
    """A linear model, plus a network over the embeddings of a row's fields."""

    settings: NetSettings
    defaults = NetSettings(inputs="raw")
    tuning = _NetTuning()
    takes_crosses = False
    starts_at_zero = True
    scored_factors = "averaged"

    def __init__(self, settings: NetSettings, layout: Layout, seed: int = 0) -> None:
        super().__init__(settings, layout, seed)
        self._shapes = _shapes(settings, layout)
        size = sum(map(math.prod, self._shapes))
        self.dense: State = {
            "weights": np.zeros(size, NUMBER),
            "averaged_weights": np.zeros(size, NUMBER),
            "moments": np.zeros((2, size), NUMBER),
            "number_moments": np.zeros((3, layout.numbers)),  # count, mean and variance
            "clock": np.zeros(2, np.int64),
        }
        layers.initialise(self._layers("weights"), seed)
        self.waiting = _no_rows(layout)

    @classmethod
    def inputs(cls, settings: NetSettings) -> Inputs:
        usual = super().inputs(settings)
        return Inputs(tokens=usual.tokens, leaves=usual.leaves, numbers=settings.numbers)

    @classmethod
    def widths(cls, settings: NetSettings, layout: Layout) -> dict[str, int]:
        size = round_up(settings.factors, _LANES)
        return {"linear": 4, "factors": size, "averaged": size}

    def predict(self, batch: Batch) -> Array:
        return self.rank(None, batch)

    def rank(self, shared: Batch | None, own: Batch) -> Array:
        weights, factors, logits = (
            self._layers("averaged_weights"),
            self.tables["averaged"],
            np.empty(len(own)),
        )
        once = None if shared is None else self.gathered(shared, factors)
        for start in range(0, len(own), _BATCH_ROWS):
            rows = self._squashed(own.span(start, start + _BATCH_ROWS))
            logits[start : start + len(rows)] = self.forward(rows, weights, factors, once).logits
        return logits

    def learn(self, batch: Batch) -> Array:
        logits = [np.empty(0)]
        for rows in self._until_each_step(batch):
            logits.append(self.predict(rows))
            self._take(rows)
        return np.concatenate(logits)

    def update(self, batch: Batch) -> None:
        for rows in self._until_each_step(batch):
            self._take(rows)

    def gathered(self, batch: Batch, factors: Array) -> tuple[Array, Array]:
        """The network's inputs from each row's tokens, and the sum of their linear weights."""
        inputs, linear = np.zeros((len(batch), self._shapes[0][0] - 1), NUMBER), np.zeros(len(batch))
        embeddings.gather(
            batch.offsets,
            batch.field,
            batch.slot,
            batch.value,
            factors,
            self.tables["linear"],
            inputs,
            linear,
        )
        return inputs, linear

    def forward(
        self, batch: Batch, weights: list[Array], factors: Array, shared: tuple[Array, Array] | None = None
    ) -> layers.Activations:
        """`shared` is what was `gathered` from tokens that every row has."""
        inputs, linear = self.gathered(batch, factors)
        if shared:
            inputs += shared[0]
            linear += shared[1]
        if self.layout.numbers and batch.numbers is not None:
            inputs[:, -self.layout.numbers :] = numbers.standardised(
                batch.numbers, self.dense["number_moments"]
            )
        seen = layers.forward(weights, inputs)
        seen.logits += linear + self.intercept[0, WEIGHT]
        return seen

    def explainer(self, usual: Batch) -> Explainer:
        """Integrated gradients (Sundararajan et al. 2017), from the mean embeddings and mean numbers."""
        weights, factors, count = (
            self._layers("averaged_weights"),
            self.tables["averaged"],
            self.layout.numbers,
        )
        linear, size = (
            linear_explainer(self.slot_weights(), self.intercept[0, WEIGHT], usual),
            factors.shape[1],
        )
        means, fields = mean_embeddings(factors, usual), usual.field[usual.offsets[:-1]]
        start = self.gathered(usual, factors)[0].sum(axis=0, keepdims=True)
        base = float(layers.forward(weights, start).logits[0])

        def explain(batch: Batch, column: Array) -> Parts:
            parts, inputs = (
                linear(batch, column),
                self.forward(self._squashed(batch), weights, factors).inputs,
            )
            gradient = layers.path_gradient(weights, start, inputs, _PATH_STEPS)
            by_field = gradient[:, : self.layout.fields * size].reshape(len(batch), -1, size)
            of_tokens = np.einsum(
                "tk,tk->t", factors[batch.slot], by_field[row_of_tokens(batch), batch.field]
            )
            moved = by_column(batch, column, len(usual), of_tokens * batch.value)
            moved -= np.einsum("ck,rck->rc", means, by_field[:, fields])
            of_numbers = np.multiply(gradient, inputs)[:, -count:] if count else None
            return Parts(parts.base + base, moved + np.asarray(parts.tokens), numbers=of_numbers)

        return explain

    def gradients(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Of the rows' summed loss: by each logit, by each row's inputs, and by the layers' weights."""
        weights, by_weights = self._layers("weights"), np.zeros_like(self.dense["weights"])
        seen = self.forward(batch, weights, self.tables["factors"])
        if not np.isfinite(seen.logits).all():
            raise DivergedError("Net diverged; lower its step size")
        error = (
            batch.weights * np.subtract(0.5 + 0.5 * np.tanh(seen.logits / 2), np.asarray(batch.label))
        ).astype(NUMBER)
        return (
            error,
            layers.backward(weights, seen, error, layers.views(by_weights, self._shapes)),
            by_weights,
        )

    def reset(self, slots: Array) -> None:
        for table in self.tables.values():
            table[slots] = 0

    def decay(self, keep: float) -> None:
        self.tables["linear"][:, [WEIGHT_SUM, FACTOR_SUM]] *= NUMBER(keep)
        self.intercept[:, WEIGHT_SUM] *= NUMBER(keep)

    def state(self) -> State:
        waiting = {name: getattr(self.waiting, name) for name in _WAITING}
        return super().state() | self.dense | nest({"waiting": waiting})

    def scoring_state(self) -> State:
        return super().scoring_state() | {
            name: self.dense[name] for name in ("averaged_weights", "number_moments")
        }

    @classmethod
    def from_state(cls, settings: NetSettings, layout: Layout, seed: int, state: State) -> Self:
        checked(state, "weights", NUMBER, sum(map(math.prod, _shapes(settings, layout))))
        waiting = _checked_rows(part(state, "waiting"), layout)
        empty = {f"waiting/{name}": getattr(_no_rows(layout), name) for name in _WAITING}
        net = super().from_state(settings, layout, seed, state | empty)
        net.waiting = waiting
        possible = net.dense["clock"].min() >= 0 and net._rows_wanted > 0
        ensure(possible, "the network's clock is impossible")
        return net

    def copy(self) -> Self:
        twin = super().copy()
        twin.dense = {name: array.copy() for name, array in self.dense.items()}
        return twin

    def change(self, learned: Self, mixing: Mixing) -> Change:
        """The layers are averaged, and the embeddings mixed like any factors."""
        if len(learned.waiting):
            learned._step()
        return super().change(learned, mixing) | mean_change(self.dense, learned.dense)

    def merged(self, total: Change, mixing: Mixing) -> Self:
        net = super().merged(total, mixing)
        take_mean_change(net.dense, total)
        net.tables["linear"][total["factors"][0], LAST_SEEN] = net.dense["clock"][_ROWS] % CLOCK_PERIOD
        return net

    def _boost(self, mixing: Mixing) -> int:
        return 1

    def _parts(self, crowd: float) -> Iterator[tuple[str, WeightGroup]]:
        linear, s = self.tables["linear"], self.settings
        for name, table in (("intercept", self.intercept), ("linear", linear)):
            yield name, AdaGrad(table[:, :1], table[:, WEIGHT_SUM], crowd, s.linear_step)
        # The average mixes by the same evidence, which only the embeddings themselves may add to.
        yield "averaged", AdaGrad(self.tables["averaged"], linear[:, FACTOR_SUM].copy(), crowd, s.step)
        yield "factors", AdaGrad(self.tables["factors"], linear[:, FACTOR_SUM], crowd, s.step)

    def _new_intercept(self) -> Array:
        return np.array([[self.layout.base_logit, 0]], NUMBER)

    def _layers(self, name: str) -> list[Array]:
        return layers.views(self.dense[name], self._shapes)

    @property
    def _rows_wanted(self) -> int:
        """To fill the minibatch. The first ones are small, or their long steps would all overshoot."""
        return min(1 + int(self.dense["clock"][_STEPS]), _BATCH_ROWS) - len(self.waiting)

    def _until_each_step(self, batch: Batch) -> Iterator[Batch]:
        """Consecutive rows, each run of which ends where it would fill the minibatch. It must be `_take`n."""
        counted = np.cumsum(batch.weights > 0)
        start = 0
        while start < len(batch):
            stop = 1 + int(counted.searchsorted((counted[start - 1] if start else 0) + self._rows_wanted))
            yield batch.span(start, stop)
            start = stop

    def _squashed(self, rows: Batch) -> Batch:
        """Rows as `forward` takes them, and as they wait."""
        values = np.empty((len(rows), 0), NUMBER)
        if self.layout.numbers and rows.numbers is not None:
            values = numbers.squashed(rows.numbers)
        return Batch(rows.offsets, rows.field, rows.slot, rows.value, rows.label, rows.weights, None, values)

    def _take(self, rows: Batch) -> None:
        rows = self._squashed(rows)
        if not rows.weights.all():
            rows = rows.take(np.flatnonzero(rows.weights))
        if len(self.waiting) or len(rows) < self._rows_wanted:  # copies them, since the caller's may change
            rows = Batch.concat([self.waiting, rows])
        self.waiting = rows
        if not self._rows_wanted:
            self._step()

    def _step(self) -> None:
        batch, dense, s = self.waiting, self.dense, self.settings
        self.waiting = _no_rows(self.layout)
        if self.layout.numbers and batch.numbers is not None:
            numbers.add_to_moments(batch.numbers, dense["number_moments"])
        error, by_inputs, by_weights = self.gradients(batch)
        dense["clock"] += 1, len(batch)
        steps, rows = dense["clock"].tolist()
        horizon = min(_AVERAGED_SHARE * rows, _MOST_AVERAGED_ROWS)
        embeddings.update(
            batch.offsets, batch.field, batch.slot, batch.value, error, by_inputs, self.tables["factors"],
            self.tables["averaged"], self.tables["linear"], (s.step, s.linear_step, s.l2, float(horizon)),
            rows % CLOCK_PERIOD,
        )  # fmt: skip
        self.intercept[0, WEIGHT_SUM] += np.square(error).sum()
        self.intercept[0, WEIGHT] -= (
            s.linear_step * error.sum() / math.sqrt(1 + self.intercept[0, WEIGHT_SUM])
        )
        layers.adam(dense["weights"], dense["moments"], by_weights, s.learning_rate, steps)
        dense["averaged_weights"] += min(len(batch) / horizon, 1) * (
            dense["weights"] - dense["averaged_weights"]
        )


_WAITING = ("offsets", "field", "slot", "value", "label", "weight", "numbers")


def _shapes(settings: NetSettings, layout: Layout) -> list[tuple[int, int]]:
    inputs = max(layout.fields, 1) * round_up(settings.factors, _LANES) + layout.numbers
    return layers.shapes(
        round_up(inputs, layers.UNIT), round_up(settings.hidden, layers.UNIT), settings.blocks
    )


def _no_rows(layout: Layout) -> Batch:
    nothing = np.empty(0, NUMBER)
    tokens = np.zeros(1, OFFSET), np.empty(0, FIELD), np.empty(0, SLOT), nothing
    return Batch(*tokens, nothing, nothing, None, np.empty((0, layout.numbers), NUMBER))


def _checked_rows(state: State, layout: Layout) -> Batch:
    """Stored rows, which must stay inside the layout."""
    offsets = checked(state, "offsets", OFFSET, None)
    ensure(len(offsets) and offsets[0] == 0 and (np.diff(offsets) >= 0).all(), "the waiting rows overlap")
    rows, tokens = len(offsets) - 1, int(offsets[-1])
    field, slot = checked(state, "field", FIELD, tokens), checked(state, "slot", SLOT, tokens)
    inside = (field >= 0) & (field < layout.fields) & (slot >= 0) & (slot < layout.slots)
    ensure(inside.all(), "a waiting row has a token outside the tables")
    value = checked(state, "value", NUMBER, tokens)
    label, weight = (checked(state, name, NUMBER, rows) for name in ("label", "weight"))
    values = checked(state, "numbers", NUMBER, rows, layout.numbers)
    return Batch(offsets, field, slot, value, label, weight, None, values)

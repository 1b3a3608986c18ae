"""The `net` member: it learns in minibatches, and predicts with a running average of its weights.

Rows wait in its state until they fill a minibatch, so the result does not depend on the sizes of the batches
in which they arrive.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ctr._core.checking import between
from ctr._core.simd import LANES
from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Batch
from ctr.members.adagrad import AdaGrad
from ctr.members.learner import Learner, LearnerSettings, LearnerTuning, round_up
from ctr.members.member import DivergedError, Inputs, Layout, register_member
from ctr.members.mixing import Change, Mixing, WeightGroup, apply_mean_change, mean_change
from ctr.members.net import embeddings, layers, numbers
from ctr.members.net.embeddings import CLOCK_PERIOD, FACTOR_SUM, LAST_SEEN, WEIGHT, WEIGHT_SUM
from ctr.members.parts import Explainer, Parts, by_column, linear_explainer, mean_embeddings, row_of_tokens
from ctr.members.tuning import Changes, Density, Dimension

# The entries of the clock, which counts the minibatches and the rows learned so far.
_STEPS, _ROWS = range(2)
_BATCH_ROWS = 256
# The number of points at which integrated gradients evaluates the gradient.
_PATH_STEPS = 4
# Weights are averaged over about this share of the rows so far, and at most this many rows.
_AVERAGED_SHARE = 0.25
_MOST_AVERAGED_ROWS = 250_000
# The decay of an embedding over one pass, and the most for one row. Chosen on splits of MovieLens-1M.
_L2_OF_A_PASS = 16.0
_MOST_L2 = 1e-3
# The arrays of the waiting rows that are stored.
_WAITING = ("offsets", "field", "slot", "value", "label", "weight", "numbers")


@dataclass(frozen=True)
class NetSettings(LearnerSettings):
    """The settings of a `net` member.

    Attributes:
        kind, inputs, epochs: See `LearnerSettings`.
        factors: The length of an embedding, which is rounded up to a multiple of 16.
        hidden: The width of the layers, which is rounded up to a multiple of 32.
        blocks: The number of gated layers.
        numbers: Whether the network takes the values of numeric columns, besides the tokens of their bins.
        encodings: Whether it takes all that trees split: those values, and the counts and click rates of ids.
        step: AdaGrad's step size for the embeddings.
        linear_step: AdaGrad's step size for the linear weights and the intercept.
        learning_rate: Adam's step size for the layers.
        l2: The decay of every embedding for each row, whether or not the row has its token.

    Raises:
        SettingError: If a setting is out of range.
    """

    kind: str = "net"
    factors: int = between(16, 1, 1024)
    hidden: int = between(64, 1, 4096)
    blocks: int = between(1, 1, 16)
    numbers: bool = False
    encodings: bool = False
    step: float = between(1.2, 1e-9)
    linear_step: float = between(0.05, 1e-9)
    learning_rate: float = between(0.0015, 1e-9)
    l2: float = between(3e-5, 0)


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
        return _weight_count(settings, layout) / max(layout.fields, 1) / 200

    def dense_starts(self, density: Density) -> list[Changes]:
        return [{"numbers": True}] if density.has_numbers else []

    def for_size(self, rows: int, mean_weight: float) -> Changes:
        return {"l2": min(_L2_OF_A_PASS / rows, _MOST_L2)}

    def for_more_rows(self, settings: NetSettings, growth: float) -> Changes:
        return super().for_more_rows(settings, growth) | {"l2": settings.l2 / growth}


@register_member
class Net(Learner):
    """A linear model, plus a network over the embeddings of a row's fields.

    Attributes:
        dense: The arrays that have no row for each slot: the layers' weights, their running average, Adam's
            moments, the moments of the numeric inputs, and the clock.
        waiting: The rows that do not yet fill a minibatch.
    """

    settings: NetSettings
    defaults = NetSettings(inputs="raw")
    tuning = _NetTuning()
    takes_crosses = False
    starts_at_zero = True
    scored_factors = "averaged"

    def __init__(self, settings: NetSettings, layout: Layout, seed: int = 0) -> None:
        super().__init__(settings, layout, seed)
        self._shapes = _shapes(settings, layout)
        size = _weight_count(settings, layout)
        self.dense: State = {
            "weights": np.zeros(size, NUMBER),
            "averaged_weights": np.zeros(size, NUMBER),
            "moments": np.zeros((2, size), NUMBER),
            "number_moments": np.zeros((3, _number_count(layout))),  # count, mean and variance
            "clock": np.zeros(2, np.int64),
        }
        layers.initialise(self._layers("weights"), seed)
        self.waiting = _no_rows(layout)

    @classmethod
    def inputs(cls, settings: NetSettings) -> Inputs:
        usual = super().inputs(settings)
        takes_numbers = settings.numbers and not settings.encodings
        return Inputs(usual.tokens, leaves=usual.leaves, matrix=settings.encodings, numbers=takes_numbers)

    @classmethod
    def widths(cls, settings: NetSettings, layout: Layout) -> dict[str, int]:
        size = round_up(settings.factors, LANES)
        return {"linear": 4, "factors": size, "averaged": size}

    def predict(self, batch: Batch) -> Array:
        return self.rank(None, batch)

    def rank(self, shared: Batch | None, own: Batch) -> Array:
        weights = self._layers("averaged_weights")
        factors = self.tables["averaged"]
        shared_sums = None if shared is None else self._gather(shared, factors)
        logits = np.empty(len(own))
        for start in range(0, len(own), _BATCH_ROWS):
            rows = self._prepared(own.span(start, start + _BATCH_ROWS))
            logits[start : start + len(rows)] = self._forward(rows, weights, factors, shared_sums).logits
        return logits

    def learn(self, batch: Batch) -> Array:
        logits = [np.empty(0)]
        for rows in self._split_at_steps(batch):
            logits.append(self.predict(rows))
            self._add_to_minibatch(rows)
        return np.concatenate(logits)

    def update(self, batch: Batch) -> None:
        for rows in self._split_at_steps(batch):
            self._add_to_minibatch(rows)

    def _gather(self, batch: Batch, factors: Array) -> tuple[Array, Array]:
        """Return the network's input from each row's tokens, and the sum of each row's linear weights."""
        inputs = np.zeros((len(batch), self._shapes[0][0] - 1), NUMBER)
        linear = np.zeros(len(batch))
        embeddings.gather(
            batch.offsets, batch.field, batch.slot, batch.value, factors, self.tables["linear"],
            inputs, linear,
        )  # fmt: skip
        return inputs, linear

    def _forward(
        self, batch: Batch, weights: list[Array], factors: Array, shared: tuple[Array, Array] | None = None
    ) -> layers.Activations:
        """Run the model on `_prepared` rows. `shared` is the `_gather` of tokens that every row also has."""
        inputs, linear = self._gather(batch, factors)
        if shared:
            inputs += shared[0]
            linear += shared[1]
        if (count := _number_count(self.layout)) and batch.numbers is not None:
            moments = self.dense["number_moments"]
            inputs[:, -count:] = numbers.standardised(batch.numbers, moments)
        activations = layers.forward(weights, inputs)
        activations.logits += linear + self.intercept[0, WEIGHT]
        return activations

    def explainer(self, usual: Batch) -> Explainer:
        """Return an explainer that uses integrated gradients (Sundararajan et al. 2017).

        The path starts from the mean embeddings and the mean numbers.
        """
        weights = self._layers("averaged_weights")
        factors = self.tables["averaged"]
        size = factors.shape[1]
        number_count = _number_count(self.layout)
        explain_linear = linear_explainer(self.slot_weights(), self.intercept[0, WEIGHT], usual)
        means = mean_embeddings(factors, usual)
        fields = usual.field[usual.offsets[:-1]]
        column_inputs, _ = self._gather(usual, factors)
        mean_input = column_inputs.sum(axis=0, keepdims=True)
        base = float(layers.forward(weights, mean_input).logits[0])

        def explain(batch: Batch, column: Array) -> Parts:
            linear = explain_linear(batch, column)
            inputs = self._forward(self._prepared(batch), weights, factors).inputs
            gradient = layers.path_gradient(weights, mean_input, inputs, _PATH_STEPS)
            by_field = gradient[:, : self.layout.fields * size].reshape(len(batch), -1, size)
            # A column's part is the gradient times the difference of its embedding from its mean embedding.
            token_gradients = by_field[row_of_tokens(batch), batch.field]
            token_parts = np.einsum("tk,tk->t", factors[batch.slot], token_gradients)
            column_parts = by_column(batch, column, len(usual), token_parts * batch.value)
            column_parts -= np.einsum("ck,rck->rc", means, by_field[:, fields])
            number_parts = np.multiply(gradient, inputs)[:, -number_count:] if number_count else None
            parts = Parts(linear.base + base, column_parts + np.asarray(linear.tokens))
            if self.layout.features:
                return replace(parts, matrix=np.asarray(number_parts, np.float64))
            return replace(parts, numbers=number_parts)

        return explain

    def gradients(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Return the summed loss's gradients with respect to the logits, the inputs and the layers' weights.

        Raises:
            DivergedError: If a logit is not finite.
        """
        weights = self._layers("weights")
        activations = self._forward(batch, weights, self.tables["factors"])
        if not np.isfinite(activations.logits).all():
            raise DivergedError("Net diverged; lower its step size")
        probability = 0.5 + 0.5 * np.tanh(activations.logits / 2)  # the sigmoid, without overflow
        error = (batch.weights * np.subtract(probability, np.asarray(batch.label))).astype(NUMBER)
        by_weights = np.zeros_like(self.dense["weights"])
        by_inputs = layers.backward(weights, activations, error, layers.views(by_weights, self._shapes))
        return error, by_inputs, by_weights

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
        dense = {name: self.dense[name] for name in ("averaged_weights", "number_moments")}
        return super().scoring_state() | dense

    @classmethod
    def from_state(cls, settings: NetSettings, layout: Layout, seed: int, state: State) -> Self:
        checked(state, "weights", NUMBER, _weight_count(settings, layout))
        waiting = _checked_rows(part(state, "waiting"), layout)
        # The base class restores arrays into those of a new learner, which has no waiting rows.
        empty = {f"waiting/{name}": getattr(_no_rows(layout), name) for name in _WAITING}
        net = super().from_state(settings, layout, seed, state | empty)
        net.waiting = waiting
        possible = net.dense["clock"].min() >= 0 and net._rows_wanted > 0
        ensure(possible, "the network's clock is impossible")
        return net

    def copy(self) -> Self:
        net = super().copy()
        net.dense = {name: array.copy() for name, array in self.dense.items()}
        return net

    def change(self, learned: Self, mixing: Mixing) -> Change:
        """Make `learned` learn from its waiting rows, and return its change.

        The layers will be averaged, and the embeddings mixed as those of FM are.
        """
        if len(learned.waiting):
            learned._step()
        return super().change(learned, mixing) | mean_change(self.dense, learned.dense)

    def merged(self, total: Change, mixing: Mixing) -> Self:
        net = super().merged(total, mixing)
        apply_mean_change(net.dense, total)
        changed_slots, _ = total["factors"]
        net.tables["linear"][changed_slots, LAST_SEEN] = net.dense["clock"][_ROWS] % CLOCK_PERIOD
        return net

    def _step_factor(self, mixing: Mixing) -> int:
        return 1

    def _weight_groups(self, tokens_per_row: float) -> Iterator[tuple[str, WeightGroup]]:
        linear = self.tables["linear"]
        for name, table in (("intercept", self.intercept), ("linear", linear)):
            yield name, AdaGrad(table[:, :1], table[:, WEIGHT_SUM], tokens_per_row, self.settings.linear_step)
        # The running average is mixed by the embeddings' evidence. It gets a copy of the sums, or else the
        # new evidence would be added to them twice.
        sums = linear[:, FACTOR_SUM]
        yield "averaged", AdaGrad(self.tables["averaged"], sums.copy(), tokens_per_row, self.settings.step)
        yield "factors", AdaGrad(self.tables["factors"], sums, tokens_per_row, self.settings.step)

    def _new_intercept(self) -> Array:
        return np.array([[self.layout.base_logit, 0]], NUMBER)

    def _layers(self, name: str) -> list[Array]:
        return layers.views(self.dense[name], self._shapes)

    @property
    def _rows_wanted(self) -> int:
        """The number of rows that the minibatch still lacks.

        Minibatches start at one row and grow by one. The first steps are long, and many of them computed
        from the same weights would overshoot together.
        """
        return min(1 + int(self.dense["clock"][_STEPS]), _BATCH_ROWS) - len(self.waiting)

    def _split_at_steps(self, batch: Batch) -> Iterator[Batch]:
        """Yield the rows in pieces, each of which ends where it fills the minibatch, or with the batch.

        The caller must pass each piece to `_add_to_minibatch` before it asks for the next.
        """
        counted = np.cumsum(batch.weights > 0)  # rows of weight 0 do not join a minibatch
        start = 0
        while start < len(batch):
            counted_before = counted[start - 1] if start else 0
            stop = 1 + int(counted.searchsorted(counted_before + self._rows_wanted))
            yield batch.span(start, stop)
            start = stop

    def _prepared(self, rows: Batch) -> Batch:
        """Return the rows with explicit weights and with their numbers on a log scale."""
        values = np.empty((len(rows), 0), NUMBER)
        if self.layout.features:
            assert rows.matrix is not None
            values = numbers.squashed_encodings(rows.matrix, self.layout.rates)
        elif self.layout.numbers:
            assert rows.numbers is not None
            values = numbers.squashed(rows.numbers)
        assert values.shape[1] == _number_count(self.layout)  # the kernels check no bounds
        return Batch(rows.offsets, rows.field, rows.slot, rows.value, rows.label, rows.weights, None, values)

    def _add_to_minibatch(self, rows: Batch) -> None:
        """Add rows to those that wait, and take a step if they now fill the minibatch."""
        rows = self._prepared(rows)
        if not rows.weights.all():
            rows = rows.take(np.flatnonzero(rows.weights))
        # `concat` also copies the rows. Those that will wait need that, since the caller's arrays may change.
        if len(self.waiting) or len(rows) < self._rows_wanted:
            rows = Batch.concat([self.waiting, rows])
        self.waiting = rows
        if not self._rows_wanted:
            self._step()

    def _step(self) -> None:
        """Learn from the waiting rows as one minibatch."""
        batch = self.waiting
        dense = self.dense
        settings = self.settings
        self.waiting = _no_rows(self.layout)
        if _number_count(self.layout) and batch.numbers is not None:
            numbers.add_to_moments(batch.numbers, dense["number_moments"])
        error, by_inputs, by_weights = self.gradients(batch)
        dense["clock"] += 1, len(batch)
        steps, rows = dense["clock"].tolist()
        horizon = min(_AVERAGED_SHARE * rows, _MOST_AVERAGED_ROWS)
        rates = (settings.step, settings.linear_step, settings.l2, float(horizon))
        embeddings.update(
            batch.offsets, batch.field, batch.slot, batch.value, error, by_inputs, self.tables["factors"],
            self.tables["averaged"], self.tables["linear"], rates, rows % CLOCK_PERIOD,
        )  # fmt: skip
        intercept = self.intercept[0]
        intercept[WEIGHT_SUM] += np.square(error).sum()
        intercept[WEIGHT] -= settings.linear_step * error.sum() / math.sqrt(1 + intercept[WEIGHT_SUM])
        layers.adam(dense["weights"], dense["moments"], by_weights, settings.learning_rate, steps)
        share = min(len(batch) / horizon, 1)
        dense["averaged_weights"] += share * (dense["weights"] - dense["averaged_weights"])


def _number_count(layout: Layout) -> int:
    """Return how many numbers the network takes besides its embeddings: the matrix's, or the row's own."""
    return layout.features or layout.numbers


def _shapes(settings: NetSettings, layout: Layout) -> list[tuple[int, int]]:
    """Return the shape of each of the layers' weight matrices."""
    inputs = max(layout.fields, 1) * round_up(settings.factors, LANES) + _number_count(layout)
    hidden = round_up(settings.hidden, layers.UNIT)
    return layers.shapes(round_up(inputs, layers.UNIT), hidden, settings.blocks)


def _weight_count(settings: NetSettings, layout: Layout) -> int:
    """Return the number of weights in all the layers."""
    return sum(map(math.prod, _shapes(settings, layout)))


def _no_rows(layout: Layout) -> Batch:
    nothing = np.empty(0, NUMBER)
    tokens = np.zeros(1, OFFSET), np.empty(0, FIELD), np.empty(0, SLOT), nothing
    return Batch(*tokens, nothing, nothing, None, np.empty((0, _number_count(layout)), NUMBER))


def _checked_rows(state: State, layout: Layout) -> Batch:
    """Restore the waiting rows, and check that their tokens lie inside the layout."""
    offsets = checked(state, "offsets", OFFSET, None)
    ensure(len(offsets) and offsets[0] == 0 and (np.diff(offsets) >= 0).all(), "the waiting rows overlap")
    rows, tokens = len(offsets) - 1, int(offsets[-1])
    field = checked(state, "field", FIELD, tokens)
    slot = checked(state, "slot", SLOT, tokens)
    inside = (field >= 0) & (field < layout.fields) & (slot >= 0) & (slot < layout.slots)
    ensure(inside.all(), "a waiting row has a token outside the tables")
    value = checked(state, "value", NUMBER, tokens)
    label = checked(state, "label", NUMBER, rows)
    weight = checked(state, "weight", NUMBER, rows)
    values = checked(state, "numbers", NUMBER, rows, _number_count(layout))
    return Batch(offsets, field, slot, value, label, weight, None, values)

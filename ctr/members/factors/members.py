"""Factorization machines: plain (Rendle 2010) and field-aware (Juan et al. 2016), trained by AdaGrad.

A slot has one AdaGrad sum for its linear weight and one for all its factors. That takes half the memory of
a sum for each factor.

A slot's row of factors holds one embedding for each *group*. FFM has a group for each field, and FM has one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ctr._core.checking import between
from ctr._core.simd import LANES
from ctr.dataset.rows import NO_FIELD, NUMBER, SLOT, Array, Batch
from ctr.members.adagrad import AdaGrad
from ctr.members.factors import ffm_table, interactions, passes
from ctr.members.factors.passes import FACTOR_SUM, WEIGHT, WEIGHT_SUM
from ctr.members.factors.tuning import FFMTuning, FMTuning
from ctr.members.learner import LearnerSettings, RowByRowLearner, round_up
from ctr.members.member import Inputs, Layout, register_member
from ctr.members.mixing import WeightGroup
from ctr.members.parts import Explainer, Parts, linear_explainer, mean_embeddings

# An FFM embedding interacts with one field only, so far fewer factors move to correct the same error. Their
# `tokens_per_row` in mixing is this many times the tokens of one field.
_FFM_MIXING_SCALE = 2.5


@dataclass(frozen=True)
class FactorSettings(LearnerSettings):
    """The settings of an `fm` or `ffm` member. The defaults here are those of `fm`.

    Attributes:
        kind, inputs, epochs: See `LearnerSettings`.
        factors: The length of an embedding. In FFM, a token has one embedding for each field.
        step: AdaGrad's step size for the embeddings.
        linear_step: AdaGrad's step size for the linear weights and the intercept.
        l2: The L2 penalty on an embedding, applied each time that it is updated.
        spread: The standard deviation of the embeddings' random starting values.
        columns: If not empty, only these columns interact, and the others have only linear weights.

    Raises:
        SettingError: If a setting is out of range.
    """

    kind: str = "fm"
    factors: int = between(16, 1, 1024)
    step: float = between(0.015, 1e-9)
    linear_step: float = between(0.01, 1e-9)
    l2: float = between(0.05, 0)
    spread: float = between(0.02, 1e-9)
    columns: tuple[str, ...] = ()


class _Factorization(RowByRowLearner):
    """What FM and FFM share.

    To fill whole SIMD vectors, each embedding is padded with zeros to a multiple of 4, and each row of
    factors to a multiple of `LANES`. The padding gets no gradient, and so stays zero.
    """

    settings: FactorSettings
    takes_crosses = False
    scored_factors = "factors"

    @classmethod
    def inputs(cls, settings: FactorSettings) -> Inputs:
        return replace(super().inputs(settings), interacting=settings.columns)

    @classmethod
    def widths(cls, settings: FactorSettings, layout: Layout) -> dict[str, int]:
        width = cls._groups(layout) * round_up(settings.factors, 4)
        return {"linear": 3, "factors": round_up(width, LANES)}

    @staticmethod
    def _groups(layout: Layout) -> int:
        return 1

    @property
    def _padded_length(self) -> int:
        """The length of an embedding with its padding, which the kernels call k."""
        return round_up(self.settings.factors, 4)

    def _interaction_sums(self, batch: Batch) -> Array:
        """Return, for each group, the sum of the batch's embeddings that a token of that group multiplies."""
        factors = self.tables["factors"]
        sums = np.zeros((self._groups(self.layout), factors.shape[1]), NUMBER)
        interactions.add_to_sums(batch.field, batch.slot, batch.value, factors, self._padded_length, sums)
        return sums

    def _with_context(self, shared: Batch, own: Batch) -> Array:
        """Return the logit of the `shared` tokens, plus their interactions with each row of `own`."""
        logits = np.full(len(own), self.predict(shared)[0])
        sums = self._interaction_sums(shared)
        interactions.add_context_pairs(
            own.offsets, own.field, own.slot, own.value, self.tables["factors"], sums, logits
        )
        return logits

    def rank(self, shared: Batch, own: Batch) -> Array:
        return self._with_context(shared, own) + self.predict(own) - self.intercept[0, WEIGHT]

    def explainer(self, usual: Batch) -> Explainer:
        """Return an explainer that gives exact Shapley values, against the row of mean embeddings.

        A column gets the interactions among its own tokens. It also gets its difference from its mean
        embedding, times the other columns' embeddings halfway between their means and their actual values.
        """
        factors = self.tables["factors"]
        groups = self._groups(self.layout)
        k = self._padded_length
        explain_linear = linear_explainer(self.slot_weights(), self.intercept[0, WEIGHT], usual)

        # The reference row has one token for each column, with the column's mean embedding.
        means = mean_embeddings(factors, usual)
        fields = usual.field[usual.offsets[:-1]]
        mean_sums = np.zeros((groups, factors.shape[1]), NUMBER)
        ones = np.ones(len(usual), NUMBER)
        interactions.add_to_sums(fields, np.arange(len(usual), dtype=SLOT), ones, means, k, mean_sums)

        # Its interactions: `all_pairs` counts every pair twice, and pairs each token with itself once.
        group = fields % groups
        interacts = fields != NO_FIELD
        for_same_group = np.take_along_axis(means, group[:, None] * k + np.arange(k), axis=1)
        self_pairs = np.square(for_same_group).sum(axis=1) * interacts
        all_pairs = (means * mean_sums[group]).sum(axis=1) * interacts
        base_interactions = float((all_pairs - self_pairs).sum()) / 2

        def explain(batch: Batch, column: Array) -> Parts:
            linear = explain_linear(batch, column)
            doubled = np.tile(self_pairs.astype(np.float64), (len(batch), 1))
            interactions.add_doubled_parts(
                batch.offsets, column, batch.field, batch.slot, batch.value, factors, k,
                means, fields, mean_sums, doubled,
            )  # fmt: skip
            return Parts(linear.base + base_interactions, linear.tokens + doubled / 2)

        return explain

    def embeddings(self) -> Array:
        """Return the embeddings without their padding, of shape (slots, groups, factors)."""
        groups = self._groups(self.layout)
        table = self.tables["factors"][:, : groups * self._padded_length]
        return table.reshape(len(table), groups, self._padded_length)[:, :, : self.settings.factors]

    def reset(self, slots: Array) -> None:
        self.tables["linear"][slots] = 0
        shape = (self._groups(self.layout), self.settings.factors)
        passes.initialise_factors(
            self.tables["factors"], slots.astype(np.int64), *shape, self.settings.spread, self.seed
        )

    def decay(self, keep: float) -> None:
        for table in (self.tables["linear"], self.intercept):
            table[:, WEIGHT_SUM:] *= NUMBER(keep)

    def _lengthen_steps(self, factor: int) -> None:
        step, linear_step = self.settings.step, self.settings.linear_step
        self.settings = replace(self.settings, step=step * factor, linear_step=linear_step * factor)

    def _weight_groups(self, tokens_per_row: float) -> Iterator[tuple[str, WeightGroup]]:
        linear = self.tables["linear"]
        for name, table in (("intercept", self.intercept), ("linear", linear)):
            yield name, AdaGrad(table[:, :1], table[:, WEIGHT_SUM], tokens_per_row, self.settings.linear_step)
        tokens = self._factor_tokens_per_row(tokens_per_row)
        yield "factors", AdaGrad(self.tables["factors"], linear[:, FACTOR_SUM], tokens, self.settings.step)

    def _factor_tokens_per_row(self, tokens_per_row: float) -> float:
        """Return the `tokens_per_row` with which the factors are mixed, given that of the linear weights."""
        return tokens_per_row

    def _new_intercept(self) -> Array:
        return np.array([[self.layout.base_logit, 0, 0]], NUMBER)

    def _rates(self) -> tuple[float, ...]:
        return self.settings.step, self.settings.linear_step, self.settings.l2


@register_member
class FM(_Factorization):
    """A factorization machine: each pair of tokens interacts through the dot product of their embeddings."""

    defaults = FactorSettings()
    tuning = FMTuning()

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        factors = self.tables["factors"]
        passes.fm(
            batch.offsets, batch.field, batch.slot, batch.value, label, weight, factors,
            self.tables["linear"], self.intercept, self._rates(), np.empty(factors.shape[1], NUMBER), logits,
        )  # fmt: skip


@register_member
class FFM(_Factorization):
    """A field-aware factorization machine.

    A token has an embedding for each field. In a pair, each token uses its embedding for the other's field.
    """

    defaults = FactorSettings("ffm", inputs="raw", factors=4, step=0.2, l2=0.008)
    tuning = FFMTuning()

    def _factor_tokens_per_row(self, tokens_per_row: float) -> float:
        return _FFM_MIXING_SCALE * max(tokens_per_row / self.layout.fields, 1)

    @staticmethod
    def _groups(layout: Layout) -> int:
        return layout.fields

    def rank(self, shared: Batch, own: Batch) -> Array:
        # For short rows, multiplying pair by pair is quicker than the general kernel, whose sums cover
        # every field.
        if np.diff(own.offsets).max() > self.layout.fields:
            return super().rank(shared, own)
        logits = self._with_context(shared, own)
        interactions.add_row_pairs(
            own.offsets, own.field, own.slot, own.value, self.tables["factors"], self.tables["linear"],
            self._padded_length, logits,
        )  # fmt: skip
        return logits

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        factors = self.tables["factors"]
        fields = self.layout.fields
        if self._suits_table_kernel(batch):
            ffm_table.run(
                batch.slot.reshape(-1, fields), float(batch.value[0]), label, weight, factors,
                self.tables["linear"], self.intercept, self._rates(), self._padded_length, logits,
            )  # fmt: skip
            return
        width = factors.shape[1]
        memory = np.zeros((fields + 1) * width + LANES, NUMBER)
        passes.ffm(
            batch.offsets, batch.field, batch.slot, batch.value, label, weight, factors,
            self.tables["linear"], self.intercept, self._rates(), self._padded_length,
            memory, np.empty(fields, np.bool_), logits,
        )  # fmt: skip

    def _suits_table_kernel(self, batch: Batch) -> bool:
        """Return whether `ffm_table` applies: rows have one token a field, in order, all of one value."""
        fields = self.layout.fields
        k = self._padded_length
        is_supported_length = k == 4 or k % 8 == 0
        if batch.width != fields or not len(batch) or not is_supported_length:
            return False
        # Rows of a fixed width all have the same fields and values, so it is enough to check the first.
        in_order = batch.field[:fields].tolist() == list(range(fields))
        return in_order and len(set(batch.value[:fields].tolist())) == 1

"""Factorization machines: plain (Rendle 2010) and field-aware (Juan et al. 2016), trained by AdaGrad.

A slot has one AdaGrad sum for its linear weight and one for all its factors, which halves the memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ctr._core.checking import between
from ctr.dataset.rows import NO_FIELD, NUMBER, SLOT, Array, Batch
from ctr.members.adagrad import AdaGrad
from ctr.members.factors import ffm_table, interactions, passes
from ctr.members.factors.passes import FACTOR_SUM, LANES, WEIGHT, WEIGHT_SUM
from ctr.members.factors.tuning import FFMTuning, FMTuning
from ctr.members.learner import LearnerSettings, RowByRowLearner, round_up
from ctr.members.member import Inputs, Layout, register_member
from ctr.members.mixing import WeightGroup
from ctr.members.parts import Explainer, Parts, linear_explainer, mean_embeddings

# FFM's factors meet those of one field at a time, so far fewer of them mend the same error.
_FIELD_CROWD = 2.5


@dataclass(frozen=True)
class FactorSettings(LearnerSettings):
    kind: str = "fm"
    factors: int = between(16, 1, 1024)
    """The length of an embedding."""
    step: float = between(0.015, 1e-9)
    linear_step: float = between(0.01, 1e-9)
    l2: float = between(0.05, 0)
    spread: float = between(0.02, 1e-9)
    columns: tuple[str, ...] = ()
    """If any, only these interact, and the others have linear weights alone."""


class _Factorization(RowByRowLearner):
    """Rows of factors are padded with zeros, which get no gradient, to whole vectors."""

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

    def met(self, batch: Batch) -> Array:
        """Shape (groups, width): what a token of each field meets among all of these tokens."""
        groups, factors = self._groups(self.layout), self.tables["factors"]
        sums = np.zeros((groups, factors.shape[1]), NUMBER)
        interactions.add_to_sums(
            batch.field, batch.slot, batch.value, factors, round_up(self.settings.factors, 4), sums
        )
        return sums

    def _with_context(self, shared: Batch, own: Batch) -> Array:
        """The logit of the `shared` tokens, plus what each row's own add by meeting them."""
        logits = np.full(len(own), self.predict(shared)[0])
        interactions.add_context_pairs(
            own.offsets, own.field, own.slot, own.value, self.tables["factors"], self.met(shared), logits
        )
        return logits

    def rank(self, shared: Batch, own: Batch) -> Array:
        return self._with_context(shared, own) + self.predict(own) - self.intercept[0, WEIGHT]

    def explainer(self, usual: Batch) -> Explainer:
        """Exact Shapley values, against a row whose columns each have their mean embedding.

        A column gets its own pairs, and its change from the mean times the midpoint of all that it meets.
        """
        factors, groups = self.tables["factors"], self._groups(self.layout)
        k, linear = (
            round_up(self.settings.factors, 4),
            linear_explainer(self.slot_weights(), self.intercept[0, WEIGHT], usual),
        )
        means, fields = mean_embeddings(factors, usual), usual.field[usual.offsets[:-1]]
        mean_sums, ones = np.zeros((groups, factors.shape[1]), NUMBER), np.ones(len(usual), NUMBER)
        interactions.add_to_sums(fields, np.arange(len(usual), dtype=SLOT), ones, means, k, mean_sums)
        group, interacts = fields % groups, fields != NO_FIELD
        own_lanes = np.take_along_axis(means, group[:, None] * k + np.arange(k), axis=1)
        selves, met = (
            np.square(own_lanes).sum(axis=1) * interacts,
            (means * mean_sums[group]).sum(axis=1) * interacts,
        )

        def explain(batch: Batch, column: Array) -> Parts:
            parts, doubled = linear(batch, column), np.tile(selves.astype(np.float64), (len(batch), 1))
            interactions.add_doubled_parts(
                batch.offsets,
                column,
                batch.field,
                batch.slot,
                batch.value,
                factors,
                k,
                means,
                fields,
                mean_sums,
                doubled,
            )
            return Parts(parts.base + float((met - selves).sum()) / 2, parts.tokens + doubled / 2)

        return explain

    def embeddings(self) -> Array:
        groups, k = self._groups(self.layout), self.settings.factors
        table = self.tables["factors"][:, : groups * round_up(k, 4)]
        return table.reshape(len(table), groups, round_up(k, 4))[:, :, :k]

    def reset(self, slots: Array) -> None:
        self.tables["linear"][slots] = 0
        shape = (self._groups(self.layout), self.settings.factors)
        passes.initialise_factors(
            self.tables["factors"], slots.astype(np.int64), *shape, self.settings.spread, self.seed
        )

    def decay(self, keep: float) -> None:
        for table in (self.tables["linear"], self.intercept):
            table[:, WEIGHT_SUM:] *= NUMBER(keep)

    def _lengthen_steps(self, boost: int) -> None:
        s = self.settings
        self.settings = replace(s, step=s.step * boost, linear_step=s.linear_step * boost)

    def _parts(self, crowd: float) -> Iterator[tuple[str, WeightGroup]]:
        linear, s = self.tables["linear"], self.settings
        for name, table in (("intercept", self.intercept), ("linear", linear)):
            yield name, AdaGrad(table[:, :1], table[:, WEIGHT_SUM], crowd, s.linear_step)
        sums = linear[:, FACTOR_SUM]
        yield "factors", AdaGrad(self.tables["factors"], sums, self._factor_crowd(crowd), s.step)

    def _factor_crowd(self, crowd: float) -> float:
        return crowd

    def _new_intercept(self) -> Array:
        return np.array([[self.layout.base_logit, 0, 0]], NUMBER)

    def _rates(self) -> tuple[float, ...]:
        s = self.settings
        return s.step, s.linear_step, s.l2


@register_member
class FM(_Factorization):
    """Every pair of tokens interacts through the dot product of their embeddings."""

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
    """A token has an embedding for each field, and meets another token with that for the other's field."""

    defaults = FactorSettings("ffm", inputs="raw", factors=4, step=0.2, l2=0.008)
    tuning = FFMTuning()

    def _factor_crowd(self, crowd: float) -> float:
        return _FIELD_CROWD * max(crowd / self.layout.fields, 1)

    @staticmethod
    def _groups(layout: Layout) -> int:
        return layout.fields

    def rank(self, shared: Batch, own: Batch) -> Array:
        """A few tokens are quicker to multiply pair by pair than through `sums`, which has every field."""
        if np.diff(own.offsets).max() > self.layout.fields:
            return super().rank(shared, own)
        logits = self._with_context(shared, own)
        interactions.add_row_pairs(
            own.offsets, own.field, own.slot, own.value, self.tables["factors"], self.tables["linear"],
            round_up(self.settings.factors, 4), logits,
        )  # fmt: skip
        return logits

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        factors, fields = self.tables["factors"], self.layout.fields
        if self._is_table(batch):
            ffm_table.run(
                batch.slot.reshape(-1, fields), float(batch.value[0]), label, weight, factors,
                self.tables["linear"], self.intercept, self._rates(), round_up(self.settings.factors, 4),
                logits,
            )  # fmt: skip
            return
        width = factors.shape[1]
        memory = np.zeros((fields + 1) * width + LANES, NUMBER)
        passes.ffm(
            batch.offsets, batch.field, batch.slot, batch.value, label, weight, factors,
            self.tables["linear"], self.intercept, self._rates(), round_up(self.settings.factors, 4),
            memory, np.empty(fields, np.bool_), logits,
        )  # fmt: skip

    def _is_table(self, batch: Batch) -> bool:
        fields, k = self.layout.fields, round_up(self.settings.factors, 4)
        if batch.width != fields or not len(batch) or (k > 4 and k % 8):
            return False
        return (
            batch.field[:fields].tolist() == list(range(fields))
            and len(set(batch.value[:fields].tolist())) == 1
        )

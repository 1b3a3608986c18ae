"""The rule for mixing copies of weights that were learned by AdaGrad. See `ctr.members.mixing`."""

from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.members.mixing import WeightGroup


@dataclass
class AdaGrad(WeightGroup):
    """Linear weights or factors, whose evidence is the sum of their squared gradients."""

    step: float

    def weights(self, slots: Array) -> Array:
        return self.table[slots]

    def evidence(self, slots: Array) -> Array:
        return self.sums[slots].astype(np.float64)

    def summed_steps(self, slots: Array, evidence: Array, added: Array) -> Array:
        # The integral of AdaGrad's rate, step / sqrt(1 + G), as G grows from `evidence` by `added`.
        return 2 * self.step * added / (np.sqrt(1 + evidence + added) + np.sqrt(1 + evidence))

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots] = weights
        self.sums[slots] = evidence

"""How weights that were learned by AdaGrad are mixed."""

from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.members.mixing import WeightGroup


@dataclass
class AdaGrad(WeightGroup):
    """Linear weights or factors. Their evidence is the sum of their squared gradients."""

    step: float

    def weights(self, slots: Array) -> Array:
        return self.table[slots]

    def evidence(self, slots: Array) -> Array:
        return self.sums[slots].astype(np.float64)

    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        return 2 * self.step * added / (np.sqrt(1 + evidence + added) + np.sqrt(1 + evidence))

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots], self.sums[slots] = weights, evidence

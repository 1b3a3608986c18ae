"""A member and a feature block that the package knows nothing of. CONTRIBUTING.md points here."""

from dataclasses import dataclass

import numpy as np

from ctr.features import Block, register_block
from ctr.members import Dimension, Inputs, Member, MemberSettings, register_member


@register_block
class Distance(Block):
    """How far a row's numbers lie from the mean of those that were clicked."""

    name = "distance"
    features = (("clicked numbers", "distance"),)

    def __init__(self, context, earlier):
        super().__init__(context, earlier)
        self.sums = np.zeros(1 + len(context.schema.number_names))  # the clicks, then each number's sum

    def transform(self, rows, matrix, start, counted):
        centre = self.sums[1:] / max(self.sums[0], 1)
        matrix[:, start] = np.linalg.norm(np.nan_to_num(rows.numbers) - centre, axis=1)

    def update(self, rows, counted):
        for numbers in np.nan_to_num(rows.numbers[rows.labels > 0]):
            self.sums += [1, *numbers]

    def reset(self, counted):
        self.sums[:] = 0

    def merge(self, change, counted):
        self.sums += change["sums"]

    def decay(self, keep):
        self.sums *= keep

    def state(self):
        return {"sums": self.sums}


@dataclass(frozen=True)
class DenseSettings(MemberSettings):
    kind: str = "dense"
    epochs: int = 1
    step: float = 0.05


@register_member
class Dense(Member):
    """Logistic regression on the matrix, by stochastic gradient descent."""

    defaults = DenseSettings()
    search_space = (Dimension("step", 1e-3, 1.0, factor=3),)

    def __init__(self, settings, layout, seed=0):
        super().__init__(settings, layout, seed)
        self.weights = np.zeros(layout.features + 1)

    @classmethod
    def inputs(cls, settings):
        return Inputs(matrix=True)

    def predict(self, batch):
        return self.layout.base_logit + (self._numbers(batch) * self.weights).sum(axis=1)

    def learn(self, batch):
        logits = np.empty(len(batch))
        for row, numbers in enumerate(self._numbers(batch)):
            logits[row] = self.layout.base_logit + (numbers * self.weights).sum()
            error = batch.weight[row] * (1 / (1 + np.exp(-logits[row])) - batch.label[row])
            self.weights -= self.settings.step * error * numbers
        return logits

    def state(self):
        return {"weights": self.weights}

    def _numbers(self, batch):
        return np.column_stack((np.nan_to_num(batch.matrix), np.ones(len(batch))))

"""Boosted trees, a random forest and AdaBoost, as members."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr._core.threads import share_threads
from ctr.dataset.rows import Array, Batch
from ctr.members.member import Inputs, Layout, Member, register_member
from ctr.members.parts import Explainer, Parts, through_link
from ctr.members.protocols import Validation
from ctr.members.trees.averaging import average
from ctr.members.trees.correction import correct_leaves, step_size
from ctr.members.trees.forest import Forest
from ctr.members.trees.growing import grow
from ctr.members.trees.paths import Paths
from ctr.members.trees.settings import TreeSettings
from ctr.members.trees.tuning import AdaBoostTuning, BoostingTuning, ForestTuning


class Trees(Member):
    """A tree ensemble on the encoder's matrix. It is fitted once, on rows in memory."""

    forest: Forest

    @classmethod
    def inputs(cls, settings: TreeSettings) -> Inputs:
        return Inputs(matrix=True)

    def fit(self, bags: Iterator[Batch], count: int, valid: Validation | None, threads: int) -> None:
        """Grow a forest on each bag, and average them.

        With `valid`, the first forest stops early, and the others get the same number of trees.
        """
        forests = []
        numbered_bags = enumerate(bags)
        if valid is not None:
            forests.append(self._grow(next(numbered_bags), threads, valid))
            self.settings = replace(self.settings, trees=len(forests[0]))
        if count > len(forests):
            forests += share_threads(self._grow, numbered_bags, count - len(forests), threads)
        self.forest = average(forests)

    def predict(self, batch: Batch) -> Array:
        return self.forest.score(batch.matrix)

    def explainer(self, usual: Batch) -> Explainer:
        """Return an explainer that credits each split on a row's paths to the split's feature.

        A random forest's parts add up to a probability, so they are rescaled to add up to its logit.
        """
        forest = self.forest
        paths = Paths.of(forest, forest.values[:, 0])
        base = paths.mean + float(forest.start[0])

        def explain(batch: Batch, column: Array) -> Parts:
            parts = paths.parts(forest.leaves(batch.matrix))
            return Parts(float(forest.linked(base)), matrix=through_link(parts, base, forest.linked))

        return explain

    def state(self) -> State:
        return self.forest.state()

    @classmethod
    def from_state(cls, settings: TreeSettings, layout: Layout, seed: int, state: State) -> Self:
        member = cls(settings, layout, seed)
        member.forest = load_forest(state, layout.features)
        return member

    def copy(self) -> Self:
        """Return a member that shares this one's forest."""
        member = type(self)(self.settings, self.layout, self.seed)
        member.forest = self.forest
        return member

    def _grow(self, bag: tuple[int, Batch], threads: int, valid: Validation | None = None) -> Forest:
        """Grow a forest on one bag, given as (its number, its rows)."""
        number, rows = bag
        settings = _with_random_splits(self.settings) if number % 2 else self.settings
        held_out = (valid.batch.matrix, valid.batch.label, valid.batch.weight) if valid else None
        return grow(
            rows.matrix, rows.label, settings, weight=rows.weight, valid=held_out,
            valid_loss=valid.loss if valid else None, seed=(self.seed + number) % 2**31, threads=threads,
        )  # fmt: skip


def _with_random_splits(settings: TreeSettings) -> TreeSettings:
    """Return the settings of every second bag, whose errors differ from those of the greedy trees.

    Random thresholds regularise by themselves, so the other limits are eased. On folds of five real logs,
    that did better than keeping the limits on three, and about the same on two.
    """
    if settings.random_splits:
        return settings
    return replace(settings, random_splits=True, min_rows=max(settings.min_rows // 5, 1), l2=settings.l2 / 3)


@register_member
class BoostedTrees(Trees):
    """Gradient-boosted decision trees: the `gbdt` member. After training, it goes on correcting its leaves.

    Attributes:
        squared_gradients: AdaGrad's sum for each leaf. It is empty until the member has learned a row.
    """

    defaults = TreeSettings(trees=200, learning_rate=0.06, min_rows=50, column_sample=0.3, l2=30, bins=63)
    tuning = BoostingTuning(defaults.learning_rate)
    squared_gradients = np.empty(0)

    def learn(self, batch: Batch) -> Array:
        """Correct the leaves that each row reaches, and return the logit that each had before that."""
        assert batch.label is not None
        if not len(self.squared_gradients):
            self.forest = self.forest.with_own_values()
            self.squared_gradients = np.zeros(self.forest.n_leaves)
        forest = self.forest
        logits = np.empty(len(batch))
        correct_leaves(
            forest.leaves(batch.matrix), forest.leaf_offsets, float(forest.start[0]), batch.label,
            batch.weights, step_size(len(forest)), forest.values.ravel(), self.squared_gradients, logits,
            np.empty(len(forest)),
        )  # fmt: skip
        return logits

    def decay(self, keep: float) -> None:
        self.squared_gradients = self.squared_gradients * keep

    def state(self) -> State:
        learned = {"squared_gradients": self.squared_gradients} if len(self.squared_gradients) else {}
        return super().state() | learned

    @classmethod
    def from_state(cls, settings: TreeSettings, layout: Layout, seed: int, state: State) -> Self:
        member = super().from_state(settings, layout, seed, state)
        if "squared_gradients" in state:
            member.squared_gradients = checked(state, "squared_gradients", np.float64, member.forest.n_leaves)
            ensure(member.squared_gradients.min() >= 0, "a leaf's sum of squares is negative")
        return member

    def copy(self) -> Self:
        member = super().copy()
        if len(self.squared_gradients):
            member.forest = self.forest.with_own_values()
            member.squared_gradients = self.squared_gradients.copy()
        return member


@register_member
class RandomForest(Trees):
    """A random forest: the `forest` member."""

    defaults = TreeSettings("forest", 100, 128, min_rows=50, column_sample=0.2, l1=2, bins=63)
    tuning = ForestTuning()


@register_member
class AdaBoost(Trees):
    """Gentle AdaBoost: the `adaboost` member."""

    defaults = TreeSettings(
        "adaboost", 100, 8, 0.1, min_rows=200, column_sample=0.5, l1=10, l2=100, bins=63, random_splits=True
    )
    tuning = AdaBoostTuning()


def load_forest(state: State, features: int) -> Forest:
    """Restore a forest, and check that it has a single output and takes this many features."""
    forest = Forest.from_state(state)
    ensure(forest.n_features == features and forest.start.shape == (1,), "some trees do not fit the encoder")
    return forest

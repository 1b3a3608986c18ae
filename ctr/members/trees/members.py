"""Boosted trees, a random forest and AdaBoost, as members."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from ctr._core.state import State, ensure
from ctr._core.threads import share_threads
from ctr.dataset.rows import Array, Batch
from ctr.members.member import Inputs, Layout, Member, register_member
from ctr.members.parts import Explainer, Parts, through_link
from ctr.members.protocols import Validation
from ctr.members.trees.averaging import average
from ctr.members.trees.forest import Forest
from ctr.members.trees.growing import grow
from ctr.members.trees.paths import Paths
from ctr.members.trees.settings import TreeSettings
from ctr.members.trees.tuning import AdaBoostTuning, BoostingTuning, ForestTuning


class Trees(Member):
    """Trees on the encoder's matrix. They are grown at once, and do not change as a stream goes on."""

    forest: Forest

    @classmethod
    def inputs(cls, settings: TreeSettings) -> Inputs:
        return Inputs(matrix=True)

    def fit(self, bags: Iterator[Batch], count: int, valid: Validation | None, threads: int) -> None:
        """The mean of one forest for each bag. The first settles how many trees the others have."""
        forests, numbered = [], enumerate(bags)
        if valid is not None:
            forests.append(self._grow(next(numbered), threads, valid))
            self.settings = replace(self.settings, trees=len(forests[0]))
        if count > len(forests):
            forests += share_threads(self._grow, numbered, count - len(forests), threads)
        self.forest = average(forests)

    def predict(self, batch: Batch) -> Array:
        return self.forest.score(batch.matrix)

    def explainer(self, usual: Batch) -> Explainer:
        """A random forest's parts are of a probability, and are stretched to those of its logit."""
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
        """A forest never changes, so copies share it."""
        twin = type(self)(self.settings, self.layout, self.seed)
        twin.forest = self.forest
        return twin

    def _grow(self, bag: tuple[int, Batch], threads: int, valid: Validation | None = None) -> Forest:
        number, rows = bag
        held_out = (valid.batch.matrix, valid.batch.label, valid.batch.weight) if valid else None
        return grow(
            rows.matrix, rows.label, self.settings, weight=rows.weight, valid=held_out,
            valid_loss=valid.loss if valid else None,
            monotone=self._monotone(number), seed=(self.seed + number) % 2**31, threads=threads,
        )  # fmt: skip

    def _monotone(self, bag: int) -> tuple[int, ...]:
        return ()


@register_member
class BoostedTrees(Trees):
    defaults = TreeSettings(trees=200, learning_rate=0.06, min_rows=50, column_sample=0.3, l2=30, bins=63)
    tuning = BoostingTuning(defaults.learning_rate)

    def _monotone(self, bag: int) -> tuple[int, ...]:
        """Every other bag, starting with the first, may not lower its score as a click rate rises."""
        return () if bag % 2 else self.layout.monotone


@register_member
class RandomForest(Trees):
    defaults = TreeSettings("forest", 100, 128, min_rows=50, column_sample=0.2, l1=2, bins=63)
    tuning = ForestTuning()


@register_member
class AdaBoost(Trees):
    defaults = TreeSettings(
        "adaboost", 100, 8, 0.1, min_rows=200, column_sample=0.5, l1=10, l2=100, bins=63, random_splits=True
    )
    tuning = AdaBoostTuning()


def load_forest(state: State, features: int) -> Forest:
    """A stored forest of one output, on a matrix of this width."""
    forest = Forest.from_state(state)
    ensure(forest.n_features == features and forest.start.shape == (1,), "some trees do not fit the encoder")
    return forest

"""Boosted trees, a random forest and AdaBoost, as members."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

from ctr._core.state import State, ensure
from ctr._core.threads import share_threads
from ctr.dataset.rows import Array, Batch
from ctr.members.member import Inputs, Layout, Member, Validation, register_member
from ctr.members.parts import Explainer, Parts, stretched
from ctr.members.search_space import Dimension, EarlyStopping, Search
from ctr.members.trees.averaging import average
from ctr.members.trees.forest import Forest
from ctr.members.trees.growing import grow
from ctr.members.trees.paths import Paths
from ctr.members.trees.settings import TreeSettings

# Boosting that stops before the first count wants smaller trees; after the second, larger ones.
_FEW_TREES, _MANY_TREES = 60, 400
_MOST_TREES_AT_SCALE, _MOST_LEAVES_AT_SCALE = 1000, 64
_FEW_ROWS = 800
_MANY_IMPRESSIONS, _RATE_FOR_COUNTS = 50, 0.3
_MIN_ROWS, _COLUMN_SAMPLE = Dimension("min_rows", 5, 300), Dimension("column_sample", 0.1, 1.0)


class Trees(Member):
    """Trees on the encoder's matrix. They are grown at once, and do not change as a stream goes on."""

    online = False
    early_stopping: ClassVar[EarlyStopping | None] = None
    forest: Forest

    @classmethod
    def inputs(cls, settings: TreeSettings) -> Inputs:
        return Inputs(matrix=True)

    @classmethod
    def for_rows(cls, rows: int) -> dict[str, Any]:
        return {"min_rows": max(rows // 40, 1)} if rows < _FEW_ROWS else {}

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
            return Parts(float(forest.linked(base)), matrix=stretched(parts, base, forest.linked))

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
    search_space = (
        Dimension("learning_rate", 0.02, 0.15),
        Dimension("leaves", 4, 128),
        _MIN_ROWS,
        _COLUMN_SAMPLE,
        Dimension("l2", 0.3, 300.0),
    )
    early_stopping = EarlyStopping("trees", 1500)
    takes_bags = True

    @classmethod
    def search(cls, search: Search) -> None:
        best = search.best
        if search.is_tunable("trees") and not _FEW_TREES <= best.trees <= _MANY_TREES:
            search.improves({"leaves": best.leaves // 4 if best.trees < _FEW_TREES else best.leaves * 3}, 0)

    @classmethod
    def for_counts(cls, impressions: float) -> dict[str, Any]:
        """Click rates have little noise to shrink away, and short steps would need thousands of trees."""
        return {"learning_rate": _RATE_FOR_COUNTS} if impressions >= _MANY_IMPRESSIONS else {}

    @classmethod
    def most_rounds(cls, settings: TreeSettings) -> int:
        return round(
            super().most_rounds(settings) * min(cls.defaults.learning_rate / settings.learning_rate, 1)
        )

    @classmethod
    def for_more_rows(cls, settings: TreeSettings, growth: float) -> dict[str, Any]:
        """Larger trees, whose number early stopping must find again."""
        leaves = min(round(settings.leaves * growth**0.5), _MOST_LEAVES_AT_SCALE)
        return {"leaves": leaves, "trees": _MOST_TREES_AT_SCALE}

    def _monotone(self, bag: int) -> tuple[int, ...]:
        """Every other bag, starting with the first, may not lower its score as a click rate rises."""
        return () if bag % 2 else self.layout.monotone


@register_member
class RandomForest(Trees):
    defaults = TreeSettings("forest", 100, 128, min_rows=50, column_sample=0.2, l1=2, bins=63)
    search_space = (Dimension("leaves", 16, 1024), _MIN_ROWS, _COLUMN_SAMPLE)
    fixed_settings = ("learning_rate",)


@register_member
class AdaBoost(Trees):
    defaults = TreeSettings(
        "adaboost", 100, 8, 0.1, min_rows=200, column_sample=0.5, l1=10, l2=100, bins=63, random_splits=True
    )
    search_space = (
        Dimension("trees", 20, 400),
        Dimension("leaves", 2, 16),
        Dimension("learning_rate", 0.02, 0.5),
    )


def load_forest(state: State, features: int) -> Forest:
    """A stored forest of one output, on a matrix of this width."""
    forest = Forest.from_state(state)
    ensure(forest.n_features == features and forest.start.shape == (1,), "some trees do not fit the encoder")
    return forest

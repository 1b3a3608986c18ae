"""How the tree members are tuned."""

from ctr.members.trees.settings import TreeSettings
from ctr.members.tuning import Changes, Dimension, EarlyStopping, Search, Tuning

# Boosting that stops before the first count wants smaller trees; after the second, larger ones.
_FEW_TREES = 60
_MANY_TREES = 400
_MOST_TREES_AT_SCALE = 1000
_MOST_LEAVES_AT_SCALE = 64
_FEW_ROWS = 800
# Rows of this many impressions have click rates with little noise, and get this learning rate.
_MANY_IMPRESSIONS = 50
_RATE_FOR_COUNTS = 0.3
_MIN_ROWS = Dimension("min_rows", 5, 300)
_COLUMN_SAMPLE = Dimension("column_sample", 0.1, 1.0)


def small_leaves(rows: int) -> int:
    """Return the `min_rows` at which trees can still split a table of only this many rows."""
    return max(rows // 40, 1)


class TreeTuning(Tuning):
    """What the tunings of all trees share, the leaf trees' included."""

    def for_size(self, rows: int, mean_weight: float) -> Changes:
        return {"min_rows": small_leaves(rows)} if rows < _FEW_ROWS else {}


class BoostingTuning(TreeTuning):
    """The tuning of boosted trees, whose default learning rate is `usual_rate`."""

    search_space = (
        Dimension("learning_rate", 0.02, 0.15),
        Dimension("leaves", 4, 128),
        _MIN_ROWS,
        _COLUMN_SAMPLE,
        Dimension("l2", 0.3, 300.0),
    )
    early_stopping = EarlyStopping("trees", 1500)
    takes_bags = True

    def __init__(self, usual_rate: float) -> None:
        self.usual_rate = usual_rate

    def search(self, search: Search) -> None:
        best = search.best
        trees = best.trees * min(best.learning_rate / self.usual_rate, 1)  # as many as usual steps would need
        if search.is_tunable("trees") and not _FEW_TREES <= trees <= _MANY_TREES:
            leaves = max(best.leaves // 4, 2) if trees < _FEW_TREES else best.leaves * 3
            search.try_changes({"leaves": leaves}, errors=0)

    def for_size(self, rows: int, mean_weight: float) -> Changes:
        """On counts, short steps would need thousands of trees, and have little noise to shrink away."""
        rate = {"learning_rate": _RATE_FOR_COUNTS} if mean_weight >= _MANY_IMPRESSIONS else {}
        return super().for_size(rows, mean_weight) | rate

    def most_rounds(self, settings: TreeSettings) -> int:
        return round(super().most_rounds(settings) * min(self.usual_rate / settings.learning_rate, 1))

    def for_more_rows(self, settings: TreeSettings, growth: float) -> Changes:
        """Larger trees, whose number early stopping must find again."""
        leaves = min(round(settings.leaves * growth**0.5), _MOST_LEAVES_AT_SCALE)
        return {"leaves": leaves, "trees": _MOST_TREES_AT_SCALE}


class ForestTuning(TreeTuning):
    """The tuning of a random forest."""

    search_space = (Dimension("leaves", 16, 1024), _MIN_ROWS, _COLUMN_SAMPLE)
    unused_settings = ("learning_rate",)


class AdaBoostTuning(TreeTuning):
    """The tuning of AdaBoost."""

    search_space = (
        Dimension("trees", 20, 400),
        Dimension("leaves", 2, 16),
        Dimension("learning_rate", 0.02, 0.5),
    )

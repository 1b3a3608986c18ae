"""Self-tuning: settles the open settings of each member on held-out rows.

Budgets count rows and passes, never seconds, so that a busy machine trains the same model.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map, share_threads
from ctr.dataset.rows import Batch, Rows
from ctr.members import Learner
from ctr.members.inputs import Feed
from ctr.members.trees import Forest
from ctr.model.spec import LearnerSettings, Spec
from ctr.training.descent import Descent, Judge, Trial
from ctr.training.encoding import cells
from ctr.training.fitting import grow_member
from ctr.training.holdout import Fold, HeldOut, coverage, has_both_classes

# A second start, for logs where interactions matter far more than usual. Small moves would not reach it.
_BOLD: dict[str, dict[str, Any]] = {
    "ftrl": {"inputs": "raw", "alpha": 0.25},
    "fm": {"inputs": "raw", "step": 0.15, "linear_step": 0.03, "l2": 0.02, "spread": 0.05},
    "probit": {"inputs": "raw", "variance": 0.08},
}
# Settings that are tried in this order, each multiplied or divided by its factor while that pays.
_KNOBS: dict[str, tuple[tuple[str, float], ...]] = {
    "ftrl": (("alpha", 2), ("leaf_alpha", 3), ("l2", 8), ("l1", 5)),
    "fm": (("step", 2), ("l2", 3), ("linear_step", 3)),
    "ffm": (("l2", 3), ("step", 1.6), ("linear_step", 3)),
    "probit": (("variance", 3), ("leaf_variance", 3)),
}
# With no more fields than this, FFM is cheap enough to try more factors.
_FEW_FIELDS = 16
# Tokens that each learner's search may learn from; FFM's count for one in every 8 fields.
_TOKEN_BUDGET = 150_000_000
_MOST_TREES = 1500
# Boosting that stops before the first count wants smaller trees; after the second, larger ones.
_FEW_TREES, _MANY_TREES = 60, 400
# Cells (rows times columns) that all folds together, and all bags together, may have.
_FOLD_CELLS, _BAG_CELLS = 2_500_000, 4_000_000
_MOST_BAGS = 4


def affordable_folds(spec: Spec, rows: Rows) -> int:
    return max(_FOLD_CELLS // cells(spec, rows), 1) if spec.search else 1


def fitted_to_size(spec: Spec, rows: Rows) -> Spec:
    """The open settings that follow from the size of the data alone."""
    sized = (
        {"bags": min(max(_BAG_CELLS // cells(spec, rows), 1), _MOST_BAGS)} if "gbdt" in spec.members else {}
    )
    sized |= {
        f"{name}.min_rows": max(len(rows) // 40, 1)
        for name in ("leaves", *spec.tree_members)
        if len(rows) < 800
    }
    return spec.settled({name: value for name, value in sized.items() if spec.is_open(name)})


def search(spec: Spec, folds: list[Fold], threads: int) -> tuple[Spec, HeldOut]:
    """The spec with its open settings settled, and each member's held-out logits under it."""
    label = np.concatenate([fold.tail_rows.labels for fold in folds])
    weight = np.concatenate([fold.tail_rows.weights for fold in folds])
    asked = spec
    if not has_both_classes(label):
        spec = replace(spec, search=False)  # it would only learn to be sure of the other class
    best: dict[str, Trial] = {}
    with progress.step("Tuning members", len(spec.members)) as advance:
        for name in spec.tree_members:
            best[name] = _search_trees(name, spec, folds, Judge(label, weight), threads)
            advance(1)
        names = sorted(spec.learners, key=lambda name: name != "ffm")  # the slowest starts first
        judge = Judge(label, weight, best[spec.tree_members[0]].logits if best else None)
        searches = (_LearnerSearch(name, spec, folds, judge) for name in names)
        for name, trial in zip(names, ordered_map(_LearnerSearch.run, searches, threads), strict=True):
            best[name] = trial
            advance(1)
    settled = replace(asked, **{name: trial.settings for name, trial in best.items()})
    logits = np.column_stack([best[name].logits for name in spec.members])
    return settled, HeldOut(logits, label, weight, coverage(folds[0].head.encoder, folds[0].tail_rows))


def _search_trees(name: str, spec: Spec, folds: list[Fold], judge: Judge, threads: int) -> Trial:
    stops_early = name == "gbdt" and spec.is_open("gbdt.trees")

    def attempt(**changes: Any) -> Trial:
        settings = replace(getattr(spec, name), **changes)
        tried = replace(spec, **{name: replace(settings, trees=_MOST_TREES) if stops_early else settings})

        def grow(fold: Fold, threads: int) -> Forest:
            return grow_member(name, tried, fold.head.encoded, threads, fold.tail if stops_early else None)

        forests = share_threads(grow, folds, len(folds), threads)
        if stops_early:  # the final model has more rows to learn from
            settings = replace(settings, trees=math.ceil(1.15 * np.mean([len(forest) for forest in forests])))
        return judge.trial(
            settings, [each.score(f.tail.matrix) for each, f in zip(forests, folds, strict=True)]
        )

    trials = [attempt()]
    if stops_early and spec.is_open("gbdt.leaves"):
        if trials[0].settings.trees < _FEW_TREES:
            trials.append(attempt(leaves=spec.gbdt.leaves // 4))
        elif trials[0].settings.trees > _MANY_TREES:
            trials.append(attempt(leaves=spec.gbdt.leaves * 3))
    return min(trials, key=lambda trial: trial.losses.sum())


class _LearnerSearch(Descent):
    def __init__(self, name: str, spec: Spec, folds: list[Fold], judge: Judge) -> None:
        super().__init__(name, spec, judge, _TOKEN_BUDGET)
        self.folds = folds
        self.fields = Feed(name, spec.learners[name], spec, folds[0].head.encoder).layout.fields
        self.batches: dict[str, list[tuple[Batch, Batch]]] = {}

    def run(self) -> Trial:
        self.start(self.spec.learners[self.name])
        if bold := {name: value for name, value in _BOLD.get(self.name, {}).items() if self._is_open(name)}:
            self.improves(bold)
        if self.name == "ffm" and self._is_open("factors") and self.fields <= _FEW_FIELDS:
            self.improves({"factors": 3 * self.spec.ffm.factors})
        for knob, factor in _KNOBS[self.name]:
            if self._is_open(knob):  # many epochs suggest that the step is too small
                first = factor if self.best.settings.epochs > 3 else 1 / factor
                self.climbs(knob, first, 1 / first)
        if self._is_open("inputs") and self.spec.uses_leaves:
            self.improves({"inputs": "raw" if self.best.settings.inputs == "both" else "both"})
        return self.best

    def lessons(self, settings: LearnerSettings) -> tuple[list[tuple[Learner, Batch, Batch]], float]:
        feeds = [Feed(self.name, settings, self.spec, fold.head.encoder) for fold in self.folds]
        if settings.inputs not in self.batches:
            pairs = zip(feeds, self.folds, strict=True)
            made = [(feed.batch(fold.head.encoded), feed.batch(fold.tail)) for feed, fold in pairs]
            self.batches = {settings.inputs: made}
        batches = self.batches[settings.inputs]
        cost = sum(len(head.slot) for head, _ in batches) * (self.fields / 8 if self.name == "ffm" else 1)
        return [(feed.learner(), *pair) for feed, pair in zip(feeds, batches, strict=True)], cost

    def _is_open(self, setting: str) -> bool:
        applies = self.best.settings.inputs != "raw" or not setting.startswith("leaf_")
        return applies and self.spec.is_open(f"{self.name}.{setting}")

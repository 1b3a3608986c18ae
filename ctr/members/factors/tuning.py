"""How FM and FFM are tuned."""

from collections.abc import Mapping
from typing import Any

from ctr.members.learner import INPUTS, LearnerTuning
from ctr.members.member import Layout
from ctr.members.tuning import Changes, Density, Dimension, Search

# With no more fields than this, FFM is cheap enough to try more factors.
_FEW_FIELDS = 16
_LINEAR_STEP_AT_SCALE = 0.05
_L2 = Dimension("l2", 1e-5, 1.0, factor=3)
_LINEAR_STEP = Dimension("linear_step", 1e-3, 0.2, factor=3)
_SPREAD = Dimension("spread", 5e-3, 0.1)
# Long embeddings that start near 0 and take long steps, so that they grow one direction at a time.
# Chosen on a split of MovieLens-1M's training rows, where halving or doubling any costs under 1%.
_DENSE = {"inputs": "raw", "linear_step": 0.1, "l2": 0.015, "spread": 0.01}


class _FactorTuning(LearnerTuning):
    regulariser = "l2"

    def for_more_rows(self, settings: Any, growth: float) -> Changes:
        """On few rows a short linear step stands in for a penalty, so more rows get a longer one."""
        longer = min(settings.linear_step * growth**0.5, _LINEAR_STEP_AT_SCALE)
        changes = {"l2": settings.l2 / growth**0.5, "linear_step": max(longer, settings.linear_step)}
        return super().for_more_rows(settings, growth) | changes

    def for_narrow_rows(self, settings: Any, narrowing: float) -> Changes:
        return {"linear_step": settings.linear_step * narrowing**0.5}


class FMTuning(_FactorTuning):
    """The tuning of the plain factorization machine."""

    search_space = (
        Dimension("step", 1e-3, 0.6, factor=2),
        _L2,
        _LINEAR_STEP,
        Dimension("factors", 4, 32),
        _SPREAD,
        INPUTS,
    )
    second_start: Mapping[str, Any] = {
        "inputs": "raw",
        "step": 0.15,
        "linear_step": 0.03,
        "l2": 0.02,
        "spread": 0.05,
    }

    def dense_starts(self, density: Density) -> list[Changes]:
        start = _DENSE | {"factors": 64, "step": 0.35}
        return [start, start | {"columns": density.ids}] if density.ids else [start]

    def token_cost(self, settings: Any, layout: Layout) -> float:
        return max(settings.factors / 32, 1)

    def for_narrow_rows(self, settings: Any, narrowing: float) -> Changes:
        steps = {"step": settings.step * narrowing, "l2": settings.l2 / narrowing**2}
        return super().for_narrow_rows(settings, narrowing) | steps


class FFMTuning(_FactorTuning):
    """The tuning of the field-aware factorization machine."""

    search_space = (
        _L2,
        Dimension("step", 1e-3, 0.6, factor=1.6),
        _LINEAR_STEP,
        Dimension("factors", 2, 8),
        _SPREAD,
        INPUTS,
    )

    def search(self, search: Search) -> None:
        if search.fields <= _FEW_FIELDS:
            search.try_changes({"factors": 3 * search.best.factors})
        super().search(search)

    def dense_starts(self, density: Density) -> list[Changes]:
        return [_DENSE | {"factors": 16, "step": 0.6}]

    def token_cost(self, settings: Any, layout: Layout) -> float:
        return layout.fields * settings.factors / 32

"""A coordinate search over one member's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ctr.members.member import DivergedError
from ctr.members.tuning import Density
from ctr.model.settings import Settings
from ctr.training.job import Job
from ctr.training.tuning.evaluator import Candidate, Evaluator

_MOST_STEPS = 4


@dataclass
class Climb:
    """Multiplies a setting by a factor while that helps. If the first step does not, it tries the next."""

    setting: str
    factors: tuple[float, ...]
    """Those that are still to be tried. The climb is over when none is left."""
    steps: int = 0

    def next_change(self, best: Any) -> dict[str, Any]:
        """Return the change to try next, given the best settings so far."""
        value = getattr(best, self.setting)
        return {self.setting: type(value)(value * self.factors[0])}

    def record(self, has_helped: bool) -> None:
        """Note whether that change was kept."""
        self.steps += has_helped
        if self.steps == _MOST_STEPS:
            self.factors = ()
        else:
            self.factors = self.factors[:1] if has_helped else self.factors[1:]


class MemberSearch:
    """A `ctr.members.tuning.Search` for one member of `settings`. Making it runs the first trial.

    No trial starts once the trials so far have cost `budget`.
    """

    def __init__(
        self,
        member: str,
        settings: Settings,
        job: Job,
        evaluator: Evaluator,
        budget: float = math.inf,
        density: Density | None = None,
        fields: int = 0,
    ) -> None:
        self.member = member
        self.kind = settings.kind_of(member)
        self.job = job
        self.evaluator = evaluator
        self.density = density
        self.fields = fields
        self.has_leaves = settings.uses_leaves
        self.stops_early = job.stops_early(member, settings)
        (self.best_trial,) = evaluator.run([Candidate(settings.of_member(member), self.stops_early)])
        self.budget = budget - self.best_trial.cost

    @property
    def best(self) -> Any:
        return self.best_trial.settings

    def is_tunable(self, name: str) -> bool:
        has_effect = name not in self.kind.tuning.leaf_settings or self.kind.inputs(self.best).leaves
        return has_effect and self.job.is_tunable(f"{self.member}.{name}")

    def try_changes(self, changes: Mapping[str, Any], errors: float = 1) -> bool:
        settings = replace(self.best, **{name: changes[name] for name in changes if self.is_tunable(name)})
        lacks_leaves = self.kind.inputs(settings).leaves and not self.has_leaves
        if self.budget <= 0 or settings == self.best or lacks_leaves:
            return False
        try:
            (trial,) = self.evaluator.run([Candidate(settings, self.stops_early)])
        except DivergedError:
            return False
        self.budget -= trial.cost
        if trial.beats(self.best_trial, errors):
            self.best_trial = trial
        return self.best_trial is trial

    def climb(self, name: str, *factors: float) -> bool:
        climb = Climb(name, factors)
        while climb.factors:
            climb.record(self.try_changes(climb.next_change(self.best)))
        return climb.steps > 0

"""Tunes the online members of a large log on all its training rows, where a sample would mislead.

In a sample every id is rarer, so long embeddings seem useless. In a race's first heat, several settings of
each member learn from the same passes over the real rows. Later heats try less or more regularisation for
the members that are near the lead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ctr.dataset.rows import Array, Rows
from ctr.members import MEMBERS
from ctr.members.inputs import MemberInputs
from ctr.model.ensemble import Ensemble
from ctr.model.settings import Settings
from ctr.training.backend import Trainer
from ctr.training.encoding import LEARNER_SHARE, VOCABULARY_SHARE
from ctr.training.schedule import EncodingSchedule
from ctr.training.stacking import validation_logits
from ctr.training.tuning.evaluator import CLOSE, Candidate, EpochEvaluator
from ctr.training.tuning.member_search import Climb
from ctr.training.tuning.search import SearchResult, SearchTask
from ctr.training.tuning.trials import Scorer, Trial

_FACTOR = 2.5


def race(
    trainer: Trainer, schedule: EncodingSchedule, start: SearchResult, task: SearchTask, valid: Rows
) -> SearchResult:
    """Return `start` with the winning settings and trial of each online member. The members are not kept."""
    settings = start.settings
    job = task.job
    evaluator = _RaceEvaluator(trainer, schedule, settings, valid, is_dense=bool(task.density))
    winners: dict[str, Trial] = {}

    def run_heat(entrants: Sequence[tuple[str, Any]]) -> list[Trial]:
        candidates = [Candidate(table, job.stops_early(name, settings)) for name, table in entrants]
        trials = evaluator.run(candidates, rivals=list(winners.values()))
        for (name, _), trial in zip(entrants, trials, strict=True):
            if name not in winners or trial.beats(winners[name], errors=1):
                winners[name] = trial
        return trials

    first_heat = run_heat(
        trainer.read("Making tables", partial(_first_entrants, settings=settings, task=task))
    )
    budget = max(sum(trial.cost for trial in first_heat) / 2, task.plan.race_tokens)
    regularisers = {name: settings.kind_of(name).tuning.regulariser for name in winners}
    climbs = {
        name: Climb(setting, (1 / _FACTOR, _FACTOR))
        for name, setting in regularisers.items()
        if setting and job.is_tunable(f"{name}.{setting}")
    }
    for _ in range(task.plan.race_heats - 1):
        leading_loss = min(trial.loss for trial in winners.values())
        entrants = []
        for name in sorted(climbs, key=lambda name: winners[name].cost):
            best = winners[name]
            if climbs[name].factors and best.loss < (1 + CLOSE) * leading_loss and best.cost <= budget:
                budget -= best.cost
                entrants.append((name, replace(best.settings, **climbs[name].next_change(best.settings))))
        if not entrants:
            break
        for (name, _), trial in zip(entrants, run_heat(entrants), strict=True):
            climbs[name].record(winners[name] is trial)
    settings = settings.changed({name: trial.settings for name, trial in winners.items()})
    trainer.set_members(settings)
    return SearchResult(settings, start.trials | winners)


class _RaceEvaluator(EpochEvaluator):
    """Evaluates candidates as further members of the model in training, wherever that is kept."""

    def __init__(
        self, trainer: Trainer, schedule: EncodingSchedule, settings: Settings, valid: Rows, is_dense: bool
    ) -> None:
        super().__init__(Scorer.of(valid, settings.metric), is_dense)
        self.trainer = trainer
        self.schedule = schedule
        self.settings = settings
        self.valid = valid

    def _start(self, settings: Mapping[str, Any]) -> dict[str, float]:
        stack = self.settings
        self.trainer.set_members(stack)  # frees the last heat's tables before this one's are made
        heat = replace(
            stack, members=(*stack.members, *settings), member_tables={**stack.member_tables, **settings}
        )
        self.trainer.set_members(heat, untrained=list(settings))
        return self.trainer.read("Making tables", partial(_pass_costs, rows=self.schedule.log.size))

    def _learn(self, names: Sequence[str], epoch: int) -> None:
        self.trainer.learn(self.schedule, names, f"Racing settings, pass {epoch}", will_repeat=True)

    def _logits(self, names: Sequence[str]) -> dict[str, Array]:
        return self.trainer.read(
            "Scoring validation rows", partial(validation_logits, rows=self.valid, members=names)
        )


def _first_entrants(ensemble: Ensemble, settings: Settings, task: SearchTask) -> list[tuple[str, Any]]:
    """Return each online member's present settings, and then its dense starts as far as memory allows."""

    def table_bytes(table: Any) -> int:
        kind = MEMBERS[table.kind]
        layout = MemberInputs(kind.inputs(table), ensemble.encoder, settings.leaves, ensemble.rules).layout
        return layout.slots * kind.slot_bytes(table, layout)

    entrants = [(name, settings.of_member(name)) for name in settings.online_members]
    room = (VOCABULARY_SHARE + LEARNER_SHARE) * settings.memory_bytes - ensemble.encoder.vocabulary_bytes
    room -= sum(table_bytes(table) for _, table in entrants)
    for name in settings.online_members:
        for start in settings.kind_of(name).tuning.dense_starts(task.density) if task.density else ():
            table = settings.changed(task.job.tunable({name: start})).of_member(name)
            is_new = all(replace(table, epochs=other.epochs) != other for _, other in entrants)
            if is_new and table_bytes(table) <= room:
                room -= table_bytes(table)
                entrants.append((name, table))
    return entrants


def _pass_costs(ensemble: Ensemble, rows: int) -> dict[str, float]:
    """Return about what a pass over this many rows costs each member, in a linear model's tokens."""
    costs = {}
    for name, member in ensemble.members.items():
        tokens = sum(len(place.fields) for place in ensemble.inputs[name].placements.values())
        costs[name] = rows * tokens * member.tuning.token_cost(member.settings, member.layout)
    return costs

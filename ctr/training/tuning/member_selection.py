"""Leaves out the members that get no weight in the stack, unless the user has named the members."""

import logging
from dataclasses import replace

import numpy as np

from ctr.errors import SettingError
from ctr.model.applicability import check_applicable, without_inapplicable
from ctr.model.settings import Settings
from ctr.model.spec import Overrides
from ctr.training.stacking import fit_stacker
from ctr.training.tuning.search import SearchResult, SearchTask

# A member is idle if it makes less than this share of the deviation of the stack's logits.
_LEAST_SHARE = 0.02


def without_idle_members(result: SearchResult, task: SearchTask) -> SearchResult:
    """Return the result without its idle members, once it has predictions by which to tell."""
    predictions = result.predictions
    if predictions is None or not task.job.is_tunable("members"):
        return result
    members = result.settings.members
    weights = fit_stacker(predictions, result.settings, task.profile.base_logit).weights
    spreads = weights * np.array([predictions.logits[name].std() for name in members])
    idle = [
        name for name, spread in zip(members, spreads, strict=True) if spread <= _LEAST_SHARE * spreads.sum()
    ]
    settings = result.settings
    # The trees go last, since they are needed as long as any learner takes their leaves.
    for name in reversed(idle):
        settings = without_member(name, settings, task.job.overrides) or settings
    if dropped := [name for name in members if name not in settings.members]:
        logging.getLogger("ctr").info(f"Left out, having no weight in the stack: {', '.join(dropped)}.")
    return replace(result, settings=settings)


def without_member(member: str, settings: Settings, overrides: Overrides) -> Settings | None:
    """Return the settings without a member, or `None` if it is needed.

    It is needed if it is the last online member, if learners take its leaves, or if a given setting does.
    """
    if settings.online_members == (member,):
        return None
    lean = replace(settings, members=tuple(name for name in settings.members if name != member))
    if not lean.uses_matrix and any(lean.inputs_of(name).leaves for name in lean.members):
        return None
    lean = without_inapplicable(lean, keep=overrides.given)
    try:
        check_applicable(lean, overrides)
    except SettingError:
        return None
    return lean

"""Which members a stack has, where the user has not said: those likely to pay, then those that do."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ctr.errors import SettingError
from ctr.members.factors import FM
from ctr.members.net import Net
from ctr.members.search_space import Density
from ctr.model.spec import Spec
from ctr.training.validation import Predictions, fit_stacker

# On real logs of 25,000 to 42,000 rows, a network added at most 0.15% to the stack, and often hurt.
_LEAST_ROWS_FOR_A_NET = 50_000
# A member is idle if it makes less than this share of the deviation of the stack's logits.
_LEAST_SHARE = 0.02
_ON_IDS = "fm_ids"


def with_likely_members(spec: Spec, density: Density | None, rows: int) -> tuple[Spec, Density | None]:
    """For a large dense log, add a network, and an FM in which only the dense ids interact.

    The density is returned without the ids if that FM has them, so that no other member becomes its twin.
    """
    if density is None or rows < _LEAST_ROWS_FOR_A_NET or not spec.is_tunable("members"):
        return spec, density
    net, fm = Net.defaults.kind, FM.defaults.kind
    tables = {net: Net.for_rows(rows), _ON_IDS: {"kind": fm} | FM.dense_starts(density)[-1]}
    return spec.resolved({"members": (*spec.members, _ON_IDS, net)} | tables), replace(density, ids=())


def without_idle_members(spec: Spec, asked: Spec, predictions: Predictions, base_logit: float) -> Spec:
    """`spec` less the members that get no weight. `asked` is the user's own spec.

    A member stays if another needs it, if the user has given it a setting, or if it is the last online one.
    """
    if not asked.is_tunable("members"):
        return spec
    weights = fit_stacker(predictions, spec, base_logit).weights
    parts = weights * np.array([predictions.logits[name].std() for name in spec.members])
    idle = [name for name, own in zip(spec.members, parts, strict=True) if own <= _LEAST_SHARE * parts.sum()]
    lean = spec
    # The trees go last, since they are needed as long as any learner takes their leaves.
    for name in reversed(idle):
        with suppress(SettingError):
            if lean.online_members != (name,):
                lean = lean.without(name)
    if dropped := [name for name in spec.members if name not in lean.members]:
        logging.getLogger("ctr").info(f"Left out, having no weight in the stack: {', '.join(dropped)}.")
    return lean

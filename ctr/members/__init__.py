"""Online learners over ragged tokens, each a small class over its compiled kernel."""

from ctr.members.base import Layout, Learner
from ctr.members.factors import FFM, FM
from ctr.members.ftrl import FTRL
from ctr.members.probit import Probit

LEARNERS: dict[str, type[Learner]] = {"ftrl": FTRL, "fm": FM, "ffm": FFM, "probit": Probit}

__all__ = ["FFM", "FM", "FTRL", "LEARNERS", "Layout", "Learner", "Probit"]

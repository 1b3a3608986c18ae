"""Online learners over ragged tokens, each a small class over its compiled kernel."""

from ctr.learners.base import Layout, Learner
from ctr.learners.factors import FFM, FM
from ctr.learners.ftrl import FTRL
from ctr.learners.probit import Probit

LEARNERS: dict[str, type[Learner]] = {"ftrl": FTRL, "fm": FM, "ffm": FFM, "probit": Probit}

__all__ = ["FFM", "FM", "FTRL", "LEARNERS", "Layout", "Learner", "Probit"]

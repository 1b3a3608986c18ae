"""The models that a stack is made of. Importing this package registers the built-in ones."""

from ctr.members import factors, ftrl, net, probit  # noqa: F401
from ctr.members.member import MEMBERS, Inputs, Layout, Member, MemberSettings, register_member
from ctr.members.protocols import BatchLearner, Explainable, Mergeable, OnlineLearner, Validation
from ctr.members.trees import members  # noqa: F401
from ctr.members.tuning import Dimension, EarlyStopping, OnlineTuning, Tuning

__all__ = [
    "MEMBERS",
    "BatchLearner",
    "Dimension",
    "EarlyStopping",
    "Explainable",
    "Inputs",
    "Layout",
    "Member",
    "MemberSettings",
    "Mergeable",
    "OnlineLearner",
    "OnlineTuning",
    "Tuning",
    "Validation",
    "register_member",
]

"""The models that a stack is made of. Importing this package registers the built-in ones."""

from ctr.members import factors, ftrl, net, probit  # noqa: F401
from ctr.members.member import MEMBERS, Inputs, Layout, Member, MemberSettings, Validation, register_member
from ctr.members.search_space import Dimension, EarlyStopping
from ctr.members.trees import members  # noqa: F401

__all__ = [
    "MEMBERS",
    "Dimension",
    "EarlyStopping",
    "Inputs",
    "Layout",
    "Member",
    "MemberSettings",
    "Validation",
    "register_member",
]

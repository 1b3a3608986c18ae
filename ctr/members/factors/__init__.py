"""Factorization machines, plain and field-aware."""

from ctr.members.factors.members import FFM, FM, FactorSettings

__all__ = ["FFM", "FM", "FactorSettings"]

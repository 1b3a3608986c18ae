"""Keeps a broken feed from the model, and a harmed model from being published."""

from ctr.streaming.guard.guard import Guard, GuardNotes
from ctr.streaming.guard.referee import Referee, Verdict
from ctr.streaming.guard.withheld import Withheld

__all__ = ["Guard", "GuardNotes", "Referee", "Verdict", "Withheld"]

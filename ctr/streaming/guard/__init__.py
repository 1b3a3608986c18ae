"""The gate between a feed and the model: rows are learned, and so published, only once they are plausible."""

from ctr.streaming.guard.guard import Guard, GuardNotes
from ctr.streaming.guard.withheld import Withheld

__all__ = ["Guard", "GuardNotes", "Withheld"]

"""Seeded synthetic click logs of any size, with known true probabilities.

>>> train = frame(Simulation(rows=1000))
>>> test = frame(Simulation(rows=200, start=1000, truth=True))
>>> int(test["id"].iloc[0]), "true_probability" in test
(1000, True)
"""

from ctr.simulate.files import write, write_events
from ctr.simulate.log import chunks, frame, offers
from ctr.simulate.settings import Simulation

__all__ = ["Simulation", "chunks", "frame", "offers", "write", "write_events"]

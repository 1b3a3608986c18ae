"""What a log's times and groups mean for training on it."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from ctr.dataset.order import NO_TIME, instants
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.schema import Schema

# The seconds of each time feature's cycle, and how many values it takes.
_CYCLES = {"hour": (86_400, 24), "weekday": (7 * 86_400, 7)}
# A cycle's values must each have come round this often on average; otherwise they are only dates.
_LEAST_TURNS = 1.5
# If one instant has more of the rows than this, rows that had to wait for the next would learn too little.
_MOST_OF_AN_INSTANT = 0.35


@dataclass(frozen=True)
class Profile:
    schema: Schema
    base_rate: float
    timed: bool
    """Whether the rows have more than one time."""
    start: float | None
    """The first time, if the clock is fine enough to say which rows came before which."""
    unused: tuple[str, ...]
    """Time features that the log is too short for."""

    @property
    def causal(self) -> bool:
        """Whether a row's features may come only from rows before it, and not from all the others."""
        return self.timed or self.schema.group is not None

    @staticmethod
    def of(schema: Schema, sample: Rows, base_rate: float, crosses: tuple[tuple[str, ...], ...]) -> "Profile":
        """Time features in the user's own `crosses` are always used."""
        timed, start = False, None
        if sample.time is not None:
            times, counts = np.unique(instants(sample), return_counts=True)
            timed = len(times) > 1
            if counts.max() <= _MOST_OF_AN_INSTANT * len(sample):
                start = float(times[times > NO_TIME][0])
        unused, named = [], {name for cross in crosses for name in cross}
        for column, part in product(schema.names("time"), _CYCLES):
            name = f"{column}:{part}"
            keys = sample.keys[:, schema.key_names.index(name)]
            if name not in named and not _holds(part, keys, sample.time if column == schema.time else None):
                unused.append(name)
        return Profile(schema, base_rate, timed, start, tuple(unused))


def _holds(part: str, keys: Array, time: Array | None) -> bool:
    """Whether a time feature's values have come round more than once.

    Only the hour and weekday are kept of a time that does not order the rows, so that must show them all.
    """
    seconds, values = _CYCLES[part]
    seen = len(np.unique(keys[keys != MISSING_KEY]))
    if time is None:
        return seen > 1 if part == "hour" else seen == values
    steps = np.unique(time[np.isfinite(time)] // (seconds // values))
    return seen > 1 and len(steps) >= _LEAST_TURNS * seen

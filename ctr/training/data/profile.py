"""What a log's times and groups mean for training on it."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from ctr.dataset.order import NO_TIME, event_times
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.features.id_tables import IdTable
from ctr.metrics.entropy import log_odds
from ctr.schema import Schema

# The seconds of each time feature's cycle, and how many values it takes.
_CYCLES = {"hour": (86_400, 24), "weekday": (7 * 86_400, 7)}
# A cycle's values must each have come round this often on average; otherwise they are only dates.
_LEAST_TURNS = 1.5
# If one instant has more of the rows than this, rows that had to wait for the next would learn too little.
_MOST_OF_AN_INSTANT = 0.35
_STRAY = 0.001  # the share of rows at each end whose times may be wrong
_LEAST_RECURRENCE = 0.25


@dataclass(frozen=True)
class Profile:
    """A log's schema and click rate, and how far its times can be relied on."""

    schema: Schema
    base_rate: float
    timed: bool
    """Whether the rows have more than one time."""
    period: tuple[float, float] | None
    """The first and last time, if the clock is fine enough to say which rows came before which."""
    unused: tuple[str, ...]
    """What the members do not see: time features that the log is too short for, ids that its clock is too
    coarse for, and monotone numbers."""
    id_tables: tuple[IdTable, ...] = ()

    @property
    def base_logit(self) -> float:
        return log_odds(self.base_rate)

    @property
    def causal(self) -> bool:
        """Whether a row's features may come only from rows before it, and not from all the others."""
        return self.timed or self.schema.group is not None

    @staticmethod
    def of(schema: Schema, sample: Rows, base_rate: float, crosses: tuple[tuple[str, ...], ...]) -> "Profile":
        """Profile a log from its sample. Time features in the user's own `crosses` are always used."""
        timed = False
        period = None
        unused = []
        if sample.time is not None:
            times = event_times(sample)
            counts = np.unique(times, return_counts=True)[1]
            timed = len(counts) > 1
            if counts.max() <= _MOST_OF_AN_INSTANT * len(sample):
                first, last = np.quantile(times[times > NO_TIME], (_STRAY, 1 - _STRAY), method="nearest")
                period = float(first), float(last)
            elif timed:
                # Leave out ids that recur only within an instant, where the true order of rows is unknown.
                ids = zip(schema.names("category", "integer"), sample.keys.T, strict=False)
                is_last = times == times.max()
                unused = [name for name, keys in ids if recurrence(keys, is_last) < _LEAST_RECURRENCE]
        named = {name for cross in crosses for name in cross}
        for column, part in product(schema.names("time"), _CYCLES):
            name = f"{column}:{part}"
            keys = sample.keys[:, schema.key_names.index(name)]
            if name not in named and not _repeats(part, keys, sample.time if column == schema.time else None):
                unused.append(name)
        return Profile(schema, base_rate, timed, period, (*unused, *schema.monotone_names))


def _repeats(part: str, keys: Array, time: Array | None) -> bool:
    """Return whether the values of a time feature, the hour or the weekday, come round more than once.

    Without `time`, all that is known of the column is those values, so every weekday must be among them.
    """
    seconds, values = _CYCLES[part]
    seen = len(np.unique(keys[keys != MISSING_KEY]))
    if time is None:
        return seen > 1 if part == "hour" else seen == values
    steps = np.unique(time[np.isfinite(time)] // (seconds // values))
    return seen > 1 and len(steps) >= _LEAST_TURNS * seen


def recurrence(keys: Array, is_last: Array) -> float:
    """Return how often the last rows' ids occur in the others, relative to a random cut of the rows."""
    at_random = np.random.default_rng(0).permutation(is_last)
    later, anywhere = (np.isin(keys[cut], keys[~cut]).mean() for cut in (is_last, at_random))
    return float(later / anywhere) if anywhere else 1.0

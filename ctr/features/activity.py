"""Recent activity: how much each id has been shown and clicked lately, and when it first and last came.

A row's activity depends on the moment at which the row is served. So it is computed then, and travels with
the row in `Rows.activity` until the row is learned. Rows that bring none read the counters as they stand.
"""

from collections.abc import Sequence

import numpy as np

from ctr._core.jit import kernel
from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import SettingError, suggest
from ctr.features.block import Block, Context, Feature, register_block
from ctr.features.counters import NEVER, PLAUSIBLE_GAP, Additions, Counters, Readings
from ctr.features.crosses import hash_crosses, padded_parts
from ctr.schema import Schema

Keys = tuple[tuple[str, ...], ...]
"""What activity is counted for. Each key is one column of ids, or several whose ids are joined."""

# On validation rows of a news log, five half-lives did no better than four, and three were 0.2% worse.
HALF_LIVES = 4
_SHORTEST_HALF_LIFE = 600.0  # seconds, unless the log is shorter than a week
# A share of the traffic holds steady as traffic rises and falls. It was 0.5% better there than a count.
SHOWN_STATISTICS: tuple[str, ...] = (
    *(f"share of traffic {number + 1}" for number in range(HALF_LIVES)),
    "impressions",
    "time since first shown",
    "time since last shown",
)
CLICKED_STATISTICS: tuple[str, ...] = tuple(f"recent rate {number + 1}" for number in range(HALF_LIVES))
_RATE_PRIOR = 10.0  # rows at the base rate; 5 and 20 did about as well
_MOST_SECONDS = 2**31 - 1
_WORDS_PER_ID = 2 * 4 + 3 * (HALF_LIVES + 1)
BYTES_PER_ID = 4 * _WORDS_PER_ID


class Activity:
    """Two tables of decayed counts for each key: one of impressions, and one of labels, which come later.

    A row's features are first those of its impressions and then those of its labels. Each part begins with
    its table's staleness, so that one model can serve with fresh counts, with stale labels, or frozen.

    Attributes:
        origin: The epoch seconds from which the tables count time.
        shown: The impressions of each key, and last of all rows together.
        clicked: The weight of each key's labelled rows, and the weight of their clicks.
    """

    def __init__(self, schema: Schema, keys: Keys, state: State) -> None:
        self.schema = schema
        self.keys = keys
        self._parts = padded_parts([*(_positions(key, schema) for key in keys), ()])
        self.origin, self.base_rate = checked(state, "constants", np.float64, 2).tolist()
        half_lives = checked(state, "half_lives", np.float64, HALF_LIVES)
        ensure(((half_lives > 0) & (half_lives < _MOST_SECONDS)).all(), "a half-life is impossible")
        self.shown = Counters(part(state, "shown"), len(keys) + 1, 1, half_lives)
        self.clicked = Counters(part(state, "clicked"), len(keys) + 1, 2, half_lives)

    @staticmethod
    def empty(
        schema: Schema, keys: Keys, sizes: Sequence[int], period: tuple[float, float], base_rate: float
    ) -> "Activity":
        """Return counters with room for `sizes[i]` ids of key i, whose half-lives suit a log of `period`."""
        start, end = period
        longest = min(max((end - start) / 2, 1.0), _MOST_SECONDS / 2)
        half_lives = np.geomspace(min(longest / 500, _SHORTEST_HALF_LIFE), longest, HALF_LIVES).round(3)
        return Activity(schema, keys, _empty_state(sizes, np.floor(start), base_rate, half_lives))

    def emptied(self) -> "Activity":
        """Return counters of the same size that have counted nothing."""
        state = _empty_state(self.shown.sizes[:-1], self.origin, self.base_rate, self.shown.half_lives)
        return Activity(self.schema, self.keys, state)

    def state(self) -> State:
        tables = nest({"shown": self.shown.state(), "clicked": self.clicked.state()})
        return tables | _constants(self.origin, self.base_rate, self.shown.half_lives)

    @property
    def last_shown(self) -> float:
        """The epoch seconds of the latest impression that was counted."""
        return self.origin + self.shown.latest

    def is_plausible(self, rows: Rows) -> Array:
        """Return whether each training row is dated no later than about the end of its log's period."""
        half_span = self.shown.half_lives[-1]
        return ~rows.later_than(self.origin + (2 + PLAUSIBLE_GAP) * half_span)

    def features(self, rows: Rows, counting: bool | Array = False, learning: bool = False) -> Array:
        """Return each row's features.

        `counting` says whether each row is then counted as an impression, and with `learning` its label is
        added. Rows of the same second never see each other. With neither, nothing is changed.
        """
        ids, time = self.ids(rows), self._serving_seconds(rows, learning)
        impressions = None if counting is False else _impressions(ids, time, rows.are_impressions & counting)
        labels = _labels(ids, time, rows) if learning else None
        return self._features(self.shown.read(ids, time, impressions), self.clicked.read(ids, time, labels))

    def features_while_learning(self, rows: Rows, labelled: Rows, known: Array) -> Array:
        """Count `rows`, and add `labelled`. Return the features of each row i after `known[i]` labels."""
        ids, time = self.ids(rows), self._serving_seconds(rows, learning=False)
        labels = _labels(self.ids(labelled), self._seconds(labelled), labelled)
        return self._features(
            self.shown.read(ids, time, _impressions(ids, time, rows.are_impressions)),
            self.clicked.read(ids, time, labels, known),
        )

    def features_as_of(self, rows: Rows, log: Rows, known: Array) -> Array:
        """Add the labelled rows of `log`. Return the features of each row i after the first `known[i]`."""
        ids, time = self.ids(rows), self._seconds(rows)
        log_ids, log_time = self.ids(log), self._seconds(log)
        return self._features(
            self.shown.read(ids, time, _impressions(log_ids, log_time, log.are_impressions), known),
            self.clicked.read(ids, time, _labels(log_ids, log_time, log), known),
        )

    def add_impressions(self, rows: Rows) -> None:
        self.shown.add(_impressions(self.ids(rows), self._seconds(rows), rows.are_impressions))

    def add_labels(self, rows: Rows) -> None:
        self.clicked.add(_labels(self.ids(rows), self._seconds(rows), rows))

    def ids(self, rows: Rows) -> Array:
        """Return each row's id for each key, and last one that all rows share."""
        ids = np.empty((len(rows), len(self._parts)), KEY)
        hash_crosses(rows.keys, self._parts, ids)
        ids[:, -1] = 1
        return ids

    def _serving_seconds(self, rows: Rows, learning: bool) -> Array:
        # Only here are requests whole. Otherwise a row's time would depend on where its batch began.
        if rows.request is not None and (self.schema.slate or (learning and self.schema.request_ids)):
            return _first_in_request(self._seconds(rows), rows.request)
        return self._seconds(rows)

    def _seconds(self, rows: Rows) -> Array:
        seconds = np.full(len(rows), NEVER, np.int32)
        if rows.time is not None:
            _whole_seconds(np.ascontiguousarray(rows.time), self.origin, seconds)
        return seconds

    def _features(self, shown: Readings, clicked: Readings) -> Array:
        keys = len(self.keys)
        features = np.empty((len(shown.sums), shown_width(keys) + 1 + keys * HALF_LIVES), NUMBER)
        _write_features(
            shown.sums, shown.staleness, shown.since_first, shown.since_last, clicked.sums, clicked.staleness,
            self.base_rate, features,
        )  # fmt: skip
        return features


def shown_width(keys: int) -> int:
    """Return how many of the features need no labels. They come first, and the labels' staleness is next."""
    return 1 + keys * len(SHOWN_STATISTICS)


def activity_features(schema: Schema, keys: Keys) -> tuple[Feature, ...]:
    """Return the names of the columns of `Rows.activity`."""
    if not keys:
        return ()
    return (
        (str(schema.time), "staleness of impressions"),
        *((key_name(key), statistic) for key in keys for statistic in SHOWN_STATISTICS),
        (str(schema.time), "staleness of labels"),
        *((key_name(key), statistic) for key in keys for statistic in CLICKED_STATISTICS),
    )


def key_name(key: tuple[str, ...]) -> str:
    """Return what a key is called in the names of features, and in messages."""
    return " x ".join(key)


def key_sources(name: str, keys: Keys) -> tuple[str, ...]:
    """Return the columns of the key that has this name, or else the name alone."""
    return next((key for key in keys if key_name(key) == name), (name,))


@register_block
class ActivityBlock(Block):
    """The block that gives the trees each row's recent activity, which `Encoder.with_context` has added.

    Attributes:
        activity: The counters. Training sets them last, since its rows all bring their own features.
    """

    name = "activity"
    activity: Activity

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.keys = (context.settings.activity or ()) if context.has_matrix else ()
        self.features = activity_features(context.schema, self.keys)
        if self.keys:
            self.activity = Activity.empty(context.schema, self.keys, [0] * len(self.keys), (0, 0), 0.5)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        matrix[:, start : start + len(self.features)] = rows.activity

    def sources(self, name: str) -> tuple[str, ...]:
        return key_sources(name, self.keys)

    def state(self) -> State:
        return self.activity.state()

    def load(self, state: State) -> None:
        if self.keys:
            self.activity = Activity(self.context.schema, self.keys, state)


def _positions(key: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    """Check a key from the settings, and return the positions of its columns in `Rows.keys`."""
    if not 1 <= len(set(key)) == len(key) <= 3:
        raise SettingError(f"a key of features.activity has 1 to 3 different columns, not {list(key)}")
    names = schema.key_names
    for name in key:
        if name not in names:
            raise SettingError(f"{name!r} is not an id to count activity for; {suggest(name, names)}")
    return tuple(names.index(name) for name in key)


def _first_in_request(time: Array, request: Array) -> Array:
    """Give each row the time of its request's first row, since the rows may be logged a little apart."""
    _, first, number = np.unique(request, return_index=True, return_inverse=True)
    earliest = time[first]
    np.minimum.at(earliest, number, time)
    return np.where(request == MISSING_KEY, time, earliest[number])


def _constants(origin: float, base_rate: float, half_lives: Array) -> State:
    return {"constants": np.array([origin, base_rate]), "half_lives": half_lives}


def _empty_state(sizes: Sequence[int], origin: float, base_rate: float, half_lives: Array) -> State:
    tables = {
        name: Counters.empty([*sizes, 1], values, half_lives).state()
        for name, values in (("shown", 1), ("clicked", 2))
    }
    return nest(tables) | _constants(origin, base_rate, half_lives)


def _impressions(ids: Array, time: Array, counts: Array) -> Additions:
    return Additions(ids, np.where(counts, time, np.int32(NEVER)), np.ones((len(ids), 1), NUMBER))


def _labels(ids: Array, time: Array, rows: Rows) -> Additions:
    return Additions(ids, time, np.column_stack((rows.weights, rows.weights * rows.labels)).astype(NUMBER))


@kernel
def _whole_seconds(time: Array, origin: float, seconds: Array) -> None:
    """Write the whole seconds since `origin`. A time that is missing or out of range is left as it was."""
    for row in range(len(time)):
        if abs(time[row] - origin) < _MOST_SECONDS:
            seconds[row] = np.floor(time[row] - origin)


@kernel
def _write_features(
    shown: Array, shown_staleness: Array, since_first: Array, since_last: Array, clicked: Array,
    clicked_staleness: Array, base_rate: float, features: Array,
) -> None:  # fmt: skip
    """Write the columns that `activity_features` names, from the `Readings` of both tables."""
    keys = shown.shape[1] - 1
    for row in range(len(features)):
        features[row, 0] = shown_staleness[row]
        column = 1
        for key in range(keys):
            for life in range(HALF_LIVES):
                features[row, column + life] = shown[row, key, 0, life] / (shown[row, keys, 0, life] + 1)
            column += HALF_LIVES
            features[row, column] = shown[row, key, 0, HALF_LIVES - 1]
            features[row, column + 1] = since_first[row, key]
            features[row, column + 2] = since_last[row, key]
            column += 3
        features[row, column] = clicked_staleness[row]
        column += 1
        for key in range(keys):
            for life in range(HALF_LIVES):
                clicks = clicked[row, key, 1, life] + _RATE_PRIOR * base_rate
                features[row, column + life] = clicks / (clicked[row, key, 0, life] + _RATE_PRIOR)
            column += HALF_LIVES

"""Compares each row's numbers and recent activity with those of the other rows of its slate."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.features.activity import Keys, activity_features, key_sources
from ctr.features.block import Block, Context, Feature, register_block
from ctr.schema import Schema

MOST_SLATE_ROWS = 10_000
"""The time to compare a slate grows with the square of its rows."""
# The gaps are between logarithms. On validation rows of a news log, that was 0.7% better than plain gaps.
_STATISTICS = ("rank", "gap to the mean", "gap to the most")
_LARGEST = float(np.finfo(NUMBER).max)


class Comparisons:
    """Compares the features that come from any of the input columns `compared`.

    Attributes:
        features: The names of the columns of `Rows.comparisons`. The first is the size of the slate.
    """

    def __init__(self, schema: Schema, compared: Sequence[str], keys: Keys) -> None:
        self.slate = schema.slate
        numbers = [(name, "value") for name in schema.number_names]
        activity = activity_features(schema, keys)

        def chosen(features: Sequence[Feature]) -> list[int]:
            return [
                position
                for position, (name, _) in enumerate(features)
                if any(set(schema.sources(source)) & set(compared) for source in key_sources(name, keys))
            ]

        self._numbers = chosen(numbers)
        self._activity = chosen(activity)
        inputs = [
            *(numbers[index] for index in self._numbers),
            *(activity[index] for index in self._activity),
        ]
        self.features: tuple[Feature, ...] = (
            (str(schema.slate), "rows in the slate"),
            *((name, f"{of}: {statistic}") for name, of in inputs for statistic in _STATISTICS),
        )

    def of(self, rows: Rows) -> Array:
        """Return the features of rows that hold whole slates, in any order, and bring their activity.

        Rows with no `request` array are all one slate, and a row whose own request is missing is alone.
        """
        values = rows.numbers[:, self._numbers]
        if self._activity:
            assert rows.activity is not None
            values = np.column_stack((values, rows.activity[:, self._activity]))
        request = np.ones(len(rows), np.uint32) if rows.request is None else rows.request
        order = np.argsort(request, kind="stable")
        in_order = request[order]
        is_first = np.append(True, (in_order[1:] != in_order[:-1]) | (in_order[1:] == MISSING_KEY))
        starts = np.append(np.flatnonzero(is_first[: len(rows)]), len(rows))
        if np.diff(starts).max(initial=0) > MOST_SLATE_ROWS:
            raise DataError(
                f"a slate may have at most {MOST_SLATE_ROWS:,} rows, and one value of {self.slate!r} has more"
            )
        features = np.empty((len(rows), len(self.features)), NUMBER)
        _compare(np.ascontiguousarray(values[order].T), starts, order, features)
        return features


def without_oversized_slates(rows: Rows) -> Rows:
    """Return the rows with each slate that is past the limit made slates of one, as a stream must go on."""
    if rows.request is None or len(rows) <= MOST_SLATE_ROWS:
        return rows
    keys, sizes = np.unique(rows.request, return_counts=True)
    oversized = keys[(sizes > MOST_SLATE_ROWS) & (keys != MISSING_KEY)]
    if not len(oversized):
        return rows
    logging.getLogger("ctr").warning(f"A slate has over {MOST_SLATE_ROWS:,} rows, so each is taken alone.")
    return replace(rows, request=np.where(np.isin(rows.request, oversized), KEY(MISSING_KEY), rows.request))


@register_block
class SlateBlock(Block):
    """The block that gives the trees each row's comparisons, which `Encoder.with_context` has added to it."""

    name = "slate"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        settings = context.settings
        self.comparisons = Comparisons(context.schema, settings.compared or (), settings.activity or ())
        if context.schema.slate and context.has_matrix:
            self.features = self.comparisons.features

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        matrix[:, start : start + len(self.features)] = rows.comparisons

    def sources(self, name: str) -> tuple[str, ...]:
        return key_sources(name, self.context.settings.activity or ())


@kernel
def _compare(values: Array, starts: Array, order: Array, features: Array) -> None:
    """Write each row's features. `values` has shape (inputs, rows), with the rows slate by slate.

    Slate i is from `starts[i]` up to `starts[i + 1]`, and `order` has each row's place in `features`. A rank
    is the share of the slate's values that are lower, counting equal ones as half. Missing values stay so.
    """
    logarithms = np.empty(MOST_SLATE_ROWS)
    for slate in range(len(starts) - 1):
        first, end = starts[slate], starts[slate + 1]
        for row in range(first, end):
            features[order[row], 0] = end - first
        for column in range(len(values)):
            in_slate = values[column, first:end]
            present, total, most = 0, 0.0, -np.inf
            for row, value in enumerate(in_slate):
                logarithms[row] = math.copysign(math.log1p(min(abs(value), _LARGEST)), value)
                if value == value:
                    present += 1
                    # Multiples of a power of two add up exactly, so the order of the rows does not matter.
                    logarithms[row] = np.rint(logarithms[row] * 4294967296.0) / 4294967296.0
                    total += logarithms[row]
                    most = max(most, logarithms[row])
            for row, value in enumerate(in_slate):
                twice_lower = 0
                for other in range(len(in_slate)):
                    twice_lower += (in_slate[other] < value) + (in_slate[other] <= value)
                own = features[order[first + row], 1 + 3 * column :]
                if value == value:
                    own[0] = twice_lower / (2 * present)
                    own[1] = logarithms[row] - total / present
                    own[2] = logarithms[row] - most
                else:
                    own[0] = own[1] = own[2] = np.nan

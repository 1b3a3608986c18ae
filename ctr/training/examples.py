"""Fits what learns from a matrix in memory: the leaf trees, and batch members such as boosted trees."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ctr._core import progress
from ctr.dataset.rows import NUMBER, Batch, Rows
from ctr.features import Encoded, Encoder
from ctr.features.tokens import join
from ctr.members import MEMBERS, BatchLearner, Layout, Member, Validation
from ctr.members.trees import Forest, grow
from ctr.members.trees.growing import GROWING_STEP
from ctr.model.ensemble import Ensemble
from ctr.model.settings import Settings
from ctr.training.schedule import EncodingSchedule, encode_in_new_order
from ctr.training.tuning.trials import Scorer

_EXAMPLES_SHARE = 0.15  # of the memory budget
# Little beside what the libraries take, and enough for all the rows of most tables of 60,000.
_LEAST_EXAMPLES_BYTES = 48 << 20
_MOST_EXAMPLES = {"quick": 100_000, "normal": 600_000, "high": 2_000_000}
# For the progress bar. On two real logs and a synthetic one, early stopping kept from 81 to 325 trees.
_USUAL_EARLY_STOP = 250


@dataclass(frozen=True)
class Examples:
    """Training rows as a matrix."""

    encoded: Encoded
    redraw: Callable[[int], Encoded] | None = None
    """Encodes the same rows for the bag of this number, so that bags differ in their features too."""

    @staticmethod
    def of_all(encoded: Encoded, encoder: Encoder, schedule: EncodingSchedule) -> "Examples":
        """Return the examples of a log in memory, which `encoder` has encoded by this schedule."""

        def redraw(bag: int) -> Encoded:
            again = encode_in_new_order(encoder.copy(), replace(schedule, seed=schedule.seed + bag))
            return replace(again, tokens={})

        return Examples(replace(encoded, tokens={}), redraw)


@dataclass(frozen=True)
class StoppingRows:
    """The batch members that stop early, and the rows and the scorer by which they do."""

    members: tuple[str, ...]
    rows: Rows
    scorer: Scorer


def most_examples(encoder: Encoder, settings: Settings) -> int:
    """Return how many rows of a large log the trees may learn from."""
    budget = max(_EXAMPLES_SHARE * settings.memory_bytes, _LEAST_EXAMPLES_BYTES)
    affordable = budget / (len(encoder.features) * NUMBER().itemsize)
    return int(min(_MOST_EXAMPLES[settings.effort], affordable))


def draw_evenly(pieces: Iterable[Encoded], rows: int, encoder: Encoder, settings: Settings) -> Examples:
    """Draw examples from a pass over `rows` rows. Early ones, whose statistics are thin, go first."""
    size = min(rows, most_examples(encoder, settings))
    chosen = np.linspace(min(rows - size, rows // 2), rows - 1, size).round().astype(np.int64)
    matrix = np.empty((size, len(encoder.features)), NUMBER)
    label, weight = np.empty((2, size), NUMBER)
    done = 0
    for piece in pieces:
        places = slice(*np.searchsorted(chosen, (done, done + len(piece))))
        drawn = piece.without_tokens(chosen[places] - done)
        matrix[places], label[places], weight[places] = drawn.matrix, drawn.label, drawn.weight
        done += len(piece)
    return Examples(Encoded({}, matrix, label, weight))


def grow_leaves(settings: Settings, examples: Examples | None, threads: int) -> Forest | None:
    """Grow the small trees whose leaves are tokens, if any member takes them."""
    if not (examples and settings.uses_leaves):
        return None
    rows = examples.encoded
    return grow(
        rows.matrix, rows.label, settings.leaves, weight=rows.weight, seed=settings.seed, threads=threads
    )


def fit_batch_members(
    ensemble: Ensemble,
    settings: Settings,
    examples: Examples | None,
    stopping: StoppingRows | None,
    threads: int,
) -> dict[str, Member]:
    """Fit the batch members of `settings`, on examples that the ensemble's encoder has encoded."""
    fitted = {}
    encoder = ensemble.encoder
    with progress.step(GROWING_STEP, _expected_trees(settings, stopping)):
        for name in settings.batch_members:
            assert examples
            valid = None
            if stopping and name in stopping.members:
                valid = stopping.scorer.validation(as_batch(encoder.transform(stopping.rows)))
            fitted[name] = fit_batch_member(
                settings.of_member(name), settings, encoder, examples, valid, threads
            )
    return fitted


def _expected_trees(settings: Settings, stopping: StoppingRows | None) -> int:
    """Return about how many trees the batch members will grow, for the progress bar."""
    total = 0
    for name in settings.batch_members:
        trees = getattr(settings.of_member(name), "trees", 0)  # a plug-in may have none
        if stopping and name in stopping.members:
            trees = min(trees, _USUAL_EARLY_STOP)
        total += trees * _bag_count(settings.kind_of(name), settings)
    return total


def _bag_count(kind: type[Member], settings: Settings) -> int:
    return settings.bags if kind.tuning.takes_bags else 1


def fit_batch_member(
    member_settings: Any,
    settings: Settings,
    encoder: Encoder,
    examples: Examples,
    valid: Validation | None,
    threads: int,
) -> Member:
    """Fit one batch member, with the seed and the bags of `settings`. Given `valid`, it stops early."""
    member = MEMBERS[member_settings.kind](member_settings, Layout.of_matrix(encoder), settings.seed)
    count = _bag_count(type(member), settings)
    bags = (examples.redraw(bag) if bag and examples.redraw else examples.encoded for bag in range(count))
    cast(BatchLearner, member).fit(map(as_batch, bags), count, valid, threads)
    return member


def as_batch(encoded: Encoded) -> Batch:
    """Return encoded rows as the batch of a member that takes only the matrix."""
    return Batch(*join([], [], len(encoded)), encoded.label, encoded.weight, encoded.matrix)

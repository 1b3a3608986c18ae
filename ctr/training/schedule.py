"""Gives each training row the features that it would have had when it was served.

In a causal log, one with times or groups, the encoder starts empty. A row is encoded while the encoder holds
only what was known some time before it: its lag, drawn at random, since a deployed model's statistics are
seldom fresh. In any other log, a row has the counts of all the other rows, and the labels of the other folds
or of the rows before it. A conversion is known only from its own time on.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ctr._core.threads import ordered_map
from ctr.dataset.base import Cursor, Dataset
from ctr.dataset.label_times import in_order_of_labels
from ctr.dataset.order import event_times, ranked, uniform
from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded, Encoder
from ctr.training.data.profile import Profile

_PIECE_CELLS = 1 << 19
_LEAST_PIECE_ROWS = 256
# A causal encoder is updated in steps of this share of the rows so far, which it may thus lag by.
_STEP_SHARE = 0.01
_LEAST_STEP_ROWS = 32
# These rows have no lag, as in a stream. Without them, learning online from news clicks was 2% worse.
FRESH_SHARE = 1 / 3
LONGEST_LAG_SHARE = 0.4  # of the time that the log spans
TARGET_FOLDS = 10
_SALT = 0x5EED  # without it, ids that a user drew with the same seed would each fall into a single fold


@dataclass(frozen=True, eq=False)
class EncodingSchedule:
    """The order in which the rows of `log` are encoded, and in which the encoder takes them in."""

    log: Dataset
    profile: Profile
    lag: float | None
    seed: int
    follows: bool = False
    """Whether the rows come after those that the encoder holds, as held-out rows do."""
    arriving: Dataset | None = None
    """If the labels that arrive during the pass are not just those of `log`: those, in order of arrival."""

    @property
    def resets(self) -> bool:
        """Whether a pass begins by resetting the encoder."""
        return self.log.rereadable and not self.follows

    @property
    def counted(self) -> bool:
        """Whether a pass finds the rows in the encoder's counts, and adds only their labels."""
        return self.resets and not self.profile.causal

    @cached_property
    def labels(self) -> Dataset:
        """The rows that the encoder takes in, each ranked at the time when its label became known."""
        return self.arriving or in_order_of_labels(self.log)

    @cached_property
    def examples(self) -> Dataset:
        """The rows in the order of encoding: each is ranked at the place in `labels` up to which it sees."""
        if self.profile.period is None:
            return self.log
        start, end = self.profile.period
        end = min(float(event_times(self.log.sample).max()), end)
        return self.log.reordered(
            partial(_lagged, start=start, end=end, most=self.lag or 0.0, seed=self.seed)
        )


def count_ids(encoder: Encoder, data: Dataset, threads: int = 1) -> Encoder:
    """Make the encoder's first pass over the rows, with a thread for each block, and return the encoder."""

    def add(rows: Rows) -> None:
        pieces = list(in_pieces(encoder.without_unused(rows)))

        def update(name: str) -> None:
            for piece in pieces:
                encoder.blocks[name].update(piece, counted=False)

        list(ordered_map(update, encoder.blocks, threads))

    list(data.map(add))
    return encoder


def encode_pass(encoder: Encoder, schedule: EncodingSchedule) -> Iterator[Encoded]:
    """Yield every row's features, in pieces. In the end the encoder holds all the rows."""
    if schedule.resets:
        encoder.reset(schedule.counted)
    pieces = (piece for rows in schedule.examples.chunks() for piece in in_pieces(rows))
    if not schedule.profile.causal:
        yield from (encoder.transform_then_update(piece, schedule.counted) for piece in pieces)
        return
    log = Cursor(schedule.labels.chunks())
    done = 0
    for piece in pieces:
        steps = []
        start = 0
        while start < len(piece):
            step = piece.span(start, start + max(int(_STEP_SHARE * done), _LEAST_STEP_ROWS))
            for earlier in log.before(step.ranks[0]):
                encoder.update(earlier)
            steps.append(encoder.transform(step))
            start += len(step)
            done += len(step)
        yield Encoded.concat(steps)
    for rest in log.before(np.inf):
        encoder.update(rest)


def encode_all(encoder: Encoder, schedule: EncodingSchedule) -> Encoded:
    """`encode_pass` for rows in memory, which takes target encodings out of fold where it can.

    On few rows, the encodings from the rows before are much thinner than those that new rows will get.
    """
    if not (schedule.counted and encoder.features):
        return Encoded.concat(list(encode_pass(encoder, schedule)))
    rows = schedule.log.sample
    encoded = encoder.transform(rows, counted=True)
    fold = target_folds(schedule.seed).integers(TARGET_FOLDS, size=len(rows))
    parts = [rows.where(fold == number) for number in range(TARGET_FOLDS)]
    for number, part in enumerate(parts):
        encoder.reset(counted=True)
        for other in parts[:number] + parts[number + 1 :]:
            encoder.update(other, counted=True)
        encoded.matrix[fold == number] = encoder.transform(part, counted=True).matrix
    encoder.update(parts[-1], counted=True)
    return encoded


def encode_in_new_order(encoder: Encoder, schedule: EncodingSchedule) -> Encoded:
    """Encode rows in memory so that each sees the labels before it, in an order that the seed draws.

    These are CatBoost's ordered target statistics. A causal log keeps its order, and draws new lags.
    """
    if schedule.counted:
        random = target_folds(schedule.seed)
        log = schedule.log.reordered(lambda rows: replace(rows, rank=random.random(len(rows))))
        schedule = replace(schedule, log=log)
    return Encoded.concat(list(encode_pass(encoder, schedule)))


def matrix_in_given_order(encoder: Encoder, rows: Rows, profile: Profile, seed: int) -> Array:
    """Return the matrix of `encode_all`, for rows that have no ranks and must keep their places."""
    rows = ranked(rows, np.random.default_rng(seed).random(len(rows)), seed)
    numbered = Rows.in_rank_order([replace(rows, text={"place": np.arange(len(rows))})])
    schedule = EncodingSchedule(StoredDataset.of(numbered), profile, encoder.context.settings.lag, seed)
    return encode_all(encoder, schedule).matrix[np.argsort(schedule.examples.sample.text["place"])]


def target_folds(seed: int) -> np.random.Generator:
    """Return the generator that deals rows into folds for target encoding."""
    return np.random.default_rng((seed, _SALT))


def in_pieces(rows: Rows) -> Iterator[Rows]:
    """Yield views of the rows that are small enough to encode at once."""
    size = _PIECE_CELLS * len(rows) * NUMBER().itemsize // max(rows.nbytes, 1)
    return rows.chunks(max(size, _LEAST_PIECE_ROWS))


def lag_draw(rows: Rows, seed: int) -> Array:
    """Return a number from 0 to 1 that sets each row's lag. The rows of a request draw the same one."""
    alone = uniform(rows.ranks, seed)
    if rows.activity is None or rows.request is None:
        return alone
    return np.where(rows.request == MISSING_KEY, alone, uniform(rows.request, seed))


def _lagged(rows: Rows, start: float, end: float, most: float, seed: int) -> Rows:
    """Rank rows at their time less a lag. Early rows get shorter lags, or they would see nothing at all.

    Late rows are never kept fresh. They would be the last that the learners meet, and would leave them
    expecting of every unseen id the many clicks of a brand-new one.
    """
    time = event_times(rows)
    fresh = np.where(time < end - most / 2, FRESH_SHARE, 0)
    share = np.maximum(lag_draw(rows, seed) - fresh, 0) / (1 - fresh)
    return replace(rows, rank=time - share * np.clip((time - start) / 2, 0, most))

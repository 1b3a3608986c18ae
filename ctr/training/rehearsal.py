"""Gives each training row the features that it would have had in use.

In a causal log the encoder starts empty, and a row is transformed while the encoder holds only what was known
some time before it: its own *lag*, drawn at random, since a deployed model's statistics are seldom fresh.
Without time or groups, the other rows are all that new rows will be like. A row then has the counts of all
of them, and the labels of the other folds or of the rows before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr._core.threads import ordered_map
from ctr.dataset.base import Cursor, Dataset
from ctr.dataset.order import instants, ranked, uniform
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded, Encoder
from ctr.training.profile import Profile

_PIECE_CELLS, _LEAST_PIECE_ROWS = 1 << 19, 256
# A causal encoder is updated in steps of this share of the rows so far, which it may thus lag by.
_STEP_SHARE, _LEAST_STEP_ROWS = 0.01, 32
# These rows have no lag, as in a stream. Without them, learning online from news clicks was 2% worse.
_FRESH_SHARE = 1 / 3
TARGET_FOLDS = 10
_SALT = 0x5EED  # or ids that a user drew with the same seed would each fall into a single fold


@dataclass(frozen=True)
class Rehearsal:
    """How the rows of `log` meet an encoder."""

    log: Dataset
    examples: Dataset | None
    """The same rows, each ranked at the place in `log` up to which it may see. `None` is its own place."""
    counted: bool
    """Whether the encoder has counted the rows already."""
    resumes: bool
    """Whether the rows follow those that the encoder holds, so that it must not be reset."""

    @staticmethod
    def of(
        log: Dataset, profile: Profile, lag: float | None, seed: int, resumes: bool = False
    ) -> "Rehearsal":
        if not profile.causal:
            resumes = resumes or not log.rereadable  # such rows find the encoder empty
            return Rehearsal(log, None, not resumes, resumes)
        if profile.period is None:
            return Rehearsal(log, log, False, resumes)
        start, end = profile.period[0], min(float(instants(log.sample).max()), profile.period[1])
        lagged = log.reordered(partial(_lagged, start=start, end=end, most=lag or 0.0, seed=seed))
        return Rehearsal(log, lagged, False, resumes)


def count(encoder: Encoder, data: Dataset, threads: int = 1) -> Encoder:
    """The encoder after a first pass over the rows, with a thread for each block."""

    def add(rows: Rows) -> None:
        pieces = list(in_pieces(encoder.usable(rows)))

        def update(name: str) -> None:
            for piece in pieces:
                encoder.blocks[name].update(piece, counted=False)

        list(ordered_map(update, encoder.blocks, threads))

    list(data.map(add))
    return encoder


def encode_pass(encoder: Encoder, rehearsal: Rehearsal) -> Iterator[Encoded]:
    """Every row's features, in pieces. In the end the encoder holds all the rows."""
    if not rehearsal.resumes:
        encoder.reset(rehearsal.counted)
    if rehearsal.examples is None:
        for rows in rehearsal.log.chunks():
            yield from (encoder.transform_then_update(piece, rehearsal.counted) for piece in in_pieces(rows))
        return
    log, done = Cursor(rehearsal.log.chunks()), 0

    def update_until(rank: float) -> None:
        for earlier in log.before(rank):
            encoder.update(earlier)

    for rows in rehearsal.examples.chunks():
        for piece in in_pieces(rows):
            steps, start = [], 0
            while start < len(piece):
                step = piece.span(start, start + max(int(_STEP_SHARE * done), _LEAST_STEP_ROWS))
                update_until(step.ranks[0])
                steps.append(encoder.transform(step))
                start, done = start + len(step), done + len(step)
            yield Encoded.concat(steps)
    update_until(np.inf)


def encode_all(encoder: Encoder, rehearsal: Rehearsal, seed: int) -> Encoded:
    """`encode_pass` at once, for rows in memory. Where it can, it takes target encodings out of fold.

    On few rows, those of the rows before are much thinner than the ones that new rows will get.
    """
    if not (rehearsal.counted and encoder.features):
        return Encoded.concat(list(encode_pass(encoder, rehearsal)))
    rows = rehearsal.log.sample
    encoded, fold = (
        encoder.transform(rows, counted=True),
        target_folds(seed).integers(TARGET_FOLDS, size=len(rows)),
    )
    parts = [rows.where(fold == n) for n in range(TARGET_FOLDS)]
    for n, own in enumerate(parts):
        encoder.reset(counted=True)
        for others in parts[:n] + parts[n + 1 :]:
            encoder.update(others, counted=True)
        encoded.matrix[fold == n] = encoder.transform(own, counted=True).matrix
    encoder.update(parts[-1], counted=True)
    return encoded


def matrix_in_given_order(encoder: Encoder, rows: Rows, profile: Profile, seed: int) -> Array:
    """The matrix of `encode_all`, for rows that have no ranks and must keep their places."""
    rows = ranked(rows, np.random.default_rng(seed).random(len(rows)), seed)
    numbered = Rows.in_rank_order([replace(rows, text={"place": np.arange(len(rows))})])
    rehearsal = Rehearsal.of(StoredDataset.of(numbered), profile, encoder.context.settings.lag, seed)
    places = (rehearsal.examples or rehearsal.log).sample.text["place"]
    return encode_all(encoder, rehearsal, seed).matrix[np.argsort(places)]


def target_folds(seed: int) -> np.random.Generator:
    """The generator that deals rows into folds for target encoding."""
    return np.random.default_rng((seed, _SALT))


def in_pieces(rows: Rows) -> Iterator[Rows]:
    """Views small enough to encode at once."""
    return rows.chunks(
        max(_PIECE_CELLS * len(rows) * NUMBER().itemsize // max(rows.nbytes, 1), _LEAST_PIECE_ROWS)
    )


def _lagged(rows: Rows, start: float, end: float, most: float, seed: int) -> Rows:
    """Rows ranked at their time less a lag. Early rows get shorter lags, or they would see nothing at all.

    Late rows are never kept fresh. They would be the last that the learners meet, and would leave them
    expecting of every unseen id the many clicks of a brand-new one.
    """
    time = instants(rows)
    fresh = np.where(time < end - most / 2, _FRESH_SHARE, 0)
    share = np.maximum(uniform(rows.ranks, seed) - fresh, 0) / (1 - fresh)
    return replace(rows, rank=time - share * np.clip((time - start) / 2, 0, most))

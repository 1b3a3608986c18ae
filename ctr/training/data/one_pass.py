"""Opens a large file as a dataset that is read once, where one pass of linear models is all that is asked."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from ctr._core import progress
from ctr._core.threads import PIPELINE_DEPTH, in_background
from ctr.dataset.copies import copied_classes, lowest_hashes
from ctr.dataset.read_once import ReadOnce
from ctr.dataset.rows import Array, Rows, regrouped
from ctr.schema import Schema
from ctr.training.data.loading import LabelStatistics, Loaded, Log, click_rate
from ctr.training.data.split import has_both_classes
from ctr.training.epochs import BLOCK_ROWS
from ctr.training.job import Job

# A stretch of rows with this many expected clicks may have at most twice the usual odds, and at least half.
_STRETCH_CLICKS = 300
# About how many rows of the whole file are checked for copies, and how many for their order.
_CHECKED_ROWS = 100_000
_SPACED_ROWS = 1000
_LEAST_CHECKED_RUN = 2  # rows for each value of a sorted column, or its order does no harm


class NeedsShuffleError(Exception):
    """The file is small, sorted or full of copies, so it must be stored and shuffled after all."""


@contextmanager
def read_once(log: Log, job: Job, threads: int) -> Iterator[Loaded]:
    """Open a log whose statistics fill as it is read. Reading it may raise `NeedsShuffleError`."""
    limits = job.thresholds
    statistics = LabelStatistics()
    bytes_read = 0.0
    progress.next_step_takes(0.95)
    with progress.step("Reading and learning", log.source.size) as show:

        def advance(amount: float) -> None:
            nonlocal bytes_read
            bytes_read += amount
            show(amount)

        chunks = log.rows(max(threads - 2, 1), advance)  # one thread encodes, and another learns
        assert isinstance(chunks, Generator)
        with closing(chunks):
            pieces = regrouped(statistics.kept(chunks, job), BLOCK_ROWS)
            first = list(islice(pieces, limits.sample_rows // BLOCK_ROWS))
            expected = int(statistics.kept_rows * (log.source.size or 0) / max(bytes_read, 1))
            if expected < limits.least_rows_for_one_pass:
                raise NeedsShuffleError("there are few of them")
            sample = Rows.concat(first)
            if not has_both_classes(sample.labels):
                raise NeedsShuffleError("the first ones are of one class")
            _refuse_copies([lowest_hashes(sample, 1)], sample, log.schema)
            _refuse_sorted(sample.keys)
            rate = click_rate(sample)
            checked = _steady(_checked_whole(chain(first, pieces), sample, log.schema, expected), rate)
            data = ReadOnce(
                expected,
                replace(sample, rank=np.arange(len(sample), dtype=np.float64)),
                lambda: in_background(checked, threads, PIPELINE_DEPTH),
                held_back=limits.held_out_of_one_pass,
            )
            yield Loaded(log.schema, data, statistics, rate, job.settings.features.crosses)


def _checked_whole(pieces: Iterable[Rows], sample: Rows, schema: Schema, size: int) -> Iterator[Rows]:
    """Yield the pieces of about `size` rows; then look for copies and order that `sample` did not show."""
    drawn = []
    spaced_keys = []
    for piece in pieces:
        drawn.append(lowest_hashes(piece, _CHECKED_ROWS / size))
        spaced_keys.append(piece.keys[:: size // _SPACED_ROWS + 1].copy())
        yield piece
    _refuse_copies(drawn, sample, schema)
    _refuse_sorted(np.concatenate(spaced_keys))


def _refuse_copies(drawn: list[tuple[Array, Array]], sample: Rows, schema: Schema) -> None:
    hashes, labels = map(np.concatenate, zip(*drawn, strict=True))
    if copied_classes(hashes, labels, sample, schema):
        raise NeedsShuffleError("some are copies")


def _refuse_sorted(keys: Array) -> None:
    """Refuse rows in which each value of some column has a single run of rows, unlike by chance."""
    runs = 1 + np.count_nonzero(keys[1:] != keys[:-1], axis=0)
    for column in np.flatnonzero((runs > 1) & (runs * _LEAST_CHECKED_RUN <= len(keys))):
        counts = np.unique(keys[:, column], return_counts=True)[1]
        runs_by_chance = len(keys) - counts @ counts / len(keys)
        if runs[column] <= 1.02 * len(counts) and runs_by_chance > runs[column] + 10:
            raise NeedsShuffleError("they are sorted or grouped by a column")


def _steady(pieces: Iterable[Rows], rate: float) -> Iterator[Rows]:
    """Yield the pieces, for as long as their click rate stays near `rate`."""
    clicks = rows = 0
    for piece in pieces:
        clicks += int(np.count_nonzero(piece.labels))
        rows += len(piece)
        if max(rows * min(rate, 1 - rate), min(clicks, rows - clicks)) >= _STRETCH_CLICKS:
            odds = (clicks + 1) / (rows - clicks + 1)
            if abs(math.log(odds * (1 - rate) / rate)) > math.log(2):
                raise NeedsShuffleError("the click rate swings along the file")
            clicks = rows = 0
        yield piece

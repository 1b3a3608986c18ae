"""Opens a large file as a dataset that is read once, where one pass of linear models is all that is asked."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from ctr._core import progress
from ctr._core.threads import in_background
from ctr.dataset.hashing import row_hashes
from ctr.dataset.read_once import ReadOnce
from ctr.dataset.rows import Rows, regrouped
from ctr.training.checks.copies import copied_classes
from ctr.training.data.loading import LabelStatistics, Loaded, Log, click_rate
from ctr.training.data.split import has_both_classes
from ctr.training.epochs import BLOCK_ROWS
from ctr.training.job import Job

# A stretch of rows with this many expected clicks may have at most twice the usual odds, and at least half.
_STRETCH_CLICKS = 300


class NeedsShuffleError(Exception):
    """The file is small, sorted or full of copies, so it must be stored and shuffled after all."""


@contextmanager
def read_once(log: Log, job: Job, threads: int) -> Iterator[Loaded]:
    """Open a log whose statistics fill as it is read. Reading it may raise `NeedsShuffleError`."""
    limits = job.thresholds
    statistics = LabelStatistics()
    bytes_read = 0.0
    with progress.step("Reading", log.source.size) as show:

        def advance(amount: float) -> None:
            nonlocal bytes_read
            bytes_read += amount
            show(amount)

        chunks = log.rows(threads, advance)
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
            if copied_classes(row_hashes(sample), sample.labels, sample):
                raise NeedsShuffleError("some are copies")
            rate = click_rate(sample)
            data = ReadOnce(
                expected,
                replace(sample, rank=np.arange(len(sample), dtype=np.float64)),
                lambda: in_background(_steady(chain(first, pieces), rate), threads),
                held_back=limits.held_out_of_one_pass,
            )
            yield Loaded(log.schema, data, statistics, rate, job.settings.features.crosses)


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

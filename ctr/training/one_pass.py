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
from ctr.model.spec import Spec
from ctr.training.checks.copies import copied_classes
from ctr.training.loading import LabelStatistics, Loaded, Log, click_rate
from ctr.training.split import has_both_classes

_LEAST_BYTES, _LEAST_ROWS = 8 << 20, 500_000
_SAMPLE_ROWS, _PIECE_ROWS = 100_000, 16_384
# A stretch with this many expected clicks may have at most this many times the usual odds, or as few.
_STRETCH_CLICKS, _MOST_SWING = 300, 2.0


class NeedsShuffleError(Exception):
    """The file is small, sorted or full of copies, so it must be stored and shuffled after all."""


def suits(log: Log, spec: Spec) -> bool:
    """Whether one pass in the file's order would do, and the file could be read again if not."""
    schema, kinds = log.schema, map(spec.kind_of, spec.members)
    is_one_pass = all(kind.suits_one_pass for kind in kinds) and not spec.is_set("features.auto_crosses")
    is_plain = not (spec.search or schema.time or schema.group or schema.outcome_names[1:])
    is_large = (log.source.size or 0) > _LEAST_BYTES
    return (
        is_one_pass and is_plain and is_large and all(spec.settings_of(n).epochs == 1 for n in spec.members)
    )


@contextmanager
def read_once(log: Log, spec: Spec, threads: int) -> Iterator[Loaded]:
    """Its statistics are complete once its rows have been read, which may raise `NeedsShuffleError`."""
    size, statistics, bytes_read = log.source.size, LabelStatistics(), 0.0
    assert size
    with progress.step("Reading", size) as show:

        def advance(amount: float) -> None:
            nonlocal bytes_read
            bytes_read += amount
            show(amount)

        chunks = log.rows(threads, advance)
        assert isinstance(chunks, Generator)
        with closing(chunks):
            pieces = regrouped(statistics.kept(chunks, spec), _PIECE_ROWS)
            first = list(islice(pieces, _SAMPLE_ROWS // _PIECE_ROWS))
            expected = int(statistics.kept_rows * size / max(bytes_read, 1))
            if expected < _LEAST_ROWS:
                raise NeedsShuffleError
            sample = Rows.concat(first)
            if not has_both_classes(sample.labels) or copied_classes(
                row_hashes(sample), sample.labels, sample
            ):
                raise NeedsShuffleError
            rate, sample = click_rate(sample), replace(sample, rank=np.arange(len(sample), dtype=np.float64))
            data = ReadOnce(
                expected, sample, lambda: in_background(_steady(chain(first, pieces), rate), threads)
            )
            yield Loaded(log.schema, data, statistics, rate)


def _steady(pieces: Iterable[Rows], rate: float) -> Iterator[Rows]:
    clicks = rows = 0
    for piece in pieces:
        clicks, rows = clicks + int(np.count_nonzero(piece.labels)), rows + len(piece)
        if max(rows * min(rate, 1 - rate), min(clicks, rows - clicks)) >= _STRETCH_CLICKS:
            odds = (clicks + 1) / (rows - clicks + 1)
            if abs(math.log(odds * (1 - rate) / rate)) > math.log(_MOST_SWING):
                raise NeedsShuffleError
            clicks = rows = 0
        yield piece

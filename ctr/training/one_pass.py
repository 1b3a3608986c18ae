"""One pass of a linear model over a large file, learned as it is read, with no cache and no counting pass.

Rows are taken in the file's order, so this gives up if the click rate shows that the file is sorted.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np

from ctr._core import progress
from ctr._core.threads import in_background
from ctr.dataset.rows import Rows
from ctr.features import Mode
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.readers import Source
from ctr.schema import Schema
from ctr.training.encoding import click_rate, drop_rare, open_slots, plan_encoder
from ctr.training.holdout import HeldOut, coverage, has_both_classes
from ctr.training.leaks import check_leaks
from ctr.training.streamed import learn_pass
from ctr.training.tally import Tally

_LEAST_BYTES, _LEAST_ROWS = 8 << 20, 500_000
_HEAD_ROWS, _HELD_OUT_ROWS = 100_000, 50_000
_PIECE_ROWS = 16_384
# A stretch with this many expected clicks may have at most this many times the usual odds, or as few.
_STRETCH_CLICKS, _MOST_SWING = 300, 2.0


class _SortedError(Exception):
    pass


def suits(schema: Schema, spec: Spec, source: Source) -> bool:
    """Whether one pass in the file's order is all that is asked for, and the file could be read again."""
    is_linear = set(spec.members) <= {"ftrl", "probit"} and "features.auto_crosses" not in spec.given
    is_plain = not (spec.search or schema.time or schema.weight) and (source.size or 0) > _LEAST_BYTES
    return is_linear and is_plain and all(each.epochs == 1 for each in spec.learners.values())


def fit(schema: Schema, spec: Spec, source: Source, threads: int) -> tuple[Ensemble, HeldOut, Tally] | None:
    """None if the file looks sorted, or small: such a file is better shuffled."""
    assert source.size
    tally, done = Tally(spec), [0.0]
    with progress.step("Learning", source.size) as show:

        def advance(size: float) -> None:
            done[0] += size
            show(size)

        chunks = source.rows(schema, labelled=True, threads=threads, progress=advance)
        assert isinstance(chunks, Generator)
        with closing(chunks):
            pieces = _regrouped(tally.kept(chunks))
            head = [piece for _, piece in zip(range(_HEAD_ROWS // _PIECE_ROWS), pieces, strict=False)]
            expected = int(tally.kept_rows * source.size / max(done[0], 1))
            if expected < _LEAST_ROWS or not has_both_classes((sample := Rows.concat(head)).labels):
                return None
            check_leaks(schema, spec.columns, sample)
            # Planned for half the rows: the estimate from a head runs high, and rare ids may as well go.
            encoder = plan_encoder(schema, spec, sample, expected // 2, click_rate(sample))
            open_slots(encoder, spec)
            ensemble, last = Ensemble(spec, encoder, {}), deque[Rows]()
            try:
                early = _all_but_last(_steady(chain(head, pieces), encoder.base_rate), last)
                encoded = (encoder.encode(rows, Mode.LIVE) for rows in in_background(early, threads))
                learn_pass(ensemble, in_background(encoded, threads), 1, threads)
            except _SortedError:
                return None
    tail = Rows.concat(last)
    logits = ensemble.member_logits(encoder.encode(tail)) - ensemble.shift
    held_out = HeldOut(logits, tail.labels, tail.weights, coverage(encoder, tail.span(0, 10_000)))
    learn_pass(ensemble, [encoder.encode(tail, Mode.LIVE)], 1, threads)
    drop_rare(encoder)
    return ensemble, held_out, tally


def _regrouped(chunks: Iterable[Rows]) -> Iterator[Rows]:
    parts: list[Rows] = []
    for rows in chunks:
        parts.append(rows)
        if sum(map(len, parts)) >= _PIECE_ROWS:
            yield Rows.concat(parts)
            parts = []
    if parts:
        yield Rows.concat(parts)


def _steady(pieces: Iterable[Rows], rate: float) -> Iterator[Rows]:
    clicks = rows = 0
    for piece in pieces:
        clicks, rows = clicks + int(np.count_nonzero(piece.labels)), rows + len(piece)
        if max(rows * min(rate, 1 - rate), min(clicks, rows - clicks)) >= _STRETCH_CLICKS:
            odds = (clicks + 1) / (rows - clicks + 1)
            if abs(math.log(odds * (1 - rate) / rate)) > math.log(_MOST_SWING):
                raise _SortedError
            clicks = rows = 0
        yield piece


def _all_but_last(pieces: Iterable[Rows], last: deque[Rows]) -> Iterator[Rows]:
    """The pieces, except those at the end that are left in `last` to be held out."""
    for piece in pieces:
        last.append(piece)
        while sum(map(len, last)) - len(last[0]) >= _HELD_OUT_ROWS:
            yield last.popleft()

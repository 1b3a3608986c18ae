"""Skip the rows that a model has already learned, in training or since.

A model's fingerprint holds only a sample of hashes, so it gives a finding, known or new, for only some rows.
The rows between two findings wait, and are then skipped or learned together. Each known row raises a score
and each new one lowers it, and skipping begins only at a high score. So neither a chance repeat nor a row
that training left out changes the verdict.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.fingerprint import Fingerprint, Recogniser
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Array, Rows

_SKIPPING_SCORE = 12  # known rows less new ones, at which skipping begins


class SkippingBegins:
    """Marks the place among the admitted rows at which known ones begin to be dropped."""


class KnownRows:
    """A filter that drops the rows that a fingerprint recognises. With no fingerprint, all rows pass.

    A finding is one of the constants of `Recogniser`: positive for a known row, negative for a new one, and
    0 where the fingerprint cannot tell.
    """

    def __init__(self, fingerprint: Fingerprint | None, state: State) -> None:
        self._recogniser = fingerprint.recogniser() if fingerprint else None
        self.waiting = Backlog(part(state, "waiting"))
        self._findings = state["findings"] if state else np.empty(0, np.int32)  # one for each waiting row
        self._last_hashes = state["before"] if state else np.empty(0, np.uint64)
        score, is_skipping, skipped = state["marks"].tolist() if state else (0, 0, 0)
        self._score: int = score
        self._is_skipping = bool(is_skipping)
        self.skipped: int = skipped
        """How many rows have been dropped."""

    def admit(self, rows: Rows) -> Iterator[Rows | SkippingBegins]:
        """Yield the rows that prove to be new, in order, with a mark wherever skipping begins."""
        if self._recogniser is None or not len(rows):
            yield rows
            return
        already_scored = len(self.waiting)
        self.waiting.append(rows)
        findings = np.append(self._findings, self._probe(rows, self._recogniser))
        if self._score or (findings > 0).any():
            yield from self._decide(findings, already_scored)
            return
        # The usual case: no row is known, so all pass up to the last that is surely new.
        surely_new = np.flatnonzero(findings)
        passed = int(surely_new[-1]) + 1 if len(surely_new) else 0
        self._findings = findings[passed:]
        if passed:
            yield self.waiting.pop(passed)

    def presumed_new(self) -> Rows | None:
        """Return the waiting rows that are probably new. They go on waiting."""
        if not self.waiting:
            return None
        rows = self.waiting.peek()
        if self._is_skipping:
            return rows.where(self._findings < 0)
        return None if self._score > _SKIPPING_SCORE // 2 else rows

    def state(self) -> State:
        """Return the arrays from which the constructor restores this filter."""
        marks = np.array([self._score, self._is_skipping, self.skipped], np.int64)
        arrays = {"findings": self._findings, "before": self._last_hashes, "marks": marks}
        return arrays | nest({"waiting": self.waiting.state()})

    def _probe(self, rows: Rows, recogniser: Recogniser) -> Array:
        """Return the finding for each of the next rows."""
        # The joiner gives rows a time, which the training rows may not have had.
        hashes = row_hashes(rows if np.isfinite(recogniser.last_time) else replace(rows, time=None))
        findings = recogniser.probe(self._last_hashes, hashes).astype(np.int32)
        # A burst of copies of one row is no more evidence than the row itself. The stream's first row has no
        # predecessor, so it is compared with its own complement, which it never equals.
        before_first = self._last_hashes[-1:] if len(self._last_hashes) else ~hashes[:1]
        is_repeat = hashes == np.concatenate([before_first, hashes[:-1]])
        findings[(findings == recogniser.KNOWN) & is_repeat] = recogniser.UNKNOWN
        self._last_hashes = np.concatenate([self._last_hashes, hashes])[-recogniser.LOOKBACK :]
        if rows.time is not None:
            findings[rows.time > recogniser.last_time] = recogniser.NEW
        return findings

    def _decide(self, findings: Array, already_scored: int) -> Iterator[Rows | SkippingBegins]:
        """Skip or yield the waiting rows, as far as their findings settle the matter."""
        assert self._recogniser
        is_timed = np.isfinite(self._recogniser.last_time)
        score = self._score
        is_skipping = self._is_skipping
        skip = np.zeros(len(findings), bool)
        decided = 0  # the rows before this one are settled
        skip_starts = []
        probed = already_scored + np.flatnonzero(findings[already_scored:])
        for row, finding in zip(probed.tolist(), findings[probed].tolist(), strict=True):
            is_last_training_row = finding == Recogniser.LAST
            score = min(max(score + finding, 0), _SKIPPING_SCORE)
            if is_last_training_row:
                score = _SKIPPING_SCORE
            if score == _SKIPPING_SCORE and not is_skipping:
                is_skipping = True
                skip_starts.append(decided)
            if finding > 0 and is_skipping:
                skip[decided : row + 1] = findings[decided : row + 1] >= 0
                decided = row + 1
            if is_last_training_row or score == 0:
                # In a timed log, a row with no finding is no later than the training rows. Count it as known.
                if is_skipping and is_timed:
                    skip[decided : row + 1] = findings[decided : row + 1] >= 0
                score = 0
                is_skipping = False
                decided = row + 1
        self._findings = findings[decided:]
        self._score = score
        self._is_skipping = is_skipping
        self.skipped += int(skip.sum())
        if not decided:
            return
        rows = self.waiting.pop(decided)
        start = 0
        for stop in (*skip_starts, decided):
            yield rows.span(start, stop).where(~skip[start:stop])
            if stop < decided:
                yield SkippingBegins()
            start = stop

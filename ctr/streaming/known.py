"""Keeps from a model the rows that it has learned already: in training, or in an earlier stream.

The model's fingerprint can speak for a sample of rows only. The rows between two of those wait, and share
their fate. A known row counts for a stretch of learned rows, and a new one against it, so neither a chance
repeat nor a row that training left out changes the verdict.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.fingerprint import Fingerprint, Recogniser
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Array, Rows
from ctr.streaming.backlog import Backlog
from ctr.streaming.reports import Report

_PROOF = 12  # known rows, less new ones
_SCORE, _IS_SKIPPING, _SKIPPED = range(3)


class KnownRows:
    def __init__(self, fingerprint: Fingerprint | None, state: State) -> None:
        self._recogniser = fingerprint.recogniser() if fingerprint else None
        self.waiting = Backlog(part(state, "waiting"))
        self._findings = state.get("findings", np.empty(0, np.int32))
        self._before = state.get("before", np.empty(0, np.uint64))
        self._marks: list[int] = state["marks"].tolist() if state else [0, 0, 0]

    @property
    def skipped(self) -> int:
        return self._marks[_SKIPPED]

    def admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """The rows that are new, in order, with a report where a stretch of known ones begins."""
        if self._recogniser is None or not len(rows):
            yield rows
            return
        first = len(self.waiting)
        self.waiting.append(rows)
        findings = np.append(self._findings, self._probe(rows, self._recogniser))
        if self._marks[_SCORE] or (findings > 0).any():
            yield from self._sort(findings, first)
        else:
            probed = np.flatnonzero(findings)
            self._findings = findings[probed[-1] + 1 :] if len(probed) else findings
            if len(probed):
                yield self.waiting.pop(int(probed[-1]) + 1)

    def presumed_new(self) -> Rows | None:
        """The waiting rows, unless they may be known. Decides nothing."""
        if not self.waiting:
            return None
        rows = self.waiting.peek()
        if self._marks[_IS_SKIPPING]:
            return rows.where(self._findings < 0)
        return None if self._marks[_SCORE] > _PROOF // 2 else rows

    def state(self) -> State:
        own = {"findings": self._findings, "before": self._before, "marks": np.array(self._marks, np.int64)}
        return own | nest({"waiting": self.waiting.state()})

    def _probe(self, rows: Rows, recogniser: Recogniser) -> Array:
        # The joiner gives rows a time, which training's rows may not have had.
        hashes = row_hashes(rows if np.isfinite(recogniser.last_time) else replace(rows, time=None))
        findings = recogniser.probe(self._before, hashes).astype(np.int32)
        # A burst of one and the same row is no more evidence than one.
        previous = np.concatenate([self._before[-1:] if len(self._before) else ~hashes[:1], hashes[:-1]])
        findings[(findings == recogniser.KNOWN) & (hashes == previous)] = recogniser.UNKNOWN
        self._before = np.concatenate([self._before, hashes])[-recogniser.LOOKBACK :]
        if rows.time is not None:
            findings[rows.time > recogniser.last_time] = recogniser.NEW
        return findings

    def _sort(self, findings: Array, first: int) -> Iterator[Rows | Report]:
        """Decide on the waiting rows as far as their findings go. Those before `first` have been counted."""
        assert self._recogniser
        score, is_skipping, _ = self._marks
        skip, decided, begun = np.zeros(len(findings), bool), 0, []
        probed = first + np.flatnonzero(findings[first:])
        for at, finding in zip(probed.tolist(), findings[probed].tolist(), strict=True):
            is_last = finding == Recogniser.LAST
            score = _PROOF if is_last else min(max(score + finding, 0), _PROOF)
            if score == _PROOF and not is_skipping:
                is_skipping = True
                begun.append(decided)
            if finding > 0 and is_skipping:
                skip[decided : at + 1], decided = findings[decided : at + 1] >= 0, at + 1
            if is_last or score == 0:
                if is_skipping and np.isfinite(
                    self._recogniser.last_time
                ):  # the last stretch before that time
                    skip[decided : at + 1] = findings[decided : at + 1] >= 0
                score, is_skipping, decided = 0, False, at + 1
        self._findings = findings[decided:]
        self._marks = [score, int(is_skipping), self.skipped + int(skip.sum())]
        if decided:
            rows, done = self.waiting.pop(decided), 0
            for start in (*begun, decided):
                yield rows.span(done, start).where(~skip[done:start])
                if start < decided:
                    yield Report("skip", "Skipping rows that the model has learned before.")
                done = start

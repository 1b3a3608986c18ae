"""The guard: rows reach the model only once their click rate has been found ordinary.

Two cumulative sums (Page's CUSUM) weigh the evidence that the odds of a click have fallen, or risen,
from the usual ones. Rows wait while either sum is above zero. If both return to zero the rows are
learned, and if one reaches the alarm they are withheld. A sum leaves zero where a change begins, so
the model sees next to nothing of a broken feed, and needs no rolling back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Rows
from ctr.model.model import Model
from ctr.streaming.backlog import Backlog
from ctr.streaming.reports import Report

# The shifts in odds that are tested for. A sum grows once the odds are under 0.5 or over 2.5 times the usual.
_SHIFTS = (1 / 5, 5.0)
_ALARM = 30.0  # a log likelihood ratio: about 40 missing clicks
_LEAST_ALARM_ROWS = 1000  # shorter bursts are part of real traffic
# Rows are judged in steps that should hold this many of the rarer outcome.
_STEP_OUTCOMES, _LEAST_STEP, _MOST_STEP = 10, 100, 20_000
_MOST_DOUBTED_STEPS = 100
# The usual rate starts as that of training, worth a few steps, and becomes a moving average.
_FIRST_MEMORY_STEPS, _MEMORY_STEPS = 20, 500
_MOST_KEPT_ROWS = 100_000


@dataclass
class Watch:
    """The guard's figures."""

    usual_rate: float
    memory: float = _FIRST_MEMORY_STEPS
    sums: tuple[float, ...] = (0.0, 0.0)
    reason: str | None = None
    """Why rows are being withheld, if they are."""
    withheld: int = 0
    accepted_rate: float | None = None


class Guard:
    """`judge` is the model that the stream began with. No feed can sway it, so it can tell a change in
    the mix of traffic, which it predicts, from a change in the labels."""

    def __init__(self, judge: Model, watch: Watch | None, state: State) -> None:
        ensemble = judge.ensembles[0]
        self.judge = judge
        self.watch = watch or Watch(1 / (1 + math.exp(-ensemble.encoder.base_logit - ensemble.shift)))
        self._new, self._doubted, self._kept = (Backlog(part(state, n)) for n in ("new", "doubted", "kept"))

    @property
    def waiting(self) -> int:
        return len(self._new) + len(self._doubted)

    def admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """The rows that may now be learned, in order, with a report wherever a hold begins or ends."""
        self._new.append(rows)
        while len(self._new) >= (size := self._step_rows()):
            step = self._new.pop(size)
            self._doubted.append(step)
            self.watch.sums = self._sums_after(step)
            evidence = max(self.watch.sums)
            if evidence >= _ALARM and (self.watch.reason or len(self._doubted) >= _LEAST_ALARM_ROWS):
                broken = self.watch.reason or self._surprises_judge(self._doubted.peek(), self.watch.sums)
                yield from self._withhold() if broken else self._clear()
            elif evidence == 0 or len(self._doubted) >= _MOST_DOUBTED_STEPS * size:
                yield from self._clear()

    def presumed_good(self) -> Rows | None:
        """The waiting rows, unless they look broken on the evidence so far. Decides nothing."""
        if self.watch.reason or not self.waiting:
            return None
        rows = Rows.concat([queue.peek() for queue in (self._doubted, self._new) if queue])
        sums = self._sums_after(self._new.peek()) if self._new else self.watch.sums
        return None if max(sums) >= _ALARM and self._surprises_judge(rows, sums) else rows

    def flush(self, trusting: bool = False) -> Iterator[Rows | Report]:
        """Decide on the waiting rows now. `trusting` clears them whatever they look like."""
        good = trusting or self.presumed_good() is not None
        if self._new:
            self._doubted.append(self._new.pop())
        if good:
            yield from self._clear()
        elif self._doubted:
            yield from self._withhold()

    def accept(self, rate: float) -> Iterator[Rows | Report]:
        """Take this rate as the usual one, once, and judge the latest withheld rows again by it."""
        if rate == self.watch.accepted_rate:
            return
        self.watch = Watch(rate, withheld=self.watch.withheld - len(self._kept), accepted_rate=rate)
        yield Report("resume", f"Taking {rate:.2%} as the usual click rate.", {"usual_rate": rate})
        for rows in [queue.pop() for queue in (self._kept, self._doubted, self._new) if queue]:
            yield from self.admit(rows)

    def state(self) -> State:
        return nest({"new": self._new.state(), "doubted": self._doubted.state(), "kept": self._kept.state()})

    def _step_rows(self) -> int:
        rarer = max(min(self.watch.usual_rate, 1 - self.watch.usual_rate), _STEP_OUTCOMES / _MOST_STEP)
        return max(round(_STEP_OUTCOMES / rarer), _LEAST_STEP)

    def _sums_after(self, step: Rows) -> tuple[float, ...]:
        rate = _click_rate(step)
        return tuple(
            max(total + len(step) * _evidence(rate, self.watch.usual_rate, shift), 0.0)
            for total, shift in zip(self.watch.sums, _SHIFTS, strict=True)
        )

    def _surprises_judge(self, rows: Rows, sums: tuple[float, ...]) -> bool:
        weight = rows.weights.astype(np.float64)
        if not weight.any():
            return False
        rate, expected = (np.average(x, weights=weight) for x in (rows.labels, self.judge.predict_rows(rows)))
        return _evidence(float(rate), float(expected), _SHIFTS[sums.index(max(sums))]) > 0

    def _clear(self) -> Iterator[Rows | Report]:
        watch = self.watch
        if watch.reason:
            watch.reason, self._kept = None, Backlog()
            message = f"Learning and publishing again; {watch.withheld:,} rows have been withheld in all."
            yield Report("resume", message, {"withheld": watch.withheld})
        watch.sums = (0.0, 0.0)
        if self._doubted:
            rows = self._doubted.pop()
            steps = len(rows) / self._step_rows()
            watch.usual_rate += (_click_rate(rows) - watch.usual_rate) * steps / (watch.memory + steps)
            watch.memory = min(watch.memory + steps, _MEMORY_STEPS)
            yield rows

    def _withhold(self) -> Iterator[Report]:
        watch, rows = self.watch, self._doubted.pop()
        watch.sums = tuple(min(total, _ALARM) for total in watch.sums)  # so that recovery is as quick
        watch.withheld += len(rows)
        self._kept.append(rows)
        self._kept.keep_last(_MOST_KEPT_ROWS)
        if not watch.reason:
            rate, usual = _click_rate(rows), watch.usual_rate
            watch.reason = _reason(rate, usual, len(rows))
            yield Report("hold", watch.reason, {"click_rate": rate, "usual_rate": usual})


def _click_rate(rows: Rows) -> float:
    """Unweighted, so that one heavy row is no alarm."""
    return int(np.count_nonzero(rows.labels)) / len(rows)


def _evidence(rate: float, expected: float, shift: float) -> float:
    """A row's mean log likelihood ratio, of odds `shift` times the expected ones against those."""
    return rate * math.log(shift) - math.log1p(expected * (shift - 1))


def _reason(rate: float, usual: float, rows: int) -> str:
    stalled = rate < usual / 20
    what = "Clicks have stalled" if stalled else f"The click rate has {'fallen' if rate < usual else 'risen'}"
    return (
        f"{what}: {rate:.2%} over {rows:,} rows, where {usual:.2%} is usual. The guard keeps the last good "
        "model, and learns nothing until the rate is back."
        + ("" if stalled or rate == 1 else f" If the change is real, restart with `accept_rate={rate:.3g}`")
    )

"""The guard's course: rows are cleared step by step, or doubted, and then explained or withheld.

Every decision falls at the end of a step, whose length depends only on earlier rows. The judge is the live
model, which has learned all that was cleared and nothing else. One step always waits, since a fault that
begins late in a step shows only in the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.streaming.backlog import Backlog
from ctr.streaming.guard.change import Shadow, grown_values, new_traffic
from ctr.streaming.guard.faults import LABEL_FAULTS, Fault, Stretch, Usual, onset, recovery, turn
from ctr.streaming.guard.holds import Hold
from ctr.streaming.guard.withheld import Withheld
from ctr.streaming.reports import Report

# Log likelihood ratios. An alarm is about 40 missing clicks.
_ALARM, _DOUBT = 30.0, 8.0
_LEAST_ALARM_ROWS = 900  # shorter bursts are part of real traffic
# A step should hold this many of the rarer outcome.
_STEP_OUTCOMES, _LEAST_STEP, _MOST_STEP = 100, 1000, 20_000
_MOST_DOUBTED_STEPS = 20
# A lost signal is announced only after the shadow has had this many steps to find another.
_SHADOW_STEPS = 8
# The signal is back when the shadow gains this share of what the model usually does.
_SIGNAL_SHARE = 0.12
_MOST_HOLDS = 10


@dataclass
class _Watch:
    usual: Usual
    suspect: Fault | None = None
    """A column's fault that the latest step showed."""
    hold: Hold | None = None
    past: list[Hold] = field(default_factory=list)
    holds: int = 0
    withheld: int = 0
    """The rows of the holds that have ended."""
    trusted: list[str] = field(default_factory=list)
    accepted_rate: float | None = None


class Guard:
    """Whoever takes rows from it must have `model` learn them before taking more."""

    def __init__(self, model: Model, files: Withheld, notes: dict[str, Any] | None, state: State) -> None:
        self.model, self._files = model, files
        self.watch = msgspec.convert(notes, _Watch) if notes else _Watch(Usual.of(model))
        self._new, self._doubted = (Backlog(part(state, name)) for name in ("new", "doubted"))
        # For the doubted rows, where they have been found: the judge's logits, and the shadow's gains.
        self._logits, self._gains = (state.get(name, np.empty(0)) for name in ("logits", "gains"))
        self._shadow = Shadow(part(state, "shadow")) if self.watch.hold else None

    @property
    def reason(self) -> str | None:
        """Why rows are being withheld, if they are."""
        return self.watch.hold.reason if self.watch.hold else None

    @property
    def withheld(self) -> int:
        hold = self.watch.hold
        return self.watch.withheld + (hold.rows + len(self._doubted) if hold and hold.reason else 0)

    @property
    def waiting(self) -> int:
        return len(self._new) + (0 if self.reason else len(self._doubted))

    @property
    def files(self) -> set[str]:
        return {name for hold in (*self.watch.past, self.watch.hold) if hold for name in hold.files}

    def admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """The rows that may now be learned, in order, with a report wherever a hold begins or ends."""
        self._new.append(rows)
        while len(self._new) >= self._step_rows:
            yield from self._take(self._new.pop(self._step_rows))

    def presumed_good(self, later: Rows | None) -> Rows | None:
        """Of the waiting rows and these `later` ones, those before any that look broken. Decides nothing."""
        parts = [queue.peek() for queue in (self._doubted, self._new) if queue] + ([later] if later else [])
        if self.watch.hold or not parts:
            return None
        stretch = Stretch(self.model, self.watch.usual, Rows.concat(parts))
        return stretch.rows.span(0, self._sound_rows(stretch)) or None

    def flush(self, later: Rows | None) -> Iterator[Rows | Report]:
        """The source has ended: decide on the evidence so far."""
        if later:
            yield from self.admit(later)
        if self._new:
            yield from self._take(self._new.pop())
        if hold := self.watch.hold:
            yield from self._announce(hold)
        elif self._doubted:
            yield from self._release(self._sound_rows(self._scored()))

    def trust(self) -> Iterator[Rows | Report]:
        """Let all the rows through, whatever they look like."""
        if self.watch.hold:
            yield from self._accept_hold("the guard is off")
        yield from self._release(len(self._doubted))
        if self._new:
            yield self._new.pop()

    def accept(self, number: int) -> Iterator[Rows | Report]:
        """Learn the rows of this hold, if they have not been learned."""
        watch = self.watch
        if watch.hold and watch.hold.number == number:
            if watch.hold.fault.kind == "leak":
                watch.trusted.append(self._scored().buckets.name(watch.hold.fault.column))
            yield from self._accept_hold("it was accepted")
        elif number > watch.holds:
            raise SettingError(f"`accept` names hold {number}, and this stream has had {watch.holds}")
        for hold in [hold for hold in watch.past if hold.number == number]:
            yield from self._learn_past(hold)

    def accept_rate(self, rate: float) -> Iterator[Rows | Report]:
        """Take this rate as the usual one, once, and judge the present hold's rows again by it."""
        watch, hold = self.watch, self.watch.hold
        if rate == watch.accepted_rate:
            return
        watch.usual, watch.accepted_rate = replace(watch.usual, rate=rate, recent_rate=rate), rate
        yield Report("resume", f"Taking {rate:.2%} as the usual click rate.", {"usual_rate": rate})
        waiting = self.drain()
        for rows in self._files.read(hold.files if hold else ()):
            yield from self.admit(rows)
        for rows in waiting:
            yield from self.admit(rows)

    def drain(self) -> list[Rows]:
        """Remove the rows that are in memory, and forget any doubt about them."""
        self.watch.hold = self.watch.suspect = self._shadow = None
        self._logits = self._gains = np.empty(0)
        return [queue.pop() for queue in (self._doubted, self._new) if queue]

    def notes(self) -> dict[str, Any]:
        return msgspec.to_builtins(self.watch)

    def state(self) -> State:
        shadow = self._shadow.state() if self._shadow else {}
        queues = nest({"new": self._new.state(), "doubted": self._doubted.state(), "shadow": shadow})
        return queues | {"logits": self._logits, "gains": self._gains}

    @property
    def _step_rows(self) -> int:
        rate = self.watch.usual.rate
        rarer = 1 if self.model.schema.impressions else max(min(rate, 1 - rate), 1e-9)
        return min(max(round(_STEP_OUTCOMES / rarer), _LEAST_STEP), _MOST_STEP)

    def _take(self, rows: Rows) -> Iterator[Rows | Report]:
        watch, step = self.watch, Stretch(self.model, self.watch.usual, rows)
        if watch.hold and self._shadow:
            self._gains = np.append(self._gains, self._shadow.learn(step, watch.hold.rate))
            self._doubt(step)
            yield from self._follow(watch.hold)
            return
        before = self._doubted.peek() if self._doubted else None
        earlier, watch.suspect = watch.suspect, step.column_fault(before, watch.trusted)
        if not (len(self._logits) or watch.suspect) and step.looks_sound():
            watch.usual = watch.usual.after(step)
            yield from self._release(len(self._doubted))
            self._doubted.append(rows)
            return
        self._doubt(step)
        # A leak must also explain a step that it was not fitted to.
        is_confirmed = earlier and step.evidence(earlier).sum() > _ALARM
        yield from self._weigh([earlier] if earlier and is_confirmed else [], step)

    def _doubt(self, step: Stretch) -> None:
        logits = self._scored().logits if self._doubted else self._logits
        self._doubted.append(step.rows)
        self._logits = np.append(logits, step.logits)

    def _scored(self) -> Stretch:
        return Stretch(
            self.model, self.watch.usual, self._doubted.peek(), self._logits if len(self._logits) else None
        )

    def _weigh(self, confirmed: list[Fault], step: Stretch) -> Iterator[Rows | Report]:
        watch, doubted = self.watch, self._scored()
        onsets = {fault: onset(doubted, fault) for fault in (*confirmed, *LABEL_FAULTS)}
        for fault, (start, evidence) in onsets.items():
            if evidence >= _ALARM and len(doubted) - start >= _LEAST_ALARM_ROWS:
                yield from self._release(start)
                yield from self._begin(fault)
                return
        is_doubtful = watch.suspect or any(evidence > _DOUBT for _, evidence in onsets.values())
        if not is_doubtful or len(doubted) >= _MOST_DOUBTED_STEPS * self._step_rows:
            watch.usual = watch.usual.after(step)
            yield from self._release(len(doubted) - len(step))
            self._logits = np.empty(0)
        elif step.is_rate_near(watch.usual.recent_rate):
            watch.usual = watch.usual.following(step)

    def _sound_rows(self, stretch: Stretch) -> int:
        last = stretch.span(max(len(stretch) - self._step_rows, 0))
        suspect = self.watch.suspect or last.column_fault(stretch.rows, self.watch.trusted)
        onsets = [onset(stretch, fault) for fault in (*LABEL_FAULTS, suspect) if fault]
        return min((start for start, evidence in onsets if evidence >= _ALARM), default=len(stretch))

    def _release(self, count: int) -> Iterator[Rows]:
        if count:
            yield self._pop(count)

    def _pop(self, count: int) -> Rows:
        self._logits, self._gains = self._logits[count:], self._gains[count:]
        return self._doubted.pop(count)

    def _begin(self, fault: Fault) -> Iterator[Rows | Report]:
        watch, doubted = self.watch, self._scored()
        watch.hold, watch.suspect = Hold.of(fault, doubted, watch.holds + 1), None
        watch.holds += 1
        self._shadow = Shadow({})
        self._gains = self._shadow.learn(doubted, watch.hold.rate)
        yield from self._follow(watch.hold)

    def _follow(self, hold: Hold) -> Iterator[Rows | Report]:
        """End the hold if the feed is sound again or the world has changed."""
        doubted, steps = self._scored(), (hold.rows + len(self._doubted)) / self._step_rows
        end, evidence = recovery(doubted, hold.fault)
        if evidence >= _ALARM:
            after = doubted.span(end)
            others = [fault for fault in LABEL_FAULTS if after.evidence(fault).sum(axis=1).min() > _DOUBT]
            self._withhold(hold, end)
            if others:
                hold.fault, hold.is_mixed = others[0], True
            else:
                yield from self._announce(hold, doubted.span(0, end) if end else None)
                yield from self._end(hold)
        elif hold.fault in LABEL_FAULTS and (why := self._explanation(hold, doubted)):
            yield from self._accept_hold(why, keeps_files=hold.is_mixed)
        elif earlier := next((each for each in reversed(self.watch.past) if hold.repeats(each)), None):
            yield from self._learn_past(earlier)
            yield from self._accept_hold("it came at this time on an earlier day too")
        else:
            is_lost = onset(doubted, Fault("no signal"))[1] > _DOUBT and hold.fault in LABEL_FAULTS
            if steps >= (
                _SHADOW_STEPS if is_lost or (hold.fault in LABEL_FAULTS and grown_values(doubted)) else 0
            ):
                yield from self._announce(hold)
            if len(doubted) >= _MOST_DOUBTED_STEPS * self._step_rows:
                self._withhold(hold, len(doubted) // 2)

    def _explanation(self, hold: Hold, doubted: Stretch) -> str | None:
        """Why the doubted rows are sound after all, if they are."""
        if column := new_traffic(doubted, hold.fault):
            return f"it comes from new values of {column!r}, and the other rows are as ever"
        start, gain = turn(self._gains)
        usual_gain = doubted.rate * (1 - doubted.rate) * self.watch.usual.separation**2 / 2
        is_back = gain > max(_DOUBT * 2, _SIGNAL_SHARE * usual_gain * doubted.weight[start:].sum())
        # Clicks that are lost at random leave the old signal, and a shadow would find that too.
        if not is_back or doubted.span(start).evidence(Fault("no signal")).sum() <= 0:
            return None
        if hold.rows + start > _SHADOW_STEPS * self._step_rows:  # more than the shadow needs to learn
            self._withhold(hold, start)
            hold.is_mixed = True
        return "clicks follow the columns again, in a new way"

    def _accept_hold(self, why: str, keeps_files: bool = False) -> Iterator[Rows | Report]:
        """Learn the rows of the present hold; with `keeps_files`, only those since its last part was
        stored."""
        watch, hold = self.watch, self.watch.hold
        assert hold
        if self._doubted:
            watch.usual = watch.usual.after(self._scored(), afresh=True)
        if keeps_files:
            yield from self._announce(hold)
            yield from self._end(hold)
        else:
            watch.hold = self._shadow = None
            message = f"Learning a change in the rows as real: {why}."
            yield Report("resume" if hold.reason else "change", message, {"withheld": watch.withheld})
            yield from self._files.read(hold.files)
        yield from self._release(len(self._doubted))

    def _learn_past(self, hold: Hold) -> Iterator[Rows]:
        files, hold.files = hold.files, []
        self.watch.withheld -= hold.rows
        hold.rows = 0
        yield from self._files.read(files)

    def _withhold(self, hold: Hold, count: int) -> None:
        if count:
            rows = self._pop(count)
            self._files.write(hold.add(rows), rows)

    def _announce(self, hold: Hold, rows: Stretch | None = None) -> Iterator[Report]:
        if not hold.reason:
            hold.explain(rows or self._scored())
            figures: dict[str, Any] = {"hold": hold.number, "fault": hold.fault.kind, "column": hold.column}
            figures |= {"click_rate": hold.rate, "usual_rate": self.watch.usual.recent_rate}
            yield Report("hold", str(hold.reason), figures)

    def _end(self, hold: Hold) -> Iterator[Report]:
        watch = self.watch
        watch.hold = self._shadow = None
        watch.past = [*watch.past, hold][-_MOST_HOLDS:]
        watch.withheld += hold.rows
        self._gains = np.empty(0)
        message = f"Learning and publishing again; {watch.withheld:,} rows have been withheld in all."
        yield Report("resume", message, {"withheld": watch.withheld})

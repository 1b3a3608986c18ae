"""The guard's decisions: which rows are learned, which wait, and which are withheld.

Rows are judged in steps. The judge is the live model, which has learned all the rows that were cleared and
no others. The guard is in one of three states:

- The feed looks sound. The latest step waits, since a fault that begins late in one step shows only in the
  next, and the step before it is cleared.
- The feed is suspect. Steps pile up until the evidence for a fault either fades or sets off the alarm.
- A hold is in progress. Rows are withheld until the feed recovers, or the change turns out to be real.

Every decision falls at the end of a step, whose length depends only on earlier rows. So no decision depends
on batches or restarts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.rows import Rows
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.streaming.guard.change import ShadowModel, column_of_new_traffic, grown_values
from ctr.streaming.guard.faults import (
    LABEL_FAULTS,
    LEAST_ALARM_ROWS,
    NO_SIGNAL,
    WIDEST_SWING,
    Fault,
    Stretch,
    UsualTraffic,
    change_point,
    onset,
    recovery,
)
from ctr.streaming.guard.holds import Hold
from ctr.streaming.guard.recent_rows import RecentRows
from ctr.streaming.guard.withheld import Withheld
from ctr.streaming.reports import Report

# Thresholds of evidence, as log likelihood ratios. An alarm is about 40 missing clicks.
_ALARM = 30.0
_SUSPICION = 8.0
# A step should hold this many of the rarer outcome, within these bounds on its rows.
_STEP_OUTCOMES = 100
_LEAST_STEP_ROWS = 1000
_MOST_STEP_ROWS = 20_000
_MOST_SUSPECT_STEPS = 20  # that are kept in memory
# A lost signal is announced only after the shadow model has had this many steps to find another.
_SHADOW_STEPS = 8
# The signal is back when the shadow model gains this share of what the live model usually does.
_SIGNAL_SHARE = 0.12
_MOST_PAST_HOLDS = 10


@dataclass
class GuardNotes:
    """The part of a guard's state that is not arrays. Checkpoints store it."""

    usual: UsualTraffic
    suspect: Fault | None = None
    """A fault of one column that the latest step showed, and that the next must confirm."""
    hold: Hold | None = None
    """The hold in progress."""
    past: list[Hold] = field(default_factory=list)
    """The latest holds that have ended, whose rows are still on disk."""
    holds: int = 0
    """How many holds have begun."""
    withheld: int = 0
    """The rows of the holds that have ended."""
    trusted: list[str] = field(default_factory=list)
    """The columns that looked like leaks, and that the operator has accepted."""
    accepted_rate: float | None = None
    """The last `accept_rate` that took effect."""
    real_rate: float | None = None
    """The click rate of the latest change that was accepted, by the operator or by the guard."""


class Guard:
    """Passes rows on to be learned once they look sound, and withholds those of a broken feed.

    Its methods yield rows and reports. The caller must have `model` learn each yielded batch of rows before
    it takes the next item, because the model is the judge of what follows.
    """

    def __init__(self, model: Model, files: Withheld, notes: GuardNotes | None, state: State) -> None:
        self.model = model
        self.notes = notes or GuardNotes(UsualTraffic.of(model))
        self._files = files
        self._new = Backlog(part(state, "new"))  # rows that do not yet fill a step
        self._uncleared = Backlog(part(state, "doubted"))  # rows of whole steps that have not been cleared
        # For each uncleared row: the model's logit while the feed is suspect or held, and the shadow model's
        # gain during a hold. Otherwise these are empty.
        self._logits = state.get("logits", np.empty(0))
        self._gains = state.get("gains", np.empty(0))
        self._shadow = ShadowModel(part(state, "shadow")) if self.notes.hold else None
        self.recent = RecentRows(UsualTraffic.of(model).rate, part(state, "recent"))
        """The caller adds the rows that the model learns."""

    @property
    def reason(self) -> str | None:
        """Why rows are being withheld, or None if no hold has been announced."""
        return self.notes.hold.reason if self.notes.hold else None

    @property
    def withheld(self) -> int:
        """How many rows are withheld, by past holds and by one that has been announced."""
        hold = self.notes.hold
        if hold and hold.reason:
            return self.notes.withheld + hold.rows + len(self._uncleared)
        return self.notes.withheld

    @property
    def waiting(self) -> int:
        """How many rows are in memory and do not count as withheld."""
        return len(self._new) + (0 if self.reason else len(self._uncleared))

    @property
    def files(self) -> set[str]:
        """The names of the files of withheld rows that may still be needed."""
        return {name for hold in (*self.notes.past, self.notes.hold) if hold for name in hold.files}

    def admit(self, rows: Rows) -> Iterator[Rows | Report]:
        """Yield the rows that may now be learned, in order, with a report wherever a hold begins or ends."""
        self._new.append(rows)
        while len(self._new) >= self._step_rows:
            yield from self._judge_step(self._new.pop(self._step_rows))

    def held(self) -> list[Rows]:
        """Return the rows that are in memory, oldest first, and change nothing."""
        return [queue.peek() for queue in (self._uncleared, self._new) if queue]

    def presumed_sound(self, later: Rows | None) -> Rows | None:
        """Return the waiting rows and then the `later` ones, up to any that look broken. Nothing changes."""
        parts = self.held()
        if later:
            parts.append(later)
        if self.notes.hold or not parts:
            return None
        stretch = Stretch(self.model, self.notes.usual, Rows.concat(parts))
        return stretch.rows.span(0, self._count_sound_rows(stretch)) or None

    def flush(self) -> Iterator[Rows | Report]:
        """Decide on all the rows that wait, by the evidence so far, because the source has ended."""
        if self._new:
            yield from self._judge_step(self._new.pop())
        if self.notes.hold:
            yield from self._announce(self.notes.hold)
        elif self._uncleared:
            yield from self._release(self._count_sound_rows(self._uncleared_stretch()))

    def release_all(self) -> Iterator[Rows | Report]:
        """Yield the rows of the present hold and all that wait, whatever they look like."""
        if self.notes.hold:
            yield from self._accept_hold("the guard is off")
        yield from self._release(len(self._uncleared))
        if self._new:
            yield self._new.pop()

    def accept(self, number: int) -> Iterator[Rows | Report]:
        """Yield the rows of the hold of this number, unless they have been learned already."""
        notes = self.notes
        if notes.hold and notes.hold.number == number:
            if notes.hold.fault.kind == "leak":
                notes.trusted.append(self._uncleared_stretch().buckets.name(notes.hold.fault.column))
            self.recent.clear()  # They come from before the change.
            yield from self._accept_hold("it was accepted")
        elif number > notes.holds:
            raise SettingError(f"`accept` names hold {number}, and this stream has had {notes.holds}")
        for hold in notes.past:
            if hold.number == number:
                yield from self._release_past(hold)

    def accept_rate(self, rate: float) -> Iterator[Rows | Report]:
        """Take this click rate as the usual one, once, and judge the present hold's rows again by it."""
        notes = self.notes
        if rate == notes.accepted_rate:
            return
        held_files = notes.hold.files if notes.hold else []
        notes.usual = replace(notes.usual, rate=rate, recent_rate=rate, trusted_rate=rate)
        notes.accepted_rate = rate
        notes.real_rate = rate
        self.recent.clear()
        yield Report("resume", f"Taking {rate:.2%} as the usual click rate.", {"usual_rate": rate})
        waiting = self.drain()
        for rows in self._files.read(held_files):
            yield from self.admit(rows)
        for rows in waiting:
            yield from self.admit(rows)

    def drain(self) -> list[Rows]:
        """Remove and return the rows that are in memory, and forget any suspicion or hold in progress."""
        self._forget_hold()
        self.notes.suspect = None
        self._logits = np.empty(0)
        self._gains = np.empty(0)
        return [queue.pop() for queue in (self._uncleared, self._new) if queue]

    def state(self) -> State:
        """Return the arrays from which, with `notes`, the constructor restores this guard."""
        shadow = self._shadow.state() if self._shadow else {}
        parts = nest({"new": self._new.state(), "doubted": self._uncleared.state(), "shadow": shadow})
        return parts | nest({"recent": self.recent.state()}) | {"logits": self._logits, "gains": self._gains}

    @property
    def _step_rows(self) -> int:
        rate = self.notes.usual.rate
        outcomes_per_row = 1 if self.model.schema.impressions else max(min(rate, 1 - rate), 1e-9)
        return min(max(round(_STEP_OUTCOMES / outcomes_per_row), _LEAST_STEP_ROWS), _MOST_STEP_ROWS)

    def _judge_step(self, rows: Rows) -> Iterator[Rows | Report]:
        """Take the rows of one step, in whichever state the guard is."""
        notes = self.notes
        step = Stretch(self.model, notes.usual, rows)
        if notes.hold and self._shadow:
            self._gains = np.append(self._gains, self._shadow.learn(step, notes.hold.rate))
            self._buffer_suspect_rows(step)
            yield from self._review_hold(notes.hold)
            return

        earlier_rows = self._uncleared.peek() if self._uncleared else None
        earlier_fault = notes.suspect
        notes.suspect = step.column_fault(earlier_rows, notes.trusted)
        is_suspect = len(self._logits) or notes.suspect
        if not is_suspect and step.looks_sound():
            notes.usual = notes.usual.after(step)
            yield from self._release(len(self._uncleared))
            self._uncleared.append(rows)
            return

        self._buffer_suspect_rows(step)
        faults = list(LABEL_FAULTS)
        # A column's fault must show again, and explain a step that it was not fitted to.
        if earlier_fault and notes.suspect and step.evidence(earlier_fault).sum() > _ALARM:
            faults.insert(0, earlier_fault)
        yield from self._weigh_evidence(faults, step)

    def _buffer_suspect_rows(self, step: Stretch) -> None:
        """Add a step to the uncleared rows, and keep the model's logits for all of them."""
        earlier_logits = self._uncleared_stretch().logits if self._uncleared else self._logits
        self._uncleared.append(step.rows)
        self._logits = np.append(earlier_logits, step.logits)

    def _uncleared_stretch(self) -> Stretch:
        logits = self._logits if len(self._logits) else None
        return Stretch(self.model, self.notes.usual, self._uncleared.peek(), logits)

    def _weigh_evidence(self, faults: list[Fault], step: Stretch) -> Iterator[Rows | Report]:
        """Begin a hold for the first of these faults that sets off the alarm, clear the rows, or wait."""
        notes = self.notes
        uncleared = self._uncleared_stretch()
        onsets = {fault: onset(uncleared, fault) for fault in faults}
        for fault, (start, evidence) in onsets.items():
            if evidence >= _ALARM and len(uncleared) - start >= LEAST_ALARM_ROWS:
                yield from self._release(start)
                yield from self._begin_hold(fault)
                return
        is_suspect = notes.suspect or any(evidence > _SUSPICION for _, evidence in onsets.values())
        if not is_suspect or len(uncleared) >= _MOST_SUSPECT_STEPS * self._step_rows:
            notes.usual = notes.usual.after(step)
            yield from self._release(len(uncleared) - len(step))
            self._logits = np.empty(0)
        elif step.is_rate_near(notes.usual.recent_rate):
            notes.usual = notes.usual.with_recent_rate_after(step)

    def _count_sound_rows(self, stretch: Stretch) -> int:
        """Return how many rows come before the first fault that would set off the alarm."""
        last_step = stretch.span(max(len(stretch) - self._step_rows, 0))
        column_fault = self.notes.suspect or last_step.column_fault(stretch.rows, self.notes.trusted)
        onsets = [onset(stretch, fault) for fault in (*LABEL_FAULTS, column_fault) if fault]
        return min((start for start, evidence in onsets if evidence >= _ALARM), default=len(stretch))

    def _release(self, count: int) -> Iterator[Rows]:
        """Clear the oldest `count` uncleared rows."""
        if count:
            yield self._pop(count)

    def _withhold(self, hold: Hold, count: int) -> None:
        """Move the oldest `count` uncleared rows to a file of the hold."""
        if count:
            rows = self._pop(count)
            self._files.write(hold.add(rows), rows)
            self.recent.add_withheld(rows)

    def _pop(self, count: int) -> Rows:
        self._logits = self._logits[count:]
        self._gains = self._gains[count:]
        return self._uncleared.pop(count)

    def _begin_hold(self, fault: Fault) -> Iterator[Rows | Report]:
        """Hold the uncleared rows, with no announcement until `_review_hold` makes one."""
        notes = self.notes
        uncleared = self._uncleared_stretch()
        notes.holds += 1
        notes.hold = Hold.of(fault, uncleared, notes.holds)
        notes.suspect = None
        self._shadow = ShadowModel({})
        self._gains = self._shadow.learn(uncleared, notes.hold.rate)
        yield from self._review_hold(notes.hold)

    def _review_hold(self, hold: Hold) -> Iterator[Rows | Report]:
        """End the hold if the feed is sound again or the change is real, and otherwise go on holding."""
        uncleared = self._uncleared_stretch()
        end, evidence = recovery(uncleared, hold.fault)
        if evidence >= _ALARM:
            yield from self._recover(hold, uncleared, end)
        elif hold.fault in LABEL_FAULTS and (why := self._find_real_change(hold, uncleared)):
            yield from self._accept_hold(why, keeps_files=hold.is_mixed)
        elif earlier := next((past for past in reversed(self.notes.past) if hold.repeats(past)), None):
            yield from self._release_past(earlier)
            yield from self._accept_hold("it came at this time on an earlier day too")
        else:
            steps = (hold.rows + len(uncleared)) / self._step_rows
            if steps >= _SHADOW_STEPS or not _may_be_real_change(hold, uncleared):
                yield from self._announce(hold)
            if len(uncleared) >= _MOST_SUSPECT_STEPS * self._step_rows:
                self._withhold(hold, len(uncleared) // 2)

    def _recover(self, hold: Hold, uncleared: Stretch, end: int) -> Iterator[Report]:
        """Withhold the rows up to the fault's `end`, and end the hold unless another fault follows."""
        after = uncleared.span(end)
        others = [fault for fault in LABEL_FAULTS if after.evidence(fault).sum(axis=1).min() > _SUSPICION]
        self._withhold(hold, end)
        if others:
            hold.fault = others[0]
            hold.is_mixed = True
        else:
            yield from self._announce(hold, uncleared.span(0, end) if end else None)
            yield from self._end_hold(hold)

    def _find_real_change(self, hold: Hold, uncleared: Stretch) -> str | None:
        """Return why the uncleared rows are sound after all, or None.

        If a new signal came only long after the hold began, the rows before it are withheld.
        """
        if column := column_of_new_traffic(uncleared, hold.fault):
            return f"it comes from new values of {column!r}, and the other rows are as ever"
        if not uncleared.is_rate_near(self.notes.usual.rate, WIDEST_SWING):
            return None  # A new signal would not account for that.
        start, gain = change_point(self._gains)
        usual_gain = uncleared.rate * (1 - uncleared.rate) * self.notes.usual.separation**2 / 2  # of a row
        has_signal = gain > max(_SUSPICION * 2, _SIGNAL_SHARE * usual_gain * uncleared.weight[start:].sum())
        # Clicks that are lost at random leave the old signal, and the shadow model would find that too.
        if not has_signal or uncleared.span(start).evidence(NO_SIGNAL).sum() <= 0:
            return None
        if hold.rows + start > _SHADOW_STEPS * self._step_rows:  # longer than the shadow model needs to learn
            self._withhold(hold, start)
            hold.is_mixed = True
        return "clicks follow the columns again, in a new way"

    def _accept_hold(self, why: str, keeps_files: bool = False) -> Iterator[Rows | Report]:
        """End the present hold and yield its rows. With `keeps_files`, those on disk stay withheld."""
        notes = self.notes
        hold = notes.hold
        assert hold
        if self._uncleared:
            notes.usual = notes.usual.after(self._uncleared_stretch(), afresh=True)
            notes.real_rate = notes.usual.recent_rate
        if keeps_files:
            yield from self._announce(hold)
            yield from self._end_hold(hold)
        else:
            self._forget_hold()
            message = f"Learning a change in the rows as real: {why}."
            yield Report("resume" if hold.reason else "change", message, {"withheld": notes.withheld})
            yield from self._files.read(hold.files)
        yield from self._release(len(self._uncleared))

    def _release_past(self, hold: Hold) -> Iterator[Rows]:
        """Yield the rows of a hold that has ended, and cease to count them as withheld."""
        files = hold.files
        self.notes.withheld -= hold.rows
        hold.files = []
        hold.rows = 0
        yield from self._files.read(files)

    def _announce(self, hold: Hold, broken: Stretch | None = None) -> Iterator[Report]:
        """Report a hold, once. The report describes the `broken` rows, or by default the uncleared ones."""
        if hold.reason:
            return
        broken = broken or self._uncleared_stretch()
        hold.explain(broken)
        figures = {
            "hold": hold.number,
            "fault": hold.fault.kind,
            "column": hold.column,
            "click_rate": broken.rate,
            "usual_rate": self.notes.usual.recent_rate,
        }
        yield Report("hold", str(hold.reason), figures)

    def _end_hold(self, hold: Hold) -> Iterator[Report]:
        """Make the present hold a past one, whose rows stay on disk."""
        notes = self.notes
        self._forget_hold()
        notes.past = [*notes.past, hold][-_MOST_PAST_HOLDS:]
        notes.withheld += hold.rows
        self._gains = np.empty(0)
        message = f"Learning and publishing again; {notes.withheld:,} rows have been withheld in all."
        yield Report("resume", message, {"withheld": notes.withheld})

    def _forget_hold(self) -> None:
        self.notes.hold = None
        self._shadow = None


def _may_be_real_change(hold: Hold, uncleared: Stretch) -> bool:
    """Return whether more rows might explain the hold, because the signal is lost or new values have come."""
    if hold.fault not in LABEL_FAULTS:
        return False
    _, evidence = onset(uncleared, NO_SIGNAL)
    return evidence > _SUSPICION or bool(grown_values(uncleared))

"""Rows that wait their turn."""

from collections import deque

from ctr._core.state import State
from ctr.dataset.rows import Rows


class Backlog:
    """A first-in, first-out queue of rows."""

    def __init__(self, state: State | None = None) -> None:
        self._parts: deque[Rows] = deque([Rows.from_state(state)] if state else [])
        self._rows = sum(map(len, self._parts))

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: Rows) -> None:
        if len(rows):
            self._parts.append(rows)
            self._rows += len(rows)

    def pop(self, count: int | None = None) -> Rows:
        """Remove the oldest rows: at least one, and by default all."""
        wanted, taken = self._rows if count is None else count, []
        self._rows -= wanted
        while wanted:
            part = self._parts.popleft()
            if len(part) > wanted:
                self._parts.appendleft(part.span(wanted, len(part)))
                part = part.span(0, wanted)
            taken.append(part)
            wanted -= len(part)
        return Rows.concat(taken)

    def keep_last(self, count: int) -> None:
        if self._rows > count:
            self.pop(self._rows - count)

    def peek(self) -> Rows:
        """All the rows, of which there must be some."""
        self.append(self.pop())
        return self._parts[0]

    def state(self) -> State:
        return self.peek().state() if self._rows else {}

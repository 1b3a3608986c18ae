"""A queue of rows that wait to be labelled, judged or learned."""

from collections import deque
from collections.abc import Iterator

from ctr._core.state import State
from ctr.dataset.rows import Rows


class Backlog:
    """A first-in, first-out queue of rows. It starts with the rows in `state`, if that is given."""

    def __init__(self, state: State | None = None) -> None:
        self._parts: deque[Rows] = deque([Rows.from_state(state)] if state else [])
        self._length = sum(map(len, self._parts))

    def __len__(self) -> int:
        return self._length

    def append(self, rows: Rows) -> None:
        if len(rows):
            self._parts.append(rows)
            self._length += len(rows)

    def pop(self, count: int | None = None) -> Rows:
        """Remove and return the oldest `count` rows, or by default all. There must be at least one."""
        wanted = self._length if count is None else count
        self._length -= wanted
        taken = []
        while wanted:
            part = self._parts.popleft()
            if len(part) > wanted:
                self._parts.appendleft(part.span(wanted, len(part)))
                part = part.span(0, wanted)
            taken.append(part)
            wanted -= len(part)
        return Rows.concat(taken)

    def parts(self) -> Iterator[Rows]:
        """Yield the rows, oldest first, in the pieces in which they are kept."""
        return iter(self._parts)

    def clear(self) -> None:
        self._parts.clear()
        self._length = 0

    def peek(self) -> Rows:
        """Return all the rows, and leave them in the queue. There must be at least one."""
        self.append(self.pop())  # joins the parts into one
        return self._parts[0]

    def state(self) -> State:
        """Return the rows as named arrays, or no arrays if the queue is empty."""
        return self.peek().state() if self._length else {}

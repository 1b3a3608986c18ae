"""Rows that share a context."""

from dataclasses import dataclass, replace

import numpy as np

from ctr.dataset.rows import Items, Rows


@dataclass(frozen=True)
class Candidates:
    rows: Rows
    """With the context's keys and numbers, but not its items, of which a history may have thousands."""
    shared: Items | None = None
    """The context's items, as one row."""

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, start: int, stop: int) -> "Candidates":
        return Candidates(self.rows.span(start, stop), self.shared)

    def whole(self) -> Rows:
        """As if each had been sent with the context's columns."""
        if not (self.shared and self.rows.items):
            return self.rows
        parts = self.rows.items, self.shared.take(np.zeros(len(self), np.int64))
        both, row = Items.concat(parts), np.tile(np.arange(len(self)), 2)
        order = np.lexsort((both.column, row.repeat(np.diff(both.offsets))))
        offsets = parts[0].offsets + parts[1].offsets
        return replace(
            self.rows, items=Items(offsets, both.column[order], both.key[order], both.value[order])
        )

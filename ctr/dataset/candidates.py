"""The rows of a ranking request: several candidate ads that share one context."""

from dataclasses import dataclass, replace

import numpy as np

from ctr.dataset.rows import Items, Rows


@dataclass(frozen=True)
class Candidates:
    """Candidates to score in one context, such as the ads that could be shown to one user.

    Attributes:
        rows: One row for each candidate. It includes the context's keys and numbers, but not the context's
            items, because a user's history may have thousands.
        shared: The context's items as a single row, or None if there are none.
    """

    rows: Rows
    shared: Items | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, start: int, stop: int) -> "Candidates":
        """Return a view of consecutive candidates, in the same context."""
        return Candidates(self.rows.span(start, stop), self.shared)

    def whole(self) -> Rows:
        """Return ordinary rows, with the context's items copied into each candidate's row."""
        if not (self.shared and self.rows.items):
            return self.rows
        context_items = self.shared.take(np.zeros(len(self), np.int64))
        items = Items.concat([self.rows.items, context_items])
        row_of_item = np.tile(np.arange(len(self)), 2).repeat(np.diff(items.offsets))
        order = np.lexsort((items.column, row_of_item))
        offsets = self.rows.items.offsets + context_items.offsets
        merged = Items(offsets, items.column[order], items.key[order], items.value[order])
        return replace(self.rows, items=merged)

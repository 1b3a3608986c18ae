"""Counts and reports the bad rows that a pass over an input left out."""

import logging
from dataclasses import dataclass, field

_MOST_MESSAGES = 5


@dataclass
class Skips:
    """A tally of the bad rows that were left out under `ReadOptions.skip_bad_rows`.

    Attributes:
        rows: How many rows were left out.
        messages: The file, line and cause of the first five.
        labels: How many of the rows were left out because of their label.
        totals: How many rows of totals were left out. They are not bad, and not among `rows`.
    """

    rows: int = 0
    messages: list[str] = field(default_factory=list)
    labels: int = 0
    totals: int = 0

    @property
    def room(self) -> int:
        """How many more messages would be kept."""
        return _MOST_MESSAGES - len(self.messages)

    def add(self, later: "Skips") -> None:
        """Add another tally to this one, in place.

        Args:
            later: The tally of rows that come after those counted so far.
        """
        self.rows += later.rows
        self.labels += later.labels
        self.totals += later.totals
        self.messages += later.messages[: self.room]

    def report(self) -> None:
        """Log the messages and the counts, through the logger `ctr`."""
        log = logging.getLogger("ctr")
        if self.totals:
            log.info(f"Left out {self.totals:,} {'row' if self.totals == 1 else 'rows'} of totals.")
        for message in self.messages:
            log.warning(f"Skipping {message}")
        if self.rows:
            log.warning(f"Skipped {self.rows:,} bad {'row' if self.rows == 1 else 'rows'}.")
        if self.labels > _MOST_MESSAGES:
            log.warning(
                f"{self.labels:,} of them were skipped for their label. If those are mostly of one class, "
                "every probability is biased."
            )

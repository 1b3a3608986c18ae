"""The bad rows that a pass over an input left out."""

import logging
from dataclasses import dataclass, field

_MOST_MESSAGES = 5


@dataclass
class Skips:
    rows: int = 0
    messages: list[str] = field(default_factory=list)
    """The place and cause of the first few."""
    labels: int = 0
    """How many were left out for their label."""

    @property
    def room(self) -> int:
        """How many more messages would be kept."""
        return _MOST_MESSAGES - len(self.messages)

    def add(self, later: "Skips") -> None:
        self.rows += later.rows
        self.labels += later.labels
        self.messages += later.messages[: self.room]

    def report(self) -> None:
        log = logging.getLogger("ctr")
        for message in self.messages:
            log.warning(f"Skipping {message}")
        if self.rows:
            log.warning(f"Skipped {self.rows:,} bad {'row' if self.rows == 1 else 'rows'}.")
        if self.labels > _MOST_MESSAGES:
            log.warning(
                f"{self.labels:,} of them were skipped for their label. If those are mostly of one class, "
                "every probability is biased."
            )

"""What a stream needs of one open file, whether it is text or Parquet."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ctr.readers.io.files import File
from ctr.streaming.bookmarks import Mark
from ctr.streaming.sources.base import Records

TAIL_BYTES = 4096
"""How many bytes before a mark its `tail_crc` covers."""


class LogFile(ABC):
    """An open file that can be checked against a mark, and read on from there."""

    file: File
    growing = False
    """Whether more may be appended, so that a half-written record must be left for later."""

    @abstractmethod
    def first_bytes(self, size: int) -> bytes:
        """Return up to `size` bytes of the file's head, which is what a mark's `head_crc` covers."""

    @abstractmethod
    def go_to(self, mark: Mark) -> bool:
        """Go to a mark, and return whether what comes just before it has the mark's checksum."""

    @abstractmethod
    def ends_before(self, mark: Mark) -> bool:
        """Return whether the file is too short to reach a mark."""

    @abstractmethod
    def records(self, mark: Mark | None, name: str, size: int) -> Iterator[tuple[Records, Mark]]:
        """Yield batches of at most `size` records, each with the mark just after it.

        Reading begins at `mark`, which `go_to` has just accepted, or at the start if that is None. Messages
        call the file `name`.
        """

    def close(self) -> None:  # noqa: B027
        """Release whatever the file holds open, which by default is nothing."""

"""One open file of a stream, and the mark that says how far it has been read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from ctr.readers.io.files import File
from ctr.streaming.sources.base import Records

TAIL_BYTES = 4096


@dataclass(frozen=True)
class Mark:
    """How far a file has been read, with checksums of its start and of the TAIL_BYTES before that place."""

    head_bytes: int
    head_crc: int
    offset: int = 0
    tail_crc: int = 0
    line: int = 1
    finished: str | None = None
    """The file's stamp when it was last read to its end."""


class LogFile(ABC):
    file: File
    growing = False
    """Whether more may be appended, so that a half-written record must be left for later."""

    @abstractmethod
    def head_crc(self, size: int) -> int:
        """The checksum of the first `size` bytes."""

    @abstractmethod
    def go_to(self, mark: Mark) -> bool:
        """Go to a mark. Returns whether what comes just before it has the mark's checksum."""

    @abstractmethod
    def ends_before(self, mark: Mark) -> bool: ...

    @abstractmethod
    def records(self, mark: Mark | None, name: str, size: int) -> Iterator[tuple[Records, Mark]]:
        """Batches of at most `size`, each with the mark after it: from the `mark` gone to, or the start."""

    def close(self) -> None:  # noqa: B027 - not every file holds something open
        pass

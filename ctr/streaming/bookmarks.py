"""How far each kind of source has been read. Checkpoints store these records, field names included."""

from dataclasses import dataclass

from msgspec import Struct, field


@dataclass(frozen=True)
class Mark:
    """How far one file has been read, with the checksums that recognise the file under any name."""

    head_bytes: int
    head_crc: int
    """The checksum of the file's first `head_bytes` bytes."""
    offset: int = 0
    """The next byte to read. Only text files use it."""
    tail_crc: int = 0
    """The checksum of the bytes just before the mark."""
    line: int = 1
    """The number of the next line, or of the next row in a Parquet file."""
    finished: str | None = None
    """The file's inode, size and modification time when it was last read to its end."""


class Bookmark(Struct, tag_field="kind"):
    """All that a source needs to resume where it stopped."""

    name: str
    """Tells one source from another. It holds no password."""


class FilesBookmark(Bookmark, tag="files"):
    """The position in a file, folder or glob."""

    marks: dict[str, Mark] = field(default_factory=dict)
    """By path. When a file is replaced, its mark stays under a key that is no file's path."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The inode, size and modification time of each file that was set aside as damaged, by path."""


class PipeBookmark(Bookmark, tag="pipe"):
    """A pipe has no position, so this only records whether one was read."""

    was_read: bool = False


class BrokerBookmark(Bookmark):
    """What the bookmarks of message brokers share."""

    head: str | None = None
    """The first messages, decoded as Latin-1. They settle the format, so that every run parses alike."""


class KafkaBookmark(BrokerBookmark, tag="kafka"):
    """The position in Kafka topics. Its keys have the form `TOPIC, partition N`."""

    offsets: dict[str, int] = field(default_factory=dict)
    """The next offset to read in each partition."""
    checksums: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """The offsets and checksums of a few messages that were read, which show if a topic was made anew.

    The order of the keys gives each partition the number by which the joiner knows it.
    """


class RedisBookmark(BrokerBookmark, tag="redis"):
    """The position in Redis streams."""

    positions: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    """Under `key KEY`: the id of the last entry read, and how many entries had been added up to that one."""


AnyBookmark = FilesBookmark | PipeBookmark | KafkaBookmark | RedisBookmark

"""Where a stream's records come from: files, a pipe, Kafka or Redis."""

import logging
import os
from pathlib import Path

from msgspec.structs import replace

from ctr.errors import SettingError
from ctr.readers.io.files import STDIN
from ctr.streaming.bookmarks import AnyBookmark, BrokerBookmark
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import EventSource, MakeParser, Records
from ctr.streaming.sources.files import Files
from ctr.streaming.sources.kafka import Kafka
from ctr.streaming.sources.pipe import Pipe
from ctr.streaming.sources.redis import Redis

__all__ = ["EventSource", "Records", "open_stream"]


def open_stream(
    address: str, settings: StreamSettings, make_parser: MakeParser, bookmark: AnyBookmark | None, state: Path
) -> EventSource:
    """Return the source at an address, set to go on from a bookmark.

    Args:
        address: A file, folder, glob or named pipe; `-` for standard input; or a Kafka or Redis URL.
        settings: The stream's options.
        make_parser: Makes a parser from the start of an input.
        bookmark: Where an earlier run stopped, or None to read from the start.
        state: The stream's state folder, whose files are never read as events.

    Returns:
        A source that has not yet read anything.

    Raises:
        SettingError: If the address is of no known kind, or if the bookmark is another source's and
            `settings.new_source` is not set.
    """
    source = _source_at(address, settings, make_parser, state)
    if bookmark is None:
        return source
    if bookmark.name != source.name:
        if not settings.new_source:
            raise SettingError(
                f"{state}: this stream reads {bookmark.name}, not {source.name}. "
                "Use `new_source` to go on learning from that, or give `state` a new folder"
            )
        logging.getLogger("ctr").info(f"Changing from {bookmark.name} to {source.name}.")
        bookmark = replace(bookmark, name=source.name)
        if isinstance(bookmark, BrokerBookmark):
            bookmark.head = None  # the new source may have another format
    # Each file, topic and key has its own entry in a bookmark, which stays valid at a new address.
    if type(bookmark) is type(source.bookmark):
        source.bookmark = bookmark
    return source


def _source_at(address: str, settings: StreamSettings, make_parser: MakeParser, state: Path) -> EventSource:
    scheme = address.partition("://")[0] if "://" in address else None
    if settings.kafka_config and scheme != "kafka":
        raise SettingError("`kafka_config` applies to a kafka:// source")
    if scheme == "kafka":
        return Kafka(address, settings, make_parser)
    if scheme in ("redis", "rediss"):
        return Redis(address, settings, make_parser)
    if scheme:
        raise SettingError(f"a stream reads local files, -, kafka:// or redis://, not {scheme}://")
    if address.lower().endswith(".sql"):
        raise SettingError(
            "a query has no position to go on from: write its rows to a folder, and stream that"
        )
    is_special_file = os.path.exists(address) and not (os.path.isfile(address) or os.path.isdir(address))
    if address == STDIN or is_special_file:
        return Pipe(address, settings, make_parser)
    return Files(address, settings, make_parser, state)

"""Where a stream's records come from: files, a pipe, Kafka or Redis."""

import logging
import os
from pathlib import Path
from typing import Any

from ctr.errors import SettingError
from ctr.readers.io.files import STDIN
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import EventSource, MakeParser, Records
from ctr.streaming.sources.files import Files
from ctr.streaming.sources.kafka import Kafka
from ctr.streaming.sources.pipe import Pipe
from ctr.streaming.sources.redis import Redis

__all__ = ["EventSource", "Records", "open_stream"]


def open_stream(
    where: str,
    settings: StreamSettings,
    make_parser: MakeParser,
    bookmark: dict[str, Any] | None,
    state: Path,
) -> EventSource:
    """The source that `where` names, set to go on from `bookmark`. `state` is the stream's own folder."""
    scheme = where.partition("://")[0] if "://" in where else None
    if settings.kafka_config and scheme != "kafka":
        raise SettingError("`kafka_config` applies to a kafka:// source")
    source: EventSource
    if scheme == "kafka":
        source = Kafka(where, settings, make_parser)
    elif scheme in ("redis", "rediss"):
        source = Redis(where, settings, make_parser)
    elif scheme:
        raise SettingError(f"a stream reads local files, -, kafka:// or redis://, not {scheme}://")
    elif where.lower().endswith(".sql"):
        raise SettingError(
            "a query has no position to go on from: write its rows to a folder, and stream that"
        )
    elif where == STDIN or (os.path.exists(where) and not (os.path.isfile(where) or os.path.isdir(where))):
        source = Pipe(where, settings, make_parser)
    else:
        source = Files(where, settings, make_parser, state)
    if bookmark is None:
        return source
    if bookmark["name"] != source.name:
        if not settings.new_source:
            raise SettingError(
                f"{state}: this stream reads {bookmark['name']}, not {source.name}. Use `new_source` to "
                "go on learning from that, or give `state` a new folder"
            )
        logging.getLogger("ctr").info(f"Changing from {bookmark['name']} to {source.name}.")
        bookmark["position"].pop("head", None)
    # Each file, topic and key has its own entry in a position, which holds wherever it has moved to.
    if bookmark["kind"] == type(source).__name__:
        source.position, source.notes = bookmark["position"], bookmark.get("notes", {})
    return source

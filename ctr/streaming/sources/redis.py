"""A Redis stream: `redis://host:6379/KEY?db=0`."""

import json
import logging
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from ctr.errors import CTRError, DataError, SettingError, require
from ctr.streaming.bookmarks import RedisBookmark
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, Broker, MakeParser, Records

_log = logging.getLogger("ctr")

_TIMEOUT_SECONDS = 10
_END = "$"  # in place of an id: the end of the stream, wherever that is when the server first answers
_Entry = tuple[bytes, dict[bytes, bytes]]  # an id and its fields


class Redis(Broker):
    """Reads the entries of one key.

    The position is the last id read, and how many entries had been added up to that one. Trimming leaves no
    trace in a stream but its counts, so that number is what shows a loss.
    """

    bookmark: RedisBookmark

    def __init__(self, url: str, settings: StreamSettings, make_parser: MakeParser) -> None:
        super().__init__(settings, make_parser)
        self._redis = require("redis", "redis")
        try:
            parts = urlsplit(url)
            self._client = self._redis.Redis.from_url(
                parts._replace(path="").geturl(),
                password=os.environ.get("CTR_REDIS_PASSWORD"),
                protocol=2,
                socket_timeout=_TIMEOUT_SECONDS,
                retry=None,
            )
            self._client.connection_pool.make_connection()  # checks the URL's options, without connecting
        except (ValueError, TypeError):
            raise SettingError("a Redis source is written redis://HOST:PORT/KEY?db=0") from None
        self._key = unquote(parts.path.removeprefix("/"))
        if not self._key:
            raise SettingError("name the stream's key, as in redis://HOST:PORT/KEY")
        host = parts.netloc.rpartition("@")[2]  # without the user and password
        name = f"{parts.scheme}://{host}/{self._key}"
        if database := self._client.get_connection_kwargs().get("db"):
            name += f"?db={database}"
        self.bookmark = RedisBookmark(name)
        self._position_name = f"key {self._key}"
        self._has_warned_of_crash = False
        self._is_down = False

    def batches(self, size: int) -> Generator[Records | None]:
        with self._client:
            while True:
                entries = []
                with self._outlasting_outages():
                    self._find_end()
                    entries = self._next_entries(size)
                if entries and self._can_begin(_record(fields) for _, fields in entries):
                    yield self._consume(entries)
                elif not self.settings.follow:
                    return
                else:
                    time.sleep(POLL_SECONDS)
                    yield None

    def describe_position(self) -> dict[str, Any]:
        return dict(self.bookmark.positions)

    def skip_to_end(self) -> None:
        self.bookmark.positions[self._position_name] = (_END, None)
        with self._outlasting_outages():
            self._find_end()

    @contextmanager
    def _outlasting_outages(self) -> Iterator[None]:
        """Turn the client's errors into ours, except that a follower only warns of an outage, once."""
        try:
            yield
            self._is_down = False
        except self._redis.exceptions.RedisError as error:
            if not (self.settings.follow and self._is_outage(error)):
                raise CTRError(f"{self.name}: {error}") from None
            if not self._is_down:
                _log.warning(f"{self.name}: {error} Trying again.")
            self._is_down = True

    def _is_outage(self, error: Exception) -> bool:
        """Return whether an error may pass by itself, as a wrong password or a key's wrong type will not."""
        errors = self._redis.exceptions
        if isinstance(error, errors.AuthenticationError):
            return False
        passing = (errors.ConnectionError, errors.TimeoutError, errors.MasterDownError)
        # A server replies BUSY while it runs a long script.
        return isinstance(error, passing) or str(error).startswith("BUSY ")

    def _find_end(self) -> None:
        """If the position is `_END`, replace it with the stream's last entry."""
        positions = self.bookmark.positions
        if positions.get(self._position_name) != (_END, None):
            return
        if self._client.exists(self._key):
            info = self._client.xinfo_stream(self._key)
            positions[self._position_name] = (info["last-generated-id"].decode(), info.get("entries-added"))
        else:
            del positions[self._position_name]

    def _next_entries(self, size: int) -> list[_Entry]:
        """Fetch the entries after the position, and account for any that were trimmed or lost."""
        last_id, passed = self.bookmark.positions.get(self._position_name, ("0-0", None))
        # Not in a transaction, which Redis refuses to a user who may only read, or when it is full. So the
        # stream is described both before and after the read.
        commands = self._client.pipeline(transaction=False)
        commands.exists(self._key)
        commands.xinfo_stream(self._key)
        commands.xrange(self._key, f"({last_id}", count=size)
        commands.xinfo_stream(self._key)
        exists, before, entries, after = commands.execute(raise_on_error=False)
        if not exists:
            if self.settings.follow:
                return []
            raise DataError(f"{self.name}: there is no such stream")
        for reply in (exists, before, entries, after):
            if isinstance(reply, Exception):
                raise reply
        if "entries-added" not in before:
            raise CTRError(f"{self.name}: telling whether entries were trimmed unread needs Redis 7 or newer")

        removed = before["entries-added"] - before["length"]
        added = after["entries-added"]
        holds_read_entries = bool(before["length"]) and _parse_id(before["first-entry"][0]) <= _parse_id(
            last_id
        )
        if passed is None:
            passed = removed
        elif added < passed + len(entries) or _parse_id(after["last-generated-id"]) < _parse_id(last_id):
            # The stream has gone backwards: it was made anew, or a crash lost its latest entries.
            if not holds_read_entries:
                return self._begin_again(size)
            if not self._has_warned_of_crash:
                _log.warning(
                    f"{self.name} has lost entries that were read, as in a crash. Going on after them."
                )
            self._has_warned_of_crash = True
            passed = min(passed, added - len(entries))
        elif removed > passed and not holds_read_entries:
            self._report_lost(removed - passed, self.name)
            passed = removed
        self.bookmark.positions[self._position_name] = (last_id, passed)
        self.lag = max(added - passed - len(entries), 0)
        return entries

    def _begin_again(self, size: int) -> list[_Entry]:
        """Read a stream that has been made anew from its start, if the settings allow that."""
        if not self.settings.new_source:
            raise DataError(
                f"{self.name}: the stream has been made anew, since it holds none of the entries that were "
                "read. If it now holds only new events, use `new_source` to learn from its start"
            )
        _log.warning(f"{self.name} has been made anew; reading it from its start.")
        del self.bookmark.positions[self._position_name]
        return self._next_entries(size)

    def _consume(self, entries: list[_Entry]) -> Records:
        """Return fetched entries as records, and move the position past them."""
        messages = [_record(fields) for _, fields in entries]
        records = self._records(messages, lambda: [f"{self.name}, entry {id.decode()}" for id, _ in entries])
        _, passed = self.bookmark.positions[self._position_name]
        assert passed is not None  # `_next_entries` has set it
        self.bookmark.positions[self._position_name] = (entries[-1][0].decode(), passed + len(entries))
        return records


def _parse_id(id: bytes | str) -> tuple[int, ...]:
    """Return an entry's id as its time and sequence number, which compare in the order of the entries."""
    return tuple(map(int, os.fsdecode(id).split("-")))


def _record(fields: dict[bytes, bytes]) -> bytes:
    """Return an entry's record: the value of its only field, or several fields as a JSON object."""
    if len(fields) == 1:
        return next(iter(fields.values()))
    # Latin-1 carries each byte through unchanged, for the parser to decode.
    columns = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields.items()}
    return json.dumps(columns, ensure_ascii=False).encode("latin-1")

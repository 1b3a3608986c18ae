"""A Redis stream: `redis://host:6379/KEY?db=0`."""

import json
import logging
import os
import time
from collections.abc import Generator
from typing import Any
from urllib.parse import unquote, urlsplit

from ctr.errors import CTRError, DataError, SettingError, require
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, Broker, MakeParser, Records

_log = logging.getLogger("ctr")
_TIMEOUT_SECONDS = 10
Entry = tuple[bytes, dict[bytes, bytes]]


class Redis(Broker):
    """The position is the last id read, and how many entries had been added up to it. Trimming leaves
    no trace in a stream but its counts, so that number is what shows a loss."""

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
        database = self._client.get_connection_kwargs().get("db")
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{self._key}"
        self.name += f"?db={database}" if database else ""
        self._entry, self._has_warned = f"key {self._key}", False

    def batches(self, size: int) -> Generator[Records | None]:
        errors, reached, is_down = self._redis.exceptions, False, False
        with self._client:
            while True:
                try:
                    entries = self._next_entries(size)
                    reached, is_down = True, False
                except errors.RedisError as error:
                    passing = isinstance(error, errors.ConnectionError | errors.TimeoutError)
                    if not (passing and reached and self.settings.follow):
                        raise CTRError(f"{self.name}: {error}") from None
                    if not is_down:
                        _log.warning(f"{self.name}: {error} Trying again.")
                    entries, is_down = [], True
                if entries and self._can_begin(_record(fields) for _, fields in entries):
                    yield self._pass(entries)
                elif not self.settings.follow:
                    return
                else:
                    time.sleep(POLL_SECONDS)
                    yield None

    def _next_entries(self, size: int) -> list[Entry]:
        last, passed = self.position.get(self._entry, ("0-0", None))
        # Not in a transaction, which a user who may only read, or a server that is full, would refuse.
        steps = self._client.pipeline(transaction=False).exists(self._key).xinfo_stream(self._key)
        steps = steps.xrange(self._key, f"({last}", count=size).xinfo_stream(self._key)
        exists, info, entries, after = steps.execute(raise_on_error=False)
        if not exists:
            if self.settings.follow:
                return []
            raise DataError(f"{self.name}: there is no such stream")
        for reply in (exists, info, entries, after):
            if isinstance(reply, Exception):
                raise reply
        if "entries-added" not in info:
            raise CTRError(f"{self.name}: telling whether entries were trimmed unread needs Redis 7 or newer")
        removed = info["entries-added"] - info["length"]
        holds_read_entries = bool(info["length"]) and _order(info["first-entry"][0]) <= _order(last)
        if passed is None:
            passed = removed
        elif after["entries-added"] < passed + len(entries) or _order(after["last-generated-id"]) < _order(
            last
        ):
            if not holds_read_entries:
                return self._begin_again(size)
            if not self._has_warned:
                _log.warning(
                    f"{self.name} has lost entries that were read, as in a crash. Going on after them."
                )
            self._has_warned, passed = True, min(passed, after["entries-added"] - len(entries))
        elif removed > passed and not holds_read_entries:
            self._report_lost(removed - passed, self.name)
            passed = removed
        self.position[self._entry] = (last, passed)
        self.lag = max(after["entries-added"] - passed - len(entries), 0)
        return entries

    def skip_to_end(self) -> None:
        try:
            if self._client.exists(self._key):
                info = self._client.xinfo_stream(self._key)
                self.position[self._entry] = (info["last-generated-id"].decode(), info.get("entries-added"))
        except self._redis.exceptions.RedisError as error:
            raise CTRError(f"{self.name}: {error}") from None

    def _begin_again(self, size: int) -> list[Entry]:
        if not self.settings.new_source:
            raise DataError(
                f"{self.name}: the stream has been made anew, since it holds none of the entries that were "
                "read. "
                "If it now holds only new events, use `new_source` to learn from its start"
            )
        _log.warning(f"{self.name} has been made anew; reading it from its start.")
        del self.position[self._entry]
        return self._next_entries(size)

    def _pass(self, entries: list[Entry]) -> Records:
        messages = [_record(fields) for _, fields in entries]
        records = self._records(messages, lambda: [f"{self.name}, entry {id.decode()}" for id, _ in entries])
        self.position[self._entry] = (entries[-1][0].decode(), self.position[self._entry][1] + len(entries))
        return records


def _order(id: Any) -> tuple[int, ...]:
    return tuple(map(int, os.fsdecode(id).split("-")))


def _record(fields: dict[bytes, bytes]) -> bytes:
    """An entry's only field holds a record; several fields are its columns."""
    if len(fields) == 1:
        return next(iter(fields.values()))
    # Latin-1 carries each byte through unchanged, for the parser to decode.
    columns = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields.items()}
    return json.dumps(columns, ensure_ascii=False).encode("latin-1")

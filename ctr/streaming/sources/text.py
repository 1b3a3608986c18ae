"""Cutting text that arrives in pieces into records."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ctr.readers import LineParser
from ctr.streaming.sources.base import EventSource, Records

# How much of an input's start decides its format, and how much is read at a time.
HEAD_BYTES = 1 << 20
READ_BYTES = 2 << 20


@dataclass
class Cutter:
    """Holds back a half-written record until the rest of it comes."""

    parser: LineParser
    line: int
    """The number of the next line."""
    rest: bytes = b""

    def batches(self, text: bytes, final: bool, size: int) -> Iterator[tuple[Records, bytes]]:
        """The records that `text` completes, each batch with the bytes that it used."""
        text = self.rest + text
        records = self.parser.cut(text, final)
        self.rest = text[sum(map(len, records)) :]
        for start in range(0, len(records), size):
            batch = records[start : start + size]
            used, places = b"".join(batch), partial(_places, self.parser.name, self.line, batch)
            self.line += used.count(b"\n")
            yield Records.of_text(batch, self.parser, places), used


class TextSource(EventSource):
    """A source of text, which may be cut anywhere."""

    def _shows_format(self, head: bytes, name: str) -> bool:
        """Whether enough of a growing input has come: a usable JSON object, or two other lines."""
        if len(head) >= HEAD_BYTES:
            return True
        lines = [line.strip() for line in head.split(b"\n")[:-1] if line.strip()]
        if any(line.startswith(b"{") or line.endswith(b"}") for line in lines):
            return self._is_usable(head, name)
        return len(lines) > 1


def _places(name: str, line: int, records: list[bytes]) -> list[str]:
    places = []
    for record in records:
        blank = record[: len(record) - len(record.lstrip())].count(b"\n")
        places.append(f"{name}, line {line + blank}")
        line += record.count(b"\n")
    return places

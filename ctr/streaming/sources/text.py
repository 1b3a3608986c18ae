"""Cut text that arrives in pieces into records."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ctr.readers import LineParser
from ctr.streaming.sources.base import EventSource, Records

HEAD_BYTES = 1 << 20  # how much of an input's start decides its format
READ_BYTES = 2 << 20  # how much is read at a time


@dataclass
class RecordCutter:
    """Cuts text into records, and holds back a half-written one until the rest of it comes."""

    parser: LineParser
    line: int
    """The number of the next line."""
    unfinished: bytes = b""

    def batches(self, text: bytes, final: bool, size: int) -> Iterator[tuple[Records, bytes]]:
        """Yield the records that `text` completes, each batch with the bytes that it used.

        If `final`, no more text will come, so a last line with no line break is a record too.
        """
        text = self.unfinished + text
        records = self.parser.cut(text, final)
        self.unfinished = text[sum(map(len, records)) :]
        for start in range(0, len(records), size):
            batch = records[start : start + size]
            places = partial(_places, self.parser.name, self.line, batch)
            used = b"".join(batch)
            self.line += used.count(b"\n")
            yield Records.of_text(batch, self.parser, places), used


class TextSource(EventSource):
    """A source of text, which may arrive cut at any byte."""

    def _shows_format(self, head: bytes, name: str) -> bool:
        """Return whether enough of a growing input has come: a usable JSON object, or two other lines."""
        if len(head) >= HEAD_BYTES:
            return True
        lines = [line.strip() for line in head.split(b"\n")[:-1] if line.strip()]
        if any(line.startswith(b"{") or line.endswith(b"}") for line in lines):
            return self._is_usable(head, name)
        return len(lines) > 1


def _places(name: str, line: int, records: list[bytes]) -> list[str]:
    """Return the file and line of each record, given the line at which the first one's text begins."""
    places = []
    for record in records:
        leading_blank_lines = record[: len(record) - len(record.lstrip())].count(b"\n")
        places.append(f"{name}, line {line + leading_blank_lines}")
        line += record.count(b"\n")
    return places

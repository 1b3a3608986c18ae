"""`ctr serve` on loopback, and a bare client for it."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HEALTH = b"GET /health HTTP/1.1\r\nHost: bench\r\n\r\n"


@contextmanager
def server(path: Path, *options: object) -> Iterator[tuple[int, int]]:
    """Its port and process id."""
    command = [sys.executable, "-m", "ctr", "serve", path, "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = next(line for line in process.stderr if "Compiling" not in line)
            if not (address := re.search(r"127\.0\.0\.1:(\d+)", said)):
                raise RuntimeError(said)
            yield int(address[1]), process.pid
        finally:
            process.terminate()


def post(route: str, **fields: Any) -> bytes:
    body = json.dumps(fields).encode()
    return b"POST /%b HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (
        route.encode(),
        len(body),
        body,
    )


def for_seconds(source: Iterator[Any], seconds: float) -> Iterator[Any]:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield next(source)


@dataclass
class Client:
    """Bare HTTP, since a full client library would cost more than the server does."""

    port: int
    seconds: list[float] = field(default_factory=list)
    failed: int = 0

    async def send(self, requests: Iterator[bytes], keep: bool = False) -> list[Any]:
        """Send these in turn on one connection. A broken connection raises."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        answers = []
        for request in requests:
            started = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            self.seconds.append(time.perf_counter() - started)
            self.failed += not head.startswith(b"HTTP/1.1 200")
            answers += [json.loads(body)] if keep else []
        writer.close()
        return answers

    async def version(self) -> int:
        return (await self.send(iter([HEALTH]), keep=True))[0]["model"]["version"]

"""The process: its socket, threads and signals."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import uvicorn

from ctr._core.output import StrPath
from ctr.errors import CTRError
from ctr.serving.app import create_app
from ctr.serving.published import Published

_log = logging.getLogger("ctr")
# Each kernel gives up the GIL. Beside a large request, a small one would wait the usual 5 ms after each.
_SWITCH_SECONDS = 1e-4
_GRACE_SECONDS = 10
# Longer than the minute for which load balancers keep an idle connection.
_KEEP_ALIVE_SECONDS = 75


def serve(path: StrPath, host: str, port: int) -> None:
    """Answer requests until SIGINT or SIGTERM, then finish those under way. Port 0 is any free port."""
    with ExitStack() as stack:
        # Bound first, so that a port in use is reported at once; it refuses connections until all is warm.
        with _blaming(host, port):
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
            listener.bind(address)
        published = Published(path)
        stack.enter_context(published.followed())
        config = uvicorn.Config(
            create_app(published, stack.enter_context(ThreadPoolExecutor(1))),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn passes each signal on once it has stopped; for a server, that is a normal end.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # a full collection would otherwise pause for every object of numba's
        with _blaming(host, port):
            listener.listen(config.backlog)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _log.info(f"Serving {path} at {url} (see {url}/docs)")
        server.run([listener])


@contextmanager
def _blaming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise CTRError(
            f"cannot listen on {host}:{port}: {reason}; choose another `port` or `host`"
        ) from error

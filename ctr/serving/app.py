"""The routes."""

import json
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder

from ctr.serving.calls import Refusal, count
from ctr.serving.description import openapi, page
from ctr.serving.scorer import ScoringService
from ctr.serving.uploads import SMALL_BYTES, Uploads

# A request within these takes a few milliseconds, and is scored on the event loop.
_SMALL_OBJECTS, _SMALL_VALUES = 1100, 24_000

Elsewhere = Callable[[str, bytes], Awaitable[bytes]]


def create_app(scorer: ScoringService, elsewhere: Elsewhere) -> FastAPI:
    """Large requests are answered `elsewhere`, so that they hold up no others."""
    routes = _Routes(scorer, elsewhere)
    # Plain routes: validation by FastAPI would round long ids, and the columns change with the model.
    app = FastAPI(openapi_url=None)
    for route in ("rank", "predict"):
        app.add_route(f"/{route}", partial(routes.score, route), ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.report)
    app.add_route("/openapi.json", lambda _: _as_json(openapi(scorer.served.model.schema)))
    app.add_route("/docs", lambda _: HTMLResponse(page(scorer.served.model.schema)))
    app.add_route("/", lambda _: RedirectResponse("docs"))
    return app


class _Routes:
    def __init__(self, scorer: ScoringService, elsewhere: Elsewhere) -> None:
        self.scorer, self.elsewhere, self.uploads = scorer, elsewhere, Uploads()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    async def score(self, route: str, request: Request) -> Response:
        started = time.perf_counter()
        try:
            async with self.uploads.body(request) as body:
                answer = (
                    self.scorer.answer(route, body) if _is_small(body) else await self.elsewhere(route, body)
                )
            response = Response(answer, media_type="application/json")
        except Refusal as refusal:
            response = _as_json({"detail": str(refusal)}, refusal.status.value)
            if refusal.status == HTTPStatus.REQUEST_TIMEOUT:
                response.headers["connection"] = "close"
        self.scorer.tally.count_request(response.status_code, time.perf_counter() - started)
        return response

    async def health(self, _: Request) -> Response:
        served = self.scorer.served
        model = {
            "version": served.version,
            "loaded_at": datetime.fromtimestamp(served.loaded_at, UTC).isoformat(timespec="seconds"),
            "members": list(served.model.stack_weights),
            "rows_trained": served.model.summary.rows,
            "rows_learned": served.model.ensembles[0].rows_learned,
        }
        return _as_json({"status": "ok", "model": model, "reload_error": self.scorer.problem})

    async def report(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.registry), media_type=content_type)

    def collect(self) -> Iterator[Metric]:
        self.scorer.tick()
        return self.scorer.tally.metrics(self.scorer.served, bool(self.scorer.problem))


def _is_small(body: bytes) -> bool:
    if len(body) < 3 * _SMALL_OBJECTS or len(body) > SMALL_BYTES:
        return len(body) <= SMALL_BYTES
    return count(body, "{") <= _SMALL_OBJECTS and count(body, ",") <= _SMALL_VALUES


def _as_json(content: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since a message may quote half of a surrogate pair.
    return Response(json.dumps(content), status, media_type="application/json")

"""The HTTP routes of the server."""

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

from ctr.serving.calls import Refusal, count_character
from ctr.serving.description import docs_page, openapi
from ctr.serving.published import MappedModel
from ctr.serving.service import ScoringService
from ctr.serving.uploads import SMALL_BYTES, Uploads

# A request with at most this many JSON objects and values takes a few milliseconds, so it is scored on the
# event loop.
_SMALL_OBJECTS = 1100
_SMALL_VALUES = 24_000

AnswerLarge = Callable[[str, bytes], Awaitable[bytes]]


def create_app(service: ScoringService, answer_large: AnswerLarge) -> FastAPI:
    """Return the application that one worker serves.

    Small requests are answered by `service`. The route and body of a large one are passed to `answer_large`,
    so that it holds up no others.
    """
    routes = _Routes(service, answer_large)
    # The routes bypass FastAPI's validation, which would round long ids and cannot follow a change of model.
    app = FastAPI(openapi_url=None)
    for route in ("rank", "predict"):
        app.add_route(f"/{route}", partial(routes.score, route), ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    app.add_route("/openapi.json", lambda _: _json_response(openapi(service.served.schemas)))
    app.add_route("/docs", lambda _: HTMLResponse(docs_page(service.served.schemas)))
    app.add_route("/", lambda _: RedirectResponse("docs"))
    return app


class _Routes:
    """The handlers of the routes that need state. This is also the collector that Prometheus reads."""

    def __init__(self, service: ScoringService, answer_large: AnswerLarge) -> None:
        self.service = service
        self.answer_large = answer_large
        self.uploads = Uploads()
        self.process = ProcessCollector(registry=None)
        self.registry = CollectorRegistry()
        self.registry.register(self)

    async def score(self, route: str, request: Request) -> Response:
        """Answer POST /predict or POST /rank."""
        started = time.perf_counter()
        try:
            async with self.uploads.body(request) as body:
                if _is_small(body):
                    answer = self.service.answer(route, body)
                else:
                    answer = await self.answer_large(route, body)
            response = Response(answer, media_type="application/json")
        except Refusal as refusal:
            response = _json_response({"detail": str(refusal)}, refusal.status.value)
            if refusal.status == HTTPStatus.REQUEST_TIMEOUT:
                response.headers["connection"] = "close"
        self.service.metrics.count_request(response.status_code, time.perf_counter() - started)
        return response

    async def health(self, _: Request) -> Response:
        """Answer GET /health."""
        served = self.service.served
        models = dict(zip(("model", "times"), map(_describe, served.parts), strict=False))
        return _json_response(
            {
                "status": "ok",
                **models,
                "model_version": served.version,
                "reload_error": self.service.reload_error,
            }
        )

    async def metrics(self, request: Request) -> Response:
        """Answer GET /metrics."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.registry), media_type=content_type)

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics. The registry calls this on each scrape."""
        self.service.count_samples()
        yield from self.service.metrics.collect(self.service.served.main, bool(self.service.reload_error))
        # Any worker may answer a scrape, so a counter of its own would go up and down.
        yield from (metric for metric in self.process.collect() if metric.type != "counter")


def _describe(served: MappedModel) -> dict[str, Any]:
    return {
        "version": served.version,
        "loaded_at": datetime.fromtimestamp(served.loaded_at, UTC).isoformat(timespec="seconds"),
        "members": list(served.model.stack_weights),
        "rows_trained": served.model.summary.rows,
        "rows_learned": served.model.ensembles[0].rows_learned,
    }


def _is_small(body: bytes) -> bool:
    if len(body) < 3 * _SMALL_OBJECTS:  # too short for more, since an object takes at least "{},"
        return True
    if len(body) > SMALL_BYTES:
        return False
    return count_character(body, "{") <= _SMALL_OBJECTS and count_character(body, ",") <= _SMALL_VALUES


def _json_response(content: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since a message may quote half of a surrogate pair.
    return Response(json.dumps(content), status, media_type="application/json")

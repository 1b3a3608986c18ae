"""The routes."""

import asyncio
import json
import time
from concurrent.futures import Executor
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from prometheus_client.exposition import choose_encoder
from starlette.requests import ClientDisconnect

from ctr.serving.description import openapi, page
from ctr.serving.metrics import Metrics
from ctr.serving.published import Published
from ctr.serving.scoring import MOST_BYTES, Refusal, score, too_large

# Up to this size, scoring on the event loop is quicker than a trip to another thread.
_INLINE_BYTES = 32 << 10
MOST_WAITING_BYTES = 16 * MOST_BYTES


def create_app(published: Published, pool: Executor) -> FastAPI:
    """Large requests are scored in `pool`, so that they hold up no others."""
    routes = _Routes(published, pool)
    # Plain routes: validation by FastAPI would round long ids, and the columns change with the model.
    app = FastAPI(openapi_url=None)
    app.add_route("/predict", routes.predict, ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.report)
    app.add_route("/openapi.json", lambda _: _as_json(openapi(published.model.schema)))
    app.add_route("/docs", lambda _: HTMLResponse(page(published.model.schema)))
    app.add_route("/", lambda _: RedirectResponse("docs"))
    return app


class _Routes:
    def __init__(self, published: Published, pool: Executor) -> None:
        self.published, self.pool, self.metrics = published, pool, Metrics(published)
        self.waiting_bytes = 0

    async def predict(self, request: Request) -> Response:
        started, probabilities = time.perf_counter(), []
        try:
            probabilities = await self._score(request)
            response = _as_json({"probabilities": probabilities})
        except Refusal as refusal:
            response = _as_json({"detail": str(refusal)}, refusal.status.value)
        self.metrics.count(response.status_code, time.perf_counter() - started, probabilities)
        return response

    async def health(self, _: Request) -> Response:
        published, model = self.published, self.published.model
        served = {
            "version": published.version,
            "loaded_at": datetime.fromtimestamp(published.loaded_at, UTC).isoformat(timespec="seconds"),
            "members": list(model.stack_weights),
            "rows_trained": model.summary.rows,
            "rows_learned": model.ensembles[0].rows_learned,
        }
        return _as_json({"status": "ok", "model": served, "reload_error": published.problem})

    async def report(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.metrics.registry), media_type=content_type)

    async def _score(self, request: Request) -> list[float]:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the body without compression")
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self.waiting_bytes += len(chunk)
                _check_size(len(body))
                if len(body) > _INLINE_BYTES and self.waiting_bytes > MOST_WAITING_BYTES:
                    raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "too many large requests are waiting")
            if len(body) <= _INLINE_BYTES:
                return score(self.published.model, body)
            # The model is chosen when the work starts, so that a queue keeps no old model alive.
            return await asyncio.wrap_future(self.pool.submit(lambda: score(self.published.model, body)))
        except ClientDisconnect:
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body is incomplete") from None
        finally:
            self.waiting_bytes -= len(body)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise too_large(f"{MOST_BYTES:,} bytes")


def _as_json(content: Any, status: int = 200) -> Response:
    # Escaped to ASCII, since a message may quote half of a surrogate pair.
    return Response(json.dumps(content), status, media_type="application/json")

"""A read-only HTTP server that follows a model file as it is republished."""

from ctr.errors import require

for _module in ("fastapi", "httptools", "prometheus_client", "uvicorn"):
    require(_module, "serve")

from ctr.serving.server import serve  # noqa: E402

__all__ = ["serve"]

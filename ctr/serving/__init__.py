"""An HTTP server that scores rows with a model file, and reloads the file whenever it is replaced."""

from ctr.errors import require

for _module in ("fastapi", "httptools", "prometheus_client", "uvicorn"):
    require(_module, "serve")

from ctr.serving.server import serve  # noqa: E402

__all__ = ["serve"]

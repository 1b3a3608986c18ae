"""`ctr serve`: runs the HTTP scoring server."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ctr.cli.options import ModelPath


def serve(
    model_path: ModelPath,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. There is no authentication.")
    ] = "127.0.0.1",
    workers: Annotated[int, Option(min=1, max=1024, metavar="N", help="Processes that share the model.")] = 1,
    times: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Multiply by this model's probabilities, as of conversions."),
    ] = None,
) -> None:
    """Score rows over HTTP, and follow the model file as it is replaced."""
    from ctr import serving

    serving.serve(model_path, host, port, workers, times)

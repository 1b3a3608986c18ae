"""`ctr serve`: runs the HTTP scoring server."""

from pathlib import Path
from typing import Annotated

from ctr.cli.help import Section, option
from ctr.cli.options import ModelPath


def serve(
    model_path: ModelPath,
    port: Annotated[
        int, option("--port N", Section.MAIN, "The port, or 0 for any free one.", min=0, max=65535)
    ] = 8000,
    host: Annotated[
        str, option("--host ADDRESS", Section.MAIN, "Where to listen. There is no authentication.")
    ] = "127.0.0.1",
    workers: Annotated[
        int,
        option("--workers N", Section.MAIN, "Processes, which share one copy of the model.", min=1, max=1024),
    ] = 1,
    times: Annotated[
        Path | None,
        option(
            "--times MODEL",
            Section.MAIN,
            "Multiply each probability by this model's, such as that of a conversion.",
        ),
    ] = None,
) -> None:
    """Score and rank over HTTP.

    It needs the serve extra. When the model file is replaced, the server takes up the new one.

    Examples:
        ctr serve live/model.ctr --port 8000 --workers 4
    """
    from ctr import serving

    serving.serve(model_path, host, port, workers, times)

"""`ctr compile`: builds the numba kernels ahead of their first use."""

import logging
import tempfile
from pathlib import Path


def compile() -> None:
    """Compile every kernel now, so that no later command waits.

    Examples:
        NUMBA_CACHE_DIR=/kernels ctr compile
    """
    from ctr._core.jit import cache_folder
    from ctr.cli.exercise import exercise
    from ctr.errors import CTRError

    if cache_folder() is None:
        raise CTRError(
            "there is no folder to keep the kernels in; set NUMBA_CACHE_DIR to one that can be written"
        )
    logging.getLogger("ctr").info("Compiling kernels for this machine.")
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            exercise(Path(folder))
    finally:
        logging.disable(logging.NOTSET)
    print(f"The kernels are in {cache_folder()}.")

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No deadline: the first example may wait for a kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def datasets():
    """The folder of real data sets; see data/README.md."""
    folder = os.environ.get("CTR_DATASETS")
    if not folder:
        pytest.skip("CTR_DATASETS is not set")
    return Path(folder)

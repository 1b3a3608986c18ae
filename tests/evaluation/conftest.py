import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="session")
def log():
    """A synthetic week. `good` is the truth but for tablets; `stale` gets noisier by the day."""
    rng, rows = np.random.default_rng(0), 20_000
    logit, day = rng.normal(-2.5, 1, rows), np.sort(rng.uniform(0, 7, rows))
    device = rng.choice(["phone", "desktop", "tablet", "tv"], rows, p=[0.6, 0.299, 0.1, 0.001])
    return pd.DataFrame(
        {
            "click": (rng.random(rows) < expit(logit + 0.7 * (device == "tablet"))).astype(int),
            "good": expit(logit),
            "stale": expit(logit + rng.normal(0, day / 5)),
            "device": device,
            "user": rng.integers(0, 2000, rows),
            "time": pd.Timestamp("2024-03-01") + pd.to_timedelta(day, unit="D"),
            "weight": rng.uniform(0.5, 2, rows),
        }
    )

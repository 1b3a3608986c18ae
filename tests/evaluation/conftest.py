import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctr
from ctr.simulate import Simulation, frame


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


def train_quickly(data, **settings):
    return ctr.train(data, {"search": False} | settings, label="click", threads=1)


@pytest.fixture(scope="session")
def past():
    return frame(Simulation(rows=3000))


@pytest.fixture(scope="session")
def fresh():
    """The rows after `past`, with an unseen device, more gaps in `age`, and weights."""
    rows = frame(Simulation(rows=2000, start=3000))
    rows["device"] = rows.device.astype(object).where(rows.index % 10 > 0, "watch")
    rows["age"] = rows.age.where(rows.index % 2 > 0)
    return rows.assign(w=np.random.default_rng(0).integers(1, 5, len(rows)))


@pytest.fixture(scope="session")
def model(past):
    return train_quickly(past)


@pytest.fixture(scope="session")
def rival(past):
    """A weak model with another schema, trained with weights."""
    columns = {"weight": "w", "categorical": ["position"]}
    rows = past[["click", "position", "country"]].assign(w=50.0 + past.index % 2)
    return train_quickly(rows, members=["ftrl"], columns=columns)


@pytest.fixture(scope="session")
def files(model, rival, fresh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    ctr.save(model, folder / "model.ctr")
    ctr.save(rival, folder / "rival.ctr")
    fresh.to_csv(folder / "fresh.csv", index=False)
    return folder

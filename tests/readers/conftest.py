import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def write(tmp_path):
    """Save text or bytes exactly as given."""

    def save(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a small file span many blocks."""
    monkeypatch.setattr("ctr.readers.io.text.BLOCK_BYTES", 2048)


@pytest.fixture
def log():
    """A synthetic log with a column of each kind, and gaps."""
    random, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "click": random.integers(0, 2, rows),
            "site": random.choice(["news", "café", 'the "daily"', "a;b, c", "two\nlines"], rows),
            "slot": random.integers(0, 9, rows) * 101,
            "price": random.normal(0, 2000, rows).round(2),
            "mobile": random.random(rows) < 0.5,
            "seen": pd.Timestamp("2024-03-13") + pd.to_timedelta(np.arange(rows) * 4001, "s"),
            "tags": [",".join(random.choice(["a", "b", "c7"], random.integers(1, 4))) for _ in range(rows)],
        }
    )
    for name in ("site", "slot", "price", "tags"):
        frame[name] = frame[name].mask(random.random(rows) < 0.1)
    return frame

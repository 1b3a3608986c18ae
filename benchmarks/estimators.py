"""FM and FFM beside modern-fm on one sparse matrix, on one thread; and ranking on real queries.

The peer's measured process imports this module, so whatever loads numba is imported inside functions.
"""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

import ctr

FACTORS = {"FM": 16, "FFM": 4}
MOST_EPOCHS = 6
# The settings that each side may move, and by what factor. Both start from a sensible guess.
KNOBS = {
    "ctr-stack": {"step": 2, "l2": 4, "linear_step": 3},
    "modern-fm": {"learning_rate": 2, "l2_factors": 8, "l2_linear": 30},
}
PEER_START = {"learning_rate": 0.025, "l2_factors": 0.01, "l2_linear": 1e-4}


def run(quick: bool) -> str:
    from benchmarks.harness import isolated, megabytes, scratch, table

    source, X, y, fields, split = _matrix(quick)
    lines = []
    with scratch() as folder:
        sparse.save_npz(folder / "train.npz", X[:split], compressed=False)
        sparse.save_npz(folder / "test.npz", X[split:], compressed=False)
        np.savez(folder / "rest.npz", train=y[:split], test=y[split:], fields=fields)
        for model in FACTORS:
            for library in KNOBS:
                settings = _choose(library, model, X[:split], y[:split], fields, moves=0 if quick else 3)
                (seconds, growth, loss), usage = isolated(_fit, library, model, settings, folder)
                chosen = ", ".join(f"{name} {value:.3g}" for name, value in settings.items())
                figures = (f"{seconds:.2f}", f"{loss:.5f}", megabytes(growth), megabytes(usage.peak_memory))
                lines.append((f"{model}, {FACTORS[model]} factors", library, chosen, *figures))
    header = ("Model", "Library", "Settings", "Fit, CPU s", "Test log loss", "Memory to fit", "Whole process")
    parts = [
        f"One-hots of {source}: {split:,} training rows, {X.shape[1]:,} columns, {fields.max() + 1} fields. "
        "Both libraries' settings come from the same search on the last fifth of the training rows.",
        table(header, lines, text_columns=3),
    ]
    return "\n\n".join([*parts, _ranking(quick)])


def _matrix(quick: bool) -> tuple[str, Any, np.ndarray, np.ndarray, int]:
    from benchmarks.harness import datasets
    from ctr.simulate import Simulation, frame

    if (folder := datasets()) and not quick:
        source = "the Criteo sample"
        train, test = (pd.read_csv(folder / "criteo" / f"{part}.csv") for part in ("train", "test"))
    else:
        source, rows = "a synthetic log of Criteo's shape", 2000 if quick else 40_000
        train, test = (frame(Simulation(rows, seed, "criteo")) for seed in (0, 1))
    log = pd.concat([train, test], ignore_index=True)
    y = log.pop("click").to_numpy()
    numbers = log.select_dtypes("number").columns
    log[numbers] = np.floor(2 * np.arcsinh(log[numbers].astype(float)))
    text = log.astype(str).fillna("")
    encoder = OneHotEncoder(min_frequency=3, handle_unknown="infrequent_if_exist", dtype=np.float32)
    X = encoder.fit(text[: len(train)]).transform(text)
    fields = np.unique(
        [name.partition("_")[0] for name in encoder.get_feature_names_out()], return_inverse=True
    )
    return source, X, y, fields[1], len(train)


def _estimator(library: str, model: str, settings: dict[str, Any], fields: np.ndarray) -> tuple[Any, dict]:
    """The estimator, and what its `fit` takes besides the rows."""
    aware = model == "FFM"
    if library == "ctr-stack":
        own = settings | ({"fields": fields} if aware else {})
        return getattr(ctr, f"{model}Classifier")(factors=FACTORS[model], **own), {}
    import modern_fm

    own = {"max_iter" if name == "epochs" else name: value for name, value in settings.items()}
    peer = getattr(modern_fm, f"{model}Classifier")(FACTORS[model], random_state=0, n_jobs=1, **own)
    return peer, {"field_ids": fields} if aware else {}


def _choose(
    library: str, model: str, X: Any, y: np.ndarray, fields: np.ndarray, moves: int
) -> dict[str, Any]:
    """A coordinate search, in which each trial makes passes until the validation loss stops falling."""
    head = len(y) * 4 // 5

    def trial(settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        estimator, extra = _estimator(library, model, settings, fields)
        best, random = (np.inf, settings), np.random.default_rng(0)
        for epoch in range(1, MOST_EPOCHS + 1):
            order = random.permutation(head)
            estimator.partial_fit(X[order], y[order], classes=[0, 1], **extra)
            if (loss := log_loss(y[head:], estimator.predict_proba(X[head:]))) > best[0] - 1e-4:
                break
            best = loss, settings | {"epochs": epoch}
        return best

    ours = asdict(getattr(ctr.Spec(), model.lower()))
    best = trial({name: ours[name] for name in KNOBS[library]} if library == "ctr-stack" else PEER_START)
    for name, factor in KNOBS[library].items():
        for direction in (factor, 1 / factor):
            if (found := _climb(trial, best, name, direction, moves)) is not best:
                best = found
                break
    return best[1]


def _climb(
    trial: Callable, best: tuple[float, dict], name: str, factor: float, moves: int
) -> tuple[float, dict]:
    for _ in range(moves):
        if (found := trial(best[1] | {name: best[1][name] * factor}))[0] > best[0] - 1e-4:
            break
        best = found
    return best


def _fit(library: str, model: str, settings: dict[str, Any], folder: Path) -> tuple[float, int, float]:
    """Seconds, growth of the peak memory, and test loss. A tiny fit first loads each library's code."""
    X, rest = sparse.load_npz(folder / "train.npz"), dict(np.load(folder / "rest.npz"))
    tiny, extra = _estimator(library, model, settings, np.arange(4))
    tiny.fit(sparse.csr_matrix(np.eye(4, dtype=np.float32)), [0, 1, 0, 1], **extra)
    estimator, extra = _estimator(library, model, settings, rest["fields"])
    memory, started = _peak_memory(), time.process_time()
    estimator.fit(X, rest["train"], **extra)
    seconds, growth = time.process_time() - started, _peak_memory() - memory
    return (
        seconds,
        growth,
        log_loss(rest["test"], estimator.predict_proba(sparse.load_npz(folder / "test.npz"))),
    )


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _ranking(quick: bool) -> str:
    from benchmarks.harness import datasets, measure

    if not (folder := datasets()):
        return "Ranking needs the real queries in CTR_DATASETS."
    files = [folder / "ranking" / name for name in ("rank.train", "rank.test")]
    printed = measure(sys.executable, "pipelines/ranking/run.py", *files, *["10"] * quick).stdout
    return f"`pipelines/ranking` on the test queries of LightGBM's ranking example:\n\n{printed.strip()}"

"""Our defaults on real sparse files, beside Vowpal Wabbit's FTRL."""

import sys
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.metrics import log_loss

from benchmarks.harness import datasets, evaluate, measure, run_ctr, scratch, table

FILES = {"rcv1": "vw", "agaricus": "libsvm"}
ALPHAS, PASSES = (0.1, 0.5, 2), 5


def run(quick: bool) -> str:
    if not (root := datasets()):
        return "Skipped: CTR_DATASETS is not set."
    rows = [(name, *(f"{loss:.5f}" for loss in losses(root, name))) for name in FILES]
    return (
        f"Test log loss. Vowpal Wabbit's FTRL gets the best, on the test rows, of {len(ALPHAS)} steps "
        f"and 1 or {PASSES} passes.\n\n"
    ) + table(("Data", "ctr, defaults", "Vowpal Wabbit"), rows)


def losses(root: Path, name: str) -> tuple[float, float]:
    """Ours and Vowpal Wabbit's."""
    train, test = (root / "formats" / f"{name}-{part}.{FILES[name]}" for part in ("train", "test"))
    with scratch() as folder:
        run_ctr("train", train, "-o", folder / "model.ctr")
        ours = evaluate(folder / "model.ctr", test)["log_loss"]
        (train_text, _), (test_text, labels) = _as_vowpal_wabbit(train), _as_vowpal_wabbit(test)
        (folder / "test").write_text(test_text)
        vw, theirs = (sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic"), []
        for passes in (1, PASSES):
            (folder / "train").write_text(train_text * passes)
            for alpha in ALPHAS:
                measure(*vw, "--ftrl", "--ftrl_alpha", alpha, "-d", folder / "train", "-f", folder / "model")
                measure(*vw, "-t", "-i", folder / "model", "-d", folder / "test", "-p", folder / "scores")
                theirs.append(log_loss(labels, expit(np.loadtxt(folder / "scores"))))
    return ours, min(theirs)


def _as_vowpal_wabbit(path: Path) -> tuple[str, list[bool]]:
    rows = [line.split(" ", 1) for line in path.read_text().splitlines() if line.strip()]
    labels = [float(label) > 0 for label, _ in rows]
    bar = "" if path.suffix == ".vw" else "| "
    return "".join(f"{2 * y - 1} {bar}{rest}\n" for y, (_, rest) in zip(labels, rows, strict=True)), labels

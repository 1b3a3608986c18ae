"""Ways to learn online on top of the boosted trees, on the training files alone.

A model is trained on the first 60% of a file. Each way is a slow prototype that starts from its trees' logit,
and learns each label ten minutes late; new trees are grown once, on the next 20%. The last 20% are scored.
"""

from pathlib import Path

import lightgbm
import numba
import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, table
from ctr.dataset.backlog import Backlog
from ctr.dataset.rows import Rows

SETS = {"ebnerd": "click", "kuairand": "is_click"}
DELAY = 600
FACTORS = 4
LEAF_STEP = 0.05  # over the square root of the number of trees, as in the product
# Each name has the steps of the ids' weights and of the factors, and whether factors differ by field.
VARIANTS = {
    "Linear, on the leaves (the default)": (0.0, 0.0, False),
    "Linear, on leaves and ids": (0.02, 0.0, False),
    "FM, on leaves and ids": (0.02, 0.03, False),
    "FFM, on leaves and ids": (0.02, 0.03, True),
}


def run(quick: bool) -> str:
    root = datasets()
    present = {name: label for name, label in SETS.items() if root and (root / name).is_dir()}
    if quick or not root or not present:
        return "Skipped: this needs `ebnerd` or `kuairand` in CTR_DATASETS, and has no quick form."
    columns = [_losses(root / name / "train.csv", label) for name, label in present.items()]
    rows = [(name, *(f"{column[name]:.5f}" for column in columns)) for name in columns[0]]
    return table(("The trees alone, with", *present), rows)


def _losses(path: Path, label: str) -> dict[str, float]:
    log = pd.read_csv(path, dtype=str, keep_default_na=False)
    cut = int(0.6 * len(log))
    model = ctr.train(log[:cut], {"members": ["gbdt", "ftrl"]}, label=label)
    ensemble = model.ensembles[0]
    rows = Rows.concat(list(model.read(log[cut:], labelled=True)))
    known = np.searchsorted(rows.time, rows.time - DELAY)

    # The encodings, the activity and FTRL all learn. `forest` stays as training left it.
    forest = ensemble.members["gbdt"].forest
    matrices, tokens, progressive = [], [], []
    waiting = Backlog()
    for piece in rows.chunks(32):
        if waiting and (due := np.count_nonzero(waiting.peek().time <= piece.time[0] - DELAY)):
            model.learn_rows(waiting.pop(due))
        waiting.append(served := model.serve(piece))
        encoded = ensemble.transform(served)
        matrices.append(encoded.matrix)
        tokens.append(encoded.tokens["columns"].slot)
        progressive.append(ensemble.member_logits(encoded)[:, 1])
    matrix = np.concatenate(matrices)
    offset = forest.score(matrix)
    leaves = forest.leaves(matrix) + forest.leaf_offsets[:-1]
    ids = np.concatenate(tokens) + forest.n_leaves
    labels = rows.labels.astype(float)

    logits = {"No correction": offset}
    for name, (id_step, factor_step, by_field) in VARIANTS.items():
        steps = (LEAF_STEP / len(forest) ** 0.5, id_step, factor_step)
        logits[name] = _corrected(leaves, ids, offset, labels, known, steps, by_field)
    half = len(rows) // 2
    with_scores = np.column_stack((matrix, np.concatenate(progressive)))
    for name, columns in (
        ("New trees", matrix),
        ("New trees that also see FTRL's progressive score", with_scores),
    ):
        logits[name] = offset + _more_trees(columns[:half], labels[:half], offset[:half]).predict(
            columns, raw_score=True
        )
    return {name: float(np.mean((np.logaddexp(0, z) - labels * z)[half:])) for name, z in logits.items()}


def _more_trees(matrix: np.ndarray, labels: np.ndarray, offset: np.ndarray) -> lightgbm.Booster:
    """Trees that correct `offset`, stopped early on the last fifth of these rows."""
    cut = len(labels) * 4 // 5
    train, valid = (
        lightgbm.Dataset(matrix[part], labels[part], init_score=offset[part]) for part in np.s_[:cut, cut:]
    )
    settings = {
        "objective": "binary",
        "learning_rate": 0.03,
        "num_leaves": 8,
        "lambda_l2": 30,
        "verbosity": -1,
    }
    stopping = lightgbm.early_stopping(30, verbose=False)
    return lightgbm.train(settings | {"deterministic": True}, train, 500, [valid], callbacks=[stopping])


@numba.njit(fastmath=True)
def _corrected(leaves, ids, offset, labels, known, steps, by_field):
    """Score each row once the first `known[row]` are learned, by AdaGrad. All the leaves are one field."""
    leaf_step, id_step, factor_step = steps
    trees, fields = leaves.shape[1], ids.shape[1] + 1
    slots = ids.max() + 1
    weights, weight_sums, factor_sums = np.zeros(slots), np.ones(slots), np.ones(slots)
    np.random.seed(0)
    factors = np.random.normal(0, 0.01 if factor_step else 0, (slots, fields if by_field else 1, FACTORS))
    # sums[f, g] adds up the factors with which the tokens of field f meet those of field g.
    sums = np.zeros((fields, fields, FACTORS))
    gradient = np.zeros(factors.shape[1:])
    logits = np.empty(len(labels))
    scored = learned = 0
    while scored < len(labels):
        row = learned if learned < known[scored] else scored
        tokens = np.concatenate((leaves[row], ids[row]))
        logit = offset[row] + weights[tokens].sum()
        if factor_step:
            sums[:] = 0
            for place, slot in enumerate(tokens):
                field, value = (0, trees**-0.5) if place < trees else (place - trees + 1, 1.0)
                for other in range(fields):
                    for k in range(FACTORS):
                        sums[field, other, k] += value * factors[slot, other * by_field, k]
            for field in range(fields):
                for other in range(field):
                    for k in range(FACTORS):
                        logit += sums[field, other, k] * sums[other, field, k]
        if row == scored:
            logits[row] = logit
            scored += 1
            continue
        learned += 1
        error = 1 / (1 + np.exp(-logit)) - labels[row]
        for place, slot in enumerate(tokens):
            weight_sums[slot] += error**2
            weights[slot] -= (leaf_step if place < trees else id_step) * error / np.sqrt(weight_sums[slot])
            if factor_step:
                field, value = (0, trees**-0.5) if place < trees else (place - trees + 1, 1.0)
                gradient[:] = 0
                for other in range(fields):
                    for k in range(FACTORS * (other != field)):
                        gradient[other * by_field, k] += error * value * sums[other, field, k]
                factor_sums[slot] += (gradient**2).sum()
                factors[slot] -= factor_step / np.sqrt(factor_sums[slot]) * gradient
    return logits

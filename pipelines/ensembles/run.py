"""Bagging, AdaBoost, gradient boosting and stacking, compared on one click log.

Usage: python run.py train.csv test.csv LABEL [SPEC.toml]

One training run fits them all on the same features. Each is then scored alone on the test rows.
"""

import sys
from pathlib import Path

import numpy as np

import ctr

TITLES = {
    "forest": "bagging (random forest)",
    "adaboost": "AdaBoost",
    "gbdt": "gradient boosting",
    "ftrl": "FTRL",
}


def main(train, test, label, spec=None):
    model = ctr.train(train, ctr.Spec.read(spec or Path(__file__).with_name("spec.toml")), label=label)
    chunks = list(model.read(test, labelled=True))
    labels = np.concatenate([rows.label for rows in chunks])
    members = np.concatenate([model.predict_members(rows)[:, :-1] for rows in chunks])
    stack = model.predict(test)
    weights = {score.name: score.weight for score in model.summary.scores}

    print("| Model | Log loss | AUC | Stack weight | Against the stack |\n| --- | --: | --: | --: | --- |")
    for name, scores in zip(model.spec.members, members.T, strict=True):
        result = ctr.evaluate(labels, scores, against=stack)
        figures = f"{result.log_loss:.5f} | {result.auc:.4f} | {weights[name]:.2f}"
        print(f"| {TITLES.get(name, name)} | {figures} | {result.comparison.verdict} |")
    result = ctr.evaluate(labels, stack)
    print(f"| stacking | {result.log_loss:.5f} | {result.auc:.4f} | | |")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])

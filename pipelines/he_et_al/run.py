"""The comparisons of He et al. 2014, "Practical Lessons from Predicting Clicks on Ads at Facebook".

Usage: python run.py train.csv test.csv LABEL

Each learner makes one pass, as an online learner would, with the step that does best on held-out rows.
The figures are normalized entropies on the test rows: of the frozen model, and of one that learns each row
after scoring it (ten minutes after, in a timed log). Online, the trees learn by correcting their own leaves:
a linear model on them that starts from the trees' logit. The other learners start from zero.
"""

import sys

import ctr
from ctr.evaluation import replay

LEAVES = {"leaves.trees": 100, "leaves.learning_rate": 0.08, "gbdt.trees": 1}
# Name, member, settings, the setting to choose with its candidates, and the paper's figure.
VARIANTS = [
    ("trees, correcting their leaves online", "gbdt", {}, "gbdt.trees", (50, 100, 200, 400), "100%"),
    ("linear only", "ftrl", {}, "ftrl.alpha", (0.03, 0.1, 0.3), "99.43%"),
    ("linear on leaves", "ftrl", LEAVES, "ftrl.leaf_alpha", (0.003, 0.01, 0.03), "96.58%"),
    (
        "linear on leaves, one global rate",
        "ftrl",
        LEAVES | {"ftrl.per_coordinate": False},
        "ftrl.leaf_alpha",
        (0.01, 0.03, 0.1),
        "",
    ),
    ("probit on leaves", "probit", LEAVES, "probit.leaf_variance", (1e-5, 1e-4, 1e-3), ""),
]


def entropies_on_test(train, test, label, member, settings, tuned, candidates):
    members = [member]
    if settings:
        members, settings = ["gbdt", member], settings | {f"{member}.inputs": "leaves"}
    fixed = {"members": members, "search": False} | settings
    models = (ctr.train(train, fixed | {tuned: value}, label=label) for value in candidates)
    model = min(models, key=lambda model: model.summary.scores[len(members) - 1].log_loss)
    replayed = replay(model, test, delay="10m" if model.schema.time else None)
    return replayed.frozen.normalized_entropy, replayed.online.normalized_entropy


def main(train, test, label):
    print("| Model | Frozen | Against frozen trees | Online | Against frozen trees | In the paper |")
    print("| --- | --: | --: | --: | --: | --: |")
    trees_only = None
    for name, *variant, paper in VARIANTS:
        entropies = entropies_on_test(train, test, label, *variant)
        trees_only = trees_only or entropies[0]
        cells = (f"{entropy:.4f} | {entropy / trees_only:.2%}" for entropy in entropies)
        print(f"| {name} | {' | '.join(cells)} | {paper} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])

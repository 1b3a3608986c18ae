"""Learning to rank: a pointwise objective beside GBRank and LambdaRank.

Usage: python run.py TRAIN TEST [TREES]

Both files are libsvm text with graded labels. Queries are given by `qid:`, or by a file of group sizes
beside each, named as LightGBM has it: TRAIN.query.
"""

import sys

import numpy as np
from sklearn.datasets import load_svmlight_files

import ctr

# Many small steps, since these trees rank by themselves rather than feed a learner.
SETTINGS = {"leaves": 16, "learning_rate": 0.05}


def read(*paths):
    """The features, grades and queries of each file. They are read together, to be equally wide."""
    parts = load_svmlight_files(paths, query_id=True)
    for path, X, grades, queries in zip(paths, parts[::3], parts[1::3], parts[2::3], strict=True):
        if not len(queries):
            sizes = np.loadtxt(f"{path}.query", int, ndmin=1)
            queries = np.repeat(np.arange(len(sizes)), sizes)
        yield X, grades, queries


def main(train, test, trees=300):
    (X, grades, queries), (test_X, test_grades, test_queries) = read(train, test)

    def report(name, scores):
        ndcg, mrr = (metric(test_grades, scores, test_queries) for metric in (ctr.ndcg, ctr.mrr))
        print(f"| {name} | {ndcg:.4f} | {mrr:.4f} |", flush=True)

    print("| Objective | NDCG@10 | MRR |\n| --- | --: | --: |")
    report("random order", np.zeros(len(test_grades)))
    for objective, groups in (("squared", None), ("gbrank", queries), ("lambdarank", queries)):
        ranker = ctr.LeafEncoder(objective=objective, trees=int(trees), **SETTINGS)
        report(objective, ranker.fit(X, grades, groups=groups).predict(test_X))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])

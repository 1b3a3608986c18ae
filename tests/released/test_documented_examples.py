"""The Python examples in the manual of release 0.2.0 run unchanged. They are read from git's history."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "d287aa4"
ROOT = Path(__file__).parents[2]

# The frames and files that the examples take for granted.
SETUP = """
import pathlib
import ctr
from ctr.simulate import Simulation, frame

log = frame(Simulation(rows=4000))
train, test = log[:2000], log[2000:]
quick = {"members": ["ftrl"], "search": False}
"""
SAVED_FILES = """
for name in ("old", "new"):
    ctr.save(ctr.train(train, quick, label="click"), f"{name}.ctr")
for name in ("test", "later", "fresh", "today"):
    test.to_csv(f"{name}.csv", index=False)
pathlib.Path("logs").mkdir()
train.to_csv("logs/day.csv.gz", index=False)

labels, users = test.click, test.user_id
scores, old_scores = ctr.load("new.ctr").predict(test), [0.2] * len(test)
frame = test.assign(new=scores, old=old_scores)
frame.to_parquet("scored.parquet")
"""
# That manual says of a member that is fitted at once only that it "sets `online = False` and defines `fit`".
USE_OF_PLUG_INS = """
@dataclass(frozen=True)
class MeanSettings(MemberSettings):
    kind: str = "mean"
    epochs: int = 1

@register_member
class Mean(Member):
    defaults = MeanSettings()
    online = False

    def __init__(self, settings, layout, seed=0):
        super().__init__(settings, layout, seed)
        self.logit = np.zeros(1)

    predict, state = Level.predict, Level.state

    @classmethod
    def inputs(cls, settings):
        return Inputs(matrix=True)

    def fit(self, bags, count, valid, threads):
        rate = next(bags).label.mean()
        self.logit[0] = np.log(rate / (1 - rate))

spec = {"members": ["gbdt", "level", "mean"], "features.blocks": ["gaps"], "gbdt.trees": 20}
ctr.save(ctr.train(train, spec, label="click"), "model.ctr")
model = ctr.load("model.ctr")
members = model.ensembles[0].members
before = {name: members[name].logit[0] for name in ("level", "mean")}
model.learn(test)
assert ("numbers", "gaps") in model.ensembles[0].encoder.features
assert members["level"].logit[0] != before["level"]
assert members["mean"].logit[0] == before["mean"]
assert abs(1 / (1 + np.exp(-before["mean"])) - train.click.mean()) < 1e-6
"""


def released_examples(page):
    shown = subprocess.run(["git", "show", f"{RELEASE}:{page}"], cwd=ROOT, capture_output=True, text=True)
    if shown.returncode:
        pytest.skip("this copy lacks the release's commit")
    blocks = re.findall(r"```python\n(.*?)```", shown.stdout, re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def run(program, folder):
    """In a process of its own, since plug-ins stay registered and a local cluster starts workers."""
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/data.md", "docs/evaluation.md", "docs/cluster.md"]
)
def test_a_page_runs(page, tmp_path):
    run(SETUP + SAVED_FILES + released_examples(page), tmp_path)


def test_its_plug_ins_train_are_saved_and_go_on_learning(tmp_path):
    run(SETUP + released_examples("CONTRIBUTING.md") + USE_OF_PLUG_INS, tmp_path)

"""One fitted pipeline: encoder, trees, learners and stacker."""

import math
from dataclasses import replace

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.features import Encoded, Encoder, Mode
from ctr.members import LEARNERS, Learner
from ctr.members.inputs import Feed, with_leaves
from ctr.members.trees import Forest
from ctr.model.spec import Spec
from ctr.model.stacker import Stacker
from ctr.schema import Schema

# A row counts for at most this many of training's, or one absurd weight would overflow the tables.
MOST_WEIGHT = 1e6
_LEAST_UPKEEP_ROWS = 4096
# Upkeep visits every table, so it runs once per this many bytes of tables for each row learned.
_UPKEEP_BYTES_PER_ROW = 2048


class Ensemble:
    """Scores `Rows` and goes on learning from them, with the same result however they are split.

    `forests` holds the tree members, and under "leaves" the small trees whose leaves are tokens.
    Row weights are divided by `weight_unit`, their mean in training, so that their scale does not matter.
    """

    def __init__(
        self, spec: Spec, encoder: Encoder, forests: dict[str, Forest], weight_unit: float = 1.0
    ) -> None:
        self.spec, self.encoder, self.forests, self.weight_unit = spec, encoder, forests, weight_unit
        self.feeds = {name: Feed(name, settings, spec, encoder) for name, settings in spec.learners.items()}
        self.learners: dict[str, Learner] = {name: feed.learner() for name, feed in self.feeds.items()}
        # Members learn from down-sampled negatives; this puts their logits back on the true scale.
        self.shift = math.log(spec.negative_rate)
        self.stacker = Stacker.equal(len(spec.members), encoder.base_logit + self.shift)
        self.rows_learned = 0
        """Rows learned since training."""

    def encode(self, rows: Rows, mode: Mode = Mode.FROZEN) -> Encoded:
        return with_leaves(self.encoder.encode(rows, mode), self.forests.get("leaves"), self.spec)

    def member_logits(self, encoded: Encoded, learn: bool = False) -> Array:
        """Shape (rows, members), on the true scale. With `learn`, from before each row's update."""
        logits = np.empty((len(encoded), len(self.spec.members)))
        batches = Feed.batches(self.feeds, encoded)
        for column, name in enumerate(self.spec.members):
            if name in self.learners:
                learner = self.learners[name]
                logits[:, column] = (learner.learn if learn else learner.predict)(batches[name])
            else:
                logits[:, column] = self.forests[name].score(encoded.matrix)
        return logits + self.shift if self.shift else logits

    def predict(self, rows: Rows) -> Array:
        """The stack's logits. Changes nothing."""
        return self.stacker.predict(self.member_logits(self.encode(rows)))

    def learn(self, rows: Rows, calibration: Array | None = None) -> Array:
        """Score each row, then add it to the history, every learner and the stacker."""
        logits, start, period = np.empty(len(rows)), 0, self._upkeep_period()
        while start < len(rows):
            piece = rows.span(start, start + period - self.rows_learned % period)
            weight = self._relative(piece.weights)
            members = self.member_logits(self.encode(self.as_sampled(piece), Mode.LIVE), learn=True)
            logits[start : start + len(piece)] = self.stacker.learn(
                members, piece.labels, weight, calibration
            )
            start += len(piece)
            self.rows_learned += len(piece)
            if self.rows_learned % period == 0:
                self._upkeep(period)
        return logits

    def as_sampled(self, rows: Rows) -> Rows:
        """Rows weighted as the members expect them: negatives count for as much as training kept of them."""
        share = np.where(rows.labels > 0, NUMBER(1), NUMBER(self.spec.negative_rate))
        return replace(rows, weight=self._relative(rows.weights) * share)

    def copy(self) -> "Ensemble":
        """One that learns on its own. It is rebuilt, since a deep copy's tables would not be aligned."""
        state = {name: array.copy() for name, array in self.state().items()}
        return Ensemble.from_state(self.encoder.schema, self.spec, state)

    def with_forests(self, forests: dict[str, Forest]) -> "Ensemble":
        """A copy with other trees. Its leaf weights are blank, so it must learn before it scores well."""
        copy = self.copy()
        copy.forests = forests
        for learner in copy.learners.values():
            learner.reset(np.arange(learner.layout.leaf_slots))
        return copy

    def state(self) -> State:
        """Every array, live: all that scoring and further learning need besides the spec and schema."""
        parts = {"encoder": self.encoder.state(), "stacker": self.stacker.state()}
        parts |= {name: forest.state() for name, forest in self.forests.items()}
        parts |= {name: learner.state() for name, learner in self.learners.items()}
        return nest(parts) | {
            "rows_learned": np.array([self.rows_learned], np.int64),
            "weight_unit": np.array([self.weight_unit]),
        }

    @staticmethod
    def from_state(schema: Schema, spec: Spec, state: State) -> "Ensemble":
        """The inverse of `state`, which refuses arrays that do not fit each other before it allocates."""
        encoder = Encoder.from_state(schema, spec.features, bool(spec.tree_members), part(state, "encoder"))
        names = (*spec.tree_members, *(["leaves"] if spec.uses_leaves else []))
        forests = {name: Forest.from_state(part(state, name)) for name in names}
        for name, forest in forests.items():
            fits = forest.n_features == len(encoder.features) and forest.start.shape == (1,)
            ensure(fits, f"the trees of {name!r} do not fit the encoder")
        if leaves := forests.get("leaves"):
            fits = (
                len(leaves) <= spec.leaves.trees and np.diff(leaves.leaf_offsets).max() <= spec.leaves.leaves
            )
            ensure(fits, "the leaves do not fit the learners")
        for name, settings in spec.learners.items():
            layout = Feed(name, settings, spec, encoder).layout
            for table, width in LEARNERS[name].widths(settings, layout).items():
                checked(state, f"{name}/{table}", NUMBER, layout.slots, width)
        ensemble = Ensemble(spec, encoder, forests, float(checked(state, "weight_unit", np.float64, 1)[0]))
        for name, learner in ensemble.learners.items():
            learner.load(part(state, name))
        ensemble.stacker = Stacker.from_state(part(state, "stacker"), len(spec.members))
        ensemble.rows_learned = int(checked(state, "rows_learned", np.int64, 1)[0])
        ensure(ensemble.rows_learned >= 0 and ensemble.weight_unit > 0, "the model's totals are impossible")
        return ensemble

    def _relative(self, weights: Array) -> Array:
        return np.minimum(weights, NUMBER(min(MOST_WEIGHT * self.weight_unit, 1e38))) / NUMBER(
            self.weight_unit
        )

    def _upkeep_period(self) -> int:
        size = sum(table.entries.nbytes for table in self.encoder.tables.values())
        return max(size // _UPKEEP_BYTES_PER_ROW, _LEAST_UPKEEP_ROWS)

    def _upkeep(self, rows: int) -> None:
        """Let old evidence fade, and hand the slots of the rarest ids to new ones."""
        keep = max(0.5 ** (rows / self.spec.half_life), 1e-6) if self.spec.half_life else 1.0
        self.encoder.fade(keep)
        reclaimed = self.encoder.reclaim()
        for name, learner in self.learners.items():
            learner.fade(keep)
            for group, place in self.feeds[name].placements.items():
                if group in reclaimed:
                    learner.reset(place.first_slot + reclaimed[group])

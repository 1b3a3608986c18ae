"""Which tokens each learner is given, and where they lie in its tables."""

import math

import numpy as np

from ctr.dataset.rows import FIELD, SLOT, Batch
from ctr.features import Encoded, Encoder
from ctr.features.tokens import Block, Placement, join
from ctr.members import LEARNERS, Layout, Learner
from ctr.members.trees import Forest
from ctr.model.spec import CROSS_LEARNERS, LearnerSettings, Spec

# FFM's cost grows with the square of its fields, so beyond this many, columns share them.
MOST_FIELDS = 48
LEAF_FIELDS = 2
# Rows with more tokens than this have them scaled down, so that the same steps suit any width.
_USUAL_TOKENS = 64


class Feed:
    """Joins encoded rows into the batches of one learner."""

    def __init__(self, name: str, settings: LearnerSettings, spec: Spec, encoder: Encoder) -> None:
        self.name, self.settings, self.seed = name, settings, spec.seed
        self.placements: dict[str, Placement] = {}
        self._zeros: dict[int, Batch] = {}
        slots = fields = 0
        if settings.inputs != "raw":
            trees = spec.leaves.trees
            self.placements["leaves"] = Placement(0, np.arange(trees, dtype=FIELD) % LEAF_FIELDS)
            slots, fields = trees * spec.leaves.leaves, LEAF_FIELDS
        leaf_slots = slots
        groups = ("columns", "items", *(["crosses"] if name in CROSS_LEARNERS else []))
        widths = {group: len(encoder.names[group]) for group in groups if settings.inputs != "leaves"}
        value = math.sqrt(_USUAL_TOKENS / max(sum(widths.values()), _USUAL_TOKENS))
        for group, width in widths.items():
            if width:
                own_fields = (fields + np.arange(width, dtype=FIELD)) % MOST_FIELDS
                self.placements[group] = Placement(slots, own_fields, value)
                slots, fields = slots + encoder.slots(group), fields + width
        self.layout = Layout(slots, min(fields, MOST_FIELDS), leaf_slots, encoder.base_logit)

    def learner(self) -> Learner:
        """An untrained learner that fits this feed."""
        return LEARNERS[self.name](self.settings, self.layout, self.seed)

    def batch(self, encoded: Encoded) -> Batch:
        blocks = [encoded.blocks[group] for group in self.placements]
        if len(encoded) != 1 or "items" in self.placements:
            return join(blocks, list(self.placements.values()), encoded.label, encoded.weight)
        # A served row spends its time on calls. All such rows differ from a row of zeros only in their slots.
        slots = np.concatenate([block.slot for block in blocks], axis=1)[0]
        if (zeros := self._zeros.get(len(slots))) is None:
            blank = [Block(np.zeros_like(block.slot)) for block in blocks]
            zeros = self._zeros[len(slots)] = join(blank, list(self.placements.values()), None, None)
        return Batch(
            zeros.offsets, zeros.field, slots + zeros.slot, zeros.value, encoded.label, encoded.weight
        )

    @staticmethod
    def batches(feeds: dict[str, "Feed"], encoded: Encoded) -> dict[str, Batch]:
        """A batch for each feed; those that take the same tokens share one."""
        made, batches = {}, {}
        for name, feed in feeds.items():
            if (groups := tuple(feed.placements)) not in made:
                made[groups] = feed.batch(encoded)
            batches[name] = made[groups]
        return batches


def with_leaves(encoded: Encoded, forest: Forest | None, spec: Spec) -> Encoded:
    """Add leaf tokens. Each tree has room for its most leaves, so that regrown trees fit the same slots."""
    if forest is None:
        return encoded
    slots, room = forest.leaves(encoded.matrix), spec.leaves.leaves
    slots += np.arange(0, slots.shape[1] * room, room, dtype=SLOT)
    blocks = encoded.blocks | {"leaves": Block(slots)}
    return Encoded(blocks, encoded.matrix, encoded.label, encoded.weight, encoded.rising)

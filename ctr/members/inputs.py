"""Which tokens each member is given, and where they lie in its tables."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import FIELD, NO_FIELD, SLOT, Array, Batch
from ctr.errors import SettingError, suggest
from ctr.features import Encoded, Encoder, Tokens
from ctr.features.tokens import Parted, Placement, join
from ctr.members.member import Inputs, Layout
from ctr.members.trees.forest import Forest
from ctr.members.trees.settings import TreeSettings

LEAVES = "leaves"
"""The name of the leaf tokens, beside those of the encoder's blocks."""


@dataclass(frozen=True)
class TokenRules:
    """How tokens get their fields and values. Scores depend on these, so they are saved with a model."""

    most_fields: int = 48
    """FFM's cost grows with the square of its fields, so beyond this many, columns share them."""
    leaf_fields: int = 2
    usual_tokens: int = 64
    """Rows with more tokens than this have them scaled down, so that the same steps suit any width."""

    def state(self) -> State:
        return {"token_rules": np.array(astuple(self), np.int64)}

    @staticmethod
    def from_state(state: State) -> "TokenRules":
        rules = TokenRules(*checked(state, "token_rules", np.int64, 3).tolist())
        possible = 0 < rules.leaf_fields <= rules.most_fields < 2**16 and rules.usual_tokens > 0
        ensure(possible, "the rules for tokens are impossible")
        return rules


class MemberInputs:
    """Joins encoded rows into the batches of one member. `leaves` are the leaf trees' settings."""

    def __init__(self, inputs: Inputs, encoder: Encoder, leaves: TreeSettings, rules: TokenRules) -> None:
        self.inputs = inputs
        self.placements: dict[str, Placement] = {}
        self._row_of_zeros: Batch | None = None
        slots = fields = 0
        if inputs.leaves:
            self.placements[LEAVES] = Placement(0, np.arange(leaves.trees, dtype=FIELD) % rules.leaf_fields)
            slots, fields = leaves.trees * leaves.leaves, rules.leaf_fields
        leaf_slots = slots
        blocks = [
            block
            for block in sorted(encoder.blocks.values(), key=lambda block: block.is_cross)
            if block.token_columns and (inputs.crosses if block.is_cross else inputs.tokens)
        ]
        width = sum(len(block.token_columns) for block in blocks)
        value = math.sqrt(rules.usual_tokens / max(width, rules.usual_tokens))
        columns = [name for block in blocks for name in block.token_columns]
        for name in inputs.interacting:
            if name not in columns:
                raise SettingError(f"{name!r} is not a column that can interact; {suggest(name, columns)}")
        for block in blocks:
            has_field = np.array(
                [not inputs.interacting or name in inputs.interacting for name in block.token_columns]
            )
            own_fields = np.where(has_field, (fields + has_field.cumsum() - 1) % rules.most_fields, NO_FIELD)
            self.placements[block.name] = Placement(slots, own_fields.astype(FIELD), value)
            slots, fields = slots + block.slots, fields + int(has_field.sum())
        self.taken = (inputs.matrix, inputs.numbers, inputs.interacting, *self.placements)
        base = Layout.of_matrix(encoder) if inputs.matrix else Layout(0, base_logit=encoder.base_logit)
        numbers = len(encoder.context.schema.number_names) if inputs.numbers else 0
        fields = min(fields, rules.most_fields)
        self.layout = replace(base, slots=slots, fields=fields, leaf_slots=leaf_slots, numbers=numbers)

    def batch(self, encoded: Encoded) -> Batch:
        blocks, matrix = [encoded.tokens[name] for name in self.placements], encoded.matrix
        numbers = encoded.numbers if self.inputs.numbers else None
        dense = encoded.label, encoded.weight, matrix if self.inputs.matrix else None, numbers
        if len(matrix) == 1 and (zeros := self._row_of_zeros or self._single_row(blocks)) is not None:
            slots = zeros.slot
            if blocks:
                slots = slots + np.concatenate([block.slot for block in blocks], axis=1)[0]
            return Batch(zeros.offsets, zeros.field, slots, zeros.value, *dense, len(slots))
        width = 0 if any(block.items for block in blocks) else sum(block.slot.shape[1] for block in blocks)
        return Batch(*join(blocks, list(self.placements.values()), len(matrix)), *dense, width)

    def split(self, encoded: Encoded, parted: Mapping[str, Parted]) -> tuple[Batch, Batch]:
        """One row of the tokens that all rows have, and the rows without them."""
        shared, own = (
            [(parted[name][side], place) for name, place in self.placements.items() if parted[name][side]]
            for side in range(2)
        )

        def joined(parts: list[Any], rows: int) -> tuple[Array, Array, Array, Array]:
            places = [
                Placement(place.first_slot, place.fields[columns], place.value)
                for (_, columns), place in parts
            ]
            return join([tokens for (tokens, _), _ in parts], places, rows)

        matrix = encoded.matrix if self.inputs.matrix else None
        numbers = encoded.numbers if self.inputs.numbers else None
        return Batch(*joined(shared, 1)), Batch(*joined(own, len(encoded)), matrix=matrix, numbers=numbers)

    def _single_row(self, blocks: list[Tokens]) -> Batch | None:
        """A served row spends its time on calls. Without items, it differs from this only in its slots."""
        if not any(block.items for block in blocks):
            blank = [Tokens(np.zeros_like(block.slot)) for block in blocks]
            self._row_of_zeros = Batch(*join(blank, list(self.placements.values()), 1))
        return self._row_of_zeros


def batches_of(inputs: Mapping[str, MemberInputs], encoded: Encoded) -> dict[str, Batch]:
    """A batch for each member of one ensemble; those that take the same tokens share one."""
    made, batches = {}, {}
    for name, own in inputs.items():
        if own.taken not in made:
            made[own.taken] = own.batch(encoded)
        batches[name] = made[own.taken]
    return batches


def with_leaves(encoded: Encoded, forest: Forest | None, settings: TreeSettings) -> Encoded:
    """Add leaf tokens. Each tree has room for its most leaves, so that regrown trees fit the same slots."""
    if forest is None:
        return encoded
    slots, room = forest.leaves(encoded.matrix), settings.leaves
    slots += np.arange(0, slots.shape[1] * room, room, dtype=SLOT)
    tokens = encoded.tokens | {LEAVES: Tokens(slots)}
    return Encoded(tokens, encoded.matrix, encoded.label, encoded.weight, encoded.numbers)

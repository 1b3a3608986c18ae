"""Builds each member's batches: which tokens the member is given, and their slots in its tables."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import FIELD, NO_FIELD, SLOT, Array, Batch
from ctr.errors import SettingError, suggest
from ctr.features import Encoded, Encoder, Tokens
from ctr.features.tokens import Placement, SplitTokens, join
from ctr.members.member import Inputs, Layout
from ctr.members.trees.forest import Forest
from ctr.members.trees.settings import TreeSettings

LEAVES = "leaves"
"""The key of the leaf tokens in `Encoded.tokens`, whose other keys are the names of the encoder's blocks."""


@dataclass(frozen=True)
class TokenRules:
    """The rules that give tokens their fields and values. Scores depend on them, so a model stores them."""

    most_fields: int = 48
    """FFM's cost grows with the square of its fields, so beyond this many, columns share them."""
    leaf_fields: int = 2
    """The number of fields that all the leaf tokens share."""
    usual_tokens: int = 64
    """In rows with more tokens than this, values are scaled down, so that one step size suits any width."""

    def state(self) -> State:
        return {"token_rules": np.array(astuple(self), np.int64)}

    @staticmethod
    def from_state(state: State) -> "TokenRules":
        rules = TokenRules(*checked(state, "token_rules", np.int64, 3).tolist())
        possible = 0 < rules.leaf_fields <= rules.most_fields < 2**16 and rules.usual_tokens > 0
        ensure(possible, "the rules for tokens are impossible")
        return rules


class MemberInputs:
    """Turns encoded rows into the batches of one member.

    The member's slots are numbered block by block: first the leaves, then the encoder's blocks, with
    crosses last. The constructor's `leaves` are the settings of the trees that give the leaf tokens.

    Attributes:
        inputs: What the member asked for.
        placements: The first slot, the fields and the token value of each block that the member takes.
        sharing_key: A summary of the inputs. Members of one ensemble whose keys are equal share batches.
        layout: The sizes that the member's tables need.
    """

    def __init__(self, inputs: Inputs, encoder: Encoder, leaves: TreeSettings, rules: TokenRules) -> None:
        self.inputs = inputs
        self.placements: dict[str, Placement] = {}
        self._template: Batch | None = None

        slots = fields = 0
        if inputs.leaves:
            self.placements[LEAVES] = Placement(0, np.arange(leaves.trees, dtype=FIELD) % rules.leaf_fields)
            slots = leaves.trees * leaves.leaves
            fields = rules.leaf_fields
        leaf_slots = slots

        blocks = [
            block
            for block in sorted(encoder.blocks.values(), key=lambda block: block.is_cross)
            if block.token_columns and (inputs.crosses if block.is_cross else inputs.tokens)
        ]
        columns = [name for block in blocks for name in block.token_columns]
        for name in inputs.interacting:
            if name not in columns:
                raise SettingError(f"{name!r} is not a column that can interact; {suggest(name, columns)}")
        token_value = math.sqrt(rules.usual_tokens / max(len(columns), rules.usual_tokens))
        for block in blocks:
            has_field = np.array(
                [not inputs.interacting or name in inputs.interacting for name in block.token_columns]
            )
            next_fields = (fields + has_field.cumsum() - 1) % rules.most_fields
            block_fields = np.where(has_field, next_fields, NO_FIELD).astype(FIELD)
            self.placements[block.name] = Placement(slots, block_fields, token_value)
            slots += block.slots
            fields += int(has_field.sum())

        self.sharing_key = (inputs.matrix, inputs.numbers, inputs.interacting, *self.placements)
        self.layout = replace(
            Layout.of_matrix(encoder) if inputs.matrix else Layout(0, base_logit=encoder.base_logit),
            slots=slots,
            fields=min(fields, rules.most_fields),
            leaf_slots=leaf_slots,
            numbers=len(encoder.context.schema.number_names) if inputs.numbers else 0,
        )

    def batch(self, encoded: Encoded) -> Batch:
        """Return the member's batch for these encoded rows."""
        blocks = [encoded.tokens[name] for name in self.placements]
        rows = len(encoded.matrix)
        matrix = encoded.matrix if self.inputs.matrix else None
        numbers = encoded.numbers if self.inputs.numbers else None
        dense = encoded.label, encoded.weight, matrix, numbers
        if rows == 1:
            template = self._template or self._make_template(blocks)
            if template is not None:
                slots = template.slot
                if blocks:
                    slots = slots + np.concatenate([block.slot for block in blocks], axis=1)[0]
                return Batch(template.offsets, template.field, slots, template.value, *dense, len(slots))
        width = 0 if any(block.items for block in blocks) else sum(block.slot.shape[1] for block in blocks)
        return Batch(*join(blocks, list(self.placements.values()), rows), *dense, width)

    def split(self, encoded: Encoded, tokens_by_block: Mapping[str, SplitTokens]) -> tuple[Batch, Batch]:
        """Return the two batches that `Member.rank` takes.

        The first is a single row of the tokens that all rows share. The second has the rest of each row.
        """

        def joined(side: int, rows: int) -> tuple[Array, Array, Array, Array]:
            blocks, placements = [], []
            for name, place in self.placements.items():
                if part := tokens_by_block[name][side]:
                    tokens, columns = part
                    blocks.append(tokens)
                    placements.append(Placement(place.first_slot, place.fields[columns], place.value))
            return join(blocks, placements, rows)

        matrix = encoded.matrix if self.inputs.matrix else None
        numbers = encoded.numbers if self.inputs.numbers else None
        shared = Batch(*joined(side=0, rows=1))
        return shared, Batch(*joined(side=1, rows=len(encoded)), matrix=matrix, numbers=numbers)

    def _make_template(self, blocks: list[Tokens]) -> Batch | None:
        """Cache and return a one-row batch with every token at its block's first slot.

        Scoring a single row costs mostly call overhead. Rows without list items differ only in their slots,
        so adding those to the template saves a `join`. Rows with list items have no template.
        """
        if not any(block.items for block in blocks):
            blank = [Tokens(np.zeros_like(block.slot)) for block in blocks]
            self._template = Batch(*join(blank, list(self.placements.values()), 1))
        return self._template


def batches_of(inputs: Mapping[str, MemberInputs], encoded: Encoded) -> dict[str, Batch]:
    """Return a batch for each member of one ensemble. Members that take the same inputs share one batch."""
    by_inputs, batches = {}, {}
    for name, member_inputs in inputs.items():
        if member_inputs.sharing_key not in by_inputs:
            by_inputs[member_inputs.sharing_key] = member_inputs.batch(encoded)
        batches[name] = by_inputs[member_inputs.sharing_key]
    return batches


def with_leaves(encoded: Encoded, forest: Forest | None, settings: TreeSettings) -> Encoded:
    """Return the encoded rows with a token added for the leaf that they reach in each tree.

    Every tree gets `settings.leaves` slots, even if it has fewer leaves, so that regrown trees fit the
    same slots.
    """
    if forest is None:
        return encoded
    slots = forest.leaves(encoded.matrix)
    slots += np.arange(0, slots.shape[1] * settings.leaves, settings.leaves, dtype=SLOT)
    tokens = encoded.tokens | {LEAVES: Tokens(slots)}
    return Encoded(tokens, encoded.matrix, encoded.label, encoded.weight, encoded.numbers)

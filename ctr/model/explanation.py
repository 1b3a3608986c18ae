"""Splits each row's logit among its input columns. docs/explaining.md states the method."""

from collections.abc import Iterable

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import FIELD, NUMBER, SLOT, Array, Batch, Rows, offsets_of
from ctr.features import Encoded
from ctr.features.columns import WHOLE_ROW
from ctr.features.synthetic_rows import synthetic_rows
from ctr.features.tokens import Placement, join
from ctr.members.inputs import LEAVES
from ctr.members.parts import through_link
from ctr.members.protocols import Explainable, HasWeights
from ctr.members.trees.paths import Paths
from ctr.model.ensemble import Ensemble
from ctr.model.stacker import LOGIT_LIMIT, sigmoid
from ctr.model.token_shares import token_shares

_CHUNK_ROWS, _LIKELY_ROWS = 2048, 2000
Sources = tuple[str, ...]


class Explanation:
    """Explains the scores of some ensembles, whose logits are averaged and then calibrated."""

    def __init__(self, ensembles: list[Ensemble], calibration: Array | None) -> None:
        self.columns = ensembles[0].encoder.context.schema.feature_names
        # A column may itself be named as one of the first two.
        self.header = ["probability", "base"]
        self.header += [f"{name} (column)" if name in self.header else name for name in self.columns]
        self._stacks, self._calibration = list(map(_Stack, ensembles)), calibration

    def of(self, rows: Rows) -> Array:
        """A line a row: its probability, the base, and the part of each of `columns`."""
        return np.concatenate([np.empty((0, len(self.header))), *map(self._of, rows.chunks(_CHUNK_ROWS))])

    def _of(self, rows: Rows) -> Array:
        logits, bases, each = zip(*(stack.explain(rows) for stack in self._stacks), strict=True)
        logit, base, parts = (
            self._link(np.mean(logits, axis=0)),
            np.mean(bases, axis=0),
            np.mean(each, axis=0),
        )
        parts = through_link(parts, base, self._link)
        return np.column_stack((sigmoid(logit), self._link(base), parts))

    def _link(self, logits: Array) -> Array:
        return np.clip(
            logits if self._calibration is None else np.interp(logits, *self._calibration),
            -LOGIT_LIMIT,
            LOGIT_LIMIT,
        )

    def importance(self, parts: Array | None = None) -> dict[str, float]:
        """Each column's share of the mean distance of parts from their mean, largest first.

        Without the `parts` of real rows, it explains rows drawn from the model's own counts.
        """
        if parts is None:
            parts = self.of(synthetic_rows(self._stacks[0].ensemble.encoder, _LIKELY_ROWS))[:, 2:]
        sizes = np.abs(parts - parts.mean(axis=0)).mean(axis=0)
        shares = (sizes / sizes.sum() if sizes.sum() > 1e-12 else 0 * sizes).tolist()
        return dict(sorted(zip(self.columns, shares, strict=True), key=lambda pair: -pair[1]))


class _Stack:
    """Gathers the members' parts by their sources, then shares those of several columns out."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.schema = ensemble, ensemble.encoder.context.schema
        self.places: dict[Sources, int] = {}
        blocks = ensemble.encoder.blocks.values()
        self.features = self.placed(block.sources(name) for block in blocks for name, _ in block.features)
        self.numbers = self.placed((name,) for name in self.schema.number_names)
        self.members = {name: _MemberExplainer(self, name) for name in ensemble.settings.members}

    def placed(self, sources: Iterable[Sources]) -> Array:
        return np.array([self.places.setdefault(each, len(self.places)) for each in sources], np.int64)

    def explain(self, rows: Rows) -> tuple[Array, Array, Array]:
        """Each row's logit and base, and its parts."""
        ensemble, stacker = self.ensemble, self.ensemble.stacker
        encoded = ensemble.transform(rows)
        logits = ensemble.member_logits(encoded)
        bases, gathered = np.clip(logits, -LOGIT_LIMIT, LOGIT_LIMIT), np.zeros((len(rows), len(self.places)))
        for at, member in enumerate(self.members.values()):
            if member.explainer and stacker.weights[at]:
                base, parts = member.explain(encoded)
                # What a method leaves over, such as that of a network's few steps, goes to the largest parts.
                gathered += stacker.weights[at] * (
                    parts + _shares(parts) * (bases[:, at] - base - parts.sum(axis=1))[:, None]
                )
                bases[:, at] = base
        return stacker.predict(logits), stacker.predict(bases), self._by_column(gathered)

    def _by_column(self, gathered: Array) -> Array:
        """A feature of two columns, such as an age, is halved. A cross, or a summary of all the ids, is
        shared as its columns' own parts are, so that mere noise gets nothing for its partner's effect."""
        schema = self.schema
        columns = {name: at for at, name in enumerate(schema.feature_names)}
        parts, joint = np.zeros((len(columns), len(gathered))), []
        for sources, own in zip(self.places, np.ascontiguousarray(gathered.T), strict=True):
            names = schema.key_names if sources == (WHOLE_ROW,) else sources
            inputs = sorted(
                {columns[each] for name in names for each in schema.sources(name) if each in columns}
            )
            if inputs and len(sources) == 1 and sources != (WHOLE_ROW,):
                parts[inputs] += own / len(inputs)
            else:
                joint.append((inputs or list(columns.values()), own))
        alone = parts.copy()
        for inputs, own in joint:
            parts[inputs] += _shares(alone[inputs].T).T * own
        return parts.T


class _MemberExplainer:
    def __init__(self, stack: _Stack, name: str) -> None:
        self.stack, self.ensemble, self.inputs = stack, stack.ensemble, stack.ensemble.inputs[name]
        ensemble, member, columns = (
            stack.ensemble,
            stack.ensemble.members[name],
            list(token_shares(stack.ensemble, name)),
        )
        lengths = np.array([len(column.slots) for column in columns], np.int64)
        usual = Batch(
            offsets_of(lengths),
            np.array([column.field for column in columns], FIELD).repeat(lengths),
            np.concatenate([np.empty(0, SLOT), *(column.slots for column in columns)]).astype(SLOT),
            np.concatenate([np.empty(0), *(column.mean_values for column in columns)]).astype(NUMBER),
        )
        self.explainer = member.explainer(usual) if isinstance(member, Explainable) else None
        self.trees = sum(column.block == LEAVES for column in columns)
        blocks = ensemble.encoder.blocks
        self.tokens = stack.placed(
            blocks[each.block].sources(blocks[each.block].token_columns[each.at])
            for each in columns[self.trees :]
        )
        # With these in place of the real ones, a batch's fields are its tokens' columns.
        numbers = {
            block: [at for at, each in enumerate(columns) if each.block == block]
            for block in self.inputs.placements
        }
        self.numbering = [Placement(0, np.array(own, FIELD)) for own in numbers.values()]
        if self.trees and ensemble.leaves:
            slots = usual.slot[: ensemble.leaves.n_leaves]
            weights = member.slot_weights()[slots] if isinstance(member, HasWeights) else np.zeros(len(slots))
            values = weights.astype(np.float64)
            self.paths = Paths.of(ensemble.leaves, values)
            self.shares = Paths.of(ensemble.leaves, ensemble.leaves.values[:, 0]).as_shares()
            leaf = np.arange(len(slots)).repeat(np.diff(self.paths.offsets))
            self.along_paths = np.bincount(leaf, self.paths.change, len(slots))

    def explain(self, encoded: Encoded) -> tuple[float, Array]:
        """The base, and the parts by their sources."""
        assert self.explainer
        column = join(
            [encoded.tokens[name] for name in self.inputs.placements], self.numbering, len(encoded)
        )[1]
        own, stack = self.explainer(self.inputs.batch(encoded), column), self.stack
        parts = np.zeros((len(encoded), len(stack.places)))
        if own.tokens is not None:
            _add_columns(parts, self.tokens, own.tokens[:, self.trees :].copy())
            if self.trees:
                _add_columns(parts, stack.features, self._of_leaves(encoded, own.tokens[:, : self.trees]))
        if own.matrix is not None:
            _add_columns(parts, stack.features, own.matrix)
        if own.numbers is not None:
            _add_columns(parts, stack.numbers, own.numbers.astype(np.float64))
        return own.base + self.ensemble.shift, parts

    def _of_leaves(self, encoded: Encoded, of_trees: Array) -> Array:
        """A leaf's weight is followed down its path. What it adds by meeting other tokens is shared along
        it."""
        leaves = encoded.tokens[LEAVES].slot % SLOT(self.ensemble.settings.leaves.leaves)
        rest = of_trees - self.along_paths[self.paths.forest.leaf_offsets[:-1] + leaves]
        return self.paths.parts(leaves) + self.shares.parts(leaves, rest)


def _shares(parts: Array) -> Array:
    sizes = np.abs(parts) + 1e-12
    return sizes / sizes.sum(axis=1, keepdims=True)


@kernel
def _add_columns(target: Array, places: Array, source: Array) -> None:
    for row in range(len(source)):
        for at in range(len(places)):
            target[row, np.uint64(places[at])] += source[row, at]

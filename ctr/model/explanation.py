"""Splits each row's logit among its input columns.

Each member's parts are weighted as the stack weighs it. A column's part is:

- in FTRL, its weights less their mean over the training rows; in probit, the same, stretched by the link;
- in FM and FFM, its exact Shapley value, against a row whose columns each have their mean embedding;
- in trees, the change in the mean score at each split on the row's path (Saabas 2014). A leaf's weight in a
  learner is followed down its path in the same way;
- in the network, its integrated gradients from the mean embeddings (Sundararajan et al. 2017).

A feature made of two columns is halved between them, and a cross is shared as its columns' own parts are. A
recalibration stretches all the parts alike. A plug-in member with no `explainer` stays in the base.
"""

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
from ctr.model.token_shares import TokenColumn, token_shares

_CHUNK_ROWS = 2048
# The number of rows that are drawn to measure importance when there are no real ones.
_SYNTHETIC_ROWS = 2000

Sources = tuple[str, ...]
"""The names of the inputs that a feature or a token is computed from. A cross has several."""


class Explanation:
    """Explains the scores of a model: its ensembles' logits, averaged and then calibrated.

    Attributes:
        columns: The names of the input columns.
        header: The names of the columns of the array that `of` returns.
    """

    def __init__(self, ensembles: list[Ensemble], calibration: Array | None) -> None:
        self.columns = ensembles[0].encoder.context.schema.feature_names
        # An input column may itself be called "probability" or "base".
        self.header = ["probability", "base"]
        self.header += [f"{name} (column)" if name in self.header else name for name in self.columns]
        self._explainers = [_EnsembleExplainer(ensemble) for ensemble in ensembles]
        self._calibration = calibration

    def of(self, rows: Rows) -> Array:
        """Return, for each row, its probability, its base logit, and the part of each of `columns`."""
        chunks = map(self._explain_chunk, rows.chunks(_CHUNK_ROWS))
        return np.concatenate([np.empty((0, len(self.header))), *chunks])

    def importance(self, parts: Array | None = None) -> dict[str, float]:
        """Return each column's share of the mean absolute deviation of the parts, largest first.

        Args:
            parts: The parts of real rows, of shape (rows, columns). By default, those of rows that are
                drawn from the model's own counts.
        """
        if parts is None:
            ensemble = self._explainers[0].ensemble
            rows = synthetic_rows(ensemble.encoder, _SYNTHETIC_ROWS)
            for curve in ensemble.curves:  # The encoder has no bins of these, but the knots are quantiles.
                rows.numbers[:, curve.position] = np.resize(curve.knots, len(rows))
            parts = self.of(rows)[:, 2:]
        deviations = np.abs(parts - parts.mean(axis=0)).mean(axis=0)
        total = deviations.sum()
        shares = deviations / total if total > 1e-12 else 0 * deviations
        return dict(sorted(zip(self.columns, shares.tolist(), strict=True), key=lambda pair: -pair[1]))

    def _explain_chunk(self, rows: Rows) -> Array:
        logits, bases, parts = zip(*(explainer.explain(rows) for explainer in self._explainers), strict=True)
        probability = sigmoid(self._calibrated(np.mean(logits, axis=0)))
        base = np.mean(bases, axis=0)
        calibrated_parts = through_link(np.mean(parts, axis=0), base, self._calibrated)
        return np.column_stack((probability, self._calibrated(base), calibrated_parts))

    def _calibrated(self, logits: Array) -> Array:
        if self._calibration is not None:
            logits = np.interp(logits, *self._calibration)
        return np.clip(logits, -LOGIT_LIMIT, LOGIT_LIMIT)


class _EnsembleExplainer:
    """Sums the members' weighted parts for each distinct `Sources`, and divides those among the columns.

    Attributes:
        source_index: The number of each distinct `Sources`, which is its column in an array of parts.
        feature_sources, number_sources: That number for each column of the matrix, and of the numbers.
    """

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        self.schema = ensemble.encoder.context.schema
        self.source_index: dict[Sources, int] = {}
        blocks = ensemble.encoder.blocks.values()
        self.feature_sources = self.register(
            block.sources(name) for block in blocks for name, _ in block.features
        )
        self.number_sources = self.register((name,) for name in self.schema.number_names)
        self.members = [_MemberExplainer(self, name) for name in ensemble.settings.members]

    def register(self, all_sources: Iterable[Sources]) -> Array:
        """Return the number of each of these `Sources`, adding new ones to `source_index`."""
        index = self.source_index
        return np.array([index.setdefault(sources, len(index)) for sources in all_sources], np.int64)

    def explain(self, rows: Rows) -> tuple[Array, Array, Array]:
        """Return each row's logit, its base logit, and its part for each column."""
        stacker = self.ensemble.stacker
        encoded = self.ensemble.transform(rows)
        logits = self.ensemble.member_logits(encoded)
        # A member that is not explained keeps its whole logit in the base.
        bases = np.clip(logits, -LOGIT_LIMIT, LOGIT_LIMIT)
        by_source = np.zeros((len(rows), len(self.source_index)))
        for index, member in enumerate(self.members):
            if member.explainer and stacker.weights[index]:
                base, parts = member.explain(encoded)
                # An approximate method, such as the network's, leaves some of the logit unexplained. That
                # remainder is shared in proportion to the sizes of the parts.
                remainder = bases[:, index] - base - parts.sum(axis=1)
                by_source += stacker.weights[index] * (parts + _shares(parts) * remainder[:, None])
                bases[:, index] = base
        by_column = self._by_column(by_source)
        for offset in self.ensemble.offsets:
            by_column[:, self.schema.feature_names.index(offset.column(self.schema))] += offset.of(rows)
        return self.ensemble.with_offset(stacker.predict(logits), rows), stacker.predict(bases), by_column

    def _by_column(self, by_source: Array) -> Array:
        """Turn parts of shape (rows, sources) into parts of shape (rows, columns).

        A feature that is derived from two columns, such as the age between two times, is split equally. A
        cross, or a statistic over all the ids, is split in proportion to its columns' individual parts, so
        that a column of noise gets no credit for its partner's effect.
        """
        schema = self.schema
        column_index = {name: index for index, name in enumerate(schema.feature_names)}
        parts = np.zeros((len(column_index), len(by_source)))
        joint = []
        for sources, part in zip(self.source_index, np.ascontiguousarray(by_source.T), strict=True):
            is_whole_row = sources == (WHOLE_ROW,)
            names = schema.key_names if is_whole_row else sources
            column_names = {column for name in names for column in schema.sources(name)}
            columns = sorted(column_index[name] for name in column_names if name in column_index)
            if columns and len(sources) == 1 and not is_whole_row:
                parts[columns] += part / len(columns)
            else:
                joint.append((columns or list(column_index.values()), part))
        individual = parts.copy()
        for columns, part in joint:
            parts[columns] += _shares(individual[columns].T).T * part
        return parts.T


class _MemberExplainer:
    """Runs one member's explainer, and adds up the parts of its tokens, leaves and features by source."""

    def __init__(self, parent: _EnsembleExplainer, name: str) -> None:
        self.parent = parent
        self.ensemble = ensemble = parent.ensemble
        self.inputs = ensemble.inputs[name]
        member = ensemble.members[name]
        columns = list(token_shares(ensemble, name))
        usual = _usual_batch(columns)
        self.explainer = member.explainer(usual) if isinstance(member, Explainable) else None

        # The first token columns, one for each tree, hold the leaves.
        self.trees = sum(column.block == LEAVES for column in columns)
        blocks = ensemble.encoder.blocks
        self.token_sources = parent.register(
            blocks[column.block].sources(blocks[column.block].token_columns[column.at])
            for column in columns[self.trees :]
        )
        # Joining tokens with these placements gives each token its column's number in place of its field.
        self.column_placements = []
        for block in self.inputs.placements:
            indices = [index for index, column in enumerate(columns) if column.block == block]
            self.column_placements.append(Placement(0, np.array(indices, FIELD)))

        if self.trees and ensemble.leaves:
            slots = usual.slot[: ensemble.leaves.n_leaves]
            weights = member.slot_weights()[slots] if isinstance(member, HasWeights) else np.zeros(len(slots))
            self.weight_paths = Paths.of(ensemble.leaves, weights.astype(np.float64))
            self.path_shares = Paths.of(ensemble.leaves, ensemble.leaves.values[:, 0]).as_shares()
            leaf = np.arange(len(slots)).repeat(np.diff(self.weight_paths.offsets))
            self.path_totals = np.bincount(leaf, self.weight_paths.change, len(slots))

    def explain(self, encoded: Encoded) -> tuple[float, Array]:
        """Return the member's base logit, and its parts, of shape (rows, sources)."""
        assert self.explainer
        blocks = [encoded.tokens[name] for name in self.inputs.placements]
        _, token_column, _, _ = join(blocks, self.column_placements, len(encoded))
        parts = self.explainer(self.inputs.batch(encoded), token_column)
        by_source = np.zeros((len(encoded), len(self.parent.source_index)))
        if parts.tokens is not None:
            _add_columns(by_source, self.token_sources, parts.tokens[:, self.trees :].copy())
            if self.trees:
                by_feature = self._leaves_by_feature(encoded, parts.tokens[:, : self.trees])
                _add_columns(by_source, self.parent.feature_sources, by_feature)
        if parts.matrix is not None:
            _add_columns(by_source, self.parent.feature_sources, parts.matrix)
        if parts.numbers is not None:
            _add_columns(by_source, self.parent.number_sources, parts.numbers.astype(np.float64))
        return parts.base + self.ensemble.shift, by_source

    def _leaves_by_feature(self, encoded: Encoded, by_tree: Array) -> Array:
        """Credit the parts of the leaf tokens to the features that are split on the way to each leaf.

        A leaf's linear weight is attributed as a tree's value is. The rest of its part comes from
        interactions, and is shared among the splits by how much each changes the tree's own value.
        """
        leaves = encoded.tokens[LEAVES].slot % SLOT(self.ensemble.settings.leaves.leaves)
        rest = by_tree - self.path_totals[self.weight_paths.forest.leaf_offsets[:-1] + leaves]
        return self.weight_paths.parts(leaves) + self.path_shares.parts(leaves, rest)


def _usual_batch(columns: list[TokenColumn]) -> Batch:
    """Return a batch with a row for each token column, which holds all its slots at their mean values."""
    lengths = np.array([len(column.slots) for column in columns], np.int64)
    return Batch(
        offsets_of(lengths),
        np.array([column.field for column in columns], FIELD).repeat(lengths),
        np.concatenate([np.empty(0, SLOT), *(column.slots for column in columns)]).astype(SLOT),
        np.concatenate([np.empty(0), *(column.mean_values for column in columns)]).astype(NUMBER),
    )


def _shares(parts: Array) -> Array:
    """Return each part's share of the sum of its row's absolute parts."""
    sizes = np.abs(parts) + 1e-12
    return sizes / sizes.sum(axis=1, keepdims=True)


@kernel
def _add_columns(target: Array, target_columns: Array, source: Array) -> None:
    """Add each column of `source` to the column of `target` that `target_columns` gives for it."""
    for row in range(len(source)):
        for column in range(len(target_columns)):
            target[row, np.uint64(target_columns[column])] += source[row, column]

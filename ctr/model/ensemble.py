"""One fitted pipeline: encoder, leaf trees, members and stacker."""

import copy
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.candidates import Candidates
from ctr.dataset.requests import alone_in_request, request_starts, step_starts
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.features import Encoded, Encoder
from ctr.features.tokens import split_shared
from ctr.members import Member, OnlineLearner
from ctr.members.compact import Compact
from ctr.members.inputs import MemberInputs, TokenRules, batches_of, with_leaves
from ctr.members.learner import Learner
from ctr.members.trees import Forest
from ctr.members.trees.members import load_forest
from ctr.model import open_step
from ctr.model.monotone import MonotoneCurve, curves_from_state
from ctr.model.offsets import Offset, offset_from_state, without_offsets
from ctr.model.position import PositionEffects
from ctr.model.settings import Settings
from ctr.model.stacker import Stacker
from ctr.model.uncertainty import USUAL_VARIANCE
from ctr.schema import Schema

COMPACT = "is_compact"
CHUNK_ROWS = 4096
"""Rows scored at a time: few enough for their tokens to stay in the processor's cache."""

# One absurd weight would overflow the tables, so a row counts for at most this many typical training rows,
# or this many impressions.
_MOST_WEIGHT = 1e6
_MOST_IMPRESSIONS = 1e13
_LEAST_HALF_LIFE = 1_000_000
_LEAST_ROWS_FOR_THREADS = 256
_LEAST_MAINTENANCE_ROWS = 4096
# Maintenance visits every table, so it runs once per this many bytes of tables for each row learned.
_MAINTENANCE_BYTES_PER_ROW = 2048


class Ensemble:
    """Scores `Rows` and goes on learning from them, to the same state however they are split.

    It is made with no members; training or `from_state` adds one for each name in the settings.
    """

    def __init__(
        self, settings: Settings, encoder: Encoder, leaves: Forest | None, rules: TokenRules | None = None
    ) -> None:
        self.settings = settings
        self.encoder = encoder
        self.rules = rules or TokenRules()
        self.leaves = leaves
        """The small trees whose leaves are tokens."""
        self.inputs = {
            name: MemberInputs(settings.inputs_of(name), encoder, settings.leaves, self.rules)
            for name in settings.members
        }
        self.members: dict[str, Member] = {}
        self._learning = {name for name in settings.members if hasattr(settings.kind_of(name), "learn")}
        # Members learn from down-sampled negatives; this puts their logits back on the true scale.
        self.shift = math.log(settings.negative_rate)
        self.stacker = Stacker.equal(len(settings.members), encoder.base_logit + self.shift)
        self.weight_unit = 1.0
        """The mean row weight in training. Weights are divided by it, so that their scale does not matter."""
        self.rows_learned = 0
        """Rows learned since training."""
        self.open_step = Backlog()
        """The latest rows, which the members have learned and the encoder has not. See `_learn_in_steps`."""
        self.positions: PositionEffects | None = None
        self.offset: Offset | None = None
        """The effects of periods, or of the ids of an export."""
        self.curves: tuple[MonotoneCurve, ...] = ()
        self.id_variances = np.full(len(encoder.context.schema.key_names), USUAL_VARIANCE)
        """How much the ids of each column differ; see `ctr.model.uncertainty`."""
        self.is_compact = False

    @property
    def offsets(self) -> tuple[Offset, ...]:
        """What is added to the stack's logit, and taken out of the rows that are learned."""
        return (*self.curves, self.offset) if self.offset else self.curves

    @property
    def most_weight(self) -> float:
        """The largest weight that a row is learned with, in the log's own units."""
        if self.encoder.context.schema.impressions:
            return _MOST_IMPRESSIONS
        return _MOST_WEIGHT * self.weight_unit

    def new_member(self, name: str) -> Member:
        """Return an untrained member, with the settings of this name."""
        kind = self.settings.kind_of(name)
        return kind(self.settings.of_member(name), self.inputs[name].layout, self.settings.seed)

    def with_members(
        self, settings: Settings, untrained: Iterable[str], fitted: Mapping[str, Member] | None
    ) -> "Ensemble":
        """Return an ensemble of other `settings` that shares this one's encoder and any leaf trees.

        The members named in `untrained` start afresh. The others come from `fitted`, or else from this
        ensemble, or else are absent.
        """
        ensemble = Ensemble(settings, self.encoder, self.leaves if settings.uses_leaves else None)
        known = {**self.members, **(fitted or {})} | {name: ensemble.new_member(name) for name in untrained}
        ensemble.members = {name: known[name] for name in settings.members if name in known}
        return ensemble

    def transform(self, rows: Rows) -> Encoded:
        """Encode rows for the members, and change nothing."""
        return self.with_leaves(self.encoder.transform(rows))

    def with_leaves(self, encoded: Encoded) -> Encoded:
        """Add the tokens of the leaves that encoded rows reach."""
        return with_leaves(encoded, self.leaves, self.settings.leaves)

    def member_logits(self, encoded: Encoded, learn: bool = False, pool: Executor | None = None) -> Array:
        """Return the members' logits, of shape (rows, members), corrected for any sampling of negatives.

        With `learn`, the members that can do so learn each row after scoring it. Given a `pool` of threads,
        the members work side by side.
        """
        logits = np.empty((len(encoded), len(self.inputs)))
        batches = batches_of(self.inputs, encoded)

        def run(column: int) -> None:
            name = self.settings.members[column]
            member = self.members[name]
            score = cast(OnlineLearner, member).learn if learn and name in self._learning else member.predict
            logits[:, column] = score(batches[name])

        columns = reversed(range(len(batches)))  # the last members are the slowest, so they start first
        if pool and len(encoded) >= _LEAST_ROWS_FOR_THREADS:
            list(pool.map(run, columns))
        else:
            for column in columns:
                run(column)
        return logits + self.shift if self.shift else logits

    def predict(self, rows: Rows) -> Array:
        """Return the stack's logits, and change nothing."""
        return self.with_offset(self.stacker.predict(self.member_logits(self.transform(rows))), rows)

    def with_offset(self, logits: Array, rows: Rows) -> Array:
        """Add each row's offsets to its logit, or to each in its line of `logits`."""
        for offset in self.offsets:
            logits = (logits.T + offset.of(rows)).T
        return logits

    def rank(self, candidates: Candidates) -> Array:
        """Return the logits that `predict` would, but work on the tokens that the candidates share once."""
        encoded, shared = self.encoder.transform_candidates(candidates)
        encoded = self.with_leaves(encoded)
        logits = np.empty((len(candidates), len(self.inputs)))
        batches = {}
        tokens = {name: split_shared(own, shared.get(name)) for name, own in encoded.tokens.items()}
        for column, (name, inputs) in enumerate(self.inputs.items()):
            if inputs.sharing_key not in batches:
                batches[inputs.sharing_key] = inputs.split(encoded, tokens)
            logits[:, column] = self.members[name].rank(*batches[inputs.sharing_key])
        return self.with_offset(self.stacker.predict(logits + self.shift), candidates.rows)

    def learn(self, rows: Rows, calibration: Array | None = None, pool: Executor | None = None) -> Array:
        """Teach rows to the encoder, every member and the stacker.

        Rows that were served earlier bring their activity and comparisons. Any others are counted as
        impressions now, and must hold whole slates if the model compares those.

        Returns:
            Each member's logits and last the stack's, of shape (rows, members + 1). Those of a row that was
            not served come from before any row of its request was learned.
        """
        rows = self.in_training_units(rows)
        if rows.activity is not None and self.encoder.activity:
            self.encoder.activity.add_labels(rows)
        rows = self.encoder.with_context(rows, counting=True, learning=True)
        pieces = self._learn_in_steps if rows.has_requests else self._learn_row_by_row
        logits = np.concatenate([np.empty((0, len(self.inputs) + 1)), *pieces(rows, calibration, pool)])
        return self.with_offset(logits, rows)

    def predict_while_learning(
        self, rows: Rows, labelled: Rows, known: Array, calibration: Array | None
    ) -> Array:
        """Learn `labelled`, and return the logit that each of `rows` had after the first `known[i]` of them.

        This gives what `predict` and `learn` would in turns. Within a step only the members change, so they
        take all its rows in one call, with a weight of 0 for those to score. All the rows must have times and
        their context, and `known` must never fall. The activity is left to the caller.
        """
        labelled = self.in_training_units(labelled)
        weightless = replace(rows, weight=np.zeros(len(rows), NUMBER))
        logits = np.empty(len(rows))
        scored = slice(0, 0)
        for step in self._steps(self._request_starts(labelled), calibration):
            scored = slice(scored.stop, known.searchsorted(step.stop, "right"))
            to_learn = labelled.span(step.start, step.stop)
            turns = np.append(known[scored] - 0.5, np.arange(step.start, step.stop))
            order = np.argsort(turns, kind="stable")
            if len(order):
                both = Rows.concat([weightless.span(scored.start, scored.stop), self._sampled(to_learn)])
                in_turn = self.member_logits(self.transform(both.take(order)), learn=True)
                of_scored, of_learned = np.split(in_turn[np.argsort(order)], [len(order) - len(to_learn)])
                logits[scored] = self.stacker.predict(of_scored)
                self._add_to_step(to_learn, of_learned)
        return self.with_offset(logits, rows)

    def _learn_row_by_row(
        self, rows: Rows, calibration: Array | None, pool: Executor | None
    ) -> Iterator[Array]:
        period = self.maintenance_period()
        start = 0
        while start < len(rows):
            piece = rows.span(start, start + min(period - self.rows_learned % period, CHUNK_ROWS))
            encoded = self.with_leaves(self.encoder.transform_then_update(self._sampled(piece)))
            logits = self.member_logits(encoded, learn=True, pool=pool)
            yield np.column_stack(
                (logits, self.stacker.learn(logits, piece.labels, piece.weights, calibration))
            )
            start += len(piece)
            self.rows_learned += len(piece)
            if self.rows_learned % period == 0:
                self._maintain(period)

    def _learn_in_steps(
        self, rows: Rows, calibration: Array | None, pool: Executor | None
    ) -> Iterator[Array]:
        """The members learn each row at once. The encoder and the stacker take it when its step has ended."""
        is_first = self._request_starts(rows)
        is_shared = ~alone_in_request(is_first)
        # A row that was served has its score already.
        needs_score = is_shared if rows.served is None else is_shared & np.isnan(rows.served)
        for step in self._steps(is_first, calibration):
            if step.start < step.stop:
                yield self._learn_within_step(rows.span(step.start, step.stop), needs_score[step], pool)

    def _request_starts(self, rows: Rows) -> Array:
        return request_starts(rows, self.open_step.peek() if self.open_step else None)

    def _steps(self, is_first: Array, calibration: Array | None) -> Iterator[slice]:
        """Yield the rows of each step, given which begin a request, and end each step before the next.

        The first slice continues the open step, and may be empty.
        """
        bounds = [0, *step_starts(is_first, len(self.open_step)), len(is_first)]
        for number, (start, stop) in enumerate(pairwise(bounds)):
            if number:
                self._end_step(calibration)
            yield slice(start, stop)

    def _learn_within_step(self, rows: Rows, scored_first: Array, pool: Executor | None) -> Array:
        """Return the logits of each row from just before its update, or if `scored_first`, before any."""
        encoded = self.transform(self._sampled(rows))
        before_any = self.member_logits(encoded, pool=pool) if scored_first.any() else 0.0
        in_turn = self.member_logits(encoded, learn=True, pool=pool)
        self._add_to_step(rows, in_turn)
        logits = np.where(scored_first[:, None], before_any, in_turn)
        return np.column_stack((logits, self.stacker.predict(logits)))

    def _add_to_step(self, rows: Rows, member_logits: Array) -> None:
        self.open_step.append(open_step.kept_rows(rows, member_logits))
        self.rows_learned += len(rows)

    def _end_step(self, calibration: Array | None) -> None:
        """Add the step's rows to the encoder, and teach them to the stacker.

        A member's logit for a row may come from the labels of the row's own request, which would favour the
        member that adapts fastest. So a row that is not alone in its request teaches only calibration.
        """
        rows = self.open_step.pop()
        self.encoder.update(self._sampled(rows))
        alone = alone_in_request(request_starts(rows))
        logits = np.asarray(rows.member_logits)
        shares = self.stacker.weights + 1e-9  # the weights may all be 0
        blend = (logits * shares).sum(axis=1, keepdims=True) / shares.sum()
        self.stacker.learn(np.where(alone[:, None], logits, blend), rows.labels, rows.weights, calibration)
        period = self.maintenance_period()
        if periods := self.rows_learned // period - (self.rows_learned - len(rows)) // period:
            self._maintain(periods * period)

    def in_training_units(self, rows: Rows) -> Rows:
        """Return rows weighted in multiples of training's mean, as if they had no position and no offset.

        A row with no weight counts as a typical one.
        """
        if rows.weight is not None:
            weight = np.minimum(rows.weight, NUMBER(min(self.most_weight, 1e38))) / NUMBER(self.weight_unit)
            rows = replace(rows, weight=weight)
        rows = self.positions.debiased(rows) if self.positions else rows
        return without_offsets(rows, self.offsets)

    def as_sampled(self, rows: Rows) -> Rows:
        """Return rows weighted for the members: a negative counts for the share that training sampled."""
        return self._sampled(self.in_training_units(rows))

    def _sampled(self, rows: Rows) -> Rows:
        share = np.where(rows.labels > 0, NUMBER(1), NUMBER(self.settings.negative_rate))
        return replace(rows, weight=rows.weights * share)

    def copy(self) -> "Ensemble":
        """Return an ensemble that learns without changing this one."""
        result = copy.copy(self)
        result.encoder = self.encoder.copy()
        result.open_step = Backlog(self.open_step.state())
        result.stacker = copy.deepcopy(self.stacker)
        result.members = {name: member.copy() for name, member in self.members.items()}
        return result

    def signature(self) -> bytes:
        """Return a few bytes that differ between ensembles that score differently.

        The stacker has learned from all of the members' scores, and so stands for their far larger tables.
        """
        totals = struct.pack("<dq?", self.stacker.base, self.rows_learned, self.is_compact)
        arrays = [self.stacker.coefficients, self.stacker.covariance]
        if self.open_step:  # which the members have learned, and the stacker has not
            latest = self.open_step.peek()
            arrays += [latest.labels, np.asarray(latest.member_logits)]
        return totals + b"".join(array.tobytes() for array in arrays)

    def state(self) -> State:
        """Return every array: all that scoring and further learning need besides the settings and schema."""
        parts = {"encoder": self.encoder.state(), "stacker": self.stacker.state()}
        parts |= {"open_step": open_step.rows_state(self.open_step.peek())} if self.open_step else {}
        parts |= {"leaves": self.leaves.state()} if self.leaves else {}
        parts |= {"positions": self.positions.state()} if self.positions else {}
        parts |= {"offset": self.offset.state()} if self.offset else {}
        parts |= {f"curves/{number}": curve.state() for number, curve in enumerate(self.curves)}
        parts |= {f"members/{name}": member.state() for name, member in self.members.items()}
        totals = {
            "rows_learned": np.array([self.rows_learned], np.int64),
            "weight_unit": np.array([self.weight_unit]),
            "id_variances": self.id_variances,
        }
        marks = {COMPACT: np.ones(1, bool)} if self.is_compact else {}
        return nest(parts) | self.rules.state() | totals | marks

    @staticmethod
    def from_state(
        schema: Schema, settings: Settings, state: State, scoring_only: bool = False
    ) -> "Ensemble":
        """Rebuild an ensemble from its `state`. Arrays that do not fit are refused before any allocation."""
        is_compact = COMPACT in state
        stored = part(state, "encoder")
        encoder = Encoder.from_state(
            schema, settings.features, settings.uses_matrix, stored, scoring_only or is_compact
        )
        leaves = load_forest(part(state, "leaves"), len(encoder.features)) if settings.uses_leaves else None
        if leaves:
            fits = (
                len(leaves) <= settings.leaves.trees
                and np.diff(leaves.leaf_offsets).max() <= settings.leaves.leaves
            )
            ensure(fits, "the leaves do not fit the learners")
        ensemble = Ensemble(settings, encoder, leaves, TokenRules.from_state(state))
        for name, takes in ensemble.inputs.items():
            ensure(leaves or not takes.inputs.leaves, f"{name} takes leaves, and there are none")
            kind = settings.kind_of(name)
            member_settings = settings.of_member(name)
            stored = part(state, f"members/{name}")
            if is_compact and issubclass(kind, Learner):
                ensemble.members[name] = Compact(kind, member_settings, takes.layout, stored)
            else:
                ensemble.members[name] = kind.from_state(member_settings, takes.layout, settings.seed, stored)
        if stored := part(state, "open_step"):
            ensemble.open_step.append(open_step.rows_from_state(stored, schema, len(settings.members)))
        ensemble.is_compact = is_compact
        ensemble.stacker = Stacker.from_state(part(state, "stacker"), len(settings.members))
        ensemble.positions = PositionEffects.from_state(part(state, "positions")) if schema.position else None
        if stored := part(state, "offset"):
            ensemble.offset = offset_from_state(stored, schema)
        ensemble.curves = curves_from_state(part(state, "curves"), schema)
        if "id_variances" in state:  # which format versions 1 and 2 lack
            ensemble.id_variances = checked(state, "id_variances", np.float64, len(schema.key_names))
            ensure((ensemble.id_variances > 0).all(), "a variance is impossible")
        ensemble.weight_unit = checked(state, "weight_unit", np.float64, 1).item()
        ensemble.rows_learned = checked(state, "rows_learned", np.int64, 1).item()
        ensure(ensemble.rows_learned >= 0 and ensemble.weight_unit > 0, "the model's totals are impossible")
        return ensemble

    def maintenance_period(self) -> int:
        """Return how many rows are learned between two rounds of decay and of reclaiming slots."""
        return max(self.encoder.vocabulary_bytes // _MAINTENANCE_BYTES_PER_ROW, _LEAST_MAINTENANCE_ROWS)

    def _maintain(self, rows: int) -> None:
        """Let old evidence decay, and hand the slots of the rarest ids to new ones."""
        keep = max(0.5 ** (rows / self.settings.half_life), 1e-6) if self.settings.half_life else 1.0
        self.encoder.decay(keep)
        reclaimed = self.encoder.reclaim()
        for name, member in self.members.items():
            member.decay(keep)
            for block, place in self.inputs[name].placements.items():
                if block in reclaimed:
                    member.reset(place.first_slot + reclaimed[block])


def default_half_life(rows: int) -> int:
    """Return the half-life of evidence, in rows, for a model that was trained on this many `rows`."""
    return max(rows, _LEAST_HALF_LIFE)

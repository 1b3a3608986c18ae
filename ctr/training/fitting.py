"""The steps of fitting on rows that are in memory, shared by the search and the final model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ctr._core import progress
from ctr._core.threads import ordered_map, share_threads, stop_if_abandoned
from ctr.dataset.rows import Batch, Rows
from ctr.features import Encoded, Encoder, Mode
from ctr.features.bins import find_bins
from ctr.features.crosses import choose_crosses
from ctr.members import Learner
from ctr.members.inputs import Feed, with_leaves
from ctr.members.trees import Forest, average, grow
from ctr.model.ensemble import Ensemble
from ctr.model.spec import CROSS_LEARNERS, FTRLSettings, Spec
from ctr.schema import Schema
from ctr.training.encoding import encode_out_of_fold, fit_encoder

# Smaller pieces than this are not worth a thread.
_LEAST_LOCK_FREE_ROWS = 512


@dataclass(frozen=True)
class Prepared:
    """Rows with an encoder fitted to them, and their encoding."""

    spec: Spec
    """With the crosses that these rows call for."""
    rows: Rows
    encoder: Encoder
    encoded: Encoded
    leaf_forest: Forest | None


def with_crosses(schema: Schema, spec: Spec, rows: Rows) -> Spec:
    """Add the automatic crosses to those that the user has named."""
    features = spec.features
    have_use = spec.tree_members or set(CROSS_LEARNERS) & set(spec.members)
    wanted = features.auto_crosses and have_use and (spec.search or "features.auto_crosses" in spec.given)
    if wanted:
        linear = replace(spec, members=("ftrl",), ftrl=FTRLSettings(inputs="raw"))
        encoder = fit_encoder(schema, linear, rows)
        feed = Feed("ftrl", linear.ftrl, linear, encoder)
        logits = feed.learner().learn(feed.batch(encoder.encode(rows, Mode.COUNTED)))
        table = encoder.codes(rows, find_bins(rows.numbers, encoder.edges))
        names, named = encoder.names["columns"], [set(cross) for cross in features.crosses]
        found = choose_crosses(table, rows.labels, rows.weights, logits, features.auto_crosses)
        added = (tuple(names[at] for at in cross) for cross in found)
        features = replace(features, crosses=(*features.crosses, *(c for c in added if set(c) not in named)))
    return replace(spec, features=replace(features, auto_crosses=0))


def prepare(schema: Schema, spec: Spec, rows: Rows, threads: int) -> Prepared:
    """Choose crosses, fit the encoder, and grow the trees whose leaves are tokens."""
    spec = with_crosses(schema, spec, rows)
    encoder = fit_encoder(schema, spec, rows)
    if encoder.has_history and not schema.time:
        encoded = encode_out_of_fold(encoder, rows, spec.seed)
    else:
        encoded = encoder.encode(rows, Mode.COUNTED)
    forest = grow_member("leaves", spec, encoded, threads) if spec.uses_leaves else None
    return Prepared(spec, rows, encoder, with_leaves(encoded, forest, spec), forest)


def grow_member(
    name: str, spec: Spec, encoded: Encoded, threads: int, valid: Encoded | None = None, bag: int = 0
) -> Forest:
    """The trees of a tree member, or of "leaves". With `valid`, boosting stops early."""
    return grow(
        encoded.matrix,
        encoded.label,
        getattr(spec, name),
        weight=encoded.weight,
        valid=None if valid is None else (valid.matrix, valid.label, valid.weight),
        rising=encoded.rising if name == "gbdt" else (),
        seed=(spec.seed + bag) % 2**31,
        threads=threads,
    )


def epochs(learner: Learner, batch: Batch, spec: Spec, threads: int = 1) -> Iterator[int]:
    """Each step makes one more pass: the first in training order, later ones shuffled afresh."""
    random = np.random.default_rng(spec.seed)
    for epoch in count(1):
        stop_if_abandoned()
        teach(learner, batch if epoch == 1 else batch.take(random.permutation(len(batch))), spec, threads)
        yield epoch


def teach(learner: Learner, batch: Batch, spec: Spec, threads: int) -> None:
    """One pass; if the spec allows it, by several threads that update the same tables without locks."""
    if not spec.lock_free or threads == 1:
        learner.learn(batch)
        return
    size = max(-(-len(batch) // threads), _LEAST_LOCK_FREE_ROWS)
    pieces = (batch.span(start, start + size) for start in range(0, len(batch), size))
    list(ordered_map(learner.learn, pieces, threads))


def fit_members(data: Prepared, spec: Spec, threads: int) -> Ensemble:
    """Fit every member on all the prepared rows. The stacker is left at equal weights."""
    forests = {"leaves": data.leaf_forest} if data.leaf_forest and spec.uses_leaves else {}
    ensemble = Ensemble(spec, data.encoder, forests)
    for name in spec.tree_members:
        forests[name] = _grow_bags(name, data, spec, threads)
    batches = Feed.batches(ensemble.feeds, data.encoded)
    with progress.step("Training learners", sum(each.epochs for each in spec.learners.values())) as advance:

        def fit(name: str) -> None:
            passes = epochs(ensemble.learners[name], batches[name], spec, threads)
            for _ in zip(range(spec.learners[name].epochs), passes, strict=False):
                advance(1)

        list(ordered_map(fit, spec.learners, threads))
    return ensemble


def _grow_bags(name: str, data: Prepared, spec: Spec, threads: int) -> Forest:
    """The mean of a member's bags. They differ in seed, in history folds, and in being monotone or not."""

    def rows(bag: int) -> tuple[int, Encoded]:
        encoded = data.encoded
        if bag and not data.encoder.schema.time:
            encoded = encode_out_of_fold(data.encoder, data.rows, spec.seed + bag)
        return bag, replace(encoded, rising=()) if bag % 2 else encoded

    def grow_bag(job: tuple[int, Encoded], threads: int) -> Forest:
        return grow_member(name, spec, job[1], threads, bag=job[0])

    bags = spec.bags if name == "gbdt" else 1
    with progress.step("Growing the final trees"):
        return average(share_threads(grow_bag, map(rows, range(bags)), bags, threads))

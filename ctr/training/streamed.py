"""Fits the members on more rows than memory holds, in passes over the row cache."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ctr._core import progress
from ctr._core.threads import in_background, ordered_map
from ctr.dataset.rows import NUMBER, Rows
from ctr.features import Encoded, Encoder, Mode
from ctr.members.inputs import Feed
from ctr.members.trees import Forest, average
from ctr.model.ensemble import Ensemble
from ctr.model.spec import Spec
from ctr.schema import Schema
from ctr.training.cache import RowCache
from ctr.training.encoding import assign_slots, count_ids, plan_encoder
from ctr.training.fitting import grow_member, teach
from ctr.training.holdout import HeldOut, coverage

_MOST_HELD_OUT_ROWS, _HELD_OUT_SHARE = 100_000, 0.1
_TREE_SHARE = 0.15  # of the memory budget, for the rows that trees grow on
_MOST_TREE_ROWS = 600_000
_MOST_TREES, _MOST_LEAVES = 1000, 64
_PIECE_CELLS = 1 << 19


def scaled_up(spec: Spec, searched: Spec, growth: float) -> Spec:
    """Settings found on a sample, for `growth` times as many rows: fewer passes and less shrinkage."""
    changes = {}
    for name, settings in searched.learners.items():
        changes[f"{name}.epochs"] = max(round(settings.epochs / math.sqrt(growth)), 1)
        if name in ("fm", "ffm"):
            changes[f"{name}.l2"] = getattr(searched, name).l2 / math.sqrt(growth)
    if "gbdt" in spec.members:
        changes["gbdt.leaves"] = min(round(searched.gbdt.leaves * math.sqrt(growth)), _MOST_LEAVES)
        changes["gbdt.trees"] = _MOST_TREES
    return searched.settled({name: value for name, value in changes.items() if spec.is_open(name)})


def fit_streamed(
    schema: Schema,
    spec: Spec,
    cache: RowCache,
    sample: Rows,
    base_rate: float,
    stop_early: bool,
    threads: int,
) -> tuple[Ensemble, HeldOut]:
    """The last rows of the training order are scored before anything learns from them, then learned too."""
    encoder = plan_encoder(schema, spec, sample, cache.rows, base_rate)
    with progress.step("Counting ids", cache.rows) as advance:
        count_ids(encoder, _reported(cache.unordered(), advance), threads)
    assign_slots(encoder, spec)

    assert sample.time is not None
    split = sample.time[int(len(sample) * (1 - tail_share(cache.rows, len(sample))))]
    bounds = cache.bounds(sample.time[sample.time < split], split)
    tail = Rows.concat(list(cache.chunks(np.array([split, np.inf]))))

    def head(name: str) -> Iterator[Rows]:
        encoder.forget_labels()
        with progress.step(name, cache.rows - len(tail)) as advance:
            for chunk in _reported(cache.chunks(bounds), advance):
                yield from in_pieces(chunk)

    forests: dict[str, Forest] = {}
    if spec.tree_members:
        rows = tree_rows(encoder, spec, head("Building history"), cache.rows - len(tail))
        spec, forests = grow_forests(spec, rows, stop_early, threads)
        del rows
    ensemble = Ensemble(spec, encoder, forests)
    passes = max((settings.epochs for settings in spec.learners.values()), default=0)
    for epoch in range(1, passes + 1):
        pieces = (ensemble.encode(rows, Mode.COUNTED) for rows in head(f"Learning, pass {epoch} of {passes}"))
        learn_pass(ensemble, pieces, epoch, threads)
    return ensemble, learn_tail(ensemble, tail, threads)


def tail_share(rows: int, sample_rows: int) -> float:
    """The share of the rows that is held out for the stacker."""
    return min(_HELD_OUT_SHARE, min(_MOST_HELD_OUT_ROWS, sample_rows) / rows)


def in_pieces(rows: Rows) -> Iterator[Rows]:
    """Views small enough to encode at once."""
    return rows.chunks(max(_PIECE_CELLS * len(rows) * NUMBER().itemsize // rows.nbytes, 256))


def learn_tail(ensemble: Ensemble, tail: Rows, threads: int) -> HeldOut:
    """Score counted rows that nothing has learned from, then learn them too."""
    encoder = ensemble.encoder
    passes = max((settings.epochs for settings in ensemble.spec.learners.values()), default=0)
    # Rows of weight 0 are read like any counted row, but leave the history as it is.
    unlearned = in_pieces(replace(tail, weight=np.zeros(len(tail), NUMBER)))
    logits = np.concatenate(
        [ensemble.member_logits(ensemble.encode(rows, Mode.COUNTED)) for rows in unlearned]
    )
    held_out = HeldOut(
        logits - ensemble.shift, tail.labels, tail.weights, coverage(encoder, tail.span(0, 10_000), True)
    )
    encoded = [ensemble.encode(rows, Mode.COUNTED) for rows in in_pieces(tail)]
    for epoch in range(1, passes + 1):
        learn_pass(ensemble, encoded, epoch, threads)
    return held_out


def most_tree_rows(encoder: Encoder, spec: Spec) -> int:
    affordable = _TREE_SHARE * spec.memory_bytes / (len(encoder.features) * NUMBER().itemsize)
    return int(min(_MOST_TREE_ROWS, affordable))


def tree_rows(encoder: Encoder, spec: Spec, pieces: Iterable[Rows], rows: int) -> Encoded:
    """Build the history, and keep an even sample. Early rows, whose history is thin, go first."""
    size = min(rows, most_tree_rows(encoder, spec))
    chosen = np.linspace(min(rows - size, rows // 2), rows - 1, size).round().astype(np.int64)
    matrix = np.empty((size, len(encoder.features)), NUMBER)
    label, weight, done = np.empty(size, NUMBER), np.empty(size, NUMBER), 0
    for piece in pieces:
        encoded = encoder.encode(piece, Mode.COUNTED)
        mine = slice(*np.searchsorted(chosen, (done, done + len(piece))))
        at = chosen[mine] - done
        matrix[mine], label[mine], weight[mine] = encoded.matrix[at], piece.labels[at], piece.weights[at]
        done += len(piece)
    return Encoded({}, matrix, label, weight, encoder.rising)


def grow_forests(spec: Spec, rows: Encoded, stop_early: bool, threads: int) -> tuple[Spec, dict[str, Forest]]:
    """Every forest that the spec needs; and the spec, with the number of trees that were kept."""
    assert rows.label is not None
    assert rows.weight is not None
    forests = {}
    for name in (*spec.tree_members, *(["leaves"] if spec.uses_leaves else [])):
        if name == "gbdt" and stop_early:
            cut = int(len(rows) * (1 - _HELD_OUT_SHARE))
            parts = (slice(cut), slice(cut, None))
            head, valid = (
                Encoded({}, rows.matrix[at], rows.label[at], rows.weight[at], rows.rising) for at in parts
            )
            forests[name] = grow_member(name, spec, head, threads, valid)
            spec = spec.settled({"gbdt.trees": len(forests[name])})
        else:
            forests[name] = grow_member(name, spec, rows, threads)
        if name == "gbdt":
            bags = (grow_member(name, spec, rows, threads, bag=bag) for bag in range(1, spec.bags))
            forests[name] = average([forests[name], *bags])
    return spec, forests


def learn_pass(ensemble: Ensemble, pieces: Iterable[Encoded], epoch: int, threads: int) -> None:
    """Teach the learners that have this many epochs, on a thread each, while the next piece is encoded."""
    spec = ensemble.spec
    feeds = {name: feed for name, feed in ensemble.feeds.items() if feed.settings.epochs >= epoch}
    for batches in in_background((Feed.batches(feeds, encoded) for encoded in pieces), threads):
        lessons = [(ensemble.learners[name], batch) for name, batch in reversed(batches.items())]
        list(ordered_map(lambda lesson: teach(*lesson, spec, threads), lessons, min(threads, len(lessons))))


def _reported(chunks: Iterable[Rows], advance: Callable[[float], None]) -> Iterator[Rows]:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))

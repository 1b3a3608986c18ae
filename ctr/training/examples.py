"""Fits what is fitted at once on rows in memory: the leaf trees, and members such as boosted trees."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr.dataset.base import Dataset
from ctr.dataset.rows import NUMBER, Batch, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded, Encoder
from ctr.features.tokens import join
from ctr.members import Layout, Member, Validation
from ctr.members.trees import Forest, grow
from ctr.model.spec import Spec
from ctr.training.profile import Profile
from ctr.training.rehearsal import Rehearsal, encode_all
from ctr.training.scoring import Scorer

_EXAMPLES_SHARE = 0.15  # of the memory budget
_MOST_EXAMPLES = 600_000


@dataclass(frozen=True)
class Examples:
    """Training rows as a matrix."""

    encoded: Encoded
    layout: Layout
    valid: Encoded | None = None
    """Rows for early stopping."""
    redraw: Callable[[int], Encoded] | None = None
    """Encodes the same rows with another seed, so that bags differ in their features too."""

    @staticmethod
    def of(encoded: Encoded, encoder: Encoder, valid: Rows | None) -> "Examples":
        """`encoder` holds all the training rows."""
        return Examples(
            encoded, Layout.of_matrix(encoder), None if valid is None else encoder.transform(valid)
        )

    @staticmethod
    def of_all(encoder: Encoder, rows: Rows, profile: Profile, spec: Spec, valid: Rows | None) -> "Examples":
        """From a counted encoder, which is left as it is, and all the training rows."""
        encoder = encoder.copy()
        draw = partial(_encoded, encoder, StoredDataset.of(rows), profile, spec.features.lag)
        return replace(Examples.of(draw(spec.seed), encoder, valid), redraw=draw)

    def bags(self, seed: int, count: int) -> Iterator[Batch]:
        for bag in range(count):
            yield as_batch(self.redraw(seed + bag) if bag and self.redraw else self.encoded)


def most_examples(encoder: Encoder, spec: Spec) -> int:
    affordable = _EXAMPLES_SHARE * spec.memory_bytes / (len(encoder.features) * NUMBER().itemsize)
    return int(min(_MOST_EXAMPLES, affordable))


def draw_evenly(pieces: Iterable[Encoded], rows: int, most: int) -> Encoded:
    """At most `most` of a pass's `rows`. Early ones, whose statistics are thin, are left out first."""
    size, done, drawn = min(rows, most), 0, None
    chosen = np.linspace(min(rows - size, rows // 2), rows - 1, size).round().astype(np.int64)
    for piece in pieces:
        if drawn is None:
            drawn = piece.without_tokens(np.zeros(size, int))
        mine = slice(*np.searchsorted(chosen, (done, done + len(piece))))
        own = piece.without_tokens(chosen[mine] - done)
        for name in ("matrix", "label", "weight"):
            getattr(drawn, name)[mine] = getattr(own, name)
        done += len(piece)
    assert drawn is not None
    return drawn


def grow_leaves(spec: Spec, examples: Examples, threads: int) -> Forest | None:
    """The small trees whose leaves are tokens, if any member takes them."""
    if not spec.uses_leaves:
        return None
    rows = examples.encoded
    return grow(rows.matrix, rows.label, spec.leaves, weight=rows.weight, seed=spec.seed, threads=threads)


def fit_batch_members(
    spec: Spec, examples: Examples, stopping: Iterable[str], scorer: Scorer | None, threads: int
) -> dict[str, Member]:
    """The members that do not learn online. Those named in `stopping` stop early, given a `scorer`."""
    return {
        name: fit_batch_member(name, spec, examples, scorer if name in stopping else None, threads)
        for name in spec.batch_members
    }


def fit_batch_member(
    name: str, spec: Spec, examples: Examples, scorer: Scorer | None, threads: int
) -> Member:
    """`scorer` is of the examples' validation rows. With one, the member stops early."""
    member, valid = spec.kind_of(name)(spec.settings_of(name), examples.layout, spec.seed), None
    if scorer and examples.valid is not None:
        is_own_loss = scorer.partner is None and scorer.metric == "log_loss"
        valid = Validation(as_batch(examples.valid), None if is_own_loss else scorer.blend_loss)
    count = spec.bags if member.takes_bags else 1
    member.fit(examples.bags(spec.seed, count), count, valid, threads)
    return member


def _encoded(encoder: Encoder, data: Dataset, profile: Profile, lag: float | None, seed: int) -> Encoded:
    return replace(encode_all(encoder, Rehearsal.of(data, profile, lag, seed), seed), tokens={}, numbers=None)


def as_batch(encoded: Encoded) -> Batch:
    return Batch(*join([], [], len(encoded)), encoded.label, encoded.weight, encoded.matrix)

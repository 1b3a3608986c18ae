"""What a member can do besides predicting. A member has an ability if it defines that protocol's methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from ctr.dataset.rows import Array, Batch
from ctr.members.mixing import Change, Mixing
from ctr.members.parts import Explainer


@dataclass(frozen=True)
class Validation:
    """The rows on which a `BatchLearner` stops early.

    Attributes:
        batch: The rows, with their labels and weights.
        loss: The loss of the member's logits for these rows. `None` is its own log loss.
    """

    batch: Batch
    loss: Callable[[Array], float] | None = None


@runtime_checkable
class OnlineLearner(Protocol):
    """A member that learns row by row, and so goes on learning in a stream. Its settings have `epochs`."""

    def learn(self, batch: Batch) -> Array:
        """Learn from each row of `batch` in turn, and return the logit that each had before its update.

        A row of weight 0 is only scored, and must change nothing.
        """


@runtime_checkable
class BatchLearner(Protocol):
    """A member that is fitted once, on rows in memory, as trees are."""

    def fit(self, bags: Iterator[Batch], count: int, valid: Validation | None, threads: int) -> None:
        """Fit the member.

        Args:
            bags: Encodings of the same training rows, each in another random order or with other lags.
            count: How many `bags` yields. It is 1 unless the member's tuning has `takes_bags`.
            valid: If given, stop early on these rows, and put the rounds that were kept in the settings.
            threads: How many threads to use. The result must not depend on it.
        """


@runtime_checkable
class Mergeable(Protocol):
    """An online member with its own rule for merging the copies that learn on a cluster.

    The arrays of any other member are averaged.
    """

    def local_copy(self, mixing: Mixing) -> Self:
        """Return a copy that predicts the same, to learn from one of the shards of `mixing`."""

    def change(self, learned: Self, mixing: Mixing) -> Change:
        """Return what `learned`, a `local_copy` of this member under `mixing`, has learned."""

    def merged(self, total: Change, mixing: Mixing) -> Self:
        """Return a new member: this one after `total`, the sum of its copies' changes under `mixing`."""


@runtime_checkable
class Explainable(Protocol):
    """A member that can share out its logit among the columns of a row."""

    def explainer(self, usual: Batch) -> Explainer | None:
        """Return the function that does so. `usual` has a row for each column, with its mean tokens."""


@runtime_checkable
class HasWeights(Protocol):
    """A member with a linear weight for each slot."""

    def slot_weights(self) -> Array:
        """Return the weights, of shape (slots,)."""


@runtime_checkable
class HasEmbeddings(Protocol):
    """A member whose tokens interact through dot products."""

    def embeddings(self) -> Array | None:
        """Return the vectors, of shape (slots, fields or 1, factors)."""


@runtime_checkable
class HasSparsity(Protocol):
    """A member whose L1 penalty holds weights at zero."""

    def sparsity(self) -> tuple[int, int]:
        """Return how many weights have had a gradient, and how many of those are exactly zero."""

"""The protocol of a member, and the registry of kinds. CONTRIBUTING.md has an example."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from ctr._core.checking import Checked
from ctr._core.registry import Registry
from ctr._core.state import State, restore
from ctr.dataset.rows import Array, Batch
from ctr.errors import CTRError
from ctr.features import Encoder
from ctr.members.mixing import Change, Mixing, mean_change, take_mean_change
from ctr.members.parts import Explainer
from ctr.members.search_space import Density, Dimension, EarlyStopping, Search

if TYPE_CHECKING:
    from ctr.members.trees.forest import Forest

_MOST_REPEATED_TOKENS = 1 << 20


@dataclass(frozen=True)
class MemberSettings(Checked):
    """A member's table in a spec. That of an online member also has `epochs`."""

    kind: str


@dataclass(frozen=True)
class Inputs:
    """What a member's batches hold."""

    tokens: bool = False
    """Those of every block but the crosses."""
    crosses: bool = False
    leaves: bool = False
    matrix: bool = False
    numbers: bool = False
    """The rows' own numbers, which need no trees."""
    interacting: tuple[str, ...] = ()
    """If any, only these columns' tokens have fields."""


@dataclass(frozen=True)
class Layout:
    """The batches that a member will be given. Kernels trust every batch to stay inside it."""

    slots: int
    fields: int = 1
    leaf_slots: int = 0
    """The first slots are leaves, which may learn at a rate of their own."""
    base_logit: float = 0.0
    """The prediction before anything is learned."""
    features: int = 0
    """The width of the matrix."""
    monotone: tuple[int, ...] = ()
    """The features that can only raise the chance of a click: the target encodings of ids."""
    numbers: int = 0
    """The width of `Batch.numbers`."""

    @staticmethod
    def of_matrix(encoder: Encoder) -> "Layout":
        """For a member that takes no tokens."""
        rates = tuple(at for at, (_, statistic) in enumerate(encoder.features) if statistic == "rate")
        return Layout(0, 0, 0, encoder.base_logit, len(encoder.features), rates)


@dataclass(frozen=True)
class Validation:
    """Rows on which a member that is fitted at once stops early."""

    batch: Batch
    loss: Callable[[Array], float] | None = None
    """Of its logits for these rows, if it is not judged by its own log loss."""


class DivergedError(CTRError):
    """A member's weights are no longer finite."""


class Member(ABC):
    """Gives each row a logit. It is online and defines `learn`, or is fitted on the matrix by `fit`.

    Only `defaults`, `inputs`, `predict`, `state` and one of those two must be defined.
    """

    defaults: ClassVar[Any]
    """Its `MemberSettings`, whose `kind` is the name that it is registered under."""
    online: ClassVar[bool] = True
    search_space: ClassVar[tuple[Dimension, ...]] = ()
    second_start: ClassVar[dict[str, Any]] = {}
    """Settings too far from the defaults for small moves to reach."""
    early_stopping: ClassVar[EarlyStopping | None] = EarlyStopping("epochs", 24)
    regulariser: ClassVar[str | None] = None
    """The setting that matters most on a dense log, which is tuned on all the rows."""
    leaf_settings: ClassVar[tuple[str, ...]] = ()
    """Those that have an effect only if the member takes leaves."""
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    """Those of its settings class that have no effect on this kind."""
    takes_bags: ClassVar[bool] = False
    suits_one_pass: ClassVar[bool] = False
    """Whether it loses nothing by learning a file in the file's own order, with ids uncounted."""
    forest: "Forest | None" = None
    """Its trees, if it is made of any."""

    def __init__(self, settings: Any, layout: Layout, seed: int = 0) -> None:
        self.settings, self.layout, self.seed = settings, layout, seed

    @classmethod
    @abstractmethod
    def inputs(cls, settings: Any) -> Inputs: ...

    @abstractmethod
    def predict(self, batch: Batch) -> Array:
        """One float64 logit a row. Changes nothing."""

    def rank(self, shared: Batch, own: Batch) -> Array:
        """`predict` for rows that also have the tokens of the one row `shared`."""
        step = max(_MOST_REPEATED_TOKENS // max(len(shared.slot), 1), 1)
        parts = (own.span(start, start + step).after(shared) for start in range(0, len(own), step))
        return np.concatenate([self.predict(part) for part in parts])

    @abstractmethod
    def state(self) -> State:
        """The live arrays by name: dense, or with a row for each slot."""

    @classmethod
    def from_state(cls, settings: Any, layout: Layout, seed: int, state: State) -> Self:
        """The inverse of `state`, which refuses arrays that do not fit the layout."""
        member = cls(settings, layout, seed)
        restore(member.state(), state)
        return member

    def copy(self) -> Self:
        return copy.deepcopy(self)

    # Learning

    def learn(self, batch: Batch) -> Array:
        """Learn from each row in turn, and return the logits from before each update."""
        return self.predict(batch)

    def update(self, batch: Batch) -> None:
        """`learn`, for a caller that has no use for the logits."""
        self.learn(batch)

    def fit(self, bags: Iterator[Batch], count: int, valid: Validation | None, threads: int) -> None:
        """Learn from rows in memory. `bags` yields `count` encodings of the same rows.

        Given `valid`, stop early and set the `early_stopping` setting to the rounds that were kept.
        """
        raise NotImplementedError

    def decay(self, keep: float) -> None:  # noqa: B027
        """Keep this share of the evidence behind each weight, so that new rows move it further."""

    def reset(self, slots: Array) -> None:  # noqa: B027
        """Forget these slots, so that other ids or leaves can take them."""

    @classmethod
    def slot_bytes(cls, settings: Any, layout: Layout) -> int:
        """The memory that each slot takes, which decides how many ids get one."""
        return 0

    @classmethod
    def token_cost(cls, settings: Any, layout: Layout) -> float:
        """The time to learn from a token, as a multiple of a linear model's; searches budget by it."""
        return 1

    # On a cluster, copies learn from different rows. By default their changes are averaged.

    def local_copy(self, mixing: Mixing) -> Self:
        """One that predicts the same, to learn from one shard."""
        return self.copy()

    def change(self, learned: Self, mixing: Mixing) -> Change:
        """What a `local_copy` of this member has learned."""
        return mean_change(self.state(), learned.state())

    def merged(self, total: Change, mixing: Mixing) -> Self:
        """A new member: this one after the sum of its copies' changes."""
        member = self.copy()
        take_mean_change(member.state(), total)
        return member

    # Tuning. Training applies only the changes to settings that the user has left alone.

    @classmethod
    def search(cls, search: Search) -> None:
        """Try the other starts, then each dimension in turn."""
        search.improves(cls.second_start)
        for start in cls.dense_starts(search.density) if search.density else ():
            search.improves(start)
        for dimension in cls.search_space:
            if dimension.factor:  # many epochs suggest that the step is too small
                first = dimension.factor if search.best.epochs > 3 else 1 / dimension.factor
                search.climbs(dimension.name, first, 1 / first)

    @classmethod
    def dense_starts(cls, density: Density) -> list[dict[str, Any]]:
        """Changes to try on a dense log, where the best settings lie far from the defaults."""
        return []

    @classmethod
    def for_rows(cls, rows: int) -> dict[str, Any]:
        """Changes to the defaults that this many training rows call for."""
        return {}

    @classmethod
    def for_counts(cls, impressions: float) -> dict[str, Any]:
        """Changes to the defaults for rows that stand for this many impressions each."""
        return {}

    @classmethod
    def most_rounds(cls, settings: Any) -> int:
        """How far `early_stopping` may go."""
        return cls.early_stopping.most if cls.early_stopping else 0

    @classmethod
    def for_more_rows(cls, settings: Any, growth: float) -> dict[str, Any]:
        """Changes to settings that were found on a sample, for `growth` times as many rows."""
        return {"epochs": max(round(settings.epochs / growth**0.5), 1)} if cls.online else {}

    @classmethod
    def without_leaves(cls, settings: Any, searched: bool) -> dict[str, Any]:
        """Changes for a stack that has no trees."""
        return {}

    # Explaining. Each is `None` where the member has no such thing.

    def explainer(self, usual: Batch) -> Explainer | None:
        """`usual` has a row for each column of tokens, with every slot at its mean value over all rows."""
        return None

    def slot_weights(self) -> Array | None:
        """Shape (slots,): the linear weights."""
        return None

    def embeddings(self) -> Array | None:
        """Shape (slots, fields or 1, factors): the vectors by whose dot products tokens interact."""
        return None

    def sparsity(self) -> tuple[int, int] | None:
        """How many weights have had a gradient, and how many of those are exactly zero."""
        return None

    def uncertainty(self, batch: Batch, shift: float = 0.0) -> Array | None:
        """Half of each row's 68% credible interval for its probability, with `shift` added to its logit."""
        return None


MEMBERS: Registry[type[Member]] = Registry("kind of member")
MemberClass = TypeVar("MemberClass", bound=type[Member])


def register_member(member: MemberClass) -> MemberClass:
    """A class decorator, after which a spec may name the member's kind."""
    MEMBERS.add(member.defaults.kind, member)
    return member

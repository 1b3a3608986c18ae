"""The base class of members, and the registry of their kinds. CONTRIBUTING.md has an example."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from ctr._core.checking import Checked
from ctr._core.registry import Registry
from ctr._core.state import State, restore
from ctr.dataset.rows import Array, Batch
from ctr.errors import CTRError
from ctr.features import Encoder
from ctr.members.protocols import BatchLearner
from ctr.members.tuning import OnlineTuning, Tuning

if TYPE_CHECKING:
    from ctr.members.trees.forest import Forest

# `rank` repeats the shared tokens for each candidate, at most this many at a time.
_MOST_REPEATED_TOKENS = 1 << 20


@dataclass(frozen=True)
class MemberSettings(Checked):
    """The base class of a member's table in a spec. An online member's table also has `epochs`.

    Attributes:
        kind: The name under which the member's class is registered.
    """

    kind: str


@dataclass(frozen=True)
class Inputs:
    """What a member's batches hold.

    Attributes:
        tokens: The tokens of every feature block but the crosses.
        crosses: The tokens of the crosses.
        leaves: A token for each of the leaf trees.
        matrix: The numbers, counts and target encodings that trees split.
        numbers: The rows' own numbers, which need no tree member.
        interacting: If not empty, only the tokens of these columns have fields.
    """

    tokens: bool = False
    crosses: bool = False
    leaves: bool = False
    matrix: bool = False
    numbers: bool = False
    interacting: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The shape of the batches that a member will be given. Kernels trust every batch to stay inside it.

    Attributes:
        slots: Tokens are numbered from 0 up to this.
        fields: Fields are numbered from 0 up to this.
        leaf_slots: How many of the first slots are leaves, which may learn at a rate of their own.
        base_logit: The prediction before anything is learned.
        features: The width of the matrix.
        rates: The columns of the matrix that hold target encodings.
        numbers: The width of `Batch.numbers`.
    """

    slots: int
    fields: int = 1
    leaf_slots: int = 0
    base_logit: float = 0.0
    features: int = 0
    rates: tuple[int, ...] = ()
    numbers: int = 0

    @staticmethod
    def of_matrix(encoder: Encoder) -> "Layout":
        """Return the layout of a member that takes the matrix of `encoder`, and no tokens."""
        rates = tuple(column for column, (_, statistic) in enumerate(encoder.features) if statistic == "rate")
        return Layout(0, 0, 0, encoder.base_logit, len(encoder.features), rates)


class DivergedError(CTRError):
    """A member's weights are no longer finite."""


class Member(ABC):
    """One model of a stack: it gives each row a logit, and keeps its state in named arrays.

    A subclass defines `defaults`, `inputs`, `predict` and `state`, and either `learn` (an `OnlineLearner`)
    or `fit` (a `BatchLearner`). `ctr.members.protocols` has those two, and the optional abilities.

    Args:
        settings: The member's table of the spec, of the same class as `defaults`.
        layout: The shape of the batches that it will be given.
        seed: The seed of any random choice.

    Attributes:
        defaults: The default `MemberSettings`, whose `kind` is the name that the class is registered under.
        tuning: How it is tuned. A class may instead list just its `Dimension`s in `search_space`.
        forest: Its trees, if it is made of any.
    """

    defaults: ClassVar[Any]
    tuning: ClassVar[Tuning]
    forest: "Forest | None" = None

    def __init__(self, settings: Any, layout: Layout, seed: int = 0) -> None:
        self.settings = settings
        self.layout = layout
        self.seed = seed

    @classmethod
    @abstractmethod
    def inputs(cls, settings: Any) -> Inputs:
        """Return what the batches of a member with these `settings` must hold."""

    @classmethod
    def slot_bytes(cls, settings: Any, layout: Layout) -> int:
        """Return the memory of one slot with these `settings` and `layout`, which limits the slots."""
        return 0

    @abstractmethod
    def predict(self, batch: Batch) -> Array:
        """Return one float64 logit for each row of `batch`, and change nothing."""

    def rank(self, shared: Batch, own: Batch) -> Array:
        """Return `predict` for the rows of `own`, each with the tokens of the single row `shared` added."""
        step = max(_MOST_REPEATED_TOKENS // max(len(shared.slot), 1), 1)
        parts = (own.span(start, start + step).with_prefix(shared) for start in range(0, len(own), step))
        return np.concatenate([self.predict(part) for part in parts])

    def decay(self, keep: float) -> None:  # noqa: B027
        """Keep the share `keep` of the evidence behind each weight, so that new rows move it further."""

    def reset(self, slots: Array) -> None:  # noqa: B027
        """Forget these `slots`, so that other ids or leaves can take them."""

    @abstractmethod
    def state(self) -> State:
        """Return the member's arrays by name: the arrays themselves, not copies."""

    @classmethod
    def from_state(cls, settings: Any, layout: Layout, seed: int, state: State) -> Self:
        """Return the member of these `settings`, `layout` and `seed` that had this `state`.

        Raises:
            ModelFileError: If the arrays do not fit the layout.
        """
        member = cls(settings, layout, seed)
        restore(member.state(), state)
        return member

    def copy(self) -> Self:
        """Return a member that learns without changing this one."""
        return copy.deepcopy(self)


MEMBERS: Registry[type[Member]] = Registry("kind of member")
MemberClass = TypeVar("MemberClass", bound=type[Member])


def is_online(kind: type[Member]) -> bool:
    """Return whether members of this kind learn row by row, rather than being fitted once."""
    return not issubclass(kind, BatchLearner)


def register_member(member: MemberClass) -> MemberClass:
    """A class decorator, after which a spec may name the member's kind.

    Args:
        member: A subclass of `Member`. If it has no `tuning`, it gets the usual one. If it has a
            `search_space`, that replaces its tuning's.

    Returns:
        The same class.
    """
    if not hasattr(member, "tuning"):
        member.tuning = OnlineTuning() if is_online(member) else Tuning()
    if search_space := getattr(member, "search_space", None):
        member.tuning = copy.copy(member.tuning)  # it may be that of a base class
        member.tuning.search_space = search_space
    MEMBERS.add(member.defaults.kind, member)
    return member

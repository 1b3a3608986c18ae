"""What training saw and measured, as it is kept in a model."""

from dataclasses import dataclass

from ctr.model.plan import Plan


@dataclass(frozen=True)
class Score:
    """How one member, or the stack, did on validation rows. A figure is `None` where it is undefined."""

    name: str
    log_loss: float
    normalized_entropy: float | None
    auc: float | None
    calibration: float | None
    weight: float | None = None
    log_loss_interval: tuple[float, float] | None = None
    """Of 95%."""


@dataclass(frozen=True)
class Coverage:
    """The share of a column's values that were new to the model, and the share that were missing."""

    column: str
    unseen: float
    missing: float


@dataclass(frozen=True)
class LearningCurve:
    """A member's own log loss on validation rows as it was tuned, after so many epochs or trees."""

    member: str
    unit: str
    steps: tuple[int, ...]
    losses: tuple[float, ...]


@dataclass(frozen=True)
class Summary:
    rows: int
    positives: int
    held_out_rows: int = 0
    scores: tuple[Score, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    """On the validation rows."""
    validation: str = "not recorded"
    """How the validation rows were chosen, in words."""
    beats_base_rate: bool | None = None
    """Whether the stack's loss is below that of the training rows' click rate, beyond chance."""
    copies: int = 0
    """Of `rows`, those that were copies of others and were left out."""
    impressions: int = 0
    """If the rows counted impressions, how many those were."""
    curves: tuple[LearningCurve, ...] = ()
    plan: Plan | None = None
    """How the model was trained, if that was recorded. After K-fold training, the first fold's plan."""

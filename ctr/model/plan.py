"""The record of how a model is trained. `ctr.training.plan` makes it, and the model keeps it."""

from dataclasses import dataclass
from typing import Literal

Regime = Literal["in memory", "hold-out", "race", "one pass"]
ValidationKind = Literal["folds", "held out", "given", "none"]


@dataclass(frozen=True)
class Plan:
    """How one log is trained. docs/training.md has a table of the regimes.

    Attributes:
        regime: "in memory", "hold-out", "race" or "one pass".
        rows: The rows to train on, once copies are left out and negatives sampled. For one pass, an estimate.
        validation: Where the validation scores come from: "folds" of the rows, rows that are "held out",
            rows that the user has "given", or "none" if the rows are too few.
        held_out_share: The share of the rows that is held out until the members have been scored.
        scored_rows: The most held-out rows that are scored.
        search_rows: The most rows on which the search for settings starts; 0 if there is no search.
        folds: The most folds on which each trial is scored.
        search_tokens: The tokens that the search may spend on each online member, at a linear model's cost.
        race_heats: The most heats of a race; 0 if there is none.
        race_tokens: The tokens that a race's later heats may spend, or half the first heat's if that is more.
        dense_ids: In a dense log, the columns whose ids recur often enough for long embeddings.
        added_members: The members that join the default ones.
        bags: The forests that boosted trees average.
        bins: The quantile bins of each number.
        crosses: The most crosses that are chosen.
    """

    regime: Regime
    rows: int
    validation: ValidationKind
    held_out_share: float = 0.0
    scored_rows: int = 0
    search_rows: int = 0
    folds: int = 1
    search_tokens: int = 0
    race_heats: int = 0
    race_tokens: int = 0
    dense_ids: tuple[str, ...] = ()
    added_members: tuple[str, ...] = ()
    bags: int = 1
    bins: int = 16
    crosses: int = 24

    @property
    def refits(self) -> bool:
        """Whether the members that score the held-out rows are a trial, and others learn all the rows."""
        return self.regime == "race" and self.validation == "held out"

    def __str__(self) -> str:
        """The plan in a line, with one more for a dense log and one for further members."""
        rows = f"about {self.rows:,} rows" if self.regime == "one pass" else f"{self.rows:,} rows"
        text = f"{self.regime}, {rows}: {', '.join(self._steps())}."
        if self.dense_ids:
            text += f"\nThe ids of {', '.join(self.dense_ids)} recur often, so long embeddings are tried."
        if self.added_members:
            text += f"\nFurther members: {', '.join(self.added_members)}."
        return text

    def _steps(self) -> list[str]:
        if self.regime == "one pass":
            return ["learn them as they are read", "validating on the last ones first"]
        steps = [f"hold out {100 * self.held_out_share:.2g}%"] if self.validation == "held out" else []
        if self.regime == "in memory":
            where = {"folds": "on folds", "given": "on the validation rows"}.get(self.validation)
            if where:
                steps.append(f"{'tune' if self.search_rows else 'validate'} {where}")
            return [*steps, "fit on all"]
        if self.search_rows:
            steps.append(f"tune on a sample of up to {self.search_rows:,}")
        if self.regime == "race":
            steps.append("race the learners' settings")
        if self.refits:
            return [*steps, "validate", "fit on all"]
        return [*steps, "fit", "validate", *(["learn the held-out rows"] if self.held_out_share else [])]

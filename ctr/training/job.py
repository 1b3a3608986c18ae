"""What the user has asked of training: the settings to start from, and which of them are fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ctr.errors import SettingError
from ctr.model.applicability import check_applicable, inapplicable, without_inapplicable
from ctr.model.settings import Settings, flattened
from ctr.model.spec import Overrides, Spec
from ctr.training.plan import THRESHOLDS, Thresholds

# In little memory, the trees gain more from further rows than from further items' columns.
_MEMORY_PER_ITEM_COLUMN = 8 << 20
_LEAST_ITEM_COLUMNS = 32


@dataclass(frozen=True)
class Job:
    """A checked spec, with the thresholds by which its training is planned."""

    settings: Settings
    overrides: Overrides = field(default_factory=Overrides)
    thresholds: Thresholds = field(default_factory=Thresholds)

    @staticmethod
    def of(
        spec: Spec | Mapping[str, Any] | None, label: str | int | None = None, group: str | int | None = None
    ) -> "Job":
        """Check a spec, and adjust the defaults that depend on its other settings."""
        # The columns of a frame may be numbered, and the readers name those by their digits.
        given = {"label": label, "group": group}
        columns = {role: str(name) for role, name in given.items() if name not in (None, "")}
        spec = Spec.of(spec).updated({"columns": columns})
        check_applicable(spec.settings, spec.overrides)
        # A trained model's spec may hold settings that only its former members had a use for.
        settings = without_inapplicable(spec.settings, keep=spec.overrides.given)
        changes: dict[str, Any] = {}
        if settings.columns.impressions:
            changes["features.min_count"] = 1  # one row may be many impressions
        if settings.uses_matrix:
            affordable = max(settings.memory_bytes // _MEMORY_PER_ITEM_COLUMN, _LEAST_ITEM_COLUMNS)
            changes["features.item_columns"] = min(settings.features.item_columns, affordable)
        settings = settings.changed({name: changes[name] for name in changes if name not in spec.overrides})
        for member in () if settings.uses_matrix else settings.members:
            settings = _without_leaves(member, settings, spec.overrides)
        return Job(settings, spec.overrides, THRESHOLDS[settings.effort])

    @property
    def given_memory(self) -> int | None:
        """The memory budget in bytes, if the user gave one. The default is too small for many queries."""
        return self.settings.memory_bytes if "memory" in self.overrides else None

    def is_tunable(self, name: str) -> bool:
        """Return whether training may change the setting of this dotted name."""
        return self.settings.search and name not in self.overrides

    def may_choose(self, name: str) -> bool:
        """Return whether the setting of this dotted name is not given, and has an effect."""
        return name not in self.overrides and name not in dict(inapplicable(self.settings))

    def tunable(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes that training may make, by dotted names."""
        return {name: value for name, value in flattened(changes).items() if self.is_tunable(name)}

    def stops_early(self, member: str, settings: Settings) -> bool:
        """Return whether early stopping chooses the epochs or the trees of this member of `settings`."""
        stopping = settings.kind_of(member).tuning.early_stopping
        return stopping is not None and self.is_tunable(f"{member}.{stopping.setting}")

    def fixing(self, changes: Mapping[str, Any]) -> "Job":
        """Return a copy in which these settings count as given."""
        overrides = self.overrides.including(flattened(changes))
        return replace(self, settings=self.settings.changed(changes), overrides=overrides)


def _without_leaves(member: str, settings: Settings, overrides: Overrides) -> Settings:
    """Adjust a member to a stack that has no trees. What it inherited from one that had trees is let go."""
    tuning = settings.kind_of(member).tuning
    changes = flattened({member: tuning.without_leaves(settings.of_member(member), settings.search)})
    if settings.inputs_of(member).leaves:
        overrides = Overrides(given=overrides.given)
    settings = settings.changed({name: value for name, value in changes.items() if name not in overrides})
    if settings.inputs_of(member).leaves:
        raise SettingError(f"{member} asks for leaves; add a tree member such as gbdt")
    return settings

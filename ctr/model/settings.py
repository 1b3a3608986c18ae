"""The complete settings of a model: a value for each, with no record of who chose it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from ctr._core.checking import Checked, between, changed, converted
from ctr._core.durations import seconds
from ctr.errors import SettingError, suggest
from ctr.features import FeatureSettings
from ctr.members import MEMBERS, Inputs, Member
from ctr.members.member import is_online
from ctr.members.trees.settings import TreeSettings
from ctr.schema import ReadOptions, Roles

Metric = Literal["log_loss", "auc"]
Effort = Literal["quick", "normal", "high"]

_LEAST_MEMORY = 64 << 20
_LEAF_TREES = TreeSettings(trees=30, leaves=12, learning_rate=0.15, column_sample=0.3, l2=10, bins=63)
_MEMBER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class Settings(Checked):
    """Every setting of a model. `Spec` is how users give them.

    A setting has a dotted name, such as `seed`, `features.bins` or `ftrl.alpha`. A member's table has the
    member's name, which is also its kind unless the table gives another.

    Attributes:
        members, effort, metric, seed, negative_rate, memory, lock_free, as_of, horizon: As the options of
            `ctr train`.
        columns: A table of the options that name columns, such as `label`, `time` and `ignore`. Those for
            lists and vectors are `lists` and `vectors`. `derived` has the features to compute within a row.
        reading: A table of the options for reading files.
        search: With false, every setting keeps its default.
        trend: With false, a timed log is not reweighted to a forecast of its click rate.
        late_labels: With false, a timed log keeps its last rows although their clicks have collapsed.
        bags: How many forests `gbdt` averages. Every second one splits at random.
        half_life: In later learning, the rows after which evidence counts half. By default it is the number
            of training rows, or a million if that is more.
        features: How columns become tokens and numbers.
        leaves: The trees whose leaves feed the learners.
    """

    columns: Roles = field(default_factory=Roles)
    reading: ReadOptions = field(default_factory=ReadOptions)
    members: tuple[str, ...] = ("gbdt", "ftrl", "fm", "ffm")
    seed: int = between(0, 0, 2**31 - 1)
    search: bool = True
    effort: Effort = "normal"
    metric: Metric = "log_loss"
    negative_rate: float = between(1.0, 1e-6, 1)
    memory: str = "2GB"
    lock_free: bool = False
    half_life: int | None = between(None, 100)
    trend: bool = True
    late_labels: bool = True
    as_of: str | float | None = None
    horizon: str | float | None = None
    bags: int = between(1, 1, 100)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    leaves: TreeSettings = _LEAF_TREES
    member_tables: dict[str, Any] = field(default_factory=dict)
    """The members' settings by name. A member that is absent has the defaults of the kind of its name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.members or len(set(self.members)) < len(self.members):
            raise SettingError(f"members must name each member once, not {list(self.members)}")
        for name in self.members:
            self.of_member(name)  # raises for an unknown kind
        if self.horizon is not None and not seconds(self.horizon):
            raise SettingError("`horizon` must be longer than 0")
        if self.memory_bytes < _LEAST_MEMORY:
            raise SettingError(f"memory must be at least 64MB, not {self.memory!r}")

    @property
    def memory_bytes(self) -> int:
        """The memory budget in bytes."""
        size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MGT])(?:I?B)?\s*", self.memory.upper())
        if not size:
            raise SettingError(f"memory must be a size such as 500MB or 4GB, not {self.memory!r}")
        return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2])))

    def of_member(self, member: str) -> Any:
        """Return a member's table, a `MemberSettings`."""
        return self.member_tables.get(member) or MEMBERS[member].defaults

    def kind_of(self, member: str) -> type[Member]:
        """Return a member's class."""
        return MEMBERS[self.of_member(member).kind]

    def inputs_of(self, member: str) -> Inputs:
        """Return what a member's batches hold."""
        return self.kind_of(member).inputs(self.of_member(member))

    @property
    def online_members(self) -> tuple[str, ...]:
        """The members that learn row by row."""
        return tuple(name for name in self.members if is_online(self.kind_of(name)))

    @property
    def batch_members(self) -> tuple[str, ...]:
        """The members that are fitted once, as trees are."""
        return tuple(name for name in self.members if not is_online(self.kind_of(name)))

    @property
    def uses_matrix(self) -> bool:
        """Whether any member needs counts and target encodings."""
        return any(self.inputs_of(name).matrix for name in self.members)

    @property
    def uses_leaves(self) -> bool:
        """Whether the model has leaf trees."""
        return self.uses_matrix and any(self.inputs_of(name).leaves for name in self.members)

    @property
    def uses_crosses(self) -> bool:
        """Whether any member is given crosses, as tokens or as encodings."""
        return self.uses_matrix or any(self.inputs_of(name).crosses for name in self.members)

    def value(self, name: str) -> Any:
        """Return the setting or the table of this dotted name."""
        table, _, key = name.partition(".")
        value = getattr(self, table) if table in GENERAL_NAMES else self.of_member(table)
        return getattr(value, key) if key else value

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """Return a copy with these changes, which are nested tables or have dotted names."""
        flat = flattened(changes)
        values = {name: value for name, value in flat.items() if "." not in name}
        tables = nested({name: value for name, value in flat.items() if "." in name})
        member_tables = dict(self.member_tables)
        for table, entries in tables.items():
            if table not in GENERAL_NAMES:
                start = self._member_table(table, entries.get("kind"))
                member_tables[table] = changed(start, entries, f"{table}.")
            elif is_dataclass(getattr(self, table)):
                values[table] = changed(getattr(self, table), entries, f"{table}.")
            else:
                raise SettingError(f"{table} is one value, not a table")
        for name, value in values.items():
            if name not in GENERAL_NAMES and name not in member_tables and name not in MEMBERS:
                raise SettingError(f"unknown setting {name!r}; {suggest(name, [*GENERAL_NAMES, *MEMBERS])}")
            if name not in GENERAL_NAMES or (is_dataclass(getattr(self, name)) and not is_dataclass(value)):
                raise SettingError(f"{name} must be a table, not {value!r}")
        return changed(self, values | {"member_tables": member_tables})

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that apply to these members as plain tables, less those that are `None`."""
        names = [name for name in GENERAL_NAMES if name != "leaves" or self.uses_leaves]
        values = flattened({name: self.value(name) for name in (*names, *self.members)})
        return nested({name: value for name, value in values.items() if value is not None})

    def _member_table(self, name: str, kind: Any) -> Any:
        """Return the settings that a table of this name, and perhaps with this `kind`, changes."""
        if name in self.member_tables or name in MEMBERS:
            if kind not in (None, self.of_member(name).kind):
                raise SettingError(f"{name}.kind cannot change; choose members, or set leaves.kind")
            return self.of_member(name)
        if kind is None:
            known = suggest(name, [*GENERAL_NAMES, *MEMBERS, *self.member_tables])
            raise SettingError(f"unknown setting {name!r}; {known} A member of another name needs a kind")
        if name == "stack" or not _MEMBER_NAME.fullmatch(name):
            raise SettingError(f"a member cannot be named {name!r}; use letters, digits, _ and -")
        return MEMBERS[converted(kind, str, f"{name}.kind")].defaults


GENERAL_NAMES = tuple(setting.name for setting in fields(Settings) if setting.name != "member_tables")
"""The top-level settings and tables that are not a member's."""


def flattened(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by their dotted names. A table is a mapping or a dataclass."""
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        if is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values that have dotted names as tables: the inverse of `flattened`."""
    tables: dict[str, Any] = {}
    for name, value in values.items():
        table, _, key = name.partition(".")
        if key:
            tables.setdefault(table, {})[key] = value
        else:
            tables[name] = value
    return tables

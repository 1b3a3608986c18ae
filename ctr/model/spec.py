"""Every setting of a model, frozen; read from and written to TOML."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tomli_w

from ctr._core.checking import Checked, between, changed, converted
from ctr._core.output import StrPath
from ctr.errors import SettingError, suggest
from ctr.features import FeatureSettings
from ctr.members import MEMBERS, Inputs, Member
from ctr.members.trees.settings import TreeSettings
from ctr.schema import ReadOptions, Roles

Metric = Literal["log_loss", "auc"]

_LEAST_MEMORY = 64 << 20
# In little memory, the trees gain more from further rows than from further items' columns.
_BYTES_PER_ITEM_COLUMN, _LEAST_ITEM_COLUMNS = 8 << 20, 32
_LEAF_TREES = TreeSettings(trees=30, leaves=12, learning_rate=0.15, column_sample=0.3, l2=10, bins=63)
_NOT_SETTINGS = ("member_settings", "given", "is_final", "origin")
_MEMBER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


@dataclass(frozen=True, eq=False)
class Spec(Checked):
    """All that decides a model. Settings that the user leaves alone may be resolved by a search.

    A member's table has its name, which is also its kind unless the table gives another.

    >>> spec = Spec().updated({"columns.label": "click", "ftrl": {"alpha": 0.1}})
    >>> spec.ftrl.alpha, spec.is_tunable("ftrl.alpha"), spec.is_tunable("ftrl.l2")
    (0.1, False, True)
    >>> Spec().updated({"members": ["ffm", "wide"], "wide": {"kind": "ffm", "factors": 16}}).wide.step
    0.2
    """

    columns: Roles = field(default_factory=Roles)
    reading: ReadOptions = field(default_factory=ReadOptions)
    members: tuple[str, ...] = ("gbdt", "ftrl", "fm", "ffm")
    seed: int = between(0, 0, 2**31 - 1)
    search: bool = True
    metric: Metric = "log_loss"
    negative_rate: float = between(1.0, 1e-6, 1)
    memory: str = "2GB"
    lock_free: bool = False
    half_life: int | None = between(None, 100)
    bags: int = between(1, 1, 100)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    leaves: TreeSettings = _LEAF_TREES
    member_settings: dict[str, Any] = field(default_factory=dict)
    """By name, for the members that differ from the defaults of the kind of that name."""
    given: frozenset[str] = field(default=frozenset(), repr=False)
    """The dotted names of the settings that the user has set, which no search changes."""
    is_final: bool = field(default=False, repr=False)
    """Whether it is a trained model's, in which every setting counts as given."""
    origin: str | None = field(default=None, repr=False)
    """The file that it was read from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.members or len(set(self.members)) < len(self.members):
            raise SettingError(f"members must name each member once, not {list(self.members)}")
        for name in self.members:
            self.settings_of(name)
        if self.memory_bytes < _LEAST_MEMORY:
            raise SettingError(f"memory must be at least 64MB, not {self.memory!r}")

    def __eq__(self, other: object) -> bool:
        """Equal specs train the same model: they agree on each value, and on which training may change."""
        return isinstance(other, Spec) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getattr__(self, name: str) -> Any:
        """A member's settings, as in `spec.ftrl`."""
        if name in (*vars(self).get("member_settings", ()), *MEMBERS):
            return self.settings_of(name)
        raise AttributeError(name)

    @property
    def memory_bytes(self) -> int:
        size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MGT])(?:I?B)?\s*", self.memory.upper())
        if not size:
            raise SettingError(f"memory must be a size such as 500MB or 4GB, not {self.memory!r}")
        return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2])))

    def settings_of(self, member: str) -> Any:
        return self.member_settings.get(member) or MEMBERS[member].defaults

    def kind_of(self, member: str) -> type[Member]:
        return MEMBERS[self.settings_of(member).kind]

    def inputs_of(self, member: str) -> Inputs:
        return self.kind_of(member).inputs(self.settings_of(member))

    @property
    def online_members(self) -> tuple[str, ...]:
        return tuple(name for name in self.members if self.kind_of(name).online)

    @property
    def batch_members(self) -> tuple[str, ...]:
        """Those that are fitted at once, as trees are."""
        return tuple(name for name in self.members if not self.kind_of(name).online)

    @property
    def uses_matrix(self) -> bool:
        return any(self.inputs_of(name).matrix for name in self.members)

    @property
    def uses_leaves(self) -> bool:
        return self.uses_matrix and any(self.inputs_of(name).leaves for name in self.members)

    @property
    def uses_crosses(self) -> bool:
        return self.uses_matrix or any(self.inputs_of(name).crosses for name in self.members)

    def is_set(self, name: str) -> bool:
        """Whether the setting of this dotted name was given, or differs from its default."""
        return self.is_final or name in self.given or not self._is_default(name)

    def is_tunable(self, name: str) -> bool:
        """Whether a search may change this setting. All are open of a member that training has added."""
        table, _, key = name.partition(".")
        is_added = bool(key) and table not in (*_SETTINGS, *self.members)
        return self.search and (is_added or not self.is_set(name))

    def updated(self, settings: Mapping[str, Any]) -> "Spec":
        """A copy with the user's settings, as nested tables or by dotted names."""
        return replace(self.resolved(settings), given=self.given.union(_flatten(settings)), is_final=False)

    def resolved(self, changes: Mapping[str, Any]) -> "Spec":
        """A copy with settings that training has chosen."""
        values, tables = {}, dict[str, dict[str, Any]]()
        for name, value in _flatten(changes).items():
            table, _, key = name.partition(".")
            if key:
                tables.setdefault(table, {})[key] = value
            else:
                values[name] = value
        members = dict(self.member_settings)
        for table, own in tables.items():
            if table not in _SETTINGS:
                members[table] = changed(self._table_of_member(table, own.get("kind")), own, f"{table}.")
            elif is_dataclass(getattr(self, table)):
                values[table] = changed(getattr(self, table), own, f"{table}.")
            else:
                raise SettingError(f"{table} is one value, not a table")
        for name, value in values.items():
            if name not in _SETTINGS and name not in members and name not in MEMBERS:
                raise SettingError(f"unknown setting {name!r}; {suggest(name, [*_SETTINGS, *MEMBERS])}")
            if name not in _SETTINGS or (is_dataclass(getattr(self, name)) and not is_dataclass(value)):
                raise SettingError(f"{name} must be a table, not {value!r}")
        differing = {n: own for n, own in members.items() if n != own.kind or own != MEMBERS[n].defaults}
        return changed(self, values | {"member_settings": differing})

    def final(self) -> "Spec":
        """The spec as a model keeps it."""
        return Spec(is_final=True).resolved(self.to_dict())

    def with_settings(self, members: Mapping[str, Any]) -> "Spec":
        """A copy in which these members have these settings."""
        return self.resolved({name: asdict(settings) for name, settings in members.items()})

    def of_members(self, members: Mapping[str, Any]) -> "Spec":
        """A copy with just these members, which have these settings."""
        return replace(self, members=tuple(members), member_settings=dict(members))

    def without(self, member: str) -> "Spec":
        """A copy with no such member. It is an error if another member or a given setting needs it."""
        lean = replace(self, members=tuple(name for name in self.members if name != member))
        if not lean.uses_matrix and any(lean.inputs_of(name).leaves for name in lean.members):
            raise SettingError(f"the learners' leaves need {member}")
        idle = [name for name, _ in lean.inapplicable() if name not in self.given]
        lean = lean.resolved({name: lean._default(name) for name in idle})
        lean.check_applicable()
        return lean

    def with_epochs(self, epochs: int) -> "Spec":
        """Exactly this many passes for every learner, and no search."""
        if not self.online_members:
            raise SettingError(
                "`epochs` applies to online members, and there is none; set the number of trees"
            )
        return self.updated({"search": False} | {f"{name}.epochs": epochs for name in self.online_members})

    def check_applicable(self) -> None:
        """Refuse settings that would have no effect with these members."""
        for name in sorted(self.given):
            table = name.partition(".")[0]
            if table not in _SETTINGS and table not in self.members:
                raise SettingError(f"{name} is set, but the members are {', '.join(self.members)}")
            if table == "leaves" and not self.uses_leaves:
                raise SettingError(f"{name} is set, but no learner takes leaves from a tree member")
        for name, need in self.inapplicable():
            if not self._is_default(name) and self._value(name):  # none of something is no request
                raise SettingError(f"{name} is set, but {need}")

    def to_dict(self) -> dict[str, Any]:
        """The settings that apply to these members, as plain tables."""
        tables = {name: getattr(self, name) for name in _SETTINGS if name != "leaves" or self.uses_leaves}
        tables |= {name: self.settings_of(name) for name in self.members}
        plain = {name: asdict(own) if is_dataclass(own) else own for name, own in tables.items()}  # type: ignore[arg-type]
        return _without_none(plain)

    def to_toml(self, only_given: bool = False) -> str:
        tables = self.to_dict()
        if only_given:
            flat, tables = _flatten(tables), {}
            for name in filter(self.given.__contains__, flat):
                table, _, key = name.partition(".")
                tables[table] = tables.get(table, {}) | {key: flat[name]} if key else flat[name]
        return tomli_w.dumps(tables)

    @staticmethod
    def read(path: StrPath) -> "Spec":
        """The spec in a TOML file."""
        try:
            return Spec(origin=str(path)).updated(tomllib.loads(Path(path).read_text("utf-8-sig")))
        except OSError as error:
            raise SettingError(f"{path}: {error.strerror}") from error
        except ValueError as error:
            raise SettingError(f"{path}: {error}") from error

    def _table_of_member(self, name: str, kind: Any) -> Any:
        """The settings that a table of this name, and perhaps with this `kind`, makes its changes to."""
        if name in self.member_settings or name in MEMBERS:
            if kind not in (None, self.settings_of(name).kind):
                raise SettingError(f"{name}.kind cannot change; choose members, or set leaves.kind")
            return self.settings_of(name)
        if kind is None:
            known = suggest(name, [*_SETTINGS, *MEMBERS, *self.member_settings])
            raise SettingError(f"unknown setting {name!r}; {known} A member of another name needs a kind")
        if name == "stack" or name in _NOT_SETTINGS or not _MEMBER_NAME.fullmatch(name):
            raise SettingError(f"a member cannot be named {name!r}; use letters, digits, _ and -")
        return MEMBERS[converted(kind, str, f"{name}.kind")].defaults

    def inapplicable(self) -> Iterator[tuple[str, str]]:
        """The settings that these members give no effect, each with the reason."""
        needs_trees = "it needs trees; add a tree member such as gbdt"
        if not any(self.kind_of(name).takes_bags for name in self.members):
            yield "bags", "it needs a member that averages bags, such as gbdt"
        if not self.online_members:
            yield "lock_free", "it needs an online member"
        if not self.uses_matrix:
            yield from ((f"features.{name}", needs_trees) for name in ("prior", "item_columns"))
        if not self.uses_crosses:
            for name in ("crosses", "auto_crosses"):
                yield f"features.{name}", "no member takes crosses; add one such as gbdt or ftrl"
        for name in self.members:
            kind = self.kind_of(name)
            yield from (
                (f"{name}.{key}", f"a {kind.defaults.kind} has no use for it") for key in kind.fixed_settings
            )
            if not self.uses_matrix:
                yield from ((f"{name}.{key}", needs_trees) for key in kind.leaf_settings)

    def _identity(self) -> frozenset[tuple[str, Any, bool]]:
        return frozenset((name, value, self.is_set(name)) for name, value in _flatten(self.to_dict()).items())

    def _value(self, name: str) -> Any:
        table, _, key = name.partition(".")
        value = getattr(self, table) if table in _SETTINGS else self.settings_of(table)
        return getattr(value, key) if key else value

    def _is_default(self, name: str) -> bool:
        return self._value(name) == self._default(name)

    def _default(self, name: str) -> Any:
        table, _, key = name.partition(".")
        default = getattr(_DEFAULTS, table) if table in _SETTINGS else self.kind_of(table).defaults
        return getattr(default, key) if key else default


def as_spec(
    spec: Spec | Mapping[str, Any] | None, label: str | None = None, group: str | None = None
) -> Spec:
    """A checked spec from any of the ways to give one."""
    spec = spec if isinstance(spec, Spec) else Spec().updated(spec or {})
    columns = {role: name for role, name in (("label", label), ("group", group)) if name}
    spec = replace(spec.updated({"columns": columns}), is_final=spec.is_final)
    spec.check_applicable()
    if spec.columns.impressions and spec.negative_rate < 1:
        raise SettingError(
            "`negative_rate` does not go with `columns.impressions`, which makes a log short anyway"
        )
    if spec.columns.impressions and not spec.is_set("features.min_count"):
        spec = spec.resolved({"features.min_count": 1})  # one row may be many impressions
    if spec.uses_matrix and not spec.is_set("features.item_columns"):
        affordable = max(spec.memory_bytes // _BYTES_PER_ITEM_COLUMN, _LEAST_ITEM_COLUMNS)
        spec = spec.resolved({"features.item_columns": min(spec.features.item_columns, affordable)})
    for name in () if spec.uses_matrix else spec.members:
        changes = spec.kind_of(name).without_leaves(spec.settings_of(name), spec.search)
        spec = spec.resolved({name: {k: v for k, v in changes.items() if not spec.is_set(f"{name}.{k}")}})
        if spec.inputs_of(name).leaves:
            raise SettingError(f"{name} asks for leaves; add a tree member such as gbdt")
    return spec


def _flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _without_none(tables: dict[str, Any]) -> dict[str, Any]:
    present = ((name, value) for name, value in tables.items() if value is not None)
    return {name: _without_none(value) if isinstance(value, dict) else value for name, value in present}


_SETTINGS = tuple(setting.name for setting in fields(Spec) if setting.name not in _NOT_SETTINGS)
_DEFAULTS = Spec()

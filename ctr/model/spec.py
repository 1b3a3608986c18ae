"""Every setting of a model, frozen; read from and written to TOML."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, get_args

import tomli_w

from ctr._core.checking import Checked, between, build
from ctr._core.output import StrPath
from ctr.errors import SettingError, suggest
from ctr.schema import ReadOptions, Roles

TreeKind = Literal["gbdt", "forest", "adaboost"]
Member = Literal["gbdt", "forest", "adaboost", "ftrl", "fm", "ffm", "probit"]
Inputs = Literal["raw", "leaves", "both"]
Objective = Literal["logistic", "squared", "multiclass", "gbrank", "lambdarank"]
TREE_MEMBERS: tuple[str, ...] = get_args(TreeKind)

CROSS_LEARNERS = ("ftrl", "probit")
"""The learners that take crosses; the factor models make their own."""

_LEAST_MEMORY = 64 << 20
# Settings that have an effect only with one of these members.
_NEEDS = {
    "bags": ("gbdt",),
    "features.prior": TREE_MEMBERS,
    "features.item_columns": TREE_MEMBERS,
    "features.crosses": (*TREE_MEMBERS, *CROSS_LEARNERS),
}


@dataclass(frozen=True)
class FeatureSettings(Checked):
    """How columns become tokens for the learners and numbers for the trees."""

    min_count: int = between(2, 1)
    bins: int = between(16, 2, 1024)
    prior: float = between(3.0, 1e-6)
    crosses: tuple[tuple[str, ...], ...] = ()
    auto_crosses: int = between(24, 0, 1024)
    item_columns: int = between(256, 0, 100_000)
    headroom: float = between(0.25, 0, 1000)


@dataclass(frozen=True)
class TreeSettings(Checked):
    """One ensemble of trees."""

    kind: TreeKind = "gbdt"
    trees: int = between(300, 1, 100_000)
    leaves: int = between(16, 2, 65_536)
    learning_rate: float = between(0.05, 1e-6, 10)
    min_rows: int = between(20, 1)
    row_sample: float = between(1.0, 1e-3, 1)
    column_sample: float = between(1.0, 1e-3, 1)
    l1: float = between(0.0, 0)
    l2: float = between(0.0, 0)
    bins: int = between(255, 2, 65_535)
    random_splits: bool = False


@dataclass(frozen=True)
class LearnerSettings(Checked):
    """What all online learners share."""

    inputs: Inputs = "both"
    epochs: int = between(1, 1, 10_000)


@dataclass(frozen=True)
class FTRLSettings(LearnerSettings):
    alpha: float = between(0.03, 1e-9)
    leaf_alpha: float = between(0.003, 1e-9)
    beta: float = between(1.0, 1e-9)
    l1: float = between(0.1, 0)
    l2: float = between(1.0, 0)
    per_coordinate: bool = True


@dataclass(frozen=True)
class FactorSettings(LearnerSettings):
    """A factorization machine, plain or field-aware."""

    factors: int = between(16, 1, 1024)
    step: float = between(0.015, 1e-9)
    linear_step: float = between(0.01, 1e-9)
    l2: float = between(0.05, 0)
    spread: float = between(0.02, 1e-9)


@dataclass(frozen=True)
class ProbitSettings(LearnerSettings):
    variance: float = between(0.006, 1e-9)
    leaf_variance: float = between(0.0001, 1e-9)


@dataclass(frozen=True)
class Spec(Checked):
    """All that decides a model. Settings that the user leaves alone may be settled by a search.

    >>> spec = Spec().updated({"columns.label": "click", "ftrl": {"alpha": 0.1}})
    >>> spec.ftrl.alpha, spec.is_open("ftrl.alpha"), spec.is_open("ftrl.l2")
    (0.1, False, True)
    """

    columns: Roles = field(default_factory=Roles)
    reading: ReadOptions = field(default_factory=ReadOptions)
    members: tuple[Member, ...] = ("gbdt", "ftrl", "fm", "ffm")
    seed: int = between(0, 0, 2**31 - 1)
    search: bool = True
    negative_rate: float = between(1.0, 1e-6, 1)
    memory: str = "2GB"
    lock_free: bool = False
    half_life: int | None = between(None, 100)
    features: FeatureSettings = FeatureSettings()
    leaves: TreeSettings = TreeSettings(
        trees=30, leaves=12, learning_rate=0.15, column_sample=0.3, l2=10, bins=63
    )
    bags: int = between(1, 1, 100)
    gbdt: TreeSettings = TreeSettings(
        trees=200, learning_rate=0.06, min_rows=50, column_sample=0.3, l2=30, bins=63
    )
    forest: TreeSettings = TreeSettings("forest", 100, 128, min_rows=50, column_sample=0.2, l1=2, bins=63)
    adaboost: TreeSettings = TreeSettings(
        "adaboost", 100, 8, 0.1, min_rows=200, column_sample=0.5, l1=10, l2=100, bins=63, random_splits=True
    )
    ftrl: FTRLSettings = FTRLSettings()
    fm: FactorSettings = FactorSettings()
    ffm: FactorSettings = FactorSettings(inputs="raw", factors=4, step=0.2, l2=0.008)
    probit: ProbitSettings = ProbitSettings()
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The dotted names of the settings that the user has set."""
    origin: str | None = field(default=None, compare=False, repr=False)
    """The file that it was read from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.members or len(set(self.members)) < len(self.members):
            raise SettingError(f"members must name each member once, not {list(self.members)}")
        if self.memory_bytes < _LEAST_MEMORY:
            raise SettingError(f"memory must be at least 64MB, not {self.memory!r}")
        for name in TREE_MEMBERS:
            if getattr(self, name).kind != name:
                raise SettingError(f"{name}.kind cannot change; choose members, or set leaves.kind")

    @property
    def memory_bytes(self) -> int:
        size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MGT])(?:I?B)?\s*", self.memory.upper())
        if not size:
            raise SettingError(f"memory must be a size such as 500MB or 4GB, not {self.memory!r}")
        return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2])))

    @property
    def tree_members(self) -> tuple[str, ...]:
        return tuple(name for name in self.members if name in TREE_MEMBERS)

    @property
    def learners(self) -> dict[str, LearnerSettings]:
        """The settings of each online member."""
        return {name: getattr(self, name) for name in self.members if name not in TREE_MEMBERS}

    @property
    def uses_leaves(self) -> bool:
        return any(settings.inputs != "raw" for settings in self.learners.values())

    def value(self, name: str) -> Any:
        """A setting by its dotted name."""
        return attrgetter(name)(self)

    def is_open(self, name: str) -> bool:
        """Whether a search may change this setting."""
        return self.search and name not in self.given and self.value(name) == _DEFAULTS.value(name)

    def updated(self, settings: Mapping[str, Any]) -> "Spec":
        """A copy with the user's settings, as nested tables or by dotted names."""
        return replace(self.settled(settings), given=self.given.union(_flatten(settings)))

    def settled(self, changes: Mapping[str, Any]) -> "Spec":
        """A copy with settings that training has chosen."""
        tables = self._tables()
        for name, value in _flatten(changes).items():
            section, _, key = name.partition(".")
            if section not in tables:
                raise SettingError(f"unknown setting {section!r}; {suggest(section, tables)}")
            if key and not isinstance(tables[section], dict):
                raise SettingError(f"{section} is one value, not a table")
            tables[section] = tables[section] | {key: value} if key else value
        return build(Spec, tables | {"given": self.given, "origin": self.origin})

    def with_epochs(self, epochs: int) -> "Spec":
        """Exactly this many passes for every learner, and no search."""
        if not self.learners:
            raise SettingError("epochs applies to online members, and there is none; set the number of trees")
        return self.updated({"search": False} | {f"{name}.epochs": epochs for name in self.learners})

    def check_applicable(self) -> None:
        """Refuse settings that would have no effect with these members."""
        for name in sorted(self.given):
            if name.partition(".")[0] in get_args(Member) and name.partition(".")[0] not in self.members:
                raise SettingError(f"{name} is set, but the members are {', '.join(self.members)}")
            if name.startswith("leaves.") and not (self.tree_members and self.uses_leaves):
                raise SettingError(f"{name} is set, but no learner takes leaves from a tree member")
            needs = _NEEDS.get(name, self.members)
            if not set(needs) & set(self.members) and self.value(name) != _DEFAULTS.value(name):
                raise SettingError(f"{name} is set, but it needs one of the members {', '.join(needs)}")
            if name.endswith(".inputs") and self.value(name) != "raw" and not self.tree_members:
                raise SettingError(f"{name} asks for leaves; add a tree member such as gbdt")

    def to_dict(self) -> dict[str, Any]:
        """The settings that apply to these members, as plain tables."""
        unused = set(get_args(Member)) - set(self.members)
        unused |= set() if self.tree_members and self.uses_leaves else {"leaves"}
        return _without_none({name: table for name, table in self._tables().items() if name not in unused})

    def to_toml(self, only_given: bool = False) -> str:
        tables = self.to_dict()
        if only_given:
            flat, tables = _flatten(tables), {}
            for name in filter(self.given.__contains__, flat):
                section, _, key = name.partition(".")
                tables[section] = tables.get(section, {}) | {key: flat[name]} if key else flat[name]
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

    def _tables(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("given", "origin")}


def _flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _without_none(tables: dict[str, Any]) -> dict[str, Any]:
    present = ((name, value) for name, value in tables.items() if value is not None)
    return {name: _without_none(value) if isinstance(value, dict) else value for name, value in present}


_DEFAULTS = Spec()

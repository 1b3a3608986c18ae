"""Every setting of a model, frozen; read from and written to TOML."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import tomli_w

from ctr.errors import SettingError, suggest
from ctr.output import StrPath
from ctr.schema import ReadOptions, Roles

TreeKind = Literal["gbdt", "forest", "adaboost"]
Member = Literal["gbdt", "forest", "adaboost", "ftrl", "fm", "ffm", "probit"]
Inputs = Literal["raw", "leaves", "both"]
Objective = Literal["logistic", "squared", "multiclass", "gbrank", "lambdarank"]
TREE_MEMBERS: tuple[str, ...] = get_args(TreeKind)

Record = TypeVar("Record")


def _between(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


class _Checked:
    """Checks the type and range of each field of a dataclass when it is made."""

    def __post_init__(self: Any) -> None:
        for setting in fields(self):
            value = _convert(setting.type, getattr(self, setting.name), setting.name)
            object.__setattr__(self, setting.name, value)
            low, high = setting.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise SettingError(f"{setting.name} must be {bounds}, not {value!r}")


@dataclass(frozen=True)
class FeatureSettings(_Checked):
    """How columns become tokens for the learners and numbers for the trees."""

    min_count: int = _between(2, 1)
    bins: int = _between(32, 2, 1024)
    prior: float = _between(10.0, 1e-6)
    crosses: tuple[tuple[str, ...], ...] = ()
    auto_crosses: int = _between(24, 0, 1024)
    item_columns: int = _between(256, 0, 100_000)
    headroom: float = _between(0.25, 0, 1000)


@dataclass(frozen=True)
class TreeSettings(_Checked):
    """One ensemble of trees."""

    kind: TreeKind = "gbdt"
    trees: int = _between(300, 1, 100_000)
    leaves: int = _between(16, 2, 65_536)
    learning_rate: float = _between(0.05, 1e-6, 10)
    min_rows: int = _between(20, 1)
    row_sample: float = _between(1.0, 1e-3, 1)
    column_sample: float = _between(1.0, 1e-3, 1)
    l1: float = _between(0.0, 0)
    l2: float = _between(0.0, 0)
    bins: int = _between(255, 2, 65_535)
    random_splits: bool = False


@dataclass(frozen=True)
class LearnerSettings(_Checked):
    """What all online learners share."""

    inputs: Inputs = "both"
    epochs: int = _between(1, 1, 10_000)


@dataclass(frozen=True)
class FTRLSettings(LearnerSettings):
    alpha: float = _between(0.05, 1e-9)
    leaf_alpha: float = _between(0.01, 1e-9)
    beta: float = _between(1.0, 1e-9)
    l1: float = _between(0.1, 0)
    l2: float = _between(1.0, 0)
    per_coordinate: bool = True


@dataclass(frozen=True)
class FactorSettings(LearnerSettings):
    """A factorization machine, plain or field-aware."""

    factors: int = _between(16, 1, 1024)
    step: float = _between(0.05, 1e-9)
    linear_step: float = _between(0.05, 1e-9)
    l2: float = _between(1e-4, 0)
    spread: float = _between(0.05, 1e-9)
    xgain: float = 1.0


@dataclass(frozen=True)
class ProbitSettings(LearnerSettings):
    variance: float = _between(0.01, 1e-9)
    leaf_variance: float = _between(0.001, 1e-9)


@dataclass(frozen=True)
class Spec(_Checked):
    """All that `ctr train` is told."""

    columns: Roles = field(default_factory=Roles)
    reading: ReadOptions = field(default_factory=ReadOptions)
    members: tuple[Member, ...] = ("gbdt", "ftrl", "fm", "ffm")
    seed: int = _between(0, 0, 2**31 - 1)


def build(kind: type[Record], values: Any, name: str = "") -> Record:
    """A dataclass from plain data, as TOML and JSON hold it. Unknown names and wrong types are errors."""
    return _convert(kind, values, name)


def _convert(kind: Any, value: Any, name: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        wanted = next(option for option in options if option is not NoneType)
        return None if value is None else _convert(wanted, value, name)
    if origin is Literal:
        if value not in options:
            raise SettingError(f"{name} cannot be {value!r}; {suggest(str(value), options)}")
        return value
    if origin in (tuple, frozenset) and isinstance(value, list | tuple | frozenset):
        return origin(_convert(options[0], item, name) for item in value)
    if is_dataclass(kind) and isinstance(kind, type):
        if isinstance(value, kind):
            return value
        if isinstance(value, Mapping):
            return _convert_table(kind, value, f"{name}." if name else "")
    accepted = {int: Integral, float: Real, str: str, bool: bool}.get(kind)
    is_plain = accepted and isinstance(value, accepted) and (kind is bool or not isinstance(value, bool))
    if is_plain and (kind is not float or math.isfinite(value)):
        return kind(value)
    words = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}
    wanted = words.get(kind, "a list" if origin else "a table")
    raise SettingError(f"{name} must be {wanted}, not {value!r}")


def _convert_table(kind: Any, values: Mapping[str, Any], prefix: str) -> Any:
    known = {setting.name: setting.type for setting in fields(kind)}
    for name in values.keys() - known:
        raise SettingError(f"unknown setting '{prefix}{name}'; {suggest(name, known)}")
    converted = {name: _convert(known[name], value, prefix + name) for name, value in values.items()}
    try:
        return kind(**converted)
    except SettingError as error:
        raise SettingError(f"{prefix}{error}") from None

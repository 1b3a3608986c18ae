"""Frozen dataclasses whose fields are checked, and which can be built from plain data."""

import math
import sys
from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from ctr.errors import SettingError, suggest

Record = TypeVar("Record")


def between(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


class Checked:
    """Checks the type and range of each field of a dataclass when it is made."""

    def __post_init__(self: Any) -> None:
        for setting in fields(self):
            value = _convert(setting.type, getattr(self, setting.name), setting.name)
            object.__setattr__(self, setting.name, value)
            low, high = setting.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise SettingError(f"{setting.name} must be {bounds}, not {value!r}")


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
    if is_plain and (kind is not float or abs(value) <= sys.float_info.max):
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

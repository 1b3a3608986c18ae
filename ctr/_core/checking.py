"""Frozen dataclasses of settings, whose fields msgspec checks."""

import sys
from collections.abc import Mapping
from dataclasses import field, fields, replace
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from ctr.errors import SettingError, suggest

Record = TypeVar("Record")
_LARGEST = sys.float_info.max


def between(default: Any, low: float, high: float = _LARGEST) -> Any:
    """A field that must be a finite number in this range."""
    return field(default=default, metadata={"range": (low, high)})


class Checked:
    """Checks the type and range of each field of a dataclass when it is made."""

    def __post_init__(self: Any) -> None:
        for setting in fields(self):
            value = converted(getattr(self, setting.name), setting.type, setting.name)
            object.__setattr__(self, setting.name, value)
            low, high = setting.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                bounds = f"at least {low:g} and finite" if high == _LARGEST else f"from {low:g} to {high:g}"
                raise SettingError(f"{setting.name} must be {bounds}, not {value!r}")


def changed(record: Record, values: Mapping[str, Any], prefix: str = "") -> Record:
    """A copy of a dataclass with these values. Unknown names and wrong types are errors."""
    types = {setting.name: setting.type for setting in fields(record)}  # type: ignore[arg-type]
    for name in values:
        if name not in types:
            raise SettingError(f"unknown setting '{prefix}{name}'; {suggest(name, types)}")
    try:
        return replace(record, **{name: converted(values[name], types[name], name) for name in values})  # type: ignore[type-var]
    except SettingError as error:
        raise SettingError(f"{prefix}{error}") from None


def converted(value: Any, kind: Any, name: str) -> Any:
    """`value`, as TOML, JSON or numpy holds it, in the type `kind`."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        choices = _choices(kind)
        if choices:
            raise SettingError(f"{name} cannot be {value!r}; {suggest(str(value), choices)}") from None
        wanted = _WORDS.get(get_origin(kind)) or _WORDS.get((*get_args(kind), kind)[0])
        reason = f"must be {wanted}" if wanted else f"is of the wrong type ({error})".replace("`", "")
        raise SettingError(f"{name} {reason}, not {value!r}") from None


_WORDS: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    str: "text",
    bool: "true or false",
    tuple: "a list of names",
}


def _choices(kind: Any) -> list[str]:
    """The values of a `Literal`, which may be optional."""
    options = (get_args(each) if get_args(each) else [each] for each in get_args(kind))
    return [value for values in options for value in values if isinstance(value, str)]

"""Type and range checks for frozen dataclasses of settings. msgspec checks and converts the types."""

import sys
from collections.abc import Mapping
from dataclasses import field, fields, replace
from datetime import date, timedelta
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from ctr.errors import SettingError, suggest

Record = TypeVar("Record")
_LARGEST = sys.float_info.max
# How an error message describes each expected type.
_TYPE_DESCRIPTIONS: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    str: "text",
    bool: "true or false",
    tuple: "a list of names",
}


def between(default: Any, low: float, high: float = _LARGEST) -> Any:
    """Declare a field of a `Checked` dataclass that must be a finite number from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


class Checked:
    """A base for dataclasses of settings, which checks each field's type and range on construction."""

    def __post_init__(self: Any) -> None:
        for setting in fields(self):
            value = converted(getattr(self, setting.name), setting.type, setting.name)
            object.__setattr__(self, setting.name, value)
            low, high = setting.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                bounds = f"at least {low:g} and finite" if high == _LARGEST else f"from {low:g} to {high:g}"
                raise SettingError(f"{setting.name} must be {bounds}, not {value!r}")


def changed(record: Record, values: Mapping[str, Any], prefix: str = "") -> Record:
    """Return a copy of a dataclass with the fields named in `values` replaced.

    An unknown name or a bad value raises a `SettingError`, in which `prefix` precedes the field's name.
    """
    types = {setting.name: setting.type for setting in fields(record)}  # type: ignore[arg-type]
    for name in values:
        if name not in types:
            raise SettingError(f"unknown setting '{prefix}{name}'; {suggest(name, types)}")
    try:
        new_values = {name: converted(value, types[name], name) for name, value in values.items()}
        return replace(record, **new_values)  # type: ignore[type-var]
    except SettingError as error:
        raise SettingError(f"{prefix}{error}") from None


def converted(value: Any, kind: Any, name: str) -> Any:
    """Convert a value from TOML, JSON or numpy to the type `kind`, or raise a `SettingError` about `name`."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, date):
        plain = plain.isoformat()
    elif isinstance(plain, timedelta):
        plain = plain.total_seconds()
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        choices = _choices(kind)
        if choices:
            raise SettingError(f"{name} cannot be {value!r}; {suggest(str(value), choices)}") from None
        first_type = get_args(kind)[0] if get_args(kind) else kind  # `int` for both `int | None` and `int`
        wanted = _TYPE_DESCRIPTIONS.get(get_origin(kind)) or _TYPE_DESCRIPTIONS.get(first_type)
        reason = f"must be {wanted}" if wanted else f"is of the wrong type ({error})".replace("`", "")
        raise SettingError(f"{name} {reason}, not {value!r}") from None


def _choices(kind: Any) -> list[str]:
    """Return the strings that a `Literal[...]` or `Literal[...] | None` allows; for other types, none."""
    options = (get_args(argument) or [argument] for argument in get_args(kind))
    return [value for values in options for value in values if isinstance(value, str)]

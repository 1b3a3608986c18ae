"""Finds in a header the columns to which the user has given a role or a kind, and refuses conflicts."""

from collections.abc import Sequence

from ctr.errors import SettingError
from ctr.readers.parts import Header
from ctr.schema import Kind, Roles

_SIGNS = {"+": 1, "-": -1}


def columns_by_role(header: Header, roles: Roles, needs_label: bool) -> dict[str, str]:
    """Return the column of each role that has one, with its name as the header spells it.

    If the labels are given separately, the label gets a name that no column has.
    """
    if roles.converted_at and roles.impressions:
        raise SettingError(
            "`columns.converted_at` needs a row for each impression, not `columns.impressions`"
        )
    if roles.converted_at and roles.label in (None, roles.converted_at) and roles.positive is not None:
        raise SettingError("`columns.positive` names a class of the label column; give `columns.label` too")
    if needs_label and roles.label is None and not roles.converted_at:
        raise SettingError(f"name the label column with `columns.label`; the columns are {header.listed()}")
    if roles.impressions and (roles.weight or roles.positive is not None):
        raise SettingError("`columns.impressions` does not go with `columns.weight` or `columns.positive`")
    named = {}
    if not needs_label:
        named["label"] = roles.label or "label"
        while not roles.label and header.find(named["label"]) is not None:
            named["label"] += "_"
    for role in ("label", "weight", "impressions", "position", "slate", "time", "converted_at", "propensity"):
        given = getattr(roles, role)
        if role in named or given is None:
            continue
        name = header.names[header.position(given, role=f"{role} column")]
        for other_role, other_name in named.items():
            if other_name == name and (other_role, role) != ("label", "converted_at"):
                raise SettingError(
                    f"column {name!r} is given to both `columns.{other_role}` and `columns.{role}`"
                )
        named[role] = name
    return named if "label" in named else {"label": named["converted_at"], **named}


def declared_group(header: Header, roles: Roles, label: str) -> str | None:
    """Return the group column that the user named, if any, as the header spells it."""
    group = header.names[header.position(roles.group, role="group column")] if roles.group else None
    if group == label:
        raise SettingError(f"column {label!r} is given to both `columns.label` and `columns.group`")
    return group


def declared_kinds(header: Header, roles: Roles, reserved: dict[str, str]) -> dict[str, Kind]:
    """Return the kinds that the user declared. `reserved` maps the columns that have a role to its option."""
    options: list[tuple[str, Kind, Sequence[str]]] = [
        ("`columns.ignore`", "ignore", roles.ignore),
        ("`columns.categorical`", "category", roles.categorical),
        ("`columns.numeric`", "number", roles.numeric),
        ("`columns.monotone`", "number", list(monotone_signs(header, roles))),
        ("`columns.lists`", "list", roles.lists),
        ("`columns.text`", "text", roles.text),
        ("`columns.vectors`", "vector", roles.vectors),
    ]
    kinds: dict[str, Kind] = {}
    option_of = dict(reserved)
    for option, kind, names in options:
        for name in names:
            if name not in header.names:
                name = header.names[header.position(name, role=f"{option} column")]
            if option_of.setdefault(name, option) != option and kinds.get(name) != kind:
                raise SettingError(f"column {name!r} is given to both {option_of[name]} and {option}")
            kinds[name] = kind
    return kinds


def monotone_signs(header: Header, roles: Roles) -> dict[str, int]:
    """Return each monotone column's direction, as 1 or -1, by its name as the header spells it."""
    signs: dict[str, int] = {}
    for entry in roles.monotone:
        given, _, direction = entry.rpartition(":")
        sign = _SIGNS.get(direction.strip())
        if not (given and sign):
            raise SettingError(f"`columns.monotone` takes entries like 'price:-' or 'bid:+', not {entry!r}")
        name = header.names[header.position(given, role="`columns.monotone` column")]
        if signs.setdefault(name, sign) != sign:
            raise SettingError(f"`columns.monotone` gives {name!r} both directions")
    return signs

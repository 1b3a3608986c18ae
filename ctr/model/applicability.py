"""Which settings have an effect with a given set of members. Giving one that has none is an error."""

from collections.abc import Container, Iterator
from typing import Any

from ctr.errors import SettingError
from ctr.model.settings import GENERAL_NAMES, Settings
from ctr.model.spec import Overrides

_NEEDS_TREES = "it needs trees; add a tree member such as gbdt"


def check_applicable(settings: Settings, overrides: Overrides) -> None:
    """Raise `SettingError` if the user has given a setting that these members would ignore."""
    for name in sorted(overrides.given):
        table = name.partition(".")[0]
        if table not in GENERAL_NAMES and table not in settings.members:
            raise SettingError(f"{name} is set, but the members are {', '.join(settings.members)}")
        if table == "leaves" and not settings.uses_leaves:
            raise SettingError(f"{name} is set, but no learner takes leaves from a tree member")
    for name, reason in inapplicable(settings):
        # A model's own spec lists these at their defaults, and must train again. None of a thing is harmless.
        value = settings.value(name)
        if name in overrides.given and value and value != _default_of(settings, name):
            raise SettingError(f"{name} is set, but {reason}")
    if settings.columns.slate and (obstacle := obstacle_to_slates(settings)):
        raise SettingError(f"columns.slate is set, but {obstacle}")
    for name in ("as_of", "horizon"):
        if getattr(settings, name) is not None and not settings.columns.converted_at:
            raise SettingError(f"`{name}` needs the times of the conversions; see `columns.converted_at`")
    if settings.columns.impressions and settings.negative_rate < 1:
        raise SettingError(
            "`negative_rate` does not go with `columns.impressions`, which makes a log short anyway"
        )


def inapplicable(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the dotted name of each setting that has no effect with these members, and the reason."""
    if not any(settings.kind_of(name).tuning.takes_bags for name in settings.members):
        yield "bags", "it needs a member that averages bags, such as gbdt"
    if not settings.search:
        yield (
            "effort",
            "there is no search for it to steer; leave out either it, or `epochs` and search = false",
        )
    if not settings.online_members:
        yield "lock_free", "it needs an online member"
    if not settings.uses_matrix:
        for name in ("prior", "item_columns", "activity", "compared", "co_occurrence"):
            yield f"features.{name}", _NEEDS_TREES
    if reason := _incomplete_log(settings):
        yield "features.activity", reason
    if settings.negative_rate < 1:
        yield "features.co_occurrence", "with `negative_rate`, which ids meet would depend on the labels"
    if settings.columns.converted_at:
        yield "late_labels", "`columns.converted_at` allows for late labels exactly"
    if not settings.columns.slate:
        yield "features.compared", "it needs `columns.slate`"
    if not settings.uses_crosses:
        for name in ("features.crosses", "features.auto_crosses"):
            yield name, "no member takes crosses; add one such as gbdt or ftrl"
    for member in settings.members:
        kind = settings.kind_of(member)
        for key in kind.tuning.unused_settings:
            yield f"{member}.{key}", f"a {kind.defaults.kind} has no use for it"
        for key in () if settings.uses_matrix else kind.tuning.leaf_settings:
            yield f"{member}.{key}", _NEEDS_TREES


def without_inapplicable(settings: Settings, keep: Container[str]) -> Settings:
    """Return the settings with those that have no effect back at their defaults, except those in `keep`."""
    names = [name for name, _ in inapplicable(settings) if name not in keep]
    return settings.changed({name: _default_of(settings, name) for name in names})


def obstacle_to_slates(settings: Settings) -> str | None:
    """Return why a model with these `settings` cannot compare slates, or None if it can."""
    return _incomplete_log(settings) if settings.uses_matrix else _NEEDS_TREES


def _incomplete_log(settings: Settings) -> str | None:
    """Return why training will not see one row for each impression, or None if it will."""
    if settings.negative_rate < 1:
        return "it needs every impression, and `negative_rate` leaves some out"
    return "it needs a row for each impression, not their counts" if settings.columns.impressions else None


def _default_of(settings: Settings, name: str) -> Any:
    """Return the default of the setting of this dotted name. A member's defaults are those of its kind."""
    table, _, key = name.partition(".")
    return (
        Settings().value(name) if table in GENERAL_NAMES else getattr(settings.kind_of(table).defaults, key)
    )

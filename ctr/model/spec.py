"""The settings as users give them: which ones they gave, and reading and writing TOML."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from ctr._core.output import StrPath
from ctr.errors import SettingError
from ctr.members import MEMBERS
from ctr.model.settings import GENERAL_NAMES, Settings, flattened, nested


@dataclass(frozen=True)
class Overrides:
    """The dotted names of the settings that training must not change, whatever their values."""

    given: frozenset[str] = frozenset()
    """Those that the user has named. It is an error if one of them does not apply."""
    inherited: frozenset[str] = frozenset()
    """Those that come from a trained model's spec."""

    def __contains__(self, name: str) -> bool:
        return name in self.given or name in self.inherited

    def including(self, names: Iterable[str]) -> "Overrides":
        """Return a copy in which these settings are given too."""
        return replace(self, given=self.given.union(names))


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Spec:
    """The settings that you give. Training keeps those, and may tune all the others.

    Any setting or table can be read as an attribute, such as `spec.seed` or `spec.ftrl.alpha`. One that
    was not given has its default. Two specs are equal if they agree on every value, and on which settings
    were given. docs/reference.md lists the settings.

    Args:
        settings, overrides, origin: The state of another spec to start from; see the attributes.
        **given: Settings and tables, such as `bags=1` or `ftrl={"alpha": 0.1}`.

    Attributes:
        settings: A value for every setting.
        overrides: The names of the settings that were given.
        origin: The file that the spec was read from, if any.

    Raises:
        SettingError: If a setting is unknown, of the wrong type or out of range.

    >>> spec = Spec(bags=1).updated({"columns.label": "click", "ftrl": {"alpha": 0.1}})
    >>> spec.ftrl.alpha, "bags" in spec.overrides, "ftrl.l2" in spec.overrides
    (0.1, True, False)
    >>> Spec(members=["ffm", "wide"], wide={"kind": "ffm", "factors": 16}).wide.step
    0.2
    """

    settings: Settings
    overrides: Overrides
    origin: str | None

    def __init__(
        self,
        *,
        settings: Settings | None = None,
        overrides: Overrides | None = None,
        origin: str | None = None,
        **given: Any,
    ) -> None:
        start = settings or Settings()
        object.__setattr__(self, "settings", start.changed(given))
        object.__setattr__(self, "overrides", (overrides or Overrides()).including(_names(given, start)))
        object.__setattr__(self, "origin", origin)

    @staticmethod
    def read(path: StrPath) -> "Spec":
        """Read a spec from a file.

        Args:
            path: A TOML file, such as `ctr tune` writes or `to_toml` returns.

        Returns:
            A spec in which the file's settings are given.

        Raises:
            SettingError: If the file cannot be read, or a setting in it is wrong.
        """
        try:
            return Spec(origin=str(path)).updated(tomllib.loads(Path(path).read_text("utf-8-sig")))
        except OSError as error:
            raise SettingError(f"{path}: {error.strerror}") from error
        except ValueError as error:
            raise SettingError(f"{path}: {error}") from error

    @staticmethod
    def of(spec: "Spec | Mapping[str, Any] | None") -> "Spec":
        """Return `spec` as a `Spec`, whether it is one already, a mapping of settings or `None`."""
        return spec if isinstance(spec, Spec) else Spec().updated(spec or {})

    @staticmethod
    def of_model(settings: Settings) -> "Spec":
        """Return the spec of a model that has these `settings`. Training from it tunes none of them."""
        return Spec(
            settings=settings, overrides=Overrides(inherited=frozenset(flattened(settings.to_dict())))
        )

    def updated(self, settings: Mapping[str, Any]) -> "Spec":
        """Give further settings.

        Args:
            settings: Nested tables, or values by their dotted names.

        Returns:
            A copy with these settings.

        Raises:
            SettingError: If a setting is unknown, of the wrong type or out of range.
        """
        overrides = self.overrides.including(_names(settings, self.settings))
        return Spec(settings=self.settings.changed(settings), overrides=overrides, origin=self.origin)

    def with_epochs(self, epochs: int) -> "Spec":
        """Fix the number of passes, and turn the search off.

        Args:
            epochs: The passes that every online member makes.

        Returns:
            A copy with those settings.

        Raises:
            SettingError: If no member learns online.
        """
        learners = self.settings.online_members
        if not learners:
            raise SettingError(
                "`epochs` applies to online members, and there is none; set the number of trees"
            )
        return self.updated({"search": False} | {f"{name}.epochs": epochs for name in learners})

    def to_dict(self, only_given: bool = False) -> dict[str, Any]:
        """Return the settings that apply to the members, as plain tables.

        Args:
            only_given: Leave out the settings that training may tune.
        """
        values = flattened(self.settings.to_dict())
        return nested({name: values[name] for name in values if name in self.overrides or not only_given})

    def to_toml(self, only_given: bool = False) -> str:
        """Return the settings that apply to the members, as the text of a TOML file.

        Args:
            only_given: Leave out the settings that training may tune.
        """
        return tomli_w.dumps(self.to_dict(only_given))

    def __getattr__(self, name: str) -> Any:
        # While a spec is copied or unpickled, it has no fields yet.
        settings = vars(self).get("settings")
        if settings and (name in GENERAL_NAMES or name in settings.member_tables or name in MEMBERS):
            return settings.value(name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.to_dict(only_given=True).items())
        return f"Spec({given})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> frozenset[tuple[str, Any, bool]]:
        values = flattened(self.settings.to_dict())
        return frozenset((name, value, name in self.overrides) for name, value in values.items())


def _names(given: Mapping[str, Any], start: Settings) -> list[str]:
    """Return the dotted names of these settings.

    A whole table object, such as `FeatureSettings(bins=8)`, cannot say which of its fields were named. It
    gives those in which it differs from `start`.
    """
    objects = {table for table in GENERAL_NAMES if is_dataclass(given.get(table))}
    return [
        name
        for name, value in flattened(given).items()
        if name.partition(".")[0] not in objects or value != start.value(name)
    ]

"""Look-up of classes by name, including those that installed plug-ins add."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from ctr.errors import SettingError, suggest

Entry = TypeVar("Entry")
_ENTRY_POINTS = "ctr.plugins"


class Registry(Generic[Entry]):
    """A mapping from names to classes. `noun` is what error messages call an entry, such as "member".

    Installed plug-ins are imported only when a name is unknown, so they cost other runs nothing.
    """

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._entries: dict[str, Entry] = {}

    def add(self, name: str, entry: Entry) -> None:
        """Register `entry` under `name`, or raise a `SettingError` if a different entry has that name."""
        if self._entries.setdefault(name, entry) is not entry:
            raise SettingError(f"there is already a {self._noun} named {name!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        if name not in self._entries:
            from importlib.metadata import entry_points

            for plugin in entry_points(group=_ENTRY_POINTS):
                plugin.load()
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise SettingError(
                f"there is no {self._noun} named {name!r}, built in or in an installed plug-in; "
                + suggest(name, self)
            )
        return self._entries[name]

"""Errors that a user can act on. The command line prints them and exits 2.

A message names a setting by its Python name in backticks, alone or with a value: `memory`, `columns.ignore`,
`guard=False`. The command line turns that into its flag. Users' own text goes in quotes, as `repr` writes it.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class CTRError(ValueError):
    """A mistake in the data, the settings or the environment."""


class DataError(CTRError):
    """Input that cannot be read or learned from."""


class DamagedFileError(DataError):
    """A file that cannot be unpacked or decoded to its end."""


class SettingError(CTRError):
    """A setting that is unknown, out of range or inapplicable."""


class ScoringOnlyError(CTRError):
    """A model that has no optimiser state was asked to learn."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "this model is compact, or was loaded only to score, so it lacks the state that learning needs; "
            "use the full model"
        )


class ModelFileError(CTRError):
    """A model file that is damaged, foreign or too new."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or the first few."""
    names = {candidate.casefold(): candidate for candidate in known}
    if close := get_close_matches(name.casefold(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    shown = [repr(candidate[:40]) for candidate in list(names.values())[:12]]
    return "there are " + ", ".join(shown) + (", ..." if len(names) > len(shown) else "")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CTRError(
            f"this needs the '{extra}' extra ({error}). "
            f'In your copy of ctr-stack, run: pip install ".[{extra}]"'
        ) from error

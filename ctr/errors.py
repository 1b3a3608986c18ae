"""Errors that a user can act on. The command line prints them and exits with status 2.

The status is 4 if the cause is a fault of the machine, such as a full disk.

A message names a setting by its Python name in backticks, alone or with a value: `memory`, `columns.ignore`,
`guard=False`. The command line turns that name into its flag. Text that came from the user goes in quotes,
as `repr` writes it.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class CTRError(ValueError):
    """A mistake in the data, the settings or the environment, which the user can fix.

    This is the base class of the library's errors, and is itself a `ValueError`. It is raised directly for
    problems such as an output that cannot be written or an optional dependency that is not installed.
    """


class DataError(CTRError):
    """Input that cannot be read or learned from.

    Where they are known, the message names the file, line and value at fault.
    """


class DamagedFileError(DataError):
    """An input file that cannot be decompressed or decoded to its end."""


class SettingError(CTRError):
    """A setting that is unknown, of the wrong type, out of range or inapplicable."""


class ScoringOnlyError(CTRError):
    """Raised when a model that has no optimiser state is asked to learn."""

    def __init__(self, *_: object) -> None:  # unpickling passes the message back in
        super().__init__(
            "this model is compact, or was loaded only to score, so it lacks the state that learning needs; "
            "use the full model"
        )


class ModelFileError(CTRError):
    """A model file that is damaged, is not a model, or has a newer format than this release can read."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint to end a message about an unknown name: the closest known name, or the first few."""
    names = {candidate.casefold(): candidate for candidate in known}
    closest = get_close_matches(name.casefold(), names, n=1)
    if closest:
        return f"did you mean {names[closest[0]]!r}?"
    shown = [repr(candidate[:40]) for candidate in list(names.values())[:12]]
    return "there are " + ", ".join(shown) + (", ..." if len(names) > len(shown) else "")


def require(module: str, extra: str) -> ModuleType:
    """Import and return an optional dependency, or raise a `CTRError` that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CTRError(
            f"this needs the '{extra}' extra ({error}). "
            f'In your copy of ctr-stack, run: pip install ".[{extra}]"'
        ) from error

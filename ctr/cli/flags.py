"""Turns the settings that the library's messages name into the running command's flags.

The library writes a setting's Python name in backticks, alone or with a value: `memory`, `columns.lists`,
`guard=False`, `history='frozen'`.
"""

import ast
import re
import shlex
from collections.abc import Iterable
from typing import Any

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Quotes hold users' text, and so does a path. An apostrophe after a word opens no quote.
_USERS_TEXT = rf"(?<![\w`])(?:{_QUOTED})(?!\w)"
_SETTING = rf"(?<![\w/])`(?P<name>[a-z_][\w.]*)(?: ?= ?(?P<value>(?:{_QUOTED}|[^`'\"])+))?`(?![\w/]|\.\w)"
# The fields of these tables have flags of their own. Others do not: `ftrl.epochs` is not --epochs.
_TABLES_WITH_FLAGS = re.compile(r"^(?:columns|reading)\.")


class Flags:
    """The flags of one command. `parameters` are its parsed options, and `typed` the user's arguments."""

    def __init__(self, parameters: Iterable[Any] = (), typed: Iterable[str] = ()) -> None:
        options = [each for each in parameters if each.param_type_name == "option"]
        # By the parameter's name (`lists` for --list), and by the flag's own (`cluster` for --cluster).
        self._options = {option.name: option for option in options}
        self._options |= {_longest(option.opts)[2:].replace("-", "_"): option for option in options}
        verbatim = [re.escape(argument) for argument in typed if "`" in argument]
        self._pattern = re.compile("|".join([_USERS_TEXT, *verbatim, _SETTING]))

    def __contains__(self, name: str) -> bool:
        return name in self._options

    def translate(self, message: str) -> str:
        """The message with each setting as its flag, or without backticks if the command has none for it."""
        return self._pattern.sub(self._spell, message) if "`" in message else message

    def _spell(self, found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        if name is None:
            return found[0]
        option = self._options.get(_TABLES_WITH_FLAGS.sub("", name))
        if option is None:
            if "set" in self and value in ("True", "False"):
                return f"{name}={value.lower()}"  # as --set reads it
            return found[0][1:-1]
        flag = _longest(option.opts)
        if value is None:
            return flag
        if not option.is_flag:
            return f"{flag} {_as_argument(value)}"
        if value.lower() != "false":
            return flag
        return _longest(option.secondary_opts) if option.secondary_opts else f"no {flag}"


def _longest(spellings: Iterable[str]) -> str:
    return max(spellings, key=len)


def _as_argument(value: str) -> str:
    """A Python literal as one would type it in a shell. Anything else stays as it is."""
    try:
        literal = ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return value
    items = literal if isinstance(literal, list | tuple) else [literal]
    typed = ",".join(map(str, items))
    return shlex.quote(typed) if typed.isprintable() else repr(typed)


# One command runs in a process, and any of its threads may log.
_running = Flags()


def use_flags(flags: Flags) -> None:
    """Make these the flags of the running command."""
    global _running
    _running = flags


def running_flags() -> Flags:
    return _running


def with_flags(message: str) -> str:
    """A message of the library, in the words of the running command."""
    return _running.translate(message)

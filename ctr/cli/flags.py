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
# Quoted text in a message is the user's, and is left alone. An apostrophe after a word opens no quote.
_USERS_TEXT = rf"(?<![\w`])(?:{_QUOTED})(?!\w)"
# `name` or `name=value`. Backticks that touch a word, a slash or a file suffix are part of a path.
_SETTING = rf"(?<![\w/])`(?P<name>[a-z_][\w.]*)(?: ?= ?(?P<value>(?:{_QUOTED}|[^`'\"])+))?`(?![\w/]|\.\w)"
# The settings in these tables have flags of their own. Those in others do not: `ftrl.epochs` is not --epochs.
_TABLES_WITH_FLAGS = re.compile(r"^(?:columns|reading)\.")


class Flags:
    """The flags of one command, for rewriting messages.

    `parameters` are the command's click parameters. `typed` are the arguments that the user gave, which are
    left alone wherever a message repeats them.
    """

    def __init__(self, parameters: Iterable[Any] = (), typed: Iterable[str] = ()) -> None:
        options = [parameter for parameter in parameters if parameter.param_type_name == "option"]
        # An option is found by its parameter's name (`lists` for --list) or its flag (`cluster`, --cluster).
        self._options = {option.name: option for option in options}
        self._options |= {_longest(option.opts)[2:].replace("-", "_"): option for option in options}
        verbatim = [re.escape(argument) for argument in typed if "`" in argument]
        self._pattern = re.compile("|".join([_USERS_TEXT, *verbatim, _SETTING]))

    def __contains__(self, name: str) -> bool:
        return name in self._options

    def translate(self, message: str) -> str:
        """Replace each setting in a message with its flag. One that has no flag loses its backticks."""
        return self._pattern.sub(self._spell, message) if "`" in message else message

    def _spell(self, match: re.Match[str]) -> str:
        """Return the replacement for one match of the pattern."""
        name, value = match["name"], match["value"]
        if name is None:  # the user's own text
            return match[0]
        option = self._options.get(_TABLES_WITH_FLAGS.sub("", name))
        if option is None:
            if "set" in self and value in ("True", "False"):
                return f"{name}={value.lower()}"  # as --set reads it
            return match[0][1:-1]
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
    """Return a Python literal as one would type it in a shell. Any other text is returned as it is."""
    try:
        literal = ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return value
    items = literal if isinstance(literal, list | tuple) else [literal]
    typed = ",".join(map(str, items))
    return shlex.quote(typed) if typed.isprintable() else repr(typed)


# A global, because a process runs one command and any of its threads may log.
_running = Flags()


def use_flags(flags: Flags) -> None:
    """Make these the flags of the running command."""
    global _running
    _running = flags


def running_flags() -> Flags:
    """Return the flags of the running command."""
    return _running


def with_flags(message: str) -> str:
    """Return a library message with its settings spelt as the running command's flags."""
    return _running.translate(message)

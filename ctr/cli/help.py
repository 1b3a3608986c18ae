"""The layout of `--help`: commands and options in sections by task, and each command's examples.

A command's docstring has a summary that fits beside its name in 80 columns, any further paragraphs, and then
a line "Examples:" above its examples. docs/reference.md is made from the same text.
"""

import textwrap
from enum import StrEnum
from typing import Any

from typer import Option
from typer.core import TyperCommand, TyperGroup


class Section(StrEnum):
    """The headings under which options are listed, in order."""

    MAIN = "Main options"
    COMPARING = "Comparing models"
    SLICES = "Slices, requests and time"
    POLICY = "What a model would earn"
    SCORES = "Another tool's scores"
    LEARNING = "Members and settings"
    ROLES = "Columns with a role"
    TYPES = "Correcting the inferred columns"
    VALIDATION = "Validation"
    JOINING = "Joining clicks to impressions"
    CONVERSIONS = "Conversions that come late"
    STARTING = "Starting and restarting"
    GUARD = "The guard"
    DRIFT = "Keeping up with drift"
    MONITORING = "Monitoring"
    RESOURCES = "Cores, memory and clusters"
    READING = "Reading files (detected unless you say)"


def option(usage: str, section: Section, help: str, **limits: Any) -> Any:
    """Declare an option. `usage` has its flags and then its value's name, if any, as "-o --output FILE"."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    return Option(*flags, metavar=metavar, help=help, rich_help_panel=section, **limits)


class CommandHelp(TyperCommand):
    """A command whose help has examples, and options in sections."""

    @property
    def description(self) -> str:
        """The docstring, up to the examples."""
        return (self.help or "").partition("Examples:")[0].strip()

    @property
    def examples(self) -> str:
        """The examples, as lines of shell commands."""
        return textwrap.dedent((self.help or "").partition("Examples:")[2]).strip()

    @property
    def usage(self) -> list[str]:
        """What follows the command's name: its arguments, and the options that it requires."""
        arguments = [_argument_name(each) for each in self._parameters("argument")]
        required = [f"{each.opts[0]} {each.metavar}" for each in self._parameters("option") if each.required]
        return [*arguments, *required, "[OPTIONS]"]

    @property
    def sections(self) -> dict[str, list[tuple[str, str]]]:
        """Each heading's arguments or options, as pairs of a spelling and its meaning."""
        sections = {"Arguments": [(each.metavar, each.help or "") for each in self._parameters("argument")]}
        for section in Section:
            options = [each for each in self._parameters("option") if each.rich_help_panel == section]
            sections[section] = [(_spelling(each), _meaning(each)) for each in options]
        return {heading: entries for heading, entries in sections.items() if entries}

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return self.usage

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(self.description)
        with formatter.section("Examples"):
            formatter.write(textwrap.indent(self.examples, "  ") + "\n")
        _write_sections(formatter, self.sections)

    def _parameters(self, kind: str) -> list[Any]:
        return [parameter for parameter in self.params if parameter.param_type_name == kind]


class OverviewHelp(TyperGroup):
    """The `ctr` command, whose help lists the other commands by task."""

    @property
    def tasks(self) -> dict[str, list[Any]]:
        """The commands for each task."""
        tasks: dict[str, list[Any]] = {}
        command: Any
        for command in self.commands.values():
            tasks.setdefault(command.rich_help_panel, []).append(command)
        return tasks

    def format_options(self, ctx: Any, formatter: Any) -> None:
        summaries = {
            task: [(command.name, command.description.splitlines()[0]) for command in commands]
            for task, commands in self.tasks.items()
        }
        options = [("--version", "Show the version."), ("--help", "Show this, or a command's options.")]
        _write_sections(formatter, summaries | {"Options": options})


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    """Write the sections, with the meanings of all of them starting in one column."""
    width = max((len(term) for entries in sections.values() for term, _ in entries), default=0)
    for heading, entries in sections.items():
        with formatter.section(heading):
            formatter.write_dl([(term.ljust(width), meaning) for term, meaning in entries], col_max=width)


def _argument_name(argument: Any) -> str:
    return argument.metavar if argument.required else f"[{argument.metavar}]"


def _spelling(option: Any) -> str:
    """Return an option as it is typed. Of a switch that is on by default, that is the flag to turn it off."""
    flags = ", ".join(option.secondary_opts or option.opts)
    return flags if option.is_flag else f"{flags} {option.metavar}"


def _meaning(option: Any) -> str:
    if option.is_flag or option.default is None:
        return option.help
    return f"{option.help} Default: {option.default}."

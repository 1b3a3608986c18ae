"""What `--help` shows in a terminal of 80 columns."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from ctr.cli import app

COMMANDS = typer.main.get_command(app).commands


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], prog_name="ctr", terminal_width=78)
    assert result.exit_code == 0
    assert max(map(len, result.output.splitlines())) <= 80
    return result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_the_overview_has_the_whole_summary_on_one_line(name):
    summary = COMMANDS[name].help.splitlines()[0]
    assert re.search(rf"^  {name} +{re.escape(summary)}$", help_of(), re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_listed_with_no_python_in_it(name):
    shown = help_of(name)
    assert not re.search(r"[<{]|None|\.\.\.\S*\.\.\.", shown)
    for option in COMMANDS[name].params:
        if option.param_type_name == "option":
            assert re.search(rf"^  (-o, )?{(option.secondary_opts or option.opts)[-1]} ", shown, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_parse(name):
    command = COMMANDS[name]
    examples = command.examples.replace("\\\n", "").splitlines()
    assert examples
    for example in examples:
        _, _, arguments = example.partition(f"ctr {name}")
        assert f"ctr {name}" in example
        command.make_context(name, shlex.split(arguments))  # raises for an unknown or absent option

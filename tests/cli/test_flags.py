"""The library names settings, and the command line turns them into the running command's flags."""

import ast
import importlib
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import ctr
from ctr.cli import app, console, flags
from ctr.cli.flags import Flags
from ctr.streaming import Report

PACKAGE = Path(ctr.__file__).parent
COMMANDS = get_command(app).commands


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("train", "lower `memory` or `negative_rate`.", "lower --memory or --negative-rate."),
        ("train", "`columns.lists`, `columns.label`", "--list, --label"),
        ("train", "(`reading.skip_bad_rows` skips)", "(--skip-bad-rows skips)"),
        ("train", "use `cluster='local'`", "use --cluster local"),
        ("train", "`columns.ignore=['paid', 'time on page']`", "--ignore 'paid,time on page'"),
        ("train", '`columns.ignore=["it\'s `memory`"]`', "--ignore 'it'\"'\"'s `memory`'"),
        ("train", "`columns.ignore=['\\x1b']`", "--ignore '\\x1b'"),
        ("train", "`epochs`, not `ftrl.epochs`", "--epochs, not ftrl.epochs"),
        ("tune", "`study` or `search=False`", "--study or search=false"),
        ("predict", "`columns.ignore` or `reading.date_order`", "columns.ignore or --date-order"),
        ("stream", "`guard=False`, `guard`", "--no-guard, --guard"),
        ("stream", "`new_source=True` or `accept_rate=0.25`", "--new-source or --accept-rate 0.25"),
        ("export", "`leaves=False` or `history=frozen`", "--no-leaves or --history frozen"),
        ("serve", "`leaves=False`", "leaves=False"),
    ],
)
def test_a_setting_becomes_the_commands_own_flag(command, message, expected):
    assert Flags(COMMANDS[command].params).translate(message) == expected


@pytest.mark.parametrize("text", ["`memory`", "a `memory` b", "it's `memory`", "'\" `memory`", "\\", "`"])
def test_users_quoted_text_stays(text):
    message = f"the model's column {text!r} and the members' {text!r} need `memory`, as {text!r} does"
    expected = message.replace("need `memory`", "need --memory")
    assert Flags(COMMANDS["train"].params).translate(message) == expected


@pytest.mark.parametrize("path", ["logs/`memory`/a.csv", "`memory`.csv", "my `memory` log.csv"])
def test_a_path_stays(path):
    translate = Flags(COMMANDS["train"].params, ["train", "my `memory` log.csv"]).translate
    assert translate(f"{path}: raise `memory`") == f"{path}: raise --memory"


def test_warnings_are_translated(monkeypatch, capsys):
    log = logging.getLogger("ctr")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(flags, "_running", Flags(COMMANDS["stream"].params))
    with console.reporting():
        log.warning("raise `max_pending`")
    assert capsys.readouterr().err == "warning: raise --max-pending\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_streams_reports_are_translated(monkeypatch, capsys, options):
    monkeypatch.setattr(flags, "_running", Flags())
    monkeypatch.setattr(importlib.import_module("ctr.cli.stream"), "_stop_on_signals", lambda: None)
    monkeypatch.setattr(
        "ctr.streaming.stream",
        lambda *_, **__: Report("summary", "give `accept_rate=0.3`", {"holding": None}),
    )
    app(["stream", "model.ctr", "-", "--state", "state", *options], standalone_mode=False)
    assert "give --accept-rate 0.3" in capsys.readouterr().out


def test_errors_are_translated(tmp_path):
    arguments = ["stream", "model.ctr", "-", "--state", "state", "--no-guard", "--accept-rate", "0.1"]
    done = subprocess.run(
        [sys.executable, "-m", "ctr", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == (
        "error: --accept, --accept-rate and --accept-column need the guard, which --no-guard turns off\n"
    )


def test_no_string_of_the_library_holds_a_flag():
    ours = {
        flag
        for command in COMMANDS.values()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {flag}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "cli")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for flag in re.findall(r"--[a-z][a-z-]*", node.value)
        if flag in ours
    ]
    assert not found, "\n".join(found)

"""The tables that commands print."""

import pytest

from ctr.cli.console import print_table


def test_numbers_align_right_and_text_left(capsys):
    print_table("Title", ("name", "rows", "loss"), [("a", 1200, 0.5), ("日本語", None, 10.25)], 2)
    assert capsys.readouterr().out.splitlines() == [
        "Title",
        "  name     rows   loss",
        "  a       1,200   0.50",
        "  日本語      -  10.25",
    ]


@pytest.mark.parametrize("terminal", [{}, {"TERM": "dumb", "FORCE_COLOR": "1"}])
def test_users_text_is_neither_cut_nor_markup(capsys, monkeypatch, terminal):
    for name, value in {"COLUMNS": "20", **terminal}.items():
        monkeypatch.setenv(name, value)
    text = "[red]a[/b] :smile: " * 30 + "end"
    print_table("[bold]", (text,), [(text,), ("\x1b[2J",)])
    assert capsys.readouterr().out.splitlines() == ["[bold]", f"  {text}", f"  {text}", "  '\\x1b[2J'"]

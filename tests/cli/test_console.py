"""The tables that commands print."""

import pytest

from ctr.cli.console import print_scores, print_table
from ctr.model.summary import Score, Summary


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


@pytest.mark.parametrize("grouped_auc", [None, 0.7])
def test_the_closing_table_fits_a_terminal_of_80_columns(capsys, monkeypatch, grouped_auc):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    stack = Score("stack", 0.43878, 0.89188, 0.72471, 1.01248, None, (0.42867, 0.44912), grouped_auc)
    print_scores(Summary(40_000, 7909, 12_000, (stack,), validation="the latest 2 stretches of time"))
    *_, last = lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert last.split()[:4] == ["stack", "0.43878", "0.89188", "0.72471"]
    assert ("0.42867 to 0.44912" in last) == (grouped_auc is None)

import io
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from rich.console import Console

from ctr.errors import CTRError
from ctr.evaluation import Shift, evaluate, render_html, render_terminal, write_report

MARKUP = "<u>$a_$</u> [bold] & 电视"
SECTIONS = ["verdict", "metrics", "curves", "time", "slices", "members", "importance", "shift"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def ids(self, tag=None):
        return [found["id"] for name, found in self.tags if "id" in found and tag in (None, name)]


@pytest.fixture(scope="module")
def result(log):
    return evaluate(
        "click",
        "good",
        data=log,
        against="stale",
        against_name=MARKUP,
        group="user",
        by={MARKUP: log.device.replace({"phone": MARKUP, "tv": "\x1b[2J"})},
        time="time",
        members={MARKUP: ("stale", 1.0)},
        importance={"site": 0.3, MARKUP: 0.7},
        shift=[Shift("price", missing=0.01, training_missing=0.01), Shift(MARKUP, 0.3, 0, 0.02, 0)],
    )


@pytest.fixture(scope="module")
def report(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(result, path, source=MARKUP)
    return path


def test_the_page_stands_alone_and_names_stay_text(report):
    page = Page(report.read_text("utf-8"))
    assert page.ids("section") == SECTIONS
    assert len(page.ids()) == len(set(page.ids()))
    assert not {"u", "script", "link", "img"} & {tag for tag, _ in page.tags}
    links = [v for _, found in page.tags for k, v in found.items() if k.endswith(("href", "src"))]
    assert {link.removeprefix("#") for link in links} <= set(page.ids())
    assert f"good is better than {MARKUP}" in page.texts
    assert f"Unseen or missing values differ from training in column {MARKUP}." in page.texts


def test_chromium_shows_every_section_and_chart(report, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, f"--user-data-dir={tmp_path}", "--dump-dom", report.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    page = Page(shown.stdout)
    assert page.ids("section") == SECTIONS
    assert [tag for tag, _ in page.tags].count("svg") == 7
    assert MARKUP in Page(shown.stdout[shown.stdout.rindex("<svg") :].split("</svg>")[0]).texts
    assert "CONSOLE" not in shown.stderr  # a blocked request or a broken SVG is logged there


@pytest.mark.parametrize(
    ("label", "score", "title"),
    [
        ([0], [0.5], "Too little data for a verdict"),
        ([0, 1] * 30, [0.5] * 60, "model shows no gain over always predicting the average"),
        ([0, 1] * 30, [0, 1] * 30, "model is better than always predicting the average"),
        ([0, 1] * 30, [0] * 60, "model is worse than always predicting the average"),
    ],
)
def test_odd_scores_still_get_a_page(label, score, title):
    assert title in Page(render_html(evaluate(label, score, time=np.zeros(len(label))))).texts


def test_a_missing_extra_is_named(result, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(CTRError, match="'report' extra"):
        write_report(result, tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("width", [10, 40, 80])
def test_a_narrow_terminal_cuts_no_cell(result, width):
    def figures(width):
        console = Console(file=io.StringIO(), width=width)
        console.print(render_terminal(result), crop=False)
        return re.findall(r"\d\.\d{3,}", console.file.getvalue())

    assert figures(width) == figures(500)


def test_terminal_text(result):
    console = Console(file=io.StringIO(), width=120)
    console.print(render_terminal(result))
    text = console.file.getvalue()
    assert text.startswith(f"good is better than {MARKUP}\n")
    assert f"{result.auc:.4f}" in text
    assert "too few" in text
    assert "\x1b" not in text

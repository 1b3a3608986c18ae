"""Builds the HTML with which objects draw themselves in a notebook. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

# A notebook would typeset the text between two dollar signs as mathematics.
_NOT_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


def html_summary(
    title: str, sentences: Iterable[str], header: Sequence[str], rows: Sequence[Sequence[str]]
) -> str:
    """Return a bold title, a line for each sentence, and a table if it has rows."""
    lines = "<br>".join([f"<b>{escape(title)}</b>", *map(escape, sentences)])
    body = "".join(_table_row("td", row) for row in rows)
    table = f"<table><thead>{_table_row('th', header)}</thead><tbody>{body}</tbody></table>" if rows else ""
    return f'<div class="{_NOT_MATHEMATICS}"><p>{lines}</p>{table}</div>'


def _table_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

"""Puts a schema, and the decisions behind it, into words."""

import logging
import textwrap
from collections.abc import Iterable, Iterator
from typing import get_args

from ctr.schema import Column, Decision, Kind, Schema

_MOST_LISTED = 40
_WIDTH = 100
_TITLE_WIDTH = 10


def describe(schema: Schema) -> str:
    """Summarise a schema for people to read, as training prints it.

    Args:
        schema: The schema to describe.

    Returns:
        Text with entries for each role and each kind of column that the schema has. An entry lists at most
        40 columns. If it was inferred, the evidence and the overriding option follow in brackets.
    """
    label = f"{schema.label} = {schema.positive}" if schema.positive else schema.label
    if schema.converted_at == schema.label:
        label = f"whether {schema.converted_at} has a time"
    elif schema.converted_at:
        label += f", dated by {schema.converted_at}"
    with_roles = (schema.position, schema.slate, schema.converted_at, schema.propensity)
    columns = {each.name: each for each in schema.columns if each.name not in with_roles}
    facts = [("label", label), ("out of", schema.impressions), ("weight", schema.weight)]
    facts += [(kind, name) for kind in get_args(Kind) for name in schema.names(kind) if name in columns]
    facts += [("derived", name) for name in schema.derived_names]
    facts += [("position", schema.position), ("slate", schema.slate), ("propensity", schema.propensity)]
    facts += [("order by", schema.time), ("group by", schema.group)]
    decided = {(decision.subject, decision.value): decision for decision in schema.decisions}
    entries = [decided.pop((subject, value), Decision(subject, value)) for subject, value in facts if value]
    return _listed([*entries, *decided.values()], columns)


def report(decisions: Iterable[Decision]) -> None:
    """Log some `decisions` that were made after the schema was described."""
    logging.getLogger("ctr").info(_listed(decisions, {}), extra={"names_settings": True})


def _listed(decisions: Iterable[Decision], columns: dict[str, Column]) -> str:
    """List decisions in order, with one entry for those that differ only in their values."""
    entries: dict[tuple[str, str, str], list[str]] = {}
    for decision in decisions:
        column = columns.get(decision.value)
        value = _with_spelling(column) if column and column.kind == decision.subject else decision.value
        entries.setdefault((decision.subject, decision.evidence, decision.override), []).append(value)
    return "\n".join(line for entry, values in entries.items() for line in _lines(*entry, values))


def _lines(subject: str, evidence: str, override: str, values: list[str]) -> Iterator[str]:
    listed = ", ".join(values[:_MOST_LISTED])
    if len(values) > _MOST_LISTED:
        listed += f" and {len(values) - _MOST_LISTED:,} more"
    indent = " " * _TITLE_WIDTH
    yield from textwrap.wrap(
        listed, _WIDTH, initial_indent=f"{subject} ".ljust(_TITLE_WIDTH), subsequent_indent=indent
    )
    if evidence:
        yield from textwrap.wrap(
            f"({evidence}; see {override})",
            _WIDTH,
            initial_indent=indent + "  ",
            subsequent_indent=indent + "   ",
        )


def _with_spelling(column: Column) -> str:
    pieces = " and ".join(filter(None, ("words" * column.has_words, column.reduced_to, *column.parts)))
    if pieces:
        return f"{column.name} ({'only' if column.reduced_to else 'and'} its {pieces})"
    detail = str(column.size or column.spelling)
    return column.name if detail == "plain" else f"{column.name} ({detail})"

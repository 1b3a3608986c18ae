"""What a model takes, as an OpenAPI document and as a page."""

import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from ctr import __version__
from ctr.readers.limits import NESTING
from ctr.schema import Column, Schema
from ctr.serving.calls import MOST_BYTES, MOST_CONTEXT_ITEMS, MOST_ROWS, MOST_VALUES

_LIMITS = (
    f"at most {MOST_BYTES >> 20} MiB, {MOST_ROWS:,} rows or candidates, {MOST_VALUES:,} values, "
    f"{MOST_CONTEXT_ITEMS:,} items in a context and {NESTING} levels of nesting"
)
_ERRORS = {
    "400": "The body is not JSON.",
    "408": "The body stopped coming.",
    "413": f"The request is too large: it may have {_LIMITS}.",
    "415": "The body is compressed.",
    "422": "A value is bad or absent. The answer names the row, candidate or context, and the field.",
    "503": "Too many large requests are waiting. Try again.",
}


class _Field(NamedTuple):
    types: list[str]
    meaning: str
    example: Any


_FIELDS = {
    "category": _Field(["string", "number", "boolean"], "A category or id.", "a"),
    "integer": _Field(["number", "string"], "A whole number: an id or a quantity.", 1),
    "number": _Field(["number", "string"], "A number.", 1.5),
    "time": _Field(["string", "number"], "A time, as ISO 8601 or epoch seconds.", "2025-01-06T12:00:00Z"),
    "list": _Field(["array", "string"], "A list of categories.", ["a", "b"]),
    "text": _Field(["string"], "Words.", "red shoes"),
    "vector": _Field(["array", "string"], "A list of numbers.", [0.5]),
    "sparse": _Field(["object", "array"], "Features and their values.", {"1": 1, "7": 0.5}),
}
_SPELLINGS = {
    "amount": "12",
    "duration": "1:30:00",
    "time of day": "13:30",
    "version": "1.2.3",
    "interval": "(0, 10]",
    "date": "2025-01-06",
}


def _fields(schema: Schema) -> dict[str, _Field]:
    return {column.name: _field(column) for column in schema.columns if column.kind != "ignore"}


def _field(column: Column) -> _Field:
    field = _FIELDS[column.kind]
    if column.size:
        return field._replace(
            meaning=f"A list of {column.size} numbers.", example=field.example * column.size
        )
    if column.spelling in _SPELLINGS:
        return _Field(
            ["string", "number"],
            f"{column.spelling.capitalize()}, as in the log.",
            _SPELLINGS[column.spelling],
        )
    return field


def example_row(schema: Schema) -> dict[str, Any]:
    """A made-up row with every field that the model needs."""
    return {name: field.example for name, field in _fields(schema).items()}


def _examples(schema: Schema) -> dict[str, dict[str, Any]]:
    context = example_row(schema)
    rows, candidate = [context.copy()], dict([context.popitem()])
    return {"predict": {"rows": rows}, "rank": {"context": context, "candidates": [candidate]}}


def openapi(schema: Schema) -> dict[str, Any]:
    """Viewers render descriptions as Markdown, so column names appear only as the names of properties."""
    row = _object(
        {
            name: {"type": [*field.types, "null"], "description": field.meaning}
            for name, field in _fields(schema).items()
        }
    )
    some = {"type": "object", "properties": row["properties"]}
    answer = _object({"probabilities": {"type": "array", "items": {"type": "number"}}})
    error = _json(_object({"detail": {"type": "string"}}))

    def post(name: str, summary: str, request: dict[str, Any]) -> dict[str, Any]:
        operation = {
            "operationId": name,
            "summary": summary,
            "requestBody": {"required": True, **_json(_object(request), example=_examples(schema)[name])},
            "responses": {
                "200": {"description": "One probability each, in order.", **_json(answer)},
                **{status: {"description": text, **error} for status, text in _ERRORS.items()},
            },
        }
        return {"post": operation}

    def array(items: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": items, "maxItems": MOST_ROWS}

    reports = {"health": "Which model is being served.", "metrics": "Metrics in Prometheus' text format."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctr serve", "version": __version__},
        "paths": {
            "/predict": post("predict", "The click probability of each row", {"rows": array(row)}),
            "/rank": post(
                "rank",
                "The click probability of each candidate, which takes from the context the fields that it "
                "lacks",
                {"context": some, "candidates": array(some)},
            ),
            **{
                f"/{name}": {"get": {"operationId": name, "responses": {"200": {"description": text}}}}
                for name, text in reports.items()
            },
        },
    }


def page(schema: Schema) -> str:
    """The same for people, with a form to try it. It loads nothing from elsewhere, so it works offline."""
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    fields = [(name, ", ".join(field.types), field.meaning) for name, field in _fields(schema).items()]
    return template.substitute(
        fields=_table_rows(fields),
        errors=_table_rows(list(_ERRORS.items())),
        **{name: escape(json.dumps(body, ensure_ascii=False)) for name, body in _examples(schema).items()},
    )


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **more}}}


def _table_rows(rows: list[Any]) -> str:
    return "\n".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)

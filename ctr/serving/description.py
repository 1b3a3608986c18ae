"""Describes the requests that a model accepts, as an OpenAPI document and as an HTML page."""

import json
from collections.abc import Sequence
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
    "422": "A key is unknown, or a value is bad or absent. The answer names the place and the field.",
    "503": "Too many large requests are waiting. Try again.",
}
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_PROBABILITIES: dict[str, Any] = {"probabilities": _NUMBERS}
_CHOICE: dict[str, Any] = {
    "order": {"type": "array", "items": {"type": "integer"}, "description": "The chosen candidates, from 0."},
    "propensities": _NUMBERS | {"description": "The chance of each choice, given those before it."},
    "model_version": {"type": "string"},
}
_CHOICE_OPTIONS: dict[str, dict[str, Any]] = {
    "value": {"type": "string", "description": "The candidates' field that multiplies their probabilities."},
    "top": {"type": "integer", "minimum": 1, "description": "How many to choose. By default, all."},
    "explore": {
        "type": "object",
        "properties": {"epsilon": {"type": "number"}, "temperature": {"type": "number"}},
        "description": 'Either {"epsilon": 0.05} or {"temperature": 0.1}. By default, the best come first.',
    },
    "seed": {"type": ["integer", "string"], "description": "Repeats the draws. Use the request's own id."},
}


class _FieldDescription(NamedTuple):
    """The JSON types that a field of a row may have, its meaning in words, and an example value."""

    types: list[str]
    meaning: str
    example: Any


_FIELD_BY_KIND = {
    "category": _FieldDescription(["string", "number", "boolean"], "A category or id.", "a"),
    "integer": _FieldDescription(["number", "string"], "A whole number: an id or a quantity.", 1),
    "number": _FieldDescription(["number", "string"], "A number.", 1.5),
    "time": _FieldDescription(
        ["string", "number"], "A time, as ISO 8601 or epoch seconds.", "2025-01-06T12:00:00Z"
    ),
    "list": _FieldDescription(["array", "string"], "A list of categories.", ["a", "b"]),
    "text": _FieldDescription(["string"], "Words.", "red shoes"),
    "vector": _FieldDescription(["array", "string"], "A list of numbers.", [0.5]),
    "sparse": _FieldDescription(["object", "array"], "Features and their values.", {"1": 1, "7": 0.5}),
}
_SLATE_FIELD = _FieldDescription(
    ["string", "number"], "Rows that share it are compared. /rank needs none.", "a"
)
_EXAMPLE_BY_SPELLING = {
    "amount": "12",
    "duration": "1:30:00",
    "time of day": "13:30",
    "version": "1.2.3",
    "interval": "(0, 10]",
    "date": "2025-01-06",
}


def _describe_fields(schemas: Sequence[Schema]) -> dict[str, _FieldDescription]:
    fields = {schema.slate: _SLATE_FIELD for schema in schemas if schema.slate}
    for schema in schemas:
        fields |= {
            column.name: _describe_field(column) for column in schema.columns if column.kind != "ignore"
        }
    return fields


def _describe_field(column: Column) -> _FieldDescription:
    field = _FIELD_BY_KIND[column.kind]
    if column.size:  # a vector of a fixed length
        return field._replace(
            meaning=f"A list of {column.size} numbers.", example=field.example * column.size
        )
    if column.spelling in _EXAMPLE_BY_SPELLING:
        return _FieldDescription(
            ["string", "number"],
            f"{column.spelling.capitalize()}, as in the log.",
            _EXAMPLE_BY_SPELLING[column.spelling],
        )
    return field


def example_row(*schemas: Schema) -> dict[str, Any]:
    """Return a made-up row with every field that the models of these schemas need."""
    return {name: field.example for name, field in _describe_fields(schemas).items()}


def _example_bodies(schemas: Sequence[Schema]) -> dict[str, dict[str, Any]]:
    """Return an example body for each route. For "rank", the last field belongs to the candidate."""
    row = example_row(*schemas)
    context = row.copy()
    name, value = context.popitem()
    return {"predict": {"rows": [row]}, "rank": {"context": context, "candidates": [{name: value}]}}


def openapi(schemas: Sequence[Schema]) -> dict[str, Any]:
    """Return the OpenAPI document of a server whose models have these schemas.

    Viewers render descriptions as Markdown, so column names appear only as the names of properties.
    """
    row = _object_schema(
        {
            name: {"type": [*field.types, "null"], "description": field.meaning}
            for name, field in _describe_fields(schemas).items()
        }
    )
    partial_row = {"type": "object", "properties": row["properties"]}
    error = _json_content(_object_schema({"detail": {"type": "string"}}))

    def post(name: str, summary: str, request: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        body = _object_schema(request) | {"properties": request | options, "additionalProperties": False}
        answer = _object_schema(_PROBABILITIES | (_CHOICE if options else {}))
        operation = {
            "operationId": name,
            "summary": summary,
            "requestBody": {
                "required": True,
                **_json_content(body, example=_example_bodies(schemas)[name]),
            },
            "responses": {
                "200": {"description": "One probability each, in order.", **_json_content(answer)},
                **{status: {"description": text, **error} for status, text in _ERRORS.items()},
            },
        }
        return {"post": operation}

    def array(items: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": items, "maxItems": MOST_ROWS}

    get_routes = {"health": "Which model is being served.", "metrics": "Metrics in Prometheus' text format."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctr serve", "version": __version__},
        "paths": {
            "/predict": post("predict", "The click probability of each row", {"rows": array(row)}, {}),
            "/rank": post(
                "rank",
                "The click probability of each candidate, "
                "which takes from the context the fields that it lacks",
                {"context": partial_row, "candidates": array(partial_row)},
                _CHOICE_OPTIONS,
            ),
            **{
                f"/{name}": {"get": {"operationId": name, "responses": {"200": {"description": text}}}}
                for name, text in get_routes.items()
            },
        },
    }


def docs_page(schemas: Sequence[Schema]) -> str:
    """Return the HTML page that documents the routes, with forms to try them. It works offline."""
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    fields = [
        (name, ", ".join(field.types), field.meaning) for name, field in _describe_fields(schemas).items()
    ]
    return template.substitute(
        fields=_table_rows(fields),
        options=_table_rows([(name, option["description"]) for name, option in _CHOICE_OPTIONS.items()]),
        errors=_table_rows(list(_ERRORS.items())),
        **{
            name: escape(json.dumps(body, ensure_ascii=False))
            for name, body in _example_bodies(schemas).items()
        },
    )


def _object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON Schema of an object that must have all of these properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json_content(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Return the OpenAPI description of a JSON body."""
    return {"content": {"application/json": {"schema": schema, **more}}}


def _table_rows(rows: list[Any]) -> str:
    return "\n".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)

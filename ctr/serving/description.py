"""What a model takes, as an OpenAPI document and as a page."""

import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from ctr import __version__
from ctr.readers.limits import NESTING
from ctr.schema import Schema
from ctr.serving.scoring import MOST_BYTES, MOST_ROWS, MOST_VALUES

_LIMITS = (
    f"at most {MOST_BYTES >> 20} MiB, {MOST_ROWS:,} rows, {MOST_VALUES:,} values "
    f"and {NESTING} levels of nesting"
)
_ERRORS = {
    "400": "The body is not JSON.",
    "413": f"The request is too large: it may have {_LIMITS}.",
    "415": "The body is compressed.",
    "422": "A row is bad. The answer names the row and the field.",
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
    "sparse": _Field(["object", "array"], "Features and their values.", {"1": 1, "7": 0.5}),
}


def _fields(schema: Schema) -> dict[str, _Field]:
    return {column.name: _FIELDS[column.kind] for column in schema.columns if column.kind != "ignore"}


def example_row(schema: Schema) -> dict[str, Any]:
    """A made-up row with every field that the model needs."""
    return {name: field.example for name, field in _fields(schema).items()}


def openapi(schema: Schema) -> dict[str, Any]:
    """Viewers render descriptions as Markdown, so column names appear only as the names of properties."""
    row = _object(
        {
            name: {"type": [*field.types, "null"], "description": field.meaning}
            for name, field in _fields(schema).items()
        }
    )
    request = _object({"rows": {"type": "array", "items": row, "maxItems": MOST_ROWS}})
    answer = _object({"probabilities": {"type": "array", "items": {"type": "number"}}})
    error = _json(_object({"detail": {"type": "string"}}))
    predict = {
        "operationId": "predict",
        "summary": "The click probability of each row",
        "requestBody": {"required": True, **_json(request, example={"rows": [example_row(schema)]})},
        "responses": {
            "200": {"description": "One probability a row, in order.", **_json(answer)},
            **{status: {"description": text, **error} for status, text in _ERRORS.items()},
        },
    }
    reports = {"health": "Which model is being served.", "metrics": "Metrics in Prometheus' text format."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctr serve", "version": __version__},
        "paths": {
            "/predict": {"post": predict},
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
        example=escape(json.dumps({"rows": [example_row(schema)]}, ensure_ascii=False)),
    )


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **more}}}


def _table_rows(rows: list[Any]) -> str:
    return "\n".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)

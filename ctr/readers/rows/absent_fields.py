"""Names all the fields that a request lacks at once, and where each of them belongs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ctr.errors import DataError, suggest
from ctr.readers.parts import Header, column_names
from ctr.readers.rows.fields import find_field
from ctr.schema import Schema

_MOST_FAULTS = 5  # Records that lack the same fields count as one fault.
_MOST_NUMBERS = 3  # of the records that have one fault
_Needed = tuple[str, Schema | None]  # a field, and the schema that reads it; or None for the value


def refuse_absent_fields(
    records: Sequence[Any], context: Any, schemas: Sequence[Schema], value: str | None = None
) -> None:
    """Raise `DataError` if a request lacks any field. This is slow, so call it only once reading has failed.

    Args:
        records: The request's rows or, if it has a context, its candidates.
        context: The fields that the candidates share, or None for rows.
        schemas: The columns of each model that scores the request.
        value: The field of the candidates' values, if they need one.
    """
    if not (isinstance(context, Mapping | None) and all(isinstance(each, Mapping) for each in records)):
        return
    needed = [
        (name, schema)
        for schema in schemas
        for name in (schema.input_names if context is None else schema.feature_names)
    ]
    not_in_context = _absent(context or (), [*needed, (value, None)] if value else needed)
    lacking: dict[tuple[str, ...], list[int]] = {}  # for each set of absent fields, the records' numbers
    by_fields: dict[tuple[Any, ...], tuple[str, ...]] = {}
    for number, fields in enumerate(map(tuple, records), 1):
        if fields not in by_fields:
            by_fields[fields] = tuple(dict.fromkeys(name for name, _ in _absent(fields, not_in_context)))
        lacking.setdefault(by_fields[fields], []).append(number)

    unit = "row" if context is None else "candidate"
    faults = []
    everywhere = [name for name in next(iter(lacking), ()) if all(name in absent for absent in lacking)]
    if everywhere and context is not None:
        faults.append(f"neither the context nor any candidate has the {_fields(everywhere)}")
    for absent, numbers in lacking.items():
        if own := [name for name in absent if context is None or name not in everywhere]:
            faults.append(f"{_numbered(unit, numbers)}: there {'are' if own[1:] else 'is'} no {_fields(own)}")
    if faults:
        known = {name.casefold() for schema in schemas for name in (*schema.all_names, value or "")}
        sent = {str(field) for fields in (context or (), *by_fields) for field in fields}
        unknown = {field for field in sent if field.casefold() not in known}
        message = "; ".join(faults[:_MOST_FAULTS]) + "; and more" * (len(faults) > _MOST_FAULTS)
        raise DataError(message + _misspelling(max(lacking, key=len), unknown)) from None


def _absent(fields: Iterable[Any], needed: Sequence[_Needed]) -> list[_Needed]:
    """Return those of the `needed` fields that a record with these `fields` lacks."""
    header = Header(tuple(dict.fromkeys(column_names(list(fields)))))

    def is_present(name: str, schema: Schema | None) -> bool:
        if header.find(name, schema.all_names if schema else ()) is not None:
            return True
        may_be_inside_object = schema is None or name in schema.field_names
        return may_be_inside_object and find_field(header, name) is not None

    return [each for each in needed if not is_present(*each)]


def _fields(names: Sequence[str]) -> str:
    return f"field{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"


def _numbered(unit: str, numbers: list[int]) -> str:
    others = len(numbers) - _MOST_NUMBERS
    listed = ", ".join(map(str, numbers[:_MOST_NUMBERS])) + f" and {others:,} more" * (others > 0)
    return f"{unit}{'s' * (len(numbers) > 1)} {listed}"


def _misspelling(absent: Sequence[str], unknown: set[str]) -> str:
    """Return a hint if the first absent field was sent under nearly its name."""
    hint = suggest(absent[0], sorted(unknown)[:100])
    return f"; for {absent[0]!r}, {hint}" if hint.endswith("?") else ""

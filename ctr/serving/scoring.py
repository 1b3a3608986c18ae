"""From the bytes of a request to probabilities, within stated limits."""

import json
import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from ctr.errors import DataError
from ctr.model.model import Model
from ctr.readers import from_records
from ctr.readers.jsonlines import DECODER
from ctr.readers.limits import NESTING

MOST_BYTES = 16 << 20
MOST_ROWS = 10_000
MOST_VALUES = 1_000_000

# The readers end some messages with settings, which a client cannot change.
_SETTINGS = re.compile(r"[:;] [a-z ]+(?:`[^`]+`[a-z ,]*)+$")


class Refusal(Exception):
    """A request that gets an error status."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def too_large(limit: str) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have at most {limit}")


def score(model: Model, body: bytearray) -> list[float]:
    """A probability for each row of a request."""
    rows = _rows(body)
    try:
        return probabilities(model, rows)
    except DataError as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, _SETTINGS.sub("", str(error))) from None


def probabilities(model: Model, rows: Sequence[Any]) -> list[float]:
    if len(rows) <= 1:
        return [model.predict_one(row) for row in rows]
    return model.predict_rows(from_records(rows, model.schema, labelled=False)).tolist()


def _rows(body: bytearray) -> list[Any]:
    # Parsed values take many times the room of their text, so they are counted first.
    if body.count(b",") >= MOST_VALUES:
        raise too_large(f"{MOST_VALUES:,} values")
    try:
        # The decoder of JSON Lines keeps numbers as written, so that an id is the same token as in a file.
        request = DECODER.decode(body.decode("utf-8-sig"))
    except (UnicodeDecodeError, json.JSONDecodeError, DataError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_large(f"{NESTING} levels of nesting") from None
    rows = request.get("rows") if isinstance(request, dict) else None
    if not isinstance(rows, list):
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, 'the body must be {"rows": [{...}, ...]}')
    if len(rows) > MOST_ROWS:
        raise too_large(f"{MOST_ROWS:,} rows")
    is_flat = body.count(b"{") + body.count(b"[") <= len(rows) + 2 and dict in map(type, rows[:1])
    if not is_flat and _is_too_deep(request):
        raise too_large(f"{NESTING} levels of nesting")
    return rows


def _is_too_deep(request: dict[str, Any]) -> bool:
    level: list[Any] = [request]
    for _ in range(NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for values in members for inner in values if isinstance(inner, dict | list)]
    return bool(level)

"""From the bytes of a request to probabilities, within stated limits."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np

from ctr.dataset.candidates import Candidates
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.model.model import Model
from ctr.model.stacker import sigmoid
from ctr.readers import from_candidates, from_records
from ctr.readers.formats.jsonlines import DECODER, JsonObjects
from ctr.readers.limits import NESTING

MOST_BYTES = 16 << 20
MOST_ROWS = 10_000
MOST_VALUES = 1_000_000
MOST_CONTEXT_ITEMS = 20_000
_SAMPLED_ITEMS = 20_000
_LEAST_OUTLINED_BYTES = 2048

_SHAPES = {
    "predict": '{"rows": [{...}, ...]}',
    "rank": '{"context": {...}, "candidates": [{...}, ...]}',
}
_FIELDS, _ELEMENTS = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(list[msgspec.Raw])

# The readers end some messages with settings, which a client cannot change.
_SETTINGS = re.compile(r"[:;] [a-z ]+(?:`[^`]+`[a-z ,]*)+$")


class Refusal(Exception):
    """A request that gets an error status."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return self.reason


def too_large(limit: str) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have at most {limit}")


@dataclass(frozen=True)
class ScoredCall:
    probabilities: Array
    sample: Callable[[], Rows]
    """Gives some or all of the rows that were scored."""


@dataclass(frozen=True)
class Call:
    """One or more rows to score; with a context, candidates to rank."""

    rows: Sequence[Any]
    context: Any = None

    def score(self, model: Model) -> ScoredCall:
        try:
            if self.context is None:
                rows = from_records(self.rows, model.schema, labelled=False)
                scores = sigmoid(model.logits(rows)) if len(rows) == 1 else model.predict_rows(rows)
                return ScoredCall(scores, lambda: rows)
            candidates = from_candidates(self.context, self.rows, model.schema)
        except DataError as error:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, _SETTINGS.sub("", str(error))) from None
        if candidates.shared and len(candidates.shared.key) > MOST_CONTEXT_ITEMS:
            raise too_large(f"{MOST_CONTEXT_ITEMS:,} words and list items in its context")
        return ScoredCall(model.rank_candidates(candidates), partial(_some, candidates))


def parse(route: str, body: bytes) -> Call:
    """Numbers are kept as written, so that an id is the same token as in a file."""
    # Parsed values take many times the room of their text, so they are counted first.
    if len(body) >= MOST_VALUES and count(body, ",") >= MOST_VALUES:
        raise too_large(f"{MOST_VALUES:,} values")
    name = "candidates" if route == "rank" else "rows"
    try:
        text = body.decode("utf-8-sig")
        request = _outline(body, name) or _decoded(text)
    except (UnicodeDecodeError, json.JSONDecodeError, DataError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_large(f"{NESTING} levels of nesting") from None
    rows = request.get(name) if isinstance(request, dict) else None
    if not isinstance(rows, list | JsonObjects) or (route == "rank" and request.get("context") is None):
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, f"the body must be {_SHAPES[route]}")
    if len(rows) > MOST_ROWS:
        raise too_large(f"{MOST_ROWS:,} {name}")
    if isinstance(rows, JsonObjects):
        _decode_odd_ones(rows, name)
    return Call(rows, request["context"] if route == "rank" else None)


def count(text: Any, character: str) -> int:
    """How often it occurs in some bytes."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def _outline(body: bytes, name: str) -> dict[str, Any] | None:
    """The request with its array left as text; `None` unless that has many flat objects, in strict JSON."""
    if len(body) < _LEAST_OUTLINED_BYTES:
        return None
    with suppress(msgspec.DecodeError, KeyError):
        fields = _FIELDS.decode(body)
        rows = _ELEMENTS.decode(fields[name])
        is_flat = count(fields[name], "{") + count(fields[name], "[") <= len(rows) + 1
        repeats_no_key = count(body, ":") - sum(count(text, ":") for text in fields.values()) == len(fields)
        if is_flat and repeats_no_key and rows and bytes(rows[0]).startswith(b"{"):
            others = {key: _decoded(str(text, "utf-8")) for key, text in fields.items() if key != name}
            return others | {name: JsonObjects(rows)}
    return None


def _decode_odd_ones(rows: JsonObjects, name: str) -> None:
    """So that a repeated key is refused as in any other request."""
    at = 0
    try:
        for at in np.flatnonzero(~rows.table[2]).tolist():
            rows[at]
    except DataError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{name.removesuffix('s')} {at + 1}: {error}") from None
    except RecursionError:
        raise too_large(f"{NESTING} levels of nesting") from None


def _decoded(text: str) -> Any:
    level = [value := DECODER.decode(text)]
    if text.count("{") + text.count("[") > NESTING:
        for _ in range(NESTING):
            members = (each.values() if isinstance(each, dict) else each for each in level)
            level = [inner for values in members for inner in values if isinstance(inner, dict | list)]
        if level:
            raise too_large(f"{NESTING} levels of nesting")
    return value


def _some(candidates: Candidates) -> Rows:
    items = len(candidates.shared.key) if candidates.shared else 0
    return candidates.span(0, _SAMPLED_ITEMS // (items + 1) + 1).whole()

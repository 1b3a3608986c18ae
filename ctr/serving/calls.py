"""Parses the body of a request and scores its rows, within the documented limits on size."""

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
from ctr.errors import DataError, SettingError, suggest
from ctr.model.choosing import Choice, ChoiceRule
from ctr.model.model import Model
from ctr.model.stacker import sigmoid
from ctr.readers import from_candidates, from_records
from ctr.readers.formats.jsonlines import DECODER, JsonObjects
from ctr.readers.limits import NESTING
from ctr.readers.parts import quoted
from ctr.readers.rows.absent_fields import refuse_absent_fields

MOST_BYTES = 16 << 20
MOST_ROWS = 10_000
MOST_VALUES = 1_000_000
MOST_CONTEXT_ITEMS = 20_000
# Sampling a ranking for the metrics copies its context to each row, up to about this many items in all.
_SAMPLED_ITEMS = 20_000
# A body shorter than this is always decoded whole.
_LEAST_LAZY_BYTES = 2048
_MOST_LISTED = 12  # unknown keys in a message

_SHAPES = {
    "predict": '{"rows": [{...}, ...]}',
    "rank": '{"context": {...}, "candidates": [{...}, ...]}',
}
_CHOICE_KEYS = ("value", "top", "explore", "seed")
_KEYS = {"predict": ("rows",), "rank": ("context", "candidates", *_CHOICE_KEYS)}
_BEST_FIRST = ChoiceRule()
# These split an object or an array into its values, which stay as JSON text.
_OBJECT_SPLITTER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ARRAY_SPLITTER = msgspec.json.Decoder(list[msgspec.Raw])

# Some of the readers' messages end with advice on settings. It is removed, since a client cannot change them.
_SETTINGS_ADVICE = re.compile(r"[:;] [a-z ]+(?:`[^`]+`[a-z ,]*)+$")


class Refusal(Exception):
    """An error that is sent to the client, with an HTTP status and a reason."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def too_large(limit: str) -> Refusal:
    """Return the refusal of a request that is over a limit, such as "10,000 rows"."""
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have at most {limit}")


@dataclass(frozen=True)
class ScoredCall:
    """The result of scoring a call."""

    probabilities: Array
    sample: Callable[[], Rows]
    """Returns some or all of the first model's rows, in which to count unseen and missing values."""
    choice: Choice | None = None

    def reply(self) -> bytes:
        """Return the JSON to send."""
        fields: dict[str, Any] = {"probabilities": self.probabilities.tolist()}
        if self.choice:
            fields["order"] = self.choice.order.tolist()
            fields["propensities"] = self.choice.propensities.tolist()
            fields["model_version"] = self.choice.model_version
        return msgspec.json.encode(fields)


@dataclass(frozen=True)
class Call:
    """A decoded request: rows to score or, if there is a context, candidates to rank."""

    rows: Sequence[Any]
    context: Any = None
    rule: ChoiceRule = _BEST_FIRST

    def score(self, *models: Model, version: str = "") -> ScoredCall:
        """Give each row the product of the models' probabilities, and choose among candidates.

        `version` is what the reply calls the models. Raise `Refusal` if a field is absent or bad, or if the
        context is too large.
        """
        try:
            return self._score(models, version)
        except DataError as error:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, _SETTINGS_ADVICE.sub("", str(error))) from None

    def _score(self, models: Sequence[Model], version: str) -> ScoredCall:
        try:
            first, *others = map(self._score_with, models)
            probabilities = first.probabilities
            for other in others:
                probabilities = probabilities * other.probabilities
            if self.context is None:
                return ScoredCall(probabilities, first.sample)
            choice = self.rule.choose(probabilities, self.context, self.rows, version)
            return ScoredCall(probabilities, first.sample, choice)
        except DataError:
            schemas = [model.schema for model in models]
            refuse_absent_fields(self.rows, self.context, schemas, self.rule.value)
            raise

    def _score_with(self, model: Model) -> ScoredCall:
        if self.context is None or not self.rows:
            rows = from_records(self.rows, model.schema, labelled=False)
            scores = sigmoid(model.logits(rows)) if len(rows) == 1 else model.predict_rows(rows)
            return ScoredCall(scores, lambda: rows)
        candidates = from_candidates(self.context, self.rows, model.schema)
        if candidates.shared and len(candidates.shared.key) > MOST_CONTEXT_ITEMS:
            raise too_large(f"{MOST_CONTEXT_ITEMS:,} words and list items in its context")
        return ScoredCall(model.rank_candidates(candidates), partial(_sample_rows, candidates))


def parse(route: str, body: bytes) -> Call:
    """Decode the body of a request for "predict" or "rank", or raise `Refusal`.

    Numbers are kept as written, so that an id is the same token as in a file.
    """
    # Parsed values take many times the memory of their text, so they are counted first.
    if len(body) >= MOST_VALUES and count_character(body, ",") >= MOST_VALUES:
        raise too_large(f"{MOST_VALUES:,} values")
    name = "candidates" if route == "rank" else "rows"
    try:
        text = body.decode("utf-8-sig")
        request = _decode_lazily(body, name) or _decode(text)
    except (UnicodeDecodeError, json.JSONDecodeError, DataError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_large(f"{NESTING} levels of nesting") from None
    rows = request.get(name) if isinstance(request, dict) else None
    if not isinstance(rows, list | JsonObjects) or (route == "rank" and request.get("context") is None):
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, f"the body must be {_SHAPES[route]}")
    if unknown := [key for key in request if key not in _KEYS[route]]:
        listed = ", ".join(map(quoted, unknown[:_MOST_LISTED]))
        reason = f"/{route} does not take {listed}; {suggest(unknown[0][:100], _KEYS[route])}"
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, reason)
    if len(rows) > MOST_ROWS:
        raise too_large(f"{MOST_ROWS:,} {name}")
    if isinstance(rows, JsonObjects):
        _check_irregular_rows(rows, name)
    if route == "predict":
        return Call(rows)
    try:
        return Call(rows, request["context"], ChoiceRule.of(*map(request.get, _CHOICE_KEYS)))
    except SettingError as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None


def count_character(text: Any, character: str) -> int:
    """Return how often an ASCII character occurs in a bytes-like object."""
    if len(text) < _LEAST_LAZY_BYTES:  # NumPy counts faster, but takes longer to start
        return bytes(text).count(ord(character))
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def _decode_lazily(body: bytes, name: str) -> dict[str, Any] | None:
    """Decode a request, but leave the rows in its field `name` as text, which the readers parse faster.

    Return None unless the body is long, is strict JSON, and has only flat objects as its rows.
    """
    if len(body) < _LEAST_LAZY_BYTES:
        return None
    with suppress(msgspec.DecodeError, KeyError):
        fields = _OBJECT_SPLITTER.decode(body)
        rows = _ARRAY_SPLITTER.decode(fields[name])
        is_flat = count_character(fields[name], "{") + count_character(fields[name], "[") <= len(rows) + 1
        # Each colon outside the values follows a key, so there are too many if a key was repeated.
        colons_in_values = sum(count_character(text, ":") for text in fields.values())
        repeats_no_key = count_character(body, ":") - colons_in_values == len(fields)
        if is_flat and repeats_no_key and rows and bytes(rows[0]).startswith(b"{"):
            others = {key: _decode(str(text, "utf-8")) for key, text in fields.items() if key != name}
            return others | {name: JsonObjects(rows)}
    return None


def _check_irregular_rows(rows: JsonObjects, name: str) -> None:
    """Decode the rows that differ in shape from the first, so that a repeated key is refused as usual."""
    index = 0
    try:
        _, _, is_regular = rows.table
        for index in np.flatnonzero(~is_regular).tolist():
            rows[index]  # indexing decodes the row
    except DataError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{name.removesuffix('s')} {index + 1}: {error}") from None
    except RecursionError:
        raise too_large(f"{NESTING} levels of nesting") from None


def _decode(text: str) -> Any:
    """Decode JSON text whole, and refuse it if it is nested too deeply."""
    value = DECODER.decode(text)
    if text.count("{") + text.count("[") > NESTING:
        level = [value]
        for _ in range(NESTING):
            contents = (outer.values() if isinstance(outer, dict) else outer for outer in level)
            level = [inner for values in contents for inner in values if isinstance(inner, dict | list)]
        if level:
            raise too_large(f"{NESTING} levels of nesting")
    return value


def _sample_rows(candidates: Candidates) -> Rows:
    """Return the first candidates as whole rows: the more items the context has, the fewer rows."""
    items = len(candidates.shared.key) if candidates.shared else 0
    return candidates.span(0, _SAMPLED_ITEMS // (items + 1) + 1).whole()

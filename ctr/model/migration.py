"""Converts model files of format version 1 to the current format. See docs/model-file.md."""

from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from ctr._core.state import State, ensure, nest, part
from ctr.schema import Schema

# Values that release 0.1.0 kept in its code rather than in the file.
_V1_TOKEN_RULES = (48, 2, 64)
_V1_RARE_ROWS = 100.0
# The fields of `Schema` that make the readers parse values as release 0.1.0 did. A stored schema has one
# key in place of them, which is true for a model that began in version 1.
_V1_READING_RULES = ("reads_raw_durations", "drops_missing_words")
_V1_READING_KEY = "reads_as_version_1"


def schema_from_header(stored: dict[str, Any]) -> Schema:
    """Return the `Schema` that the `schema` entry of a header describes, from version 2 on."""
    rules = dict.fromkeys(_V1_READING_RULES, stored.get(_V1_READING_KEY, False))
    return msgspec.convert(stored | rules, Schema)


def schema_to_header(schema: Schema) -> dict[str, Any]:
    """Return the `schema` entry of a new file's header. This is the inverse of `schema_from_header`."""
    stored = asdict(schema)
    rules = {stored.pop(name) for name in _V1_READING_RULES}
    ensure(len(rules) == 1, f"a model file holds all or none of {', '.join(_V1_READING_RULES)}")
    return stored | {_V1_READING_KEY: rules.pop()}


def from_version_1(header: dict[str, Any], arrays: State) -> tuple[dict[str, Any], State]:
    """Convert the header and arrays of a model file, or of a stream's checkpoint, to version 2."""
    migrated = dict(arrays)
    for index, spec in enumerate(header["specs"]):
        for prefix in (str(index), f"attachment/refresh/challenger/{index}"):
            if old := part(arrays, prefix):
                for name in old:
                    del migrated[f"{prefix}/{name}"]
                migrated |= nest({prefix: _migrate_ensemble(old, spec)})
    date_order = header["specs"][0]["reading"].get("date_order")
    columns = [
        column | {"date_order": date_order} if column["kind"] == "time" else column
        for column in header["schema"]["columns"]
    ]
    schema = header["schema"] | {"columns": columns, _V1_READING_KEY: True}
    return header | {"schema": schema}, migrated


def _migrate_ensemble(old: State, spec: dict[str, Any]) -> State:
    parts = {name: part(old, name) for name in ("stacker", "leaves")}
    parts |= {f"members/{name}": part(old, name) for name in spec["members"]}
    for arrays in parts.values():
        if "node_ids" in arrays:  # These are trees, and version 1 did not count the rows in their leaves.
            arrays["cover"] = np.ones(len(arrays["node_ids"]))
    parts["encoder"] = _migrate_encoder(part(old, "encoder"), spec["features"]["min_count"])
    totals = {name: old[name] for name in ("rows_learned", "weight_unit")}
    return nest(parts) | totals | {"token_rules": np.array(_V1_TOKEN_RULES, np.int64)}


def _migrate_encoder(old: State, min_count: int) -> State:
    """Split the arrays of version 1's single encoder among the feature blocks."""
    base_rate, *rows_counted, pinned_items = old["totals"]
    column_count = len(old["columns/starts"]) - 1
    muted = old["muted"]  # It numbers the columns first and then the crosses.

    def id_block(name: str, pinned: float = 0) -> State:
        vocabulary = part(old, name) | {"limits": np.array([min_count, pinned], np.int64)}
        return nest({"vocabulary": vocabulary}) | {"rows_counted": np.array(rows_counted)}

    muted_columns = muted[muted < column_count]
    muted_crosses = muted[muted >= column_count] - column_count
    blocks = {
        "columns": id_block("columns") | {"edges": old["edges"], "excluded": muted_columns},
        "crosses": id_block("crosses")
        | {"edges": old["edges"], "parts": old["parts"], "excluded": muted_crosses},
        "items": id_block("items", pinned_items),
        "row_statistics": {"rare_rows": np.array([_V1_RARE_ROWS])},
    }
    unused = np.empty(0, np.int64)
    return nest({"blocks": nest(blocks)}) | {
        "base_rate": np.array([base_rate]),
        "unused_keys": unused,
        "unused_numbers": unused,
    }

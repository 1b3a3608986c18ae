"""Brings what earlier releases wrote up to the present format. See docs/model-file.md."""

from typing import Any

import numpy as np

from ctr._core.state import State, nest, part

# What release 0.1.0 kept in its code rather than in the file.
_V1_TOKEN_RULES = (48, 2, 64)
_V1_RARE_ROWS = 100.0


def from_version_1(header: dict[str, Any], arrays: State) -> tuple[dict[str, Any], State]:
    """The header and arrays of a model file, or of a stream's checkpoint, in version 2."""
    migrated = dict(arrays)
    for at, spec in enumerate(header["specs"]):
        for prefix in (str(at), f"attachment/refresh/challenger/{at}"):
            if old := part(arrays, prefix):
                for name in old:
                    del migrated[f"{prefix}/{name}"]
                migrated |= nest({prefix: _ensemble(old, spec)})
    order = header["specs"][0]["reading"].get("date_order")
    columns = [c | {"date_order": order} if c["kind"] == "time" else c for c in header["schema"]["columns"]]
    return header | {"schema": header["schema"] | {"columns": columns, "reads_as_version_1": True}}, migrated


def _ensemble(old: State, spec: dict[str, Any]) -> State:
    parts = {name: part(old, name) for name in ("stacker", "leaves")}
    parts |= {f"members/{name}": part(old, name) for name in spec["members"]}
    for arrays in parts.values():
        if "node_ids" in arrays:  # trees, whose leaves were not counted
            arrays["cover"] = np.ones(len(arrays["node_ids"]))
    parts["encoder"] = _encoder(part(old, "encoder"), spec["features"]["min_count"])
    totals = {name: old[name] for name in ("rows_learned", "weight_unit")}
    return nest(parts) | totals | {"token_rules": np.array(_V1_TOKEN_RULES, np.int64)}


def _encoder(old: State, min_count: int) -> State:
    base_rate, *rows_counted, pinned = old["totals"]
    keys, muted = len(old["columns/starts"]) - 1, old["muted"]

    def ids(group: str, pinned: float = 0) -> State:
        vocabulary = part(old, group) | {"limits": np.array([min_count, pinned], np.int64)}
        return nest({"vocabulary": vocabulary}) | {"rows_counted": np.array(rows_counted)}

    blocks = {
        "columns": ids("columns") | {"edges": old["edges"], "excluded": muted[muted < keys]},
        "crosses": ids("crosses")
        | {"edges": old["edges"], "parts": old["parts"], "excluded": muted[muted >= keys] - keys},
        "items": ids("items", pinned),
        "row_statistics": {"rare_rows": np.array([_V1_RARE_ROWS])},
    }
    unused = np.empty(0, np.int64)
    own = {"base_rate": np.array([base_rate]), "unused_keys": unused, "unused_numbers": unused}
    return nest({"blocks": nest(blocks)}) | own

"""Bring a checkpoint of an earlier release up to the present version, one version at a time.

Release 0.1.0 wrote version 1, and release 0.2.0 wrote version 2. No other module knows their layout.
`tests/released` holds folders of both.
"""

import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Rows
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.streaming.guard.faults import UsualTraffic
from ctr.streaming.refresh import tunable_half_life
from ctr.streaming.settings import StreamSettings

# Places in the joiner's tally of version 1: its count of stalled impressions, and the end of what is kept.
_V1_STALLED = 9
_V1_TALLY_END = 13
# The shapes of the joiner's watermarks in version 2.
_V2_FEED_WIDTH = 17
_V2_BLOCK_LENGTH = 1002
# Up to version 2, the join's settings were command-line text: the window, the id flag, then the time flag.
_V2_JOIN = re.compile(r"(?P<window>\S+)s, --\w+ (?P<id>.*), --\w+ (?P<time>.*)", re.DOTALL)


def migrate(model: Model, saved: Attachment, settings: StreamSettings) -> Attachment:
    """Return the notes and arrays of a checkpoint in the present version.

    `model` is the checkpoint's model, and `settings` are those of the run that resumes it.
    """
    if saved.notes["version"] == 1:
        saved = _from_version_1(model, saved, settings)
    if saved.notes["version"] == 2:
        saved = _from_version_2(saved)
    return saved


def _from_version_1(model: Model, saved: Attachment, settings: StreamSettings) -> Attachment:
    """Return a version 1 checkpoint in version 2.

    The guard judges all the rows that it held afresh. The joiner's watermarks begin with the next event.
    """
    old_guard = saved.notes["guard"]
    arrays = {name: array for name, array in saved.arrays.items() if not name.startswith("guard/")}
    queues = {name: part(saved.arrays, f"guard/{name}") for name in ("kept", "doubted", "new")}
    rows = {name: Rows.from_state(state) for name, state in queues.items() if state}
    if rows:
        arrays |= nest({"guard/new": Rows.concat(list(rows.values())).state()})
    withheld = old_guard["withheld"] - len(rows.get("kept", ()))
    if "joiner/tally" in arrays:
        withheld += int(arrays["joiner/tally"][_V1_STALLED])
        _upgrade_version_1_joiner(arrays)

    usual_rate = old_guard["usual_rate"]
    usual = replace(UsualTraffic.of(model), rate=usual_rate, recent_rate=usual_rate)
    notes: dict[str, Any] = saved.notes | {
        "version": 2,
        "guard": {"usual": asdict(usual), "withheld": withheld, "accepted_rate": old_guard["accepted_rate"]},
        "counts": saved.notes["counts"] | {"bad_files": 0},
        "source": saved.notes["source"] | {"notes": {}},
        "latest": {},
        "start_time": settings.start_time,
        "early": 0,
        "event_time": None,
        "began_at_end": False,
    }
    if "refresh" in notes:
        longest_half_life = None if settings.half_life else tunable_half_life(model)
        notes["refresh"] = notes["refresh"] | {"longest_half_life": longest_half_life, "turn": 0, "age": 0}
    return Attachment(notes, arrays)


def _upgrade_version_1_joiner(arrays: State) -> None:
    """Replace the joiner's clocks with blank watermarks, in place."""
    tally = arrays["joiner/tally"][:_V1_TALLY_END].copy()
    tally[_V1_STALLED] = 0  # this place now counts ambiguous impressions
    del arrays["joiner/clocks"], arrays["joiner/latest"]
    arrays["joiner/tally"] = tally
    arrays["joiner/feeds"] = np.zeros((0, _V2_FEED_WIDTH))
    arrays["joiner/block"] = np.full(_V2_BLOCK_LENGTH, -np.inf)
    arrays["joiner/content"] = np.zeros(len(arrays["joiner/id"]), np.uint32)  # 0 is an unknown content


def _from_version_2(saved: Attachment) -> Attachment:
    """Return a version 2 checkpoint in version 3. Only the notes differ."""
    old = saved.notes
    notes = {
        "version": 3,
        "origin": {"model_sha256": old["origin"]["model"], "join": _join(old["origin"]["window"])},
        "counts": old["counts"],
        "source": _bookmark(old["source"]),
        "pipeline": {
            "total": _meter(old["total"]),
            "recent": _meter(old["recent"]),
            "latest": old["latest"],
            "start_time": old["start_time"],
            "early_rows": old["early"],
            "guard": old["guard"],
            "refresh": _refresh(old["refresh"]) if "refresh" in old else None,
        },
        "event_time": old["event_time"],
        "began_at_end": old["began_at_end"],
        "journals": old["journals"],
    }
    return Attachment(notes, saved.arrays)


def _join(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    match = _V2_JOIN.fullmatch(text)
    if match is None:
        raise ValueError(f"the join's settings cannot be {text!r}")
    return {"window": float(match["window"]), "id": match["id"], "time": match["time"]}


def _bookmark(old: dict[str, Any]) -> dict[str, Any]:
    """Give named fields to the `position` and `notes` that each kind of source filled in its own way."""
    kind = old["kind"].lower()
    position = dict(old["position"])
    bookmark = {"kind": kind, "name": old["name"]}
    if kind == "files":
        return bookmark | {"marks": position, "damaged": old["notes"]}
    if kind == "pipe":
        return bookmark | {"was_read": bool(position)}
    bookmark["head"] = position.pop("head", None)
    if kind == "kafka":
        return bookmark | {"offsets": position, "checksums": old["notes"].get("marks", {})}
    return bookmark | {"positions": position}


def _meter(old: dict[str, Any]) -> dict[str, Any]:
    sums = dict(zip(("weight", "clicks", "predicted", "loss"), old["sums"], strict=True))
    return {"rows": old["rows"], "positives": old["positives"]} | sums


def _refresh(old: dict[str, Any]) -> dict[str, Any]:
    return {
        "period": old["period"],
        "longest_half_life": old["longest_half_life"],
        "tries_longer": bool(old["turn"]),
        "rows_since_trees": old["age"],
        "rows": old["rows"],
    }

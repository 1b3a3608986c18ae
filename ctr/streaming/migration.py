"""Brings a checkpoint of an earlier release up to the present version."""

from dataclasses import asdict, replace

from ctr._core.state import nest, part
from ctr.dataset.rows import Rows
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.streaming.guard.faults import Usual

_STALLED, _MARKS_END = 9, 13  # places in the joiner's tally


def from_version_1(model: Model, saved: Attachment) -> Attachment:
    """The guard judges its waiting and kept rows afresh, and the joiner's watermarks begin with the next
    event."""
    notes, old = dict(saved.notes), saved.notes["guard"]
    arrays = {name: array for name, array in saved.arrays.items() if not name.startswith("guard/")}
    queues = {name: part(saved.arrays, f"guard/{name}") for name in ("kept", "doubted", "new")}
    rows = {name: Rows.from_state(state) for name, state in queues.items() if state}
    if rows:
        arrays |= nest({"guard/new": Rows.concat(list(rows.values())).state()})
    withheld = old["withheld"] - len(rows.get("kept", ()))
    if "joiner/tally" in arrays:
        tally = arrays["joiner/tally"] = arrays["joiner/tally"][:_MARKS_END].copy()
        withheld, tally[_STALLED] = withheld + int(tally[_STALLED]), 0
        del arrays["joiner/clocks"], arrays["joiner/latest"]
    usual = replace(Usual.of(model), rate=old["usual_rate"], recent_rate=old["usual_rate"])
    notes["guard"] = {"usual": asdict(usual), "withheld": withheld, "accepted_rate": old["accepted_rate"]}
    return Attachment(notes, arrays)
